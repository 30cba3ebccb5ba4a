"""The workloads as targets for the command, as in `ampgraph dump examples/benchmarks/targets.py:gpt2`."""

from collections.abc import Callable
from typing import Any

import plain
from workloads import WORKLOADS

Target = tuple[Callable[..., Any], tuple[Any, ...]]


def _target(name: str) -> Target:
    workload = WORKLOADS[name]
    return lambda params, inputs, labels: workload.loss(plain, params, inputs, labels), workload.shapes()


def gpt2() -> Target:
    return _target("gpt2")


def resnet50() -> Target:
    return _target("resnet50")


def unet() -> Target:
    return _target("unet")
