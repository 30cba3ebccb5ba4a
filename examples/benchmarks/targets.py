"""The workloads as targets for the command, as in `ampgraph dump examples/benchmarks/targets.py:gpt2`.

Their arguments are shapes, so nothing is allocated. All but the first three need Flax.
"""

from collections.abc import Callable
from typing import Any

import catalogue

Target = tuple[Callable[..., Any], tuple[Any, ...]]


def _target(name: str) -> Target:
    workload = catalogue.load(name)
    return workload.written(), workload.shapes()


def gpt2() -> Target:
    return _target("gpt2")


def resnet50() -> Target:
    return _target("resnet50")


def unet() -> Target:
    return _target("unet")


def llama() -> Target:
    return _target("llama")


def gemma() -> Target:
    return _target("gemma")


def moe() -> Target:
    return _target("moe")


def bert() -> Target:
    return _target("bert")


def vit() -> Target:
    return _target("vit")


def convnext() -> Target:
    return _target("convnext")


def decode_loop() -> Target:
    return _target("decode-loop")


def decode_call() -> Target:
    return _target("decode-call")
