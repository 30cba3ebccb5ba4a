"""One pass that computes terms of bf16 matrices, rounds them to FP8, and writes each also transposed."""

from collections.abc import Mapping, Sequence

import jax
from jax import Array, lax

from ..._compat import mosaic_load
from .. import hopper
from ..products import PRODUCTS
from ..quantising import STACK, TILE, Quantising, scale_for
from ..terms import FLOAT, Term
from .job import SHAPE
from .registers import (
    MATRIX,
    PANEL,
    Ref,
    column_sums,
    divided,
    evaluated,
    kernel_call,
    load,
    mg,
    needs_exact_math,
    pl,
    spread,
    tiled_buffers,
)


def both_layouts(job: Quantising, values: Mapping[Term, Array], peaks: Sequence[Array]) -> list[Array]:
    """As `quantising.in_both_layouts`, for matrices that whole tiles cover."""
    whole = {name: x for name, x in values.items() if x.dtype != FLOAT}
    small = {name: x for name, x in values.items() if name not in whole}
    (rows, columns), half = next((x.shape, x.dtype) for x in whole.values())
    names = [part for name in whole for part in (PRODUCTS if name == STACK else (name,))]
    # A thread block has one tile, so several must fit on a multiprocessor to keep its memory busy.
    height = TILE if len(names) == 1 else PANEL
    exact = needs_exact_math(*job.staged)
    inputs = ([*whole.values()], [*small.values()], [peak.reshape(1) for peak in peaks])
    two = (2,) * job.stacks
    layouts = [jax.ShapeDtypeStruct(x, job.dtype) for x in ((rows, *two, columns), (*two, columns, rows))]
    outputs = (
        [layouts] * (1 if job.stacks else len(job.terms)),
        [jax.ShapeDtypeStruct((rows // PANEL, columns), FLOAT)] * len(job.summed),
    )
    arrays, structure = jax.tree.flatten((*inputs, *outputs))
    count = len(jax.tree.leaves(inputs))

    def kernel(*refs: Ref, tiles: list[Ref], rounded: list[Ref], loaded: Ref) -> None:
        sources, vectors, numbers, results, sums = jax.tree.unflatten(structure, refs)
        sources = [part for x in sources for part in ((x.at[:, 0], x.at[:, 1]) if x.ndim == 3 else (x,))]
        if job.stacks:
            results = [(plain.at[:, i], turned.at[i]) for plain, turned in results for i in (0, 1)]
        down, across = divided(lax.axis_index("block"), columns // TILE)
        place = pl.ds(down * height, height), pl.ds(across * TILE, TILE)
        for source, tile in zip(sources, tiles, strict=True):
            mg.copy_gmem_to_smem(source.at[place], tile, loaded)
        # Working out the scales here saves a launch.
        factors = [1 / scale_for(number[0], job.dtype) for number in numbers]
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

        for number, (tile, factor, (plain, turned)) in enumerate(zip(tiles, factors, results, strict=False)):
            if number:
                mg.wait_smem_to_gmem(0, wait_read_only=True)
            _round(tile, factor, *rounded)
            mg.commit_smem()
            mg.copy_smem_to_gmem(rounded[0], plain.at[place])
            mg.copy_smem_to_gmem(rounded[1], turned.at[place[::-1]])
        for term, ref in zip(job.summed, sums, strict=True):
            for row, column in pieces:
                panel = tiles[job.staged.index(term)].at[pl.ds(row, PANEL), pl.ds(column, PANEL)]
                line = down * (height // PANEL) + row // PANEL
                ref[line, pl.ds(across * TILE + column, PANEL)] = column_sums(panel)
        mg.wait_smem_to_gmem(0, wait_read_only=not hopper.INTERPRET)

    call = kernel_call(
        kernel,
        out_type=arrays[count:],
        scratch_types={
            "tiles": [tiled_buffers((height, TILE), half)] * len(names),
            "rounded": [tiled_buffers(shape, job.dtype) for shape in ((height, TILE), (TILE, height))],
            "loaded": mg.Barrier(num_arrivals=len(names)),
        },
        grid=(rows // height * (columns // TILE),),
        grid_names=("block",),
        kernel_name="quantise",
        interpret=hopper.INTERPRET,
        compiler_params=mg.CompilerParams(
            approx_math=not exact,
            unsafe_no_auto_barriers=True,  # `commit_smem` comes before a thread reads what another stored.
            reduction_scratch_bytes=0,
            lowering_semantics=mg.LoweringSemantics.Lane,
        ),
    )
    made, cut = list(call(*arrays[:count])), 2 * len(outputs[0])
    return [*made[:cut], *(x.sum(0) for x in made[cut:])]


def _spread(ref: Ref, column: Array) -> Array:
    """A number, or a panel's part of a vector along the columns."""
    return ref[0, 0] if ref.shape[1] == 1 else spread(load(ref.at[0, pl.ds(column, PANEL)], 1), 1, SHAPE)


def _round(tile: Ref, factor: Array, plain: Ref, turned: Ref) -> None:
    for part in (pl.ds(start, PANEL) for start in range(0, tile.shape[0], PANEL)):
        plain[part] = (tile[part].astype(FLOAT) * factor).astype(plain.dtype)
    # The hardware transposes only 16-bit numbers, so these are read again and rounded after that.
    for part in (pl.ds(start, PANEL) for start in range(0, TILE, PANEL)):
        view = tile.at[:, part].transpose((1, 0))
        x = mg.layout_cast(mosaic_load(view, mg.Layout.WGMMA_TRANSPOSED, optimized=True), MATRIX)
        turned[part] = (x.astype(FLOAT) * factor).astype(turned.dtype)
