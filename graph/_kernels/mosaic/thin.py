"""A few rows times FP8 weights, whose time is that of reading the weights.

Each block streams a strip of one weight through a ring in shared memory, widens it to half, and multiplies
it. The weight is the matrix units' left operand, as only the right one may be as narrow as eight.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._compat import mosaic_load, mosaic_store
from .. import hopper
from ..terms import FLOAT
from ..thin import Weight
from .registers import (
    MATRIX,
    PANEL,
    VECTORS,
    Ref,
    aligned,
    divided,
    each_of,
    kernel_call,
    mg,
    pl,
    tiled_buffers,
    when,
)

# Of a weight as it is stored. 128 bytes are what the memory and the copy engine like to read in a row.
_TILE = (64, 128)
_TILE_BYTES = _TILE[0] * _TILE[1]
# While one block of a multiprocessor waits, the other widens. They share its memory.
_BLOCKS_EACH, _RING_BYTES = 2, 72 << 10
# These keep the memory busy. More would only lengthen its queue, in which all other reads wait too.
_MOST_SLOTS = 4
_MOST_SPLITS = 16
# The memory delivers these between two launches. More would slow down the small kernels that run there.
_AHEAD_BYTES = 4 << 20
# A row's squares are summed in so many pieces, which makes eight rows as tall as a tile in registers.
_PIECES = PANEL // 8


class _Strips(NamedTuple):
    """How the blocks of one launch share its weights, which differ only in their columns and places."""

    weights: Sequence[Weight]
    rows: int

    @property
    def depth(self) -> int:
        """How many terms a tile adds to each sum."""
        return _TILE[self.weights[0].transposed]

    @property
    def width(self) -> int:
        return _TILE_BYTES // self.depth

    @property
    def number(self) -> int:
        return sum(weight.columns for weight in self.weights) // self.width

    @property
    def splits(self) -> int:
        """Of each strip, to give every multiprocessor work. Their fp32 sums stay smaller than the weights."""
        inner, wanted = self.weights[0].inner, _BLOCKS_EACH * hopper.multiprocessors() // self.number
        return max(1, min(wanted, inner // self.depth, inner // (4 * self.rows), _MOST_SPLITS))

    @property
    def blocks(self) -> int:
        return self.splits * self.number

    def share(self, block: Array) -> tuple[Array, Array, Array, Array]:
        """A block's part and strip, and the tiles of the strip at which that part starts and stops."""
        part, strip = divided(block, self.number)
        tiles = self.weights[0].inner // self.depth
        start, stop = (divided((part + i) * tiles, self.splits)[0] for i in (0, 1))
        return part, strip, start, stop

    def tops(self, stored: Sequence[Sequence[Ref]]) -> list[tuple[Ref, Any]]:
        """Each weight's array, and the row at which it starts there. A place is clamped, as in JAX."""
        found = []
        for weight, (array, *place) in zip(self.weights, stored, strict=True):
            height = weight.shape[0]
            found.append(
                (array, jnp.clip(place[0][0], 0, array.shape[0] // height - 1) * height if place else 0)
            )
        return found

    def with_tiles(self, tops: Sequence[tuple[Ref, Any]], strip: Array, use: Callable[[Any], None]) -> None:
        """`use(tile_at)`, where that gives the tiles of a strip. Only a branch can choose between refs."""

        def tile_at(array: Ref, top: Any, own: Array, step: Array) -> Ref:
            down, across = (own, step) if self.weights[0].transposed else (step, own)
            return array.at[pl.ds(top + down * _TILE[0], _TILE[0]), pl.ds(across * _TILE[1], _TILE[1])]

        first = 0
        for (array, top), weight in zip(tops, self.weights, strict=True):
            own, count = strip - first, weight.columns // self.width
            holds = len(tops) == 1 or (own >= 0) & (own < count)
            when(holds)(functools.partial(use, functools.partial(tile_at, array, top, own)))
            first += count


class _Memory(NamedTuple):
    """The launch's operands, and in the kernel their refs."""

    x: Any
    squared: Sequence[Any]
    weights: Sequence[Sequence[Any]]
    ahead: Sequence[Sequence[Any]]


def partial_sums(
    weights: Sequence[Weight],
    ahead: Sequence[Weight],
    inputs: Sequence[Array],
    stored: Sequence[Sequence[Array]],
) -> list[list[Array]]:
    """The fp32 parts of the [rows, all columns] products, and of a second input's [rows, 1] sums of squares.

    `stored` has each weight's array and any place in it, and then the same for the weights `ahead`, whose
    start is fetched into the GPU's cache.
    """
    x, *squared = (aligned(array, 8, 1) for array in inputs)
    strips = _Strips(weights, len(x))
    slots = min(_MOST_SLOTS, _RING_BYTES // (_TILE_BYTES + 2 * len(x) * strips.depth))
    matrices = [
        [array.reshape(-1, weight.shape[1]), *(number.reshape(1) for number in place)]
        for weight, (array, *place) in zip((*weights, *ahead), stored, strict=True)
    ]
    pieces = [array.reshape(len(x) * _PIECES, -1) for array in squared]
    operands, structure = jax.tree.flatten(
        _Memory(x, pieces, matrices[: len(weights)], matrices[len(weights) :])
    )

    def kernel(*refs: Ref, **shared: Ref) -> None:
        memory = jax.tree.unflatten(structure, refs[: len(operands)])
        if not hopper.INTERPRET:
            mg.griddepcontrol_wait()  # With this, a block may start before the kernel ahead of it has ended.
        block, (products, *squares) = lax.axis_index("block"), refs[len(operands) :]
        run = functools.partial(_multiply, strips, _Strips(ahead, len(x)), memory, products, block, **shared)
        when(not squared or block < strips.blocks)(run)
        if squared:
            when(block >= strips.blocks)(
                lambda: _sum_squares(memory.squared[0], squares[0], block - strips.blocks)
            )

    shapes = [(strips.splits, len(x), strips.number * strips.width), *[(len(x) * _PIECES,)] * len(squared)]
    products, *squares = kernel_call(
        kernel,
        out_type=[jax.ShapeDtypeStruct(shape, FLOAT) for shape in shapes],
        scratch_types={
            "stored": tiled_buffers((slots, *_TILE), stored[0][0].dtype),
            "widened": tiled_buffers((2, *_TILE), x.dtype),
            "inputs": tiled_buffers((slots, len(x), strips.depth), x.dtype),
            "filled": mg.Barrier(num_arrivals=2, num_barriers=slots),
        },
        grid=(strips.blocks + len(squared) * len(x) // 8,),
        grid_names=("block",),
        kernel_name="thin_matmul",
        interpret=hopper.INTERPRET,
        compiler_params=mg.CompilerParams(
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            lowering_semantics=mg.LoweringSemantics.Lane,
        ),
    )(*operands)
    rows = len(inputs[0])
    return [
        [products[part, :rows] for part in range(strips.splits)],
        *([sums.reshape(-1, _PIECES)[:rows, i : i + 1] for i in range(_PIECES)] for sums in squares),
    ]


def _multiply(
    strips: _Strips,
    later: _Strips,
    memory: _Memory,
    products: Ref,
    block: Array,
    *,
    stored: Ref,
    widened: Ref,
    inputs: Ref,
    filled: Ref,
) -> None:
    """A block's part of one strip, times the rows."""
    tops, later_tops = strips.tops(memory.weights), later.tops(memory.ahead)
    (part, strip, start, stop), slots = strips.share(block), stored.shape[0]

    def fill(step: Array) -> None:
        slot, terms = divided(step - start, slots)[1], pl.ds(step * strips.depth, strips.depth)

        def copy(tile_at: Any) -> None:
            mg.copy_gmem_to_smem(tile_at(step), stored.at[slot], filled.at[slot])

        strips.with_tiles(tops, strip, copy)
        mg.copy_gmem_to_smem(memory.x.at[:, terms], inputs.at[slot], filled.at[slot])

    def multiply(total: Ref) -> Array:
        @each_of(start, stop)
        def _(step: Array) -> None:
            slot, wide = divided(step - start, slots)[1], widened.at[step & 1]
            mg.barrier_wait(filled.at[slot])
            wide[...] = _widened(stored.at[slot], wide.dtype)
            # Past these two, every warp is done with the last step's slot and its half of `widened`.
            mg.wgmma_wait(0)
            mg.commit_smem()
            when((step > start) & (step + slots <= stop))(lambda: fill(step + slots - 1))
            left = wide if strips.weights[0].transposed else wide.transpose((1, 0))
            mg.wgmma(total, left, inputs.at[slot].transpose((1, 0)))

        result: Array = total[...]
        return result

    each_of(start, jnp.minimum(start + slots, stop))(fill)
    sums = pl.run_scoped(multiply, mg.ACC((strips.width, strips.rows), FLOAT))
    target = products.at[part, :, pl.ds(strip * strips.width, strips.width)]
    mosaic_store(target.transpose((1, 0)), mg.layout_cast(sums, mg.Layout.WGMMA_TRANSPOSED))
    if memory.ahead and not hopper.INTERPRET:  # The interpreter has no cache.
        _fetch_ahead(later, later_tops, block, strips.blocks)


def _sum_squares(pieces: Ref, sums: Ref, block: Array) -> None:
    """Of eight rows, in a block of its own: one that also had a strip would finish last."""
    rows, length = pl.ds(block * PANEL, PANEL), pieces.shape[1]
    chunk = max(n for n in range(16, 2 * PANEL + 1, 16) if length % n == 0)

    def add(i: Array, total: Array) -> Array:
        x: Array = mosaic_load(pieces.at[rows, pl.ds(i * chunk, chunk)], MATRIX).astype(FLOAT)
        return total + (x * x).sum(1)

    zeros = mg.layout_cast(jnp.zeros(PANEL, FLOAT), VECTORS[0])
    mosaic_store(sums.at[rows], lax.fori_loop(0, length // chunk, add, zeros))


def _widened(tile: Ref, dtype: Any) -> Array:
    """The GPU converts FP8 only to fp16, so bf16 is two more steps away."""
    stored: Array = mosaic_load(tile, MATRIX, optimized=True)
    return (stored if dtype == np.float16 else stored.astype(FLOAT)).astype(dtype)


def _fetch_ahead(later: _Strips, tops: Sequence[tuple[Ref, Any]], block: Array, blocks: int) -> None:
    """The first tiles of every block of the next launch, as the slowest of those sets its time."""
    count = max(1, _AHEAD_BYTES // (_TILE_BYTES * later.blocks))

    @each_of(0, divided(later.blocks - block + blocks - 1, blocks)[0])
    def _(turn: Array) -> None:
        _, strip, start, stop = later.share(block + turn * blocks)

        def fetch(tile_at: Any) -> None:
            each_of(start, jnp.minimum(start + count, stop))(lambda step: mg.async_prefetch(tile_at(step)))

        later.with_tiles(tops, strip, fetch)
