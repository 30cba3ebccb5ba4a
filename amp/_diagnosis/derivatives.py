"""The rules of custom derivatives, which the graph does not hold until JAX asks for them."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from .._passes.traits import is_product
from ..graph._compat import own_tracebacks
from ..graph._index import Index
from ..graph._ir import Graph, Node, Origin, Value, is_inexact
from .dataflow import ancestors

RuleKind = Literal["forward", "backward", "JVP"]


class Rule(NamedTuple):
    """One graph of `call.derivative(varied)`."""

    call: Node
    varied: tuple[bool, ...]
    part: int
    kind: RuleKind
    graph: Graph
    # Without those that only repeat a product of the function's body, which stands for them.
    products: tuple[Node, ...]
    # The values that are made from a tangent or a cotangent, and so grow with the loss scale.
    scaled: frozenset[Value]


class Rules:
    """The rules that a run of the traced graph has asked for."""

    def __init__(self, graph: Graph) -> None:
        self._calls = {node for node in graph.walk() if node.derivative is not None}
        self._asked: set[tuple[Node, tuple[bool, ...]]] = set()
        self.all: list[Rule] = []
        self.products: dict[Origin, tuple[Node, Rule]] = {}

    def noting(self, node: Node) -> Node:
        """`node`, whose rules are added here when JAX differentiates it."""
        derivative = node.derivative
        if derivative is None or node not in self._calls:
            return node

        def noted(varied: tuple[bool, ...]) -> tuple[Graph, ...]:
            with own_tracebacks():
                graphs = derivative(varied)
            if (node, varied) not in self._asked:
                self._asked.add((node, varied))
                for rule in _rules(node, varied, graphs):
                    self.all.append(rule)
                    self.products.update({product.origin: (product, rule) for product in rule.products})
            return graphs

        return replace(node, derivative=noted)


def _rules(call: Node, varied: tuple[bool, ...], graphs: Sequence[Graph]) -> Iterator[Rule]:
    first, *backward = graphs
    of_body = {_shape_of(node) for node in call.bodies[0].walk() if is_product(node)}
    for_results = ancestors(Index(first), first.outputs[: len(call.outputs)]) if of_body else set()
    own = (n for n in first.walk() if is_product(n) and not (n in for_results and _shape_of(n) in of_body))
    scaled = _made_from(first, first.inputs[len(call.inputs) :])
    yield Rule(call, varied, 0, "forward" if backward else "JVP", first, tuple(own), scaled)
    for graph in backward:
        scaled = _made_from(graph, graph.inputs[len(graph.inputs) - sum(map(is_inexact, call.outputs)) :])
        yield Rule(call, varied, 1, "backward", graph, tuple(filter(is_product, graph.walk())), scaled)


def _shape_of(product: Node) -> Any:
    return product.op, tuple(value.shape for value in (*product.inputs, *product.outputs))


def _made_from(graph: Graph, seeds: Sequence[Value]) -> frozenset[Value]:
    """Through floats only: a step count that depends on a cotangent does not grow with it."""

    def reads_a_float(node: Node, found: Set[Value]) -> bool:
        return any(is_inexact(value) and value in found for value in node.inputs)

    return frozenset(filter(is_inexact, Index(graph).downstream(seeds, reads_a_float)))


def inside_custom_functions(graph: Graph) -> dict[Node, bool]:
    """The nodes in their bodies, and whether the function's result depends on each.

    A body that is written as `forward(*args)[0]` also holds the nodes that make the residuals.
    """
    inside: dict[Node, bool] = {}
    for call in graph.walk():
        if call.derivative is not None and call not in inside:
            (body,) = call.bodies
            effects = (value for node in body.walk() if node.has_effects for value in node.inputs)
            live = ancestors(Index(body), (*body.outputs, *effects))
            inside |= {node: node in live for node in body.walk()}
    return inside
