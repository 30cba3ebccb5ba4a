"""The same layers in PyTorch, to be run under its autocast."""

import contextlib

import torch
from torch import Tensor
from torch.nn import functional

relu, prelu = functional.relu, functional.prelu


def scope(_: str) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def embed(table: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    return functional.embedding(tokens, table) + positions


def dense(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(x, weight.T, bias)


def gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, weight, bias, training=True)


def instance_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.instance_norm(x, weight=weight, bias=bias)


def causal_attention(qkv: Tensor, heads: int) -> Tensor:
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in qkv.chunk(3, -1))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def head_loss(x: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, table).flatten(0, 1), targets.flatten())


def conv(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    return functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)


def conv_transpose(x: Tensor, weight: Tensor) -> Tensor:
    return functional.conv_transpose2d(x, weight, stride=2)


def max_pool(x: Tensor) -> Tensor:
    return functional.max_pool2d(x, 3, 2, 1)


def mean_pool(x: Tensor) -> Tensor:
    return x.mean((2, 3))


def concatenate(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a, b], 1)


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    return functional.cross_entropy(logits, labels, label_smoothing=smoothing)
