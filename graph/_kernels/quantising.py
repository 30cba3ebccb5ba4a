"""Scaling an array and rounding it to FP8, in the one or two layouts that its products read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import hopper
from .products import PRODUCTS
from .split import PEAK
from .terms import FLOAT, Term, evaluate, variable

# Keeps the scale of an all-zero tensor finite.
_SMALLEST_PEAK = 1e-30
# Of the quantise kernel: so many FP8 numbers fill a line of shared memory.
TILE = 128
_MANTISSA = np.uint32(2**23 - 1)  # Of fp32.
E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
_ITSELF = variable("itself", FLOAT)
# As the name of a value, both PRODUCTS, with an axis of 2 after the leading ones.
STACK = variable("both products", FLOAT)


class Quantised(NamedTuple):
    values: Array
    peak: Array  # No original value is larger. It sets their scale.
    # The values with their last axes first. FP8 matrix units sum only along an operand's last axes, so of the
    # two products that read it, one needs this. Where it is None, XLA transposes the values.
    turned: Array | None = None


def scale_for(peak: Array, *dtypes: Any) -> Array:
    """What to multiply FP8 values by, for one peak or for a vector with one for each of the dtypes.

    A non-finite value makes the scale non-finite, and so the whole product: the loss scaler sees it.
    """
    shares = np.array([1 / float(jnp.finfo(dtype).max) for dtype in dtypes], FLOAT).reshape(peak.shape)
    return _power_of_two(jnp.maximum(peak.astype(FLOAT), _SMALLEST_PEAK) * shares)


def peak_of(x: Array) -> Array:
    return jnp.max(jnp.abs(x), initial=None if x.size else 0)  # An initial value takes a launch.


def peak_bits(x: Array) -> Array:
    return jnp.max(lax.bitcast_convert_type(jnp.abs(x.astype(FLOAT)), PEAK))


def quantised(x: Array, dtype: Any, *, leading: int | None = None) -> Quantised:
    """Given how many axes are `leading`, it is also turned."""
    x, peak = _with_peak(x)
    if leading is None:
        return Quantised(_rounded(x, peak, dtype), peak)
    job = Quantising((_ITSELF,), (), dtype, leading)
    values, turned = in_both_layouts(job, {_ITSELF: x}, [peak]).layouts
    return Quantised(values, peak, turned)


def quantised_stack(matrices: Sequence[Array], dtype: Any) -> Quantised:
    """Two of them with one scale, as [rows, 2, columns]."""
    arrays, peaks = zip(*map(_with_peak, matrices), strict=True)
    job, peak = Quantising(PRODUCTS, (), dtype, 1, stacks=True), jnp.maximum(*peaks)
    values, turned = in_both_layouts(job, dict(zip(PRODUCTS, arrays, strict=True)), [peak]).layouts
    return Quantised(values, peak, turned)


def _with_peak(x: Array) -> tuple[Array, Array]:
    # It is read twice, for its peak and to be scaled. Without the barrier, XLA would read it in fp32, and
    # could skip the rounding to bf16 for one reader and not for another.
    both: tuple[Array, Array] = lax.optimization_barrier((x, peak_of(x)))
    return both


def _power_of_two(x: Array) -> Array:
    """The least that is not below `x`. It scales without rounding, in bf16 too."""
    raised = (lax.bitcast_convert_type(x, np.uint32) + _MANTISSA) & ~_MANTISSA  # Any bit of it carries.
    return jnp.where(x < np.inf, lax.bitcast_convert_type(raised, FLOAT), x)


def _rounded(x: Array, peak: Array, dtype: Any) -> Array:
    """It is stored, as XLA is faster at transposing it than at rounding while it transposes."""
    values: Array = lax.optimization_barrier((x.astype(FLOAT) * (1 / scale_for(peak, dtype))).astype(dtype))
    return values


class Quantising(NamedTuple):
    """Elementwise terms to round to bf16, then to FP8. Each takes the room of an array that is read."""

    terms: tuple[Term, ...]
    summed: tuple[Term, ...]  # Over the leading axes, in fp32 and with no scale.
    dtype: Any
    leading: int
    stacks: bool = False  # Its two terms leave as one array, with an axis of 2 after the leading ones.
    # It is given guesses, and gives for each the true peak, or the guess if that is larger.
    finds_peaks: bool = False

    @property
    def staged(self) -> list[Term]:
        return [*self.terms, *(term for term in dict.fromkeys(self.summed) if term not in self.terms)]

    @property
    def members(self) -> list[tuple[Term, ...]]:
        """The terms of each array that it rounds. An array has one scale."""
        return [self.terms] if self.stacks else [(term,) for term in self.terms]


class Rounded(NamedTuple):
    layouts: list[Array]  # Each array as it lies, and then turned.
    sums: list[Array]
    peaks: list[Array]  # If the job finds them.


def evaluated(job: Quantising, values: Mapping[Term, Array]) -> dict[Term, Array]:
    """Its staged terms, in bf16."""
    known = {name: x.astype(FLOAT) for name, x in values.items()}
    if STACK in known:
        known.update(zip(PRODUCTS, jnp.unstack(known.pop(STACK), axis=job.leading), strict=True))
    shape = jnp.broadcast_shapes(*(x.shape for x in known.values()))
    return {t: jnp.broadcast_to(evaluate(t, known), shape).astype(jnp.bfloat16) for t in job.staged}


def in_both_layouts(
    job: Quantising, values: Mapping[Term, Array], peaks: Sequence[Array], earlier: Sequence[Array] = ()
) -> Rounded:
    """The job's arrays, each scaled for its peak.

    The values have one rank, but for a STACK. The bf16 ones are whole and come first, and the fp32 ones have
    size 1 on the leading axes. `earlier` has the peaks and then the layouts of an earlier call with these
    values. The kernel overwrites those if a scale differs, and else has nothing to do.
    """
    names = list(values)
    rank = values[names[0]].ndim - (names[0] == STACK)
    order = (*range(job.leading, rank + job.stacks), *range(job.leading))
    cut = len(names) + len(peaks)

    def plain(*arrays: Array) -> list[Array]:
        staged = evaluated(job, dict(zip(names, arrays, strict=False)))
        members = [[staged[term] for term in terms] for terms in job.members]
        pairs = list(zip(members, arrays[len(names) : cut], strict=True))
        rounded = [[_rounded(x, peak, job.dtype) for x in xs] for xs, peak in pairs]
        joined = [jnp.stack(xs, job.leading) if job.stacks else xs[0] for xs in rounded]
        sums = [staged[term].sum(range(job.leading), FLOAT) for term in job.summed]
        found = [
            peak_bits(jnp.stack([peak, *(peak_of(x).astype(FLOAT) for x in xs)]))
            for xs, peak in pairs
            if job.finds_peaks
        ]
        return [*(each for x in joined for each in (x, x.transpose(order))), *sums, *found]

    def native(*arrays: Array) -> list[Array]:
        from .mosaic import quantise

        flat = {
            name: x.reshape(math.prod(x.shape[: job.leading]), *[2] * (name == STACK), -1)
            for name, x in zip(names, arrays, strict=False)
        }
        first = flat[names[0]]
        # One device's part may not fit.
        if any(size % TILE for size in (len(first), first.shape[-1])):
            return plain(*arrays)
        found = quantise.both_layouts(job, flat, arrays[len(names) : cut], arrays[cut:])
        return [x.reshape(like.shape) for x, like in zip(found, jax.eval_shape(plain, *arrays), strict=True)]

    axes = tuple(f"axis{i}" for i in range(rank))
    stacked = (*axes[: job.leading], None, *axes[job.leading :])
    own = stacked if job.stacks else axes
    layouts = [own, tuple(own[i] for i in order)] * len(peaks)
    operands = [stacked if name == STACK else axes for name in names] + [()] * len(peaks)
    results = layouts + [axes[job.leading :]] * len(job.summed) + [()] * (len(peaks) * job.finds_peaks)
    run = hopper.on_hopper(native, plain, operands + ([()] * len(peaks) + layouts) * bool(earlier), results)
    made, end = list(run(*values.values(), *peaks, *earlier)), len(layouts) + len(job.summed)
    found = [lax.bitcast_convert_type(bits, FLOAT) for bits in made[end:]]
    return Rounded(made[: len(layouts)], made[len(layouts) : end], found)
