"""Checks that a graph is well formed and that its declared types are the ones JAX derives."""

from collections.abc import Sequence
from typing import Any

import jax

from . import _compat
from ._ir import Constant, Graph, Node, Value
from ._lower import evaluate, watching
from ._source import explain
from ._text import type_text


def verify(graph: Graph) -> None:
    """Raise a ValueError that names the first faulty node."""
    _check_assignments(graph, set())
    with watching(_check_types):
        _compat.trace(lambda *arguments: evaluate(graph, *arguments), [value.aval for value in graph.inputs])


class _InvalidGraph(ValueError):
    """Passes through the nodes around a faulty body, so that the innermost one is named."""


def _fault(node: Node, cause: str) -> ValueError:
    fix = "build nodes with amp.graph.record, which derives their types."
    return _InvalidGraph(explain(f"Invalid graph: {node.op} {cause}.", fix, node.origin.source))


def _check_assignments(graph: Graph, assigned: set[Value]) -> None:
    visible: set[Value] = set(graph.inputs)

    def defined(values: Sequence[Value]) -> bool:
        return all(isinstance(value, Constant) or value in visible for value in values)

    for node in graph.nodes:
        if not defined(node.inputs):
            raise _fault(node, "reads a value that no earlier node of its graph defines")
        if not assigned.isdisjoint(node.outputs):
            raise _fault(node, "assigns a value for the second time")
        assigned.update(node.outputs)
        visible.update(node.outputs)
        for body in node.bodies:
            _check_assignments(body, assigned)
    if not defined(graph.outputs):
        raise ValueError(explain("Invalid graph: an output is never defined.", "return this graph's values."))


def _check_types(node: Node, operands: list[Any], run: Any) -> list[Any]:
    try:
        results: list[Any] = run(node, operands)
    except _InvalidGraph:
        raise
    except (TypeError, ValueError) as error:
        summary = str(error).partition("\n")[0].rstrip(".")
        raise _fault(node, f"rejects its operands ({summary})") from error
    declared = [type_text(value) for value in node.outputs]
    derived = [type_text(Value(jax.typeof(result))) for result in results]
    if declared != derived:
        raise _fault(node, f"declares {', '.join(declared)} but computes {', '.join(derived)}")
    return results
