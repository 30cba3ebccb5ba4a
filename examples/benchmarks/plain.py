"""Layers as a textbook writes them: fp32 `jax.numpy`, with no thought for precision or speed."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

relu = jax.nn.relu
gelu = jax.nn.gelu


@contextlib.contextmanager
def scope(path: str) -> Iterator[None]:
    """Names for reports. They change nothing else."""
    with contextlib.ExitStack() as stack:
        for name in path.split("/"):
            stack.enter_context(jax.named_scope(name))
        yield


def embed(table: Array, positions: Array, tokens: Array) -> Array:
    return table[tokens] + positions


def dense(x: Array, weight: Array, bias: Array) -> Array:
    return x @ weight + bias


def _standardise(x: Array, axes: tuple[int, ...]) -> Array:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    return _standardise(x, (-1,)) * weight + bias


def batch_norm(x: Array, weight: Array, bias: Array) -> Array:
    return _standardise(x, (0, 2, 3)) * weight[:, None, None] + bias[:, None, None]


def instance_norm(x: Array, weight: Array, bias: Array) -> Array:
    return _standardise(x, (2, 3)) * weight[:, None, None] + bias[:, None, None]


def causal_attention(qkv: Array, heads: int) -> Array:
    batch, length, _ = qkv.shape
    q, k, v = (part.reshape(batch, length, heads, -1) for part in jnp.split(qkv, 3, -1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(batch, length, -1)


def head_loss(x: Array, table: Array, targets: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(x @ table.T, targets).mean()


def conv(x: Array, weight: Array, stride: int) -> Array:
    margin = weight.shape[-1] // 2
    return lax.conv_general_dilated(x, weight, (stride, stride), [(margin, margin)] * 2)


def conv_transpose(x: Array, weight: Array) -> Array:
    layout = ("NCHW", "OIHW", "NCHW")
    return lax.conv_transpose(x, weight, (2, 2), "VALID", dimension_numbers=layout, transpose_kernel=True)


def prelu(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, slope[:, None, None] * x)


def max_pool(x: Array) -> Array:
    margins = ((0, 0), (0, 0), (1, 1), (1, 1))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), margins)


def mean_pool(x: Array) -> Array:
    return x.mean((2, 3))


def concatenate(a: Array, b: Array) -> Array:
    return jnp.concatenate([a, b], 1)


def cross_entropy(logits: Array, labels: Array, smoothing: float) -> Array:
    """The classes lie along axis 1."""
    classes = logits.shape[1]
    targets = jax.nn.one_hot(labels, classes, axis=1, dtype=logits.dtype) * (1 - smoothing)
    return -((targets + smoothing / classes) * jax.nn.log_softmax(logits, 1)).sum(1).mean()
