"""What the user asked for: selectors, `full_precision` regions and inner `autocast` calls."""

import enum
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from ...graph._ir import Graph, Node, Origin
from ...lists import Policy, family_of
from ...lists._lists import ALIASES
from ...lists._selector import Selector, matches_path, parse
from ..traits import is_product
from .provenance import Provenances

# Reserved `jax.named_scope` names. Scopes survive tracing, so these reach us from inside any body.
FULL_PRECISION = "amp.full_precision"
REWRITTEN = "amp.rewritten"


class Ask(enum.Flag):
    NOTHING = 0
    LEAVE = enum.auto()  # An inner `autocast` has decided.
    DENY = enum.auto()
    ALLOW = enum.auto()
    WIDE = enum.auto()


class Override(NamedTuple):
    asks: Ask  # Only ALLOW and WIDE come together.
    reason: str


class Overrides(dict[Origin, Override]):
    """Keyed by origin, which a node keeps when a pass copies it."""

    def asks(self, node: Node) -> Ask:
        override = self.get(node.origin)
        return Ask.NOTHING if override is None else override.asks


class Selectable(NamedTuple):
    """What selectors are matched against, beyond a node's own op and scope."""

    provenances: Provenances
    numbers: Mapping[Origin, int]  # For `product:N`.
    patterns: Mapping[Origin, Set[str]]  # The names of the patterns, such as attention, that it is part of.

    @classmethod
    def of(cls, graph: Graph, provenances: Provenances, patterns: Mapping[Origin, Set[str]]) -> "Selectable":
        return cls(provenances, numbered_products(graph), patterns)


def numbered_products(graph: Graph) -> dict[Origin, int]:
    """The N of each product's `product:N` selector."""
    return dict(zip((node.origin for node in graph.walk() if is_product(node)), itertools.count()))


def find_overrides(graph: Graph, policy: Policy, selectable: Selectable) -> tuple[Overrides, list[str]]:
    """The override for each node that has one, and the selectors that matched no node."""
    options = {Ask.DENY: policy.deny, Ask.ALLOW: policy.allow, Ask.WIDE: policy.wide}
    unmatched = dict.fromkeys(itertools.chain(*options.values()))
    overrides = Overrides()

    def visit(body: Graph, denied: Override | None) -> None:
        for node in body.nodes:
            found: dict[Ask, str] = {}
            for ask, texts in options.items():
                for selector in map(parse, texts):
                    if selects(selector, node, selectable):
                        applies = _applies(ask, selector, node, selectable)
                        if applies or selector.kind != "op":
                            unmatched.pop(selector.text, None)
                        if applies:
                            note = policy.reasons.get(selector.text)
                            option = f"{str(ask.name).lower()}={selector.text!r}"
                            found[ask] = f"{option}: {note}" if note else option
            override = _strongest(node, found, denied)
            if override is not None:
                overrides[node.origin] = override
            # A loop that is handed a weight is not a reader of it, but one that is named is meant whole.
            whole = denied or (override if node.op in policy.deny else None)
            for inner in node.bodies:
                visit(inner, whole)

    visit(graph, None)
    return overrides, list(unmatched)


def _strongest(node: Node, found: dict[Ask, str], denied: Override | None) -> Override | None:
    if REWRITTEN in node.origin.scope:
        return Override(Ask.LEAVE, "an inner autocast has decided")
    if FULL_PRECISION in node.origin.scope:
        return Override(Ask.DENY, "inside full_precision()")
    if Ask.DENY in found:
        return Override(Ask.DENY, found[Ask.DENY])
    if denied or not found:
        return denied
    return Override(functools.reduce(operator.or_, found), ", ".join(found.values()))


def _applies(ask: Ask, selector: Selector, node: Node, selectable: Selectable) -> bool:
    if ask is Ask.DENY:
        # Where only a custom derivative's rules hold products, nothing but the call can stand for them.
        only_rules = node.derivative is not None and not any(map(is_product, node.bodies[0].walk()))
        return not node.bodies or selector.kind != "param" or only_rules
    named = selector.kind == "op" and selector.pattern in _own_names(node)
    in_pattern = selector.pattern in selectable.patterns.get(node.origin, ()) and selector.kind == "op"
    if ask is Ask.WIDE or selector.kind == "param" or (in_pattern and not named):
        return is_product(node)
    # A region is allowed without its deny-list ops; only naming such an op lowers it.
    return named or family_of(node.op).list in ("allow", "infer")


def _own_names(node: Node) -> Iterator[str]:
    yield node.op
    yield from ALIASES.get(node.op, ())
    if node.op == "conv_general_dilated" and len(node.attrs["lhs_dilation"]) == 2:
        if any(step > 1 for step in node.attrs["lhs_dilation"]):
            yield "conv2d_transpose"
        elif "conv2d_transpose" not in node.origin.within:
            yield "conv2d"


def selects(selector: Selector, node: Node, selectable: Selectable) -> bool:
    provenances, numbers, patterns = selectable
    match selector.kind:
        case "op":
            return selector.pattern in (
                *_own_names(node),
                *node.origin.within,
                *patterns.get(node.origin, ()),
            )
        case "scope":
            return matches_path(selector.pattern, node.origin.scope)
        case "param":
            paths = (path for value in node.inputs for path in provenances[value].weights)
            return any(matches_path(selector.pattern, tuple(path.split("/"))) for path in paths)
        case "product":
            return numbers.get(node.origin) == int(selector.pattern)
