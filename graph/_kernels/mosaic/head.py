"""A head and the statistics of its rows, on one GPU. One half copy of the products is all that it keeps.

Forward, the matmul's epilogue takes each tile's statistics from the fp32 accumulators, and XLA merges those.
The products are stored less their offsets: first come those of the even runs, and then the odd ones.
Backward, one pass writes the gradient over them, and two matmuls read it. `exponentials.py` saves that pass
where it can.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..logits import RUN, Logits
from ..products import PRODUCTS
from ..terms import FLOAT, INT, Term, pulled_back, variable
from . import exponentials
from .epilogue import right_factor
from .exponentials import REFERENCE
from .gemm import launch
from .head_matmuls import of_operands
from .job import SHAPE, Job, Tile
from .registers import (
    PANEL,
    VECTORS,
    cut_off,
    either,
    evaluated,
    exp,
    iota,
    mg,
    needs_exact_math,
    padded,
    spread,
)
from .ring import Factor
from .staging import Piece
from .tiling import ELEMENTWISE, LARGE, Tiling, of_rows

PRODUCT = PRODUCTS[0]
_LABEL = variable("label", INT)
_STORED, _PEAK, _LOG_TOTAL, _OF_LOG_SUM, _OF_PICKED, _OF_TOTAL, _OF_LOGIT = (
    variable(f"head's {name}", FLOAT)
    for name in ("stored", "peak", "log total", "of log sum", "of picked", "of total", "of logit")
)
_LOWEST = np.finfo(np.float32).min
_NO_CLASS = np.int32(2**31 - 1)

_TILE = 2 * RUN  # Columns. A run is one piece of a tile.
_FORWARD = Tiling(columns=_TILE, paired=True, buffers=2)
_ELEMENTWISE = ELEMENTWISE._replace(columns=_TILE)


def _only_classes(logits: Logits, tile: Tile, piece: Piece, x: Array, fill: float) -> Array:
    return cut_off(x, 1, logits.classes - tile.column - piece[1], fill)


def _labels(logits: Logits, labels: Array, columns: int) -> tuple[dict[Term, Array], Array]:
    """As a value, and as a mark on each 64 rows of a tile that hold a label. Few of them do."""
    labels = jnp.where((labels >= 0) & (labels < logits.classes), labels, _NO_CLASS)
    marks = jnp.zeros((-(-columns // _TILE), -(-len(labels) // PANEL)), INT)
    return {_LABEL: labels[:, None]}, marks.at[labels // _TILE, np.arange(len(labels)) // PANEL].set(
        1, mode="drop"
    )


def _at_labels(
    tile: Tile, piece: Piece, known: Mapping[Term, Array], work: Callable[[Array], Array], otherwise: Array
) -> Array:
    """`work(where the labels are)`, if there may be any in this piece."""

    def some() -> Array:
        return work(iota(SHAPE, 1) == known[_LABEL] - (tile.column + piece[1]))

    result: Array = either(tile.marks[piece[0] // PANEL] != 0, some, lambda: otherwise)
    return result


def forward(
    logits: Logits,
    x: Array,
    weight: Array,
    values: Mapping[Term, Array],
    labels: Array,
    count: Array | None,
    tiling: Tiling = _FORWARD,
) -> list[Array]:
    """Each row's peak, log total, label's logit, sum and argmax; then the stored products and their offsets.

    Only the first `count` rows are computed, and the others' statistics are zero.
    """
    (rows, inner), columns = x.shape, weight.shape[not logits.transposed]
    label, marks = _labels(logits, labels, columns)
    reference = exponentials.reference(logits, x, weight, labels)
    job = Job(
        "head",
        tiling,
        of_rows(tiling, rows, inner, count),
        [jax.ShapeDtypeStruct((rows, columns), x.dtype)],
        [Factor(x, inner_first=False), right_factor(weight, inner_last=logits.transposed)],
        {**values, **label, **({} if reference is None else {REFERENCE: reference[:, None]})},
        marks=marks,
        lines=[FLOAT] * (3 + logits.total + 2 * (reference is None)) + [INT] * logits.argmax,
        exact_math=needs_exact_math(logits.term),
    )
    stored, *lines = launch(job, functools.partial(_take_statistics, logits, job, count is not None))
    peaks, totals, picks, *others = lines[2 * (reference is None) :]
    peak = peaks.max(0)
    statistics = [
        peak,
        jnp.log((totals * jnp.exp(peaks - peak)).sum(0)),
        picks.sum(0),
        others[0].sum(0) if logits.total else jnp.zeros(rows, FLOAT),
        _first_at(peaks, peak, others[-1]) if logits.argmax else jnp.zeros(rows, INT),
    ]
    if count is not None:
        statistics = [jnp.where(jnp.arange(rows) < count, statistic, 0) for statistic in statistics]
    runs = -(-columns // RUN)
    if reference is None:
        return [*statistics, stored, jnp.concatenate(lines[:2])[:runs]]
    return [*statistics, stored, padded(jnp.stack([reference, statistics[0], statistics[2]]), (runs, rows))]


def _first_at(x: Array, peak: Array, places: Array) -> Array:
    """As in `argmax`, a NaN is the largest, and a row that is all -inf gives its first class."""
    first = jnp.where((x == peak) | (x != x), places, _NO_CLASS).min(0)
    return jnp.where(first == _NO_CLASS, 0, first)


def _take_statistics(logits: Logits, job: Job, skips: bool, tile: Tile) -> None:
    """A row of the tile is two pieces, which come one after the other."""
    earlier: list[list[Array]] = []
    has_offsets = REFERENCE not in job.values
    nothing = mg.layout_cast(jnp.zeros(PANEL, FLOAT), VECTORS[0])

    def compute(piece: Piece, known: dict[Term, Array]) -> list[Array]:
        product = _only_classes(logits, tile, piece, tile.pieces_of_products(piece)[0], -np.inf)
        (logit,) = evaluated([logits.term], {**known, PRODUCT: product}, SHAPE, exact=job.exact_math)
        seen = logit if logits.term == PRODUCT else _only_classes(logits, tile, piece, logit, -np.inf)
        # With this floor, classes that are masked by -inf give zeros and not NaN.
        offset = peak = jnp.maximum(seen.max(1), _LOWEST)
        if logits.term != PRODUCT:
            offset = jnp.where(seen == spread(peak, 0, SHAPE), product, -np.inf).max(1)
            offset = jnp.where(offset > -np.inf, offset, 0)
        if has_offsets:
            tile.write_line(piece[1] // RUN, piece[0], offset)
        weights = exp(seen - spread(peak, 0, SHAPE))
        found = [
            peak,
            weights.sum(1),
            _at_labels(tile, piece, known, lambda at: jnp.where(at, logit, 0).sum(1), nothing),
        ]
        if logits.total:
            found.append(_only_classes(logits, tile, piece, logit, 0).sum(1))
        if logits.argmax:
            wins = (seen == spread(peak, 0, SHAPE)) | (seen != seen)
            found.append(-jnp.where(wins, -iota(SHAPE, 1) - (tile.column + piece[1]), -_NO_CLASS).max(1))
        if earlier:
            for number, line in enumerate(_merged(logits, earlier.pop(), found), 2 * has_offsets):
                tile.write_line(number, piece[0], line)
        else:
            earlier.append(found)
        if has_offsets:
            return [product - spread(offset, 0, SHAPE)]
        weights *= exp(spread(peak, 0, SHAPE) - known[REFERENCE])
        return [tile.only_counted(piece, weights) if skips else weights]

    tile.emit(compute)


def _merged(logits: Logits, first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    peak = jnp.maximum(first[0], second[0])
    total = first[1] * exp(first[0] - peak) + second[1] * exp(second[0] - peak)
    merged = [peak, total, *(first[i] + second[i] for i in range(2, 3 + logits.total))]
    if logits.argmax:
        places = (jnp.where((x[0] == peak) | (x[0] != x[0]), x[-1], _NO_CLASS) for x in (first, second))
        merged.append(jnp.minimum(*places))
    return merged


def backward(
    logits: Logits,
    x: Array,
    weight: Array,
    values: Mapping[Term, Array],
    labels: Array,
    count: Array | None,
    peak: Array,
    log_total: Array,
    stored: Array,
    offsets: Array,
    of_log_sum: Array,
    of_picked: Array,
    of_total: Array,
    wanted: Sequence[Term],
) -> list[Array]:
    """The gradients of `x`, of the weight, and of the `wanted` values."""
    if exponentials.suit(logits, stored):
        row_factors, rest = exponentials.gradient(
            logits, x, weight, labels, count, peak, log_total, stored, offsets, of_log_sum, of_picked
        )
        of_rest, of_the_weight = of_operands(logits, rest, (x * row_factors).astype(x.dtype), weight, count)
        return [(of_rest * row_factors).astype(x.dtype), of_the_weight]
    by_row = {_PEAK: peak, _LOG_TOTAL: log_total, _OF_LOG_SUM: of_log_sum, _OF_PICKED: of_picked}
    by_row |= {_OF_TOTAL: of_total} if logits.total else {}
    known = {**values, **{name: v[:, None] for name, v in by_row.items()}}
    gradient, *of_values = gradient_in_place(logits, stored, offsets, known, labels, count, wanted)
    return [*of_operands(logits, gradient, x, weight, count), *of_values]


def gradient_in_place(
    logits: Logits,
    stored: Array,
    offsets: Array,
    values: Mapping[Term, Array],
    labels: Array,
    count: Array | None,
    wanted: Sequence[Term],
) -> list[Array]:
    """Of the products, and of the `wanted` values. After `count`, it is zero as far as it is read."""
    rows, by_class = len(stored), [name for name in wanted if values[name].shape[1] > 1]
    by_row = [name for name in wanted if name not in by_class]
    slopes = {name: pulled_back(logits.term, name, _OF_LOGIT) for name in (PRODUCT, *wanted)}
    staged = list(dict.fromkeys(slopes[name] for name in (PRODUCT, *by_class)))
    label, marks = _labels(logits, labels, stored.shape[1])
    job = Job(
        "head_gradient",
        _ELEMENTWISE,
        of_rows(_ELEMENTWISE, rows, 0, count, LARGE.height),
        [jax.ShapeDtypeStruct(stored.shape, stored.dtype)],
        values={**values, **label, _STORED: stored},
        marks=marks,
        summed=[staged.index(slopes[name]) for name in by_class],
        lines=[FLOAT] * len(by_row),
        read_lines=jnp.split(offsets, [-(-len(offsets) // 2)]),
        overwritten=_STORED,
        exact_math=needs_exact_math(logits.term),
    )
    overhangs = count is not None or rows % _ELEMENTWISE.height

    def finish(tile: Tile) -> None:
        sums: dict[tuple[int, int], Array] = {}

        def compute(piece: Piece, known: dict[Term, Array]) -> list[Array]:
            known[PRODUCT] = known[_STORED] + spread(
                tile.read_lines[piece[1] // RUN][piece[0] // PANEL], 0, SHAPE
            )
            (known[logits.term],) = evaluated([logits.term], known, SHAPE, exact=job.exact_math)
            weights = exp(known[logits.term] - known[_PEAK] - known[_LOG_TOTAL])
            share, own = weights * known[_OF_LOG_SUM], known[_OF_PICKED]
            known[_OF_LOGIT] = _at_labels(tile, piece, known, lambda at: share + jnp.where(at, own, 0), share)
            if logits.total:
                known[_OF_LOGIT] += known[_OF_TOTAL]
            panels = evaluated(
                [*staged, *(slopes[name] for name in by_row)], known, SHAPE, exact=job.exact_math
            )
            panels = [_only_classes(logits, tile, piece, x, 0) for x in panels]
            panels = [tile.only_counted(piece, x) if overhangs else x for x in panels]
            for number, x in enumerate(panels[len(staged) :]):
                if piece[1]:
                    tile.write_line(number, piece[0], sums[number, piece[0]] + x.sum(1))
                else:
                    sums[number, piece[0]] = x.sum(1)
            return panels[: len(staged)]

        tile.emit(compute)

    gradient, *rest = launch(job, finish)
    found = {name: total[None] for name, total in zip(by_class, rest, strict=False)}
    for name, lines in zip(by_row, rest[len(by_class) :], strict=True):
        totals = jnp.where(jnp.arange(rows) < (rows if count is None else count), lines.sum(0), 0)[:, None]
        found[name] = totals if len(values[name]) > 1 else totals.sum(keepdims=True)
    return [gradient, *(found[name] for name in wanted)]
