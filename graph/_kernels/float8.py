"""A matmul with E4M3 operands and an E5M2 gradient. Each tensor is scaled by its own largest value."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import _compat
from .._products import Dimensions
from .derivatives import accelerated
from .wide import with_result_sharding

# Keeps the scale of an all-zero tensor finite.
_SMALLEST_PEAK = 1e-30

Quantised = tuple[Array, Array]  # The FP8 values, and what to multiply them by.


def float8_matmul(
    lhs: Array, rhs: Array, *, dimension_numbers: Dimensions, out_sharding: Any, weight: int, **_: Any
) -> Array:
    """`weight` is the position of the operand that is one."""
    plain = functools.partial(lax.dot_general, dimension_numbers=dimension_numbers)
    product = accelerated(plain, lambda a, b: _matmul(a, b, dimension_numbers, weight))
    return with_result_sharding(product, out_sharding)(lhs, rhs)


def has_float8_units() -> bool:
    return _compat.cuda_capability() >= (8, 9)


def _quantised(x: Array, dtype: Any, *, is_weight: bool = False) -> Quantised:
    """A non-finite value makes the scale non-finite, and so the whole product: the loss scaler sees it."""
    largest = float(jnp.finfo(dtype).max)
    peak = jnp.max(jnp.abs(x), initial=0)
    if not is_weight:  # XLA would skip its rounding, and store it in fp32 to read it twice.
        x, peak = lax.optimization_barrier((x, peak))
    peak = jnp.maximum(peak.astype(jnp.float32), _SMALLEST_PEAK)
    # The products need it in two layouts, and transposing it is faster than quantising while transposing.
    return lax.optimization_barrier((x.astype(jnp.float32) * (largest / peak)).astype(dtype)), peak / largest


def _dot(a: Quantised, b: Quantised, dimensions: Dimensions) -> Array:
    # Naming the algorithm sends the product straight to cuBLAS, past XLA's slower kernels and their long
    # tuning. It must be of the FP8 values themselves, so the scales come after. bf16 has the range for that.
    algorithm = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32 if has_float8_units() else None
    product = lax.dot_general(a[0], b[0], dimensions, algorithm, preferred_element_type=jnp.bfloat16)
    return (product.astype(jnp.float32) * (a[1] * b[1])).astype(jnp.bfloat16)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _matmul(lhs: Array, rhs: Array, dimensions: Dimensions, weight: int) -> Array:
    return _forward(lhs, rhs, dimensions, weight)[0]


def _forward(
    lhs: Array, rhs: Array, dimensions: Dimensions, weight: int
) -> tuple[Array, Sequence[Quantised]]:
    a, b = (_quantised(x, jnp.float8_e4m3fn, is_weight=side == weight) for side, x in enumerate((lhs, rhs)))
    return _dot(a, b, dimensions), (a, b)


def _backward(dimensions: Dimensions, _: int, operands: Sequence[Quantised], cotangent: Array) -> Any:
    (contracted, batch), gradient = dimensions, _quantised(cotangent, jnp.float8_e5m2)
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

    return gradient_of(0, 1), gradient_of(1, 0)


_matmul.defvjp(_forward, _backward)
