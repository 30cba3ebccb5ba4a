"""One thread block of our matmul: its warpgroups' roles, and the way of each tile through them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..terms import BOOL, Term
from . import ring, staging
from .job import SHAPE, Job, Tile
from .registers import (
    PANEL,
    Ref,
    column_sums,
    divided,
    load,
    mg,
    panel_width,
    pl,
    spread,
    when,
)
from .ring import PAIR
from .rounding import round_share
from .staging import Piece, Stage
from .tiling import Span, located

# Of the 65,536 in a multiprocessor, for each thread that copies and each that multiplies.
_REGISTERS = (40, 232)


class Memory(NamedTuple):
    """A job's arrays, as the kernel takes them."""

    spans: Any
    factors: Any
    small: Any
    whole: Any
    read_lines: Any
    direct: Any
    marks: Any
    busy: Any
    masters: Any
    results: Any
    sums: Any  # Over every 64 rows.
    lines: Any
    rounded: Any


class Block(NamedTuple):
    """What one thread block works with."""

    job: Job
    memory: Memory
    names: list[Term]  # Of the small values, and then of the whole ones.
    loop: ring.Loop | None
    buffers: Any
    panels: int  # In each warpgroup's share of the buffers.
    loaded: Ref
    stride: int  # From one of its tiles to the next.
    across: int


class _Turn(NamedTuple):
    """One of a thread block's tiles."""

    number: Array
    of_span: Array  # Its number.
    span: Span
    row: Array
    column: Array
    before: Array  # How many slots the tiles before it took.
    is_last: Array


def run(block: Block, epilogue: Callable[[Tile], None]) -> None:
    loop, warpgroup = block.loop, lax.axis_index("warpgroup")

    def finish(turn: _Turn) -> None:
        _finish(block, turn, warpgroup, epilogue)

    if loop is None:
        _each_turn(block, finish)
        return staging.finish()

    @when(warpgroup == 2)
    def _() -> None:
        mg.set_max_registers(_REGISTERS[0], action="decrease")
        filled = _each_turn(block, lambda t: ring.fill(loop, t.span, t.row, t.column, t.number & 1, t.before))
        ring.wait_until_empty(loop, filled)

    @when(warpgroup < 2)
    def _() -> None:
        mg.set_max_registers(_REGISTERS[1], action="increase")
        if loop.tiling.together:
            _each_turn(block, finish)
        else:
            _each_turn(block, lambda turn: when(turn.number & 1 == warpgroup)(lambda: finish(turn)))
        staging.finish()


def _each_turn(block: Block, work: Callable[[_Turn], Any]) -> Any:
    """It gives the number of slots that they took."""
    tiling, (table, count), first = block.job.tiling, block.memory.spans, lax.axis_index("block")
    spans, busy = count[0], block.memory.busy
    # Each tile takes one step for each busy panel. For XLA to count those would take more launches.
    steps = None if busy is None else lax.fori_loop(0, busy.shape[0], lambda i, n: n + busy[i], jnp.int32(0))

    def step(number: Array, before: Array) -> Array:
        index, span, column = located(tiling, table, spans, block.across, first + number * block.stride)
        span = span if steps is None else span._replace(last=steps * PANEL)
        row = span.row + (lax.axis_index(PAIR) * (tiling.height // 2) if tiling.paired else 0)
        work(_Turn(number, index, span, row, column, before, number == turns - 1))
        return before + span.steps

    turns = divided(spans * block.across - first + (block.stride - 1), block.stride)[0]
    return lax.fori_loop(jnp.int32(0), turns, step, jnp.int32(0))


def _finish(block: Block, turn: _Turn, warpgroup: Array, epilogue: Callable[[Tile], None]) -> None:
    """Multiply one warpgroup's tile, and run its epilogue."""
    job, memory, tiling, span, column = block.job, block.memory, block.job.tiling, turn.span, turn.column
    row = turn.row + (warpgroup * tiling.rows if tiling.together else 0)
    width = panel_width(job.results[0].dtype)
    starts = (range(0, tiling.rows, PANEL), range(0, tiling.columns, width))
    stage = Stage(
        block.buffers,
        warpgroup * block.panels,
        block.panels,
        block.loaded,
        memory.whole,
        [ref.at[span.group] if ref.ndim == 3 else ref for ref in memory.results],
        job.weaves,
        job.staged,
        row,
        column,
        span.end if job.clipped else None,
        [(r, c) for r in starts[0] for c in starts[1]],
    )
    # These arrive while the main loop runs.
    staging.fetch(stage)
    small = [_read(ref, (row, column), starts) for ref in memory.small]
    line = divided(column, tiling.columns)[0]
    read_lines = [
        [load(ref.at[line, pl.ds(row + r, PANEL)], 0) for r in starts[0]] for ref in memory.read_lines
    ]

    marks = [memory.marks[line, divided(row + r, PANEL)[0]] for r in starts[0] if job.marks is not None]

    def write_line(number: int, first: int, vector: Array) -> None:
        memory.lines[number][line, pl.ds(row + first, PANEL)] = vector

    def write_sums(piece: Piece, panels: list[Ref]) -> None:
        place = divided(turn.of_span * tiling.height + row - span.row + piece[0], PANEL)[0]
        for ref, position in zip(memory.sums, job.summed, strict=True):
            ref[place, pl.ds(column + piece[1], PANEL)] = column_sums(panels[position])

    def emit(compute: Callable[[Piece, dict[Term, Array]], Sequence[Array]]) -> None:
        def with_values(piece: Piece, whole: list[Array]) -> Sequence[Array]:
            arrays = zip(block.names, [*(at(piece) for at in small), *whole], strict=True)
            return compute(piece, {n: x != 0 if n.dtype == BOOL else x.astype(n.dtype) for n, x in arrays})

        staging.emit(stage, with_values, write_sums)

    products = []
    if job.rounding:
        tile = 2 * (lax.axis_index("block") + turn.number * block.stride) + lax.axis_index(PAIR)
        tiles = 2 * len(job.spans.table) * block.across
        round_share(job.rounding._replace(masters=memory.masters), memory.rounded, tile, tiles)
    if block.loop:
        ring.wait_for_turn(block.loop, warpgroup, turn.number == 0)
        products = ring.multiply(block.loop, span, warpgroup, turn.before, turn.is_last, trimmed=job.trimmed)
    read = read_lines, memory.direct, marks
    epilogue(Tile(row, column, span.end, products, tiling.woven, width, *read, write_line, emit))


def _read(ref: Ref, corner: tuple[Array, Array], starts: Sequence[range]) -> Callable[[Piece], Array]:
    """Load a tile's part of a number or a vector. The function spreads that over a piece."""
    if ref.shape == (1, 1):
        return functools.partial(lambda number, _: number, ref[0, 0])
    axis = int(ref.shape[1] > 1)

    def part(start: int) -> Array:
        along = pl.ds(corner[axis] + start, PANEL)
        return load(ref.at[0, along] if axis else ref.at[along, 0], axis)

    parts = {start: part(start) for start in starts[axis]}
    return lambda piece: spread(parts[piece[axis]], axis, SHAPE)
