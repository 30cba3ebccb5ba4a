"""A PyTorch contender in a process of its own, where it compiles beside the others and fails alone."""

import multiprocessing
import os
import traceback
from multiprocessing.connection import Connection
from typing import Any

import catalogue
import gpu_memory
import numpy as np
import timing
from jax_steps import LOSS_TOLERANCE, Outcome

PATIENCE = 1200  # Seconds to wait for an answer.


def _serve(pipe: Connection, name: str, tiny: bool, compiled: bool) -> None:
    """Answers once when it has compiled, and then each request: a method's name and its arguments."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # Or every worker starts one for each core.
    requests = []

    def answer(result: Any = None) -> None:
        pipe.send((True, result))
        requests.append(pipe.recv())

    try:
        import torch_models
        import torch_step

        workload = catalogue.load(name, tiny)
        training = torch_step.Training(torch_models.build(name, workload, compiled), workload.optimizer)
        training.start(compiled, ready=answer)
        while True:
            method, args = requests.pop()
            result = getattr(training, method)(*args)
            training.rest()
            answer(result)
    except Exception as error:
        traceback.print_exc()
        pipe.send((False, f"{type(error).__name__}: {error}"))


class Worker:
    """It has the interface of the contenders in `jax_steps`."""

    def __init__(self, name: str, tiny: bool, compiled: bool) -> None:
        self.same_weights = name in catalogue.TEXTBOOK
        self.limits = {"loss error": LOSS_TOLERANCE, "gradient error": catalogue.load(name, tiny).tolerance}
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self.pipe, self.far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(self.far_end, name, tiny, compiled))

    def _answer(self) -> Any:
        if not self.pipe.poll(PATIENCE):
            raise TimeoutError(f"its process gave no answer in {PATIENCE} s")
        try:
            succeeded, result = self.pipe.recv()
        except EOFError:
            self.process.join()
            raise RuntimeError(f"its process died with exit code {self.process.exitcode}") from None
        if not succeeded:
            raise RuntimeError(result)
        return result

    def _ask(self, method: str, *args: Any) -> Any:
        gpu_memory.release()
        self.pipe.send((method, args))
        return self._answer()

    def compile(self) -> None:
        self.process.start()
        self.far_end.close()  # Or its death would go unnoticed.
        self._answer()

    def errors(self, reference: Outcome) -> dict[str, float]:
        if not self.same_weights:
            return self._ask("errors", None)
        grads = {name: np.asarray(x) / reference.share for name, x in reference.momentum.items()}
        return self._ask("errors", (reference.loss, grads))

    def turn(self, seconds: float) -> float:
        return self._ask("turn", seconds)

    def kernels(self) -> list[timing.Kernel]:
        return self._ask("kernels")

    def memory(self) -> float | None:
        return self._ask("memory")

    def close(self) -> None:
        if self.process.is_alive():
            self.process.kill()
            self.process.join()
