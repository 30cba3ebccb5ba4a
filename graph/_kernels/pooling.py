"""Max pooling whose gradient is elementwise. XLA's own is a scatter, with an index array for each axis."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._device import Device
from .kernel import Call, Kernel
from .terms import INT

# The search has a step for each element of the window.
_MOST_TAPS = 16

Ints = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


class Pool(NamedTuple):
    window: Ints
    strides: Ints
    padding: Padding

    @property
    def reach(self) -> Ints:
        """How many strides it takes to cover the window."""
        return tuple(-(-size // step) for size, step in zip(self.window, self.strides, strict=True))

    @property
    def span(self) -> Ints:
        """The window, rounded up to whole strides."""
        return tuple(n * step for n, step in zip(self.reach, self.strides, strict=True))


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
    pool = Pool(window, strides, padding)
    # The barrier makes XLA keep the winners, one byte each, and not search for them again.
    best, winners = lax.optimization_barrier(_search(pool, *primals))
    return best, _at_winners(pool, winners, *tangents)


def _search(pool: Pool, x: Array) -> tuple[Array, Array]:
    """Each window's maximum, and the number of its place in the window's `span`."""
    padded = lax.pad(x, np.array(-np.inf, x.dtype), [(*sides, 0) for sides in pool.padding])
    limits, places = np.subtract(padded.shape, pool.window) + 1, list(np.ndindex(pool.window))
    best, *others = (lax.slice(padded, place, (limits + place).tolist(), pool.strides) for place in places)
    winners = jnp.zeros_like(best, np.int8 if math.prod(pool.span) <= 2**7 else INT)
    for place, tap in zip(places[1:], others, strict=True):
        winners = jnp.where(tap > best, int(np.ravel_multi_index(place, pool.span)), winners)
        # `maximum` would share a second derivative among ties.
        best = jnp.where((tap > best) | jnp.isnan(tap), tap, best)
    return best, winners


def _at_winners(pool: Pool, winners: Array, x: Array) -> Array:
    """The element of each window that won. It is written for the sake of its transpose, the gradient.

    The array is cut into cells of one stride. A cell lies in a few windows, so an element's gradient has
    that many terms: 4 for a window of 3 x 3 and a stride of 2, where a term for each tap would make 9.
    """
    margins = [n - 1 for n in pool.reach]
    counts = [n + margin for n, margin in zip(winners.shape, margins, strict=True)]
    cells, inside = _cells(pool, x, counts)
    # The number of each element's place in a span that starts with its cell.
    weights = [math.prod(pool.span[axis + 1 :]) for axis in range(x.ndim)]
    places = sum(lax.broadcasted_iota(INT, cells.shape, at) * weights[axis] for axis, at in inside.items())
    # XLA tests the bounds at every read of a padded array, unless it is stored with its margins.
    stored = lax.optimization_barrier if any(margins) else lambda array: array
    framed = stored(jnp.pad(winners, [(margin, margin) for margin in margins], constant_values=-1))

    def term(back: Ints) -> Array:
        """For the window that starts so many cells `back` from each cell."""
        starts = np.subtract(margins, back)
        own = lax.slice(framed, starts.tolist(), (starts + counts).tolist()).astype(INT)
        own -= int(np.dot(np.multiply(back, pool.strides), weights))
        won = jnp.where(jnp.expand_dims(own, [*inside.values()]) == places, cells, 0)
        return jnp.pad(won.sum([*inside.values()], x.dtype), [*zip(starts.tolist(), back, strict=True)])

    total = stored(functools.reduce(jnp.add, map(term, np.ndindex(pool.reach))))
    return lax.slice(total, margins, counts)


def _cells(pool: Pool, x: Array, counts: Sequence[int]) -> tuple[Array, dict[int, int]]:
    """`x` cut into `counts` cells, and for each strided axis, the new one that runs within a cell."""
    sizes = zip(pool.padding, counts, pool.strides, x.shape, strict=True)
    widths = [(low, count * step - low - size, 0) for (low, _), count, step, size in sizes]
    cells, inside = lax.pad(x, np.zeros((), x.dtype), widths), dict[int, int]()
    for axis, step in enumerate(pool.strides):
        if step > 1:  # One at a time, as JAX can follow an explicit sharding only through that.
            at = axis + len(inside)
            cells = cells.reshape(*cells.shape[:at], counts[axis], step, *cells.shape[at + 1 :])
            inside[axis] = at + 1
    return cells, inside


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
