"""A norm reads its data once for the mean and again for the variance. Once will do, both ways."""

import math
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from ...graph._ir import FLOAT32, Node, Value
from ...graph._kernels.variance import mean_and_squares
from ...graph._op import OpCall
from ..matching.constants import Constants
from ..matching.edits import Changes, Outcome

# A shorter row is in registers for both passes.
FEWEST_TERMS = 64


def one_pass_variance(node: Node, constants: Constants) -> tuple[Changes, list[Outcome]] | None:
    """Match `sum(square(x - centre))`, for any centre that is constant along the sum."""
    if node.op != "reduce_sum" or node.call is not None or node.outputs[0].dtype != FLOAT32:
        return None
    squared = _squared(node.inputs[0], constants)
    difference = constants.producers.get(squared) if squared else None
    if difference is None or difference.op != "sub":
        return None
    (x, centre), axes = difference.inputs, tuple(sorted(map(int, node.attrs["axes"])))
    if not (
        x.shape == node.inputs[0].shape
        and all(isinstance(size, int) for size in x.shape)
        and math.prod(x.shape[axis] for axis in axes) >= FEWEST_TERMS
        and len(centre.shape) == len(x.shape)
        and all(centre.shape[axis] == 1 for axis in axes)
        and is_statistic(centre, constants)
    ):
        return None
    call = OpCall("reduce_sum", _squared_distances, 2, (True, True), (("axes", axes),), None)
    fusion = Outcome("variance", node.origin, True, "taken in the same pass over the data as the mean")
    decision = node.decision and node.decision._replace(operands=(x.dtype, centre.dtype))
    changes: Changes = {node: (replace(node, inputs=(x, centre), call=call, decision=decision),)}
    # XLA merges the identical sums that these calls repeat.
    total = OpCall("reduce_sum", _sum, 1, (True,), (("axes", axes),), None)
    for reader in constants.readers[x]:
        if reader.op == "reduce_sum" and reader.call is None and sorted(reader.attrs["axes"]) == list(axes):
            changes[reader] = (replace(reader, call=total),)
    return changes, [fusion]


def _squared(value: Value, constants: Constants) -> Value | None:
    node = constants.producers.get(value)
    if node is None:
        return None
    power = node.op == "square" or (node.op == "integer_pow" and node.attrs["y"] == 2)
    return node.inputs[0] if power or (node.op == "mul" and node.inputs[0] is node.inputs[1]) else None


def is_statistic(value: Value, constants: Constants) -> bool:
    """Whether it is a sum, rescaled and reshaped."""
    node = constants.producers.get(value)
    while node is not None and node.op in ("div", "mul", "broadcast_in_dim", "reshape", "stop_gradient"):
        node = constants.producers.get(max(node.inputs, key=lambda operand: len(operand.shape)))
    return node is not None and node.op == "reduce_sum"


def _sum(x: Array, *, axes: tuple[int, ...]) -> Array:
    return jnp.squeeze(mean_and_squares(x, axes)[0], axes) * math.prod(x.shape[axis] for axis in axes)


def _squared_distances(x: Array, centre: Array, *, axes: tuple[int, ...]) -> Array:
    mean, squares = mean_and_squares(x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    return jnp.squeeze(squares + count * jnp.square(mean - centre), axes)
