"""Attention as a model wrote it: any layout, and any elementwise function of its scores and weights.

Every kernel shares one layout:

    query, result [batch, queries, heads, size]      key, value [batch, keys, key heads, size]
    the extra operands [batch, heads, queries, keys], or 1 on any axis
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..terms import FLOAT, INT, UINT, Term, apply, substituted, variable
from ..threefry import random_bits

# A score this low has no weight beside an ordinary one. BERT's masks use the value.
MASKED = -1e4
LOWEST = float(np.finfo(np.float32).min)
PAIRS = 32  # Of rotary features, in the 64 columns that a kernel handles at once.

SCORE = variable("score", FLOAT)  # query . key, before any scale
WEIGHT = variable("weight", FLOAT)  # What the softmax gives.
QUERY, KEY = variable("query", INT), variable("key", INT)  # Positions.
BITS = variable("bits", UINT)  # Of the plan's `draw`.
_SEED = variable("seed 0", UINT), variable("seed 1", UINT)
# An element's index in its draw is the sum of these two, so that neither is as large as the scores.
_INDEX = variable("index of the row", UINT), variable("index in the row", UINT)

# For each dimension of an array, the logical axes that are merged into it, by number.
Grouping = tuple[tuple[int, ...], ...]


class Extra(NamedTuple):
    """An operand after the query, key and value: a mask, a bias, or what they are made from."""

    variable: Term  # It stands for the operand, converted to its dtype.
    grouping: Grouping  # It leaves out the axes that the operand is constant along.
    starts: tuple[int, ...] = ()  # Where the part that is read starts, if the operand is sliced.


class Draw(NamedTuple):
    """32 random bits for each score, as `jax.random.bits` draws them from partitionable Threefry keys.

    The array of keys is the last operand.
    """

    grouping: Grouping  # Of that array. It has axes under `vmap`, but never the keys' axes.
    axes: tuple[int, ...]  # Of what one key draws, the slowest first: all the scores' other axes.


class Groupings(NamedTuple):
    query: Grouping
    key: Grouping
    value: Grouping
    result: Grouping


class Joint(NamedTuple):
    """One array that is cut into two or three of the query (0), key (1) and value (2), between heads."""

    members: tuple[int, ...]  # In their order along the axis.
    axis: int


class Piece(NamedTuple):
    """A part of an operand, once that is reshaped, and the layout in which it is needed."""

    position: int
    shape: tuple[int, ...]
    starts: tuple[int, ...]
    given: Grouping
    wanted: Grouping


class Projection(NamedTuple):
    """The kernel computes the joint itself, from the first `operands`, which stand in its place."""

    operands: int
    x: Piece  # [batch, length, inner]
    weights: tuple[Piece, ...]  # [inner, heads, size] for each member,
    biases: tuple[Piece | None, ...]  # and [heads, size].
    centred: tuple[int, ...]  # Which of the biases are not added, as the softmax ignores them.
    # If the query and the key are rotated, the factors that `rotary.tables_of` takes, each times a constant.
    rotary: tuple[tuple[float, Piece], ...] = ()
    float8: bool = False  # The matmul and its gradients take FP8. Only with `rotary`.


@dataclass(frozen=True)
class Plan:
    """The settings of an attention kernel, which computes `weight(softmax(score(query . key))) . value`.

    Its operands are the query, key and value, the `extras`, and the random keys of a `draw`. A `joint` comes
    first, in place of its members. `joint.separated` undoes that, which the functions here rely on.
    """

    sizes: tuple[int, ...]  # Of the logical axes.
    given: Groupings
    wanted: Groupings  # In the kernels' layout.
    wide: bool  # The result is fp32.
    extras: tuple[Extra, ...] = ()
    score: Term = SCORE  # It may read positions and extras too.
    weight: Term = WEIGHT  # Linear in WEIGHT. It may read those too, and BITS through comparisons.
    # One more score in each row, whose weight is thrown away. It does not vary along the keys.
    sink: Term | None = None
    draw: Draw | None = None
    # What a row gives if its scores are all -inf: zeros, as in `softmax(where=)`, and otherwise NaN.
    empty_is_zero: bool = False
    joint: Joint | None = None
    projection: Projection | None = None

    @property
    def has_biases(self) -> bool:
        """Whether the kernel computes the projections itself, and any of them has a bias."""
        return self.projection is not None and any(self.projection.biases)

    def shape(self, grouping: Grouping) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[axis] for axis in group) for group in grouping)

    @property
    def scores(self) -> Grouping:
        (batch, queries, heads, _), (_, keys, _, _) = self.wanted.query, self.wanted.key
        return batch, heads, queries, keys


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


def arranged_data(plan: Plan, operands: Sequence[Array]) -> list[Array]:
    """The query, key and value."""
    return [arranged(operands[i], plan.given[i], plan.wanted[i], plan.sizes) for i in range(3)]


def as_given(plan: Plan, out: Array) -> Array:
    """A kernel's result, in the model's layout and dtype."""
    result: Array = arranged(out, plan.wanted.result, plan.given.result, plan.sizes)
    return result.astype(FLOAT) if plan.wide else result


def arranged_extras(plan: Plan, operands: Sequence[Array]) -> dict[Term, Array]:
    """What the variables of the extras stand for, and those that `drawing` puts in place of BITS."""
    found = {}
    for (name, grouping, starts), x in zip(plan.extras, operands[3:], strict=False):
        x = lax.slice(x, starts, np.add(starts, plan.shape(grouping)).tolist()) if starts else x
        found[name] = arranged(x.astype(name.dtype), grouping, plan.scores, plan.sizes)
    return found | (_of_draw(plan, plan.draw, operands[-1]) if plan.draw else {})


def _of_draw(plan: Plan, draw: Draw, random_keys: Array) -> dict[Term, Array]:
    words = jax.random.key_data(random_keys)
    found = {
        name: arranged(words[..., i], draw.grouping, plan.scores, plan.sizes) for i, name in enumerate(_SEED)
    }
    strides = {axis: math.prod(plan.sizes[a] for a in draw.axes[i + 1 :]) for i, axis in enumerate(draw.axes)}
    for name, in_row in zip(_INDEX, (False, True), strict=True):
        axes = [axis for axis in draw.axes if (axis in plan.scores[3]) == in_row]
        shape = [plan.sizes[axis] for axis in axes]
        steps = (
            lax.broadcasted_iota(UINT, shape, d) * np.uint32(strides[axis]) for d, axis in enumerate(axes)
        )
        index = sum(steps, jnp.zeros(shape, UINT))
        found[name] = arranged(index, tuple((axis,) for axis in axes), plan.scores, plan.sizes)
    return found


def drawing(term: Term) -> Term:
    """The term with the hash that makes BITS in their place."""
    return substituted(term, {BITS: random_bits(*_SEED, apply("add", *_INDEX))})


def positions(queries: int, keys: int) -> dict[Term, Array]:
    return {
        QUERY: lax.broadcasted_iota(INT, (1, 1, queries, 1), 2),
        KEY: lax.broadcasted_iota(INT, (1, 1, 1, keys), 3),
    }
