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
    body = _picking(body, dict(zip(select(body.inputs, moving), wholes, strict=True)), trip, scan)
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


def _picking(body: Graph, stacks: Mapping[Value, Value], trip: Value, scan: Node) -> Graph:
    """The body with nodes that pick items from their `stacks`, each in the innermost body that reads it."""
    builder, picked = GraphBuilder(), dict[Value, Value]()

    def read(value: Value) -> Value:
        if value in stacks and value not in picked:
            (picked[value],) = recorded(builder, scan, _REASON, _item, stacks[value], trip)
        return picked.get(value, value)

    for node in body.nodes:
        node = _given_the_stacks(node, stacks, trip, scan) if takes_companions(node) else node
        builder.add(replace(node, inputs=tuple(map(read, node.inputs))))
    outputs = tuple(map(read, body.outputs))
    return Graph(body.inputs, builder.build().nodes, outputs)


def _given_the_stacks(node: Node, stacks: Mapping[Value, Value], trip: Value, scan: Node) -> Node:
    """The checkpoint, branch or loop with a stack in place of each item that it does not slice or carry."""
    fixed = set(unchanging(node))
    items = stacks.keys() - {outer for outer, inner in entries(node) if inner not in fixed}
    wholes = {inner: Input(stacks[outer].aval) for outer, inner in entries(node) if outer in items}
    trips, bodies = {stacks[item]: trip for item in items}, []
    for body in node.bodies:
        if own := [wholes[value] for value in body.inputs if value in wholes]:
            # A body gets the trip once, or its weights would not be seen to be of one layer.
            trips[own[0]] = Input(trip.aval)
            inputs = tuple(wholes.get(value, value) for value in body.inputs)
            body = replace(_picking(body, wholes, trips[own[0]], scan), inputs=inputs)
        bodies.append(body)
    node = replace(node, inputs=tuple(stacks[value] if value in items else value for value in node.inputs))
    return with_companions(node, bodies, trips)


def _item(stack: Array, trip: Array) -> Array:
    item: Array = lax.dynamic_index_in_dim(stack, trip, keepdims=False, allow_negative_indices=False)
    return item
