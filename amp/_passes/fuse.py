"""The `fuse` pass: find attention in a traced graph, by dataflow, and make it one node."""

from collections.abc import Iterator
from dataclasses import replace

from ..graph._ir import Graph, Node, Value
from ..graph._products import asks_for_precision, dot_dimensions
from .fusions.attention import fuse_attention
from .matching.axes import Mismatch
from .matching.constants import Constants
from .matching.edits import Changes, Outcome, changed, is_enterable, is_kept
from .precision.overrides import Overrides
from .precision.uses import is_product

# Several times the longest attention that a framework traces. It bounds the search from each product.
_MOST_NODES = 128
_EXPONENTIALS = frozenset({"exp", "softmax", "log_softmax"})


def fuse(graph: Graph, overrides: Overrides) -> tuple[Graph, list[Outcome]]:
    """Attention that becomes a node is not yet reported: the `kernels` pass says how it will run."""
    constants, missed = Constants(graph), list[Outcome]()

    def visit(body: Graph) -> Graph:
        changes: Changes = {}
        for first, between, seconds, escapes in _candidates(body, constants):
            if any(node.decision is not None or is_kept(node, overrides) for node in (first, *seconds)):
                continue
            try:
                _check(first, between, seconds, escapes, overrides, changes)
                fused = fuse_attention(first, between, seconds[0], constants)
            except Mismatch as mismatch:
                missed.append(Outcome("attention", first.origin, False, str(mismatch)))
            else:
                changes |= dict.fromkeys((first, *between), ()) | {seconds[0]: (fused,)}
        for node in body.nodes:
            if is_enterable(node):
                changes[node] = (replace(node, bodies=tuple(map(visit, node.bodies))),)
        return changed(body, changes)

    return visit(graph), missed


def _candidates(graph: Graph, constants: Constants) -> Iterator[tuple[Node, list[Node], list[Node], bool]]:
    """A product, the nodes that depend on it up to the next products, those, and whether any is an output."""
    readers, outputs = constants.readers, set(graph.outputs)
    before_exp: set[Value] = set()
    for node in reversed(graph.nodes):
        if not is_product(node) and (_is_exponential(node) or not before_exp.isdisjoint(node.outputs)):
            before_exp.update(node.inputs)

    for first in graph.nodes:
        if not (is_product(first) and first.outputs[0] in before_exp and dot_dimensions(first)):
            continue
        between: dict[Node, None] = {}
        seconds: dict[Node, None] = {}
        pending = list(first.outputs)
        while pending and len(between) + len(seconds) <= _MOST_NODES:
            for reader in readers[pending.pop()][: _MOST_NODES + 1]:
                if is_product(reader):
                    seconds[reader] = None
                elif reader not in between:
                    between[reader] = None
                    pending.extend(reader.outputs)
        # A product of two vectors is a weighted sum of losses, not of values.
        mixes = any(len(second.outputs[0].shape) > 0 for second in seconds)
        if not pending and mixes and _has_softmax(between):
            escapes = any(not outputs.isdisjoint(node.outputs) for node in (first, *between))
            yield first, sorted(between, key=constants.positions.__getitem__), list(seconds), escapes


def _is_exponential(node: Node) -> bool:
    inside = node.bodies[0].walk() if node.op == "custom_jvp_call" else ()
    return any(part.op in _EXPONENTIALS for part in (node, *inside))


def _has_softmax(nodes: dict[Node, None]) -> bool:
    ops = {part.op for node in nodes for part in (node, *(p for b in node.bodies[:1] for p in b.nodes))}
    return bool(ops & {"softmax", "log_softmax"}) or {"exp", "reduce_sum"} <= ops


def _check(
    first: Node,
    between: list[Node],
    seconds: list[Node],
    escapes: bool,
    overrides: Overrides,
    changes: Changes,
) -> None:
    inside = (part for node in between for body in node.bodies for part in body.walk())
    for node in (first, *between, *inside, *seconds):
        override = overrides.get(node.origin)
        if override is not None and override.kind == "deny":
            raise Mismatch(f"its {node.op} is kept in fp32 ({override.reason})")
    if escapes or len(seconds) > 1:
        raise Mismatch("its scores or weights are read elsewhere")
    if any(map(asks_for_precision, (first, *seconds))):
        raise Mismatch("a product asks for its own precision")
    if not all(value.castable for node in (first, *seconds) for value in (*node.inputs, *node.outputs)):
        raise Mismatch("it is not in fp32 or half precision")
    if not changes.keys().isdisjoint((first, *between, *seconds)):
        raise Mismatch("it shares a product with another attention")
