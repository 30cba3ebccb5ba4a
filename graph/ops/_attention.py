"""Scaled dot-product attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from . import _check
from ._linear import multiply
from ._numeric import op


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
    return _attention(
        query, key, value, mask, bias, causal=_check.flag("attention's causal", causal), scale=scale
    )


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
) -> Array:
    batch, q_len, heads, head_size = query.shape
    _, kv_len, kv_heads, _ = key.shape
    group = heads // kv_heads
    grouped = query.reshape(batch, q_len, kv_heads, group, head_size)
    scores = multiply(functools.partial(jnp.einsum, "bqhgd,bkhd->bhgqk"), grouped, key, wide=True)
    scores = scale * scores.reshape(batch, heads, q_len, kv_len)

    masks = [] if mask is None else [mask]
    if causal:
        masks.append(jnp.tri(q_len, kv_len, dtype=bool))
    if bias is not None:
        scores += lax.broadcast_to_rank(bias.astype(scores.dtype), 4)
        masks.append(~jnp.isneginf(bias))
    for visible in masks:
        # A finite floor, so that a row with nothing visible is uniform and not NaN.
        scores = jnp.where(lax.broadcast_to_rank(visible, 4), scores, np.finfo(scores.dtype).min)

    weights = jax.nn.softmax(scores).astype(value.dtype).reshape(batch, kv_heads, group, q_len, kv_len)
    mixed = jnp.einsum("bhgqk,bkhd->bqhgd", weights, value, preferred_element_type=value.dtype)
    return mixed.reshape(batch, q_len, heads, value.shape[-1])
