"""A norm's `(x - mean) * r * scale + bias` as one multiply and add.

Each broadcast operand costs the backward pass a sum over the whole tensor. Two sums fit in one kernel.
"""

import jax.numpy as jnp
from jax import Array, lax

from .kernel import Kernel


def normalised(x: Array, mean: Array, gain: Array, shift: Array) -> Array:
    """`(x - mean) * gain + shift`, arranged so that its gradient needs two sums over `x` and not three."""
    fixed = lax.stop_gradient(mean)
    return (x - fixed) * gain + (shift - (mean - fixed) * gain)


def _forward(steps: tuple[str, ...], x: Array, mean: Array, *others: Array) -> list[Array]:
    """`steps` names the op that applies each of the `others` to `x - mean`: add, mul or div."""
    gain, shift = jnp.ones_like(mean), jnp.zeros_like(mean)
    for step, other in zip(steps, others, strict=True):
        if step == "add":
            shift += other
        else:
            gain, shift = (gain * other, shift * other) if step == "mul" else (gain / other, shift / other)
    return [normalised(x, mean, gain, shift)]


FOLDED = Kernel(
    "folded_norm", lambda _: "one multiply and add, whose gradient takes two sums", _forward, elementwise=True
)
