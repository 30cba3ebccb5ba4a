"""What the products of a custom derivative rule take over from the function that it belongs to.

A rule is traced later and on its own, so its backward part cannot tell residuals from weights, and a
selector for a product of the function may not match its twin in the rule.
"""

from collections.abc import Hashable
from typing import NamedTuple

from ...graph._index import Index
from ...graph._ir import FLOAT32, Graph
from ..traits import is_product
from .layers import footprint
from .overrides import Ask, Override, Overrides
from .provenance import Provenances
from .rules import SOLVER_REASON, Facts

_BEFORE_SCALING = "its derivative rule makes a gradient in the forward pass, where no loss scale can reach it"


class Inheritance(NamedTuple):
    every: Override | None = None
    # For the products whose arrays have these sizes.
    twins: tuple[tuple[Hashable, Override], ...] = ()
    solves: bool = False

    def of(self, graph: Graph) -> Overrides:
        twins, products = dict(self.twins), filter(is_product, graph.walk())
        found = ((node.origin, twins.get(footprint(node), self.every)) for node in products)
        return Overrides((origin, override) for origin, override in found if override)


def find_inheritance(body: Graph, facts: Facts) -> Inheritance:
    """`body` has its decisions."""
    products = [node for node in body.walk() if is_product(node)]
    asked = filter(None, (facts.overrides.get(node.origin) for node in products))
    chosen = min(asked, key=lambda override: override.asks is not Ask.DENY, default=None)
    held = {
        node: Override(Ask.DENY, node.decision.reason)
        for node in products
        if node.decision is not None and node.decision.operands[0] == FLOAT32
    }
    if any(node.outputs[0] in facts.solver_values for node in held):
        # An adjoint solve may replay steps or run to a tolerance of its own, out of our sight.
        return Inheritance(Override(Ask.DENY, SOLVER_REASON), solves=True)
    if len(held) == len(products):
        return Inheritance(next(iter(held.values()), None))
    rounded = {footprint(node) for node in products if node not in held}
    twins = {footprint(node): override for node, override in held.items() if footprint(node) not in rounded}
    return Inheritance(chosen, tuple(twins.items()))


def early_gradients(rule: Graph, results: int, provenances: Provenances) -> Overrides:
    """The products of a rule's forward part that serve only the derivative, which float16 would flush."""
    needed = Index(rule).upstream(rule.outputs[:results])
    return Overrides(
        (node.origin, Override(Ask.DENY, _BEFORE_SCALING))
        for node in filter(is_product, rule.walk())
        if node.outputs[0] not in needed and not provenances[node.outputs[0]].tangent
    )
