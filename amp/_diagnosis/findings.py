"""What `amp.check` found, as plain data."""

import dataclasses
import functools
import io
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult

from .._passes import Rewrite
from .._passes.uses import is_product
from ..graph._ir import HALF_TYPES, Node, Origin
from ..lists import Policy
from . import wording
from .blame import overflows
from .examine import Examination
from .repair import Names, cured, within_range
from .sites import find_twins
from .stats import Stats, distance
from .verdict import Comparison

JSON_VERSION = 1
# Of the ops that a cure involves, those that explain this part of the worst one's error are culprits.
_GUILTY = 1 / 3


@dataclass(frozen=True)
class Measures:
    """A node's result or its gradient. The range is the fp32 run's; a gradient's is before loss scaling."""

    smallest: float
    largest: float
    headroom: float
    overflow: float
    flushed: float
    nonfinite: float | None
    error: float | None


@dataclass(frozen=True)
class Finding:
    """One node."""

    op: str
    scope: str
    weight: str | None
    file: str | None
    line: int | None
    half: bool
    status: Literal["culprit", "damaged", "ok"]
    problem: str | None
    detail: str | None
    selector: str | None
    value: Measures | None
    gradient: Measures | None


@dataclass(frozen=True, repr=False)
class CheckReport:
    """The result of `amp.check`. `print` it, or hand it to `rich`. docs/debugging.md lists its fields."""

    ok: bool
    verdict: str
    policy: Policy
    culprits: tuple[Finding, ...]
    near_overflow: tuple[Finding, ...]
    nodes: tuple[Finding, ...]
    comparisons: tuple[Comparison, ...]
    loss_scale: float
    loss_scales: tuple[float, float] | None
    notes: tuple[str, ...]
    _repair: Callable[[], Policy] = field(compare=False)
    _rewrite: Rewrite = field(compare=False)
    _origins: tuple[Origin, ...] = field(compare=False)

    @property
    def culprit(self) -> Finding | None:
        """The first one."""
        return next(iter(self.culprits), None)

    @functools.cached_property
    def fix(self) -> dict[str, list[str]]:
        """The options that cure the culprits: `amp.autocast(fn, policy=report.policy, **report.fix)`."""
        better = self._repair()
        changed = (
            name for name in ("wide", "deny", "allow") if getattr(better, name) != getattr(self.policy, name)
        )
        return {name: list(getattr(better, name)) for name in changed}

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> str:
        """Strict JSON, in which an infinite number is the string "inf"."""
        document = {
            "version": JSON_VERSION,
            **{name: getattr(self, name) for name in ("ok", "verdict", "culprits", "fix", "near_overflow")},
            "comparisons": [comparison._asdict() for comparison in self.comparisons],
            **{
                name: getattr(self, name)
                for name in ("loss_scale", "loss_scales", "notes", "policy", "nodes")
            },
        }
        return json.dumps(_plain(document), indent=1, allow_nan=False)

    def to_html(self) -> str:
        """One offline page: the graph, with the findings drawn on its nodes."""
        from .._views.html import page

        pairs = zip(self._origins, self.nodes, strict=True)
        return page(self._rewrite, {origin: (node.status, wording.panel(node)) for origin, node in pairs})

    def _repr_html_(self) -> str:
        from .._views.html import notebook

        return wording.preformatted(str(self)) + notebook(self.to_html())

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return wording.rendered(self)

    def __str__(self) -> str:
        console = Console(file=io.StringIO(), width=120, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines()).rstrip()

    __repr__ = __str__


def _plain(item: Any) -> Any:
    if dataclasses.is_dataclass(item) or isinstance(item, dict):
        return {key: _plain(value) for key, value in (item if isinstance(item, dict) else vars(item)).items()}
    if isinstance(item, list | tuple):
        return list(map(_plain, item))
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def report_of(found: Examination, arguments: Sequence[Any], headroom: float) -> CheckReport:
    bench, rewritten, names = found.bench, found.trial.rewrite, Names(found.bench)
    policy, ok, most = rewritten.policy, found.ok, max((fault.blame for fault in found.faults), default=0)
    guilty = {fault.node: fault for fault in found.faults if fault.blame >= _GUILTY * most}
    tight = overflows(found.trial.sites, found.fp32, bench.half, headroom)
    near = {fault.node: fault for fault in tight if fault.node not in guilty and not found.broken}
    stored = {traced for value, traced in find_twins(rewritten).results.items() if value.dtype in HALF_TYPES}
    rounding = {site.node for site in found.trial.sites}
    limit = max(comparison.limit for comparison in found.comparisons)

    def finding(node: Node) -> Finding:
        fault, source = guilty.get(node) or near.get(node), node.origin.source
        value, gradient = (_measures(found, kind, node) for kind in ("value", "gradient"))
        pairs = ((value, found.tolerance), (gradient, limit))
        spoiled = any(m and ((m.error or 0) > most or (found.broken and m.nonfinite)) for m, most in pairs)
        return Finding(
            op=node.op,
            scope="/".join(node.origin.scope),
            weight=names.weight(node),
            file=source.file if source else None,
            line=source.line if source else None,
            half=node in rounding or not stored.isdisjoint(node.outputs),
            status="culprit" if node in guilty else "damaged" if spoiled and not ok else "ok",
            problem=fault.kind if fault else None,
            detail=fault.detail if fault else None,
            selector=names.selector(node) if fault and fault.cure else None,
            value=value,
            gradient=gradient,
        )

    def repair() -> Policy:
        if any(fault.cure for fault in overflows(found.trial.sites, found.fp32, bench.half, 1)):
            return policy if found.broken else within_range(bench, policy, found.fp32, 1)
        return cured(policy, found.faults, names)

    measured = (
        n for n in bench.graph.walk() if n in guilty or any(("value", v) in found.fp32 for v in n.outputs)
    )
    findings = {node: finding(node) for node in measured}
    return CheckReport(
        ok=ok,
        verdict=_verdict(found, arguments),
        policy=policy,
        culprits=tuple(findings[node] for node in guilty),
        near_overflow=tuple(findings[node] for node in near if node in findings),
        nodes=tuple(findings.values()),
        comparisons=() if found.broken else tuple(found.comparisons),
        loss_scale=found.scale,
        loss_scales=found.scales,
        notes=tuple(_notes(found)),
        _repair=repair,
        _rewrite=rewritten,
        _origins=tuple(node.origin for node in findings),
    )


def _measures(found: Examination, kind: Literal["value", "gradient"], node: Node) -> Measures | None:
    """Of a node with several results, the largest."""
    slots = [(kind, value) for value in node.outputs if (kind, value) in found.fp32]
    if not slots:
        return None
    slot = max(slots, key=lambda slot: found.fp32[slot].peak)
    wanted, got, scale = found.fp32[slot], found.mixed.get(slot), found.scale if kind == "gradient" else 1
    overflow, flushed = wanted.too_large / wanted.size, wanted.too_small / wanted.size
    if kind == "gradient":  # The loss scale is chosen after the fp32 run, so the mixed run must tell.
        overflow, flushed = _lost(wanted, got)
    return Measures(
        smallest=wanted.least,
        largest=wanted.peak,
        headroom=_largest(found.bench.half) / (scale * wanted.peak) if wanted.peak else math.inf,
        overflow=overflow,
        flushed=flushed,
        nonfinite=got.nonfinite / got.size if got else None,
        error=distance(wanted, got, scale),
    )


@functools.cache
def _largest(half: str) -> float:
    return float(jnp.finfo(half).max)


def _lost(wanted: Stats, got: Stats | None) -> tuple[float, float]:
    if got is None:
        return 0.0, 0.0
    overflow = max(0.0, got.nonfinite / got.size - wanted.nonfinite / wanted.size)
    return overflow, max(0.0, wanted.nonzero / wanted.size - got.nonzero / got.size - overflow)


def _verdict(found: Examination, arguments: Sequence[Any]) -> str:
    policy, worst = found.trial.rewrite.policy, found.worst
    if found.broken:
        pairs = zip(found.bench.graph.inputs, arguments, strict=True)
        bad = (
            value.name for value, x in pairs if value.castable and not _is_usable(np.asarray(x, np.float32))
        )
        cause = "".join(f" The argument {name} holds NaN or inf." for name in list(bad)[:3])
        return f"fp32 itself is not finite, in {found.broken}: half precision is not the cause.{cause}"
    what = worst.name if worst.kind == "output" else f"the gradient of {worst.name}"
    setting = f"{policy.dtype} at {policy.level}"
    if found.ok:
        return f"{setting} matches fp32. The nearest miss is {what}: error {worst.error:.2g}, limit {worst.limit:.2g}."
    if math.isinf(worst.error):
        return f"{setting} makes {what} NaN or infinite."
    if worst.excess > 1:
        return f"{setting} gives {what} an error of {worst.error:.2g}; the limit is {worst.limit:.2g}."
    return f"{setting} overflows, though on these inputs the results survive it."


def _is_usable(array: np.ndarray[Any, Any]) -> bool:
    return bool(np.all(array < np.inf))  # -inf is a mask.


def _notes(found: Examination) -> list[str]:
    bench, notes = found.bench, []
    if bench.no_gradients:
        notes.append(f"Gradients were not checked: {bench.no_gradients}")
    if bench.subject.nested:
        notes.append(
            "Inner amp.autocast and amp.model calls ran under this policy, like the rest of the function."
        )
    if not found.trial.sites:
        notes.append("This policy rounds nothing, so the two runs are the same.")
    products = [node for node in bench.graph.walk() if is_product(node)]
    if idle := sum(
        ("value", node.outputs[0]) not in found.fp32 for node in products if node.outputs[0].castable
    ):
        notes.append(f"{idle} of {len(products)} products did not run on these inputs, and were not checked.")
    return notes
