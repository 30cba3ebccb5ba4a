"""Layers as an expert writes them: bf16 activations, fp32 statistics, cuDNN attention, a padded
vocabulary, and a cross-entropy without a gather."""

import jax
import jax.numpy as jnp
import plain
from jax import Array, lax

HALF = jnp.bfloat16

scope, gelu, max_pool, concatenate = plain.scope, plain.gelu, plain.max_pool, plain.concatenate


def embed(table: Array, positions: Array, tokens: Array) -> Array:
    return plain.embed(table, positions, tokens).astype(HALF)


def dense(x: Array, weight: Array, bias: Array) -> Array:
    return x.astype(HALF) @ weight.astype(HALF) + bias.astype(HALF)


def relu(x: Array) -> Array:
    return plain.relu(x).astype(HALF)


def _statistics(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The mean and the inverse spread, in one pass over the data."""
    mean = x.mean(axes, keepdims=True)
    return mean, lax.rsqrt(jnp.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0) + 1e-5)


def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    x = x.astype(jnp.float32)
    mean, gain = _statistics(x, (-1,))
    return ((x - mean) * gain * weight + bias).astype(HALF)


def _channel_norm(x: Array, weight: Array, bias: Array, axes: tuple[int, ...]) -> Array:
    """One multiply and add for each element. The activation that follows rounds the result."""
    x = x.astype(jnp.float32)
    mean, gain = _statistics(x, axes)
    gain *= weight[:, None, None]
    return x * gain + (bias[:, None, None] - mean * gain)


def batch_norm(x: Array, weight: Array, bias: Array) -> Array:
    return _channel_norm(x, weight, bias, (0, 2, 3))


def instance_norm(x: Array, weight: Array, bias: Array) -> Array:
    return _channel_norm(x, weight, bias, (2, 3))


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
    return plain.prelu(x, slope).astype(HALF)


def mean_pool(x: Array) -> Array:
    return plain.mean_pool(x.astype(jnp.float32))


def cross_entropy(logits: Array, labels: Array, smoothing: float) -> Array:
    return plain.cross_entropy(logits.astype(jnp.float32), labels, smoothing)
