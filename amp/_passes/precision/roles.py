"""Whether a value is a fixed matrix, a weight or an activation, as far as the graph shows."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph._ir import Node, Value, is_inexact
from ...graph._products import matrix_sizes
from ...lists._lists import RANDOM_NUMBERS
from ..traits import is_product, is_short

# Their operands do not show what a ref has been given, or what a callback returns.
_FROM_OUTSIDE = frozenset({"get", "swap", "freeze", "io_callback", "pure_callback", "ffi_call"})


class Role(enum.IntEnum):
    """A mixture has the highest role among its parts."""

    FIXED = enum.auto()  # Made of literals, or a table such as a filter's window.
    MASK = enum.auto()  # Fixed numbers that the data places, as in a one-hot matrix.
    WEIGHT = enum.auto()  # An argument or a function of arguments. Input data looks the same.
    UPDATE = enum.auto()  # A gradient or a low-rank product: an activation, unless it is added to a weight.
    ACTIVATION = enum.auto()


def role_of_table(data: np.ndarray[Any, Any]) -> Role:
    """Of an array that the function closes over. Learned numbers neither repeat nor vanish."""
    repeats = len(np.unique(np.abs(data))) ** 2 <= 4 * data.size
    return Role.FIXED if repeats or 2 * np.count_nonzero(data) <= data.size else Role.WEIGHT


def role_after(node: Node, roles: Sequence[Role]) -> Role:
    """Of a node's results, from those of all its operands."""
    if node.op in RANDOM_NUMBERS.ops:
        return Role.WEIGHT
    if node.op in _FROM_OUTSIDE:
        return max([Role.WEIGHT, *roles])
    if not roles:
        return Role.FIXED
    if all(value.dtype == bool for value in node.outputs):
        return min(max(roles), Role.MASK)
    # Beside floats, integers are only indices. Alone they are data, such as pixels or quantised weights.
    indexes = any(map(is_inexact, node.inputs))
    operands = [
        (value, min(role, Role.MASK) if value.dtype == bool or (indexes and not is_inexact(value)) else role)
        for value, role in zip(node.inputs, roles, strict=True)
    ]
    highest = max(role for _, role in operands)
    if node.origin.backward:
        highest = min(highest, Role.UPDATE)

    if node.op in ("mul", "div") or (is_product(node) and is_short(node) and min(roles) <= Role.MASK):
        # Scaling leaves a matrix what it was: a weight over its spectral norm, a one-hot times a gate.
        for (value, role), (other, _) in (operands[:2], operands[1::-1]):
            if role is not Role.FIXED and is_larger(value, other):
                return role
    if is_product(node) and highest > Role.MASK:
        low_rank = set(roles) == {Role.WEIGHT} and _is_low_rank(node)
        return Role.UPDATE if low_rank or node.origin.backward else Role.ACTIVATION
    if node.op in ("add", "sub") and highest is Role.UPDATE:
        # A merged adapter, or a step of an inner optimizer.
        whole = (role for value, role in operands if value.shape == node.outputs[0].shape)
        return Role.WEIGHT if Role.WEIGHT in whole else highest
    return highest


def is_larger(value: Value, other: Value) -> bool:
    if value.is_static and other.is_static:
        return bool(value.size > other.size)
    return other.is_static or sum(n != 1 for n in value.shape) > sum(n != 1 for n in other.shape)


def _is_low_rank(node: Node) -> bool:
    rows, terms, columns = matrix_sizes(node)
    return terms < min(rows, columns)
