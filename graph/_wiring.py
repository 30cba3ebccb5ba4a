"""How values cross into and out of a node's bodies."""

from collections.abc import Iterator, Sequence

from . import _compat
from ._ir import Node, Value


def body_operands(node: Node) -> list[Sequence[Value]]:
    """For each body, the node's inputs that become its inputs (for a loop, on the first iteration)."""
    if node.op == "cond":
        return [node.inputs[1:]] * len(node.bodies)
    if node.op == "while":
        cond_end = node.attrs["cond_nconsts"]
        body_end = cond_end + node.attrs["body_nconsts"]
        return [node.inputs[:cond_end] + node.inputs[body_end:], node.inputs[cond_end:]]
    return [node.inputs]


def entries(node: Node) -> Iterator[tuple[Value, Value]]:
    """(operand, body input) pairs."""
    for body, operands in zip(node.bodies, body_operands(node), strict=True):
        yield from zip(operands, body.inputs, strict=True)


def exits(node: Node) -> Iterator[tuple[Value, Value]]:
    """(body output, result) pairs."""
    for body in node.bodies[1:] if node.op == "while" else node.bodies:
        yield from zip(body.outputs, node.outputs, strict=True)


def carries(node: Node) -> Iterator[tuple[Value, Value]]:
    """(body output, the input that it becomes on the next iteration) pairs."""
    if node.op == "scan":
        consts, carried = _compat.scan_counts(node.attrs)
        (body,) = node.bodies
        yield from zip(body.outputs[:carried], body.inputs[consts : consts + carried], strict=True)
    elif node.op == "while":
        state = node.bodies[1].outputs
        for body in node.bodies:
            yield from zip(state, body.inputs[len(body.inputs) - len(state) :], strict=True)
