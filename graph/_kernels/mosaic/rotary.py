"""The kernels of `attention/rotary.py`, on one GPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._compat import mosaic_load
from ..terms import FLOAT, Term, variable
from .epilogue import inner_first
from .gemm import launch
from .job import Job, Tile
from .registers import MATRIX, PANEL, Ref, aligned, divided, either, pl
from .ring import Factor
from .staging import Piece
from .tiling import ELEMENTWISE, PAIRED, of_rows

_BIAS, _JOINT = variable("bias", FLOAT), variable("joint", FLOAT)
_STRIP = 8  # A warp loads so many columns of 8 rows at once.


def in_strips(tables: Array, rows: int) -> Array:
    """From [..., length, size] to [..., strips, length, _STRIP], with room for whole blocks of `rows`.

    What a warp loads is then in one piece. In eight pieces, it would hold up the matrix units' reads.
    """
    tables = aligned(tables, rows, 1)
    return tables.reshape(*tables.shape[:-1], -1, _STRIP).swapaxes(-2, -3)


def rotated(x: Array, tables: Ref, row: Array, panel: Array | int, *, backwards: bool = False) -> Array:
    """One of a head's panels, from this row on. The cosines and sines are `in_strips`.

    Partners are half a panel apart, so one thread holds both and the swap costs no instruction.
    """

    def swapped(y: Array) -> Array:
        return jnp.concatenate([y[:, PANEL // 2 :], y[:, : PANEL // 2]], 1)

    def loaded(table: Ref) -> Array:
        strips = (table.at[panel * (PANEL // _STRIP) + i, pl.ds(row, len(x))] for i in range(PANEL // _STRIP))
        return jnp.concatenate([mosaic_load(strip, MATRIX) for strip in strips], 1)

    cosines, sines = loaded(tables.at[0]), loaded(tables.at[1])
    result: Array = x * cosines + (swapped(x * sines) if backwards else swapped(x) * sines)
    return result


def projected(x: Array, weight: Array, tables: Array, *bias: Array) -> Array:
    (batch, length, inner), (_, heads, width) = x.shape, weight.shape
    factors = [Factor(x.reshape(-1, inner), inner_first=False), inner_first(weight.reshape(inner, -1))]
    job = Job("rotary_matmul", PAIRED, of_rows(PAIRED, batch * length, inner), [], factors)
    return _launch(job, jax.ShapeDtypeStruct((batch, length, heads, width), x.dtype), tables, *bias)


def of_joint(joint: Array, tables: Array, *bias: Array) -> Array:
    rows = joint.shape[0] * joint.shape[1]
    job = Job(
        "rotary", ELEMENTWISE, of_rows(ELEMENTWISE, rows, 0), [], values={_JOINT: joint.reshape(rows, -1)}
    )
    return _launch(job, joint, tables, *bias)


def _launch(job: Job, like: Any, tables: Array, *bias: Array) -> Array:
    """The job says where the joint comes from. The result is `like` that."""
    (batch, length, heads, width), size = like.shape, tables.shape[-1]
    rows, tables = batch * length, tables[:, 0]
    if length % PANEL:  # A panel may hold rows of two examples, so all the rows count as one.
        whole = jnp.broadcast_to(tables, (batch, *tables.shape[1:]))
        tables = jnp.moveaxis(whole, 0, 2).reshape(1, 2, 2, rows, size)
    tables = in_strips(tables, PANEL)
    job = job._replace(
        results=[jax.ShapeDtypeStruct((rows, heads * width), like.dtype)],
        values={**job.values, _BIAS: bias[0].reshape(1, -1)} if bias else job.values,
        direct=[tables],
    )

    def finish(tile: Tile) -> None:
        def compute(piece: Piece, known: dict[Term, Array]) -> list[Array]:
            y = tile.pieces_of_products(piece)[0] if job.factors else known[_JOINT]
            y = y + known[_BIAS] if bias else y
            example, row = divided(tile.row + piece[0], tables.shape[-2])
            example = jnp.minimum(example, len(tables) - 1)  # Tiles overhang the last one.
            place = divided(tile.column + piece[1], width)[1]
            head, panel = divided(divided(place, PANEL)[0], size // PANEL)
            member = jnp.maximum(head - (width // size - 3), 0)  # The last two heads are the key and value.
            return [
                either(
                    member < 2, lambda: rotated(y, tile.direct[0].at[example, member], row, panel), lambda: y
                )
            ]

        tile.emit(compute)

    return launch(job, finish)[0].reshape(like.shape)
