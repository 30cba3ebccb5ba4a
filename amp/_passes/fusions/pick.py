"""Taking one label's score from each row, with a gradient that needs no fp32 copy of the logits."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...graph._ir import FLOAT32, Node, Value
from ...graph._kernels.variance import pick
from ...graph._kernels.wide import with_result_sharding
from ...graph._op import OpCall
from ..matching.constants import Constants, Folded
from ..matching.edits import Changes, Outcome


@dataclass(frozen=True)
class Gather:
    """A gather that takes one element along `axis` from every row of an operand, in order."""

    shape: tuple[int, ...]
    axis: int
    numbers: lax.GatherDimensionNumbers
    mode: Any
    fill: float


def compared_pick(node: Node, constants: Constants) -> tuple[Changes, list[Outcome]] | None:
    """For a cross-entropy that is too unusual to be fused whole."""
    gather = one_per_row(node, constants) if node.op == "gather" and node.call is None else None
    if gather is None or not _is_near_softmax(node.inputs[0], constants):
        return None
    attrs: Any = (("gather", gather), ("shape", node.outputs[0].shape))
    sharding = node.outputs[0].aval.sharding
    attrs += (("out_sharding", sharding if sharding.mesh.explicit_axes else None),)
    picked = replace(node, call=OpCall("gather", _picked, 1, (True, True), attrs, None))
    return {node: (picked,)}, [
        Outcome("cross-entropy", node.origin, True, "its labels are picked without a scatter")
    ]


def _is_near_softmax(value: Value, constants: Constants) -> bool:
    """Logits, shifted or not, and log-probabilities are a step or two from a reader that is part of one."""
    for _ in range(3):
        if any(
            r.op in ("exp", "reduce_max", "log_softmax", "custom_jvp_call") for r in constants.readers[value]
        ):
            return True
        node = constants.producers.get(value)
        if node is None or not node.inputs:
            break
        value = node.inputs[0]
    return False


def one_per_row(node: Node, constants: Constants) -> Gather | None:
    (operand, indices), numbers = node.inputs, node.attrs["dimension_numbers"]
    fixed = all(isinstance(size, int) and size for size in (*operand.shape, *indices.shape))
    if not (fixed and operand.dtype == FLOAT32 and math.prod(node.attrs["slice_sizes"]) == 1):
        return None
    # The operand axis that each axis of the indices runs along.
    along = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    for axis, column in zip(numbers.start_index_map, _columns(indices, constants), strict=False):
        varying = [d for d, size in enumerate(column.shape) if size > 1]
        counts = column.data is not None and np.array_equal(column.data.ravel(), range(operand.shape[axis]))
        if counts and len(varying) == 1:
            along.setdefault(varying[0], axis)
    rows = [along.get(d, -1) for d, size in enumerate(indices.shape[:-1]) if size > 1]
    classes = [axis for axis, size in enumerate(operand.shape) if size > 1 and axis not in rows]
    if -1 in rows or rows != sorted(set(rows)) or len(classes) != 1:
        return None
    fill = node.attrs["fill_value"]
    fill = math.nan if fill is None or np.isnan(fill) else float(fill)
    return Gather(operand.shape, classes[0], numbers, node.attrs["mode"], fill)


def _columns(indices: Value, constants: Constants) -> list[Folded]:
    """The index for each operand axis, as `x[i, j]` joins them."""
    node = constants.producers.get(indices)
    if node is None or node.op != "concatenate" or len(node.inputs) != indices.shape[-1]:
        return []
    return list(map(constants, node.inputs)) if node.attrs["dimension"] == len(indices.shape) - 1 else []


def chosen_classes(indices: Array, gather: Gather, mode: Any = None) -> Array:
    """Each row's class, or -1. The gather itself says which, so its treatment of bad labels carries over."""
    classes = lax.broadcasted_iota(np.int32, gather.shape, gather.axis)
    sizes = (1,) * classes.ndim
    return lax.gather(classes, indices, gather.numbers, sizes, mode=mode or gather.mode, fill_value=-1)


def as_gathered(picked: Array, indices: Array, gather: Gather) -> Array:
    """For a label out of range, JAX fills the value in or clamps it. Only "clip" gives it a gradient."""
    if gather.mode == lax.GatherScatterMode.CLIP:
        return picked
    in_range = chosen_classes(indices, gather, "fill").reshape(picked.shape) >= 0
    fills = gather.mode == lax.GatherScatterMode.FILL_OR_DROP
    return jnp.where(in_range, picked, gather.fill if fills else lax.stop_gradient(picked))


def _picked(
    operand: Array, indices: Array, *, gather: Gather, shape: tuple[int, ...], out_sharding: Any
) -> Array:
    def run(operand: Array, indices: Array) -> Array:
        rows = jnp.moveaxis(operand, gather.axis, -1)
        chosen = chosen_classes(indices, gather).reshape(rows.shape[:-1])
        return as_gathered(pick(rows, chosen), indices, gather).reshape(shape)

    return with_result_sharding(run, out_sharding)(operand, indices)
