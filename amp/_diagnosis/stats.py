"""The summary of an array: a few hundred numbers, reduced on the device.

The fp32 run and the mixed run never meet, so their distance comes from a sketch: each run adds its elements,
with the same pseudo-random signs, into `BUCKETS` sums. Two sketches are about as far apart as the arrays.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

BUCKETS = 64
_SIGN = np.uint32(0x80000000)
_INFINITY = np.uint32(0x7F800000)


class Summary(NamedTuple):
    """Arrays of shape [tap, bucket]. Magnitudes are held as bit patterns, whose reductions XLA vectorises."""

    peak: Any
    least: Any  # Negated, so that it too is a maximum.
    nonfinite: Any
    nonzero: Any
    too_large: Any
    too_small: Any
    visits: Any
    sketch: Any
    squares: Any
    harm: Any


def nothing(rows: int) -> Summary:
    return Summary._make(jnp.zeros((rows, BUCKETS), dtype) for dtype in [np.uint32] * 7 + [np.float32] * 3)


def merged(one: Sequence[Any], other: Sequence[Any]) -> tuple[Any, ...]:
    pairs = enumerate(zip(one, other, strict=True))
    return tuple((lax.max if field < 2 else lax.add)(a, b) for field, (a, b) in pairs)


def folded(stacked: Summary) -> Summary:
    """Merge along the first axis."""
    return Summary._make(x.max(0) if i < 2 else x.sum(0, x.dtype) for i, x in enumerate(stacked))


@functools.partial(jax.jit, static_argnames="half")
def summarise(x: Array, primal: Array | None = None, *, salt: Any, half: str) -> Summary:
    """Of fp32 [tap, bucket, element]. With `primal`, `x` is the gradient of that. `salt` varies the signs."""
    limits = jnp.finfo(half)
    bits = lax.bitcast_convert_type(x, np.uint32)
    finite = (bits & ~_SIGN) < _INFINITY
    size = jnp.where(finite, bits & ~_SIGN, np.uint32(0))
    flushes = (size > 0) & (size <= _bits(float(limits.smallest_subnormal) / 2))
    flags = (~finite, size > 0, size > _bits(float(limits.max)), flushes)
    counts = (size, -size, *(flag.astype(np.uint32) for flag in flags))
    counted = lax.reduce(counts, (np.uint32(0),) * len(counts), merged, (2,))

    signed = jnp.where(finite, bits ^ _signs(x.shape, salt), np.uint32(0))
    signed = lax.bitcast_convert_type(signed, np.float32)
    terms = [signed, signed * signed]
    if primal is not None:
        rounding = primal.astype(half).astype(np.float32) - primal
        terms.append(jnp.where(jnp.isfinite(rounding), jnp.square(signed * rounding), np.float32(0)))
    sums = lax.reduce(tuple(terms), (np.float32(0),) * len(terms), _added, (2,))
    harm = sums[2] if primal is not None else jnp.zeros_like(sums[0])
    return Summary._make((*counted, jnp.ones_like(counted[0]), *sums[:2], harm))


def _added(one: Sequence[Array], other: Sequence[Array]) -> tuple[Array, ...]:
    return tuple(map(lax.add, one, other))


def _bits(number: float) -> np.uint32:
    return np.float32(number).view(np.uint32)


def _signs(shape: tuple[int, ...], salt: Any) -> Array:
    row, column = (lax.broadcasted_iota(np.uint32, shape, axis) for axis in (1, 2))
    mixed: Array = column * np.uint32(0x9E3779B1) + (row * np.uint32(0x7FEB352D) + salt)
    mixed = (mixed ^ (mixed >> np.uint32(15))) * np.uint32(0x85EBCA6B)
    return (mixed ^ (mixed >> np.uint32(13))) * np.uint32(0xC2B2AE35) & _SIGN


class Stats(NamedTuple):
    """An array over all of its visits. Magnitudes leave out zeros and non-finite elements."""

    peak: float
    least: float
    size: int
    nonfinite: int
    nonzero: int
    too_large: int  # For the half type.
    too_small: int
    norm: float
    # Of a gradient: the norm of the changes, to first order, that rounding each element of its value causes.
    harm: float
    sketch: np.ndarray[Any, Any]


def unpack(stacked: Summary, sizes: Sequence[int]) -> list[Stats]:
    """One for each row, whose array has that number of elements."""
    peak, least = stacked.peak.max(1).view(np.float32), (-stacked.least.max(1)).view(np.float32)
    counts = (count.sum(1, np.int64) for count in stacked[2:6])
    with np.errstate(all="ignore"):
        sketch = stacked.sketch.astype(np.float64)
        norm, harm = (np.sqrt(x.sum(1, np.float64)) for x in (stacked.squares, stacked.harm))
        # Squares leave fp32's range long before the sketch does.
        norm = np.where((peak > 1e-15) & (peak < 1e15), norm, np.linalg.norm(sketch, axis=1))
    columns = (peak, least, stacked.visits[:, 0] * np.asarray(sizes, np.int64), *counts, norm, harm)
    return list(map(Stats._make, zip(*(column.tolist() for column in columns), sketch, strict=True)))


def distance(wanted: Stats | None, got: Stats | None, scale: float = 1.0) -> float | None:
    """The relative L2 error of `got / scale`, as the sketches estimate it. None if they cannot."""
    if wanted is None or got is None or not wanted.size:
        return None
    if got.nonfinite > wanted.nonfinite:
        return math.inf
    if got.size != wanted.size or not wanted.norm:
        return None
    return float(np.linalg.norm(got.sketch / scale - wanted.sketch)) / wanted.norm
