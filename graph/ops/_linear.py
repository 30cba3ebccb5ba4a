"""Products of matrices and vectors, biases and embeddings."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._kernels.wide import multiply
from .._sharding import with_result_sharding
from . import _check
from ._numeric import along, op, widen
from ._sharding import axes_of, sharding_from

_FIRST_AXIS_OF_THREE = 9


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """`x @ weight + bias` over the last axis of `x`, with a weight [in, out]."""
    x, weight = _check.data("linear", x=x, weight=weight)
    _check.rank("linear's x", x, "[..., in]", 1, math.inf)
    _check.rank("linear's weight", weight, "[in, out]", 2)
    if x.shape[-1] != weight.shape[0]:
        cause = f"linear's x {x.shape} has {x.shape[-1]} features, but its weight has shape {weight.shape}."
        raise _check.invalid(cause, "lay the weight out as [in, out], with the features last in x.")
    return with_bias("linear", _linear(x, weight, wide=False), bias, x.ndim - 1)


@op("linear", data=2)
def _linear(x: Array, weight: Array, *, wide: bool) -> Array:
    product = functools.partial(
        lax.dot_general,
        dimension_numbers=(((x.ndim - 1,), (0,)), ((), ())),
        out_sharding=sharding_from(*axes_of(x, -1), (weight, 1), operands=(x, weight)),
    )
    return multiply(product, x, weight, wide=wide)


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """`a @ b`, with NumPy's rules for vectors and batch axes."""
    a, b = _check.data("matmul", a=a, b=b)
    batches = zip(reversed(a.shape[:-2]), reversed(b.shape[:-2]), strict=False)
    if (
        0 in (a.ndim, b.ndim)
        or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]
        or any(m != n and 1 not in (m, n) for m, n in batches)
    ):
        fix = "pass [..., m, k] and [..., k, n], with batch axes that broadcast."
        raise _check.invalid(f"matmul cannot multiply shapes {a.shape} and {b.shape}.", fix)
    return _matmul(a, b, wide=False)


@op("matmul", data=2)
def _matmul(a: Array, b: Array, *, wide: bool) -> Array:
    batch = [
        (a, axis) if axis >= -a.ndim and (axis < -b.ndim or a.shape[axis] != 1) else (b, axis)
        for axis in range(-max(a.ndim, b.ndim), -2)
    ]
    free = [(x, axis) for x, axis in ((a, -2), (b, -1)) if x.ndim > 1]
    sharding = sharding_from(*batch, *free, operands=(a, b))
    # `jnp.matmul` takes an `out_sharding`, but lays it on the wrong axes where batches broadcast.
    return with_result_sharding(functools.partial(multiply, jnp.matmul, wide=wide), sharding)(a, b)


def bias_add(x: ArrayLike, bias: ArrayLike, axis: int = -1) -> Array:
    """Add one value per position along `axis`. The result has the dtype of `x`."""
    (x,) = _check.data("bias_add", x=x)
    bias = _check.array("bias_add's bias", bias)
    return with_bias("bias_add", x, bias, _check.axis("bias_add's axis", axis, x))


def with_bias(name: str, x: Array, bias: ArrayLike | None, axis: int) -> Array:
    bias = _check.parameter(f"{name}'s bias", bias, (x.shape[axis],))
    return x if bias is None else _bias_add(x, bias, axis=axis)


@op("bias_add")
def _bias_add(x: Array, bias: Array, *, axis: int) -> Array:
    wide = widen(x)
    return (wide + along(bias, wide, [axis])).astype(x.dtype)


def embedding(ids: ArrayLike, weight: ArrayLike) -> Array:
    """The rows `ids` of a table [vocabulary, features].

    An id outside the table raises, or gives a row of NaN where the ids are traced.
    """
    (weight,) = _check.data("embedding", weight=weight)
    _check.rank("embedding's weight", weight, "[vocabulary, features]", 2)
    rows = _check.indices("embedding's ids", ids)
    if not any(map(_check.is_traced, jax.tree.leaves(ids))):
        known, count = np.asarray(ids), weight.shape[0]
        outside = known[(known < 0) | (known >= count)]
        if outside.size:
            fix = f"keep ids from 0 to {count - 1}, or enlarge the vocabulary."
            raise _check.invalid(f"embedding got id {outside[0]}, but its table has {count} rows.", fix)
    return _embedding(weight, rows)


@op("embedding")
def _embedding(table: Array, ids: Array) -> Array:
    sharding = sharding_from(*axes_of(ids), (table, 1), operands=(table, ids))
    # Widened before the gather, so that the gradients of a repeated id add up in fp32.
    chosen = widen(table).at[ids]
    rows = chosen.get(mode="fill", fill_value=math.nan, wrap_negative_indices=False, out_sharding=sharding)
    return rows.astype(table.dtype)


def _same_shape(name: str, x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    x, y = _check.data(name, x=x, y=y)
    if x.shape != y.shape:
        fix = "broadcast them first; for a matrix product, use ops.matmul."
        raise _check.invalid(f"{name} needs equal shapes, not {x.shape} and {y.shape}.", fix)
    return x, y


def dot(x: ArrayLike, y: ArrayLike) -> Array:
    """The inner product of two vectors, or of each pair of rows. It is not a matrix product."""
    x, y = _same_shape("dot", x, y)
    _check.rank("dot's x", x, "[n] or [batch, n]", 1, 2)
    return _dot(x, y)


@op("dot", data=2)
def _dot(x: Array, y: Array) -> Array:
    return jnp.sum(widen(x) * widen(y), axis=-1).astype(x.dtype)


def cross(x: ArrayLike, y: ArrayLike, axis: int | None = _FIRST_AXIS_OF_THREE) -> Array:
    """The cross product along `axis`: by default the first of length 3, where NumPy takes the last.

    The default is written as 9, as in PaddlePaddle. None means the same.
    """
    x, y = _same_shape("cross", x, y)
    if axis is None or _check.integer("cross's axis", axis) == _FIRST_AXIS_OF_THREE:
        if 3 not in x.shape:
            raise _check.invalid(
                f"cross found no axis of length 3 in {x.shape}.", "pass vectors of length 3."
            )
        axis = x.shape.index(3)
    axis = _check.axis("cross's axis", axis, x)
    if x.shape[axis] != 3:
        raise _check.invalid(f"cross's axis {axis} of {x.shape} is not 3 long.", "name an axis of length 3.")
    return _cross(x, y, axis=axis)


@op("cross", data=2)
def _cross(x: Array, y: Array, *, axis: int) -> Array:
    (a0, a1, a2), (b0, b1, b2) = (jnp.split(widen(v), 3, axis) for v in (x, y))
    return jnp.concatenate([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis).astype(x.dtype)
