"""The `storage` pass: choose the values that the backward pass keeps. It recomputes the rest from them.

Left alone, JAX keeps every fp32 intermediate of a norm or an activation. Elementwise work costs little
beside reading its data, so it is cheaper to keep the half value that it started from. Kept are:

1. the operands and results of every op that is not cheap, which are in memory anyway;
2. a value with several readers that merges several kept ones, such as a residual stream;
3. a mask that is made from random bits, which are four times its size.

The cheap nodes between kept values form regions, and lowering makes each a `jax.checkpoint`.
"""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import networkx as nx

from ..graph._ir import CAST, FLOAT32, Constant, Graph, Node, Value
from ..graph._op import OpCall
from ..graph._recompute import settled
from ..lists import family_of
from .fusion.edits import is_enterable, is_light
from .rules import POOLS
from .uses import is_product

# A source this many times smaller than a value, such as a bias or a row's mean, is free to read again.
_NEGLIGIBLE = 4
# Recomputing a value from more sources than this would read more than keeping it costs.
_MOST_SOURCES = 4
# A widening is repeated for this many levels at most, as their gradients are then summed in half.
_MOST_LEVELS = 3
_DRAWS = ("random numbers", "bit patterns")
_SETTLE = OpCall("copy", settled, 1, (True,), (), None)
# Their derivatives need no value.
_LINEAR = frozenset({CAST, "add", "add_any", "sub", "neg", "bias_add", "reduce_sum", "iota"})


def choose_storage(graph: Graph) -> Graph:
    # A user's checkpoint or derivative rule has already said what to keep.
    nodes = tuple(
        replace(node, bodies=tuple(map(choose_storage, node.bodies)))
        if is_enterable(node) and node.op != "remat2"
        else node
        for node in graph.nodes
    )
    graph = replace(graph, nodes=nodes)
    fixed = all(isinstance(size, int) for node in nodes for value in node.outputs for size in value.shape)
    return replace(graph, schedule=_schedule(graph)) if fixed and any(n.op == CAST for n in nodes) else graph


def _schedule(graph: Graph) -> tuple[Node | tuple[Node, ...], ...]:
    """The nodes in an order in which each region is in one piece."""
    cheap = {node for node in graph.nodes if is_light(node) and not _stands_alone(node)}
    kept = _kept(graph, cheap)
    reads = Counter(value for node in graph.nodes for value in node.inputs)
    casts = (node for node in graph.nodes if node.op == CAST and "shape" not in node.attrs)
    roundings = [cast for cast in casts if cast.inputs[0].dtype == FLOAT32 and reads[cast.inputs[0]] > 1]
    kept.update(cast.outputs[0] for cast in roundings)
    # A node's level counts the kept values between it and the outputs. Every path out of a region leads
    # to a lower level, so none leads back into it.
    readers: defaultdict[Value, list[Node]] = defaultdict(list)
    levels: dict[Node, int] = {}
    regions: Any = nx.utils.UnionFind()
    ordered = 0
    for node in reversed(graph.nodes):
        after = [(r, value in kept or r not in cheap) for value in node.outputs for r in readers[value]]
        levels[node] = max((levels[reader] + (cut or node not in cheap) for reader, cut in after), default=0)
        if node in cheap:
            regions.union(node, *(reader for reader, _ in after if levels[reader] == levels[node]))
        elif not is_product(node):  # It may have effects, whose order stands.
            levels[node] = ordered = max(levels[node], ordered)
        for value in node.inputs:
            readers[value].append(node)

    # The roundings of a shared value join its region, so that neither it nor its gradient leaves in fp32.
    producers = {value: node for node in cheap for value in node.outputs}
    for cast in roundings:
        if cast.inputs[0] in producers and cast.inputs[0] not in kept:
            levels[cast] = levels[producers[cast.inputs[0]]]
            regions.union(cast, producers[cast.inputs[0]])

    groups: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in sorted(graph.nodes, key=lambda node: -levels[node]):
        groups[regions[node]].append(node)
    # A region that is handed a widened value would keep it, so it widens the half one for itself.
    widenings = {
        node.outputs[0]: node
        for node in graph.nodes
        if node.op == CAST and node.outputs[0].dtype == FLOAT32
        if len({levels[reader] for reader in readers[node.outputs[0]]}) <= _MOST_LEVELS
    }
    steps: list[Node | tuple[Node, ...]] = []
    biases = {node.outputs[0] for node in graph.nodes if node.op == CAST and "shape" in node.attrs}

    def with_settled_gradient(node: Node) -> tuple[Node, ...]:
        """The gradient of a half bias sum is read by two products and by the bias. A residual sum's is
        stored anyway."""
        adds_bias = node.op == "bias_add" or (node.op == "add" and not biases.isdisjoint(node.inputs))
        if (
            not adds_bias
            or node.outputs[0].dtype == FLOAT32
            or any(r.op == "add" for r in readers[node.outputs[0]])
        ):
            return (node,)
        inner = (Value(node.outputs[0].aval),)
        return replace(node, outputs=inner), Node("copy", inner, node.outputs, {}, node.origin, call=_SETTLE)

    for members in groups.values():
        nodes = [part for node in members for part in with_settled_gradient(node)]
        if members[0] in cheap and any(map(_has_residuals, members)):
            read = (widenings[value] for node in nodes for value in node.inputs if value in widenings)
            again = [cast for cast in read if regions[cast] is not regions[members[0]]]
            steps.append((*dict.fromkeys(again), *nodes))
        else:
            steps.extend(nodes)
    return tuple(steps)


def _kept(graph: Graph, cheap: set[Node]) -> set[Value]:
    anyway = {value for node in graph.nodes if node not in cheap for value in node.inputs}
    readers = Counter(value for node in graph.nodes for value in set(node.inputs))
    for node in graph.nodes:
        if node.op == CAST:  # The readers of a widened value are those of the half one.
            readers[node.inputs[0]] += readers[node.outputs[0]] - 1
    draws = (node for node in graph.nodes if node not in cheap and family_of(node.op).name in _DRAWS)
    drawn = {value for node in draws for value in node.outputs}
    kept: set[Value] = set()
    sources: dict[Value, set[Value]] = {}
    for node in filter(cheap.__contains__, graph.nodes):
        read = set[Value]().union(*(sources.get(v, {v}) for v in node.inputs if not isinstance(v, Constant)))
        for value in node.outputs:
            large = {source for source in read if _size(source) * _NEGLIGIBLE > _size(value)}
            merges = len(large) > (1 if readers[value] > 1 else _MOST_SOURCES) and _is_whole(value, large)
            is_mask = value.dtype == bool and not drawn.isdisjoint(large)
            if value in anyway or merges or is_mask:
                kept.add(value)
            else:
                sources[value] = large if _is_whole(value, large) else set()
    return kept


def _is_whole(value: Value, sources: set[Value]) -> bool:
    """False for a statistic, which is kept however many values went into it."""
    return all(_size(source) < _size(value) * _NEGLIGIBLE for source in sources)


def _stands_alone(node: Node) -> bool:
    """A pool keeps its own small record, and a fused cross-entropy has its own checkpoint."""
    return node.op in POOLS or "classes" in node.attrs


def _has_residuals(node: Node) -> bool:
    moves = node.op in _LINEAR or family_of(node.op).name == "layout"
    return not moves and any(value.castable and value.shape for value in node.outputs)


def _size(value: Value) -> int:
    return math.prod(value.shape)
