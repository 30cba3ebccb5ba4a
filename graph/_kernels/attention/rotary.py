"""Rotary positions, which the projections' matmul applies as it ends, and the backward kernels take back.

A product of a query and a key does not mind the order of their features. So the weights are reordered until,
however the model pairs its features, every 2 x `PAIRS` of them hold the first members and then the second.
A rotation is then `x * cosines + swapped(x) * sines`, and those two tables may hold any numbers.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from ..hopper import on_hopper
from ..split import Axes
from ..terms import FLOAT, variable
from ..wide import wide_product
from .plan import PAIRS

# Among the values of the backward kernels, it asks for the gradients from before the rotation.
TABLES = variable("rotary tables", FLOAT)
_JOINT: Axes = ("batch", "length", "heads", None)


def tables_of(factors: Sequence[Array]) -> Array:
    """[batch or 1, 1, query and key, cosines and sines, length, size]

    The `factors` are [batch or 1, length, panels, 1, PAIRS]: for the query and then the key, what the first
    member takes of itself and of the second, and what the second takes of the first and of itself.
    """
    factors = jnp.broadcast_arrays(*factors)
    batch, length = factors[0].shape[:2]
    tables = [jnp.concatenate([factors[i + j] for j in pair], 3) for i in (0, 4) for pair in ((0, 3), (1, 2))]
    return jnp.stack(tables, 1).reshape(batch, 1, 2, 2, length, -1)


def _swapped(x: Array) -> Array:
    return x.reshape(*x.shape[:-1], -1, 2, PAIRS)[..., ::-1, :].reshape(x.shape)


def rotated(x: Array, tables: Array, member: int, *, backwards: bool = False) -> Array:
    """Of the queries (0) or keys (1) [batch, length, *heads, size], in fp32. `backwards` is its transpose."""
    heads = range(2, x.ndim - 1)
    x, (cosines, sines) = x.astype(FLOAT), (jnp.expand_dims(tables[:, 0, member, i], heads) for i in (0, 1))
    return x * cosines + (_swapped(x * sines) if backwards else _swapped(x) * sines)


def _rotated_joint(joint: Array, tables: Array, *bias: Array) -> Array:
    heads = (joint + bias[0][None, None] if bias else joint).reshape(*joint.shape[:3], -1, tables.shape[-1])
    query, key, value = jnp.split(heads.astype(FLOAT), [-2, -1], 3)
    return jnp.concatenate([rotated(query, tables, 0), rotated(key, tables, 1), value], 3).reshape(
        joint.shape
    )


def plainly(x: Array, weight: Array, tables: Array, *bias: Array) -> Array:
    """What `projected` gives, in a form that JAX can differentiate."""
    joint = wide_product(functools.partial(jnp.einsum, "blk,khn->blhn"), x, weight)
    return _rotated_joint(joint, tables, *bias).astype(x.dtype)


# Under `jit`, equal layers share one kernel.
@jax.jit
def projected(x: Array, weight: Array, tables: Array, *bias: Array) -> Array:
    """`x @ weight + bias`, with its queries and keys rotated: [batch, length, key heads, columns].

    The weight is [inner, key heads, columns], where the columns are some queries, a key and a value.
    """
    return _run(
        "projected", plainly, [("batch", "length", None), (None, "heads", None)], x, weight, tables, *bias
    )


@jax.jit
def of_joint(joint: Array, tables: Array, *bias: Array) -> Array:
    """The same in a pass of its own, from a product that another matmul made."""
    return _run(
        "of_joint", lambda *given: _rotated_joint(*given).astype(joint.dtype), [_JOINT], joint, tables, *bias
    )


def _run(name: str, plain: Callable[..., Array], sources: list[Axes], *arrays: Array) -> Array:
    """`plain`, or its `name` in `mosaic/rotary.py`, of the joint's sources, the tables and any bias."""

    def native(*given: Array) -> list[Array]:
        from ..mosaic import rotary

        return [getattr(rotary, name)(*given)]

    operands = [*sources, ("batch", None, None, None, "length", None), ("heads", None)][: len(arrays)]
    result: Array = on_hopper(native, lambda *given: [plain(*given)], operands, [_JOINT])(*arrays)[0]
    return result
