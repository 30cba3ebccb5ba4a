"""A product of half operands with an fp32 result, whose backward products stay half."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ._compat import guard_widened


def wide_product(product: Callable[..., Array], lhs: Array, rhs: Array) -> Array:
    """Run the bilinear `product(lhs, rhs, preferred_element_type=...)` with an fp32 result.

    Merely asking JAX for an fp32 result would make both backward products fp32. A custom JVP avoids
    that and, unlike a custom VJP, keeps forward mode.
    """

    def wide(a: Array, b: Array) -> Array:
        result: Array = guard_widened(product(a, b, preferred_element_type=jnp.float32), a.dtype)
        return result

    def jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
        (a, b), (da, db) = primals, tangents
        first, *rest = (
            product(x, y, preferred_element_type=a.dtype).astype(jnp.float32)
            for x, y in ((da, b), (a, db))
            if not isinstance(x, SymbolicZero) and not isinstance(y, SymbolicZero)
        )
        # Calling the bare product lets checkpoint policies such as `dots_saveable` see it.
        return wide(a, b), sum(rest, first)

    differentiable = jax.custom_jvp(wide)
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable(lhs, rhs)
