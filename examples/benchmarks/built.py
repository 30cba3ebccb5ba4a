"""The U-Net's layers, from the ops that `amp.graph.layers` call."""

import jax
import jax.numpy as jnp
import plain
from jax import Array

from amp.graph import ops

scope, prelu, concatenate = plain.scope, ops.prelu, plain.concatenate


def conv(x: Array, weight: Array, stride: int) -> Array:
    return ops.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)


def conv_transpose(x: Array, weight: Array) -> Array:
    return ops.conv2d_transpose(x, weight, stride=2)


def instance_norm(x: Array, weight: Array, bias: Array) -> Array:
    return ops.instance_norm(x, weight=weight, bias=bias)


def cross_entropy(logits: Array, labels: Array, smoothing: float) -> Array:
    targets = ops.label_smooth(jax.nn.one_hot(labels, logits.shape[1]), epsilon=smoothing)
    return jnp.mean(ops.softmax_cross_entropy(jnp.moveaxis(logits, 1, -1), targets))
