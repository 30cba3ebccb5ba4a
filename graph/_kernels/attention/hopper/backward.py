"""The backward kernels. One holds queries and sums their gradient; the other does so for keys and values.

Both compute the weights again. One kernel would save two of the seven products, but it would have to add to
the queries' gradient from many thread blocks, in an order that differs from run to run.

With P the softmax and dP the cotangent that reaches it, the scores' cotangent is P * (dP - delta). A row's
delta is the sum of P * dP, which equals that of the result times its cotangent.

The product for dP starts only once P is made. Sooner, its accumulator would take registers while the score
function needs them, and fewer thread blocks would fit on a multiprocessor.

A block of queries is idle if its cotangent is zero, as that of padding is. Where there may be padding, both
kernels look for such blocks and skip them, unless the shared memory that looking takes would leave room for
fewer thread blocks.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...mosaic.registers import VECTORS, load, mg, pl, when
from ...mosaic.rotary import in_strips, rotated
from ...terms import FLOAT, Term
from ..blocks import has_no_fill, itinerary, may_have_padding
from ..plan import SCORE, WEIGHT, Plan
from ..residuals import DELTA, LOG2_E, LOG_SUM, LOG_TOTAL, PEAK, padded_length, weight_of
from ..rotary import TABLES
from ..slopes import OF_SCORE, OF_WEIGHT, common_scale, factored, of_extra, of_product
from .call import Call, completed
from .sweep import (
    PANEL,
    Block,
    Job,
    Strip,
    Sweep,
    Target,
    Tiling,
    accumulators,
    launch,
    multiply_across,
    own,
    panels,
    resident_blocks,
)
from .tiles import Tile

# The log total by which the first kernel marks an idle block for the second. No real one is infinite.
_IDLE = np.float32(np.inf)


def query_gradient(
    call: Call,
    tiling: Tiling,
    target: Target,
    out: Array,
    cotangent: Array,
    statistics: Array,
    drawn: Sequence[Array],
    exact_delta: bool,
) -> tuple[list[Array], bool]:
    """The gradient, the statistics' four lines, and the gradient's sum if the plan `has_biases`; and whether
    the lines mark idle blocks.

    With `exact_delta`, the line of deltas is summed from P * dP.
    """
    plan, (batch, heads, _, padded) = call.plan, statistics.shape
    job = Job(
        "flash_query_gradient",
        tiling,
        transposed=False,
        held=[call.query, cotangent, out],
        streamed=[call.key, call.value],
        results=[target],
        side_results=[jax.ShapeDtypeStruct((batch, heads, 4, padded), FLOAT)],
        direct={"statistics": statistics, **_tables(call)},
        summed=plan.has_biases,
    )
    job = completed(job, call, drawn=drawn)
    looking = job._replace(reduction_bytes=128)
    marks_idle = may_have_padding(plan) and resident_blocks(looking) == resident_blocks(job)
    job = looking if marks_idle else job

    def body(sweep: Sweep, *sums: Any) -> None:
        place, (_, of_out, out) = sweep.place, sweep.held
        mine = pl.ds(place.row, tiling.rows)
        given = sweep.direct["statistics"].at[place.batch, place.head]
        peak, log_total = (load(given.at[i, mine], 0) for i in (PEAK, LOG_TOTAL))
        products = (a[...].astype(FLOAT) * b[...].astype(FLOAT) for a, b in zip(out, of_out, strict=True))
        lines = [peak, log_total, peak * LOG2_E + log_total, functools.reduce(jnp.add, products).sum(1)]
        is_idle = _is_idle(of_out, lines[DELTA]) if marks_idle else None

        def step(block: Block, delta: Any, scores: Any, of_weights: Any) -> Any:
            tile, (key, value) = Tile.of(job, sweep, block), block.streamed
            multiply_across(scores, block.held[0], key)

            def line(i: int) -> Array:
                return tile.spread(lines[i], 0)

            values = tile.values(call.score(block), weight_of(plan))
            values[SCORE] = scores[...]
            weights = _softmax(call.score(block), block, tile, values, line)
            sloped = _sloped(call, block, tile, values, weights)
            multiply_across(of_weights, block.held[1], value)
            reaching = _reaching(plan, tile, values, of_weights[...])
            if exact_delta:
                delta += _inside(block, tile, weights * reaching).sum(1)
            of_scores = _rounded(call, block, tile, sloped * (reaching - line(DELTA)))
            for total, panel in zip(sums, key, strict=True):
                mg.wgmma(total, sweep.operand(of_scores), panel)
            mg.wgmma_wait(0)
            return delta

        zeros = mg.layout_cast(jnp.zeros(tiling.rows, FLOAT), VECTORS[0]) if exact_delta else None
        delta = sweep.visit(_with_accumulators(tiling, step, 2), zeros, unless=is_idle)
        if is_idle is not None:
            lines[LOG_TOTAL] += jnp.where(is_idle, _IDLE, 0)
        for i, line in enumerate([*lines[:DELTA], delta] if exact_delta else lines):
            sweep.side_results[0][place.batch, place.head, i, mine] = line
        sweep.store([_finished(plan, sweep, 0, sums)])

    shapes = [(tiling.rows, PANEL)] * panels(call.query.shape[3])
    return launch(job, lambda sweep: accumulators(functools.partial(body, sweep), *shapes)), marks_idle


def key_gradients(
    call: Call,
    tiling: Tiling,
    cotangent: Array,
    lines: Array,
    marks_idle: bool,
    drawn: Sequence[Array],
    *targets: Target | None,
) -> list[Array]:
    """Of the key and of the value, if each has a target, and then their sums if the plan `has_biases`.

    A wide head has registers for only one at a time.
    """
    plan, of_key, wanted = call.plan, targets[0] is not None, [x for x in targets if x is not None]
    job = Job(
        "flash_key_gradients",
        tiling,
        transposed=True,
        held=[call.key, call.value][: 1 + of_key],
        streamed=[call.query, cotangent],
        results=wanted,
        strips={"lines": Strip(lines, 4)},
        direct=_tables(call),
        summed=plan.has_biases,
    )
    job = completed(job, call, drawn=drawn)

    def body(sweep: Sweep, *sums: Any) -> None:
        split = panels(call.key.shape[3]) * of_key
        key_sums, value_sums = sums[:split], sums[split:]

        def step(block: Block, _: None, scores: Any, *of_weights: Any) -> None:
            tile, (query, of_out) = Tile.of(job, sweep, block), block.streamed
            multiply_across(scores, block.held[0], query)

            def line(i: int) -> Array:
                return tile.spread(load(block.strips["lines"].at[i], 1), 1)

            values = tile.values(call.score(block), weight_of(plan))
            values[SCORE] = scores[...]
            weights = _softmax(call.score(block), block, tile, values, line)
            mixing = _rounded(call, block, tile, tile.evaluate(weight_of(plan), {**values, WEIGHT: weights}))
            for total, panel in zip(value_sums, of_out, strict=False):
                mg.wgmma(total, sweep.operand(mixing), panel)
            for accumulator in of_weights:
                sloped = _sloped(call, block, tile, values, weights)
                multiply_across(accumulator, block.held[1], of_out)
                reaching = _reaching(plan, tile, values, accumulator[...])
                of_scores = _rounded(call, block, tile, sloped * (reaching - line(DELTA)))
                for total, panel in zip(key_sums, query, strict=True):
                    mg.wgmma(total, sweep.operand(of_scores), panel)
            mg.wgmma_wait(0)

        def unless_idle(block: Block, _: None) -> None:
            is_busy = block.strips["lines"][LOG_TOTAL, 0] != _IDLE if marks_idle else True
            when(is_busy)(lambda: _with_accumulators(tiling, step, 1 + of_key)(block, None))

        sweep.visit(unless_idle, None)
        results = _finished(plan, sweep, 1, key_sums), [total[...] for total in value_sums]
        sweep.store([result for result in results if result])

    shapes = [(tiling.rows, PANEL)] * sum(panels(x.shape[3]) for x in wanted)
    return launch(job, lambda sweep: accumulators(functools.partial(body, sweep), *shapes))


def by_score(
    call: Call, tiling: Tiling, names: Sequence[Term], cotangent: Array, lines: Array, drawn: Sequence[Array]
) -> list[Array]:
    """What each score adds to the gradients of some extras. It skips no block, so that all are written."""
    plan, weight = call.plan, weight_of(call.plan)
    shape = (*lines.shape[:2], lines.shape[3], padded_length(call.key.shape[1]))
    none = jnp.zeros(
        (1, 1, -(-call.query.shape[1] // tiling.held), -(-call.key.shape[1] // tiling.columns)), bool
    )
    job = Job(
        "flash_by_score",
        tiling,
        transposed=False,
        held=[call.query, cotangent],
        streamed=[call.key, call.value],
        results=[],
        side_results=[jax.ShapeDtypeStruct(shape, FLOAT)] * len(names),
        direct={"lines": lines},
        itinerary=itinerary(none, none, backwards=False),
    )
    job = completed(job, call, drawn=drawn)

    def body(sweep: Sweep) -> None:
        (batch, head, row, _), given = sweep.place, sweep.direct["lines"]
        mine = pl.ds(row, tiling.rows)
        vectors = {i: load(given.at[batch, head, i, mine], 0) for i in (PEAK, LOG_TOTAL, LOG_SUM, DELTA)}

        def step(block: Block, _: None, scores: Any, of_weights: Any) -> None:
            tile = Tile.of(job, sweep, block)
            multiply_across(scores, block.held[0], block.streamed[0])
            multiply_across(of_weights, block.held[1], block.streamed[1])
            values = tile.values(plan.score, weight) | {SCORE: scores[...], OF_WEIGHT: of_weights[...]}
            values[WEIGHT] = _softmax(plan.score, block, tile, values, lambda i: tile.spread(vectors[i], 0))
            reaching = _reaching(plan, tile, values, values[OF_WEIGHT])
            values[OF_SCORE] = values[WEIGHT] * (reaching - tile.spread(vectors[DELTA], 0))
            for name, ref in zip(names, sweep.side_results, strict=True):
                added = tile.evaluate(of_extra(plan.score, weight, name), values)
                ref[batch, head, mine, pl.ds(block.place.column, tiling.columns)] = added

        sweep.visit(_with_accumulators(tiling, step, 2), None)

    return launch(job, body)


def _with_accumulators(tiling: Tiling, step: Callable[..., Any], products: int) -> Callable[..., Any]:
    """`step(block, carry, *accumulators)` gets one for each product of a tile."""
    shapes = [(tiling.rows, tiling.columns)] * products
    return lambda *given: accumulators(functools.partial(step, *given), *shapes)


def _tables(call: Call) -> dict[Term, Array]:
    return {name: in_strips(x, padded_length(1)) for name, x in call.values.items() if name == TABLES}


def _finished(plan: Plan, sweep: Sweep, member: int, sums: Sequence[Any]) -> list[Array]:
    """The panels of the query's (0) or the key's (1) gradient, from before any rotation."""
    found = [total[...] * common_scale(plan) for total in sums]
    if TABLES not in sweep.direct:
        return found
    tables = own(sweep.direct[TABLES], sweep.place.batch, sweep.place.head).at[member]
    return [rotated(x, tables, sweep.place.row, i, backwards=True) for i, x in enumerate(found)]


def _is_idle(cotangent: Sequence[Any], delta: Array) -> Array:
    """A result that is not finite has made its delta NaN, and must spoil the gradients too."""
    sizes = functools.reduce(jnp.add, (jnp.abs(panel[...].astype(FLOAT)) for panel in cotangent))
    return (sizes.sum(1) + jnp.abs(delta)).sum() == 0


def _softmax(
    score: Term, block: Block, tile: Tile, values: Mapping[Term, Array], line: Callable[[int], Array]
) -> Array:
    if block.is_open and has_no_fill(score):
        unscaled, scale = factored(score)
        return jnp.exp2(tile.evaluate(unscaled, values) * (scale * LOG2_E) - line(LOG_SUM))
    return jnp.exp2((tile.evaluate(score, values) - line(PEAK)) * LOG2_E - line(LOG_TOTAL))


def _sloped(call: Call, block: Block, tile: Tile, values: Mapping[Term, Array], weights: Array) -> Array:
    """The weights times the slope of the score function. That is done first, which frees the scores."""
    return tile.evaluate(
        of_product(call.score(block), common_scale(call.plan)), {**values, OF_SCORE: weights}
    )


def _reaching(plan: Plan, tile: Tile, values: Mapping[Term, Array], product: Array) -> Array:
    """dP. The function of the weights is linear and elementwise, so it is its own transpose."""
    return tile.evaluate(weight_of(plan), {**values, WEIGHT: product})


def _inside(block: Block, tile: Tile, x: Array) -> Array:
    return x if block.is_open else tile.inside(x, tile.job.streamed[0].shape[1], 0)


def _rounded(call: Call, block: Block, tile: Tile, x: Array) -> Array:
    """Ready for a product over the columns."""
    return _inside(block, tile, x).astype(call.query.dtype)
