"""Matrix units need rows of whole 16-byte words. GPT-2's vocabulary of 50,257 halves their speed."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...graph._ir import HALF_TYPES, Decision, Node, Value
from ...graph._kernels.wide import multiply
from ...graph._op import OpCall
from ...graph._products import Dimensions, dot_dimensions, flops
from ..matching.constants import Constants
from ..matching.edits import Changes, Outcome

_ALIGNED = 8
_MULTIPLE = 64
# Below these, the zeros or the copy that adds them would cost more than they gain.
_SHORTEST = 512
_FEWEST_FLOPS = 1 << 22

Extra = tuple[tuple[int, ...], tuple[int, ...]]


def padded_product(node: Node, _: Constants) -> tuple[Changes, list[Outcome]] | None:
    padded = _with_zeros(node, keep_columns=False)
    return None if padded is None else ({node: (padded[0],)}, [padded[1]])


def padded_columns(node: Node) -> tuple[tuple[Node, ...], list[Outcome]]:
    """The product with any zero columns left on its result, and then a node that cuts them off."""
    padded = _with_zeros(node, keep_columns=True)
    if padded is None:
        return (node,), []
    product, fusion = padded
    assert product.call is not None
    (result,), operands = node.outputs, [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in node.inputs]
    whole = Value(result.aval.update(shape=jax.eval_shape(product.call, *operands).shape))
    attrs = {"start_indices": (0,) * len(result.shape), "limit_indices": result.shape, "strides": None}
    decision = Decision((result.dtype,), (result.dtype,), "it cuts off the padding")
    cut = Node("slice", (whole,), (result,), attrs, replace(node.origin), lax.slice_p, decision=decision)
    return (replace(product, outputs=(whole,)), cut), [fusion]


def _with_zeros(node: Node, *, keep_columns: bool) -> tuple[Node, Outcome] | None:
    dimensions = plain_half_dot(node)
    if dimensions is None or flops(node) < _FEWEST_FLOPS:
        return None
    extra = _extra(node, dimensions)
    sizes = {
        f"{size} to {size + more}": None
        for value, side in zip(node.inputs, extra, strict=True)
        for size, more in zip(value.shape, side, strict=True)
        if more
    }
    if not sizes:
        return None
    padded = computed_by(_padded, node, dimensions, padding=extra, keep_columns=keep_columns)
    return padded, Outcome("padding", node.origin, True, f"padded {' and '.join(sizes)} for the matrix units")


def plain_half_dot(node: Node) -> Dimensions | None:
    """The dimension numbers of a matmul with half operands, fixed sizes and no kernel yet."""
    dimensions = dot_dimensions(node)
    if dimensions is None or "padding" in node.attrs or "operands" in node.attrs:
        return None
    lhs, rhs = node.inputs
    fixed = all(isinstance(size, int) for size in (*lhs.shape, *rhs.shape))
    return dimensions if fixed and lhs.dtype == rhs.dtype and lhs.dtype in HALF_TYPES else None


def computed_by(compute: Callable[..., Array], node: Node, dimensions: Dimensions, **options: Any) -> Node:
    """`node` as a call of `compute`, which is told its dimensions, sharding and whether it is wide."""
    (result,) = node.outputs
    attrs = {
        "dimension_numbers": dimensions,
        "out_sharding": result.aval.sharding if result.aval.sharding.mesh.explicit_axes else None,
        "wide": result.dtype != node.inputs[0].dtype,
        **options,
    }
    call = OpCall("matmul", compute, 2, (True, True), tuple(attrs.items()), None)
    return replace(node, attrs=attrs, call=call)


def _extra(node: Node, dimensions: Dimensions) -> Extra:
    """How many zeros each axis of each operand gains. Only an axis that is last in some array matters."""
    contracted, batch = dimensions
    shapes = [value.shape for value in node.inputs]
    free = [
        (side, axis)
        for side, shape in enumerate(shapes)
        for axis in range(len(shape))
        if axis not in (*contracted[side], *batch[side])
    ]
    last = {(side, len(shape) - 1) for side, shape in enumerate(shapes)} | set(free[-1:])
    groups = [[one] for one in free] + [[(0, a), (1, b)] for a, b in zip(*contracted, strict=True)]
    extra = [[0] * len(shape) for shape in shapes]
    for group in groups:
        size = shapes[group[0][0]][group[0][1]]
        sharded = any(node.inputs[side].aval.sharding.spec[axis] for side, axis in group)
        if size >= _SHORTEST and size % _ALIGNED and last.intersection(group) and not sharded:
            for side, axis in group:
                extra[side][axis] = -size % _MULTIPLE
    return tuple(extra[0]), tuple(extra[1])


def _padded(
    lhs: Array,
    rhs: Array,
    *,
    dimension_numbers: Dimensions,
    out_sharding: Any,
    wide: bool,
    padding: Extra,
    keep_columns: bool,
) -> Array:
    dot = functools.partial(lax.dot_general, dimension_numbers=dimension_numbers, out_sharding=out_sharding)
    shape = jax.eval_shape(lambda a, b: dot(a, b), lhs, rhs).shape
    a, b = (jnp.pad(x, [(0, more) for more in extra]) for x, extra in zip((lhs, rhs), padding, strict=True))
    return multiply(dot, a, b, wide=wide)[tuple(map(slice, shape[:-1] if keep_columns else shape))]
