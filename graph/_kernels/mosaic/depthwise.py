"""A depthwise convolution of [batch, height, width, channels] with stride 1, and its weight's gradient.

Each channel has a filter of its own, so the matrix units are no help and the cost is in multiply-adds. A
thread takes one channel of one image and walks down a strip a few columns wide. It keeps the taps and a
window of rows in registers, so that a number that it loads feeds dozens of multiply-adds. The copy engine
brings the strip in chunks of a few rows, and reads zeros beyond the image, which is the padding.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import hopper
from ..convolution import LANES
from ..terms import FLOAT
from .registers import Ref, either, kernel_call, mg, pl, when

Pair = tuple[int, int]
Row = list[Array]  # A vector for each column, with an element for each thread.

Carry = TypeVar("Carry")

_THREADS = 128
_MULTIPROCESSORS = 132
_INSTRUCTIONS_A_STEP = 32  # Of loops, barriers and copies.
# For the taps, the window and a row. The first lets three thread blocks share a multiprocessor.
_REGISTERS = (128, 184)
_WIDEST_STRIP = 16


class Tiling(NamedTuple):
    channels: int  # Of a thread block. The rest of its threads take further images.
    strip: int
    rows: int  # Of a chunk.
    stages: int = 2  # How many chunks are in shared memory.

    @property
    def lanes(self) -> Pair:
        return _THREADS // self.channels, self.channels

    def grid(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """How many groups of images, strips and groups of channels cover an array."""
        return (
            pl.cdiv(shape[0], self.lanes[0]),
            pl.cdiv(shape[2], self.strip),
            pl.cdiv(shape[3], self.channels),
        )


def tiling_for(shape: Sequence[int], window: Sequence[int]) -> Tiling:
    """The one that gives the busiest multiprocessor the fewest instructions, for a result of this shape."""
    height, width = window

    def work(tiling: Tiling) -> int:
        # A thread block that has a multiprocessor to itself leaves it idle about half the time.
        blocks = max(2, pl.cdiv(math.prod(tiling.grid(shape)), _MULTIPROCESSORS))
        moves = 2 * (2 * tiling.strip + width) + _INSTRUCTIONS_A_STEP
        return int(blocks * (tiling.strip * height * width + moves))

    fitting = ((most - height * width - width) // (height + 1) for most in _REGISTERS)
    widest = min(next(n for n in fitting if n >= 4), _WIDEST_STRIP)
    strips = [(n, 7 if n < 8 else 4) for n in range(1, widest + 1)]  # Long chunks, while three blocks fit.
    return min((Tiling(channels, *strip) for _, channels in LANES for strip in strips), key=work)


def convolve(
    x: Array, weight: Array, bias: Array, before: Pair, result: Any, tiling: Tiling | None = None
) -> Array:
    """With a weight [height, width, channels], and so many zeros `before` each column and row of `x`."""
    height, width, _ = weight.shape
    tiles = tiling or tiling_for(result.shape, (height, width))
    # Step t reads row t + lead, which completes row t of the result. Rows of padding need no arithmetic.
    lead, end = height - 1 - before[0], result.shape[1]
    start = min(max(-lead, 1 - height), 0)
    last_read = max(start, min(end, x.shape[1] - lead))
    chunks = range(start // tiles.rows, pl.cdiv(end, tiles.rows))
    feed = _feed(x, lead, -before[1], tiles.strip + width - 1, chunks.start * tiles.rows)

    def kernel(source: Ref, parameters: Ref, target: Ref, buffer: Ref, staged: Ref, filled: Ref) -> None:
        place = _place(tiles, result.shape)
        sweep = _start([(feed, source, buffer)], filled, place, chunks, tiles)
        *taps, offset = (parameters[place[2], i] for i in range(height * width + 1))

        def step(chunk: Array, slot: Array, reads: bool, i: Array, unfinished: list[Row]) -> list[Row]:
            sums = [*map(list, unfinished), [offset] * tiles.strip]
            row = _load(buffer, slot, i) if reads else []
            for column, above, tap in _products(len(row), height, width):
                share = lax.mul(row[column], taps[(height - 1 - above) * width + tap])
                sums[above][column - tap] = lax.add(sums[above][column - tap], share)
            for column, total in enumerate(sums[0]):
                staged[chunk & 1, :, i, column] = total.astype(staged.dtype)
            return sums[1:]

        def work(chunk: Array, slot: Array, sums: list[Row]) -> list[Row]:
            sums = _steps(functools.partial(step, chunk, slot, True), start, last_read, chunk, tiles, sums)
            sums = _steps(functools.partial(step, chunk, slot, False), last_read, end, chunk, tiles, sums)
            mg.wait_smem_to_gmem(0, wait_read_only=not hopper.INTERPRET)
            mg.commit_smem()
            done = staged.at[chunk & 1]
            part = _part(target, done, place, chunk * tiles.rows, 0, tiles)
            when(chunk >= 0)(lambda: mg.copy_smem_to_gmem(done, part))
            return sums

        sweep(work, [[offset] * tiles.strip] * (height - 1))
        mg.wait_smem_to_gmem(0, wait_read_only=not hopper.INTERPRET)

    scratch = [
        _buffer(tiles.stages, feed.columns, x.dtype, tiles),
        _buffer(2, tiles.strip, result.dtype, tiles),
        mg.Barrier(num_barriers=tiles.stages),
    ]
    lines = jnp.concatenate([weight.reshape(height * width, -1).astype(FLOAT), bias[None].astype(FLOAT)])
    run = _kernel("depthwise", kernel, result, scratch, tiles.grid(result.shape))
    return run(feed.array, _for_each_thread(lines, tiles))


def parameter_gradients(
    x: Array, cotangent: Array, window: Pair, before: Pair, tiling: Tiling | None = None
) -> tuple[Array, Array]:
    """Those of `convolve`'s weight and bias, in fp32. XLA sums the shares of the thread blocks."""
    height, width = window
    tiles = tiling or tiling_for(cotangent.shape, window)
    # Step t adds row t of the cotangent to the window, which it multiplies by row t - before of x.
    end = max(cotangent.shape[1], min(x.shape[1] + before[0], cotangent.shape[1] + height - 1))
    first_read = min(max(before[0], 0), end)
    chunks = range(pl.cdiv(end, tiles.rows))
    feeds = _feed(x, -before[0], -before[1], tiles.strip + width - 1), _feed(cotangent, 0, 0, tiles.strip)
    images, count = tiles.lanes[0], height * width + 1
    lines = pl.cdiv(count, images) * images  # So that the threads share them evenly.

    def kernel(inputs: Ref, cotangents: Ref, shares: Ref, filled: Ref) -> None:
        place = _place(tiles, cotangent.shape)
        zero = mg.layout_cast(jnp.zeros(tiles.lanes, FLOAT), mg.Layout.WG_STRIDED(tiles.lanes, vec_size=1))

        def accumulate(*buffers: Ref) -> Any:
            def multiply(slot: Array, i: Array, rows: list[Row], earlier: Row) -> Row:
                row, sums = _load(buffers[0], slot, i), list(earlier)
                for column, above, tap in _products(len(row), height, width):
                    share = lax.mul(row[column], rows[above][column - tap])
                    sums[above * width + tap] = lax.add(sums[above * width + tap], share)
                return sums

            def step(chunk: Array, slot: Array, i: Array, carry: tuple[Row, list[Row]]) -> Any:
                (*sums, total), rows = carry[0], [_load(buffers[1], slot, i), *carry[1]]
                reads = chunk * tiles.rows + i >= first_read
                sums = either(reads, functools.partial(multiply, slot, i, rows), list, sums)
                return [*sums, functools.reduce(lax.add, rows[0], total)], rows[:-1]

            def work(chunk: Array, slot: Array, carry: Any) -> Any:
                carry = _steps(functools.partial(step, chunk, slot), 0, end, chunk, tiles, carry)
                mg.commit_smem()
                return carry

            streams = list(zip(feeds, (inputs, cotangents), buffers, strict=True))
            sweep = _start(streams, filled, place, chunks, tiles)
            return sweep(work, ([zero] * count, [[zero] * tiles.strip] * (height - 1)))[0]

        def sum_over_images(buffer: Ref) -> None:
            for i in range(lines):
                buffer[:, i] = sums[i] if i < count else zero
            mg.commit_smem()
            shares[place] = functools.reduce(lax.add, (buffer[image] for image in range(images)))

        sums = pl.run_scoped(accumulate, *(_buffer(tiles.stages, f.columns, x.dtype, tiles) for f in feeds))
        pl.run_scoped(sum_over_images, mg.SMEM((images, lines, tiles.channels), FLOAT))

    grid = tiles.grid(cotangent.shape)
    result = jax.ShapeDtypeStruct((*grid, lines, tiles.channels), FLOAT)
    barriers = mg.Barrier(num_arrivals=len(feeds), num_barriers=tiles.stages)
    shares = _kernel("depthwise_parameters", kernel, result, [barriers], grid)(*(f.array for f in feeds))
    totals = shares.sum((0, 1)).swapaxes(0, 1).reshape(lines, -1)[:count, : x.shape[3]]
    return totals[:-1].reshape(height, width, -1), totals[-1]


def _products(columns: int, height: int, width: int) -> list[tuple[int, int, int]]:
    """Each (column of a loaded row, row of the window, column of the filter) that meet within the strip."""
    every = itertools.product(range(columns), range(height), range(width))
    return [(column, row, tap) for column, row, tap in every if 0 <= column - tap <= columns - width]


def _for_each_thread(lines: Array, tiling: Tiling) -> Array:
    """[lines, channels] as [groups of channels, lines, *lanes]."""
    padded = jnp.pad(lines, ((0, 0), (0, -lines.shape[1] % tiling.channels)))
    groups = padded.reshape(len(lines), -1, 1, tiling.channels).swapaxes(0, 1)
    return jnp.broadcast_to(groups, (*groups.shape[:2], *tiling.lanes))


class _Feed(NamedTuple):
    """Step t of the strip that starts at column c reads so many `columns` from (t + row, c + column) on."""

    array: Array
    row: int
    column: int
    columns: int


def _feed(x: Array, row: int, column: int, columns: int, first_step: int = 0) -> _Feed:
    if not hopper.INTERPRET:
        return _Feed(x, row, column, columns)
    # The interpreter reads zeros only past an array's end, and wraps a negative index round.
    top, left = max(0, -row - first_step), max(0, -column)
    return _Feed(jnp.pad(x, ((0, 0), (top, 0), (left, 0), (0, 0))), row + top, column + left, columns)


def _buffer(slots: int, columns: int, dtype: Any, tiling: Tiling) -> Any:
    return mg.SMEM((slots, tiling.lanes[0], tiling.rows, columns, tiling.channels), dtype)


def _load(buffer: Ref, slot: Array, row: Array) -> Row:
    return [buffer[slot, :, row, column].astype(FLOAT) for column in range(buffer.shape[3])]


def _place(tiling: Tiling, shape: Sequence[int]) -> tuple[Array, Array, Array]:
    """In the tiling's grid. Blocks that run together read neighbouring memory."""
    _, strips, groups = tiling.grid(shape)
    block = lax.axis_index("block")
    return lax.div(block, groups * strips), lax.rem(lax.div(block, groups), strips), lax.rem(block, groups)


def _part(ref: Ref, slot: Ref, place: Sequence[Array], row: Array, column: int, tiling: Tiling) -> Ref:
    """What a slot in shared memory holds of an array."""
    starts = place[0] * tiling.lanes[0], row, place[1] * tiling.strip + column, place[2] * tiling.channels
    return ref.at[tuple(map(pl.ds, starts, slot.shape))]


def _start(
    streams: Sequence[tuple[_Feed, Ref, Ref]], filled: Ref, place: Any, chunks: range, tiling: Tiling
) -> Callable[[Callable[[Array, Array, Any], Any], Any], Any]:
    """Start to copy each feed from its array into its buffer.

    The result folds `work(chunk, slot, carry)` over the chunks. That must call `commit_smem` once it has read
    the slot, which is then filled again.
    """

    def slot_of(chunk: Array) -> Array:
        return lax.rem(chunk - chunks.start, tiling.stages)

    def fill(chunk: Array) -> None:
        slot = slot_of(chunk)
        for feed, source, buffer in streams:
            part = _part(source, buffer.at[slot], place, chunk * tiling.rows + feed.row, feed.column, tiling)
            mg.copy_gmem_to_smem(part, buffer.at[slot], filled.at[slot])

    def visit(work: Callable[[Array, Array, Any], Any], chunk: Array, carry: Any) -> Any:
        mg.barrier_wait(filled.at[slot_of(chunk)])
        carry = work(chunk, slot_of(chunk), carry)
        when(chunk + tiling.stages < chunks.stop)(lambda: fill(chunk + tiling.stages))
        return carry

    first, stop = jnp.int32(chunks.start), jnp.int32(chunks.stop)
    pl.loop(first, jnp.minimum(first + tiling.stages, stop))(fill)
    return lambda work, carry: lax.fori_loop(first, stop, functools.partial(visit, work), carry)


def _steps(
    step: Callable[[Array, Carry], Carry], start: int, stop: int, chunk: Array, tiling: Tiling, carry: Carry
) -> Carry:
    """Fold `step(row of the chunk, carry)` over those steps from `start` to `stop` that lie in a chunk."""
    if start >= stop:
        return carry
    first, last = (jnp.minimum(jnp.maximum(t - chunk * tiling.rows, 0), tiling.rows) for t in (start, stop))
    result: Carry = lax.fori_loop(first, last, step, carry)
    return result


def _kernel(
    name: str, body: Callable[..., None], result: Any, scratch: Sequence[Any], grid: tuple[int, int, int]
) -> Callable[..., Array]:
    return kernel_call(
        body,
        out_type=result,
        scratch_types=scratch,
        grid=(math.prod(grid),),
        grid_names=("block",),
        kernel_name=name,
        interpret=hopper.INTERPRET,
        compiler_params=mg.CompilerParams(
            unsafe_no_auto_barriers=True,  # Between two barriers, a thread touches only its own elements.
            reduction_scratch_bytes=0,
            lowering_semantics=mg.LoweringSemantics.Lane,
        ),
    )
