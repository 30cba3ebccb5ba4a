"""Recognising a gather that takes one label's score from each row, and labels of which some are ignored."""

import itertools
import math
import operator

import numpy as np

from ...graph._ir import Node, Value
from ...graph._kernels.pick import Gather
from ...graph._kernels.terms import INT, UINT
from .constants import Folded
from .elementwise import held_in
from .pattern import Context
from .pieces import JOINS
from .places import MOVES
from .views import MOST_READERS, nearby

# Which of an op's operands the elements of its result are taken from.
_SOURCES = {
    **dict.fromkeys((*MOVES, "dynamic_slice", "convert_element_type", "copy"), slice(1)),
    **dict.fromkeys(JOINS, slice(None)),
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, None, 2),
}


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
    pending = [labels]  # Then the arrays that they are cut or joined from.
    for value in itertools.islice(pending, MOST_READERS):
        # Two steps reach a test of the array, or of another slice of it.
        if any(_finds_ignored(near, classes, context) for near in nearby(value, 2, context.index)):
            return True
        if (node := context.index.producers.get(value)) is None:
            continue
        sources = node.inputs[_SOURCES.get(node.op, slice(0))]
        numbers = (context.constants(source).scalar for source in sources)
        if any(number is not None and not 0 <= number < classes for number in numbers):
            return True
        if node.op != "select_n":  # That may be what takes them out, as in `where(labels < 0, 0, labels)`.
            pending += (source for source in dict.fromkeys(sources) if source not in pending)
    return False


def _finds_ignored(test: Node, classes: int, context: Context) -> bool:
    """Whether it compares with a number, and gives every class the same answer, as `labels >= 0` does."""
    if test.op not in ("eq", "ne", "lt", "le", "gt", "ge") or held_in(test.inputs[0].dtype) not in (
        INT,
        UINT,
    ):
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
