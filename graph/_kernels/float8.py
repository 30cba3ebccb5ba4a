"""A matmul with E4M3 operands and an E5M2 gradient. Each tensor's largest value sets its scale."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._device import Device, default_device
from . import hopper
from .kernel import Call, Kernel
from .matmul import Dimensions
from .platforms import on_cuda

# Keeps the scale of an all-zero tensor finite.
_SMALLEST_PEAK = 1e-30
# Of the quantise kernel: so many FP8 numbers fill a line of shared memory.
TILE = 128
_MANTISSA = np.uint32(2**23 - 1)  # Of fp32.
_E4M3 = np.dtype(jnp.float8_e4m3fn)


class Float8(NamedTuple):
    dimensions: Dimensions
    weight: int  # The position of the operand that is one.


class Quantised(NamedTuple):
    values: Array
    scale: Array  # What to multiply them by.
    # The values with their last axes first. FP8 matrix units sum only along an operand's last axes, so of the
    # two products that read it, one needs this. Where it is None, XLA transposes the values.
    turned: Array | None = None


def _quantised(x: Array, dtype: Any, *, is_weight: bool = False, leading: int | None = None) -> Quantised:
    """Given how many axes are `leading`, it is also turned.

    A non-finite value makes the scale non-finite, and so the whole product: the loss scaler sees it.
    """
    largest = float(jnp.finfo(dtype).max)
    peak = jnp.max(jnp.abs(x), initial=0)
    # An activation is read twice, for its peak and to be scaled. Without the barrier, XLA would store it in
    # fp32 for that, and skip its rounding to bf16.
    if not is_weight:
        x, peak = lax.optimization_barrier((x, peak))
    scale = _power_of_two(jnp.maximum(peak.astype(jnp.float32), _SMALLEST_PEAK) / largest)
    if leading is None:
        return Quantised(_rounded(x, 1 / scale, dtype), scale)
    values, turned = _in_both_layouts(x, 1 / scale, dtype, leading)
    return Quantised(values, scale, turned)


def _power_of_two(x: Array) -> Array:
    """The least that is not below `x`. It scales without rounding, in bf16 too."""
    raised = (x.view(np.uint32) + _MANTISSA) & ~_MANTISSA  # Any bit of it carries into the exponent.
    return jnp.where(jnp.isfinite(x), raised.view(np.float32), x)


def _rounded(x: Array, factor: Array, dtype: Any) -> Array:
    """It is stored, as XLA is faster at transposing it than at rounding while it transposes."""
    values: Array = lax.optimization_barrier((x.astype(jnp.float32) * factor).astype(dtype))
    return values


def _in_both_layouts(x: Array, factor: Array, dtype: Any, leading: int) -> list[Array]:
    order = (*range(leading, x.ndim), *range(leading))

    def plain(x: Array, factor: Array) -> list[Array]:
        return [values := _rounded(x, factor, dtype), values.transpose(order)]

    def native(x: Array, factor: Array) -> list[Array]:
        from .mosaic import quantise

        matrix = x.reshape(math.prod(x.shape[:leading]), -1)
        if any(size % TILE for size in matrix.shape):  # One device's part may not fit.
            return plain(x, factor)
        values, turned = quantise.both_layouts(matrix, factor, dtype)
        return [values.reshape(x.shape), turned.reshape([x.shape[axis] for axis in order])]

    axes = tuple(f"axis{i}" for i in range(x.ndim))
    return list(hopper.on_hopper(native, plain, [axes, ()], [axes, tuple(axes[i] for i in order)])(x, factor))


def _dot(a: Quantised, b: Quantised, dimensions: Dimensions) -> Array:
    (lhs, left), (rhs, right) = map(_summed_last, (a, b), dimensions[0])

    def by(algorithm: Any, lhs: Array, rhs: Array) -> list[Array]:
        numbers = (left, right), dimensions[1]
        return [lax.dot_general(lhs, rhs, numbers, algorithm, preferred_element_type=jnp.bfloat16)]

    # Naming the algorithm sends the product straight to cuBLAS, past XLA's slower kernels and their long
    # tuning. It must be of the FP8 values themselves, so the scales come after. bf16 has the range for that.
    cublas, plain = (functools.partial(by, how) for how in (lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32, None))
    (product,) = on_cuda(cublas, plain, lhs, rhs) if default_device().has_float8 else plain(lhs, rhs)
    # XLA hands cuBLAS a factor only if it has the product's dtype. Any other takes a pass over memory.
    return product * (a.scale * b.scale).astype(jnp.bfloat16)


def _summed_last(x: Quantised, summed: Sequence[int]) -> tuple[Array, Sequence[int]]:
    """The layout to read, and the axes to sum over in it."""
    if x.turned is None or 0 not in summed:
        return x.values, summed
    return x.turned, tuple(axis + x.values.ndim - len(summed) for axis in summed)


def _rows(settings: Float8, rank: int) -> int | None:
    """How many axes the rows have, if this is `x @ w` with an `x` of this rank."""
    (summed, _), (batch, _) = settings.dimensions
    rows = rank - len(summed)
    return rows if settings.weight and rows and not batch and min(summed, default=0) == rows else None


def _forward(settings: Float8, *operands: Array, turns: bool = False) -> list[Array]:
    """The residuals are the right operand's `Quantised`, and then the left one's, whose length varies."""
    rows = _rows(settings, operands[0].ndim) if turns else None
    a = _quantised(operands[0], _E4M3, is_weight=settings.weight == 0, leading=rows)
    b = _quantised(operands[1], _E4M3, is_weight=settings.weight == 1)
    return [_dot(a, b, settings.dimensions), *b[:2], *(part for part in a if part is not None)]


def _backward(
    settings: Float8, wanted: Sequence[bool], _: Any, residuals: Sequence[Array], cotangents: Sequence[Array]
) -> list[Array]:
    (contracted, batch), (cotangent,) = settings.dimensions, cotangents
    operands = [Quantised(*residuals[2:]), Quantised(*residuals[:2])]
    free = [
        tuple(axis for axis in range(x.values.ndim) if axis not in (*contracted[side], *batch[side]))
        for side, x in enumerate(operands)
    ]
    turns = operands[0].turned is not None and wanted[1]
    gradient = _quantised(cotangent, jnp.float8_e5m2, leading=len(free[0]) if turns else None)
    # The result's axes are the batch axes, then the left operand's free ones, then the right's.
    leading, *in_result = map(
        tuple, np.split(range(cotangent.ndim), np.cumsum([len(batch[0]), len(free[0])]))
    )

    def gradient_of(side: int, other: int) -> Array:
        summed = [axis for _, axis in sorted(zip(contracted[other], contracted[side], strict=True))]
        factors = [
            (gradient, in_result[other], leading, free[side]),
            (operands[other], free[other], batch[other], summed),
        ]
        # In this order, the gradients of `x @ w` need no transposing.
        arrays, contracting, batching, kept = zip(*(reversed(factors) if side else factors), strict=True)
        product = _dot(arrays[0], arrays[1], (contracting, batching))
        return product.transpose(np.argsort([*batch[side], *kept[0], *kept[1]]))

    return [gradient_of(side, 1 - side) for side in (0, 1) if wanted[side]]


def _mode(_: Call) -> str:
    return "with E4M3 operands and E5M2 gradients, each scaled by its largest value"


def _needs_units(_: Call, device: Device) -> str | None:
    return None if device.has_float8 else f"{device.name} has no FP8 units"


def _cannot_turn(call: Call, device: Device) -> str | None:
    x, (result,) = call.operands[0], call.results
    if refusal := _needs_units(call, device) or hopper.refusal("quantise", device):
        return refusal
    if (rows := _rows(call.settings, x.ndim)) is None:
        return "the quantise kernel takes only rows times one weight"
    sizes = map(math.prod, (x.shape[:rows], x.shape[rows:], result.shape[rows:]))
    return f"the quantise kernel needs multiples of {TILE}" if any(size % TILE for size in sizes) else None


CUBLAS = Kernel(
    "cuBLAS", _mode, _forward, _backward, _needs_units, lambda: default_device().has_float8, rounds_to=_E4M3
)
ON_HOPPER = replace(
    CUBLAS,
    mode=lambda call: f"{_mode(call)}, after a kernel that rounds and transposes in one pass",
    forward=functools.partial(_forward, turns=True),
    refuses=_cannot_turn,
    runs_here=hopper.runs_here,
    results_only=_forward,
)
# Slower than bf16, but a model that asks for FP8 gets its roundings everywhere.
EMULATED = Kernel("emulated_float8", _mode, _forward, _backward, rounds_to=_E4M3)
