"""Time steps that run asynchronously, in turns. It imports no JAX, so it serves any framework."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

__all__ = ["alternate", "summary", "turn"]

# A step this long settles the clocks by itself, and dwarfs the time to launch it.
_LONG_SECONDS = 2.0


def _seconds(step: Callable[[], object], wait: Callable[[], object], steps: int) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    return (time.perf_counter() - began) / steps


def turn(step: Callable[[], object], wait: Callable[[], object], seconds: float) -> float:
    """Milliseconds a step, over about `seconds`. `step` queues work, and `wait` returns once it is done.

    Half as long again goes untimed first: memory is claimed then, and the clocks settle under the load.
    """
    began = time.perf_counter()
    _seconds(step, wait, 1)
    estimate = _seconds(step, wait, 1)
    if estimate > max(seconds, _LONG_SECONDS):
        return 1000 * estimate
    if (left := seconds / 2 - (time.perf_counter() - began)) > 0:
        _seconds(step, wait, math.ceil(left / estimate))
    return 1000 * _seconds(step, wait, max(2, round(seconds / estimate)))


def alternate(
    turns: Mapping[str, Callable[[], float]],
    rounds: int,
    failed: Callable[[str, Exception], None],
    *,
    shuffled: bool = False,
) -> dict[str, list[float]]:
    """Each one's times. They take turns, so that a drift in the device's speed falls on all alike.

    One that raises is passed to `failed` and left out. If `shuffled`, each round has another order, the same
    in every run: a GPU at its power limit is faster after a pause, so no one should always follow one.
    """
    times: dict[str, list[float]] = {label: [] for label in turns}
    orders = random.Random(0)
    for _ in range(rounds):
        for label in orders.sample(list(times), len(times)) if shuffled else list(times):
            try:
                times[label].append(turns[label]())
            except Exception as error:
                del times[label]
                failed(label, error)
    return times


def summary(times: Sequence[float]) -> tuple[float, float]:
    """The median, and the spread: half the distance from the fastest to the slowest."""
    return statistics.median(times), (max(times) - min(times)) / 2
