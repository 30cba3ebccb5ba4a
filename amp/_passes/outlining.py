"""Moving matched nodes into the body of one node, and back."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import networkx as nx

from ..graph._builder import GraphBuilder
from ..graph._index import Index
from ..graph._ir import FLOAT32, Constant, Decision, Fused, Graph, Input, Node, Origin, Value, dtypes_of
from ..graph._kernels.kernel import Call
from ..graph._kernels.quantising import E4M3
from ..graph._varied import select
from .matching.pattern import Fusion, Match
from .traits import is_copyable, is_heavy


def matched_nodes(match: Match, index: Index) -> list[Node]:
    """In order, all that computes the results from the operands, with the constants that it builds."""
    found: set[Node] = set()
    pending, operands = list(match.results), {*match.operands, *match.spare, *match.twins}
    while pending:
        value = pending.pop()
        node = None if value in operands else index.producers.get(value)
        if node is not None and node not in found and (is_copyable(node) or is_heavy(node)):
            found.add(node)
            pending += node.inputs
    return sorted(found, key=index.positions.__getitem__)


def outlined(kind: str, origin: Origin, nodes: Sequence[Node], match: Match, fusion: Fusion) -> Node:
    """The node that computes the match's results, with a copy of `nodes` as its body."""
    known = {*match.operands, *match.spare, *(value for node in nodes for value in node.outputs)}
    read = (value for node in nodes for value in node.inputs if value not in known)
    # Such as a loop's constant mask, which the matcher has seen through and only the body reads.
    others = dict.fromkeys(value for value in read if not (isinstance(value, Constant) and value.known))
    inputs = (*match.operands, *match.spare, *others)
    call = Call(match.settings, *(tuple(v.aval for v in side) for side in (match.operands, match.results)))
    noted = (_in_float8(node) if node in match.float8 else node for node in nodes)
    return Node(
        fusion.op or kind,
        inputs,
        match.results,
        origin=origin,
        bodies=(_copied(inputs, noted, match.results),),
        decision=Decision(dtypes_of(inputs), dtypes_of(match.results), "its body decides"),
        fused=Fused(kind, call, fusion.kernels, tuple(nodes), match.includes),
    )


def _in_float8(product: Node) -> Node:
    """Tables and `check` look at the products themselves."""
    return replace(product, decision=product.decision and product.decision._replace(rounded_to=E4M3))


def with_rounded_operands(node: Node, dtypes: Mapping[int, Any]) -> tuple[Node, ...]:
    """Casts of a fused node's operands at these positions, and then the node that reads them.

    Its body converts them back, so that it still sums their gradients in the dtypes that it did.
    """
    assert node.fused is not None
    (body,), outer, inner = node.bodies, GraphBuilder(), GraphBuilder()
    operands = [
        outer.cast(value, dtypes[i], origin=node.origin, reason=f"rounded for {node.op}")
        if i in dtypes
        else value
        for i, value in enumerate(node.inputs)
    ]
    own = [inner.input(value.aval) for value in operands]
    converted = [
        inner.cast(new, old.dtype, origin=node.origin, reason="its gradient is a sum") if i in dtypes else new
        for i, (new, old) in enumerate(zip(own, body.inputs, strict=True))
    ]
    nodes, outputs = copies(dict(zip(body.inputs, converted, strict=True)), body.nodes, body.outputs)
    call = node.fused.call
    outer.copy(
        node,
        operands,
        bodies=(Graph(tuple(own), (*inner.build().nodes, *nodes), outputs),),
        decision=node.decision and node.decision._replace(operands=dtypes_of(operands)),
        fused=replace(
            node.fused, call=call._replace(operands=tuple(v.aval for v in operands[: len(call.operands)]))
        ),
    )
    return outer.build().nodes


def without_twins(node: Node, twins: Sequence[Value]) -> Node:
    """A fused node that reads its first operand in place of these. Its body sums their gradients in fp32."""
    (body,), inner = node.bodies, GraphBuilder()
    kept = [value not in twins for value in node.inputs]
    own, first = tuple(inner.input(old.aval) for old in select(body.inputs, kept)), body.inputs[0]
    new = dict[Value, Value](zip(select(body.inputs, kept), own, strict=True))
    wide = inner.cast(new[first], FLOAT32, origin=node.origin, reason="its gradient is a sum")
    for old in (first, *(value for value in body.inputs if value not in new)):
        new[old] = inner.cast(wide, first.dtype, origin=node.origin, reason=f"rounded for {node.op}")
    nodes, outputs = copies(new, body.nodes, body.outputs)
    inputs = tuple(select(node.inputs, kept))
    return replace(
        node,
        inputs=inputs,
        bodies=(Graph(own, (*inner.build().nodes, *nodes), outputs),),
        decision=node.decision and node.decision._replace(operands=dtypes_of(inputs)),
    )


def _copied(inputs: Sequence[Value], nodes: Iterable[Node], outputs: Sequence[Value]) -> Graph:
    """With new values throughout, as a value may be assigned only once."""
    own = tuple(Input(value.aval) for value in inputs)
    return Graph(own, *copies(dict(zip(inputs, own, strict=True)), nodes, outputs))


def copies(
    new: dict[Value, Value], nodes: Iterable[Node], outputs: Sequence[Value]
) -> tuple[tuple[Node, ...], tuple[Value, ...]]:
    """Of the nodes and of some of their results. They read the `new` values in place of the old."""
    made_nodes = []
    for node in nodes:
        reads, made = tuple(new.get(v, v) for v in node.inputs), tuple(Value(v.aval) for v in node.outputs)
        bodies = tuple(_copied(body.inputs, body.nodes, body.outputs) for body in node.bodies)
        made_nodes.append(replace(node, inputs=reads, outputs=made, bodies=bodies))
        new.update(zip(node.outputs, made, strict=True))
    return tuple(made_nodes), tuple(new.get(value, value) for value in outputs)


def substituted(graph: Graph, fused: Mapping[Node, Sequence[Node]]) -> Graph:
    """The graph with each fused node, after its own casts, in place of the makers of its results."""
    owners = {value: node for node in fused for value in node.outputs}
    # These include products, which would not be taken for dead.
    inside = {old for node in fused if node.fused for old in node.fused.matched if is_heavy(old)}
    nodes = (next((owners[v] for v in node.outputs if v in owners), node) for node in graph.nodes)
    kept = tuple(
        new for node in dict.fromkeys(nodes) if node not in inside for new in (*fused.get(node, ()), node)
    )
    return without_dead_nodes(replace(graph, nodes=_in_order(kept)))


def _in_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """A fusion with several results stands at its first, and may have to wait for a later operand."""
    places = {value: i for i, node in enumerate(nodes) for value in node.outputs}
    edges = [(places[value], i) for i, node in enumerate(nodes) for value in node.inputs if value in places]
    if all(before < after for before, after in edges):
        return tuple(nodes)
    effects = (i for i, node in enumerate(nodes) if node.has_effects)
    order: Any = nx.DiGraph([*edges, *itertools.pairwise(effects)])
    order.add_nodes_from(range(len(nodes)))
    return tuple(nodes[i] for i in nx.lexicographical_topological_sort(order))


def restored(graph: Graph, fused: set[Node]) -> Graph:
    """The graph with the nodes that these fusions had replaced."""
    parts = (node.fused.matched if node in fused and node.fused else (node,) for node in graph.nodes)
    # A matched node may also have stayed for another reader. It runs once, at the earlier place.
    nodes = {node.outputs or node: node for node in itertools.chain(*parts)}
    return without_dead_nodes(replace(graph, nodes=tuple(nodes.values()))) if fused else graph


def without_dead_nodes(graph: Graph) -> Graph:
    """Without the cheap nodes that nothing reads."""
    reads = Counter(value for node in graph.nodes for value in node.inputs) + Counter(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not any(reads[value] for value in node.outputs) and is_copyable(node):
            reads.subtract(node.inputs)
        else:
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))
