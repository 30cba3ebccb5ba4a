"""A norm's `(x - mean) * r * scale + bias` as one multiply and add, where the statistics are per channel.

Each broadcast operand costs the backward pass a sum over the whole tensor. Two sums fit in one kernel.
"""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...graph._ir import FLOAT32, Decision, Node, Value, dtypes_of
from ...graph._kernels.variance import normalised
from ...graph._op import OpCall
from ..matching.constants import Constants
from ..matching.edits import Changes, Outcome
from .variance import FEWEST_TERMS, is_statistic


def folded_affine(node: Node, constants: Constants) -> tuple[Changes, list[Outcome]] | None:
    if node.op != "sub" or node.outputs[0].dtype != FLOAT32 or not is_statistic(node.inputs[1], constants):
        return None
    (x, mean), last = node.inputs, node
    if x.shape != node.outputs[0].shape or not all(isinstance(size, int) for size in x.shape):
        return None
    steps: list[tuple[str, Value]] = []
    while step := _next_step(last.outputs[0], [mean, *(other for _, other in steps)], constants):
        last, other = step
        steps.append((last.op, other))
        if len(constants.readers[last.outputs[0]]) > 1:
            break  # The others would compute it again, the slow way.
    if len(steps) < 2:
        return None
    inputs, attrs = (x, mean, *(other for _, other in steps)), {"steps": tuple(op for op, _ in steps)}
    call = OpCall("fma", _folded, 1, (True,) * len(inputs), tuple(attrs.items()), None)
    decision = Decision(dtypes_of(inputs), (FLOAT32,), "a norm's mean, scales and bias, folded together")
    folded = replace(
        last, op=call.name, inputs=inputs, attrs=attrs, primitive=None, call=call, decision=decision
    )
    # The subtraction stays for its other readers. Listing it lets a `deny` on it stop the fold.
    return {node: (node,), last: (folded,)}, [
        Outcome("norm", last.origin, True, "its gradient takes two sums")
    ]


def _next_step(value: Value, so_far: list[Value], constants: Constants) -> tuple[Node, Value] | None:
    """A reader that scales or shifts `value`, if all the operands together are still far smaller."""
    for reader in constants.readers[value]:
        if reader.op not in ("mul", "div", "add") or reader.call or reader.outputs[0].shape != value.shape:
            continue
        other = reader.inputs[reader.inputs[0] is value]
        joint = np.broadcast_shapes(*(operand.shape for operand in (other, *so_far)))
        small = math.prod(joint) * FEWEST_TERMS <= math.prod(value.shape)
        if small and (reader.op != "div" or reader.inputs[0] is value):
            return reader, other
    return None


def _folded(x: Array, mean: Array, *others: Array, steps: tuple[str, ...]) -> Array:
    gain, shift = jnp.ones_like(mean), jnp.zeros_like(mean)
    for step, other in zip(steps, others, strict=True):
        if step == "add":
            shift += other
        else:
            gain, shift = (gain * other, shift * other) if step == "mul" else (gain / other, shift / other)
    return normalised(x, mean, gain, shift)
