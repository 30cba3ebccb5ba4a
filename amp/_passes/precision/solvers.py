"""Loops that run to a tolerance, and the values that they need in fp32.

Rounding adds noise of about 1e-3 to whatever such a loop measures. A fixed-point iteration then never
settles, and a step-size controller shrinks its steps to chase an error that does not fall. So we walk back
from each test to all that it reads inside its loop. What comes before the loop is the same on every trip,
and may be rounded.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator, Set

from ...graph._index import Index
from ...graph._ir import Constant, Node, Value, is_inexact
from ...graph._wiring import carries
from ...lists import family_of
from ...lists._lists import ACTIVATIONS, COMPARISONS, LAYOUT, PARTS, RANDOM_NUMBERS, SEARCH_ROUTINES
from ..traits import is_product, is_selection
from .magnitudes import Form
from .provenance import Provenances
from .roles import Role, is_larger

_ORDERINGS = frozenset({"lt", "le", "gt", "ge"})
_ROOTS = frozenset({"pow", "sqrt", "rsqrt", "cbrt"})
# Whatever is compared with a smaller positive constant is held to a tolerance.
_SURELY_A_TOLERANCE = 1e-2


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


def _moves(node: Node, _: Set[Value]) -> bool:
    return family_of(node.op) is LAYOUT


def _is_test(node: Node) -> bool:
    return node.op in _ORDERINGS and is_inexact(node.inputs[0])


def _is_change(difference: Node, old: Set[Value]) -> bool:
    lhs, rhs = difference.inputs
    return lhs.shape == rhs.shape and (lhs in old or rhs in old)


def _measures(node: Node) -> bool:
    """Whether it can be a step of a norm, which a layer is not."""
    if is_product(node):
        return not node.outputs[0].shape
    return is_inexact(node.outputs[0]) and family_of(node.op) is not ACTIVATIONS


class _Search:
    def __init__(self, index: Index, provenances: Provenances) -> None:
        self.index, self.provenances = index, provenances

    def measured(self, loop: Node, inside: list[Node]) -> set[Value]:
        """The values of `loop` that decide when it stops, or how far it steps."""
        own = {value for node in inside for value in node.outputs}
        own.update(value for node in (loop, *inside) for body in node.bodies for value in body.inputs)
        pending = [*self._early_stops(loop, inside, own), *self._step_sizes(loop)]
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
        if is_selection(node) or node.op == "is_finite":
            return True
        if not SEARCH_ROUTINES.isdisjoint(node.origin.within):
            return not any(map(is_inexact, node.outputs))
        if family_of(node.op) is not COMPARISONS or not is_inexact(node.inputs[0]):
            return False
        if node.op not in _ORDERINGS:  # `x != x` and `x == inf` are such looks; `new != old` is a test.
            lhs, rhs = node.inputs
            return lhs is rhs or Role.FIXED in (self.provenances[lhs].role, self.provenances[rhs].role)
        return not self._samplers.isdisjoint(node.inputs)

    @functools.cached_property
    def _samplers(self) -> set[Value]:
        """Random draws, and the running totals of probabilities that a draw is located in."""

        def results(ops: Set[str]) -> Iterator[Value]:
            return (value for node in self.index.positions if node.op in ops for value in node.outputs)

        def adds_nothing(node: Node, found: Set[Value]) -> bool:
            return all(v in found or self.provenances[v].role is Role.FIXED for v in node.inputs)

        draws = self.index.downstream(results(RANDOM_NUMBERS.ops), adds_nothing)
        return draws | self.index.downstream(results({"cumsum"}), _moves)

    def _early_stops(self, loop: Node, inside: list[Node], own: Set[Value]) -> Iterator[Value]:
        """The tolerance tests with which a loop of fixed length stops, or retries a step.

        Such a test measures the change of the state, sets a carried flag, or keeps the old state. Layers are
        full of other comparisons, so its form has to show too that it is about a tolerance.
        """
        pairs = list(carries(loop))
        state = [value for _, value in pairs if is_inexact(value)]
        old = self.index.downstream(state, _moves)
        changes = (n.outputs[0] for n in inside if n.op == "sub" and _is_change(n, old))
        of_change = self.index.downstream(changes, lambda node, _: node.outputs[0] in own and _measures(node))
        carried = self.index.upstream((new for new, _ in pairs), lambda n: family_of(n.op).list == "clear")
        choices = (n for n in inside if n.op in ("select_n", "cond") and not carried.isdisjoint(n.outputs))
        flags = [new for new, _ in pairs if new.dtype == bool]
        flags += (choice.inputs[0] for choice in choices if not old.isdisjoint(choice.inputs[1:]))

        tests = {node for node in inside if _is_test(node) and not of_change.isdisjoint(node.inputs)}
        tests.update(self._tests_behind(flags, state, own))
        for test in tests:
            lhs, rhs = test.inputs
            # A result that is compared with the best one so far takes its place.
            is_record = (lhs in old and rhs in carried) or (rhs in old and lhs in carried)
            if not is_record and self._has_tolerance(test, own):
                yield test.outputs[0]

    def _tests_behind(self, flags: list[Value], state: list[Value], own: Set[Value]) -> Iterator[Node]:
        """An elementwise choice is part of a formula, so a value on the way must be smaller than a carry."""
        pending, seen = [(flag, False) for flag in flags], set()
        largest = functools.reduce(lambda a, b: b if is_larger(b, a) else a, state) if state else None
        while pending and largest is not None:
            value, reduced = pending.pop()
            if value in own and (value, reduced) not in seen:
                seen.add((value, reduced))
                reduced = reduced or is_larger(largest, value)
                node = self.index.producers.get(value)
                if node is None or not _is_test(node):
                    pending += ((cause, reduced) for cause in self._causes(value) if not is_inexact(cause))
                elif reduced:
                    yield node

    def _has_tolerance(self, test: Node, own: Set[Value]) -> bool:
        """Unlike a gate at zero, or a bound on a large value."""
        limits = [self.provenances[v].numbers for v in test.inputs if self.provenances[v].role is Role.FIXED]
        limit = next((float(numbers.max()) for numbers in limits if numbers is not None), None)
        if limit is not None and limit <= _SURELY_A_TOLERANCE:
            return limit > 0
        parts = self.index.upstream(test.inputs, lambda node: node.outputs[0] in own and _measures(node))
        is_norm = any(self.provenances[v].form is Form.SQUARE or self._op_of(v) == "abs" for v in parts)
        # An error that is compared with 1 has been divided by its tolerance.
        return is_norm and (limit is None or limit < 1 or (limit == 1 and "div" in map(self._op_of, parts)))

    def _op_of(self, value: Value) -> str | None:
        node = self.index.producers.get(value)
        return node.op if node else None

    def _step_sizes(self, loop: Node) -> Iterator[Value]:
        """Carries of one number for each example, which every trip multiplies by a root of its error."""
        for new, old in carries(loop):
            if is_inexact(old) and sum(n != 1 for n in old.shape) <= 1:
                views = self.index.downstream([old], _moves)
                scalings = {n for v in views for n in self.index.readers[v] if self._scales(n, v)}
                nodes = self._made_at_its_size(new) if scalings else set()
                roots = (node.outputs[0] for node in nodes if node.op in _ROOTS)
                if nodes & scalings and any(map(self._is_computed, roots)):
                    yield new

    def _made_at_its_size(self, value: Value) -> set[Node]:
        def is_small(node: Node) -> bool:
            return not any(is_larger(operand, value) for operand in node.inputs)

        return {*filter(None, map(self.index.producers.get, self.index.upstream([value], is_small)))}

    def _scales(self, node: Node, old: Value) -> bool:
        """A norm scales its input too, but by a factor of another shape."""
        factors = (value for value in node.inputs if value is not old and value.shape == old.shape)
        return node.op in ("mul", "div") and any(map(self._is_computed, factors))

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
