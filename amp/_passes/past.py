"""What the graph shows about where each value comes from."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..graph._ir import Constant, Graph, Node, Value
from ..graph._wiring import carries, entries, exits
from ..lists import family_of

# Larger constants are weights in all but name, and reading them would cost a copy from the device.
_LARGEST_READ = 1 << 16
_BOUNDS = frozenset({"max", "min", "clamp"})


class Past(NamedTuple):
    # The arguments that this value is a view or a rescaling of.
    weights: frozenset[str] = frozenset()
    # For a constant, the numbers that it can hold.
    numbers: np.ndarray[Any, Any] | None = None
    # The largest constant added or multiplied in, and the smallest multiplied in, since the last deny op.
    largest: float = 0.0
    smallest: float = np.inf
    # Identifies the latest product upstream; two values with different branches meet in a residual sum.
    branch: int = -1
    # A tangent in a custom derivative rule. JAX transposes the ops that read it.
    tangent: bool = False


class Pasts(dict[Value, Past]):
    def __missing__(self, value: Value) -> Past:
        self[value] = _constant_past(value) if isinstance(value, Constant) else Past()
        return self[value]


def _constant_past(value: Constant) -> Past:
    if not (value.known and value.castable and 0 < np.prod(value.shape) <= _LARGEST_READ):
        return Past()
    numbers = np.unique(np.asarray(value.data, value.dtype).astype(np.float64))
    peak = float(np.max(np.abs(numbers), where=np.isfinite(numbers), initial=0.0))
    return Past(numbers=numbers, largest=peak, smallest=peak or np.inf)


def find_pasts(graph: Graph, given: Mapping[Value, Past] | None = None) -> Pasts:
    """The past of every value, in bodies too. `given` describes the inputs of a derivative rule."""
    pasts = Pasts(given or {value: Past(frozenset({value.name})) for value in graph.inputs if value.name})
    _visit(graph, pasts, itertools.count(max((past.branch for past in pasts.values()), default=-1) + 1))
    return pasts


def _visit(graph: Graph, pasts: Pasts, branches: Iterator[int]) -> None:
    for node in graph.nodes:
        if not node.bodies:
            pasts.update(dict.fromkeys(node.outputs, _after(node, pasts, branches)))
            continue
        pasts.update((inner, pasts[outer]) for outer, inner in entries(node))
        for _, carried in carries(node):
            pasts[carried] = pasts[carried]._replace(numbers=None)
        for body in node.bodies:
            _visit(body, pasts, branches)
        for inner, outer in exits(node):
            chosen_at_run_time = node.op in ("cond", "while", "scan")
            pasts[outer] = pasts[inner]._replace(numbers=None) if chosen_at_run_time else pasts[inner]


def _after(node: Node, pasts: Pasts, branches: Iterator[int]) -> Past:
    family = family_of(node.op)
    operands = [pasts[value] for value in node.inputs if value.castable]
    tangent = any(past.tangent for past in operands)
    if family.list == "allow":
        return Past(branch=next(branches), tangent=tangent)
    branch = max((past.branch for past in operands), default=-1)
    if not operands:
        return Past()
    if family.name == "layout" and len(operands) == 1:
        rounds = node.op == "convert_element_type" and node.outputs[0].dtype != node.inputs[0].dtype
        return operands[0]._replace(numbers=None) if rounds else operands[0]

    weights: frozenset[str] = frozenset()
    if branch < 0 and (family.name in ("layout", "collectives") or node.op in ("mul", "div")):
        # A scale that is broadcast over the result is not what a later product reads.
        whole = [v for v in node.inputs if node.op not in ("mul", "div") or v.shape == node.outputs[0].shape]
        weights = weights.union(*(pasts[value].weights for value in whole))
    carries_range = family.list != "deny" and family.name != "activations" and node.op not in _BOUNDS
    return Past(
        weights=weights,
        largest=max(past.largest for past in operands) if carries_range else 0.0,
        smallest=min(past.smallest for past in operands) if node.op == "mul" else np.inf,
        branch=branch,
        tangent=tangent,
    )
