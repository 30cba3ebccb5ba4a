"""Recognising dropout."""

from ...graph._index import Index
from ...graph._ir import Node, Value
from ...lists import family_of
from ...lists._lists import RANDOM_NUMBERS

# Several times the values between random bits and the mask that JAX makes of them.
_MOST_VALUES = 48


def is_dropout(node: Node, index: Index) -> bool:
    """Whether it selects or multiplies by a mask that is drawn at random."""
    if node.op in ("select_n", "mul"):
        return any(_is_mask_of_draws(value, index) for value in node.inputs)
    return node.op == "dropout"


def _is_mask_of_draws(value: Value, index: Index) -> bool:
    # Up to the comparison, a mask is only converted and scaled. A float that depends on one is not it.
    while value.dtype != bool:
        producer = index.producers.get(value)
        arrays = [] if producer is None else [operand for operand in producer.inputs if operand.shape]
        if len(arrays) != 1:
            return False
        (value,) = arrays
    pending = [value]
    for value in pending:
        producer = index.producers.get(value)
        if producer is not None and family_of(producer.op) is RANDOM_NUMBERS:
            return True
        if len(pending) < _MOST_VALUES:
            pending += index.parents(value)
    return False
