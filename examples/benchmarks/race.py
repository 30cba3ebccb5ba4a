"""One workload's contenders, from tracing to their rows of figures. One that fails does not stop the rest."""

import contextlib
import functools
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import catalogue
import contenders
import jax_steps
from tables import Row
from torch_worker import Worker

from amp import timing

TURN_SECONDS = 0.4


class Race:
    def __init__(self, name: str, labels: Sequence[str], tiny: bool, time_fp32: bool) -> None:
        self.name, self.tiny, self.decoding = name, tiny, name in catalogue.DECODING
        self.time_fp32 = time_fp32 or self.decoding  # There it is the one to beat.
        self.running: dict[str, Any] = {}
        blank = dict.fromkeys(("ms", "spread", "turns", "GiB", "compile s", "failure"))
        self.rows: dict[str, Row] = {label: {"contender": label, **blank} for label in labels}

    def _fail(self, label: str, why: str) -> None:
        self.rows[label]["failure"] = why
        print(f"{self.name}, {label}: {why}", file=sys.stderr)
        if runner := self.running.pop(label, None):
            runner.close()

    def _crash(self, label: str, error: Exception) -> None:
        traceback.print_exception(error)
        self._fail(label, f"{type(error).__name__}: {error}".splitlines()[0][:300])

    @contextlib.contextmanager
    def _attempt(self, label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._crash(label, error)

    def _runner(self, label: str) -> Any:
        workload = catalogue.load(self.name, self.tiny)
        if label in contenders.TORCH:
            return Worker(self.name, self.tiny, contenders.TORCH[label])
        if self.decoding:
            return jax_steps.Decoding(workload, contenders.DECODING[label])
        shared = getattr(self.running.get("fp32"), "state", None)
        tuned = self.time_fp32 or label != "fp32"
        return jax_steps.Training(workload, contenders.TRAINING[label], shared, tuned)

    def _compile(self, label: str, tracing_seconds: float) -> None:
        with self._attempt(label):
            began = time.perf_counter()
            self.running[label].compile()
            self.rows[label]["compile s"] = seconds = tracing_seconds + time.perf_counter() - began
            print(f"{self.name}, {label}: compiled in {seconds:.0f} s", file=sys.stderr)

    def enter(self, label: str, pool: Executor) -> None:
        """Trace here, since that holds Python's lock anyway, and compile in the pool."""
        with self._attempt(label):
            began = time.perf_counter()
            self.running[label] = self._runner(label)
            pool.submit(self._compile, label, time.perf_counter() - began)

    def check(self) -> None:
        reference = None
        if "fp32" in self.running:
            with self._attempt("fp32"):
                reference = self.running["fp32"].first()
        for label in [label for label in self.rows if label in self.running and label != "fp32"]:
            if reference is None and self.running[label].same_weights:
                self._fail(label, "there is no fp32 result to check it against")
                continue
            with self._attempt(label):
                runner = self.running[label]
                self.rows[label] |= (errors := runner.errors(reference))
                if over := [key for key, limit in runner.limits.items() if not errors[key] <= limit]:
                    self._fail(label, f"failed check: the {over[0]} is above {runner.limits[over[0]]:.2g}")

    def time(self, rounds: int) -> None:
        turns = {
            label: functools.partial(self.running[label].turn, 0 if self.tiny else TURN_SECONDS)
            for label in self.rows
            if label in self.running and (self.time_fp32 or label != "fp32")
        }
        for label, times in timing.alternate(turns, rounds, self._crash, shuffled=True).items():
            ms, spread = timing.summary(times)
            self.rows[label] |= {"ms": ms, "spread": spread, "turns": times}
            with self._attempt(label):
                memory = self.running[label].memory()
                self.rows[label]["GiB"] = memory and memory / 2**30

    def profile(self) -> None:
        for label in [label for label in self.running if self.rows[label]["ms"] is not None]:
            with self._attempt(label):
                self.rows[label]["kernels"] = [kernel._asdict() for kernel in self.running[label].kernels()]

    def close(self) -> None:
        while self.running:
            self.running.popitem()[1].close()
