"""Time whole steps of plain fp32 models under ampgraph, beside the alternatives.

    python examples/benchmarks/run.py                       # GPT-2, ResNet-50 and the U-Net, on a GPU
    python examples/benchmarks/run.py all --jobs 12         # every workload; needs 80 GB
    python examples/benchmarks/run.py wide-gpt              # FP8 against bf16
    python examples/benchmarks/run.py bert --only O2 --untimed-fp32 --kernels    # where its time goes
    python examples/benchmarks/run.py all --tiny            # a smoke test for the CPU

Each contender is checked against fp32, and then they take turns. A time is the median of a contender's turns,
and its spread is half their range. Flax, jmp, PyTorch, transformers and timm take part if they are installed.
"""

import argparse
import contextlib
import importlib.util
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import catalogue
import contenders
import gpu_memory
import jax
import tables
from race import Race
from rich.console import Console

SLOW_TO_COMPILE = ("resnet50", "unet", "bert", "convnext")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    pairs = [(name, label) for name in catalogue.NAMES for label in contenders.labels(name)]
    labels = list(dict.fromkeys(label for _, label in pairs))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="*", default=catalogue.TEXTBOOK, help=f"{', '.join(catalogue.NAMES)}, or all")
    add(
        "--only",
        nargs="+",
        default=labels,
        metavar="[WORKLOAD:]CONTENDER",
        help=f"{', '.join(labels)}; fp32 always runs",
    )
    add("--untimed-fp32", action="store_true", help="in training, use fp32 only for checks; compiles faster")
    add("--rounds", type=positive, default=5, help="turns for each contender (default: 5)")
    add("--kernels", action="store_true", help="also print each contender's time by kernel")
    add("--jobs", type=positive, default=1, help="steps that JAX, and PyTorch, compile at once (default: 1)")
    add("--tiny", action="store_true", help="small sizes, whose times mean nothing")
    add("--json", type=Path, metavar="FILE", help="also write the figures here, as they arrive")
    args = parser.parse_args(argv)
    if unknown := set(args.workloads) - {*catalogue.NAMES, "all"}:
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(catalogue.NAMES)}")
    if unknown := set(args.only) - {*labels, *map(":".join, pairs)}:
        parser.error(f"unknown contender {unknown.pop()!r}; choose from {', '.join(labels)}")
    gpu_memory.use_cuda_pool()
    if jax.default_backend() == "cpu" and not args.tiny:
        parser.error("JAX sees no GPU; install the cuda12 or cuda13 extra, or pass --tiny")
    return args


def chosen_races(args: argparse.Namespace) -> list[Race]:
    races, absent = [], set()
    for name in catalogue.NAMES if "all" in args.workloads else dict.fromkeys(args.workloads):
        labels = []
        for label in contenders.labels(name):
            if label == "fp32" or label in args.only or f"{name}:{label}" in args.only:
                missing = {p for p in contenders.needs(name, label) if importlib.util.find_spec(p) is None}
                labels += [] if missing else [label]
                absent |= missing
        races += [Race(name, labels, args.tiny, not args.untimed_fp32)] if labels else []
    if absent:
        print(f"Left out, as not installed: {', '.join(sorted(absent))}", file=sys.stderr)
    return races


def compile_all(races: list[Race], jobs: int) -> None:
    entries = [(race, label) for race in races for label in race.rows]
    # PyTorch's processes start first, to work while JAX traces, and then what XLA takes longest over.
    entries.sort(key=lambda entry: (entry[1] not in contenders.TORCH, entry[0].name not in SLOW_TO_COMPILE))
    with ThreadPoolExecutor(jobs) as for_jax, ThreadPoolExecutor(jobs) as for_torch:
        for race, label in entries:
            race.enter(label, for_torch if label in contenders.TORCH else for_jax)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    races, results, console = chosen_races(args), {}, Console(width=140)

    def record(race: Race) -> list[tables.Row]:
        results[race.name] = list(race.rows.values())
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
        return results[race.name]

    with contextlib.ExitStack() as stack:
        for race in races:
            stack.callback(race.close)
        gpu_memory.release()
        print("Compiling...", file=sys.stderr)
        compile_all(races, args.jobs)  # Nothing is timed until all is compiled.
        for race in races:
            race.check()
            race.time(args.rounds)
            title = f"{race.name} on {jax.devices()[0].device_kind}"
            console.print(tables.times(title, "token" if race.decoding else "step", record(race)))
            if args.kernels:
                race.profile()
                for row in (row for row in record(race) if row.get("kernels")):
                    console.print(tables.kernels(f"{race.name}, {row['contender']}", row))
            race.close()
    # A peer that fails is a result. One of ours is a fault, and so is the reference.
    failed = [row["contender"] for rows in results.values() for row in rows if row["failure"]]
    return int(not races or any(label == "fp32" or contenders.is_ours(label) for label in failed))


if __name__ == "__main__":
    sys.exit(main())
