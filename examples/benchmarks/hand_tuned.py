"""Layers as an expert writes them: bf16 activations, fp32 statistics, cuDNN attention, a padded
vocabulary, and a cross-entropy without a gather."""

import jax
import jax.numpy as jnp
import plain
from jax import Array, lax

HALF = jnp.bfloat16

scope, relu, gelu = plain.scope, plain.relu, plain.gelu
max_pool, concatenate = plain.max_pool, plain.concatenate


def embed(table: Array, positions: Array, tokens: Array) -> Array:
    return plain.embed(table, positions, tokens).astype(HALF)


def dense(x: Array, weight: Array, bias: Array) -> Array:
    return x.astype(HALF) @ weight.astype(HALF) + bias.astype(HALF)


def _standardise(x: Array, axes: tuple[int, ...]) -> Array:
    """Both statistics in one pass over the data, as Flax does."""
    x = x.astype(jnp.float32)
    mean = x.mean(axes, keepdims=True)
    return (x - mean) * lax.rsqrt(jnp.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0) + 1e-5)


def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    return (_standardise(x, (-1,)) * weight + bias).astype(HALF)


def batch_norm(x: Array, weight: Array, bias: Array) -> Array:
    return (_standardise(x, (0, 2, 3)) * weight[:, None, None] + bias[:, None, None]).astype(HALF)


def instance_norm(x: Array, weight: Array, bias: Array) -> Array:
    return (_standardise(x, (2, 3)) * weight[:, None, None] + bias[:, None, None]).astype(HALF)


def causal_attention(qkv: Array, heads: int) -> Array:
    batch, length, _ = qkv.shape
    q, k, v = (part.reshape(batch, length, heads, -1) for part in jnp.split(qkv, 3, -1))
    kernel = "cudnn" if jax.default_backend() == "gpu" else "xla"
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
    return mixed.reshape(batch, length, -1)


def head_loss(x: Array, table: Array, targets: Array) -> Array:
    vocabulary = len(table)
    logits = (x @ jnp.pad(table.astype(HALF), ((0, -vocabulary % 64), (0, 0))).T).astype(jnp.float32)
    classes = jnp.arange(logits.shape[-1])
    logits = jnp.where(classes < vocabulary, logits, -1e30)
    picked = jnp.where(classes == targets[..., None], logits, 0).sum(-1)
    return (jax.nn.logsumexp(logits, -1) - picked).mean()


def conv(x: Array, weight: Array, stride: int) -> Array:
    return plain.conv(x.astype(HALF), weight.astype(HALF), stride)


def conv_transpose(x: Array, weight: Array) -> Array:
    return plain.conv_transpose(x, weight.astype(HALF))


def prelu(x: Array, slope: Array) -> Array:
    return plain.prelu(x, slope.astype(HALF))


def mean_pool(x: Array) -> Array:
    return plain.mean_pool(x.astype(jnp.float32))


def cross_entropy(logits: Array, labels: Array, smoothing: float) -> Array:
    return plain.cross_entropy(logits.astype(jnp.float32), labels, smoothing)
