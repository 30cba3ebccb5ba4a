"""What the user asked for: selectors, `full_precision` regions and inner `autocast` calls."""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ...graph._ir import Graph, Node, Origin
from ...lists import Policy, family_of
from ...lists._lists import ALIASES
from ...lists._selector import Selector, matches_path, parse
from .provenance import Provenances
from .uses import is_product

# Reserved `jax.named_scope` names. Scopes survive tracing, so these reach us from inside any body.
FULL_PRECISION = "amp.full_precision"
REWRITTEN = "amp.rewritten"


class Override(NamedTuple):
    kind: Literal["keep", "deny", "allow", "wide", "allow wide"]
    reason: str


# Keyed by origin, which a node keeps when a pass copies it.
Overrides = dict[Origin, Override]


def numbered_products(graph: Graph) -> dict[Origin, int]:
    """The N of each product's `product:N` selector."""
    return dict(zip((node.origin for node in graph.walk() if is_product(node)), itertools.count()))


def find_overrides(
    graph: Graph, policy: Policy, provenances: Provenances, *, numbered: bool = True
) -> tuple[Overrides, list[str]]:
    """The override for each node that has one, and the selectors that matched no node."""
    numbers = numbered_products(graph) if numbered else {}
    options = {"deny": policy.deny, "allow": policy.allow, "wide": policy.wide}
    unmatched = dict.fromkeys(itertools.chain(*options.values()))
    overrides: Overrides = {}

    def visit(body: Graph, denied: Override | None) -> None:
        for node in body.nodes:
            found: dict[str, str] = {}
            for option, texts in options.items():
                for selector in map(parse, texts):
                    if _selects(selector, node, provenances, numbers):
                        unmatched.pop(selector.text, None)
                        if _applies(option, selector, node):
                            note = policy.reasons.get(selector.text)
                            found[option] = f"{option}={selector.text!r}" + (f": {note}" if note else "")
            override = _strongest(node, found, denied)
            if override is not None:
                overrides[node.origin] = override
            # A loop that is handed a weight is not a reader of it, but one that is named is meant whole.
            whole = denied or (override if node.op in policy.deny else None)
            for inner in node.bodies:
                visit(inner, whole)

    visit(graph, None)
    return overrides, list(unmatched)


def _strongest(node: Node, found: dict[str, str], denied: Override | None) -> Override | None:
    if REWRITTEN in node.origin.scope:
        return Override("keep", "an inner autocast has decided")
    if FULL_PRECISION in node.origin.scope:
        return Override("deny", "inside full_precision()")
    if "deny" in found:
        return Override("deny", found["deny"])
    if denied or not found:
        return denied
    kind = " ".join(found)
    assert kind in ("allow", "wide", "allow wide")
    return Override(kind, ", ".join(found.values()))  # type: ignore[arg-type]


def _applies(option: str, selector: Selector, node: Node) -> bool:
    if option == "deny":
        return not node.bodies or selector.kind != "param"
    if option == "wide" or selector.kind == "param":
        return is_product(node)
    # A region is allowed without its deny-list ops; only naming such an op lowers it.
    named = selector.kind == "op" and selector.pattern in _own_names(node)
    return named or family_of(node.op).list in ("allow", "infer")


def _own_names(node: Node) -> Iterator[str]:
    yield node.op
    yield from ALIASES.get(node.op, ())
    if node.op == "conv_general_dilated" and len(node.attrs["lhs_dilation"]) == 2:
        if any(step > 1 for step in node.attrs["lhs_dilation"]):
            yield "conv2d_transpose"
        elif "conv2d_transpose" not in node.origin.within:
            yield "conv2d"


def _selects(selector: Selector, node: Node, provenances: Provenances, numbers: dict[Origin, int]) -> bool:
    match selector.kind:
        case "op":
            return selector.pattern in _own_names(node) or selector.pattern in node.origin.within
        case "scope":
            return matches_path(selector.pattern, node.origin.scope)
        case "param":
            paths = (path for value in node.inputs for path in provenances[value].weights)
            return any(matches_path(selector.pattern, tuple(path.split("/"))) for path in paths)
        case "product":
            return numbers.get(node.origin) == int(selector.pattern)
