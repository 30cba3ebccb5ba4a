"""Which nodes are at fault.

A range fault shows in the fp32 run alone, so all are found at once, however much the first one spoils.
A precision fault is an estimate: each site's part of the measured error, from how much the result depends
on what it rounds, and from how much the gradient's error grows through it.
"""

import math
from collections.abc import Iterator, Sequence, Set
from typing import Literal, NamedTuple

import jax.numpy as jnp

from ..graph._index import Index
from ..graph._ir import Graph, Node, Value
from ..lists import family_of
from ..lists._lists import DIVISION, LOGARITHMS, POWERS
from .programs import Programs, Readings, Slot
from .scales import gradient_peak, underflow
from .sites import Site, Spot
from .stats import distance
from .verdict import Comparison, loss_terms

# A cure aims at this part of the limit, to leave room for other batches.
_AIM = 0.85
# An error that grows less than this through a product was made elsewhere.
_JUMP = 3
# E4M3 has four bits fewer than bfloat16, in which the harm of rounding is measured.
_FLOAT8_STEP = 16


class Fault(NamedTuple):
    node: Node
    kind: Literal["overflow", "underflow", "precision", "convergence", "non-finite"]
    detail: str
    cure: Literal["wide", "deny"] | None = None
    # For an estimate, the error that it explains, as a multiple of the limit.
    blame: float = math.inf


def overflows(sites: Sequence[Site], fp32: Readings, half: str, headroom: float) -> Iterator[Fault]:
    """The sites whose values would not fit if they were `headroom` times larger."""
    most = float(jnp.finfo(half).max)
    for site in sites:
        for what, spots in (("an operand", site.operands), ("its result", site.results)):
            peak = max((x.peak for spot in spots if (x := fp32.get(("value", spot)))), default=0.0)
            if peak * headroom > most:
                where = "beyond" if peak > most else f"only {most / peak:.2f}x below"
                detail = f"{what} reaches {peak:.3g}, {where} {half}'s {most:.5g}"
                widens = site.can_widen and spots is site.results
                yield Fault(site.node, "overflow", detail, "wide" if widens else "deny")
                break


def gradient_overflows(sites: Sequence[Site], fp32: Readings, half: str, scale: float) -> Iterator[Fault]:
    most = float(jnp.finfo(half).max)
    for site in sites:
        if (peak := scale * gradient_peak(site, fp32)) > most:
            detail = (
                f"its gradient reaches {peak:.3g} at a loss scale of {scale:g}, beyond {half}'s {most:.5g}"
            )
            yield Fault(site.node, "overflow", detail, "deny")


def guiltiest(faults: Sequence[Fault]) -> list[Fault]:
    """Estimates are rough, and the lesser faults often vanish with the greater."""
    most = max((fault.blame for fault in faults), default=0)
    return [fault for fault in faults if fault.blame >= most / 3]


class _Parts(NamedTuple):
    """What one site adds to the error, as multiples of the limit."""

    operands: float
    result: float
    backward: float
    underflow: float


def imprecisions(
    programs: Programs,
    sites: Sequence[Site],
    fp32: Readings,
    mixed: Readings,
    scale: float,
    worst: Comparison,
    unseen: Set[Node],
    of_the_rest: float,
) -> list[Fault]:
    """The cheapest sites whose cure should bring `worst` under its limit, in the order of execution.

    No gradient shows how much the `unseen` sites matter, so they share the error that is not `of_the_rest`.
    """
    size = math.hypot(
        *(fp32["output", i].norm for i in programs.compared if i in programs.subject.differentiated)
    )
    size = max(size, loss_terms(programs, fp32)) or 1.0

    def harm(spots: Sequence[Spot]) -> float:
        if programs.varied:
            found = [g.harm for spot in spots if (g := fp32.get(("gradient", spot)))]
            return math.hypot(*found) / size / worst.limit
        return math.sqrt(len(spots)) * float(jnp.finfo(programs.half).eps) / worst.limit

    def parts_of(site: Site) -> _Parts:
        operands = harm(site.operands) * (_FLOAT8_STEP if site.float8 else 1)
        if worst.kind == "output":
            return _Parts(operands, harm(site.results), 0, 0)
        flushed = min(1, underflow(site, fp32, programs.half) / scale)
        grown = _gradient_jump(site, fp32, mixed, scale)
        grown = 0 if grown < _JUMP * flushed else grown  # Or the same loss would count twice.
        return _Parts(operands, harm(site.results), grown / worst.limit, flushed / worst.limit)

    seen = {site.node: parts_of(site) for site in sites if site.node not in unseen}
    local = {s.node: _local_parts(s, fp32, mixed, programs.half, scale) for s in sites if s.node in unseen}
    rest = min(of_the_rest, worst.error) / worst.limit
    own = math.sqrt(worst.excess**2 - rest**2) if math.isfinite(rest) else 0
    fitted = dict(zip(seen, _fitted(list(seen.values()), rest), strict=True))
    fitted |= zip(local, _scaled_to(list(local.values()), own if math.isfinite(own) else 2), strict=True)
    parts = [fitted[site.node] for site in sites]
    faults = []
    for i, cure in sorted(_cheapest_cures(sites, parts).items()):
        part = parts[i]
        kind, detail = _describe(
            sites[i],
            part if cure == "deny" else _Parts(0, part.result, 0, 0),
            fp32,
            programs.half,
            scale,
            worst,
        )
        faults.append(Fault(sites[i].node, kind, detail, cure, math.hypot(*part)))
    return faults


def _gradient_jump(site: Site, fp32: Readings, mixed: Readings, scale: float) -> float:
    def worst(kind: Literal["value", "gradient"], spots: Sequence[Spot]) -> float:
        factor = scale if kind == "gradient" else 1
        errors = (distance(fp32.get((kind, spot)), mixed.get((kind, spot)), factor) for spot in spots)
        return min(max(filter(None, errors), default=0.0), 1e3)

    if not any(("gradient", value) in mixed for value in site.node.outputs):
        return 0.0  # Inside a kernel, the gradient that arrives cannot be seen.
    arriving = math.hypot(worst("gradient", site.node.outputs), worst("value", site.operands))
    leaving = worst("gradient", site.operands)
    return leaving if leaving > _JUMP * arriving else 0.0


def _local_parts(site: Site, fp32: Readings, mixed: Readings, half: str, scale: float) -> _Parts:
    """The relative error that a site makes in its own result, however much that result matters."""
    eps = float(jnp.finfo(half).eps)

    def errors(spots: Sequence[Spot]) -> list[float]:
        slots: list[Slot] = [(kind, spot) for spot in spots for kind in ("value", "gradient")]
        found = (distance(fp32.get(s), mixed.get(s), scale if s[0] == "gradient" else 1) for s in slots)
        return [min(error, 1e3) for error in found if error]

    leaving, arriving = (max([eps, *errors(spots)]) for spots in (site.node.outputs, site.operands))
    grown = leaving if leaving > _JUMP * arriving else 0
    rounded = max(eps, grown, min(1, underflow(site, fp32, half, "value")))
    flushed = min(1, underflow(site, fp32, half) / scale)
    return _Parts(0, 0, 0, flushed) if _JUMP * flushed > rounded else _Parts(rounded, 0, 0, 0)


def _scaled_to(parts: list[_Parts], excess: float) -> list[_Parts]:
    total = math.hypot(*(x for part in parts for x in part))
    return [_Parts(*(x * excess / total for x in part)) for part in parts]


def _fitted(parts: list[_Parts], excess: float) -> list[_Parts]:
    """Scaled so that together they make the measured error."""
    total = math.hypot(*(x for part in parts for x in part))
    if not math.isfinite(excess):
        excess = max(total, 2)
    forward = math.hypot(*(x for part in parts for x in part[:2]))
    if total < excess / 2 and forward:
        # The rest came through the forward pass: a gradient can depend on a value more than the loss does.
        factor = math.sqrt(excess**2 - total**2 + forward**2) / forward
        return [p._replace(operands=p.operands * factor, result=p.result * factor) for p in parts]
    if not total:
        return [_Parts(excess / math.sqrt(len(parts)), 0, 0, 0) for _ in parts]
    return _scaled_to(parts, excess)


def _cheapest_cures(sites: Sequence[Site], parts: Sequence[_Parts]) -> dict[int, Literal["wide", "deny"]]:
    """A greedy knapsack: the error budget goes first to half operands, by FLOPs, then to half results."""
    budget, cures = _AIM**2, dict[int, Literal["wide", "deny"]]()
    optional = [part.result**2 if site.can_widen else 0 for site, part in zip(sites, parts, strict=True)]
    needed = [math.hypot(*p._replace(result=0) if optional[i] else p) ** 2 for i, p in enumerate(parts)]
    by_value = sorted(range(len(sites)), key=lambda i: needed[i] / (sites[i].flops + 1))
    for i in by_value:
        if needed[i] > budget:
            cures[i] = "deny"
        else:
            budget -= needed[i]
    for i in sorted(set(by_value) - cures.keys(), key=lambda i: (optional[i], i)):
        if optional[i] > budget:
            cures[i] = "wide"
        else:
            budget -= optional[i]
    return cures


def _describe(
    site: Site, part: _Parts, fp32: Readings, half: str, scale: float, worst: Comparison
) -> tuple[Literal["underflow", "precision"], str]:
    what = worst.name if worst.kind == "output" else f"the gradient of {worst.name}"
    effect = f"an error of about {math.hypot(*part) * worst.limit:.2g} in {what}"
    if part.underflow == max(part):
        return "underflow", f"its gradient is too small for {half} at a loss scale of {scale:g}: {effect}"
    if part.backward == max(part):
        return "precision", f"its backward product amplifies the rounding of its gradient: {effect}"
    name, spots = (
        ("its result", site.results) if part.result == max(part) else ("its operands", site.operands)
    )
    found = (x for spot in spots if (x := fp32.get(("value", spot))) and x.nonzero)
    flushed = max(found, key=lambda x: x.too_small / x.nonzero, default=None)
    if flushed and flushed.too_small > flushed.nonzero / 10:
        share = flushed.too_small / flushed.nonzero
        return (
            "underflow",
            f"{half} flushes {share:.0%} of {name.replace('its operands', 'an operand')} to zero: {effect}",
        )
    return "precision", f"rounding {name} to {half} makes {effect}"


def first_nonfinite(graph: Graph, compared: Sequence[int], fp32: Readings) -> Fault | None:
    """Where the fp32 run goes wrong. An infinite mask is no fault, so only what reaches a result counts."""
    parents = Index(graph).parents
    pending = [graph.outputs[i] for i in compared if fp32["output", i].nonfinite]
    spoiled: set[Value] = set()
    while pending:
        value = pending.pop()
        stats = fp32.get(("value", value))
        if value not in spoiled and (stats is None or stats.nonfinite):
            spoiled.add(value)
            pending += parents(value)

    def is_bad(kind: Literal["value", "gradient"], value: Value) -> bool:
        while (kind, value) not in fp32 and len(parents(value)) == 1:
            (value,) = parents(value)
        stats = fp32.get(("input", inputs[value]) if value in inputs else (kind, value))
        return bool(stats and stats.nonfinite)

    inputs = {value: i for i, value in reversed(list(enumerate(graph.inputs)))}
    # Moving or choosing values makes nothing non-finite.
    nodes = [node for node in graph.walk() if family_of(node.op).list != "clear"]
    for node in nodes if spoiled else ():
        if not node.bodies and any(
            v in spoiled and ("value", v) in fp32 and is_bad("value", v) for v in node.outputs
        ):
            return Fault(node, "non-finite", "its result is NaN or infinite in fp32 too")
    sound = (
        n
        for n in reversed(nodes)
        if any((g := fp32.get(("gradient", v))) and not g.nonfinite for v in n.outputs)
    )
    makers = [node for node in sound if any(is_bad("gradient", value) for value in node.inputs)]
    # A value's gradient is the sum over its readers, of which those with a steep derivative are suspect.
    makers.sort(key=lambda node: family_of(node.op) not in (POWERS, DIVISION, LOGARITHMS))
    return Fault(makers[0], "non-finite", "its derivative is NaN or infinite in fp32 too") if makers else None
