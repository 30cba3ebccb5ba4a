"""Loops that run to a tolerance, and the values that they need in fp32.

Rounding adds noise of about 1e-3 to whatever such a loop measures. A fixed-point iteration then never
settles, and a step-size controller shrinks its steps to chase an error that does not fall. So we walk back
from each test to all that it reads inside its loop. What comes before the loop is the same on every trip,
and may be rounded.
"""

from collections.abc import Hashable, Iterable, Iterator, Set
from functools import cached_property

from ...graph._index import Index
from ...graph._ir import Constant, Node, Value, is_inexact
from ...graph._wiring import carries
from ...lists import family_of
from ...lists._lists import COMPARISONS, LAYOUT, PARTS, RANDOM_NUMBERS, RANKINGS, SEARCH_ROUTINES
from ..traits import is_product
from .provenance import Provenances
from .roles import Role, is_larger

_ORDERINGS = frozenset({"lt", "le", "gt", "ge"})
_ROOTS = frozenset({"pow", "sqrt", "rsqrt", "cbrt"})


def find_solver_values(index: Index, provenances: Provenances) -> set[Value]:
    """What the loops' tests read, and the results of products outside that run the same layers."""
    search, found = _Search(index, provenances), set[Value]()
    for loop in index.positions:
        if loop.op in ("while", "scan"):
            inside = [node for body in loop.bodies for node in body.walk()]
            if any(map(is_product, inside)):
                found |= search.measured(loop, inside)
    if not found:
        return found
    # A solver also calls its function outside the loop, for a first slope or at the solution.
    weights = {node: search.weights(node) for node in index.positions if is_product(node)}
    solved = set[Hashable]().union(*(used for node, used in weights.items() if node.outputs[0] in found))
    return found | {node.outputs[0] for node, used in weights.items() if used & solved}


class _Search:
    def __init__(self, index: Index, provenances: Provenances) -> None:
        self.index, self.provenances = index, provenances

    def measured(self, loop: Node, inside: list[Node]) -> set[Value]:
        """The values of `loop` that decide when it stops, or how far it steps."""
        own = {value for node in inside for value in node.outputs}
        own.update(value for node in (loop, *inside) for body in node.bodies for value in body.inputs)
        pending = [*self._acceptances(loop, inside), *self._step_sizes(loop)]
        pending += loop.bodies[0].outputs if loop.op == "while" else ()
        found: set[Value] = set()
        while pending:
            value = pending.pop()
            if value in own and value not in found:
                found.add(value)
                pending += self._causes(value)
        return found

    def _causes(self, value: Value) -> Iterable[Value]:
        producer = self.index.producers.get(value)
        if producer is not None and producer.op == "cond":
            return (producer.inputs[0], *self.index.parents(value))
        return self.index.parents(value, lambda node: not self._makes_a_choice(node))

    def _makes_a_choice(self, node: Node) -> bool:
        """Picking or sampling a token, and looking for a NaN, have no tolerance for noise to exceed."""
        if family_of(node.op) is RANKINGS or node.op in ("argmax", "argmin", "is_finite"):
            return True
        if family_of(node.op) is not COMPARISONS or not is_inexact(node.inputs[0]):
            return False
        if node.op not in _ORDERINGS:  # `x != x` and `x == inf` are such looks; `new != old` is a test.
            lhs, rhs = node.inputs
            return lhs is rhs or Role.FIXED in (self.provenances[lhs].role, self.provenances[rhs].role)
        searches = not SEARCH_ROUTINES.isdisjoint(node.origin.within)
        return searches or not self._samplers.isdisjoint(node.inputs)

    @cached_property
    def _samplers(self) -> set[Value]:
        """Random draws, and the running totals of probabilities that a draw is located in."""
        nodes = (n for n in self.index.positions if n.op in RANDOM_NUMBERS.ops or n.op == "cumsum")

        def adds_nothing(node: Node, found: Set[Value]) -> bool:
            return all(v in found or self.provenances[v].role is Role.FIXED for v in node.inputs)

        return self.index.downstream((value for node in nodes for value in node.outputs), adds_nothing)

    def _acceptances(self, loop: Node, inside: list[Node]) -> Iterator[Value]:
        """Tests of a norm that keep the old state, which is how a loop of fixed length stops or retries."""
        state = {value for _, value in carries(loop) if is_inexact(value)}
        old = self.index.downstream(state, lambda node, _: family_of(node.op) is LAYOUT)
        pending = [n.inputs[0] for n in inside if n.op in ("select_n", "cond") and old & {*n.inputs[1:]}]
        seen: set[Value] = set()
        while pending:
            value = pending.pop()
            if value in seen:
                continue
            seen.add(value)
            test = self.index.producers.get(value)
            if test is None or test.op not in _ORDERINGS or not is_inexact(test.inputs[0]):
                pending += (cause for cause in self._causes(value) if not is_inexact(cause))
            elif any(is_larger(part, value) for part in state) and not self._is_record(test, old):
                yield value

    def _is_record(self, test: Node, old: Set[Value]) -> bool:
        """Whether it compares a result with the best one so far."""
        computed = all(self.provenances[value].role > Role.WEIGHT for value in test.inputs)
        return computed and not old.isdisjoint(test.inputs)

    def _step_sizes(self, loop: Node) -> Iterator[Value]:
        """Small carries that each trip multiplies by a root of something computed, such as its error."""
        pairs = list(carries(loop))
        for new, old in pairs:
            if is_inexact(old) and any(is_larger(other, old) for _, other in pairs):
                nodes = self._made_at_its_size(new)
                scaled = any(n.op in ("mul", "div") and self._scales(n, old) for n in nodes)
                if scaled and any(n.op in _ROOTS and self._is_computed(n.outputs[0]) for n in nodes):
                    yield new

    def _made_at_its_size(self, value: Value) -> list[Node]:
        def is_small(node: Node) -> bool:
            return not any(is_larger(operand, value) for operand in node.inputs)

        return [*filter(None, map(self.index.producers.get, self.index.upstream([value], is_small)))]

    def _scales(self, node: Node, old: Value) -> bool:
        return old in node.inputs and any(v is not old and self._is_computed(v) for v in node.inputs)

    def _is_computed(self, value: Value) -> bool:
        return self.provenances[value].role > Role.WEIGHT

    def weights(self, product: Node) -> set[Hashable]:
        """The stored matrices that a product reads. Different parts of one stack are different matrices."""

        def passes(node: Node) -> bool:
            return self.provenances[node.outputs[0]].role is Role.WEIGHT and node.op not in PARTS

        operands = (value for value in product.inputs[:2] if self.provenances[value].role is Role.WEIGHT)
        ends = (v for v in self.index.upstream(operands, passes) if not self.index.parents(v, passes))
        return {self._identity(value) for value in ends if len(value.shape) > 1}

    def _identity(self, value: Value) -> Hashable:
        """The same for one array, or one part of it, in every body that sees it."""
        if isinstance(value, Constant):
            return id(value.data) if value.shape or not value.known else float(value.data)
        node = self.index.producers.get(value)
        if node is not None and node.op in PARTS:
            return (node.op, str(node.attrs), node.outputs.index(value), *map(self._identity, node.inputs))
        entered = self.index.crossings.get(value) if node is None else None
        return self._identity(entered[0]) if entered else value
