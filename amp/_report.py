"""What a rewrite did, as data and as a table."""

import io
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from ._passes import Rewrite
from ._passes.past import find_pasts
from ._passes.uses import is_product
from ._passes.wishes import numbered_products
from .graph._ir import CAST, HALF_TYPES, Node
from .graph._products import flops, runs
from .graph._text import dtype_text, printable

_MOST_PRODUCT_ROWS = 40


@dataclass(frozen=True, repr=False)
class Report:
    """What runs in which precision, and why. `print` it, or hand it to `rich`."""

    _rewrite: Rewrite

    @cached_property
    def casts(self) -> int:
        """How many casts the rewrite added."""
        return sum(node.op == CAST for node in self._rewrite.after.walk())

    @cached_property
    def half_flops_share(self) -> float:
        """The share of the forward FLOPs of matmuls and convolutions that have half operands."""
        work: Counter[bool] = Counter()
        for node, times in runs(self._rewrite.after):
            if is_product(node):
                work[node.inputs[0].dtype in HALF_TYPES] += times * flops(node)
        return work[True] / work.total() if work.total() else math.nan

    @cached_property
    def fusions(self) -> tuple[tuple[str, bool, str], ...]:
        """(kind, whether it was made, how or why not) for each place where a faster form was looked for."""
        return tuple((fusion.kind, fusion.made, fusion.detail) for fusion in self._rewrite.fusions)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        policy, share = self._rewrite.policy, self.half_flops_share
        work = "no matmuls" if math.isnan(share) else f"{share:.1%} of matmul FLOPs in half"
        yield Text(f"{policy.dtype} at {policy.level}: {work}, {self.casts} casts added", style="bold")
        yield _table(("op", "count", "before", "after", "reason", "source"), self._op_rows())
        yield _table(("selectors", "op", "after", "source"), self._product_rows())
        if self.fusions:
            yield _table(("fusion", "count", "made", "detail", "source"), self._fusion_rows())
        for message in self._rewrite.warnings:
            yield Text(f"warning: {printable(message)}", style="yellow")

    def __str__(self) -> str:
        console = Console(file=io.StringIO(), width=120, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())

    __repr__ = __str__

    def _op_rows(self) -> Iterator[tuple[str, ...]]:
        before = {node.origin: precision(node) for node in self._rewrite.before.walk()}
        groups: defaultdict[tuple[str, ...], list[Node]] = defaultdict(list)
        for node in self._rewrite.after.walk():
            if precision(node):
                reason = node.decision.reason if node.decision else "O0 changes nothing"
                was = "" if node.op == CAST else before.get(node.origin, "")
                groups[node.op, was, precision(node), reason].append(node)
        for (op, was, now, reason), nodes in sorted(groups.items(), key=lambda group: _rank(group[1][0])):
            yield op, str(len(nodes)), was, now, reason, str(nodes[0].origin.source or "")

    def _fusion_rows(self) -> Iterator[tuple[str, ...]]:
        groups = Counter((f.kind, f.made, f.detail, f.origin.source) for f in self._rewrite.fusions)
        for (kind, made, detail, source), count in groups.items():
            yield kind, str(count), "yes" if made else "no", detail, str(source or "")

    def _product_rows(self) -> Iterator[tuple[str, ...]]:
        before = self._rewrite.before
        numbers, pasts = numbered_products(before), find_pasts(before)
        after = {node.origin: precision(node) for node in self._rewrite.after.walk() if is_product(node)}
        products = [node for node in before.walk() if is_product(node)]
        for node in products[:_MOST_PRODUCT_ROWS]:
            names = [f"product:{numbers[node.origin]}"]
            names += [f"scope:{'/'.join(node.origin.scope)}"] if node.origin.scope else []
            names += [f"param:{path}" for value in node.inputs[:2] for path in sorted(pasts[value].weights)]
            yield "  ".join(names), node.op, after.get(node.origin, "fused"), str(node.origin.source or "")
        if len(products) > _MOST_PRODUCT_ROWS:
            yield f"... and {len(products) - _MOST_PRODUCT_ROWS} more", "", "", ""


def precision(node: Node) -> str:
    """Such as "f16" or "f16->f32"; empty for a node without floats."""
    data = node.inputs if node.call is None else node.inputs[: node.call.data_count]
    sides = (dict.fromkeys(dtype_text(v.dtype) for v in side if v.castable) for side in (data, node.outputs))
    return "->".join(dict.fromkeys(",".join(side) for side in sides if side))


def _rank(node: Node) -> tuple[bool, bool, str]:
    return not is_product(node), node.op == CAST, node.op


def _table(headings: tuple[str, ...], rows: Iterator[tuple[str, ...]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if heading == "count" else "left", overflow="fold")
    for row in rows:
        # As `Text`, a user's name is never read as markup.
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
