"""Time whole training steps of plain fp32 models under ampgraph, beside the alternatives.

    python examples/benchmarks/run.py                       # GPT-2, ResNet-50 and the U-Net, on a GPU
    python examples/benchmarks/run.py wide-gpt              # FP8 against bf16
    python examples/benchmarks/run.py --tiny                # a smoke test for the CPU

Each contender's loss and gradient are checked against fp32 before it is timed. jmp and PyTorch take part
if they are installed.
"""

import argparse
import functools
import importlib.util
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import built
import hand_tuned
import jax
import numpy as np
import optax
import plain
from rich.console import Console
from rich.table import Table
from workloads import TINY, WORKLOADS, Params, Workload

import amp

Loss = Callable[..., jax.Array]
MAIN = ("gpt2", "resnet50", "unet")  # The wide GPT is there for FP8.


class Contender(NamedTuple):
    loss: Callable[[Workload], Loss]
    scaled: bool = False
    tolerance: float = 0.0  # Where it is above the workload's.
    workloads: Sequence[str] = MAIN


def written_with(kit: Any) -> Callable[[Workload], Loss]:
    return lambda workload: functools.partial(workload.loss, kit)


def ours(kit: Any = plain, **options: Any) -> Callable[[Workload], Loss]:
    return lambda workload: amp.autocast(written_with(kit)(workload), **options)


def cast_everything(workload: Workload) -> Loss:
    import jmp

    policy = jmp.get_policy("params=float32,compute=bfloat16,output=float32")
    return lambda *args: policy.cast_to_output(workload.loss(plain, *policy.cast_to_compute(args)))


JAX_CONTENDERS = {
    "fp32": Contender(written_with(plain)),
    "jmp": Contender(cast_everything),
    "hand-tuned": Contender(written_with(hand_tuned)),
    "O1": Contender(ours()),
    "O2": Contender(ours(level="O2"), workloads=tuple(WORKLOADS)),
    "O2-fp16": Contender(ours(level="O2", dtype="float16"), scaled=True),
    # An E5M2 gradient has three significant bits, so each rounding is off by about 5%.
    "O2-fp8": Contender(ours(level="O2", dtype="float8"), tolerance=0.3, workloads=["gpt2", "wide-gpt"]),
    "ops-O0": Contender(ours(built, level="O0"), workloads=["unet"]),
    "ops-O1-fp16": Contender(ours(built, dtype="float16"), scaled=True, workloads=["unet"]),
}
TORCH_CONTENDERS = {"torch": False, "torch-compile": True}
LOSS_TOLERANCE = 0.01


class Trainer:
    """A jitted step with its state donated: forward, backward and optimizer."""

    def __init__(self, workload: Workload, contender: Contender, pool: Executor) -> None:
        self.adam, self.scaled = workload.optimizer == "adamw", contender.scaled
        optimizer = optax.adamw(1e-4) if self.adam else optax.sgd(0.01, momentum=0.9)
        self.optimizer = amp.loss_scaled(optimizer) if self.scaled else optimizer
        loss_of = contender.loss(workload)

        def step(params: Params, state: Any, *batch: Any) -> tuple[Params, Any, jax.Array]:
            both = amp.value_and_grad(loss_of, state) if self.scaled else jax.value_and_grad(loss_of)
            loss, grads = both(params, *batch)
            updates, state = self.optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss

        began, (params, *batch) = time.perf_counter(), workload.shapes()
        state = jax.eval_shape(self.optimizer.init, params)
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, *batch)
        self.compile_seconds = time.perf_counter() - began
        self.compiling = pool.submit(self._compile, lowered)

    def _compile(self, lowered: Any) -> Any:
        began = time.perf_counter()
        compiled = lowered.compile()
        self.compile_seconds += time.perf_counter() - began
        return compiled

    def start(self, params: Params, batch: tuple[np.ndarray, ...]) -> tuple[float, Params]:
        """The first loss and gradient. The gradient is read from the momentum of the very step we time."""
        self.compiled = self.compiling.result()
        self.params, self.batch = jax.device_put((params, batch))
        self.state = self.optimizer.init(self.params)
        for _ in range(40):
            self.step()
            if not (self.scaled and amp.scaler_state(self.state).skipped):
                break
        first = (self.state.inner if self.scaled else self.state)[0]
        grads = {name: 10 * mu for name, mu in first.mu.items()} if self.adam else first.trace
        return self.wait(), jax.tree.map(np.array, grads)

    def step(self) -> None:
        self.params, self.state, self.last = self.compiled(self.params, self.state, *self.batch)

    def wait(self) -> float:
        return float(jax.block_until_ready((self.last, self.params))[0])

    def finish(self) -> float:
        """Free the device, and return the bytes of the step's arguments and temporaries."""
        del self.params, self.state, self.batch
        memory = self.compiled.memory_analysis()
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes


def milliseconds(trainer: Any, groups: int) -> float:
    """The median over groups of five steps, after two groups that warm the device up."""
    times = []
    for _ in range(2 + groups):
        began = time.perf_counter()
        for _ in range(5):
            trainer.step()
        trainer.wait()
        times.append(200 * (time.perf_counter() - began))
    return statistics.median(times[2:])


def gradient_error(got: Params, wanted: Params) -> float:
    def norm(arrays: Any) -> float:
        return sum(float(np.vdot(x, x)) for x in arrays) ** 0.5

    return norm(got[name] - wanted[name] for name in wanted) / norm(wanted.values())


def trainers_for(name: str, workload: Workload, chosen: Sequence[str], pool: Executor) -> dict[str, Any]:
    trainers: dict[str, Any] = {
        label: Trainer(workload, contender, pool)
        for label, contender in JAX_CONTENDERS.items()
        if label == "fp32" or (label in chosen and name in contender.workloads)
    }
    for label in filter(chosen.__contains__, TORCH_CONTENDERS if name in MAIN else ()):
        import pytorch

        loss = functools.partial(workload.loss, pytorch)
        trainers[label] = pytorch.Trainer(loss, workload.optimizer, compiled=TORCH_CONTENDERS[label])
    return trainers


def measure(
    workload: Workload, params: Params, trainers: dict[str, Any], groups: int
) -> list[dict[str, Any]]:
    """One row for each trainer. The first is the reference."""
    batch, rows, reference = workload.batch(), [], None
    for label, trainer in trainers.items():
        began = time.perf_counter()
        loss, grads = trainer.start(params, batch)
        compile_seconds = getattr(trainer, "compile_seconds", time.perf_counter() - began)
        reference = reference or (loss, grads)
        errors = abs(loss / reference[0] - 1), gradient_error(grads, reference[1])
        tolerance = max(workload.tolerance, JAX_CONTENDERS[label].tolerance if label in JAX_CONTENDERS else 0)
        right = errors[0] <= LOSS_TOLERANCE and errors[1] <= tolerance
        row = {"contender": label, "ms": milliseconds(trainer, groups) if right else None}
        row |= {"GiB": trainer.finish() / 2**30, "compile s": compile_seconds}
        rows.append(row | {"loss error": errors[0], "gradient error": errors[1]})
        print(f"{label}: {row['ms'] or math.nan:.2f} ms, {row['GiB']:.2f} GiB", file=sys.stderr)
    return rows


def table(title: str, rows: list[dict[str, Any]]) -> Table:
    shown = Table(*rows[0], title=title)
    for label, ms, *figures in (row.values() for row in rows):
        cells = map(format, figures, (".2f", ".0f", ".1e", ".1e"))
        shown.add_row(label, "failed check" if ms is None else f"{ms:.1f}", *cells)
    return shown


def main(argv: Sequence[str] | None = None) -> int:
    labels = [*JAX_CONTENDERS, *TORCH_CONTENDERS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=MAIN, help=", ".join(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=labels, default=labels, help="fp32 always runs")
    parser.add_argument("--jobs", type=int, default=1, help="JAX steps to compile at once (default: 1)")
    parser.add_argument("--tiny", action="store_true", help="small sizes, whose times mean nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_args(argv)
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    # JAX reads this when it first uses the GPU, and would leave too little of it for PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.65")
    if jax.default_backend() == "cpu" and not args.tiny:
        parser.error("JAX sees no GPU; install the cuda12 or cuda13 extra, or pass --tiny")

    missing = tuple(package for package in ("jmp", "torch") if importlib.util.find_spec(package) is None)
    chosen = [label for label in args.only if not label.startswith(missing)]
    if chosen != args.only:
        print(f"Left out, as not installed: {', '.join(missing)}", file=sys.stderr)
    sizes, results = TINY if args.tiny else WORKLOADS, {}
    print("Compiling...", file=sys.stderr)
    with ThreadPoolExecutor(args.jobs) as pool:  # Nothing is timed until all is compiled.
        params = {name: pool.submit(sizes[name].params) for name in args.workloads}
        trainers = {name: trainers_for(name, sizes[name], chosen, pool) for name in args.workloads}
    for name in params:
        results[name] = measure(sizes[name], params[name].result(), trainers[name], 1 if args.tiny else 5)
        Console(width=100).print(table(f"{name} on {jax.devices()[0].device_kind}", results[name]))
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    # A peer that fails its check is a result. One of ours is a fault.
    ours_only = (
        row for rows in results.values() for row in rows if row["contender"].startswith(("O", "ops"))
    )
    return int(any(row["ms"] is None for row in ours_only))


if __name__ == "__main__":
    sys.exit(main())
