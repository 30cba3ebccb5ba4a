"""What `amp.check` costs on Flan-T5, beside an fp32 gradient step, once both are compiled. Needs Linux.

python -m examples.benchmarks.check_cost
python -m examples.benchmarks.check_cost --batch 8 --tokens 64
"""

import argparse
import ctypes
import functools
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import amp
from examples import t5

REPEATS = 5


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def measure(name: str, run: Callable[[], Any], weight_bytes: int) -> np.ndarray:
    """Median seconds, median CPU seconds, and the weights plus the most that one call adds to the process."""
    start = time.perf_counter()
    run()
    first, rows = time.perf_counter() - start, []
    for _ in range(REPEATS):
        ctypes.CDLL(None).malloc_trim(0)  # Or a call would reuse freed memory unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, wall, cpu = resident("VmRSS"), time.perf_counter(), time.process_time()
        run()
        rows.append((time.perf_counter() - wall, time.process_time() - cpu, resident("VmHWM") - before))
    walls, cpus, growths = zip(*rows, strict=True)
    cost = np.array([statistics.median(walls), statistics.median(cpus), weight_bytes + max(growths)])
    print(
        f"{name:9}  first {first:.0f} s, then {cost[0]:.2f} s, {cost[1]:.2f} CPU s, {cost[2] / 2**20:.0f} MiB"
    )
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=24, help="of each prompt and each answer")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # The process's memory is the device's.
    weights, config, tokenizer = t5.load()
    texts = t5.encode(tokenizer, t5.HELD_OUT)
    prompts, answers = (np.resize(ids[ids != t5.PAD], (options.batch, options.tokens)) for ids in texts)

    def loss(weights: t5.Weights, prompts: jax.Array, answers: jax.Array) -> jax.Array:
        scores = t5.logits(weights, prompts, answers, config)
        return optax.softmax_cross_entropy_with_integer_labels(scores, answers).mean()

    args, size = (weights, prompts, answers), sum(array.nbytes for array in weights.values())
    gradient = jax.jit(jax.value_and_grad(loss))
    step = measure("fp32 step", lambda: jax.block_until_ready(gradient(*args)), size)
    check = measure("check", functools.partial(amp.check, loss, *args, dtype="float16"), size)
    print("check costs {:.1f}x the time, {:.1f}x the CPU time and {:.2f}x the memory".format(*check / step))


if __name__ == "__main__":
    main()
