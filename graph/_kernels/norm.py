"""A norm's `(x - mean) * r * scale + bias` as one multiply and add.

Each broadcast operand costs the backward pass a sum over the whole tensor. Two sums fit in one kernel.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .kernel import Kernel


def normalised(x: Array, mean: Array, gain: Array, shift: Array) -> Array:
    """`(x - mean) * gain + shift`, arranged so that its gradient needs two sums over `x` and not three."""
    fixed = lax.stop_gradient(mean)
    return (x - fixed) * gain + (shift - _zero_times(mean - fixed, gain))


@jax.custom_jvp
def _zero_times(zero: Array, factor: Array) -> Array:
    """A product that is there for its derivative. Its value must not be NaN beside an infinity."""
    return jnp.zeros_like(zero * factor)


_zero_times.defjvp(lambda x, dx: (_zero_times(*x), dx[0] * x[1] + x[0] * dx[1]))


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
