"""Attention as a model wrote it: any layout, and any sequence of scales, biases and masks."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

# A score this low has no weight beside an ordinary one. BERT's masks use the value.
MASKED = -1e4

# For each dimension of an array, the logical axes that are merged into it, by number.
Grouping = tuple[tuple[int, ...], ...]


class Change(enum.Enum):
    """What an edit does to the scores."""

    SCALE = enum.auto()  # Multiply by its number.
    ADD = enum.auto()  # Add its operand.
    SUBTRACT = enum.auto()
    # The rest are masks, which fill in their number.
    KEEP = enum.auto()  # Where the operand is false.
    DROP = enum.auto()  # Where it is true.
    ADD_OR_DROP = enum.auto()  # Where it is -inf, and add it elsewhere.
    DROP_FUTURE = enum.auto()  # Where the key comes after the query. There is no operand.


BIASES = (Change.ADD, Change.SUBTRACT, Change.ADD_OR_DROP)
MASKS = (Change.KEEP, Change.DROP, Change.ADD_OR_DROP, Change.DROP_FUTURE)


class Edit(NamedTuple):
    change: Change
    number: float
    # Of its operand. It leaves out the axes that the operand is constant along.
    grouping: Grouping = ()


class Groupings(NamedTuple):
    query: Grouping
    key: Grouping
    value: Grouping
    result: Grouping


@dataclass(frozen=True)
class Plan:
    """The settings of an attention kernel. Its operands are the query, key, value and those of the edits."""

    sizes: tuple[int, ...]  # Of the logical axes.
    given: Groupings
    wanted: Groupings  # As `formula.attend` takes and gives them.
    edits: tuple[Edit, ...]
    scale: float  # The product of all scales.
    wide: bool  # The result is fp32.
    causal: bool = False  # Only for square scores, and with no edits.

    def shape(self, grouping: Grouping) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[axis] for axis in group) for group in grouping)

    @property
    def scores(self) -> Grouping:
        (batch, queries, heads, _), (_, keys, _, _) = self.wanted.query, self.wanted.key
        return batch, heads, queries, keys

    @property
    def biased(self) -> bool:
        return any(edit.change in BIASES for edit in self.edits)


def arranged(x: Any, given: Grouping, wanted: Grouping, sizes: Sequence[int]) -> Any:
    """`x` in another layout. A dimension none of whose axes are given gets size 1."""
    x = x.reshape((1,) * len(given)) if not x.ndim else x
    x = x[tuple(slice(None) if group else slice(1) for group in given)]
    present = [axis for group in given for axis in group]
    groups = [group if set(group) & set(present) else () for group in wanted]
    order = [axis for group in groups for axis in group]
    # Split into logical axes, put those in order, repeat along the missing ones, and merge again.
    x = x.reshape([sizes[axis] for axis in present])
    x = x.transpose([present.index(axis) for axis in order if axis in present])
    x = x.reshape([sizes[axis] if axis in present else 1 for axis in order])
    x = jnp.broadcast_to(x, [sizes[axis] for axis in order])
    return x.reshape([math.prod(sizes[axis] for axis in group) for group in groups])


def masks(plan: Plan, operands: Sequence[Any]) -> tuple[Any, Any]:
    """The `keep` and `offset` of `formula.attend`, found by making the edits to scores of zero."""
    keep, offset, given = jnp.ones((1, 1, 1, 1), bool), jnp.zeros((1, 1, 1, 1), "float32"), iter(operands)
    for change, number, grouping in plan.edits:
        if change is Change.SCALE:
            offset = offset * number
            continue
        if change is Change.DROP_FUTURE:
            _, _, queries, keys = plan.shape(plan.scores)
            operand = jnp.tri(queries, keys, dtype=bool)[None, None]
        else:
            operand = arranged(next(given), grouping, plan.scores, plan.sizes)
        if change in BIASES:
            offset = offset + (-1 if change is Change.SUBTRACT else 1) * operand.astype("float32")
        if change in MASKS:
            visible = ~operand if change is Change.DROP else operand
            visible = operand != -np.inf if change is Change.ADD_OR_DROP else visible
            keep, offset = keep & visible, jnp.where(visible, offset, np.float32(number))
    return keep, offset
