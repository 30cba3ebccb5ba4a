"""One pass that computes terms of bf16 matrices, rounds them to FP8, and writes each also transposed."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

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


def both_layouts(
    job: Quantising, values: Mapping[Term, Array], peaks: Sequence[Array], earlier: Sequence[Array] = ()
) -> list[Array]:
    """As `quantising.in_both_layouts`, for matrices that whole tiles cover."""
    whole = {name: x for name, x in values.items() if x.dtype != FLOAT}
    small = {name: x for name, x in values.items() if name not in whole}
    (rows, *_, columns), half = next((x.shape, x.dtype) for x in whole.values())
    names = [part for name in whole for part in (PRODUCTS if name == STACK else (name,))]
    # A thread block has one tile, so several must fit on a multiprocessor to keep its memory busy.
    height = TILE if len(names) == 1 else PANEL
    total = rows // height * (columns // TILE)
    blocks = min(total, _RESIDENT * hopper.multiprocessors()) if earlier else total
    exact = needs_exact_math(*job.staged)
    inputs = (
        [*whole.values()],
        [*small.values()],
        *([x.reshape(1) for x in xs] for xs in (peaks, earlier[: len(peaks)])),
    )
    two = (2,) * job.stacks
    layouts = [jax.ShapeDtypeStruct(x, job.dtype) for x in ((rows, *two, columns), (*two, columns, rows))]
    outputs = (
        [layouts] * len(peaks),
        [jax.ShapeDtypeStruct((rows // PANEL, columns), FLOAT)] * len(job.summed),
        [jax.ShapeDtypeStruct((total,), FLOAT)] * (len(peaks) * job.finds_peaks),
    )
    arrays, structure = jax.tree.flatten((*inputs, *outputs))
    count = len(jax.tree.leaves(inputs))

    def round_tile(
        refs: Sequence[Ref], index: Array, tiles: list[Ref], rounded: list[Ref], loaded: Ref
    ) -> None:
        sources, vectors, numbers, _, results, sums, found = jax.tree.unflatten(structure, refs)
        sources = [part for x in sources for part in ((x.at[:, 0], x.at[:, 1]) if x.ndim == 3 else (x,))]
        if job.stacks:
            results = [(plain.at[:, i], turned.at[i]) for plain, turned in results for i in (0, 1)]
        down, across = divided(index, columns // TILE)
        place = pl.ds(down * height, height), pl.ds(across * TILE, TILE)
        for source, tile in zip(sources, tiles, strict=True):
            mg.copy_gmem_to_smem(source.at[place], tile, loaded)
        # Working out the scales here saves a launch.
        factors = [1 / scale_for(number[0], job.dtype) for number in numbers] * (1 + job.stacks)
        mg.barrier_wait(loaded)

        pieces = [(row, column) for column in range(0, TILE, PANEL) for row in range(0, height, PANEL)]
        if job.staged != names:  # The terms take the places of the tiles that they are computed from.
            for row, column in pieces:
                panels = [tile.at[pl.ds(row, PANEL), pl.ds(column, PANEL)] for tile in tiles]
                known = {name: panel[...].astype(FLOAT) for name, panel in zip(names, panels, strict=True)}
                known.update(zip(small, (_spread(x, across * TILE + column) for x in vectors), strict=True))
                for panel, x in zip(panels, evaluated(job.staged, known, SHAPE, exact=exact), strict=False):
                    panel[...] = x.astype(half)
            mg.commit_smem()

        row_peaks = []
        for number, (tile, factor, (plain, turned)) in enumerate(zip(tiles, factors, results, strict=False)):
            if number:
                mg.wait_smem_to_gmem(0, wait_read_only=True)
            row_peaks.append(_round(tile, factor, *rounded, finds_peaks=job.finds_peaks))
            mg.commit_smem()
            mg.copy_smem_to_gmem(rounded[0], plain.at[place])
            mg.copy_smem_to_gmem(rounded[1], turned.at[place[::-1]])
        for i, ref in enumerate(found):
            own = sum(row_peaks, []) if job.stacks else row_peaks[i]
            ref[index] = jnp.maximum(functools.reduce(jnp.maximum, own).max(), numbers[i][0])
        for term, ref in zip(job.summed, sums, strict=True):
            for row, column in pieces:
                panel = tiles[job.staged.index(term)].at[pl.ds(row, PANEL), pl.ds(column, PANEL)]
                line = down * (height // PANEL) + row // PANEL
                ref[line, pl.ds(across * TILE + column, PANEL)] = column_sums(panel)
        mg.wait_smem_to_gmem(0, wait_read_only=not hopper.INTERPRET)

    def kernel(*refs: Ref, **scratch: Any) -> None:
        block = lax.axis_index("block")
        if not earlier:
            return round_tile(refs, block, **scratch)
        # Starting a thread block for each tile would take long, even if all ended at once.
        _, _, needed, used, *_ = jax.tree.unflatten(structure, refs)
        differ = (
            scale_for(a[0], job.dtype) != scale_for(b[0], job.dtype)
            for a, b in zip(needed, used, strict=True)
        )
        share = divided(total - block + (blocks - 1), blocks)[0]
        turns = lax.select(functools.reduce(operator.or_, differ), share, np.int32(0))
        return each_of(0, turns)(lambda turn: round_tile(refs, block + turn * blocks, **scratch))

    call = kernel_call(
        kernel,
        out_type=[] if earlier else arrays[count:],
        scratch_types={
            "tiles": [tiled_buffers((height, TILE), half)] * len(names),
            "rounded": [tiled_buffers(shape, job.dtype) for shape in ((height, TILE), (TILE, height))],
            "loaded": mg.Barrier(num_arrivals=len(names)),
        },
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="quantise_again" if earlier else "quantise",
        interpret=hopper.INTERPRET,
        compiler_params=mg.CompilerParams(
            approx_math=not exact,
            unsafe_no_auto_barriers=True,  # `commit_smem` comes before a thread reads what another stored.
            reduction_scratch_bytes=256 * job.finds_peaks,
            lowering_semantics=mg.LoweringSemantics.Lane,
        ),
    )
    if earlier:
        stale = (x.reshape(like.shape) for x, like in zip(earlier[len(peaks) :], arrays[count:], strict=True))
        return in_place(functools.partial(call, *arrays[:count]), *stale)
    rounded, sums, found = jax.tree.unflatten(jax.tree.structure(outputs), call(*arrays[:count]))
    return [*jax.tree.leaves(rounded), *(x.sum(0) for x in sums), *map(peak_bits, found)]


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
