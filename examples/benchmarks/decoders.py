"""Llama, Gemma 2 and a mixture of experts, from stock Flax layers.

The defaults are the fp32 model that ampgraph is given. Peers change `dtype` and `cudnn`, and the fp32
reference `remat`; none of these changes the parameters.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

# One layer's keys and values: batch, head, position, feature. For cuDNN the middle two are swapped. In the
# other's layout, either kernel would transpose the whole cache for every token.
Cache = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class Config:
    depth: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    vocabulary: int
    rotary_base: float = 10_000.0
    experts: int = 0
    experts_per_token: int = 2
    gemma: bool = False  # Caps, a window on every other layer, norms after each branch, and GELU.
    window: int = 1024
    score_cap: float = 50.0
    logit_cap: float = 30.0
    dtype: Any = jnp.float32
    cudnn: bool = False
    remat: bool = False
    scanned: bool = False  # The layers are stacked, and run in a loop. Not with windows or a cache.


def rotate(x: Array, positions: Array, base: float) -> Array:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * base ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def capped_attention(q: Array, k: Array, v: Array, mask: Array, cap: float) -> Array:
    """By hand, because no attention in JAX or Flax caps its scores."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k)
    scores = jnp.where(mask, cap * jnp.tanh(scores / cap), jnp.finfo(scores.dtype).min)
    weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def dense(config: Config, features: int, name: str) -> nn.Dense:
    return nn.Dense(features, use_bias=False, dtype=config.dtype, name=name)


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, x: Array, positions: Array, mask: Array, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        c = self.config
        q, k, v = (
            dense(c, heads * c.head_size, name)(x).reshape(*x.shape[:2], heads, c.head_size)
            for name, heads in (("query", c.heads), ("key", c.kv_heads), ("value", c.kv_heads))
        )
        q, k = rotate(q, positions, c.rotary_base), rotate(k, positions, c.rotary_base)
        if cache is not None:
            axis = 1 if c.cudnn else 2
            cache = tuple(
                lax.dynamic_update_slice_in_dim(old, new.swapaxes(1, axis), positions[0], axis)
                for old, new in zip(cache, (k, v), strict=True)
            )
            k, v = (x.swapaxes(1, axis) for x in cache)

        if c.gemma:
            mixed = capped_attention(q, k, v, mask, c.score_cap)
        elif not c.cudnn:
            mixed = jax.nn.dot_product_attention(q, k, v, mask=mask)
        elif cache is None:
            # Padding is on the right, so causality hides it from every token that the loss counts.
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        else:
            filled = jnp.full(len(x), positions[-1] + 1)
            mixed = jax.nn.dot_product_attention(
                q, k, v, key_value_seq_lengths=filled, implementation="cudnn"
            )
        return dense(c, c.width, "out")(mixed.reshape(*x.shape[:2], -1)), cache


class GatedMLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array) -> Array:
        c = self.config
        gate = (nn.gelu if c.gemma else nn.silu)(dense(c, c.hidden, "gate")(x))
        return dense(c, c.width, "down")(gate * dense(c, c.hidden, "up")(x))


class Experts(nn.Module):
    """No token is dropped: they are sorted by expert, and each expert takes as many as come."""

    config: Config

    @nn.compact
    def __call__(self, x: Array) -> Array:
        c, tokens = self.config, x.reshape(-1, x.shape[-1])
        odds = nn.softmax(dense(c, c.experts, "router")(tokens).astype(jnp.float32))
        shares, chosen = lax.top_k(odds, c.experts_per_token)
        shares = (shares / shares.sum(-1, keepdims=True)).astype(c.dtype)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=c.experts)

        def grouped(rows: Array, features: int, name: str) -> Array:
            init = nn.initializers.lecun_normal(batch_axis=0)
            kernel = self.param(name, init, (c.experts, rows.shape[-1], features))
            return lax.ragged_dot(rows, kernel.astype(c.dtype), sizes)

        rows = tokens[order // c.experts_per_token]
        rows = nn.silu(grouped(rows, c.hidden, "gate")) * grouped(rows, c.hidden, "up")
        rows = grouped(rows, c.width, "down")[jnp.argsort(order)]
        return (rows.reshape(*shares.shape, -1) * shares[..., None]).sum(1).reshape(x.shape)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, x: Array, positions: Array, mask: Array, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        c = self.config
        norm = functools.partial(nn.RMSNorm, dtype=c.dtype)
        h, cache = Attention(c, name="attention")(norm(name="before_attention")(x), positions, mask, cache)
        x = x + (norm(name="after_attention")(h) if c.gemma else h)
        h = (Experts if c.experts else GatedMLP)(c, name="mlp")(norm(name="before_mlp")(x))
        return x + (norm(name="after_mlp")(h) if c.gemma else h), cache


class Decoder(nn.Module):
    """`real` marks the keys that are not padding. With `caches`, the tokens are written there at `start`."""

    config: Config

    @nn.compact
    def __call__(
        self, tokens: Array, real: Array, caches: list[Cache] | None = None, start: Array | int = 0
    ) -> tuple[Array, list[Cache | None]]:
        c = self.config
        positions = start + jnp.arange(tokens.shape[1])
        distance = positions[:, None] - jnp.arange(real.shape[1])
        causal = (distance >= 0) & (real[:, None, None, :] > 0)

        embed = nn.Embed(c.vocabulary, c.width, dtype=c.dtype, name="embed")
        x = embed(tokens) * c.width**0.5 if c.gemma else embed(tokens)
        block, written = nn.remat(Block) if c.remat else Block, []
        if c.scanned:
            loop = nn.scan(
                block, {"params": 0}, split_rngs={"params": True}, in_axes=nn.broadcast, length=c.depth
            )
            x, _ = loop(c, name="blocks")(x, positions, causal, None)
        else:
            for i in range(c.depth):
                mask = causal & (distance < c.window) if c.gemma and i % 2 == 0 else causal
                x, cache = block(c, name=f"block{i}")(x, positions, mask, caches[i] if caches else None)
                written.append(cache)
        logits = embed.attend(nn.RMSNorm(dtype=c.dtype, name="norm")(x)).astype(jnp.float32)
        return c.logit_cap * jnp.tanh(logits / c.logit_cap) if c.gemma else logits, written
