"""Attention as a traced model wrote it: any layout, and any sequence of scales, biases and masks."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..wide import with_result_sharding
from .cudnn import attend

# For each dimension of an array, the logical axes that are merged into it, by number.
Layout = tuple[tuple[int, ...], ...]


class Edit(NamedTuple):
    """A "scale" by `number`, an "add" or "sub", or a "keep" or "drop" by a mask, which fills in `number`."""

    kind: str
    number: float
    # Leaves out the axes that the operand is constant along.
    layout: Layout


@dataclass(frozen=True)
class Plan:
    sizes: tuple[int, ...]
    given: tuple[Layout, ...]  # Of the query, key, value and result.
    wanted: tuple[Layout, ...]  # The same in `attend`'s order, and then of the scores.
    edits: tuple[Edit, ...]
    sharding: Any  # Of the result, if it is explicit.


def arranged(x: Any, given: Layout, wanted: Layout, sizes: Sequence[int], xp: Any = jnp) -> Any:
    """`x` in another layout. A dimension none of whose axes are given gets size 1."""
    x = x.reshape((1,) * len(given)) if not x.ndim else x
    x = x[tuple(slice(None) if group else slice(1) for group in given)]
    present = [axis for group in given for axis in group]
    groups = [group if set(group) & set(present) else () for group in wanted]
    order = [axis for group in groups for axis in group]
    x = x.reshape([sizes[axis] for axis in present]).transpose(
        [present.index(a) for a in order if a in present]
    )
    x = x.reshape([sizes[axis] if axis in present else 1 for axis in order])
    x = xp.broadcast_to(x, [sizes[axis] for axis in order])
    return x.reshape([math.prod(sizes[axis] for axis in group) for group in groups])


def masks(plan: Plan, operands: Sequence[Any], xp: Any = jnp) -> tuple[Any, Any]:
    """`keep` and `offset`, found by making the edits to scores of zero."""
    keep, offset, given = xp.ones((1, 1, 1, 1), bool), xp.zeros((1, 1, 1, 1), "float32"), iter(operands)
    for kind, number, layout in plan.edits:
        if kind == "scale":
            offset = offset * number
            continue
        operand = arranged(next(given), layout, plan.wanted[4], plan.sizes, xp)
        if kind in ("add", "sub"):
            offset = offset + (1 if kind == "add" else -1) * operand.astype("float32")
        else:
            visible = operand if kind == "keep" else ~operand
            keep, offset = keep & visible, xp.where(visible, offset, xp.float32(number))
    return keep, offset


def planned_attention(*operands: Array, plan: Plan, sizes: Any, **options: Any) -> Array:
    """The compute function of a fused node. `sizes` is there for reports and the choice of kernel."""
    return with_result_sharding(functools.partial(_run, plan=plan, **options), plan.sharding)(*operands)


def _run(*operands: Array, plan: Plan, **options: Any) -> Array:
    query, key, value = (arranged(operands[i], plan.given[i], plan.wanted[i], plan.sizes) for i in range(3))
    dtype = functools.reduce(jnp.promote_types, (query.dtype, key.dtype, value.dtype))
    keep, offset = masks(plan, operands[3:]) if plan.edits else (None, None)
    kinds = {edit.kind for edit in plan.edits}
    result = attend(
        query.astype(dtype),
        key.astype(dtype),
        value.astype(dtype),
        keep if kinds & {"keep", "drop"} else None,
        offset,
        biased=bool(kinds & {"add", "sub"}),
        **options,
    )
    rearranged: Array = arranged(result, plan.wanted[3], plan.given[3], plan.sizes)
    return rearranged
