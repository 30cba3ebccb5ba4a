"""A norm's `(x - mean) * r * scale + bias` as one multiply and add.

Each broadcast operand costs the backward pass a sum over the whole tensor. Two sums fit in one kernel.
"""

import jax.numpy as jnp
from jax import Array, lax

from .kernel import Kernel


def normalised(x: Array, mean: Array, gain: Array, shift: Array) -> Array:
    """`(x - mean) * gain + shift`, arranged so that its gradient needs two sums over `x` and not three."""
    fixed = lax.stop_gradient(mean)
    zero = (mean - fixed) * gain  # It is there for its derivative, and must not be NaN beside an infinity.
    return (x - fixed) * gain + (shift - jnp.where(jnp.isnan(zero), 0, zero))


def _forward(steps: tuple[str, ...], x: Array, mean: Array, *others: Array) -> list[Array]:
    """`steps` names the op that applies each of the `others` to `x - mean`: add, mul or div."""
    gain, shift = jnp.ones_like(mean), jnp.zeros_like(mean)
    for i, (step, other) in enumerate(zip(steps, others, strict=True)):
        if step == "add":
            shift += other
            continue
        scaled = jnp.multiply if step == "mul" else jnp.divide
        gain = scaled(gain, other)
        if "add" in steps[:i]:  # Until then the shift is zero, which an infinite scale would make NaN.
            shift = scaled(shift, other)
    return [normalised(x, mean, gain, shift)]


FOLDED = Kernel(
    "folded_norm", lambda _: "one multiply and add, whose gradient takes two sums", _forward, elementwise=True
)
