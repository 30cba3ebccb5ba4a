"""Attention on one layout, as a formula and as cuDNN's fused kernel.

    query [batch, queries, heads, size]      keep, offset [batch, heads, queries, keys], or 1 on any axis
    key, value [batch, keys, key heads, size]

The scores are `where(keep, scale * query . key, 0) + offset`, so `offset` holds both a bias and the fill
values of masks. Fills must be at most `MASKED`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ... import _compat
from ..derivatives import accelerated
from ..wide import multiply

# A score this low has no weight beside an ordinary one. BERT's masks use the value.
MASKED = -1e4
# The lowest bias that the kernel is given. It fits float16.
_HIDDEN = -3e4
# An fp32 offset beyond this starts to round the scores that are added to it.
_ABSORBING = 1e3


class Sizes(NamedTuple):
    queries: Any
    keys: Any
    head: Any
    value_head: Any


def attend(
    query: Array,
    key: Array,
    value: Array,
    keep: Array | None,
    offset: Array | None,
    *,
    biased: bool,
    causal: bool,
    scale: float,
    cudnn: bool,
    wide: bool,
) -> Array:
    """`biased` says that `offset` is not zero where scores are kept. `causal` comes with no other mask."""
    formula = functools.partial(_formula, causal=causal, scale=scale)
    if not cudnn:
        return formula(query, key, value, keep, offset, wide=wide)

    def plain(q: Array, k: Array, v: Array, extra: Array | None = None) -> Array:
        bias = extra if extra is None or biased else jnp.where(extra, 0, -np.inf)
        return formula(q, k, v, None, bias)

    kernel = accelerated(plain, functools.partial(_cudnn, causal=causal, scale=scale), stacks=True)
    if offset is None:
        result = kernel(query, key, value)
    else:
        # The kernel mishandles rows whose offsets are all huge, so each row's peak is moved to zero.
        offset = jnp.broadcast_to(offset, (*offset.shape[:2], query.shape[1], key.shape[1]))
        peak = lax.stop_gradient(offset.max(-1, keepdims=True))
        if biased:
            bias = jnp.maximum(offset - peak, _HIDDEN).astype(query.dtype)
            result = lax.cond(
                jnp.all(jnp.abs(peak) < _ABSORBING),
                lambda: kernel(query, key, value, bias),
                lambda: jax.checkpoint(formula)(query, key, value, keep, offset),
            )
        else:
            # A row with nothing kept ignores its query: it is uniform, or NaN if the fill is infinite.
            by_query = peak.swapaxes(1, 2)
            blank = jnp.where(jnp.isfinite(by_query), 0, np.nan).astype(query.dtype)
            result = kernel(jnp.where(by_query < 0, blank, query), key, value, offset == peak)
    return result.astype(jnp.float32) if wide else result


def _formula(
    query: Array,
    key: Array,
    value: Array,
    keep: Array | None,
    offset: Array | None,
    *,
    causal: bool,
    scale: float,
    wide: bool = False,
) -> Array:
    batch, queries, heads, size = query.shape
    _, keys, key_heads, _ = key.shape
    group = heads // key_heads
    grouped = query.reshape(batch, queries, key_heads, group, size)
    scores = multiply(functools.partial(jnp.einsum, "bqhgd,bkhd->bhgqk"), grouped, key, wide=True)
    scores = scale * scores.reshape(batch, heads, queries, keys)
    if causal:
        scores = jnp.where(jnp.tri(queries, keys, dtype=bool)[None, None], scores, -np.inf)
    if keep is not None:
        scores = jnp.where(keep, scores, 0)
    if offset is not None:
        scores += offset.astype(scores.dtype)
    weights = jax.nn.softmax(scores).astype(value.dtype).reshape(batch, key_heads, group, queries, keys)
    mixed = multiply(functools.partial(jnp.einsum, "bhgqk,bkhd->bqhgd"), weights, value, wide=wide)
    return mixed.reshape(batch, queries, heads, value.shape[-1])


def _cudnn(query: Array, key: Array, value: Array, *extra: Array, causal: bool, scale: float) -> Array:
    """Leading axes join the batch here, because JAX's own vmap rule fails on a broadcast mask."""
    leading, queries, keys = query.shape[:-3], query.shape[-3], key.shape[-3]
    if queries % 2 or keys % 2:  # JAX refuses the gradient of odd lengths.
        if keys % 2 and not (causal or extra):
            extra = (jnp.ones((1, 1, queries, keys), bool),)
        arrays = (_even(x, -3, 0) for x in (query, key, value))
        masks = (_even(_even(x, -2, x.dtype == bool), -1, 0 if x.dtype == bool else _HIDDEN) for x in extra)
        return _cudnn(*arrays, *masks, causal=causal, scale=scale)[..., :queries, :, :]

    def joined(x: Array) -> Array:
        return jnp.broadcast_to(x, (*leading, *x.shape[-3:])).reshape(-1, *x.shape[-3:])

    named = {"mask" if x.dtype == bool else "bias": joined(x) if len(leading) > 1 else x for x in extra}
    result = jax.nn.dot_product_attention(
        *map(joined, (query, key, value)), **named, scale=scale, is_causal=causal, implementation="cudnn"
    )  # type: ignore[call-overload]
    return jnp.reshape(result, query.shape)


def _even(x: Array, axis: int, fill: float) -> Array:
    extra = [(0, x.shape[axis] % 2 if d == x.ndim + axis else 0, 0) for d in range(x.ndim)]
    return lax.pad(x, np.array(fill, x.dtype), extra)


def why_not_cudnn(sizes: Sizes) -> str | None:
    """What keeps half attention of these sizes from the kernel on the default device."""
    if not all(isinstance(size, int) for size in sizes):
        return "its sizes are symbolic"
    if sizes.head % 8 or sizes.head != sizes.value_head:
        return f"cuDNN needs one head size that is a multiple of 8, not {sizes.head} and {sizes.value_head}"
    if min(sizes.queries, sizes.keys) < 2:
        return "it has a single query or key"
    if _compat.cuda_capability() < (8, 0):
        return f"cuDNN needs an NVIDIA GPU from Ampere on, and this runs on {_compat.device_kind()}"
    return _refusal(sizes.head)


@functools.cache
def _refusal(head: int) -> str | None:
    """JAX knows the limits of the installed cuDNN, and tells them only by raising."""
    example = jax.ShapeDtypeStruct((1, 64, 1, head), jnp.bfloat16)
    try:
        jax.eval_shape(lambda x: _cudnn(x, x, x, causal=False, scale=1.0), example)
    except (NotImplementedError, RuntimeError) as error:
        return f"cuDNN refuses it ({str(error).rstrip('.')})"
    return None
