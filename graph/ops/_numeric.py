"""What the compute functions share."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _op
from ._sharding import sharding_from

R = TypeVar("R")


def op(name: str, *, data: int = 1) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """`_op.op`, typed to keep the compute function's result type."""
    return _op.op(name, data=data)


def is_half(x: Array) -> bool:
    return bool(x.dtype.itemsize < 4)


def widen(x: Array) -> Array:
    """Half data as fp32; wider data as it is."""
    return x.astype(jnp.float32) if is_half(x) else x


def along(parameter: Array, x: Array, axes: Sequence[int]) -> Array:
    """`parameter` laid along `axes` of the widened `x`. Converting first makes its gradient sum in fp32."""
    if sharding := sharding_from(*((x, axis) for axis in sorted(axes)), operands=(parameter,)):
        parameter = jax.sharding.reshard(parameter, sharding)
    return lax.expand_dims(parameter.astype(x.dtype), [a for a in range(x.ndim) if a not in axes])
