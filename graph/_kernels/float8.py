"""A matmul with E4M3 operands and an E5M2 gradient. Each tensor's largest value sets its scale."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._device import Device, default_device
from .kernel import Call, Kernel
from .matmul import Dimensions
from .platforms import on_cuda

# Keeps the scale of an all-zero tensor finite.
_SMALLEST_PEAK = 1e-30

Quantised = tuple[Array, Array]  # The FP8 values, and what to multiply them by.


class Float8(NamedTuple):
    dimensions: Dimensions
    weight: int  # The position of the operand that is one.


def _quantised(x: Array, dtype: Any, *, is_weight: bool = False) -> Quantised:
    """A non-finite value makes the scale non-finite, and so the whole product: the loss scaler sees it."""
    largest = float(jnp.finfo(dtype).max)
    peak = jnp.max(jnp.abs(x), initial=0)
    # An activation is read twice, for its peak and to be scaled. Without the barrier, XLA would store it in
    # fp32 for that, and skip its rounding to bf16.
    if not is_weight:
        x, peak = lax.optimization_barrier((x, peak))
    scale = _power_of_two(jnp.maximum(peak.astype(jnp.float32), _SMALLEST_PEAK) / largest)
    # The products need it in two layouts, and transposing it is faster than quantising while transposing.
    return lax.optimization_barrier((x.astype(jnp.float32) * (1 / scale)).astype(dtype)), scale


def _power_of_two(x: Array) -> Array:
    """The least that is not below `x`. It scales without rounding, in bf16 too."""
    fraction, exponent = jnp.frexp(x)
    return jnp.where(jnp.isfinite(x) & (fraction > 0.5), jnp.ldexp(jnp.ones_like(x), exponent), x)


def _dot(a: Quantised, b: Quantised, dimensions: Dimensions) -> Array:
    def by(algorithm: Any, lhs: Array, rhs: Array) -> list[Array]:
        return [lax.dot_general(lhs, rhs, dimensions, algorithm, preferred_element_type=jnp.bfloat16)]

    # Naming the algorithm sends the product straight to cuBLAS, past XLA's slower kernels and their long
    # tuning. It must be of the FP8 values themselves, so the scales come after. bf16 has the range for that.
    cublas, plain = (functools.partial(by, how) for how in (lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32, None))
    (product,) = on_cuda(cublas, plain, a[0], b[0]) if default_device().has_float8 else plain(a[0], b[0])
    # XLA hands cuBLAS a factor only if it has the product's dtype. Any other takes a pass over memory.
    return product * (a[1] * b[1]).astype(jnp.bfloat16)


def _forward(settings: Float8, *operands: Array) -> list[Array]:
    a, b = (_quantised(x, jnp.float8_e4m3fn, is_weight=i == settings.weight) for i, x in enumerate(operands))
    return [_dot(a, b, settings.dimensions), *a, *b]


def _backward(
    settings: Float8, wanted: Sequence[bool], _: Any, residuals: Sequence[Array], cotangents: Sequence[Array]
) -> list[Array]:
    (contracted, batch), (cotangent,) = settings.dimensions, cotangents
    operands = [(residuals[0], residuals[1]), (residuals[2], residuals[3])]
    gradient = _quantised(cotangent, jnp.float8_e5m2)
    free = [
        tuple(axis for axis in range(values.ndim) if axis not in (*contracted[side], *batch[side]))
        for side, (values, _scale) in enumerate(operands)
    ]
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


_E4M3 = np.dtype(jnp.float8_e4m3fn)
CUBLAS = Kernel(
    "cuBLAS", _mode, _forward, _backward, _needs_units, lambda: default_device().has_float8, rounds_to=_E4M3
)
# Slower than bf16, but a model that asks for FP8 gets its roundings everywhere.
EMULATED = Kernel("emulated_float8", _mode, _forward, _backward, rounds_to=_E4M3)
