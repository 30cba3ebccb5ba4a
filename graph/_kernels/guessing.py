"""Rounding terms to FP8 in the pass that computes them, before their peak is known.

The scale is guessed from a sample of the rows, with headroom. The pass also finds the true peak, and if that
needs another scale, a second pass starts over. Otherwise the second pass ends at once. So nothing is ever
clipped: a low guess costs time, and a high one costs the smallest values at most the headroom's octaves.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._sharding import most_devices
from .quantising import Quantised, Quantising, evaluated, in_both_layouts
from .terms import FLOAT, INT, Term

# The sample has one row in so many. It is odd, or in a batch of short sequences all could be first tokens.
_STRIDE = 33
# Beside outliers, the typical value has no range to spare. Headroom leaves it this many octaves above the
# subnormals, or is not taken.
_MARGIN = 3


def quantised_by_guess(
    job: Quantising, values: Mapping[Term, Array], headroom: int
) -> tuple[list[Quantised], list[Array]]:
    """The job's arrays and its sums, from values as `in_both_layouts` takes them.

    The `headroom` is the most octaves by which a guess exceeds the sample's peak.
    """
    # Merging the leading axes could move rows between devices, so it samples the longest.
    axis = int(np.argmax(next(iter(values.values())).shape[: job.leading]))
    sample = evaluated(job, _sampled(values, axis))
    guesses = [_guess([sample[term] for term in terms], axis, job.dtype, headroom) for terms in job.members]
    first = in_both_layouts(job._replace(finds_peaks=True), values, guesses)
    layouts = in_both_layouts(
        job._replace(summed=()), values, first.peaks, [*guesses, *first.layouts]
    ).layouts
    return list(map(Quantised, layouts[::2], first.peaks, layouts[1::2])), first.sums


def _sampled(values: Mapping[Term, Array], axis: int) -> dict[Term, Array]:
    """It has the first row, as the worst outliers often lie in a first token, and at least one other."""
    # Without the barrier, XLA would keep the forward pass's sample for the backward pass's.
    arrays = lax.optimization_barrier(list(values.values()))
    stride = min(_STRIDE, arrays[0].shape[axis] - 1)
    return {name: lax.slice_in_dim(x, 0, None, stride, axis) for name, x in zip(values, arrays, strict=True)}


def _guess(samples: Sequence[Array], axis: int, dtype: np.dtype, headroom: int) -> Array:
    peak, typical = _peak_and_typical(samples, axis)
    limits = jnp.finfo(dtype)
    spare = typical * (float(limits.max) / float(limits.smallest_normal) / 2**_MARGIN)
    wanted = jnp.minimum(peak * 2**headroom, jnp.finfo(FLOAT).max)
    return jnp.maximum(peak, jnp.minimum(wanted, spare))


def _peak_and_typical(samples: Sequence[Array], axis: int) -> tuple[Array, Array]:
    """The typical size is a geometric mean, which a few outliers hardly move, and the least of any sample.

    It leaves out zeros, and the first row, which is too large a part of a short sample.
    """
    sizes = [jnp.abs(x.astype(FLOAT)) for x in samples]
    counted = [(x != 0) & (lax.broadcasted_iota(INT, x.shape, axis) > 0) for x in sizes]
    logs = [jnp.log2(jnp.where(counts, x, 1)) for x, counts in zip(sizes, counted, strict=True)]
    peak, *sums = _max_and_sums(
        functools.reduce(jnp.maximum, sizes), *logs, *(x.astype(FLOAT) for x in counted)
    )
    pairs = zip(sums[: len(sizes)], sums[len(sizes) :], strict=True)
    means = (jnp.where(count > 0, total / jnp.maximum(count, 1), np.inf) for total, count in pairs)
    return peak, jnp.exp2(functools.reduce(jnp.minimum, means))


def _max_and_sums(*arrays: Array) -> Sequence[Array]:
    """The first array's maximum, and the sum of each other one."""

    def merged(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, ...]:
        return jnp.maximum(a[0], b[0]), *map(jnp.add, a[1:], b[1:])

    # A single reduction saves launches, but across devices it would take many collectives.
    if most_devices(jax.typeof(arrays[0])) > 1:
        return [arrays[0].max(), *map(jnp.sum, arrays[1:])]
    results: Sequence[Array] = lax.reduce(
        arrays, (np.float32(0),) * len(arrays), merged, range(arrays[0].ndim)
    )
    return results
