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
from .registers import Ref, aligned, divided, each_of, kernel_call, mg, pl, tiled_buffers, when

# Of a weight as it is stored. 128 bytes are what the memory and the copy engine like to read in a row.
_TILE = (64, 128)
_TILE_BYTES = _TILE[0] * _TILE[1]
# While one block of a multiprocessor waits, the other widens. They share its memory.
_BLOCKS_EACH, _RING_BYTES = 2, 72 << 10
_MOST_SPLITS = 16
# About what the memory delivers between the end of one launch and the first read of the next.
_AHEAD_BYTES = 8 << 20
EARLY, PDL = 0, True


class _Strips(NamedTuple):
    """How the blocks of one launch share its weights, which differ only in their columns and layers."""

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
    def count(self) -> int:
        return sum(weight.columns for weight in self.weights) // self.width

    @property
    def splits(self) -> int:
        """Of each strip, to give every multiprocessor work. Their fp32 sums stay smaller than the weights."""
        inner, wanted = self.weights[0].inner, _BLOCKS_EACH * hopper.multiprocessors() // self.count
        return max(1, min(wanted, inner // self.depth, inner // (4 * self.rows), _MOST_SPLITS))

    @property
    def blocks(self) -> int:
        return self.splits * self.count

    def share(self, block: Array) -> tuple[Array, Array, Array, Array]:
        """A block's part and strip, and the tiles of the strip at which that part starts and stops."""
        part, strip = divided(block, self.count)
        tiles = self.weights[0].inner // self.depth
        start, stop = (divided((part + i) * tiles, self.splits)[0] for i in (0, 1))
        return part, strip, start, stop

    def with_tiles(self, refs: Sequence[Ref], layer: Any, strip: Array, use: Callable[[Any], None]) -> None:
        """`use(tile_at)`, where that gives the tiles of a strip. Only a branch can choose between refs."""

        def tile_at(ref: Ref, weight: Weight, own: Array, step: Array) -> Ref:
            down, across = (own, step) if weight.transposed else (step, own)
            last = ref.shape[0] // weight.shape[0] - 1
            top = (jnp.clip(layer, 0, last) if weight.layer is None else weight.layer) * weight.shape[0]
            return ref.at[pl.ds(top + down * _TILE[0], _TILE[0]), pl.ds(across * _TILE[1], _TILE[1])]

        first = 0
        for ref, weight in zip(refs, self.weights, strict=True):
            own, count = strip - first, weight.columns // self.width
            holds = len(refs) == 1 or (own >= 0) & (own < count)
            when(holds)(functools.partial(use, functools.partial(tile_at, ref, weight, own)))
            first += count


def partial_products(
    weights: Sequence[Weight],
    ahead: Sequence[Weight],
    x: Array,
    arrays: Sequence[Array],
    layer: Sequence[Array],
) -> Array:
    """[parts, rows, all the weights' columns] in fp32, whose sum over the parts is the product.

    `arrays` hold the weights, and then those `ahead`, of which the start is fetched into the GPU's cache.
    `layer` holds the number of the layer, if a weight needs one.
    """
    padded = aligned(x, 8, 1)
    rows = len(padded)
    strips, later = _Strips(weights, rows), _Strips(ahead, rows)
    slots = _RING_BYTES // (_TILE_BYTES + 2 * rows * strips.depth)
    matrices = [a.reshape(-1, w.shape[1]) for a, w in zip(arrays, (*weights, *ahead), strict=True)]

    def kernel(x_ref: Ref, given: Sequence[Ref], layers: Sequence[Ref], out: Ref, **shared: Ref) -> None:
        if PDL and not hopper.INTERPRET:
            mg.griddepcontrol_wait()  # With this, a block may start before the kernel ahead of it has ended.
        block, at = lax.axis_index("block"), layers[0][0] if layers else None
        part, strip, start, stop = strips.share(block)

        def fill(step: Array) -> None:
            slot = divided(step - start, slots)[1]
            arrived, terms = shared["filled"].at[slot], pl.ds(step * strips.depth, strips.depth)

            def copy(tile_at: Any) -> None:
                mg.copy_gmem_to_smem(tile_at(step), shared["stored"].at[slot], arrived)

            strips.with_tiles(given[: len(weights)], at, strip, copy)
            mg.copy_gmem_to_smem(x_ref.at[:, terms], shared["inputs"].at[slot], arrived)

        def fetch() -> None:
            if ahead:
                _fetch_ahead(later, given[len(weights) :], at, block, strips.blocks)

        def multiply(total: Ref) -> Array:
            @each_of(start, stop)
            def _(step: Array) -> None:
                slot, wide = divided(step - start, slots)[1], shared["widened"].at[step & 1]
                if EARLY:
                    when(step == jnp.maximum(start, stop - EARLY))(fetch)
                mg.barrier_wait(shared["filled"].at[slot])
                wide[...] = _widened(shared["stored"].at[slot], x.dtype)
                # Past these two, every warp is done with the last step's slot and its half of `widened`.
                mg.wgmma_wait(0)
                mg.commit_smem()
                when((step > start) & (step + slots <= stop))(lambda: fill(step + slots - 1))
                left = wide if weights[0].transposed else wide.transpose((1, 0))
                mg.wgmma(total, left, shared["inputs"].at[slot].transpose((1, 0)))

            result: Array = total[...]
            return result

        each_of(start, jnp.minimum(start + slots, stop))(fill)
        sums = pl.run_scoped(multiply, mg.ACC((strips.width, rows), FLOAT))
        if not EARLY:
            fetch()
        target = out.at[part, :, pl.ds(strip * strips.width, strips.width)]
        mosaic_store(target.transpose((1, 0)), mg.layout_cast(sums, mg.Layout.WGMMA_TRANSPOSED))

    def body(x_ref: Ref, *refs: Ref, **shared: Ref) -> None:
        kernel(x_ref, refs[: len(arrays)], refs[len(arrays) : -1], refs[-1], **shared)

    parts: Array = kernel_call(
        body,
        out_type=jax.ShapeDtypeStruct((strips.splits, rows, strips.count * strips.width), FLOAT),
        scratch_types={
            "stored": tiled_buffers((slots, *_TILE), arrays[0].dtype),
            "widened": tiled_buffers((2, *_TILE), x.dtype),
            "inputs": tiled_buffers((slots, rows, strips.depth), x.dtype),
            "filled": mg.Barrier(num_arrivals=2, num_barriers=slots),
        },
        grid=(strips.blocks,),
        grid_names=("block",),
        kernel_name="thin_matmul",
        interpret=hopper.INTERPRET,
        compiler_params=mg.CompilerParams(
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            lowering_semantics=mg.LoweringSemantics.Lane,
        ),
    )(padded, *matrices, *(number.reshape(1) for number in layer))
    return parts[:, : len(x)]


def _widened(tile: Ref, dtype: Any) -> Array:
    stored: Array = mosaic_load(tile, mg.Layout.WGMMA_UPCAST_2X, optimized=True)
    return (stored if dtype == np.float16 else stored.astype(FLOAT)).astype(dtype)


def _fetch_ahead(later: _Strips, refs: Sequence[Ref], layer: Any, block: Array, blocks: int) -> None:
    """The first tiles of every block of the next launch, as the slowest of those sets its time."""
    if hopper.INTERPRET:
        return
    count = max(1, _AHEAD_BYTES // (_TILE_BYTES * later.blocks))

    @each_of(0, divided(later.blocks - block + blocks - 1, blocks)[0])
    def _(turn: Array) -> None:
        _, strip, start, stop = later.share(block + turn * blocks)

        def fetch(tile_at: Any) -> None:
            each_of(start, jnp.minimum(start + count, stop))(lambda step: mg.async_prefetch(tile_at(step)))

        later.with_tiles(refs, layer, strip, fetch)
