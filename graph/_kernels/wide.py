"""A product of half operands with an fp32 result, whose backward products stay half."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .._compat import guard_widened

R = TypeVar("R")


def with_result_sharding(fn: Callable[..., R], sharding: Any) -> Callable[..., R]:
    """`fn` with an explicit sharding for each result, if one is given. The compiler shards the inside."""
    if sharding is None:
        return fn
    axes = jax.tree.leaves(sharding)[0].mesh.explicit_axes
    sharded: Callable[..., R] = jax.sharding.auto_axes(fn, axes=axes, out_sharding=sharding)
    return sharded


def multiply(product: Callable[..., Array], a: Array, b: Array, *, wide: bool) -> Array:
    """A product whose backward products have the operands' dtype. `wide` keeps its result in fp32."""
    if wide and a.dtype.itemsize < 4:
        return wide_product(product, a, b)
    return product(a, b, preferred_element_type=a.dtype)


def wide_product(product: Callable[..., Array], lhs: Array, rhs: Array) -> Array:
    """Run the bilinear `product(lhs, rhs, preferred_element_type=...)` with an fp32 result.

    Merely asking JAX for an fp32 result would make both backward products fp32. A custom JVP avoids
    that and, unlike a custom VJP, keeps forward mode.
    """

    def wide(a: Array, b: Array) -> Array:
        a, b = guard_widened(a, a.dtype), guard_widened(b, b.dtype)
        result: Array = guard_widened(product(a, b, preferred_element_type=jnp.float32), a.dtype)
        return result

    def tangent(a: Array, b: Array, da: Any, db: Any) -> Array:
        first, *rest = (
            product(x, y, preferred_element_type=a.dtype).astype(jnp.float32)
            for x, y in ((da, b), (a, db))
            if not isinstance(x, SymbolicZero) and not isinstance(y, SymbolicZero)
        )
        return sum(rest, first)

    def jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
        # Checkpoint policies such as `dots_saveable` see only a bare product, so its own derivative, which
        # a second `grad` needs, is attached afterwards.
        return attach(wide(*jax.lax.stop_gradient(primals)), *primals), tangent(*primals, *tangents)

    def attached_jvp(primals: tuple[Array, Array, Array], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        return attach(*primals), tangent(*primals[1:], *tangents[1:])

    attach: Any = jax.custom_jvp(lambda result, a, b: result)
    attach.defjvp(attached_jvp, symbolic_zeros=True)
    differentiable = jax.custom_jvp(wide)
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable(lhs, rhs)
