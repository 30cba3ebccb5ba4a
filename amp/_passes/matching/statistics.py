"""What a loss reads from its logits, as terms of a few statistics of each row."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ...graph._ir import Node
from ...graph._kernels.head import ARGMAX, LOG_TOTAL, PEAK, PICKED, TOTAL
from ...graph._kernels.products import PRODUCTS
from ...graph._kernels.terms import (
    BOOL,
    FLOAT,
    INT,
    UINT,
    Term,
    apply,
    constant,
    fold,
    parts,
    substituted,
    variable,
)
from .axes import Layout, axes_of, finest, is_same, moved
from .counted import ALWAYS, nonzero_rows
from .labels import has_ignored, one_per_row
from .logits import DENSE, Cut, Logit, Source, Walk, scores_of
from .pattern import Context, Mismatch
from .places import places_of
from .products import product_layouts
from .softmax import Meaning, Part

OUR_OP = "softmax_cross_entropy"
# In a term that is yet to be summed or picked from: a logit, that less the peak, and its log-probability.
_LOGIT, _SHIFTED, _LOG_WEIGHT = (variable(name, FLOAT) for name in ("logit", "shifted", "log-weight"))
_ZERO = constant(0)
_OTHER_AXES = "its softmax and its labels do not run over the same axis"


class Statistic(NamedTuple):
    term: Term
    layout: Layout  # It is a sum along any row axis that this lacks.
    counted: Term = ALWAYS  # Where it depends on the row at all.


class Statistics:
    """Of the logits that are one term of a walk's product, in the rows and classes that the cuts leave."""

    def __init__(self, walk: Walk, term: Term, cuts: tuple[Cut, ...], offset: Term | None, context: Context):
        """The variable `offset` is the same for a row's classes, and stays out of the kernel if it can."""
        self._walk, self._whole, self._cuts, self._context = walk, term, cuts, context
        self.term, self._shift = _without(offset, term, self._is_by_row) or (term, _ZERO)
        self.label: Term | None = None
        self.classes = math.prod(axis.size for axis in walk.classes(cuts))

    def of_meaning(self, meaning: Meaning) -> Statistic | None:
        """If it is the logsumexp, or that less a peak that has no gradient."""
        if scores_of(meaning) != (self._whole, self._cuts) or not self._is_over_classes(meaning):
            return None
        if meaning.part is Part.LOG_SUM or (meaning.part is Part.LOG_TOTAL and not meaning.shifted):
            peak = apply("add", PEAK, self._shift)
            is_infinite = apply("eq", peak, constant(math.inf))
            return Statistic(
                apply("select_n", is_infinite, apply("add", peak, LOG_TOTAL), peak), meaning.layout
            )
        return (
            Statistic(LOG_TOTAL, meaning.layout)
            if meaning.part is Part.LOG_TOTAL and meaning.stopped
            else None
        )

    def of_reader(self, node: Node) -> Statistic | None:
        """None if the node is of no kind that takes a statistic. Raises `Mismatch`."""
        known = [value for value in node.inputs if value in self._walk]
        readers = {
            "reduce_sum": self._of_sum,
            "dot_general": self._of_product,
            "gather": self._of_gather,
            "argmax": self._of_argmax,
            OUR_OP: self._of_our_op,
        }
        if node.op not in readers or len(known) > 1 or known[0] not in self._walk.logits:
            return None
        if node.op != "dot_general" and known[0] is not node.inputs[0]:
            return None
        logit = self._walk.logits[known[0]]
        if logit.cuts != self._cuts:
            raise Mismatch("its logits are sliced in two ways")
        return readers[node.op](node, logit)

    def _of_sum(self, node: Node, logit: Logit) -> Statistic:
        rest = tuple(group for d, group in enumerate(logit.layout) if d not in node.attrs["axes"])
        return self._summed(self._named(logit.term), rest)

    def _of_product(self, node: Node, logit: Logit) -> Statistic:
        side = int(node.inputs[1] in self._walk)
        other, layout = product_layouts(node, side, logit.layout)
        if not set(axes_of(other)) <= set(axes_of(logit.layout)) or node.inputs[1 - side].dtype == BOOL:
            raise Mismatch("its logits are multiplied by a matrix")
        weights = self._walk.operand(node.inputs[1 - side], places_of(other), self._cuts)
        return self._summed(self._named(apply("mul", _as(weights, FLOAT), logit.term)), layout)

    def _of_gather(self, node: Node, logit: Logit) -> Statistic:
        gather = one_per_row(node, self._context)
        if gather is None:
            raise Mismatch("its gather does not take one class from each row")
        rows, term = self._rows_beside(gather.axis, logit), self._named(logit.term)
        if not self._is_by_row(substituted(term, dict.fromkeys((_LOGIT, _SHIFTED, _LOG_WEIGHT), PICKED))):
            raise Mismatch("it weighs the classes before it takes its labels")
        shape = gather.shape[: gather.axis] + gather.shape[gather.axis + 1 :]
        source = Source(node.inputs[1], shape, (0,) * len(shape), rows, gather)
        picked = self._picked(term, self._walk.vector(source, INT))
        # For a label out of range, JAX fills the value in or clamps it. Only "clip" gives it a gradient.
        if gather.mode != lax.GatherScatterMode.CLIP:
            fills = gather.mode == lax.GatherScatterMode.FILL_OR_DROP
            strict = gather._replace(mode=lax.GatherScatterMode.FILL_OR_DROP)
            in_range = apply("ge", self._walk.vector(source._replace(gather=strict), INT), constant(0, INT))
            other = constant(gather.fill) if fills else apply("stop_gradient", picked)
            picked = apply("select_n", in_range, other, picked)
        return Statistic(picked, moved(node, rows))

    def _of_argmax(self, node: Node, logit: Logit) -> Statistic:
        term = logit.term.args[0] if logit.term.op == "stop_gradient" else logit.term
        # None of these changes the order within a row.
        if self._named(term) not in (_LOGIT, _SHIFTED, _LOG_WEIGHT, apply("exp", _LOG_WEIGHT)):
            raise Mismatch("its argmax is of other logits than its softmax")
        return Statistic(ARGMAX, self._rows_beside(node.attrs["axes"][0], logit))

    def _of_our_op(self, node: Node, logit: Logit) -> Statistic:
        labels, rows = node.inputs[1], self._rows_beside(node.attrs["axis"], logit)
        if self._named(logit.term) != _LOGIT:
            raise Mismatch("it takes two softmaxes of its logits")
        if jnp.issubdtype(labels.dtype, jnp.floating):
            weights = self._walk.operand(labels, places_of(logit.layout), self._cuts)
            return self._summed(apply("neg", apply("mul", weights, _LOG_WEIGHT)), rows)
        label = self._walk.vector(Source(labels, labels.shape, (0,) * len(rows), rows), INT)
        loss = self._picked(apply("neg", _LOG_WEIGHT), label)
        loss = apply("select_n", self._names_a_class(label), constant(math.nan), loss)
        if node.attrs["ignore_index"] is None:
            return Statistic(loss, rows)
        counted = apply("ne", label, constant(node.attrs["ignore_index"], INT))
        return Statistic(apply("select_n", counted, _ZERO, loss), rows, counted)

    def _rows_beside(self, axis: int, logit: Logit) -> Layout:
        if not is_same(logit.layout[axis : axis + 1], (self._walk.classes(self._cuts),)):
            raise Mismatch(_OTHER_AXES)
        return logit.layout[:axis] + logit.layout[axis + 1 :]

    def _is_over_classes(self, meaning: Meaning) -> bool:
        return set(finest(meaning.keys)) == set(self._walk.classes(self._cuts))

    def _is_by_row(self, term: Term) -> bool:
        """Whether it is the same for all the classes of a row."""
        classes = {axis for n in range(len(self._cuts) + 1) for axis in self._walk.classes(self._cuts[:n])}
        sources = (self._walk.sources[name] for name in term.variables if name in self._walk.sources)
        varying = {PRODUCTS[0], _LOGIT, _SHIFTED, _LOG_WEIGHT}
        return varying.isdisjoint(term.variables) and all(
            classes.isdisjoint(axes_of(source.layout)) for source in sources
        )

    def _named(self, term: Term) -> Term:
        """In terms of these logits and their softmax."""
        names = {self._whole: _LOGIT}
        for name, meaning in self._walk.softmaxes.items():
            if scores_of(meaning)[0] == self._whole and self._is_over_classes(meaning):
                names[name] = _SHIFTED if meaning.part is Part.SCORES else _LOG_WEIGHT
        term = substituted(term, names)
        if not term.variables.isdisjoint({PRODUCTS[0], *self._walk.softmaxes}):
            raise Mismatch("its softmax and its labels are not of the same logits, along the same axis")
        return term

    def _names_a_class(self, label: Term) -> Term:
        return apply(
            "and", apply("ge", label, constant(0, INT)), apply("lt", label, constant(self.classes, INT))
        )

    def _picked(self, term: Term, label: Term) -> Term:
        if self.label not in (None, label):
            raise Mismatch("it takes two labels from each row")
        self.label, shifted = label, apply("sub", PICKED, PEAK)
        log_weight = apply("sub", shifted, LOG_TOTAL)
        if any(part.op == "exp" for part in parts(term)):  # It could overflow, and spoil a gradient of zero.
            log_weight = apply("select_n", self._names_a_class(label), constant(-1), log_weight)
        logit = apply("add", PICKED, self._shift)
        return substituted(term, {_LOGIT: logit, _SHIFTED: shifted, _LOG_WEIGHT: log_weight})

    def _summed(self, term: Term, layout: Layout) -> Statistic:
        """Over the classes: as if none were the label's, and then with what that one adds."""
        if not set(self._walk.classes(self._cuts)).isdisjoint(axes_of(layout)):
            raise Mismatch(_OTHER_AXES)
        tests = {part: label for part in parts(term) if (label := self._label_in(part)) is not None}
        hit, missed = (
            _without_zeros(substituted(term, {t: constant(hits == (t.op == "eq"), BOOL) for t in tests}))
            for hits in (True, False)
        )
        total = self._sum_of(missed) if term.dtype == FLOAT else None
        extra = apply("sub", hit, missed)
        by_row = substituted(extra, dict.fromkeys((_LOGIT, _SHIFTED, _LOG_WEIGHT), PICKED))
        if total is None or len({*tests.values()}) > 1 or not self._is_by_row(by_row):
            raise Mismatch(
                f"its sum over the classes takes {DENSE}, or has class weights (index them by the label), "
                "or is not linear in the logits"
            )
        for label in {*tests.values()}:
            picked = apply("select_n", self._names_a_class(label), _ZERO, self._picked(extra, label))
            # Zero times NaN is NaN, whichever class the label names.
            total = apply("add", apply("add", total, picked), apply("mul", LOG_TOTAL, _ZERO))
        # A label that names no class has a one-hot row of zeros.
        known = {t: self._names_a_class(x) for t, x in tests.items() if t.op == "eq" and self._may_ignore(x)}
        return Statistic(total, layout, nonzero_rows(term, self._walk, self._is_by_row, known))

    def _may_ignore(self, label: Term) -> bool:
        values = (self._walk.sources[name].value for name in label.variables)
        return any(has_ignored(value, self.classes, self._context) for value in values if value is not None)

    def _label_in(self, test: Term) -> Term | None:
        """If it compares a label with each class's number."""
        if test.op not in ("eq", "ne") or test.args[0].dtype not in (INT, UINT):
            return None
        for label, number in (test.args, test.args[::-1]):
            number = number.args[0] if number.op == "convert_element_type" else number
            source = self._walk.sources.get(number)
            if source and source.value is None and not self._is_by_row(number) and self._is_by_row(label):
                return _as(label, INT)
        return None

    def _sum_of(self, term: Term) -> Term | None:
        """Over the classes, if it is linear in the logits."""
        count = constant(self.classes)
        if self._is_by_row(term):
            return apply("mul", term, count)
        shifted = apply("sub", TOTAL, apply("mul", PEAK, count))
        sums = {
            _LOGIT: apply("add", TOTAL, apply("mul", self._shift, count)),
            _SHIFTED: shifted,
            _LOG_WEIGHT: apply("sub", shifted, apply("mul", LOG_TOTAL, count)),
        }
        if term in sums:
            return sums[term]
        linear = _linear_in(term, self._is_by_row)
        args = [self._sum_of(arg) if i in linear else arg for i, arg in enumerate(term.args)]
        return apply(term.op, *filter(None, args)) if linear and None not in args else None


def _as(term: Term, dtype: object) -> Term:
    return apply("convert_element_type", term, dtype=dtype)


def _linear_in(term: Term, is_fixed: Callable[[Term], bool]) -> tuple[int, ...]:
    """The arguments that a term is linear in, if the others are fixed."""
    fixed = list(map(is_fixed, term.args))
    if term.op in ("add", "sub", "neg", "stop_gradient"):
        return tuple(range(len(term.args)))
    if term.op in ("mul", "div") and fixed[1]:
        return (0,)
    return tuple(range(1, len(term.args))) if term.op in ("mul", "select_n") and fixed[0] else ()


def _without_zeros(term: Term) -> Term:
    def rebuilt(part: Term, *args: Term) -> Term:
        if (part.op == "mul" and _ZERO in args) or (part.op == "div" and args[0] == _ZERO and args[1].number):
            return _ZERO
        return apply(part.op, *args, dtype=part.dtype, power=part.detail) if args else part

    return fold(term, rebuilt, {})


def _without(offset: Term | None, term: Term, is_by_row: Callable[[Term], bool]) -> tuple[Term, Term] | None:
    """The term without an offset, and what that adds to every class of a row. None if it does more."""
    if offset is None:
        return None
    if term == offset:
        return _ZERO, term
    if offset not in term.variables:
        return term, _ZERO
    linear = (
        ()
        if term.op == "select_n"
        else _linear_in(term, lambda arg: is_by_row(arg) and offset not in arg.variables)
    )
    pairs = [
        _without(offset, arg, is_by_row) if i in linear else (arg, arg) for i, arg in enumerate(term.args)
    ]
    if not linear or None in pairs:
        return None
    rest, shift = (apply(term.op, *args) for args in zip(*filter(None, pairs), strict=True))
    return rest, shift
