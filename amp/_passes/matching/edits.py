"""What the passes that look for faster forms share."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from ...graph._ir import CAST, Graph, Node, Origin
from ...graph._recompute import CHEAP
from ...lists import family_of
from ..precision.overrides import Overrides

# The nodes that take each node's place.
Changes = dict[Node, tuple[Node, ...]]


class Outcome(NamedTuple):
    """A faster form that was looked for at one place. `detail` says what was done, or why it was not."""

    kind: str
    origin: Origin
    made: bool
    detail: str


def is_kept(node: Node, overrides: Overrides) -> bool:
    """Whether an inner `autocast` has already rewritten it."""
    return node.origin in overrides and overrides[node.origin].kind == "keep"


def is_enterable(node: Node) -> bool:
    """The body of a custom derivative must stay what its rule differentiates."""
    return bool(node.bodies) and node.derivative is None


def is_light(node: Node) -> bool:
    """Whether a node is known to hold neither a product nor an effect."""
    if node.bodies:
        return node.op == "custom_jvp_call" and all(map(is_light, node.bodies[0].nodes))
    family = family_of(node.op)
    return node.op in CHEAP or node.op == CAST or not (family.pinned or family.list == "allow")


def changed(graph: Graph, changes: Changes) -> Graph:
    """The graph with the changes made, and without the nodes that nothing reads any more."""
    if not changes:
        return graph
    nodes = [new for node in graph.nodes for new in changes.get(node, (node,))]
    reads = Counter(value for node in nodes for value in node.inputs) + Counter(graph.outputs)
    kept = []
    for node in reversed(nodes):
        if not any(reads[value] for value in node.outputs) and is_light(node):
            reads.subtract(node.inputs)
        else:
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))
