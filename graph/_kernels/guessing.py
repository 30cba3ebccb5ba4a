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
from .quantising import E4M3, E5M2, Quantised, Quantising, evaluated, in_both_layouts
from .terms import FLOAT, Term

# The sample has one row in so many, and so a sequence's first token, where the worst outliers often lie.
_STRIDE = 32
# As factors on the sample's peak. Gradients have longer tails, and E5M2 has twice the octaves.
_HEADROOM = {E4M3: 4, E5M2: 16}
# Beside outliers, the typical value has no range to spare. Headroom leaves it this many octaves above the
# subnormals, or is not taken.
_MARGIN = 3


def quantised_by_guess(job: Quantising, values: Mapping[Term, Array]) -> tuple[list[Quantised], list[Array]]:
    """The job's arrays and its sums. The values are as `in_both_layouts` takes them."""
    sample = evaluated(job, _sampled(values, job.leading))
    guesses = [_guess([sample[term] for term in terms], job.dtype) for terms in job.members]
    made, count = in_both_layouts(job._replace(finds_peaks=True), values, guesses), len(guesses)
    layouts, sums = made[: 2 * count], made[2 * count : -count]
    peaks = [lax.bitcast_convert_type(bits, FLOAT) for bits in made[-count:]]
    layouts = in_both_layouts(job._replace(summed=()), values, peaks, [*guesses, *layouts])
    return list(map(Quantised, layouts[::2], peaks, layouts[1::2])), sums


def _sampled(values: Mapping[Term, Array], leading: int) -> dict[Term, Array]:
    """Along the longest of the leading axes. Merging those could move rows between devices."""
    axis = int(np.argmax(next(iter(values.values())).shape[:leading]))
    # Or XLA would keep the forward pass's sample for the backward pass's.
    arrays = lax.optimization_barrier(list(values.values()))
    return {name: lax.slice_in_dim(x, 0, None, _STRIDE, axis) for name, x in zip(values, arrays, strict=True)}


def _guess(samples: Sequence[Array], dtype: np.dtype) -> Array:
    peak, typical = _peak_and_typical(samples)
    limits = jnp.finfo(dtype)
    spare = typical * (float(limits.max) / float(limits.smallest_normal) / 2**_MARGIN)
    wanted = jnp.minimum(peak * _HEADROOM[dtype], jnp.finfo(FLOAT).max)
    return jnp.maximum(peak, jnp.minimum(wanted, spare))


def _peak_and_typical(samples: Sequence[Array]) -> tuple[Array, Array]:
    """The typical size is the geometric mean of those that are not zero, as a few outliers hardly move it."""

    def merged(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array, Array]:
        return jnp.maximum(a[0], b[0]), a[1] + b[1], a[2] + b[2]

    sizes = (jnp.abs(x.astype(FLOAT)) for x in samples)
    each = functools.reduce(
        merged, ((x, jnp.log2(jnp.where(x != 0, x, 1)), (x != 0).astype(FLOAT)) for x in sizes)
    )
    if most_devices(jax.typeof(samples[0])) == 1:  # One reduction takes fewer launches, but many collectives.
        peak, octaves, count = lax.reduce(each, (np.float32(0),) * 3, merged, range(samples[0].ndim))
    else:
        peak, octaves, count = each[0].max(), each[1].sum(), each[2].sum()
    return peak, jnp.exp2(octaves / jnp.maximum(count, 1))
