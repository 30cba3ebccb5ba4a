"""Having each large gate's kernel round the weights of the next. See `graph/_kernels/handover.py`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..graph._builder import GraphBuilder
from ..graph._index import Index
from ..graph._ir import CAST, FLOAT32, Graph, Input, Node, Value, dtypes_of
from ..graph._kernels.handover import rounded
from ..graph._kernels.mlp import EPILOGUES
from ..graph._kernels.mlp_plan import Mlp, Part
from ..graph._kernels.products import SHORT
from ..graph._kernels.stacks import RUN
from ..graph._sharding import most_devices
from ..lists._lists import HANDOVER
from .job import Job
from .kernels import first_to_accept
from .outcome import Outcome
from .precision.rules import recorded

# With fewer rows or a shorter sum, a warpgroup does not wait for long enough.
FEWEST_ROWS = 4096
FEWEST_FEATURES = 1536
_DETAIL = "its weights are rounded inside the kernel of the gate before it"


class _Weight(NamedTuple):
    master: Value
    is_turned: bool  # The MLP is given its transposition.


def with_handovers(graph: Graph, job: Job) -> tuple[Graph, list[Outcome]]:
    """Only in the outermost body: a loop or a checkpoint would have to keep what is handed over."""
    index, followers, outcomes = Index(graph), dict[Node, Node](), list[Outcome]()
    before = _gates_before(graph, job)
    weights = {node: _weights(node, index) for node in before}
    for node, giver in before.items():
        if giver is not None:
            refusal = _refusal(giver, node, weights[node], giver in followers, job)
            outcomes.append(Outcome(HANDOVER, node.origin, refusal is None, refusal or _DETAIL))
            followers |= {} if refusal else {giver: node}
    if not followers:
        return graph, outcomes
    nodes, handed = list[Node](), dict[Node, Sequence[Value]]()
    for node in graph.nodes:
        own, later = node, followers.get(node)
        # One that only gives reads its weights as the others do, so that they all share their kernels.
        if later or node in handed:
            own = _with_settings(node, _as_stored(_settings(node), weights[node]))
        if node in handed:
            own = _receiving(own, handed[node])
        if later:
            transposed = _as_stored(_settings(later), weights[later]).transposed[0]
            own = _giving(own, [weight.master for weight in weights[later]], transposed)
            handed[later] = own.outputs[-2:]
        nodes.append(own)
    return replace(graph, nodes=tuple(nodes)), outcomes


def _gates_before(graph: Graph, job: Job) -> dict[Node, Node | None]:
    """For each large gate, the last that it depends on. Any other might run only to hand something over."""
    gates: list[Node] = []
    before: dict[Node, Node | None] = {}
    latest: dict[Value, int] = {}
    for node in graph.nodes:
        last = max((latest.get(value, -1) for value in node.inputs), default=-1)
        if _is_large_gate(node, job):
            before[node], last = gates[last] if last >= 0 else None, len(gates)
            gates.append(node)
        latest.update(dict.fromkeys(node.outputs, last))
    return before


def _refusal(giver: Node, node: Node, weights: Sequence[_Weight], is_busy: bool, job: Job) -> str | None:
    if HANDOVER in job.policy.unfused:
        return f"unfused={HANDOVER!r} switches it off"
    if not weights:
        return (
            "its weights are not three whole fp32 arguments, read here alone, with the gate's two laid alike"
        )
    if giver.inputs[0].dtype != node.inputs[0].dtype:
        return "the gate before it has another dtype"
    if is_busy or not _has_time(_settings(giver), _settings(node)):
        return "the gate before it has too little time to spare"
    return None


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


def _has_time(giver: Mlp, mlp: Mlp) -> bool:
    """The wait grows with the giver's FLOPs. At `FEWEST_ROWS`, it is enough for an MLP of that size."""
    inner, columns, outer = mlp.widths
    return FEWEST_ROWS * columns * (2 * inner + outer) <= 3 * math.prod(giver.hidden) * giver.widths[0]


def _weights(node: Node, index: Index) -> list[_Weight]:
    """All three, or none."""
    mlp = _settings(node)
    parts = (*mlp.weights, mlp.second)
    found = [weight for part in parts if (weight := _weight(node.inputs[part.position], part, index))]
    return found if len(found) == len(parts) and found[0].is_turned == found[1].is_turned else []


def _weight(value: Value, part: Part, index: Index) -> _Weight | None:
    """Any but a whole argument would have to be stored in fp32 first, and a shared one be rounded twice."""
    if part.starts or part.given != part.wanted or len(value.shape) != 2:
        return None
    casts, is_turned = 0, False
    while len(index.readers[value]) == 1 and (maker := index.producers.get(value)):
        if maker.op not in (CAST, "transpose") or "shape" in maker.attrs:
            return None
        casts += maker.op == CAST
        is_turned ^= maker.op == "transpose" and tuple(maker.attrs["permutation"]) == (1, 0)
        value = maker.inputs[0]
    is_master = isinstance(value, Input) and value.dtype == FLOAT32 and len(index.readers[value]) == 1
    return _Weight(value, is_turned) if is_master and casts == 1 else None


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
    made = recorded(
        inner, node, "rounded for the next gate", lambda *given: fn(given), *body.inputs[first : first + 3]
    )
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
