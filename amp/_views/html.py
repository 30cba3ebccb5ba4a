"""The viewer: one HTML file that holds its data, its scripts and its styles, and asks for nothing else."""

import functools
import html
import itertools
import json
import linecache
from collections import defaultdict
from collections.abc import Hashable, Mapping
from importlib import resources
from types import MappingProxyType
from typing import Any, Literal

from .._passes import Rewrite
from ..graph._ir import Constant, Graph, Input, Node, Origin, Value
from ..graph._text import attrs_text, constant_text, precision, printable, recomputed, type_text
from .boxes import Box, draw, value_tone
from .outline import outline
from .summary import Kept, count_casts, flops_of, kept_of, percent, reason_of, size_text, tone, work_of
from .tables import fusion_section, product_selectors

# For a node: a verdict, and labelled lines for its panel.
Findings = Mapping[Origin, tuple[Literal["culprit", "damaged", "ok"], Mapping[str, str]]]

_SCRIPTS = ("dagre.min.js", "model.js", "draw.js", "panel.js", "app.js")
_MOST_OPERANDS = 12
_NO_NOTES = ("", ())


def page(
    rewrite: Rewrite, findings: Findings = MappingProxyType({}), *, title: str = "", kept: Kept | None = None
) -> str:
    """`kept` is measured here unless it is given."""
    data = _data(rewrite, findings, kept or kept_of(rewrite))
    # With no "<" in it, nothing that a user named can end the script element.
    text = json.dumps(data | {"title": printable(title)}, separators=(",", ":")).replace("<", "\\u003c")
    scripts = (_asset(name).partition("\n//# sourceMappingURL")[0] for name in _SCRIPTS)
    return _asset("page.html").format(
        title=html.escape(printable(title or "graph")),
        style=_asset("style.css"),
        data=text,
        licence=_asset("dagre.LICENSE"),
        scripts="\n".join(f"<script>\n{script}\n</script>" for script in scripts),
    )


def notebook(page: str) -> str:
    """A page as a frame, so that its scripts and styles and the notebook's cannot meet."""
    style = "width:100%;height:640px;border:1px solid #d0d5dd;border-radius:8px"
    attributes = f'title="ampgraph" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {attributes} srcdoc="{html.escape(page)}"></iframe>'


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _data(rewrite: Rewrite, findings: Findings, kept: Kept) -> dict[str, Any]:
    """What model.js unpacks. Each distinct value is listed once, in `values`, and rows hold its index."""
    values: defaultdict[Hashable, int] = defaultdict(itertools.count().__next__)
    # What a box is known by on the other side of the before/after switch.
    twins: defaultdict[Hashable, int] = defaultdict(itertools.count().__next__)
    groups = outline(rewrite.before)
    numbers = {group: i for i, group in enumerate((groups.root, *groups.parents))}
    marked = {origin for origin, (verdict, _) in findings.items() if verdict != "ok"}
    place = functools.cache(_place)

    def side(graph: Graph, notes: Mapping[Origin, Hashable]) -> dict[str, Any]:
        drawing = draw(graph, groups, marked)
        boxes, again = [], recomputed(graph)
        for box in drawing.boxes:
            origin = box.subject.origin if isinstance(box.subject, Node) else None
            noted = notes.get(origin, _NO_NOTES) if origin and box.kind == "op" else _NO_NOTES
            parts = (_cells(box, rewrite, box.subject in again), place(origin), noted)
            boxes.append([numbers[box.group], twins[origin or _name(box)], *(values[p] for p in parts)])
        return {"boxes": boxes, "arrows": [[a.tail, a.head, values[a.label, a.tone]] for a in drawing.arrows]}

    return {
        "groups": [
            [numbers[parent], int(group.repeated), values[group.kind], printable(group.label)]
            for group, parent in groups.parents.items()
        ],
        "before": side(rewrite.before, {}),
        "after": side(rewrite.after, _notes(rewrite, findings)),
        "values": list(values),
        "summary": _summary(rewrite, kept),
    }


def _name(box: Box) -> str:
    name = box.subject.name if box.kind != "output" and isinstance(box.subject, Input) else ""
    return printable(name) or box.kind


def _cells(box: Box, rewrite: Rewrite, again: bool) -> tuple[Hashable, ...]:
    """In the order of FIELDS in model.js."""
    node = box.subject
    if isinstance(node, Value):
        made = f"init={node.initializer}" if isinstance(node, Input) and node.initializer else ""
        return box.kind, _name(box), value_tone(node), "", "", (), (type_text(node),), printable(made), 0
    return (
        box.kind,
        printable(node.op),
        value_tone(node.outputs[0]) if box.kind == "cast" else tone(node),
        precision(node),
        printable(reason_of(node, rewrite)),
        _types(node.inputs),
        _types(node.outputs),
        f"{attrs_text(node)} {'recomputed' * again}".strip(),
        flops_of(node),
    )


def _place(origin: Origin | None) -> tuple[str, ...]:
    """The scope, the file and line, and the code there."""
    source = origin and origin.source
    code = linecache.getline(*source).strip() if source else ""
    return tuple(map(printable, ("/".join(origin.scope) if origin else "", str(source or ""), code)))


def _types(values: tuple[Value, ...]) -> tuple[str, ...]:
    texts = [constant_text(v) if isinstance(v, Constant) else type_text(v) for v in values[:_MOST_OPERANDS]]
    return (*texts, f"and {len(values) - len(texts)} more") if len(values) > len(texts) else tuple(texts)


def _notes(rewrite: Rewrite, findings: Findings) -> dict[Origin, Hashable]:
    """For each node that has any: its verdict, and labelled lines."""
    notes: defaultdict[Origin, list[tuple[str, str]]] = defaultdict(list)
    for origin, (_, lines) in findings.items():
        notes[origin] += lines.items()
    for fusion in rewrite.fusions:
        notes[fusion.origin].append((f"{fusion.kind}, {'made' if fusion.made else 'missed'}", fusion.detail))
    for origin, selectors in product_selectors(rewrite).items():
        notes[origin] += [("selector", selector) for selector in selectors]
    return {
        origin: (findings.get(origin, ("",))[0], tuple((printable(k), printable(v)) for k, v in lines))
        for origin, lines in notes.items()
    }


def _summary(rewrite: Rewrite, kept: Kept) -> dict[str, Any]:
    work = work_of(rewrite.after)
    figures = [
        (percent(work.half, work.total), "of matmul FLOPs in half") if work.total else ("no", "matmuls")
    ]
    if work.float8:
        figures.append((percent(work.float8, work.total), "of matmul FLOPs in f8"))
    figures.append((f"{count_casts(rewrite.after):,}", "casts added"))
    if kept.before is not None and kept.after is not None:
        figures.append(
            (size_text(kept.after), f"kept for the backward pass; {size_text(kept.before)} in fp32")
        )
    return {
        "policy": f"{rewrite.policy.dtype} \u00b7 {rewrite.policy.level}",
        "figures": figures,
        "remarks": [printable(f"Bytes kept for the backward pass: {kept}.")] if kept.skipped else [],
        "fusions": [list(map(printable, row)) for row in fusion_section(rewrite).rows],
        "warnings": list(map(printable, rewrite.warnings)),
    }
