"""One pass that computes terms of bf16 matrices, rounds them to FP8, and writes each also transposed."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._compat import mosaic_load
from .. import hopper
from ..products import PRODUCTS
from ..quantising import STACK, TILE, Quantising, peak_bits, scale_for
from ..terms import FLOAT, Term
from .job import SHAPE
from .registers import (
    MATRIX,
    PANEL,
    Ref,
    column_sums,
    divided,
    each_of,
    evaluated,
    in_place,
    kernel_call,
    load,
    mg,
    needs_exact_math,
    pl,
    spread,
    tiled_buffers,
)

# Of a launch that may have nothing to do, the thread blocks on each multiprocessor.
_RESIDENT = 3


class _Memory(NamedTuple):
    """The kernel's operands and then its results: as arrays or their types, and inside it as refs."""

    whole: list[Any]
    small: list[Any]
    peaks: list[Any]
    earlier_peaks: list[Any]
    layouts: list[Any]
    sums: list[Any]  # Of each panel's rows.
    found: list[Any]  # The peak of each tile.


class _Scratch(NamedTuple):
    tiles: list[Ref]
    rounded: list[Ref]  # As it lies, and turned.
    loaded: Ref


def both_layouts(
    job: Quantising, values: Mapping[Term, Array], peaks: Sequence[Array], earlier: Sequence[Array] = ()
) -> list[Array]:
    """As `quantising.in_both_layouts`, for matrices that whole tiles cover."""
    whole = {name: x for name, x in values.items() if x.dtype != FLOAT}
    small = {name: x for name, x in values.items() if name not in whole}
    rows, *_, columns = next(iter(whole.values())).shape
    names = [part for name in whole for part in (PRODUCTS if name == STACK else (name,))]
    # A thread block has one tile, so several must fit on a multiprocessor to keep its memory busy.
    height = TILE if len(names) == 1 else PANEL
    total = rows // height * (columns // TILE)
    # Starting a thread block for each tile would take long, even if all ended at once.
    blocks = min(total, _RESIDENT * hopper.multiprocessors()) if earlier else total
    two = (2,) * job.stacks
    layouts = [jax.ShapeDtypeStruct(x, job.dtype) for x in ((rows, *two, columns), (*two, columns, rows))]
    given = _Memory(
        whole=[*whole.values()],
        small=[*small.values()],
        peaks=[x.reshape(1) for x in peaks],
        earlier_peaks=[x.reshape(1) for x in earlier[: len(peaks)]],
        layouts=[layouts] * len(peaks),
        sums=[jax.ShapeDtypeStruct((rows // PANEL, columns), FLOAT)] * len(job.summed),
        found=[jax.ShapeDtypeStruct((total,), FLOAT)] * (len(peaks) * job.finds_peaks),
    )
    operands, (types, results) = jax.tree.leaves(given[:4]), jax.tree.flatten(given[4:])

    def kernel(*refs: Ref, **scratch: Any) -> None:
        memory, block = jax.tree.unflatten(jax.tree.structure(given), refs), lax.axis_index("block")
        do = functools.partial(_tile, job, [*names, *small], memory, _Scratch(**scratch))
        if earlier:
            share = divided(total - block + (blocks - 1), blocks)[0]
            turns = lax.select(_is_stale(job, memory), share, np.int32(0))
            each_of(0, turns)(lambda turn: do(block + turn * blocks))
        else:
            do(block)

    call = kernel_call(
        kernel,
        out_type=[] if earlier else types,
        scratch_types={
            "tiles": [tiled_buffers((height, TILE), jnp.bfloat16)] * len(names),
            "rounded": [tiled_buffers(shape, job.dtype) for shape in ((height, TILE), (TILE, height))],
            "loaded": mg.Barrier(num_arrivals=len(names)),
        },
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="quantise_again" if earlier else "quantise",
        interpret=hopper.INTERPRET,
        compiler_params=mg.CompilerParams(
            approx_math=not needs_exact_math(*job.staged),
            unsafe_no_auto_barriers=True,  # `commit_smem` comes before a thread reads what another stored.
            reduction_scratch_bytes=256 * job.finds_peaks,
            lowering_semantics=mg.LoweringSemantics.Lane,
        ),
    )
    if earlier:
        arrays = (x.reshape(like.shape) for x, like in zip(earlier[len(peaks) :], types, strict=True))
        return in_place(functools.partial(call, *operands), *arrays)
    rounded, sums, found = jax.tree.unflatten(results, call(*operands))
    return [*jax.tree.leaves(rounded), *(x.sum(0) for x in sums), *map(peak_bits, found)]


def _is_stale(job: Quantising, memory: _Memory) -> Array:
    new, old = ([scale_for(x[0], job.dtype) for x in xs] for xs in (memory.peaks, memory.earlier_peaks))
    return functools.reduce(jnp.logical_or, map(jnp.not_equal, new, old))


def _tile(job: Quantising, names: Sequence[Term], memory: _Memory, scratch: _Scratch, index: Array) -> None:
    """The `names` are those of the tiles, and then those of the small values."""
    tiles, height = scratch.tiles, scratch.tiles[0].shape[0]
    down, across = divided(index, memory.whole[0].shape[-1] // TILE)
    place = pl.ds(down * height, height), pl.ds(across * TILE, TILE)
    sources = [part for x in memory.whole for part in ((x.at[:, 0], x.at[:, 1]) if x.ndim == 3 else (x,))]
    for source, tile in zip(sources, tiles, strict=True):
        mg.copy_gmem_to_smem(source.at[place], tile, scratch.loaded)
    # Working out the scales here saves a launch.
    factors = [1 / scale_for(peak[0], job.dtype) for peak in memory.peaks] * (1 + job.stacks)
    mg.barrier_wait(scratch.loaded)

    pieces = [(row, column) for column in range(0, TILE, PANEL) for row in range(0, height, PANEL)]
    if job.staged != names:  # The terms take the places of the tiles that they are computed from.
        for row, column in pieces:
            panels = [tile.at[pl.ds(row, PANEL), pl.ds(column, PANEL)] for tile in tiles]
            values = [panel[...].astype(FLOAT) for panel in panels]
            values += [_spread(x, across * TILE + column) for x in memory.small]
            known, exact = dict(zip(names, values, strict=True)), needs_exact_math(*job.staged)
            for panel, x in zip(panels, evaluated(job.staged, known, SHAPE, exact=exact), strict=False):
                panel[...] = x.astype(panel.dtype)
        mg.commit_smem()

    results, row_peaks = memory.layouts, list[list[Array]]()
    if job.stacks:
        results = [(plain.at[:, i], turned.at[i]) for plain, turned in results for i in (0, 1)]
    for tile, factor, (plain, turned) in zip(tiles, factors, results, strict=False):
        if row_peaks:
            mg.wait_smem_to_gmem(0, wait_read_only=True)
        row_peaks.append(_round(tile, factor, *scratch.rounded, finds_peaks=job.finds_peaks))
        mg.commit_smem()
        mg.copy_smem_to_gmem(scratch.rounded[0], plain.at[place])
        mg.copy_smem_to_gmem(scratch.rounded[1], turned.at[place[::-1]])
    for i, ref in enumerate(memory.found):
        own = [*row_peaks[0], *row_peaks[1]] if job.stacks else row_peaks[i]
        ref[index] = jnp.maximum(functools.reduce(jnp.maximum, own).max(), memory.peaks[i][0])
    for term, ref in zip(job.summed, memory.sums, strict=True):
        for row, column in pieces:
            panel = tiles[job.staged.index(term)].at[pl.ds(row, PANEL), pl.ds(column, PANEL)]
            line = down * (height // PANEL) + row // PANEL
            ref[line, pl.ds(across * TILE + column, PANEL)] = column_sums(panel)
    mg.wait_smem_to_gmem(0, wait_read_only=not hopper.INTERPRET)


def _spread(ref: Ref, column: Array) -> Array:
    """A number, or a panel's part of a vector along the columns."""
    return ref[0, 0] if ref.shape[1] == 1 else spread(load(ref.at[0, pl.ds(column, PANEL)], 1), 1, SHAPE)


def _round(tile: Ref, factor: Array, plain: Ref, turned: Ref, *, finds_peaks: bool) -> list[Array]:
    """If it `finds_peaks`, it gives those of each panel's rows."""
    peaks = []
    for part in (pl.ds(start, PANEL) for start in range(0, tile.shape[0], PANEL)):
        x = tile[part].astype(FLOAT)
        plain[part] = (x * factor).astype(plain.dtype)
        peaks += [jnp.abs(x).max(1)] if finds_peaks else []
    # The hardware transposes only 16-bit numbers, so these are read again and rounded after that.
    for part in (pl.ds(start, PANEL) for start in range(0, TILE, PANEL)):
        view = tile.at[:, part].transpose((1, 0))
        x = mg.layout_cast(mosaic_load(view, mg.Layout.WGMMA_TRANSPOSED, optimized=True), MATRIX)
        turned[part] = (x.astype(FLOAT) * factor).astype(turned.dtype)
    return peaks
