"""One pass over rows that fit in registers, which computes any terms of `kernels/rowwise.py`.

A few threads share a row, and each thread keeps its columns from row to row. So a row's sum is mostly a few
shuffles, and a column's sum is one register. Each thread block writes its own sums of the columns, and XLA
adds those up, so they repeat from run to run.

Nothing is padded. The last tile steps back to end with the last row, and the last piece of a row to end with
the last column. What is computed twice is stored twice, and left out of the sums once.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._compat import mosaic_load, mosaic_store
from .. import hopper
from ..rowwise import ELEMENTWISE, Extent, Result, extent_of, plainly, shape_of
from ..rowwise_tiling import THREADS, VECTOR, Tiling, tiling_for
from ..terms import BOOL, FLOAT, INT, Term, apply, constant, evaluate, fold
from .registers import Ref, kernel_call, lowerable, mg, pl, when

_WARP = 32


def compute(
    results: Sequence[Result], values: Mapping[Term, Array], name: str, tiling: Tiling | None = None
) -> list[Array]:
    *leading, width = shape_of(values)
    itemsizes = [x.dtype.itemsize for name, x in values.items() if extent_of(name) is Extent.WHOLE]
    rows, tiling = math.prod(leading), tiling or tiling_for(results, width, itemsizes)
    if rows < tiling.rows:  # One device's part may be that small.
        return plainly(results, values)
    flat = {Extent.WHOLE: (rows, width), Extent.ROW: (rows,), Extent.COLUMN: (width,)}
    arrays = {name: x.reshape(flat[Extent(extent_of(name))]) for name, x in values.items()}
    stored = [result for result in results if result.extent is not Extent.COLUMN]
    summed = [result for result in results if result.extent is Extent.COLUMN]
    tiles = -(-rows // tiling.rows)
    # One thread block takes both of the tiles that overlap.
    most = tiles if rows % tiling.rows == 0 else tiles // 2
    blocks = most if tiling.blocks is None else min(most, tiling.blocks * hopper.multiprocessors())
    job = _Job(tiling, rows, width, blocks, tuple(arrays), stored, summed)
    staged = {name: arrays[name] for name in job.staged}
    types = [jax.ShapeDtypeStruct(flat[result.extent], result.dtype) for result in stored]
    types += [jax.ShapeDtypeStruct((blocks, len(summed), width), FLOAT)] * bool(summed)
    scratch = [mg.SMEM((tiling.stages, tiling.rows, width), x.dtype) for x in staged.values()]
    scratch += [mg.Barrier(num_arrivals=len(staged), num_barriers=tiling.stages)] if staged else []
    outputs = kernel_call(
        functools.partial(_kernel, job),
        out_type=types,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=name,
        interpret=hopper.INTERPRET,
        compiler_params=mg.CompilerParams(
            unsafe_no_auto_barriers=True,  # No thread reads what another has stored.
            lowering_semantics=mg.LoweringSemantics.Lane,
        ),
    )(*arrays.values())
    found = {result: x.reshape(*leading, -1) for result, x in zip(stored, outputs, strict=False)}
    if summed:
        found.update(zip(summed, outputs[-1].sum(0), strict=True))
    return [found[result].astype(result.dtype) for result in results]


class _Job(NamedTuple):
    tiling: Tiling
    rows: int
    width: int
    blocks: int
    names: Sequence[Term]
    stored: Sequence[Result]
    summed: Sequence[Result]

    @property
    def staged(self) -> list[Term]:
        return [name for name in self.names if self.tiling.stages and extent_of(name) is Extent.WHOLE]

    @property
    def pieces(self) -> list[Any]:
        """Of a row, as slices. The threads take equal shares of each."""
        span = self.tiling.threads * VECTOR
        rest = self.width % span
        return [pl.ds(0, self.width - rest), *[pl.ds(self.width - span, span)] * bool(rest)]

    @property
    def layout(self) -> Any:
        threads, abreast = self.tiling.threads, self.tiling.abreast
        span = threads * VECTOR
        # The axes count back from the end of the tiled shape. Mosaic wants none of size 1 named.
        inner: list[tuple[int, ...]] = [(_WARP * VECTOR,)] * (threads > _WARP)
        warps, lanes = [-4, -3] if _WARP < threads < THREADS else [-3], [-2]
        if threads < _WARP:
            inner, warps, lanes = [(_WARP // threads, span)], [-5], [-3, -2]
        tiling = mg.Tiling(((abreast, span), *inner, (VECTOR,)))
        return mg.Layout.TILED(tiling, warp_dims=tuple(warps), lane_dims=tuple(lanes), vector_dim=-1)


# A value in registers: a number, a vector with an element for each row, or a matrix for each piece.
Tile = Any


def _kernel(job: _Job, *refs: Ref) -> None:
    tiling, layout, block, rest = job.tiling, job.layout, lax.axis_index("block"), iter(refs)
    inputs = {name: next(rest) for name in job.names}
    outputs = {result: next(rest) for result in job.stored}
    partial_sums: Ref = next(rest) if job.summed else None
    ring = {name: next(rest) for name in job.staged}
    filled: Ref = next(rest, None)

    # The last thread blocks take one tile more than the first.
    each, more = divmod(-(-job.rows // tiling.rows), job.blocks)
    late = block - (job.blocks - more)
    first = block * each + jnp.maximum(late, 0)
    steps = each + (late >= 0).astype(INT) if more else each

    def rows_of(step: Array) -> Any:
        return pl.ds(jnp.minimum((first + step) * tiling.rows, job.rows - tiling.rows), tiling.rows)

    def fill(step: Array) -> None:
        slot = lax.rem(step, tiling.stages)
        for name, buffer in ring.items():
            source, promise = inputs[name].at[rows_of(step)], mg.OOBFillMode.PROMISE_IN_BOUNDS
            mg.copy_gmem_to_smem(source, buffer.at[slot], filled.at[slot], oob_mode=promise)

    def column(name: Term) -> Tile:
        vectors = [_load(name, inputs[name].at[piece], layout.reduce(0)) for piece in job.pieces]
        return [_spread(job, vector, 1, vector.size) for vector in vectors]

    def step_through(step: Array, sums: list[Tile]) -> list[Tile]:
        rows, known = rows_of(step), dict(columns)
        if ring:
            slot = lax.rem(step, tiling.stages)
            mg.barrier_wait(filled.at[slot])
        for name, ref in inputs.items():
            if extent_of(name) is Extent.ROW:
                known[name] = _load(name, ref.at[rows], layout.reduce(1))
            elif extent_of(name) is Extent.WHOLE:
                tile = ring[name].at[slot] if ring else ref.at[rows]
                known[name] = [_load_piece(job, name, tile, piece) for piece in job.pieces]
        value = functools.partial(_evaluate, job, known)
        found = {result: value(result.term) for result in job.stored}
        repeated = (first + step) * tiling.rows - rows.start
        sums = [
            [
                _added(job, old, new, repeated)
                for old, new in zip(so_far, _whole(job, value(r.term)), strict=True)
            ]
            for r, so_far in zip(job.summed, sums, strict=True)
        ]
        if ring:  # Before the stores, which its fence would wait for.
            mg.commit_smem()
            when(step + tiling.stages < steps)(lambda: fill(step + tiling.stages))
        for result, ref in outputs.items():
            if result.extent is Extent.ROW:
                x = _filled(found[result], (tiling.rows,), layout.reduce(1))
                mosaic_store(ref.at[rows], x.astype(ref.dtype))
            else:
                for piece, x in zip(job.pieces, _whole(job, found[result]), strict=True):
                    _store_piece(ref.at[rows], piece, x)
        return sums

    if ring:
        pl.loop(0, jnp.minimum(steps, tiling.stages))(fill)
    columns = {name: column(name) for name in job.names if extent_of(name) is Extent.COLUMN}
    zeros = [_filled(0, (tiling.abreast, piece.size), layout) for piece in job.pieces]
    sums = lax.fori_loop(jnp.int32(0), jnp.int32(steps), step_through, [zeros] * len(job.summed))
    for i, total in enumerate(sums):
        for piece, x in zip(job.pieces, total, strict=True):
            mosaic_store(partial_sums.at[block, i, piece], x.sum(0))


def _load(name: Term, ref: Ref, layout: Any) -> Array:
    x: Array = mosaic_load(ref, layout)
    return x != 0 if name.dtype == BOOL else x.astype(name.dtype)


def _load_piece(job: _Job, name: Term, tile: Ref, piece: Any) -> Array:
    """A piece of a single row is moved as a vector, as JAX 0.10 cannot take it as a matrix."""
    if tile.shape[0] > 1:
        return _load(name, tile.at[:, piece], job.layout)
    return _spread(job, _load(name, tile.at[0, piece], job.layout.reduce(0)), 1, piece.size)


def _store_piece(tile: Ref, piece: Any, x: Array) -> None:
    ref, x = (tile.at[:, piece], x) if len(x) > 1 else (tile.at[0, piece], x.sum(0))
    mosaic_store(ref, x.astype(ref.dtype))


def _filled(x: Any, shape: tuple[int, ...], layout: Any) -> Array:
    array: Array = x if jnp.ndim(x) else mg.layout_cast(jnp.full(shape, x, FLOAT), layout)
    return array


def _spread(job: _Job, vector: Array, axis: int, width: int) -> Array:
    matrix: Array = mg.layout_cast(lax.broadcast_in_dim(vector, (job.tiling.rows, width), [axis]), job.layout)
    return matrix


def _whole(job: _Job, x: Tile) -> list[Array]:
    if isinstance(x, list):
        return x
    if jnp.ndim(x):
        return [_spread(job, x, 0, piece.size) for piece in job.pieces]
    return [_filled(x, (job.tiling.rows, piece.size), job.layout) for piece in job.pieces]


def _from(job: _Job, x: Array, axis: int, start: Any) -> Array:
    """With zeros before `start`."""
    return jnp.where(mg.broadcasted_iota(INT, x.shape, axis, layout=job.layout) >= start, x, 0)


def _added(job: _Job, total: Array, x: Array, repeated: Array) -> Array:
    """Each thread adds its own rows, bar those that the tile before had."""
    x = _from(job, x, 0, repeated) if job.rows % job.tiling.rows else x
    abreast = job.tiling.abreast
    return sum((x[i : i + abreast] for i in range(0, len(x), abreast)), total)


def _row_sum(job: _Job, x: Tile) -> Array:
    main, *rest = _whole(job, x)
    fresh = [_from(job, last, 1, -job.width % last.shape[1]) for last in rest]
    return functools.reduce(operator.add, (piece.sum(1) for piece in (main, *fresh)))


def _evaluate(job: _Job, known: dict[Term, Tile], term: Term) -> Tile:
    """It adds each part to what is `known`."""

    def visit(part: Term, *args: Tile) -> Tile:
        def on(*given: Any) -> Any:
            return evaluate(part, dict(zip(part.args, given, strict=True)), _OPS)

        if part.op == "row_sum":
            known[part] = _row_sum(job, *args)
        elif any(isinstance(arg, list) for arg in args):
            spread = (_whole(job, x) if isinstance(x, list) or jnp.ndim(x) else [x] * 2 for x in args)
            known[part] = [on(*given) for given in zip(*spread, strict=False)]
        else:
            known[part] = on(*args)
        return known[part]

    return fold(_cheaper(lowerable(term)), visit, known)


_OPS: dict[str, Callable[..., Any]] = ELEMENTWISE | {"sqrt": lambda _, x: 1 / lax.rsqrt(x)}


@functools.cache
def _cheaper(term: Term) -> Term:
    """Dividing a row by one number is multiplying it by the reciprocal."""

    def visit(part: Term, *args: Term) -> Term:
        if part.op == "div" and part.dtype == FLOAT and extent_of(args[1]) not in (None, extent_of(part)):
            return apply("mul", args[0], apply("div", constant(1), args[1]))
        return Term(part.op, part.dtype, args, part.detail)

    return fold(term, visit, {})
