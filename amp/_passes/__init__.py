"""The passes, in order. Each takes a graph and returns a graph."""

from dataclasses import dataclass

from ..graph._ir import Graph, Node
from ..graph._products import hides_products
from ..lists import Policy
from ..lists._lists import NUMERICAL_ROUTINES
from ..lists._selector import parse
from .fuse import fuse
from .fusions.float8 import use_float8
from .kernels import choose_kernels
from .matching.edits import Outcome
from .precision.assign import assign
from .precision.casts import insert_casts
from .precision.centring import centre_heads
from .precision.overrides import Overrides, find_overrides
from .precision.provenance import find_provenances
from .recompute import plan_recomputation


@dataclass(frozen=True)
class Rewrite:
    """The graph after each pass, and what the user should know about."""

    policy: Policy
    stages: dict[str, Graph]
    warnings: tuple[str, ...] = ()
    fusions: tuple[Outcome, ...] = ()

    @property
    def before(self) -> Graph:
        return self.stages["traced"]

    @property
    def after(self) -> Graph:
        return _latest(self.stages)


def _latest(stages: dict[str, Graph]) -> Graph:
    return next(reversed(stages.values()))


def rewrite(graph: Graph, policy: Policy) -> Rewrite:
    stages = {"traced": graph}
    if policy.level == "O0":
        return Rewrite(policy, stages)
    provenances = find_provenances(graph)
    overrides, unmatched = find_overrides(graph, policy, provenances)
    fusions: list[Outcome] = []
    if policy.fuse:
        stages["fuse"], fusions = fuse(graph, overrides)
    stages["assign"] = assign(_latest(stages), policy, overrides)
    if policy.fuse:
        stages["assign"], found = centre_heads(stages["assign"], provenances)
        fusions += found
    stages["casts"] = insert_casts(stages["assign"])
    if policy.dtype == "float8":
        stages["float8"], found = use_float8(stages["casts"], policy, overrides)
        fusions += found
    if policy.fuse:
        stages["kernels"], found = choose_kernels(_latest(stages), overrides)
        fusions += found
    stages["storage"] = plan_recomputation(_latest(stages))
    warnings = [
        *(_no_match(text) for text in unmatched if parse(text).kind != "op"),
        *(_not_entered(node) for node in graph.walk() if _stays_fp32_unasked(node, overrides)),
    ]
    return Rewrite(policy, stages, tuple(dict.fromkeys(warnings)), tuple(fusions))


def _no_match(selector: str) -> str:
    return f"The selector {selector!r} matches nothing. `.report(*args)` lists each product's selectors."


def _stays_fp32_unasked(node: Node, overrides: Overrides) -> bool:
    override = overrides.get(node.origin)
    meant = (override is not None and override.kind in ("deny", "keep")) or NUMERICAL_ROUTINES & {
        *node.origin.within
    }
    return not meant and hides_products(node)


def _not_entered(node: Node) -> str:
    return (
        f"{node.op} at {node.origin.source} holds matmuls or convolutions, but cannot be entered, so they "
        "keep their traced dtypes. Apply amp.autocast inside it, or put it in `amp.full_precision()`."
    )
