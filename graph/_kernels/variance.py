"""Statistics that are usually taken in two passes over the data, in one."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# One element in this many at least is sampled. At worst, when the sample holds all the outliers, the variance
# loses this factor of fp32's precision.
_SPARSEST_SAMPLE = 1024


def is_sharded(x: Array) -> bool:
    """Whether its type says so. Such an array cannot be sliced or reduced at will."""
    return any(jax.typeof(x).sharding.spec)


def mean_and_squares(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """The mean along `axes` and the sum of squared distances from it, with the axes kept.

    E[x^2] - E[x]^2 cancels when the mean dwarfs the spread, so the data is first centred on the mean of a
    small sample.
    """
    fixed = all(isinstance(size, int) and size for size in x.shape)
    if not fixed or is_sharded(x):
        mean = jnp.mean(x, axes, keepdims=True)
        return mean, jnp.sum(jnp.square(x - mean), axes, keepdims=True)
    count = math.prod(x.shape[axis] for axis in axes)
    sample = x[_sample(x, axes)]
    guess = lax.stop_gradient(jnp.mean(sample, axes, keepdims=True))
    centred = x - guess
    total, squares = (jnp.sum(part, axes, keepdims=True) for part in (centred, jnp.square(centred)))
    spread = squares - total * (total / count)
    return guess + total / count, jnp.where(spread < 0, 0, spread)


def _sample(x: Array, axes: Sequence[int]) -> tuple[slice, ...]:
    cuts, thinning = [slice(None)] * x.ndim, _SPARSEST_SAMPLE
    # A batch may be split among devices, so it is cut only if it is the one axis.
    for axis in reversed([axis for axis in axes if axis] or axes):
        size = x.shape[axis]
        taken = math.ceil(size / thinning)
        cuts[axis] = slice((size - taken) // 2, (size + taken) // 2)
        thinning = thinning * taken // size
    return tuple(cuts)


def normalised(x: Array, mean: Array, gain: Array, shift: Array) -> Array:
    """`(x - mean) * gain + shift`, arranged so that its gradient needs two sums over `x` and not three."""
    fixed = lax.stop_gradient(mean)
    return (x - fixed) * gain + (shift - (mean - fixed) * gain)


@jax.custom_jvp
def peak_and_total(x: Array) -> tuple[Array, Array]:
    """The maximum of the last axis, which has no derivative, and the sum of `exp(x - maximum)`."""
    lowest = np.array(jnp.finfo(x.dtype).min, x.dtype)
    if is_sharded(x):
        peak = jnp.max(x, -1, initial=lowest)
        return peak, jnp.sum(jnp.exp(x - peak[..., None]), -1)

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        gap = a[0] - b[0]
        shrink = jnp.exp(-jnp.abs(gap))
        return jnp.maximum(a[0], b[0]), jnp.where(gap > 0, a[1] + b[1] * shrink, a[1] * shrink + b[1])

    # Merging is slow, so each step brings several classes. With the floor, masked ones give no inf - inf.
    parts = jnp.split(x, 4 if isinstance(x.shape[-1], int) and x.shape[-1] % 4 == 0 else 1, -1)
    peaks = functools.reduce(jnp.maximum, parts, jnp.asarray(lowest))
    pairs = (peaks, functools.reduce(jnp.add, (jnp.exp(part - peaks) for part in parts)))
    peak, total = lax.reduce(pairs, (lowest, np.zeros((), x.dtype)), merge, (x.ndim - 1,))
    return peak, total


@peak_and_total.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (x,), (dx,) = primals, tangents
    peak, total = peak_and_total(x)
    return (peak, total), (jnp.zeros_like(peak), jnp.sum(jnp.exp(x - peak[..., None]) * dx, -1))


@jax.custom_jvp
def pick(x: Array, classes: Array) -> Array:
    """Element `classes[...]` of each row of `x`.

    The gradient of a gather is a scatter, which makes XLA store its fp32 operand. This one is a comparison,
    which fuses with its neighbours.
    """
    if is_sharded(x):
        return _compared(x, classes)
    return jnp.take_along_axis(x, classes[..., None], -1, mode="clip")[..., 0]


def _compared(x: Array, classes: Array) -> Array:
    chosen = lax.broadcasted_iota(classes.dtype, x.shape, x.ndim - 1) == classes[..., None]
    return jnp.sum(jnp.where(chosen, x, 0), -1)


pick.defjvp(lambda primals, tangents: (pick(*primals), _compared(tangents[0], primals[1])))


def integer_cross_entropy(logits: Array, labels: Array, classes: int, ignore_index: int | None) -> Array:
    """Over the last axis. A label that names none of the `classes` gives NaN, unless it is ignored."""
    labels = labels.astype(int)  # A narrow or unsigned type could hold neither bound.
    peak, total = peak_and_total(logits)
    loss = jnp.log(total) - (pick(logits, labels) - peak)
    loss = jnp.where((labels >= 0) & (labels < classes), loss, jnp.nan)
    return loss if ignore_index is None else jnp.where(labels == ignore_index, 0, loss)
