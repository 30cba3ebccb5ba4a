"""Max pooling whose gradient is elementwise. XLA's own is a scatter, with an index array for each axis."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._device import Device
from .kernel import Call, Kernel

# The gradient has a term for each element of the window.
_MOST_TAPS = 16

Ints = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


class Pool(NamedTuple):
    window: Ints
    strides: Ints
    padding: Padding


def max_pool(x: Array, *, window: Ints, strides: Ints, padding: Padding) -> Array:
    """`lax.reduce_window` with `max`. Among equal maxima, the first takes the gradient."""
    axes = zip(jax.typeof(x).sharding.spec, window, strides, padding, strict=True)
    crosses_devices = any(split and (size, step, *sides) != (1, 1, 0, 0) for split, size, step, sides in axes)
    if math.prod(window) > _MOST_TAPS or crosses_devices:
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
        # `maximum` would share a second derivative among ties.
        winner, best = jnp.where(tap > best, i, winner), jnp.where((tap > best) | jnp.isnan(tap), tap, best)
    # The barrier makes XLA keep the winners, one byte each, and not search for them again.
    best, winner = lax.optimization_barrier((best, winner))
    terms = (jnp.where(winner == i, tap, 0) for i, tap in enumerate(taps(tangents[0], 0)))
    return best, functools.reduce(jnp.add, terms)


def _forward(pool: Pool, x: Array) -> list[Array]:
    return [_max_pool(x, *pool)]


def _refuses(call: Call, _: Device) -> str | None:
    taps = math.prod(call.settings.window)
    return f"its window of {taps} elements is over {_MOST_TAPS}" if taps > _MOST_TAPS else None


WINNERS = Kernel(
    "winners_pool",
    lambda _: "which remembers each winner, so that its gradient needs no scatter",
    _forward,
    refuses=_refuses,
)
