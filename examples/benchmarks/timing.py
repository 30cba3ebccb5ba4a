"""A step's time, by `amp.timing`, and its breakdown by kernel. Nothing here knows the workloads."""

import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from amp.timing import turn as turn

Action = Callable[[], Any]

# Compiler options for a program whose speed does not matter. Most of a compilation is the search for kernels.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
PROFILED_STEPS = 3


class Kernel(NamedTuple):
    name: str
    ms: float
    calls: float
    origin: str = (
        ""  # The op that it was compiled from, if it was generated. Equal kernels share the first one.
    )


def _run(step: Action, wait: Action, steps: int) -> None:
    for _ in range(steps):
        step()
    wait()


def totals(events: Iterable[Kernel], steps: int) -> list[Kernel]:
    """Sums by name for one step, the slowest first."""
    by_name: dict[str, list[Kernel]] = {}
    for event in events:
        by_name.setdefault(event.name, []).append(event)
    kernels = (
        Kernel(name, sum(e.ms for e in same) / steps, sum(e.calls for e in same) / steps, same[0].origin)
        for name, same in by_name.items()
    )
    return sorted(kernels, key=lambda kernel: -kernel.ms)


def _kernel_name(name: str) -> str:
    return re.sub(r"[.-]", "_", name)


def _origins(hlo: str) -> dict[str, str]:
    """A generated kernel is named after its instruction, which names the op that it came from."""
    # Anchored, as a Mosaic kernel's line holds megabytes of code, where a search would start again and again.
    found = re.findall(r'^ *(?:ROOT )?%(\S+) = [^\n]*?op_name="([^"]*)"', hlo, re.MULTILINE)
    return {_kernel_name(instruction): origin for instruction, origin in found}


def _device_events(profile: Any) -> Iterator[Any]:
    on_gpu = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
    for line in (line for plane in on_gpu or profile.planes for line in plane.lines):
        if not on_gpu:
            yield from (event for event in line.events if "hlo_op" in dict(event.stats))
        elif line.name.startswith("Stream"):  # The other lines repeat the streams' work under other names.
            yield from line.events


def kernels(step: Action, wait: Action, hlo: str = "") -> list[Kernel]:
    """The device's time in one JAX step, by kernel. `hlo` is the compiled text, for the kernels' origins.

    A short profile runs at higher clocks than a turn does.
    """
    _run(step, wait, 1)
    options, origins = jax.profiler.ProfileOptions(), _origins(hlo)
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            _run(step, wait, PROFILED_STEPS)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = (
        Kernel(event.name, event.duration_ns / 1e6, 1, origins.get(_kernel_name(event.name), ""))
        for event in _device_events(profile)
    )
    with warnings.catch_warnings():  # jaxlib warns as it makes its iterators, and aborts if that is an error.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        return totals(events, PROFILED_STEPS)
