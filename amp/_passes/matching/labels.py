"""Recognising a gather that takes one label's score from each row, and labels of which some are ignored."""

import math
import operator
from collections.abc import Iterator, Mapping

import numpy as np

from ...graph._ir import Node, Value
from ...graph._kernels.intervals import Bounds
from ...graph._kernels.pick import Gather
from ...graph._kernels.terms import INT, UINT
from .constants import Folded
from .elementwise import held_in
from .pattern import Context
from .pieces import JOINS
from .places import MOVES
from .views import MOST_READERS, nearby

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Which of an op's operands the elements of its result are taken from.
_SOURCES = {
    **dict.fromkeys((*MOVES, "dynamic_slice", "convert_element_type", "copy", "stop_gradient"), slice(1)),
    **dict.fromkeys(JOINS, slice(None)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, None, 2),
}
_CHOICES = {"select_n": slice(1, None)}


def one_per_row(node: Node, context: Context) -> Gather | None:
    if node.op != "gather":
        return None
    (operand, indices), numbers = node.inputs, node.attrs["dimension_numbers"]
    fixed = all(value.is_static and value.size for value in node.inputs)
    if not (fixed and operand.castable and math.prod(node.attrs["slice_sizes"]) == 1):
        return None
    # The operand axis that each axis of the indices runs along: a batch axis, or one indexed by an `arange`.
    along = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    for axis, column in zip(numbers.start_index_map, _columns(indices, context), strict=False):
        varying = [d for d, size in enumerate(column.shape) if size > 1]
        data = column.data if len(varying) == 1 else None
        if data is not None and np.array_equal(data.ravel(), np.arange(operand.shape[axis])):
            along.setdefault(varying[0], axis)
    rows = [along.get(d, -1) for d, size in enumerate(indices.shape[:-1]) if size > 1]
    classes = [axis for axis, size in enumerate(operand.shape) if size > 1 and axis not in rows]
    if -1 in rows or rows != sorted(set(rows)) or len(classes) != 1:
        return None
    fill = node.attrs["fill_value"]
    fill = math.nan if fill is None or np.isnan(fill) else float(fill)
    return Gather(operand.shape, classes[0], numbers, node.attrs["mode"], fill, node.outputs[0].shape)


def _columns(indices: Value, context: Context) -> list[Folded]:
    """The index for each operand axis, as `x[i, j]` joins them."""
    node = context.index.producers.get(indices)
    if node is None or node.op != "concatenate" or len(node.inputs) != indices.shape[-1]:
        return []
    return (
        list(map(context.constants, node.inputs)) if node.attrs["dimension"] == len(indices.shape) - 1 else []
    )


def has_ignored(labels: Value, classes: int, context: Context) -> bool:
    """Whether the program expects labels that name no class, as -100: it puts some in, or looks for them.

    This decides only speed. Finding rows to skip takes a sort and a gather, even if there are none.
    """
    if any(_holds_ignored(x, classes, context) for x in _origins(labels, _SOURCES | _CHOICES, context)):
        return True
    # A test before a choice may be what takes them out, as in `where(labels < 0, 0, labels)`.
    tests = (test for x in _origins(labels, _SOURCES, context) for test in _readers_of_elements(x, context))
    return any(_finds_ignored(test, classes, context) for test in tests)


def _origins(labels: Value, sources: Mapping[str, slice], context: Context) -> set[Value]:
    """The labels, and the arrays that these ops take them from."""
    found, pending = set[Value](), [labels]
    while pending and len(found) < MOST_READERS:
        value = pending.pop()
        if value not in found and (node := context.index.producers.get(value)) and node.op in sources:
            pending += node.inputs[sources[node.op]]
        found.add(value)
    return found


def _holds_ignored(value: Value, classes: int, context: Context) -> bool:
    array = context.constants(value)
    if not (array.known and value.is_static and value.size):
        return False
    low, high = array.bounds([Bounds(0, size - 1) for size in array.shape])
    return bool(low < 0 or high >= classes)


def _readers_of_elements(value: Value, context: Context) -> Iterator[Node]:
    """Of the array itself or, one op further, of a slice or a copy of it."""
    for reader in nearby(value, 1, context.index):
        yield reader
        if reader.op in _SOURCES:
            yield from nearby(reader.outputs[0], 1, context.index)


def _finds_ignored(test: Node, classes: int, context: Context) -> bool:
    """Whether it compares with a number, and gives every class the same answer, as `labels >= 0` does."""
    if test.op not in _COMPARISONS or held_in(test.inputs[0].dtype) not in (INT, UINT):
        return False
    numbers = [context.constants(side).scalar for side in test.inputs]
    if numbers.count(None) != 1:
        return False
    answers = getattr(operator, test.op)(*(np.arange(classes) if x is None else x for x in numbers))
    readers = context.index.readers[test.outputs[0]][:MOST_READERS]
    return answers.all() == answers.any() and not any(_wraps(reader, context) for reader in readers)


def _wraps(node: Node, context: Context) -> bool:
    """Whether it is JAX's `where(i < 0, i + size, i)` for an index. Tokens are often labels and indices."""
    makers = filter(None, map(context.index.producers.get, node.inputs))
    return node.op == "select_n" and any(m.op == "add" and node.inputs[1] in m.inputs for m in makers)
