"""The passes, in order. Each takes a graph and returns a graph."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..graph._device import Device, default_device
from ..graph._ir import Graph, Node
from ..graph._opaque import SOLVES, hidden_products
from ..graph._verify import verify_changes
from ..lists import Policy
from ..lists._lists import NUMERICAL_ROUTINES, OP_NAMES
from .fuse import fuse, pattern_names
from .handover import with_handovers
from .job import Calling, Job
from .kernels import choose_kernels
from .loops import round_once
from .outcome import Outcome, Storage
from .precision.assign import assign
from .precision.casts import cast_as_called
from .precision.holding import find_returned
from .precision.overrides import FULL_PRECISION, REWRITTEN, Ask, Overrides, Selectable, find_overrides
from .precision.provenance import find_provenances
from .recompute import plan_recomputation


def _kernels(graph: Graph, job: Job) -> tuple[Graph, list[Outcome]]:
    graph, handovers = with_handovers(graph, job)
    graph, choices = choose_kernels(graph, job)
    return graph, choices + handovers


# By the name of the stage that each leaves behind. A pass also gives its rows for the report.
PASSES: tuple[tuple[str, Callable[[Graph, Job], tuple[Graph, list[Outcome]]]], ...] = (
    ("assign", assign),
    ("casts", cast_as_called),
    ("fuse", fuse),
    ("kernels", _kernels),
    ("loops", round_once),
    ("storage", lambda graph, _: (plan_recomputation(graph), [])),
)


@dataclass(frozen=True)
class Rewrite:
    """The graph after each pass, and what the user should know about."""

    policy: Policy
    device: Device
    stages: dict[str, Graph]
    warnings: tuple[str, ...] = ()
    fusions: tuple[Outcome, ...] = ()
    stored: tuple[Storage, ...] | None = None  # Only under `amp.inference`.

    @property
    def before(self) -> Graph:
        return self.stages["traced"]

    @property
    def after(self) -> Graph:
        return next(reversed(self.stages.values()))

    @property
    def warnings_if_run(self) -> tuple[str, ...]:
        """With those that matter only when the graph is lowered in this process."""
        kernels = dict.fromkeys(node.fused.kernel for node in self.after.walk() if node.fused)
        absent = [kernel.name for kernel in kernels if kernel and not kernel.runs_here()]
        return (*self.warnings, *(_emulated(name, self.device) for name in absent))


def job_for(graph: Graph, policy: Policy, device: Device, calling: Calling) -> tuple[Job, list[str]]:
    """With the selectors that match nothing."""
    provenances = find_provenances(graph)
    names = pattern_names(graph, policy, (*policy.deny, *policy.allow, *policy.wide))
    overrides, unmatched = find_overrides(graph, policy, Selectable.of(graph, provenances, names))
    returned = find_returned(graph) if calling.stored else {}
    return Job(policy, device, overrides, provenances, calling, returned), unmatched


def rewrite(
    graph: Graph, policy: Policy, device: Device | None = None, calling: Calling | None = None
) -> Rewrite:
    """Kernels are chosen for `device`, or else for the default one."""
    device, stages = device or default_device(), {"traced": graph}
    if policy.level == "O0":
        return Rewrite(policy, device, stages)
    traced, outcomes = graph, list[Outcome]()
    job, unmatched = job_for(graph, policy, device, calling or Calling())
    if job.calling.stored is not None:  # At inference, FP8 is a way to store weights, and not to multiply.
        job = job._replace(policy=replace(policy, dtype=policy.half))
    for name, run in PASSES:
        stages[name], rows = run(graph, job)
        if os.environ.get("AMPGRAPH_VERIFY") == "1":
            _verify(name, graph, stages[name])
        graph = stages[name]
        outcomes += rows

    places = {node.origin: i for i, node in enumerate(traced.walk())}
    outcomes.sort(key=lambda outcome: places.get(outcome.origin, len(places)))
    warnings = [
        *([_no_bfloat16(device)] if device.lacks_bfloat16 and policy.half == "bfloat16" else []),
        # A policy may list ops that this model happens to lack.
        *(_no_match(text) for text in unmatched if text not in OP_NAMES),
        *(_not_entered(node) for node in traced.walk() if _stays_fp32_unasked(node, job.overrides)),
    ]
    return Rewrite(policy, device, stages, tuple(dict.fromkeys(warnings)), tuple(outcomes))


def _verify(name: str, before: Graph, after: Graph) -> None:
    try:
        verify_changes(before, after)
    except ValueError as error:
        error.add_note(f"The {name!r} pass made this graph, which is a fault in ampgraph.")
        raise


def _no_bfloat16(device: Device) -> str:
    return (
        f"{device.name} has no bfloat16 matrix units, so bfloat16 is emulated and no faster than fp32. "
        'Pass dtype="float16", and train with amp.loss_scaled.'
    )


def _emulated(kernel: str, device: Device) -> str:
    return (
        f"The {kernel} kernel was chosen for {device.name}, but cannot run in this process, so plain JAX "
        f"stands in for it. Leave `device` out to choose kernels for {default_device().name}."
    )


def _no_match(selector: str) -> str:
    return f"The selector {selector!r} matches nothing. `.report(*args)` lists each product's selectors."


def _stays_fp32_unasked(node: Node, overrides: Overrides) -> bool:
    meant = overrides.asks(node) & (Ask.DENY | Ask.LEAVE) or NUMERICAL_ROUTINES & {*node.origin.within}
    if meant or node.op in SOLVES:
        return False
    return any({FULL_PRECISION, REWRITTEN}.isdisjoint(found.scope) for found in hidden_products(node))


def _not_entered(node: Node) -> str:
    return (
        f"{node.op} at {node.origin.source} holds matmuls or convolutions, but cannot be entered, so they "
        "keep their traced dtypes. Apply amp.autocast inside it, or put it in `amp.full_precision()`."
    )
