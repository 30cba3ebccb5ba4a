"""Giving a scan's body a whole stack of weights and the trip's number, in place of one slice.

XLA copies each slice before its matmul, which triples the bytes. Our kernel reads it where it lies.
"""

from collections.abc import Collection
from dataclasses import replace

from jax import Array, lax

from ...graph import _compat
from ...graph._builder import GraphBuilder
from ...graph._ir import Graph, Input, Node, Value
from ...graph._varied import select
from .rules import recorded

_REASON = "it picks this trip's weight from a stack"


def with_whole_stacks(builder: GraphBuilder, scan: Node, stacks: Collection[Value]) -> Node:
    """The scan with those of its sliced operands that are among the `stacks` as constants."""
    consts, carried = _compat.scan_counts(scan.attrs)
    moving = [i >= consts + carried and value in stacks for i, value in enumerate(scan.inputs)]
    if not any(moving) or not isinstance(length := scan.attrs["length"], int) or not length:
        return scan
    staying, (body,), inner = [not moves for moves in moving], scan.bodies, GraphBuilder()
    (trips,) = recorded(builder, scan, _REASON, lambda: lax.iota("int32", length))
    trip = Input(_compat.without_leading_axis(trips.aval))
    wholes = [Input(stack.aval) for stack in select(scan.inputs, moving)]
    slices = {
        old: recorded(inner, scan, _REASON, _item, whole, trip)[0]
        for old, whole in zip(select(body.inputs, moving), wholes, strict=True)
    }
    nodes = (replace(node, inputs=tuple(slices.get(v, v) for v in node.inputs)) for node in body.nodes)
    outputs = tuple(slices.get(value, value) for value in body.outputs)
    operands = (*select(scan.inputs, moving), *select(scan.inputs, staying), trips)
    assert scan.decision is not None
    dtypes = (*select(scan.decision.operands, moving), *select(scan.decision.operands, staying), trips.dtype)
    return replace(
        scan,
        inputs=operands,
        attrs=_compat.with_scan_counts(
            scan.attrs, consts + len(wholes), carried, len(operands), len(scan.outputs)
        ),
        bodies=(
            Graph((*wholes, *select(body.inputs, staying), trip), (*inner.build().nodes, *nodes), outputs),
        ),
        decision=scan.decision._replace(operands=dtypes),
        variant=(scan.variant, tuple(moving)),
    )


def _item(stack: Array, trip: Array) -> Array:
    item: Array = lax.dynamic_index_in_dim(stack, trip, keepdims=False, allow_negative_indices=False)
    return item
