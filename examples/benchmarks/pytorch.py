"""The same layers in PyTorch, run under its autocast with the settings that its manual recommends."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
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


class Trainer:
    """One workload's training step. It has the interface of the JAX trainer in `run.py`."""

    def __init__(self, loss: Callable[..., Tensor], optimizer: str, *, compiled: bool) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.loss = torch.compile(loss, dynamic=False) if compiled else loss
        self.kind = torch.optim.AdamW if optimizer == "adamw" else torch.optim.SGD
        self.settings = {"lr": 1e-4} if optimizer == "adamw" else {"lr": 0.01, "momentum": 0.9}
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.tensor(
            array, device=self.device, dtype=torch.long if array.dtype == np.int32 else None
        )
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    def start(self, params: dict[str, np.ndarray], batch: tuple[np.ndarray, ...]) -> tuple[float, Any]:
        self.params = {name: self._tensor(array).requires_grad_() for name, array in params.items()}
        self.batch = tuple(map(self._tensor, batch))
        self.optimizer = self.kind(self.params.values(), **self.settings, fused=True)
        self.step()
        grads = {name: param.grad.cpu().numpy() for name, param in self.params.items()}
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()  # The search for convolution kernels is over.
        return self.wait(), grads

    def step(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.bfloat16):
            self.last = self.loss(self.params, *self.batch)
        self.last.backward()
        self.optimizer.step()

    def wait(self) -> float:
        return self.last.item()

    def finish(self) -> float:
        """Free the device, and return the peak of its allocated bytes."""
        del self.params, self.batch, self.optimizer, self.last
        return torch.cuda.max_memory_allocated() if self.device == "cuda" else float("nan")
