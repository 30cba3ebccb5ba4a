"""What the products of a custom derivative rule take over from the function that it belongs to.

A rule is traced later and on its own, so its backward part cannot tell residuals from weights, and a
selector for a product of the function may not match its twin in the rule.
"""

from collections.abc import Hashable
from typing import NamedTuple

from ...graph._index import Index
from ...graph._ir import FLOAT32, Graph, Node
from ..traits import is_product
from .layers import footprint
from .overrides import Ask, Override, Overrides
from .provenance import Provenances
from .rules import SOLVER_REASON, Facts

_BEFORE_SCALING = "its derivative rule makes a gradient in the forward pass, where no loss scale can reach it"


class Inheritance(NamedTuple):
    # What the user asked of the function's products, since no selector can name all those of its rules.
    asked: Override | None
    # What our rules hold in fp32: every product, or those whose arrays have these sizes.
    every: Override | None = None
    twins: tuple[tuple[Hashable, Override], ...] = ()
    solves: bool = False

    def over(self, rule: Graph, own: Overrides) -> Overrides:
        """The overrides of a rule's nodes, given those that selectors found in it."""
        twins, products = dict(self.twins), filter(is_product, rule.walk())
        found = ((n.origin, own.get(n.origin) or twins.get(footprint(n), self.every)) for n in products)
        combined = ((origin, _combined(override, self.asked)) for origin, override in found)
        return Overrides(own | {origin: override for origin, override in combined if override})


def _combined(own: Override | None, asked: Override | None) -> Override | None:
    """As anywhere, `deny` beats `allow`, and `wide` goes with it."""
    if own is None or asked is None or own.asks & (Ask.LEAVE | Ask.DENY):
        return own or asked
    return asked if asked.asks is Ask.DENY else own._replace(asks=own.asks | asked.asks & Ask.WIDE)


def find_inheritance(call: Node, facts: Facts) -> Inheritance:
    """The body of `call` has its decisions."""
    products = [node for node in call.bodies[0].walk() if is_product(node)]
    named = [*products, call] if facts.overrides.asks(call) is Ask.DENY else products
    found = filter(None, (facts.overrides.get(node.origin) for node in named))
    asked = min(found, key=lambda o: (o.asks is not Ask.DENY, Ask.WIDE not in o.asks), default=None)
    held = {
        node: Override(Ask.DENY, node.decision.reason)
        for node in products
        if node.decision is not None and node.decision.operands[0] == FLOAT32
    }
    if any(node.outputs[0] in facts.solver_values for node in held):
        # An adjoint solve may replay steps or run to a tolerance of its own, out of our sight.
        return Inheritance(asked, Override(Ask.DENY, SOLVER_REASON), solves=True)
    if len(held) == len(products):
        return Inheritance(asked, next(iter(held.values()), None))
    rounded = {footprint(node) for node in products if node not in held}
    twins = {footprint(node): override for node, override in held.items() if footprint(node) not in rounded}
    return Inheritance(asked, twins=tuple(twins.items()))


def with_early_gradients(
    rule: Graph, results: int, provenances: Provenances, overrides: Overrides
) -> Overrides:
    """Holds the forward part's products that serve only the derivative, which float16 would flush."""
    needed = Index(rule).upstream(rule.outputs[:results])
    early = {
        node.origin: Override(Ask.DENY, _BEFORE_SCALING)
        for node in filter(is_product, rule.walk())
        if node.outputs[0] not in needed
        and not provenances[node.outputs[0]].tangent
        and not overrides.asks(node) & (Ask.ALLOW | Ask.LEAVE | Ask.DENY)
    }
    return Overrides(overrides | early)
