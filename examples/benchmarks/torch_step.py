"""A training step under PyTorch's autocast, with the settings that its manual recommends."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import timing
import torch
import torch._functorch.config
import torch._inductor.compile_fx
from torch import Tensor
from torch_models import DEVICE, HALF, IGNORED, Loss, Model, tensor

PARTS = 4  # The fp32 reference takes the batch in this many parts, to fit.


def _norm(tensors: Iterable[Tensor]) -> float:
    return torch.stack([x.norm() for x in tensors]).norm().item()


class Training:
    def __init__(self, model: Model, optimizer: str) -> None:
        self.model, self.loss, self.params = model, model.loss, list(model.params.values())
        if optimizer == "adamw":
            self.optimizer = torch.optim.AdamW(self.params, lr=1e-4, fused=True)
        else:
            self.optimizer = torch.optim.SGD(self.params, lr=0.01, momentum=0.9, fused=True)
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")

    def start(self, compiled: bool, ready: Callable[[], None]) -> None:
        """Compile, call `ready`, and then take the first gradient.

        The first run picks kernels by timing them, so `ready` is to return only once the GPU is free.
        """

        @functools.cache  # Only once, should it compile again.
        def pause() -> None:
            torch.cuda.empty_cache()
            ready()

        def backend(graph: Any, inputs: Any) -> Any:
            program = torch._inductor.compile_fx.compile_fx(graph, inputs)
            pause()
            return program

        if compiled:
            torch._functorch.config.force_non_lazy_backward_lowering = True
            self.loss = torch.compile(self.loss, backend=backend, dynamic=False, fullgraph=True)
        else:
            pause()
        self._backward(self.loss)

    def _backward(self, loss: Loss) -> None:
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE, HALF):
            value = loss(*self.model.batch)
        value.backward()
        self.last = value.detach()

    def _own_reference(self) -> tuple[float, list[Tensor]]:
        self.optimizer.zero_grad()
        total, counted = 0.0, (self.model.batch[-1] != IGNORED).sum()
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            for part in zip(*(x.chunk(PARTS) for x in self.model.batch), strict=True):
                if count := (part[-1] != IGNORED).sum():
                    loss = self.model.untuned(*part) * count / counted
                    loss.backward()
                    total += loss.item()
        return total, [param.grad for param in self.params]

    def errors(self, reference: tuple[float, dict[str, np.ndarray]] | None) -> dict[str, float]:
        """Against JAX's fp32 loss and gradient if the weights are the same, or else against its own."""
        if self.model.dropping:  # No two kernels draw the same masks, so this check is of the eager model.
            self.model.dropping.eval()
            self._backward(self.model.loss)
            self.model.dropping.train()
        loss, grads = self.wait(), [param.grad for param in self.params]
        if reference is None:
            wanted_loss, wanted = self._own_reference()
        else:
            wanted_loss, wanted = reference[0], [tensor(reference[1][name]) for name in self.model.params]
        gradient_error = _norm(a - b for a, b in zip(grads, wanted, strict=True)) / _norm(wanted)
        return {"loss error": abs(loss / wanted_loss - 1), "gradient error": gradient_error}

    def step(self) -> None:
        self._backward(self.loss)
        self.optimizer.step()

    def wait(self) -> float:
        return self.last.item()  # The copy queues behind the optimizer.

    def turn(self, seconds: float) -> float:
        ms = timing.turn(self.step, self.wait, seconds)
        if not math.isfinite(self.wait()):
            raise FloatingPointError("its result is no longer finite")
        return ms

    def kernels(self) -> list[timing.Kernel]:
        self.step()
        self.wait()
        kind = DEVICE.upper()
        activity = getattr(torch.profiler.ProfilerActivity, kind)
        with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
            for _ in range(timing.PROFILED_STEPS):
                self.step()
            self.wait()
        events = (
            timing.Kernel(e.key, (e.self_device_time_total or e.self_cpu_time_total) / 1000, e.count)
            for e in profile.key_averages()
            if e.device_type.name == kind and not e.is_user_annotation
        )
        return timing.totals(events, timing.PROFILED_STEPS)

    def memory(self) -> float | None:
        """The peak of a step's allocated bytes."""
        if DEVICE != "cuda":
            return None
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated()

    def rest(self) -> None:
        """Leave the GPU to others, but for the weights and the optimizer's state."""
        self.optimizer.zero_grad()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
