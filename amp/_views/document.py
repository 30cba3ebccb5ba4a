"""The JSON dump. docs/dump.schema.json describes it; a change that could break a reader raises `VERSION`."""

import dataclasses
from typing import Any

from .._passes import Rewrite
from .._passes.traits import is_product
from ..graph._ir import Constant, Graph, Node, Origin, Value
from ..graph._products import flops
from ..graph._text import constant_text, precision, recomputed, shown_attrs
from ..lists import Policy
from .summary import Kept, count_casts, work_of

VERSION = 1

Json = dict[str, Any]


def document(rewrite: Rewrite, kept: Kept) -> Json:
    origins: dict[Origin, int] = {}
    before, after = (_graph(graph, {}, origins) for graph in (rewrite.before, rewrite.after))
    work = work_of(rewrite.after)
    return {
        "schema": "ampgraph.dump",
        "version": VERSION,
        "policy": policy_json(rewrite.policy),
        "device": rewrite.device.name,
        "stage": next(reversed(rewrite.stages)),
        "summary": {
            "casts": count_casts(rewrite.after),
            "flops": work._asdict(),
            "half_flops_share": work.half_share if work.total else None,
            "kept_bytes": kept._asdict(),
        },
        "fusions": [
            {
                "kind": fusion.kind,
                "made": fusion.made,
                "detail": fusion.detail,
                "origin": origins.get(fusion.origin),
                "source": _source(fusion.origin),
            }
            for fusion in rewrite.fusions
        ],
        "warnings": list(rewrite.warnings),
        "before": before,
        "after": after,
    }


def policy_json(policy: Policy) -> Json:
    fields = {field.name: getattr(policy, field.name) for field in dataclasses.fields(policy)}
    return fields | {"reasons": dict(policy.reasons)}


def _graph(graph: Graph, ids: dict[Value, int], origins: dict[Origin, int]) -> Json:
    """Values are numbered as in the text form."""
    again = recomputed(graph)

    def define(value: Value) -> Json:
        ids[value] = len(ids)
        return {"id": ids[value], **_type(value)}

    def use(value: Value) -> Json:
        if isinstance(value, Constant):
            return {"id": None, **_type(value), "constant": constant_text(value)}
        return {"id": ids[value], **_type(value)}

    def node_json(node: Node) -> Json:
        return {
            "op": node.op,
            "origin": origins.setdefault(node.origin, len(origins)),
            "inputs": list(map(use, node.inputs)),
            "outputs": list(map(define, node.outputs)),
            "attrs": shown_attrs(node),
            "precision": precision(node),
            "reason": node.decision.reason if node.decision else None,
            "recomputed": node in again,
            "flops": flops(node) if is_product(node) else None,
            "scope": list(node.origin.scope),
            "source": _source(node.origin),
            "bodies": [_graph(body, ids, origins) for body in node.bodies],
        }

    return {
        "inputs": [{**define(v), "name": v.name, "initializer": v.initializer} for v in graph.inputs],
        "nodes": list(map(node_json, graph.nodes)),
        "outputs": list(map(use, graph.outputs)),
    }


def _type(value: Value) -> Json:
    return {"dtype": None if value.dtype is None else str(value.dtype), "shape": list(map(int, value.shape))}


def _source(origin: Origin) -> Json | None:
    source = origin.source
    return None if source is None else source._asdict()
