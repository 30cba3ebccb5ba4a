"""The kernels of `products.py`, on one GPU."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax import Array, lax

from ..products import PRODUCTS, SHORT, Epilogue, is_stack
from ..stacks import RUN, is_woven
from ..terms import Term
from .gemm import launch
from .job import SHAPE, Job, Tile
from .registers import PANEL, aligned, evaluated, needs_exact_math
from .ring import Factor
from .rounding import Rounding
from .staging import Piece
from .tiling import (
    GATED,
    LARGE,
    PAIRED,
    SHORT_GATED,
    Tiling,
    of_grouped_inner,
    of_grouped_rows,
    of_rows,
)


def inner_first(x: Array) -> Factor:
    return Factor(aligned(x, 8, PANEL), inner_first=True)


def right_factor(weight: Array, *, inner_last: bool) -> Factor:
    return Factor(weight, inner_first=False) if inner_last else inner_first(weight)


def _members(stack: Array, *, inner_last: bool) -> list[Factor]:
    if inner_last:
        return [Factor(stack, inner_first=False, part=(i,)) for i in (0, 1)]
    stack = aligned(stack, 8, 1, PANEL)
    return [Factor(stack, inner_first=True, part=(slice(None), i)) for i in (0, 1)]


def _tiling(inner: int, *, is_gate: bool, is_grouped: bool) -> Tiling:
    # Each group starts a new tile, so a pair's tall ones would hold more rows that do not count.
    if is_grouped:
        return GATED if is_gate else Tiling()
    if is_gate:
        return SHORT_GATED if inner <= SHORT else GATED
    return PAIRED


def product(
    lhs: Array,
    weights: Sequence[Array],
    epilogue: Epilogue,
    values: Mapping[Term, Array],
    transposed: bool,
    sizes: Array | None = None,
    tiling: Tiling | None = None,
    rounding: Rounding | None = None,
) -> list[Array]:
    *leading, inner = lhs.shape
    rows, columns, woven = math.prod(leading), weights[0].shape[-1 - transposed], is_woven(weights[0])
    if woven:
        both = lax.collapse(weights[0], 1 - transposed, 4 - transposed)
        factors, columns = [right_factor(both, inner_last=transposed)], both.shape[1 - transposed] // 2
    elif is_stack(weights, sizes):
        factors = _members(weights[0], inner_last=transposed)
    else:
        factors = [right_factor(x, inner_last=transposed) for x in weights]
    tiling = tiling or _tiling(inner, is_gate=woven or len(factors) > 1, is_grouped=sizes is not None)
    staged = [*epilogue.stored, *(term for term in epilogue.summed if term not in epilogue.stored)]
    job = Job(
        "matmul" if sizes is None else "grouped_matmul",
        tiling._replace(woven=woven),
        of_rows(tiling, rows, inner) if sizes is None else of_grouped_rows(tiling, rows, inner, sizes),
        [jax.ShapeDtypeStruct((rows, columns), epilogue.dtype(lhs))] * max(1, len(epilogue.stored)),
        [Factor(lhs.reshape(rows, inner), inner_first=False), *factors],
        {name: x.reshape(-1, x.shape[-1]) for name, x in values.items()},
        summed=[staged.index(term) for term in epilogue.summed],
        rounding=rounding,
        stacks=epilogue.stacks,
        weaves=epilogue.weaves,
        clipped=sizes is not None,
        exact_math=needs_exact_math(*staged),
    )
    overhangs = job.clipped or rows % tiling.height

    def finish(tile: Tile) -> None:
        def compute(piece: Piece, known: dict[Term, Array]) -> list[Array]:
            known.update(zip(PRODUCTS, tile.pieces_of_products(piece), strict=False))
            panels = evaluated(staged, known, SHAPE, exact=job.exact_math)
            return [
                tile.only_counted(piece, x) if overhangs and i in job.summed else x
                for i, x in enumerate(panels)
            ]

        tile.emit(compute)

    made = launch(job, finish)
    if epilogue.weaves:
        made[0] = made[0].reshape(rows, -1, 2, RUN)
    stored = [x.reshape(*leading, *x.shape[1:]) for x in made[: len(epilogue.stored) - epilogue.stacks]]
    return stored + made[len(job.results) - epilogue.stacks :]


def as_it_is(tile: Tile) -> None:
    tile.emit(lambda piece, _: tile.pieces_of_products(piece))


def row_sums(name: str, lhs: Array, rhs: Array, count: Array | int, busy: Array | None = None) -> Array:
    """`lhs.T @ rhs` over the first `count` rows, and on to the end of their panel. See `Job.busy` too."""
    shape = (lhs.shape[1], rhs.shape[1])
    job = Job(
        name,
        LARGE,
        of_rows(LARGE, shape[0], count),
        [jax.ShapeDtypeStruct(shape, lhs.dtype)],
        [inner_first(lhs), inner_first(rhs)],
        busy=busy,
    )
    return launch(job, as_it_is)[0]


def group_sums(lhs: Array, rhs: Array, sizes: Array, tiling: Tiling | None = None) -> Array:
    (inner, rows), columns = lhs.shape, rhs.shape[1]
    tiling = tiling or Tiling()
    assert not tiling.together  # Both warpgroups would trim the same slot.
    job = Job(
        "group_sums",
        tiling,
        of_grouped_inner(tiling, rows, inner, sizes),
        [jax.ShapeDtypeStruct((len(sizes), rows, columns), lhs.dtype)],
        [inner_first(lhs), inner_first(rhs)],
        trimmed=True,
    )
    return launch(job, as_it_is)[0]
