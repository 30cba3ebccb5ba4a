"""Turn a product, a softmax and a second product into one attention node."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...graph._ir import Node, Value
from ...graph._kernels.attention.cudnn import MASKED, Sizes
from ...graph._kernels.attention.plan import Edit, Plan, masks, planned_attention
from ...graph._op import OpCall
from ...graph._products import dot_dimensions
from ..matching.axes import Axis, Layout, Mismatch, axes_of, finest, fresh
from ..matching.constants import Constants
from ..matching.softmax import Meaning, Step, follow

Group = tuple[Axis, ...]


def fuse_attention(first: Node, between: Sequence[Node], second: Node, constants: Constants) -> Node:
    """The node that computes `second`'s result from the operands of both products. Raises `Mismatch`."""
    if not all(isinstance(n, int) and n for node in (first, second) for v in node.inputs for n in v.shape):
        raise Mismatch("its sizes are symbolic or zero")
    lhs = tuple(map(fresh, first.inputs[0].shape))
    rhs, scores = _product_layouts(first, 0, lhs)
    meanings = {first.outputs[0]: Meaning("scores", scores)}
    follow(between, meanings, constants)

    found = [meanings.get(value) for value in second.inputs]
    side = found.index(None) ^ 1 if None in found else 0
    weights = found[side]
    if None not in found or weights is None or weights.kind != "weights":
        raise Mismatch("its second product reads something other than the softmax's weights")
    value, result = _product_layouts(second, side, weights.layout)

    keys = frozenset(finest(weights.keys))
    query_side = 0 if keys <= {*axes_of(rhs)} else 1
    query, key = (lhs, rhs) if query_side == 0 else (rhs, lhs)
    given = (query, key, value, result)
    plan, sizes = _plan(given, keys, axes_of(scores), weights.steps, second.outputs[0], constants)

    extras = tuple(step.operand for step in weights.steps if step.operand)
    plan, causal = _simplified(plan, [constants(extra).data for extra in extras], sizes, weights.fragile)
    scale = math.prod(step.number for step in weights.steps if step.kind == "scale")
    data = (first.inputs[query_side], first.inputs[query_side ^ 1], second.inputs[side ^ 1])
    inputs = (*data, *(extras if plan.edits else ()))
    attrs = {"causal": causal, "scale": scale, "cudnn": False, "wide": False, "plan": plan, "sizes": sizes}
    call = OpCall("attention", planned_attention, 3, (True,) * len(inputs), tuple(attrs.items()), None)
    return Node("attention", inputs, second.outputs, attrs, first.origin, call=call)


def _product_layouts(node: Node, side: int, known: Layout) -> tuple[Layout, Layout]:
    """Given the layout of one operand, those of the other and of the result."""
    dimensions = dot_dimensions(node)
    if dimensions is None:
        raise Mismatch("a product broadcasts its batch axes")
    contracted, batch = dimensions
    pairs = zip((*contracted[side ^ 1], *batch[side ^ 1]), (*contracted[side], *batch[side]), strict=True)
    shared = {theirs: known[mine] for theirs, mine in pairs}
    other = tuple(shared.get(d) or fresh(n) for d, n in enumerate(node.inputs[side ^ 1].shape))
    layouts = (known, other) if side == 0 else (other, known)
    free = (
        group
        for i, layout in enumerate(layouts)
        for d, group in enumerate(layout)
        if d not in (*contracted[i], *batch[i])
    )
    return other, (*(layouts[0][d] for d in batch[0]), *free)


def _plan(
    given: tuple[Layout, ...],
    keys: frozenset[Axis],
    scores: Group,
    steps: Sequence[Step],
    output: Value,
    constants: Constants,
) -> tuple[Plan, Sizes]:
    query, key, value, result = map(axes_of, given)
    shared, rows = _among(query, key, scores), _without(_among(query, scores), key)
    head, value_head = _without(query, scores), _without(value, scores)
    if not (
        keys == {*_without(key, query)}
        and {*_among(value, scores)} == {*shared, *keys}
        and {*result} == {*shared, *rows, *value_head}
    ):
        raise Mismatch("its softmax or second product does not run over the keys")

    # Any split of the axes gives the same numbers. This one moves the least data for the usual layouts.
    length = math.prod(axis.size for axis in keys)
    queries = max(
        ((axis,) for axis in reversed(rows)), key=lambda q: (q[0].size == length, q[0].size), default=()
    )
    batch = shared[:-1] if len(shared) > 1 or query[:1] != shared else shared
    key_heads, columns = _without(shared, batch), _among(key, keys)
    heads = (*key_heads, *_without(rows, queries))
    wanted = (
        (batch, queries, heads, head),
        (batch, columns, key_heads, head),
        (batch, columns, key_heads, value_head),
        (batch, queries, heads, value_head),
        (batch, heads, queries, columns),
    )

    numbers = dict(zip(dict.fromkeys((*query, *key, *value)), itertools.count()))

    def numbered(layout: Iterable[Group]) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(numbers[axis] for axis in finest(group)) for group in layout)

    def edit(step: Step) -> Edit:
        shape = constants(step.operand).shape if step.operand else ()
        varying = (group if n > 1 else () for group, n in zip(step.layout, shape, strict=False))
        return Edit(step.kind, step.number, numbered(varying))

    sharding = output.aval.sharding
    plan = Plan(
        tuple(axis.size for axis in numbers),
        tuple(map(numbered, given)),
        tuple(map(numbered, wanted)),
        tuple(map(edit, steps)),
        sharding if sharding.mesh.explicit_axes else None,
    )
    return plan, Sizes(*(math.prod(axis.size for axis in g) for g in (queries, columns, head, value_head)))


def _among(axes: Group, *others: Iterable[Axis]) -> Group:
    return tuple(axis for axis in axes if all(axis in other for other in others))


def _without(axes: Group, others: Group) -> Group:
    return tuple(axis for axis in axes if axis not in others)


def _simplified(plan: Plan, known: list[Any], sizes: Sizes, fragile: bool) -> tuple[Plan, bool]:
    """The plan without its edits if they mask nothing or are causal, and whether they are causal."""
    factor = 1.0
    for edit in reversed(plan.edits):
        factor *= edit.number if edit.kind == "scale" else 1
        if edit.kind in ("keep", "drop") and edit.number * factor > MASKED:
            raise Mismatch("its mask is scaled down afterwards")
    rows_may_be_empty = True
    if all(data is not None for data in known):
        with np.errstate(all="ignore"):
            keep, offset = masks(plan, known, np)
        untouched, hidden = keep & (offset == 0), offset <= MASKED
        if untouched.all():
            return replace(plan, edits=()), False
        square = offset.shape[2:] == (sizes.keys, sizes.keys)
        if square and np.where(np.tri(sizes.keys, dtype=bool), untouched, hidden).all():
            return replace(plan, edits=()), True
        rows_may_be_empty = bool(hidden.all(-1).any())
    if fragile and rows_may_be_empty:
        raise Mismatch("its softmax would not treat a fully masked row as the fused one does")
    return plan, False
