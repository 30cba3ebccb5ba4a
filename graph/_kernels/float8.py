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
from .quantising import E4M3, E5M2, TILE, Quantised, quantised, scale_for

# How many residuals `forward` gives if it turns both operands.
TURNED_RESIDUALS = 6


class Float8(NamedTuple):
    dimensions: Dimensions
    weight: int  # The position of the operand that is one.


def dot(a: Quantised, b: Quantised, dimensions: Dimensions) -> Array:
    (lhs, left), (rhs, right) = map(_summed_last, (a, b), dimensions[0])
    numbers = (left, right), dimensions[1]

    # Naming the algorithm sends the product straight to cuBLAS, past XLA's slower kernels and their long
    # tuning. It must be of the FP8 values themselves, so the scales come after. bf16 has the range for that.
    def cublas(lhs: Array, rhs: Array) -> list[Array]:
        algorithm = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32
        return [lax.dot_general(lhs, rhs, numbers, algorithm, preferred_element_type=jnp.bfloat16)]

    # Before JAX 0.12, the CPU gets a batched product wrong if it fuses that with its scale and a sum. It does
    # not fuse through this way of rounding to bf16.
    def plain(lhs: Array, rhs: Array) -> list[Array]:
        wide = lax.dot_general(lhs, rhs, numbers, preferred_element_type=jnp.float32)
        return [lax.reduce_precision(wide, exponent_bits=8, mantissa_bits=7).astype(jnp.bfloat16)]

    (product,) = on_cuda(cublas, plain, lhs, rhs) if default_device().has_float8 else plain(lhs, rhs)
    # Stacked, both scales take one launch.
    peaks = jnp.stack([x.peak.astype(jnp.float32) for x in (a, b)])
    scales = scale_for(peaks, a.values.dtype, b.values.dtype)
    # XLA hands cuBLAS a factor only if it has the product's dtype. Any other takes a pass over memory.
    return product * scales.prod().astype(jnp.bfloat16)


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


def _leading(settings: Float8, x: Array, weight: Array) -> tuple[int | None, int | None]:
    """Where to turn each operand. A weight cannot be, if the axes that it sums over lie among the others."""
    summed = sorted(settings.dimensions[0][1])
    cuts = {0: len(summed), weight.ndim - len(summed): summed[0]}
    is_run = summed[-1] - summed[0] == len(summed) - 1
    return _rows(settings, x.ndim), cuts.get(summed[0]) if is_run else None


def forward(settings: Float8, *operands: Array, turns: bool = False) -> list[Array]:
    """The residuals are the operands' values, their peaks, and those that are turned."""
    cuts = _leading(settings, *operands) if turns else (None, None)
    a, b = (quantised(x, E4M3, leading=cuts[side]) for side, x in enumerate(operands))
    turned = (x.turned for x in (a, b) if x.turned is not None)
    return [dot(a, b, settings.dimensions), a.values, b.values, a.peak, b.peak, *turned]


def backward(
    settings: Float8, wanted: Sequence[bool], _: Any, residuals: Sequence[Array], cotangents: Sequence[Array]
) -> list[Array]:
    operands = [Quantised(*residuals[side::2]) for side in (0, 1)]
    turns = operands[0].turned is not None and wanted[1]
    rows = _rows(settings, operands[0].values.ndim) if turns else None
    return pulled_back(settings.dimensions, wanted, operands, quantised(cotangents[0], E5M2, leading=rows))


def pulled_back(
    dimensions: Dimensions, wanted: Sequence[bool], operands: Sequence[Quantised], gradient: Quantised
) -> list[Array]:
    """The wanted gradients of a product's operands, from that of its result."""
    contracted, batch = dimensions
    free = [
        tuple(axis for axis in range(x.values.ndim) if axis not in (*contracted[side], *batch[side]))
        for side, x in enumerate(operands)
    ]
    # The result's axes are the batch axes, then the left operand's free ones, then the right's.
    leading, *in_result = map(
        tuple, np.split(range(gradient.values.ndim), np.cumsum([len(batch[0]), len(free[0])]))
    )

    def gradient_of(side: int, other: int) -> Array:
        summed = [axis for _, axis in sorted(zip(contracted[other], contracted[side], strict=True))]
        factors = [
            (gradient, in_result[other], leading, free[side]),
            (operands[other], free[other], batch[other], summed),
        ]
        # In this order, the gradients of `x @ w` need no transposing.
        arrays, contracting, batching, kept = zip(*(reversed(factors) if side else factors), strict=True)
        product = dot(arrays[0], arrays[1], (contracting, batching))
        return product.transpose(np.argsort([*batch[side], *kept[0], *kept[1]]))

    return [gradient_of(side, 1 - side) for side in (0, 1) if wanted[side]]


def _mode(_: Call) -> str:
    return "with E4M3 operands and E5M2 gradients, each scaled by its largest value"


def needs_units(_: Call, device: Device) -> str | None:
    return None if device.has_float8 else f"{device.name} has no FP8 units"


def _cannot_turn(call: Call, device: Device) -> str | None:
    x, (result,) = call.operands[0], call.results
    if refusal := needs_units(call, device) or hopper.refusal("quantise", device):
        return refusal
    if (rows := _rows(call.settings, x.ndim)) is None:
        return "the quantise kernel takes only rows times one weight"
    sizes = map(math.prod, (x.shape[:rows], x.shape[rows:], result.shape[rows:]))
    return f"the quantise kernel needs multiples of {TILE}" if any(size % TILE for size in sizes) else None


CUBLAS = Kernel(
    "cuBLAS", _mode, forward, backward, needs_units, lambda: default_device().has_float8, rounds_to=E4M3
)
ON_HOPPER = replace(
    CUBLAS,
    mode=lambda call: f"{_mode(call)}, after a kernel that rounds and transposes in one pass",
    forward=functools.partial(forward, turns=True),
    refuses=_cannot_turn,
    runs_here=hopper.runs_here,
    results_only=forward,
)
# Slower than bf16, but a model that asks for FP8 gets its roundings everywhere.
EMULATED = Kernel("emulated_float8", _mode, forward, backward, rounds_to=E4M3)
