"""Max pooling whose gradient is elementwise. XLA's own is a scatter, with an index array for each axis."""

import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The gradient has a term for each element of the window.
MOST_TAPS = 16

Ints = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


def max_pool(x: Array, *, window: Ints, strides: Ints, padding: Padding) -> Array:
    """`lax.reduce_window` with `max`. Among equal maxima, the first takes the gradient."""
    axes = zip(jax.typeof(x).sharding.spec, window, strides, padding, strict=True)
    crosses_devices = any(split and (size, step, *sides) != (1, 1, 0, 0) for split, size, step, sides in axes)
    if math.prod(window) > MOST_TAPS or crosses_devices:
        return _maximum(x, window, strides, padding)
    return _max_pool(x, window, strides, padding)


def _maximum(x: Array, window: Ints, strides: Ints, padding: Padding) -> Array:
    maximum: Array = lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, window, strides, padding)
    return maximum


_max_pool = jax.custom_jvp(_maximum, nondiff_argnums=(1, 2, 3))


@_max_pool.defjvp
def _(
    window: Ints, strides: Ints, padding: Padding, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    def taps(x: Array, fill: float) -> Iterator[Array]:
        padded = lax.pad(x, np.array(fill, x.dtype), [(*sides, 0) for sides in padding])
        for start in itertools.product(*map(range, window)):
            limit = [n - size + 1 + i for n, size, i in zip(padded.shape, window, start, strict=True)]
            yield lax.slice(padded, start, limit, strides)

    best, *others = taps(primals[0], -np.inf)
    winner = jnp.zeros_like(best, np.int8)
    for i, tap in enumerate(others, 1):
        winner, best = jnp.where(tap > best, i, winner), jnp.maximum(best, tap)
    # The barrier makes XLA keep the winners, one byte each, and not search for them again.
    best, winner = lax.optimization_barrier((best, winner))
    terms = (jnp.where(winner == i, tap, 0) for i, tap in enumerate(taps(tangents[0], 0)))
    return best, functools.reduce(jnp.add, terms)
