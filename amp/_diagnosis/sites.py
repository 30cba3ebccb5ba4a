"""The nodes of the traced graph that a rewrite rounds, and how the two graphs correspond."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .._passes import Rewrite
from .._passes.precision.uses import is_product
from ..graph._ir import CAST, FLOAT32, HALF_TYPES, Decision, Graph, Node, Origin, Value
from ..graph._products import flops, runs
from ..graph._wiring import carries, entries, exits
from ..lists import family_of

# Where an array is seen: as a node's result, or as one reader's operand, with that reader's gradient alone.
Spot = Value | tuple[Origin, int]

# Their results hold their operand's values, and are not worth a summary of their own.
VIEWS = frozenset(
    {"reshape", "transpose", "squeeze", "rev", "copy", "broadcast_in_dim", "stop_gradient", "name", "pvary"}
)


class Site(NamedTuple):
    node: Node
    operands: tuple[Spot, ...]  # Those in half.
    results: tuple[Spot, ...]  # Those in half.
    can_widen: bool
    flops: int
    float8: bool

    @property
    def gradients(self) -> tuple[Spot, ...]:
        """Backward products are half on every side, even where the forward result is wide."""
        return (*self.operands, *(self.node.outputs if is_product(self.node) else self.results))


def find_sites(rewritten: Rewrite) -> list[Site]:
    """In the order of execution."""
    decided = {node.origin: node for node in _stage(rewritten, "assign").walk() if not node.bodies}
    # A fused attention has the origin of its first product and the result of its second.
    by_result = {node.outputs[0]: node for node in decided.values() if node.op == "attention"}
    float8 = {fusion.origin for fusion in rewritten.fusions if fusion.kind == "float8" and fusion.made}
    sites = []
    for node, times in runs(rewritten.before):
        twin = decided.get(node.origin) or (by_result.get(node.outputs[0]) if node.outputs else None)
        follows = family_of(node.op).list == "clear" and node.op not in rewritten.policy.allow
        if twin is None or twin.decision is None or follows:
            continue
        decision, whole = twin.decision, twin.op == node.op
        if not whole:
            result = decision.results[0] if twin.outputs == node.outputs else FLOAT32
            decision = Decision(decision.operands[:2], (result,), decision.reason)
        operands = tuple((node.origin, i) for i in _rounded(node.inputs, decision.operands))
        results = tuple(node.outputs[i] for i in _rounded(node.outputs, decision.results))
        if operands or results:
            widens = whole and family_of(node.op).name == "products" and node.op != "ragged_dot_general"
            work = times * flops(node) if is_product(node) else 0
            sites.append(Site(node, operands, results, widens, work, node.origin in float8))
    return sites


def _rounded(values: tuple[Value, ...], dtypes: tuple[object, ...]) -> Iterator[int]:
    pairs = enumerate(zip(values, dtypes, strict=True))
    return (i for i, (value, dtype) in pairs if value.dtype == FLOAT32 and dtype in HALF_TYPES)


def _stage(rewritten: Rewrite, name: str) -> Graph:
    return rewritten.stages.get(name, rewritten.before)  # O0 has no passes.


class Twins(NamedTuple):
    """The rewritten graph in the traced graph's terms. What a fusion absorbed has no twin."""

    results: dict[Value, Value]
    operands: dict[Origin, tuple[Value, ...]]


def find_twins(rewritten: Rewrite) -> Twins:
    """Only the `casts` pass makes new values for old nodes; the others keep a value or drop it."""
    traced = {node.origin: node for node in rewritten.before.walk()}
    decided = {node.origin: node for node in _stage(rewritten, "assign").walk()}
    twins = Twins({}, {})
    for node in _stage(rewritten, "casts").walk():
        if node.op != CAST and node.origin in decided:
            twins.results.update(zip(node.outputs, decided[node.origin].outputs, strict=True))
            # A fusion may hand a node other operands, whose gradients then mean something else.
            if node.origin in traced and traced[node.origin].inputs == decided[node.origin].inputs:
                twins.operands[node.origin] = node.inputs
    return twins


def find_parents(graph: Graph) -> dict[Value, list[Value]]:
    """The values that each value is made from, across bodies and around loops."""
    parents: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.walk():
        if node.bodies:
            for earlier, later in (*entries(node), *exits(node), *carries(node)):
                parents[later].append(earlier)
        else:
            parents.update((value, list(node.inputs)) for value in node.outputs)
    return parents
