"""Checks that a graph is well formed and that its declared types are the ones JAX derives."""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from . import _compat
from ._ir import CAST, Constant, Graph, Node, Region, Value
from ._lower import evaluate, run_in_context, watching
from ._source import explain
from ._text import type_text


def verify(graph: Graph) -> None:
    """Raise a ValueError that names the first faulty node. Bodies and schedules are checked too."""
    verify_changes(Graph((), (), ()), graph)


def verify_changes(valid: Graph, graph: Graph) -> None:
    """`verify`, without deriving the types of the nodes that `graph` shares with a `valid` one."""
    _check_assignments(graph, set())
    known = set(map(_what_types_depend_on, valid.nodes))
    nodes = [node for node in graph.nodes if _what_types_depend_on(node) not in known]
    read = list(dict.fromkeys(v for node in nodes for v in node.inputs if not isinstance(v, Constant)))

    def run(*arrays: Any) -> None:
        given = dict(zip(read, arrays, strict=True))
        for node in nodes:
            run_in_context(node, [v.data if isinstance(v, Constant) else given[v] for v in node.inputs])

    with watching(_check_types):
        _compat.trace(run, [value.aval for value in read])


def _what_types_depend_on(node: Node) -> Hashable:
    bodies = tuple(tuple(map(_what_types_depend_on, body.nodes)) for body in node.bodies)
    return node.op, node.inputs, node.outputs, id(node.attrs), node.call, node.fused, bodies


class _InvalidGraph(ValueError):
    """Passes through the nodes around a faulty body, so that the innermost one is named."""


def _fault(
    node: Node, cause: str, fix: str = "build nodes with amp.graph.record, which derives their types."
) -> ValueError:
    return _InvalidGraph(explain(f"Invalid graph: {node.op} {cause}.", fix, node.origin.source))


def _defined(values: Sequence[Value], visible: set[Value]) -> bool:
    return all(isinstance(value, Constant) or value in visible for value in values)


def _check_assignments(graph: Graph, assigned: set[Value]) -> None:
    visible: set[Value] = set(graph.inputs)
    for node in graph.nodes:
        if not _defined(node.inputs, visible):
            raise _fault(node, "reads a value that no earlier node of its graph defines")
        if not assigned.isdisjoint(node.outputs):
            raise _fault(node, "assigns a value for the second time")
        assigned.update(node.outputs)
        visible.update(node.outputs)
        for body in node.bodies:
            _check_assignments(body, assigned)
    if not _defined(graph.outputs, visible):
        raise ValueError(explain("Invalid graph: an output is never defined.", "return this graph's values."))
    if graph.schedule is not None:
        _check_schedule(graph, graph.schedule)


def _check_schedule(graph: Graph, schedule: Sequence[Node | Region]) -> None:
    fault = functools.partial(
        _fault, fix="schedule the graph's own nodes in a valid order, or leave it None."
    )
    visible: set[Value] = set(graph.inputs)
    own, runs = set(graph.nodes), Counter[Node]()
    for step in schedule:
        for node in step.nodes if isinstance(step, Region) else (step,):
            if node not in own:
                raise fault(node, "is scheduled, but is not a node of the graph")
            if not _defined(node.inputs, visible):
                raise fault(node, "is scheduled before a value that it reads")
            if runs[node] and not (node.op == CAST and isinstance(step, Region)):
                raise fault(node, "is scheduled twice, which only a cast in a region may be")
            runs[node] += 1
            visible.update(node.outputs)
    for node in graph.nodes:
        if not runs[node]:
            raise fault(node, "is missing from the schedule")
    written = [node for node in graph.nodes if node.has_effects]
    for node, scheduled in zip(written, filter(set(written).__contains__, runs), strict=True):
        if node is not scheduled:
            raise fault(scheduled, f"is scheduled before the earlier effect of {node.op}")


def _check_types(node: Node, operands: list[Any], run: Any) -> list[Any]:
    try:
        if node.fused is not None and node.fused.kernel is not None:  # `run` would pass its body by.
            _compare(node, evaluate(node.bodies[0], *operands))
        return _compare(node, run(node, operands))
    except _InvalidGraph:
        raise
    except (TypeError, ValueError) as error:
        summary = str(error).partition("\n")[0].rstrip(".")
        raise _fault(node, f"rejects its operands ({summary})") from error


def _compare(node: Node, results: list[Any]) -> list[Any]:
    declared = [type_text(value) for value in node.outputs]
    derived = [type_text(Value(jax.typeof(result))) for result in results]
    if declared != derived:
        raise _fault(node, f"declares {', '.join(declared)} but computes {', '.join(derived)}")
    return results
