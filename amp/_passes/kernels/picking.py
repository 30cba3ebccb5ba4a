"""Cross-entropy without fp32 logits in memory.

XLA fuses the widening of half logits into the sums of a softmax, but not into the scatter that is the
gradient of picking each row's label. Picking by comparison with an iota fuses both ways.
"""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...graph._ir import FLOAT32, Graph, Node, Origin, Value
from ...graph._op import OpCall
from ..fusion import EXPONENTIALS, Fusion
from ..fusion.sketch import Sketch, Sketches
from ..past import Pasts

_PASSED_ON = ("dimension_numbers", "slice_sizes", "mode", "fill_value")


def softmax_gathers(graph: Graph, pasts: Pasts) -> set[Origin]:
    """The gathers that read what a product made, where a softmax reads it too."""
    branches = {pasts[node.inputs[0]].branch for node in graph.walk() if node.op in EXPONENTIALS} - {-1}
    gathers = (node for node in graph.walk() if node.op == "gather")
    return {node.origin for node in gathers if pasts[node.inputs[0]].branch in branches}


def compared_pick(node: Node, among: set[Origin], sketches: Sketches) -> tuple[Node, Fusion] | None:
    if node.op != "gather" or node.origin not in among or node.inputs[0].dtype != FLOAT32:
        return None
    rows = _rows(node, sketches)
    if rows is None:
        return None
    attrs = {**{name: node.attrs[name] for name in _PASSED_ON}, "rows": rows}
    call = OpCall("gather", _pick, 1, (True, True), tuple(attrs.items()), None)
    detail = "labels are picked by comparison, so no fp32 copy of the logits is stored"
    return replace(node, call=call), Fusion("cross-entropy", node.origin, True, detail)


def _rows(node: Node, sketches: Sketches) -> tuple[int, ...] | None:
    """If the gather takes one element from every row, the operand axis that each index axis runs along."""
    (operand, indices), numbers = node.inputs, node.attrs["dimension_numbers"]
    fixed = all(isinstance(size, int) and size for size in (*operand.shape, *indices.shape))
    if not fixed or math.prod(node.attrs["slice_sizes"]) != 1 or operand.aval.sharding.mesh.explicit_axes:
        return None
    along = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    for axis, column in zip(numbers.start_index_map, _columns(indices, sketches), strict=False):
        varying = [d for d, size in enumerate(column.shape) if size > 1]
        counts = column.data is not None and np.array_equal(column.data.ravel(), range(operand.shape[axis]))
        if counts and len(varying) == 1:
            along.setdefault(varying[0], axis)
    rows = [along.get(d, -1) for d, size in enumerate(indices.shape[:-1]) if size > 1]
    classes = [axis for axis, size in enumerate(operand.shape) if size > 1 and axis not in rows]
    return tuple(rows) if -1 not in rows and len(classes) == 1 else None


def _columns(indices: Value, sketches: Sketches) -> list[Sketch]:
    """The index for each operand axis, as `x[i, j]` joins them."""
    node = sketches.producers.get(indices)
    if node is None or node.op != "concatenate" or len(node.inputs) != indices.shape[-1]:
        return []
    return list(map(sketches, node.inputs)) if node.attrs["dimension"] == len(indices.shape) - 1 else []


def _pick(operand: Array, indices: Array, *, rows: tuple[int, ...], fill_value: Any, **gather: Any) -> Array:
    (axis,) = (a for a, size in enumerate(operand.shape) if size > 1 and a not in rows)
    classes = lax.broadcasted_iota(np.int32, operand.shape, axis)
    # The same gather says which class it would take, so its treatment of bad labels carries over.
    chosen = lax.gather(classes, indices, fill_value=-1, **gather)
    order = np.argsort(rows)
    by_row = chosen.reshape([operand.shape[a] for a in rows]).transpose(order)
    by_row = by_row.reshape([1 if a == axis else size for a, size in enumerate(operand.shape)])
    picked = jnp.where(classes == by_row, operand, 0).sum(axis).squeeze().transpose(np.argsort(order))
    return jnp.where(chosen < 0, np.nan if fill_value is None else fill_value, picked.reshape(chosen.shape))
