"""The `kernels` pass: with every dtype settled, choose faster ways to compute the same values.

A chosen node gains a `call`, which lowering runs in place of its primitive.
"""

from collections.abc import Callable
from dataclasses import replace

from ..graph._ir import Graph, Node
from .fusions.cross_entropy import fused_cross_entropy
from .fusions.cudnn import cudnn_attention
from .fusions.norm import folded_affine
from .fusions.padding import padded_product
from .fusions.pick import compared_pick
from .fusions.pooling import remembering_pool
from .fusions.variance import one_pass_variance
from .matching.constants import Constants
from .matching.edits import Changes, Outcome, changed, is_enterable, is_kept
from .precision.overrides import Overrides

# Gives nothing for a node that is none of its business.
Chooser = Callable[[Node, Constants], tuple[Changes, list[Outcome]] | None]
_CHOOSERS: tuple[Chooser, ...] = (
    cudnn_attention,
    fused_cross_entropy,
    padded_product,
    compared_pick,
    one_pass_variance,
    folded_affine,
    remembering_pool,
)


def choose_kernels(graph: Graph, overrides: Overrides) -> tuple[Graph, list[Outcome]]:
    """Offer each node to the choosers, until one changes something."""
    constants, fusions = Constants(graph), list[Outcome]()

    def is_open(node: Node, changes: Changes) -> bool:
        denied = node.origin in overrides and overrides[node.origin].kind == "deny"
        return not (denied or is_kept(node, overrides) or node in changes)

    def visit(body: Graph) -> Graph:
        changes: Changes = {}
        for node in body.nodes:
            if is_enterable(node):
                changes[node] = (replace(node, bodies=tuple(map(visit, node.bodies))),)
            elif is_open(node, changes):
                for made, found in filter(None, (choose(node, constants) for choose in _CHOOSERS)):
                    if all(is_open(old, changes) for old in made):
                        changes |= made
                        fusions.extend(found)
                        if made:
                            break
        return changed(body, changes)

    return visit(graph), fusions
