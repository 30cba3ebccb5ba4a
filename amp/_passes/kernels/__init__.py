"""The `kernels` pass: with every dtype settled, choose a faster way to compute single nodes.

A node keeps its op, operands and types. It gains a `call`, which lowering runs in its place.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from ...graph._ir import Graph, Node, Origin
from ..fusion import Fusion, is_kept
from ..fusion.sketch import Sketches
from ..wishes import Wishes
from .cudnn import cudnn_attention
from .padding import padded_product
from .picking import compared_pick

# Gives nothing for a node that is none of its business.
Chooser = Callable[[Node], tuple[Node, Fusion] | None]


def choose_kernels(graph: Graph, wishes: Wishes, gathers: set[Origin]) -> tuple[Graph, list[Fusion]]:
    """Offer each node to the choosers until one takes it. `gathers` may be those of a cross-entropy."""
    pick = functools.partial(compared_pick, among=gathers - wishes.keys(), sketches=Sketches(graph))
    choosers: list[Chooser] = [cudnn_attention, padded_product, pick]
    fusions: list[Fusion] = []

    def visit(body: Graph) -> Graph:
        return replace(body, nodes=tuple(map(chosen, body.nodes)))

    def chosen(node: Node) -> Node:
        if is_kept(node, wishes):
            return node
        if node.bodies:
            # The body of a custom derivative must stay what its rule differentiates.
            return replace(node, bodies=tuple(map(visit, node.bodies))) if node.rule is None else node
        for new, fusion in filter(None, (choose(node) for choose in choosers)):
            fusions.append(fusion)
            if fusion.made:
                return new
        return node

    return visit(graph), fusions
