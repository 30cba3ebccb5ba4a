"""Finding the rows whose loss matters: it may only ever be multiplied by a weight, or chosen by a mask.

The other rows get finite values that mean nothing. So up to the weight, only ops are followed that keep
every finite number and its gradient finite.
"""

import functools
import math
from collections.abc import Callable, Mapping

from ...graph._index import Index
from ...graph._ir import CAST, Node, Value
from ...graph._kernels.head import STATISTICS
from ...graph._kernels.terms import BOOL, FLOAT, Term, apply, constant, fold, parts
from ...lists._lists import RESHAPES
from ..traits import is_copyable
from .axes import Layout, axes_of, moved
from .logits import Source, Walk
from .pattern import Context, Mismatch
from .products import product_layouts
from .views import MOST_READERS

ALWAYS, NEVER = constant(True, BOOL), constant(False, BOOL)
_TAME = frozenset(
    {CAST, "convert_element_type", "copy", "stop_gradient", "add", "sub", "mul", "neg", "abs", "square"}
    | {"max", "min", "select_n", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"}
)
_FURTHEST = 4 * MOST_READERS


def is_tame(term: Term) -> bool:
    """In the head's statistics, which are all that differs in a skipped row."""
    return all(
        part.op in _TAME or (part.op == "div" and part.args[1].variables.isdisjoint(STATISTICS))
        for part in parts(term)
        if part.args
    )


def is_live(node: Node, index: Index) -> bool:
    """False if it is certain that nothing comes of it."""
    nodes = [node]
    for found in nodes:
        if (
            len(nodes) > MOST_READERS
            or not is_copyable(found)
            or any(v in index.outputs for v in found.outputs)
        ):
            return True
        nodes += (reader for value in found.outputs for reader in index.readers[value] if reader not in nodes)
    return False


class Counted:
    """For the results of one head, whose product is the walk's."""

    def __init__(self, walk: Walk, product: Node, context: Context) -> None:
        self._walk, self._product, self._context = walk, product, context
        self._done: dict[Value, Term] = {}

    def rows(self, value: Value, layout: Layout) -> Term:
        """Where an array along some of the rows is needed, as a term of the walk's vectors."""
        index = self._context.index
        if value in index.outputs or max(len(self._done), len(index.readers[value])) > MOST_READERS:
            return ALWAYS
        if value not in self._done:
            self._done[value] = ALWAYS
            # What goes back into the logits reaches the loss through other results.
            readers = (n for n in index.readers[value] if self._walk.logits.keys().isdisjoint(n.outputs))
            needs = (self._through(node, value, layout) for node in readers if is_live(node, index))
            self._done[value] = functools.reduce(either, needs, NEVER)
        return self._done[value]

    def _through(self, node: Node, value: Value, layout: Layout) -> Term:
        if len(node.outputs) != 1 or node.bodies or node.call:
            return ALWAYS
        result, others = node.outputs[0], [other for other in node.inputs if other is not value]
        try:
            if node.op == "dot_general" and others:
                theirs, _ = product_layouts(node, node.inputs.index(value), layout)
                is_weight = set(axes_of(theirs)) <= set(axes_of(layout))
                return self._nonzero(others[0], theirs) if is_weight else ALWAYS
            if node.op == "reduce_sum":
                return self.rows(
                    result, tuple(x for d, x in enumerate(layout) if d not in node.attrs["axes"])
                )
            takes_all = node.op == "gather" and tuple(node.attrs["slice_sizes"]) == value.shape
            if (node.op in RESHAPES or takes_all) and value is node.inputs[0] and result.size == value.size:
                return self.rows(result, moved(node, layout))
        except Mismatch:
            return ALWAYS
        divides = node.op == "div" and self._is_independent(node.inputs[1])
        is_power = node.op == "integer_pow" and node.attrs["y"] > 0
        if result.shape != value.shape or not (node.op in _TAME or divides or is_power):
            return ALWAYS

        gate = ALWAYS
        if others and (node.op == "mul" or (node.op == "and" and value.dtype == BOOL)):
            gate = self._nonzero(others[0], layout)
        elif node.op == "select_n" and len(others) == 2 and others[0] is node.inputs[0]:
            gate = self._nonzero(others[0], layout) if others[0].dtype == BOOL else ALWAYS
            gate = apply("not", gate) if gate != ALWAYS and value is node.inputs[1] else gate
        return apply("and", gate, self.rows(result, layout))

    def _nonzero(self, weights: Value, layout: Layout) -> Term:
        if math.prod(self._context.constants(weights).shape) == 1 or not self._is_independent(weights):
            return ALWAYS
        varying = tuple(group if size > 1 else () for group, size in zip(layout, weights.shape, strict=True))
        return self._walk.vector(Source(weights, weights.shape, (0,) * len(varying), varying), BOOL)

    def _is_independent(self, value: Value) -> bool:
        """Whether it could be computed before the product."""
        index, values = self._context.index, [value]
        for found in values:
            node = index.producers.get(found)
            if node is not None and index.positions[node] >= index.positions[self._product]:
                if node is self._product or node.has_effects or len(values) > _FURTHEST:
                    return False
                values += (operand for operand in node.inputs if operand not in values)
        return True


def nonzero_rows(
    summand: Term, walk: Walk, is_by_row: Callable[[Term], bool], known: Mapping[Term, Term]
) -> Term:
    """Where a sum over the classes is needed. It may hold a row's weight, as masked one-hot labels do.

    `known` maps some of its parts to the rows in which they may be nonzero.
    """

    def visit(part: Term, *args: Term) -> Term:
        """The rows in which a part may be nonzero, given those of its arguments."""
        if part.number is not None:
            return constant(part.number != 0, BOOL)
        if is_by_row(part) and any(axes_of(walk.sources[name].layout) for name in part.variables):
            if part.dtype != FLOAT:
                return part if part.dtype == BOOL else apply("ne", part, constant(0, part.dtype))
            if part.op == "variable":  # Read as a mask, it counts in every row if it is differentiated.
                return walk.vector(walk.sources[part], BOOL)
        if part.op in ("neg", "div", "convert_element_type", "stop_gradient"):
            return args[0]
        if part.op in ("mul", "and"):
            return apply("and", *args)
        if part.op == "select_n" and part.args[0].dtype == BOOL:
            mask, if_false, if_true = args
            if if_false == NEVER:
                return apply("and", mask, if_true)
            # A mask of whole rows is its own answer, and only such a one also tells where it is false.
            if if_true == NEVER and mask == part.args[0]:
                return apply("and", apply("not", mask), if_false)
            return either(if_false, if_true)
        if part.op in ("add", "sub"):
            return either(*args)
        return ALWAYS

    return fold(summand, visit, known)


def either(a: Term, b: Term) -> Term:
    return a if a == b else apply("or", a, b)
