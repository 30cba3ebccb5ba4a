"""One policy on one batch: run both programs, judge the results and find the faults."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._options import Options, device_from, policy_from
from .._passes.traits import is_product
from ..graph._device import Device
from ..graph._ir import Node
from ..graph._source import explain
from ..lists import Policy
from .blame import Fault, first_nonfinite, gradient_overflows, imprecisions, overflows
from .loops import Counted, Loop, compare_trips, loop_faults
from .programs import Programs, Readings, Trial
from .repair import Names, cured
from .scales import best_scale, cautious_scale, usable, window
from .subject import Callee, Subject
from .verdict import Comparison, compare, default_tolerance

# Trained models magnify ordinary rounding. So the default tolerance is this much wider for a loss, whose
# softmax is sharp, and wherever no op's own part of the error reaches `_BLAMELESS` of the limit.
_SLACK = 5
_BLAMELESS = 0.5
# Stands in where every result is empty.
_NOTHING = Comparison("output", "output", 0.0, 1.0)


class CheckOptions(Options, total=False):
    tolerance: float | None
    headroom: float
    loss_scale: float | None
    seed: int
    params: Any
    state: Any
    progress: bool | None


class Settings(NamedTuple):
    tolerance: float | None = None
    headroom: float = 4.0
    loss_scale: float | None = None
    seed: int = 0
    device: Device | None = None


def read_options(callee: Callee, options: CheckOptions) -> tuple[Policy, Settings]:
    own = (*Settings._fields, "params", "state", "progress")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    rest: Any = {"policy": callee.policy} | {name: given[name] for name in given if name not in own}
    settings = Settings(**{name: given[name] for name in Settings._fields if name in given})
    for name, least, advice in (
        ("tolerance", 1e-30, "a relative error above 0, such as 0.01"),
        ("headroom", 1, "a factor of 1 or more"),
        ("loss_scale", 1e-30, "a number above 0, or nothing to have one chosen"),
        ("seed", 0, "a whole number, 0 or more"),
    ):
        value, kind = given.get(name, least), numbers.Integral if name == "seed" else numbers.Real
        if isinstance(value, bool) or not isinstance(value, kind) or not least <= float(value) < 1e38:
            raise ValueError(explain(f"{name} is {value!r}.", f"pass {advice}."))
    policy = policy_from(rest, own)
    if callee.served and policy.dtype == "float8":
        cause = "The FP8 weights of amp.inference are not examined, so a verdict would leave their error out."
        fix = 'pass dtype="bfloat16" for its arithmetic, and compare its results with fp32 for the weights.'
        raise ValueError(explain(cause, fix))
    return policy, settings._replace(device=device_from(options) or callee.device)


def require_policy(subject: Subject, callee: Callee, options: CheckOptions) -> None:
    if subject.nested and callee.policy is None and not (options.get("policy") or options.get("dtype")):
        cause = "The function calls an amp.autocast function or an amp.model, whose options cannot be seen."
        raise ValueError(
            explain(cause, "say how to run the whole function: policy=inner.policy, or a dtype.")
        )


@dataclass(frozen=True)
class Examination:
    programs: Programs
    trial: Trial
    fp32: Readings
    mixed: Readings
    tolerance: float
    scale: float
    scales: tuple[float, float] | None
    comparisons: list[Comparison]
    loops: list[Counted]
    faults: list[Fault]
    # What is not finite in fp32, if anything is.
    broken: str

    @property
    def worst(self) -> Comparison:
        """Outputs come first, as a wrong output explains a wrong gradient."""
        failed = [c for c in self.comparisons if c.kind == "output" and c.excess > 1]
        return max(failed or self.comparisons, key=lambda comparison: comparison.excess, default=_NOTHING)

    @property
    def ok(self) -> bool:
        return not (self.broken or self.faults or self.failed_loop) and self.worst.excess <= 1

    @property
    def failed_loop(self) -> Loop | None:
        return next((found.loop for found in self.loops if found.loop.failed), None)


def broken_in_fp32(programs: Programs, fp32: Readings) -> str:
    names = [programs.subject.outputs[i] for i in programs.compared if fp32["output", i].nonfinite]
    inputs = programs.graph.inputs
    names += [f"the gradient of {inputs[i].name}" for i in programs.varied if fp32["input", i].nonfinite]
    return names[0] if names else ""


def examine(
    programs: Programs,
    policy: Policy,
    arguments: Sequence[Any],
    settings: Settings,
    *,
    cautious: bool = False,
) -> Examination:
    """`cautious` asks for what a lasting policy should meet, which is more than a check does."""
    trial, half = programs.trial(policy), programs.half
    reference = programs.reference(arguments, settings.seed)
    fp32, usual = reference.readings, default_tolerance(programs, trial.sites)

    scaled = half == "float16" and bool(programs.varied)
    # An unusually strict tolerance is no reason to look for another scale.
    lenient = max(settings.tolerance or 0, usual)
    windows = [window(site, fp32, half, lenient) for site in trial.sites] if scaled else []
    chosen = best_scale(trial.sites, windows) if any(w.low for w in windows) else 1.0
    chosen = cautious_scale(chosen, windows, programs.subject.has_loss) if cautious else chosen
    scale = float(settings.loss_scale or chosen)
    mixed = programs.mixed(policy, arguments, reference, scale)

    broken = broken_in_fp32(programs, fp32)
    scales = usable(windows) if scaled and not broken else None
    loops = [] if broken else compare_trips(programs, programs.trips_at(scale, arguments, reference), mixed)

    @functools.cache
    def mixed_under(other: Policy) -> Readings:
        return programs.mixed(other, arguments, reference, scale)

    def judged(tolerance: float) -> Examination:
        comparisons = compare(programs, fp32, mixed, tolerance)
        found = Examination(
            programs, trial, fp32, mixed, tolerance, scale, scales, comparisons, loops, [], broken
        )
        return replace(found, faults=_faults(found, mixed_under))

    if settings.tolerance:
        return judged(settings.tolerance)
    if cautious or not programs.subject.has_loss:
        found = judged(usual)
        if found.ok or any(fault.blame > _BLAMELESS for fault in found.faults):
            return found
    return judged(_SLACK * usual)


def _faults(found: Examination, mixed_under: Callable[[Policy], Readings]) -> list[Fault]:
    programs, sites, fp32, worst = found.programs, found.trial.sites, found.fp32, found.worst
    if found.broken:
        return list(filter(None, [first_nonfinite(programs.graph, programs.compared, fp32)]))
    faults = list(overflows(sites, fp32, programs.half, 1))
    if faults or (worst.excess <= 1 and not found.failed_loop):
        return faults
    if math.isinf(worst.error):
        # Earlier roundings can push a value that only just fits over the edge.
        faults = list(overflows(sites, fp32, programs.half, 1 + 8 * found.tolerance))
        faults = faults or list(gradient_overflows(sites, fp32, programs.half, found.scale))[::-1]
    if faults or found.failed_loop:
        return faults or _loop_faults(found)
    unseen = {site.node for site in sites if programs.varied and _in_custom_derivative(site.node, programs)}
    rest = _error_without(unseen, found, mixed_under)
    return imprecisions(programs, sites, fp32, found.mixed, found.scale, worst, unseen, rest)


def _loop_faults(found: Examination) -> list[Fault]:
    """Without the ops that are half only because a product's result is."""
    faults = list(loop_faults(found.loops, found.trial.sites))
    products = [fault for fault in faults if is_product(fault.node)]
    if products == faults:
        return faults
    better = found.programs.trial(cured(found.trial.rewrite.policy, products, Names(found.programs)))
    still_rounded = {site.node for site in better.sites}
    return [fault for fault in faults if is_product(fault.node) or fault.node in still_rounded]


def _in_custom_derivative(node: Node, programs: Programs) -> bool:
    return node in programs.in_custom_functions or node.origin in programs.rules.products


def _error_without(nodes: Set[Node], found: Examination, mixed_under: Callable[[Policy], Readings]) -> float:
    """The worst comparison's error when these nodes stay fp32. It may take one more mixed run."""
    programs, worst = found.programs, found.worst
    if not nodes or len(nodes) == len(found.trial.sites):
        return 0.0 if nodes else worst.error
    faults = [Fault(site.node, "precision", "", "deny") for site in found.trial.sites if site.node in nodes]
    mixed = mixed_under(cured(found.trial.rewrite.policy, faults, Names(programs)))
    return compare(programs, found.fp32, mixed, found.tolerance)[found.comparisons.index(worst)].error
