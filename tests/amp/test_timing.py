"""`amp.timing`, against a clock that only the steps move."""

import functools
import itertools
import types

import pytest

from amp import timing


class Queue:
    """A device on which a step takes `seconds`, but only once it is waited for. The first is slow."""

    def __init__(self, monkeypatch, seconds):
        self.seconds, self.now, self.queued, self.steps = seconds, 0.0, 0.0, 0
        monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: self.now))

    def step(self):
        self.queued += self.seconds * (1 if self.steps else 3)
        self.steps += 1

    def wait(self):
        self.now, self.queued = self.now + self.queued, 0.0


@pytest.mark.parametrize(("seconds", "steps"), [(0.01, range(55, 62)), (0.5, [4]), (30, [2])])
def test_a_turn_waits_for_queued_work_and_leaves_out_the_warm_up(monkeypatch, seconds, steps):
    queue = Queue(monkeypatch, seconds)
    assert timing.turn(queue.step, queue.wait, 0.4) == pytest.approx(1000 * seconds)
    assert queue.steps in steps and queue.queued == 0


def test_contenders_take_turns_and_one_that_fails_drops_out():
    order, failures = [], []

    def turn(label):
        order.append(label)
        if order == [*"abcab"]:
            raise MemoryError
        return len(order)

    turns = {label: functools.partial(turn, label) for label in "abc"}
    times = timing.alternate(turns, 3, lambda label, error: failures.append((label, type(error))))
    assert times == {"a": [1, 4, 7], "c": [3, 6, 8]} and failures == [("b", MemoryError)]


def test_shuffled_contenders_all_run_in_each_round_and_each_follows_every_other():
    order = []

    def turn(label):
        order.append(label)
        return ord(label)

    turns = {label: functools.partial(turn, label) for label in "abc"}
    times = timing.alternate(turns, 11, pytest.fail, shuffled=True)
    assert list(times.items()) == [(label, [ord(label)] * 11) for label in "abc"]
    assert all(sorted(order[i : i + 3]) == [*"abc"] for i in range(0, 33, 3))
    assert {*itertools.pairwise(order)} >= {*itertools.permutations("abc", 2)}


def test_the_summary_is_the_median_and_half_the_range():
    assert timing.summary([9, 1, 2]) == (2, 4)
