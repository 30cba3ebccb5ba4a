"""A graph as networkx sees it."""

from typing import Any

import networkx as nx

from ._ir import Graph, Value
from ._text import attrs_text, precision
from ._wiring import body_operands


def to_networkx(graph: Graph) -> Any:
    """Vertices are numbered in an order of execution, and all attributes are plain strings and integers.

    A body's inputs read its node's operands, and the node reads the body's outputs, so there is no cycle.
    """
    result: Any = nx.MultiDiGraph()
    made_by: dict[Value, int] = {}

    def add(reads: tuple[Value, ...], gives: tuple[Value, ...], **attributes: Any) -> int:
        vertex = len(result)
        result.add_node(vertex, **attributes)
        for operand, value in enumerate(reads):
            if value in made_by:  # Constants are left out.
                shape = ",".join(map(str, value.shape))
                result.add_edge(made_by[value], vertex, operand=operand, dtype=str(value.dtype), shape=shape)
        made_by.update(dict.fromkeys(gives, vertex))
        return vertex

    def visit(body: Graph, depth: int) -> None:
        for node in body.nodes:
            returned: list[Value] = []
            for inner, operands in zip(node.bodies, body_operands(node), strict=False):
                for operand, value in zip(operands, inner.inputs, strict=True):
                    add((operand,), (value,), op="input", name=value.name, depth=depth + 1)
                visit(inner, depth + 1)
                returned += inner.outputs
            add(
                (*node.inputs, *returned),
                node.outputs,
                op=node.op,
                depth=depth,
                precision=precision(node),
                reason=node.decision.reason if node.decision else "",
                scope="/".join(node.origin.scope),
                source=str(node.origin.source or ""),
                attrs=attrs_text(node),
            )

    for value in graph.inputs:
        add((), (value,), op="input", name=value.name, depth=0)
    visit(graph, 0)
    for output in graph.outputs:
        add((output,), (), op="output", depth=0)
    return result
