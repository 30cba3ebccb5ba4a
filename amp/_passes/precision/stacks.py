"""Giving a scan's body a whole stack of weights and the trip's number, in place of one slice.

XLA copies each slice before its matmul, which triples the bytes. Our kernel reads it where it lies.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from jax import Array, lax

from ...graph import _compat
from ...graph._builder import GraphBuilder
from ...graph._ir import Graph, Input, Node, Value
from ...graph._varied import select
from ...graph._wiring import entries, unchanging
from ..companions import takes_companions, with_companions
from .rules import recorded

_REASON = "it picks this trip's weight from a stack"
# For a slice, its stack and the trip's number.
_Items = Mapping[Value, tuple[Value, Value]]


def with_whole_stacks(builder: GraphBuilder, scan: Node, stacks: Collection[Value]) -> Node:
    """The scan with those of its sliced operands that are among the `stacks` as constants."""
    consts, carried = _compat.scan_counts(scan.attrs)
    moving = [i >= consts + carried and value in stacks for i, value in enumerate(scan.inputs)]
    if not any(moving) or not isinstance(length := scan.attrs["length"], int) or not length:
        return scan
    staying, (body,) = [not moves for moves in moving], scan.bodies
    (trips,) = recorded(builder, scan, _REASON, lambda: lax.iota("int32", length))
    trip = Input(_compat.without_leading_axis(trips.aval))
    wholes = [Input(stack.aval) for stack in select(scan.inputs, moving)]
    items = {old: (whole, trip) for old, whole in zip(select(body.inputs, moving), wholes, strict=True)}
    body = _picking(body, items, scan)
    operands = (*select(scan.inputs, moving), *select(scan.inputs, staying), trips)
    assert scan.decision is not None
    dtypes = (*select(scan.decision.operands, moving), *select(scan.decision.operands, staying), trips.dtype)
    return replace(
        scan,
        inputs=operands,
        attrs=_compat.with_scan_counts(
            scan.attrs, consts + len(wholes), carried, len(operands), len(scan.outputs)
        ),
        bodies=(replace(body, inputs=(*wholes, *select(body.inputs, staying), trip)),),
        decision=scan.decision._replace(operands=dtypes),
        variant=(scan.variant, tuple(moving)),
    )


def _picking(body: Graph, items: _Items, scan: Node) -> Graph:
    """The body with nodes that pick these items, each in the innermost body that reads it."""
    builder, picked = GraphBuilder(), dict[Value, Value]()

    def read(value: Value) -> Value:
        if value in items and value not in picked:
            (picked[value],) = recorded(builder, scan, _REASON, _item, *items[value])
        return picked.get(value, value)

    for node in body.nodes:
        for item in filter(items.__contains__, dict.fromkeys(node.inputs) if takes_companions(node) else ()):
            node = _given_the_stack(node, item, items[item], scan)
        builder.add(replace(node, inputs=tuple(map(read, node.inputs))))
    outputs = tuple(map(read, body.outputs))
    return Graph(body.inputs, builder.build().nodes, outputs)


def _given_the_stack(node: Node, item: Value, source: tuple[Value, Value], scan: Node) -> Node:
    """The checkpoint, branch or loop with an item's stack and trip, unless it slices or carries the item."""
    stack, trip = source
    inner = [value for outer, value in entries(node) if outer is item]
    if not {*inner} <= {*unchanging(node)}:
        return node
    items = {value: (Input(stack.aval), Input(trip.aval)) for value in inner}
    bodies = [
        replace(
            _picking(body, items, scan), inputs=tuple(items[v][0] if v in items else v for v in body.inputs)
        )
        for body in node.bodies
    ]
    node = replace(node, inputs=tuple(stack if value is item else value for value in node.inputs))
    return with_companions(node, bodies, dict([source, *items.values()]))


def _item(stack: Array, trip: Array) -> Array:
    item: Array = lax.dynamic_index_in_dim(stack, trip, keepdims=False, allow_negative_indices=False)
    return item
