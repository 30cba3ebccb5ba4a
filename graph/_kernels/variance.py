"""A norm reads its data once for the mean and again for the variance. Once will do, both ways."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._device import Device
from .._sharding import is_sharded
from .kernel import Call, Kernel

# A shorter row is in registers for both passes.
FEWEST_TERMS = 64
# A sample holds one element in this many at least. At worst, when all the outliers lie in two samples, the
# rounding error of the sums grows by half this factor.
_SPARSEST_SAMPLE = 1024
# Where along an axis the samples lie. They are uneven, so that a peak and its mirror image hit just one.
_PLACES = (0.17, 0.44, 0.76)


def mean_and_squares(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """The mean along `axes` and the sum of squared distances from it, with the axes kept.

    E[x^2] - E[x]^2 cancels when the mean dwarfs the spread, so the data is first centred on a guess.
    """
    fixed = all(isinstance(x.shape[axis], int) for axis in axes) and x.size != 0
    if not fixed or is_sharded(x):
        mean = jnp.mean(x, axes, keepdims=True)
        return mean, jnp.sum(jnp.square(x - mean), axes, keepdims=True)
    count = math.prod(x.shape[axis] for axis in axes)
    guess = _guessed_mean(lax.stop_gradient(x), axes)
    centred = x - guess
    total, squares = (jnp.sum(part, axes, keepdims=True) for part in (centred, jnp.square(centred)))
    overflows = jnp.isinf(squares) & jnp.isfinite(total)  # Then it is infinite, and not inf - inf.
    spread = squares - jnp.where(overflows, 0, total * (total / count))
    return guess + total / count, jnp.where(spread < 0, 0, spread)


def _guessed_mean(x: Array, axes: Sequence[int]) -> Array:
    """The mean of the elementwise median of three small samples, which ignores a peak in any one of them."""
    a, b, c = (_sample(x, axes, which) for which in range(3))
    medians = jnp.clip(c, jnp.minimum(a, b), jnp.maximum(a, b))
    medians = jnp.where(jnp.isfinite(medians), medians, 0)  # Or an infinite mean would come out as NaN.
    # A division after the sum would take a launch of its own.
    return jnp.sum(medians / math.prod(a.shape[axis] for axis in axes), axes, keepdims=True)


def _sample(x: Array, axes: Sequence[int], which: int) -> Array:
    cuts, thinning = [slice(None)] * x.ndim, _SPARSEST_SAMPLE
    # A batch may be split among devices, so it is cut only if it is the one axis.
    for axis in reversed([axis for axis in axes if axis] or axes):
        size = x.shape[axis]
        taken = math.ceil(size / thinning)
        # Each axis takes the places in another order, or all three samples would lie on the diagonal.
        start = int(_PLACES[(which + axis) % 3] * (size - taken + 1))
        cuts[axis] = slice(start, start + taken)
        thinning = thinning * taken // size
    return x[tuple(cuts)]


class Moments(NamedTuple):
    """The results are so many copies of the plain sum, then the sum of squared distances from the mean."""

    axes: tuple[int, ...]
    sums: int


def _terms(moments: Moments, shape: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in moments.axes)


def _forward(moments: Moments, x: Array) -> list[Array]:
    mean, squares = (jnp.squeeze(part, moments.axes) for part in mean_and_squares(x, moments.axes))
    return [*[mean * _terms(moments, x.shape)] * moments.sums, squares]


def _refuses(call: Call, _: Device) -> str | None:
    terms = _terms(call.settings, call.operands[0].shape)
    return f"its {terms} terms (under {FEWEST_TERMS}) are read once anyway" if terms < FEWEST_TERMS else None


ONE_PASS = Kernel(
    "one_pass_variance",
    lambda _: "taken in the same pass over the data as the mean",
    _forward,
    refuses=_refuses,
    elementwise=True,
)
