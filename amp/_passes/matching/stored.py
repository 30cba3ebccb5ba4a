"""Recognising a matmul's weight as an FP8 array that a kernel can read where it lies."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...graph._index import Index
from ...graph._ir import Constant, Node, Value
from ...graph._kernels.thin import Weight
from ...lists._lists import PARTS
from .pattern import Mismatch
from .views import is_conversion

_COPIED = "its weight is a part or a rearrangement of an array, which would be copied for a kernel"
# XLA runs nothing for these.
_MARKS = ("pvary", "name", "stop_gradient")


class StoredWeight(NamedTuple):
    array: Value
    place: Value | None  # Which of a stack's matrices it is.
    weight: Weight
    summed: tuple[int, ...]  # The matmul's summed axes of the weight, in the order of memory.

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.array,) if self.place is None else (self.array, self.place)

    @property
    def computed_place(self) -> Value | None:
        return None if isinstance(self.place, Constant) else self.place


def float8_source(value: Value, index: Index) -> tuple[Value, list[tuple[Node, Value]]] | None:
    """The FP8 array whose numbers these are, and the moves that lead back to it, with their results."""
    moves = []
    while node := index.producers.get(value):
        widens = node.inputs and node.inputs[0].dtype == jnp.float8_e4m3fn and node.outputs[0].castable
        if node.op in {"transpose", "reshape", "squeeze", "pvary", *PARTS}:
            moves.append((node, value))
        elif not (is_conversion(node) or (widens and node.op == "convert_element_type")):
            break
        value = node.inputs[0]
    return (value, moves) if value.dtype == jnp.float8_e4m3fn else None


def stored_weight(value: Value, summed: tuple[int, ...], index: Index) -> StoredWeight:
    """Of an operand that has a `float8_source`. Raises `Mismatch`."""
    found = float8_source(value, index)
    assert found is not None
    array, moves = found
    order = list(range(len(value.shape)))  # The operand's axes, as they lie in memory.
    while moves and moves[0][0].op == "transpose":
        permutation = moves.pop(0)[0].attrs["permutation"]
        order = [order[permutation.index(axis)] for axis in range(len(order))]
    free, in_memory = ([axis for axis in order if (axis in summed) == wanted] for wanted in (False, True))
    if order not in (free + in_memory, in_memory + free) or free != sorted(free):
        raise Mismatch(_COPIED)

    moves = [(node, result) for node, result in moves if not _keeps_order(node)]
    if len(moves) > 1 or not _is_whole(array, index):
        raise Mismatch(_COPIED)
    place = _place(*moves[0], index) if moves else None
    inner, columns = (math.prod(value.shape[axis] for axis in axes) for axes in (summed, free))
    weight = Weight(inner, columns, order != in_memory + free, place is not None)
    return StoredWeight(array, place, weight, tuple(in_memory))


def _keeps_order(move: Node) -> bool:
    return move.op in ("squeeze", "pvary") or (move.op == "reshape" and move.attrs["dimensions"] is None)


def _place(move: Node, item: Value, index: Index) -> Value:
    """Which item of a stack a move takes."""
    is_one = item.shape == (1, *move.inputs[0].shape[1:])
    if move.op == "unstack" and move.attrs["axis"] == 0:
        return _number(move.outputs.index(item))
    if move.op == "slice" and is_one:
        return _number(move.attrs["start_indices"][0])
    if move.op == "dynamic_slice" and is_one and move.inputs[1].dtype == jnp.int32:
        return _unmarked(move.inputs[1], index)
    raise Mismatch(_COPIED)


def _number(n: int) -> Value:
    return Constant(jax.core.ShapedArray((), np.int32), np.int32(n))


def _unmarked(value: Value, index: Index) -> Value:
    while (node := index.producers.get(value)) and node.op in _MARKS:
        value = node.inputs[0]
    return value


def _is_whole(array: Value, index: Index) -> bool:
    """Whether it is an argument, and not something that is cut out or computed on the way here."""
    seen, pending = {array}, [array]
    for marked in pending:
        value = _unmarked(marked, index)
        if value in index.producers or value.shape != array.shape:
            return False
        earlier = set(index.crossings.get(value, ())) - seen
        seen |= earlier
        pending += earlier
    return True
