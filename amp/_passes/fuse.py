"""The `fuse` pass: offer every node to every fusion, and outline each match into one node.

Matchers only say what they see. What must hold for all of them is settled here:

1. nothing that the user keeps in fp32 is fused;
2. a product is not computed twice, as it would be if a value inside the match were read outside it;
3. no node is replaced by two fusions;
4. whatever looks like a pattern gets a row in the report. The `kernels` pass writes those of the matches.
"""

import importlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..graph._ir import CAST, Graph, Node, Origin, Value
from ..lists import Policy
from ..lists._lists import FUSIONS
from .job import Job
from .matching.pattern import Context, Fusion, Match, Mismatch
from .outcome import Outcome
from .outlining import Cycle, matched_nodes, outlined, substituted, without_dead_nodes
from .precision.overrides import Ask, Overrides
from .traits import is_enterable, is_light

_FUSIONS: dict[str, Fusion] = {
    kind: importlib.import_module(f".fusions.{kind.replace('-', '_')}", __package__).FUSION
    for kind in FUSIONS
}


def pattern_names(graph: Graph, selectors: Iterable[str]) -> dict[Origin, set[str]]:
    """For each node in the pattern of a fusion, made or not, those of the `selectors` that name it."""
    names: dict[Origin, set[str]] = defaultdict(set)
    context = Context(graph, Policy(), Overrides())
    for kind, fusion in _FUSIONS.items():
        if asked := {kind, fusion.op}.intersection(selectors):
            for node in graph.walk():
                for part in Graph((), tuple(fusion.find(node, context) or ()), ()).walk():
                    names[part.origin] |= asked
    return names


def fuse(graph: Graph, job: Job) -> tuple[Graph, list[Outcome]]:
    context, missed = Context(graph, job.policy, job.overrides), list[Outcome]()

    def visit(body: Graph, has_rule: bool) -> Graph:
        nodes = []
        for node in body.nodes:
            if node.bodies and node.fused is None:
                bodies = tuple(visit(inner, has_rule or not is_enterable(node)) for inner in node.bodies)
                node = node if bodies == node.bodies else replace(node, bodies=bodies)
            nodes.append(node)
        fused = list(_fused_nodes(body, context, has_rule, missed))
        body = body if tuple(nodes) == body.nodes else replace(body, nodes=tuple(nodes))
        while fused:
            try:
                return substituted(body, fused)
            except Cycle as cycle:
                fused.remove(cycle.node)
                assert cycle.node.fused is not None
                reason = "one of its operands is computed from one of its results"
                missed.append(Outcome(cycle.node.fused.kind, cycle.node.origin, False, reason))
        return body

    return visit(graph, has_rule=False), missed


def _fused_nodes(body: Graph, context: Context, has_rule: bool, missed: list[Outcome]) -> Iterator[Node]:
    """A node for each match in one body. The misses are added to `missed`."""
    live = dict.fromkeys(without_dead_nodes(body).nodes)
    # Two fusions may both copy a node, such as `x - mean`, as long as neither replaces it.
    copied: set[Node] = set()
    replaced: dict[Node, str] = {}
    for kind, fusion in _FUSIONS.items():
        for node in live if fusion.is_wanted(context.policy) else ():
            found = None if node.fused else fusion.find(node, context)
            if not found or any(Ask.LEAVE in context.overrides.asks(part) for part in found):
                continue
            if replaced.get(found[0], kind) != kind:  # An earlier fusion does its work, and has the row.
                continue
            try:
                if kind in context.policy.unfused:
                    raise Mismatch(f"unfused={kind!r} switches it off")
                if has_rule:
                    raise Mismatch("it is inside a function with a custom derivative rule")
                _check_not_denied(found, context.overrides)
                match = fusion.match(found, context)
                nodes = matched_nodes(match, context.index)
                _check_not_denied(_on_operands(nodes, match), context.overrides)
                gone = _replaced_nodes(nodes, match, live, context)
                if not (replaced.keys().isdisjoint(nodes) and copied.isdisjoint(gone)):
                    raise Mismatch("another fusion has taken part of it")
            except Mismatch as mismatch:
                missed.append(Outcome(kind, found[0].origin, False, str(mismatch)))
            else:
                copied.update(nodes)
                replaced.update(dict.fromkeys(gone, kind))
                yield outlined(kind, found[0].origin, nodes, match, fusion)


def _on_operands(nodes: Sequence[Node], match: Match) -> Iterator[Node]:
    """Without the nodes that only build constants, such as a causal mask."""
    varying = set(match.operands)
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            yield node


def _check_not_denied(nodes: Iterable[Node], overrides: Overrides) -> None:
    for node in Graph((), tuple(nodes), ()).walk():
        # A cast has the origin of its first reader, which may lie outside the match.
        if node.op != CAST and Ask.DENY in overrides.asks(node):
            raise Mismatch(f"its {node.op} is kept in fp32 ({overrides[node.origin].reason})")


def _replaced_nodes(
    nodes: Sequence[Node], match: Match, live: dict[Node, None], context: Context
) -> list[Node]:
    """The makers of the results, and the products. A light node stays if others read it."""
    inside, results, gone = set(nodes), set(match.results), []
    # For a value that cannot be had without running a product, that product.
    after_product: dict[Value, Node] = {}
    for node in nodes:
        product = next((after_product[v] for v in node.inputs if v in after_product), None)
        product = product if is_light(node) else node
        if product is node or not results.isdisjoint(node.outputs):
            gone.append(node)
        for value in node.outputs:
            if product is not None and value not in results:
                after_product[value] = product
                outside = any(r in live and r not in inside for r in context.index.readers[value])
                if outside or value in context.index.outputs or value in match.operands:
                    raise Mismatch(
                        f"the result of its {node.op} is read elsewhere, so its {product.op} must run"
                    )
    return gone
