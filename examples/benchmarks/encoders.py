"""BERT, a vision transformer and ConvNeXt, from stock Flax layers.

The defaults are the fp32 model that ampgraph is given. Peers change `dtype` and `cudnn`, and the fp32
reference `remat`; none of these changes the parameters or the dropout masks.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

SMALL = nn.initializers.normal(0.02)


@dataclasses.dataclass(frozen=True)
class Config:
    depth: int
    width: int
    heads: int
    classes: int
    dropout: float = 0.0
    patch: int = 16
    dtype: Any = jnp.float32
    cudnn: bool = False
    remat: bool = False


@dataclasses.dataclass(frozen=True)
class ConvConfig:
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    classes: int
    # At the usual 1e-6 the blocks add nothing to an untrained network, and a check would not see them.
    layer_scale: float = 0.1
    dtype: Any = jnp.float32
    remat: bool = False


def mlp(x: Array, dtype: Any) -> Array:
    h = nn.gelu(nn.Dense(4 * x.shape[-1], dtype=dtype, name="up")(x), approximate=False)
    return nn.Dense(x.shape[-1], dtype=dtype, name="down")(h)


def cudnn_attention(query: Array, key: Array, value: Array, length: int) -> Array:
    real = jnp.full(len(key), length)
    return jax.nn.dot_product_attention(query, key, value, key_value_seq_lengths=real, implementation="cudnn")


class BertBlock(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array, mask: Array) -> Array:
        c = self.config
        dropout = nn.Dropout(c.dropout, deterministic=False)
        attention = nn.MultiHeadDotProductAttention(
            c.heads, dtype=c.dtype, dropout_rate=c.dropout, broadcast_dropout=False, name="attention"
        )
        h = attention(x, mask=mask, deterministic=False)
        x = nn.LayerNorm(1e-12, dtype=c.dtype, name="after_attention")(x + dropout(h))
        return nn.LayerNorm(1e-12, dtype=c.dtype, name="after_mlp")(x + dropout(mlp(x, c.dtype)))


class Bert(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens: Array, real: Array) -> Array:
        c, length = self.config, tokens.shape[1]
        # Looked up in fp32, or the gradients of all tokens would be summed into one segment's row in bf16.
        words, positions, segments = (
            nn.Embed(count, c.width, embedding_init=SMALL, name=name)
            for name, count in (("words", c.classes), ("positions", length), ("segments", 2))
        )
        x = words(tokens) + positions(jnp.arange(length)) + segments(jnp.zeros_like(tokens))
        x = nn.Dropout(c.dropout, deterministic=False)(nn.LayerNorm(1e-12, dtype=c.dtype, name="norm")(x))
        block = nn.remat(BertBlock) if c.remat else BertBlock
        for i in range(c.depth):
            x = block(c, name=f"block{i}")(x, real[:, None, None, :] > 0)
        x = nn.gelu(nn.Dense(c.width, dtype=c.dtype, name="transform")(x), approximate=False)
        logits = nn.LayerNorm(1e-12, dtype=c.dtype, name="head_norm")(x) @ words.embedding.astype(c.dtype).T
        return logits + self.param("head_bias", nn.initializers.zeros, (c.classes,))


class VitBlock(nn.Module):
    config: Config
    length: int  # Without padding.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        c = self.config
        kernel = (
            functools.partial(cudnn_attention, length=self.length) if c.cudnn else nn.dot_product_attention
        )
        attention = nn.MultiHeadDotProductAttention(
            c.heads, dtype=c.dtype, attention_fn=kernel, name="attention"
        )
        x = x + attention(nn.LayerNorm(dtype=c.dtype, name="before_attention")(x))
        return x + mlp(nn.LayerNorm(dtype=c.dtype, name="before_mlp")(x), c.dtype)


class Vit(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, images: Array) -> Array:
        c = self.config
        x = nn.Conv(c.width, (c.patch, c.patch), c.patch, "VALID", dtype=c.dtype, name="patches")(images)
        first = jnp.tile(self.param("class_token", SMALL, (1, 1, c.width)), (len(x), 1, 1))
        x = jnp.concatenate([first, x.reshape(len(x), -1, c.width)], axis=1)
        x = (x + self.param("positions", SMALL, x.shape[1:])).astype(c.dtype)
        block, length = nn.remat(VitBlock) if c.remat else VitBlock, x.shape[1]
        if c.cudnn:  # It refuses an odd length, and padding once is cheaper than in every block.
            x = jnp.pad(x, ((0, 0), (0, length % 2), (0, 0)))
        for i in range(c.depth):
            x = block(c, length, name=f"block{i}")(x)
        x = nn.LayerNorm(dtype=c.dtype, name="norm")(x)
        return nn.Dense(c.classes, dtype=c.dtype, name="head")(x[:, 0]).astype(jnp.float32)


class ConvNextBlock(nn.Module):
    config: ConvConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        c, width = self.config, x.shape[-1]
        h = nn.Conv(width, (7, 7), feature_group_count=width, dtype=c.dtype, name="depthwise")(x)
        h = mlp(nn.LayerNorm(dtype=c.dtype, name="norm")(h), c.dtype)
        return x + h * self.param("scale", nn.initializers.constant(c.layer_scale), (width,)).astype(c.dtype)


class ConvNext(nn.Module):
    config: ConvConfig

    @nn.compact
    def __call__(self, images: Array) -> Array:
        c = self.config
        x = nn.Conv(c.widths[0], (4, 4), 4, dtype=c.dtype, name="stem")(images)
        x = nn.LayerNorm(dtype=c.dtype, name="stem_norm")(x)
        block = nn.remat(ConvNextBlock) if c.remat else ConvNextBlock
        for stage, (depth, width) in enumerate(zip(c.depths, c.widths, strict=True)):
            if stage:
                x = nn.LayerNorm(dtype=c.dtype, name=f"stage{stage}_norm")(x)
                x = nn.Conv(width, (2, 2), 2, dtype=c.dtype, name=f"stage{stage}_shrink")(x)
            for i in range(depth):
                x = block(c, name=f"stage{stage}_block{i}")(x)
        x = nn.LayerNorm(dtype=c.dtype, name="norm")(x.mean((1, 2)))
        return nn.Dense(c.classes, dtype=c.dtype, name="head")(x).astype(jnp.float32)
