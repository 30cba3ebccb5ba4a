"""The `float8` pass: of the bf16 matmuls, the large ones that read a weight are computed in FP8."""

import math
from dataclasses import replace

import jax.numpy as jnp

from ...graph import _compat
from ...graph._ir import Decision, Graph, Node
from ...graph._kernels.float8 import float8_matmul, has_float8_units
from ...graph._products import Dimensions, contraction
from ...lists import Policy
from ..matching.edits import Outcome, is_enterable, is_kept
from ..precision.overrides import Overrides
from ..precision.provenance import find_provenances
from ..precision.uses import Use, find_uses
from .padding import computed_by, plain_half_dot

_ALIGNED = 16


def use_float8(graph: Graph, policy: Policy, overrides: Overrides) -> tuple[Graph, list[Outcome]]:
    provenances = find_provenances(graph)
    uses, fusions = find_uses(graph, provenances, {}), list[Outcome]()
    detail = "E4M3 operands and E5M2 gradients, each scaled by its largest value"
    if not has_float8_units():
        detail += f"; emulated, as {_compat.device_kind()} has no FP8 units"

    def refusal(node: Node, dimensions: Dimensions) -> str | None:
        weights = [side for side in (1, 0) if provenances[node.inputs[side]].branch < 0]
        if not weights:
            return "it reads no weight"
        if Use.PRODUCT not in uses[node.outputs[0]]:
            return "it is the output head"
        if {node.inputs[0].dtype, node.outputs[0].dtype} != {jnp.dtype(jnp.bfloat16)}:
            return "its result is needed in more than bfloat16's precision"
        reasons = [_unfit(node, dimensions, side, policy.float8_min_size) for side in weights]
        return reasons[0] if all(reasons) else None

    def visit(body: Graph) -> Graph:
        return replace(body, nodes=tuple(map(chosen, body.nodes)))

    def chosen(node: Node) -> Node:
        if is_enterable(node):
            return replace(node, bodies=tuple(map(visit, node.bodies)))
        dimensions = plain_half_dot(node)
        if dimensions is None or node.decision is None or is_kept(node, overrides):
            return node
        reason = refusal(node, dimensions)
        fusions.append(Outcome("float8", node.origin, reason is None, reason or detail))
        if reason is not None:
            return node
        decision = Decision(node.decision.operands, node.decision.results, f"a large weight matmul: {detail}")
        weight = int(provenances[node.inputs[1]].branch < 0)
        computed = computed_by(float8_matmul, node, dimensions, operands="float8_e4m3fn", weight=weight)
        return replace(computed, decision=decision)

    return visit(graph), fusions


def _unfit(node: Node, dimensions: Dimensions, weight: int, least: int) -> str | None:
    contracted, batch = dimensions
    columns, rows = (
        math.prod(
            n for axis, n in enumerate(node.inputs[side].shape) if axis not in contracted[side] + batch[side]
        )
        for side in (weight, 1 - weight)
    )
    sizes = (contraction(node), columns)
    if min(sizes) < least:
        return f"a weight of {sizes[0]} x {sizes[1]} is too small to gain (float8_min_size is {least})"
    if any(size % _ALIGNED for size in sizes):
        return f"a weight of {sizes[0]} x {sizes[1]} is not aligned to {_ALIGNED}"
    return f"{rows} rows are too few to gain" if rows < _ALIGNED else None
