"""Scaled dot-product attention."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._kernels.attention.formula import FLOOR, attend
from .._sharding import with_result_sharding
from . import _check
from ._numeric import op, widen
from ._sharding import axes_of, sharding_from


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """`softmax(scale * query . key + bias) . value`, on arrays [batch, length, heads, head_size].

    `key` and `value` may have fewer heads, each serving a run of query heads. `mask` (True where a query
    may look) and `bias` broadcast to [batch, heads, q_len, kv_len]. With `causal`, query i sees keys 0
    to i. A query that may see no key weighs them all equally. `scale` defaults to 1 / sqrt(head_size).
    """
    query, key, value = _check.data("attention", query=query, key=key, value=value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        _check.rank(f"attention's {name}", x, "[batch, length, heads, head_size]", 4)
    batch, q_len, heads, head_size = query.shape
    _, kv_len, kv_heads, _ = key.shape
    if key.shape != (batch, kv_len, kv_heads, head_size) or value.shape[:3] != key.shape[:3]:
        cause = f"attention's query {query.shape}, key {key.shape} and value {value.shape} do not fit."
        fix = "give key the query's batch and head_size, and value the key's batch, length and heads."
        raise _check.invalid(cause, fix)
    if heads % kv_heads:
        cause = f"attention cannot share {kv_heads} key heads among {heads} query heads."
        raise _check.invalid(cause, "use a number of key heads that divides the query heads.")

    scores = (batch, heads, q_len, kv_len)
    mask, bias = _per_score("mask", mask, scores), _per_score("bias", bias, scores)
    if mask is not None and mask.dtype != jnp.bool_:
        fix = "pass `mask != 0` for ones and zeros, or give an additive mask as bias=."
        raise _check.mistyped(f"attention's mask must be boolean, not {mask.dtype}.", fix)
    if bias is not None and bias.dtype == jnp.bool_:
        raise _check.mistyped("attention's bias is boolean.", "pass it as mask=.")
    scale = _check.number("attention's scale", head_size**-0.5 if scale is None else scale)
    causal = _check.flag("attention's causal", causal)
    return _attention(query, key, value, mask, bias, causal=causal, scale=scale, wide=False)


def _per_score(name: str, given: ArrayLike | None, scores: tuple[int, ...]) -> Array | None:
    if given is None:
        return None
    x = _check.array(f"attention's {name}", given)
    if x.ndim > 4 or any(m not in (1, n) for m, n in zip(x.shape[::-1], scores[::-1], strict=False)):
        cause = (
            f"attention's {name} {x.shape} does not broadcast to [batch, heads, q_len, kv_len] = {scores}."
        )
        raise _check.invalid(cause, f"add the missing axes; for [batch, kv_len], {name}[:, None, None, :].")
    return x


@op("attention", data=3)
def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    bias: Array | None,
    *,
    causal: bool,
    scale: float,
    wide: bool,
) -> Array:
    q_len, kv_len = query.shape[1], key.shape[1]
    masks = [] if mask is None else [mask]
    if bias is not None:
        masks.append(~jnp.isneginf(bias))
    # `attend`'s causal mask fills in -inf, so it serves only where no row can be empty.
    if causal and (masks or q_len != kv_len):
        masks.append(jnp.tri(q_len, kv_len, dtype=bool))
        causal = False
    keep = offset = None
    if masks:
        keep = functools.reduce(jnp.logical_and, (lax.broadcast_to_rank(part, 4) for part in masks))
        added = np.float32(0) if bias is None else lax.broadcast_to_rank(widen(bias), 4)
        offset = jnp.where(keep, added, FLOOR)
    run = functools.partial(attend, causal=causal, scale=scale, wide=wide)
    sharding = sharding_from(*axes_of(query, -1), (value, 3), operands=(query, key, value))
    return with_result_sharding(run, sharding)(query, key, value, keep, offset)
