"""Having each large gate's kernel round the weights of the next. See `graph/_kernels/handover.py`."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jax import lax

from ..graph._builder import GraphBuilder
from ..graph._index import Index
from ..graph._ir import CAST, FLOAT32, Graph, Input, Node, Value, dtypes_of
from ..graph._kernels.handover import rounded
from ..graph._kernels.mlp import EPILOGUES
from ..graph._kernels.mlp_plan import Mlp, Part
from ..graph._kernels.products import SHORT
from ..graph._kernels.stacks import RUN
from ..graph._sharding import most_devices
from .job import Job
from .kernels import first_to_accept
from .precision.rules import recorded

# With fewer rows or a shorter sum, a warpgroup does not wait for long enough.
FEWEST_ROWS = 4096
FEWEST_FEATURES = 1536
_REASON = "the next gate's weights are rounded during this one's matmul"


class _Weight(NamedTuple):
    master: Value
    is_turned: bool  # The MLP is given its transposition.


def with_handovers(graph: Graph, job: Job) -> Graph:
    """Only in the outermost body: a loop or a checkpoint would have to keep what is handed over."""
    index = Index(graph)
    gates = [node for node in graph.nodes if _is_large_gate(node, job)]
    weights = {node: _weights(node, index) for node in gates}
    pairs = itertools.pairwise(gates)
    followers = {a: b for a, b in pairs if weights[b] and _has_time(_settings(a), _settings(b))}
    if not followers:
        return graph
    builder, handed = GraphBuilder(), dict[Node, Sequence[Value]]()
    for node in graph.nodes:
        if node not in followers and node not in handed:
            builder.add(node)
            continue
        own = _with_settings(node, _as_stored(_settings(node), weights[node]))
        if node in handed:
            own = _receiving(own, _without_gradient(builder, node, handed[node]))
        if (later := followers.get(node)) is not None:
            masters = _without_gradient(builder, node, [weight.master for weight in weights[later]])
            own = _giving(own, masters, _as_stored(_settings(later), weights[later]).transposed[0])
            handed[later] = own.outputs[-2:]
        builder.add(own)
    return replace(graph, nodes=builder.build().nodes)


def _without_gradient(builder: GraphBuilder, beside: Node, values: Sequence[Value]) -> Sequence[Value]:
    return recorded(builder, beside, _REASON, lambda *arrays: lax.stop_gradient(arrays), *values)


def _settings(node: Node) -> Mlp:
    assert node.fused is not None
    mlp: Mlp = node.fused.call.settings
    return mlp


def _is_large_gate(node: Node, job: Job) -> bool:
    if node.fused is None or node.fused.candidates != (EPILOGUES,):
        return False
    mlp, aval = _settings(node), node.outputs[0].aval
    return (
        mlp.stacks
        and FEWEST_FEATURES <= mlp.widths[0] <= SHORT
        and not any(size % RUN for size in mlp.widths)
        and aval.sharding.mesh.empty
        and most_devices(aval) == 1
        and first_to_accept(node.fused, job.device)[0] is not None
    )


def _has_time(mlp: Mlp, later: Mlp) -> bool:
    """For three weights as large as its first one, if it has the fewest rows."""
    inner, columns, outer = later.widths
    return FEWEST_ROWS * columns * (2 * inner + outer) <= 3 * math.prod(mlp.hidden) * mlp.widths[0]


def _weights(node: Node, index: Index) -> list[_Weight]:
    """All three, or none. Any but a whole fp32 argument would be copied, and a shared one rounded twice."""
    mlp, found = _settings(node), []
    for part in (*mlp.weights, mlp.second):
        value, ops = node.inputs[part.position], []
        while len(index.readers[value]) == 1 and (maker := index.producers.get(value)):
            if maker.op not in (CAST, "transpose") or len(value.shape) != 2 or "shape" in maker.attrs:
                return []
            ops.append(maker.op if maker.attrs.get("permutation") != (0, 1) else "")
            value = maker.inputs[0]
        is_master = isinstance(value, Input) and value.dtype == FLOAT32 and len(index.readers[value]) == 1
        if not is_master or ops.count(CAST) != 1 or part.starts or part.given != part.wanted:
            return []
        found.append(_Weight(value, ops.count("transpose") % 2 == 1))
    return found if found[0].is_turned == found[1].is_turned else []


def _as_stored(mlp: Mlp, weights: Sequence[_Weight]) -> Mlp:
    """For `x @ w.T`, the matmul reads the weight as it lies, since the handover transposes nothing."""
    if not weights:
        return mlp

    def stored(part: Part, weight: _Weight) -> Part:
        return part._replace(wanted=part.wanted[::-1]) if weight.is_turned else part

    *pair, second = map(stored, (*mlp.weights, mlp.second), weights)
    transposed = mlp.transposed[0] != weights[0].is_turned, mlp.transposed[1] != weights[2].is_turned
    return mlp._replace(weights=tuple(pair), second=second, transposed=transposed)


def _with_settings(node: Node, mlp: Mlp) -> Node:
    assert node.fused is not None
    return replace(node, fused=replace(node.fused, call=node.fused.call._replace(settings=mlp)))


def _receiving(node: Node, handed: Sequence[Value]) -> Node:
    node, first = _with_operands(node, handed)
    return _with_settings(node, _settings(node)._replace(handed=first))


def _giving(node: Node, masters: Sequence[Value], transposed: bool) -> Node:
    """With two more results, which its body computes too."""
    node, first = _with_operands(node, masters)
    assert node.fused is not None and node.decision is not None
    (body,), inner, call = node.bodies, GraphBuilder(), node.fused.call
    fn = functools.partial(rounded, dtype=node.inputs[0].dtype, transposed=transposed)
    made = recorded(inner, node, _REASON, lambda *given: fn(given), *body.inputs[first : first + 3])
    outputs = (*node.outputs, *(Value(value.aval) for value in made))
    settings = call.settings._replace(next_masters=first, next_transposed=transposed)
    call = call._replace(settings=settings, results=tuple(value.aval for value in outputs))
    return replace(
        node,
        outputs=outputs,
        bodies=(replace(body, nodes=body.nodes + inner.build().nodes, outputs=body.outputs + made),),
        decision=node.decision._replace(results=dtypes_of(outputs)),
        fused=replace(node.fused, call=call),
    )


def _with_operands(node: Node, more: Sequence[Value]) -> tuple[Node, int]:
    """They follow the kernel's other operands, from the position that this gives too."""
    assert node.fused is not None and node.decision is not None
    (body,), call, avals = node.bodies, node.fused.call, tuple(value.aval for value in more)
    at = len(call.operands)
    inputs = (*node.inputs[:at], *more, *node.inputs[at:])
    return replace(
        node,
        inputs=inputs,
        bodies=(replace(body, inputs=(*body.inputs[:at], *map(Input, avals), *body.inputs[at:])),),
        decision=node.decision._replace(operands=dtypes_of(inputs)),
        fused=replace(node.fused, call=call._replace(operands=call.operands + avals)),
    ), at
