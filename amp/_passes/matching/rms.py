"""Recognising a value as an RMS norm: some data, times a gain for each column and a factor for each row."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...graph._ir import Node, Value
from ...graph._kernels.rowwise import row_sum
from ...graph._kernels.terms import FLOAT, Term, apply, constant, parts, substituted
from ...graph._kernels.thin import SQUARES, Rms
from .norms import norm_at, normed_data
from .pattern import Context, Mismatch
from .rows import ELEMENTWISE, Rows, is_move

# Between a norm's sum and its result lie about a dozen ops, with up to two operands each.
_MOST_VALUES = 64


class Normed(NamedTuple):
    data: Value
    gains: tuple[Value, ...]
    rms: Rms
    sums: Sequence[Node]


def rms_normed(value: Value, context: Context) -> Normed | None:
    found = _norm_before(value, context)
    if found is None or (data := normed_data(found, context)).shape != value.shape:
        return None
    rows = Rows(data, (), context)
    try:
        x, factors = rows.term(data), list(_factors(rows.term(value)))
    except Mismatch:
        return None
    gains = [(array, role) for (array, _), role in rows.operands.items() if role.name != x]
    along_a_row = {None, len(data.shape) - 1}
    if factors.count(x) != 1 or any(
        role.name.dtype != FLOAT or {*role.axes} - along_a_row for _, role in gains
    ):
        return None
    factors.remove(x)
    squares = apply("square", x), apply("mul", x, x), apply("integer_pow", x, power=2)
    of_columns, of_rows = (
        _multiplied([f for f in factors if (x in f.variables) == own]) for own in (False, True)
    )
    of_rows = substituted(of_rows, dict.fromkeys(map(row_sum, squares), SQUARES))
    has_sums = any(part.op == "row_sum" for part in parts(of_rows, of_columns))
    if has_sums or of_rows.variables != {SQUARES}:
        return None
    rms = Rms(tuple(role.name for _, role in gains), of_columns, of_rows)
    return Normed(data, tuple(array for array, _ in gains), rms, rows.sums)


def _norm_before(value: Value, context: Context) -> Sequence[Node] | None:
    """The nearest, through the ops that a term can hold."""
    values = [value]
    for later in values:
        node = context.index.producers.get(later)
        if node and (found := norm_at(node, context)):
            return found
        if node and (node.op in ELEMENTWISE or is_move(node)) and len(values) < _MOST_VALUES:
            values += (earlier for earlier in node.inputs if earlier not in values)
    return None


def _factors(term: Term) -> Iterator[Term]:
    if term.op not in ("mul", "div"):
        yield term
        return
    first, second = term.args
    yield from _factors(first)
    yield from _factors(second) if term.op == "mul" else [apply("div", constant(1), second)]


def _multiplied(factors: Sequence[Term]) -> Term:
    return functools.reduce(functools.partial(apply, "mul"), factors, constant(1))
