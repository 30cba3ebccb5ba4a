"""The kernel of `attention/rotary.py`, on one GPU."""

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
from .tiling import PAIRED, of_rows

_BIAS = variable("bias", FLOAT)


def rotated(x: Array, tables: Ref, row: Array, column: Array | int, *, backwards: bool = False) -> Array:
    """A panel, whose corner is there in the [2, length, size] tables.

    Partners are half a panel apart, so one thread holds both and the swap costs no instruction.
    """

    def swapped(y: Array) -> Array:
        return jnp.concatenate([y[:, PANEL // 2 :], y[:, : PANEL // 2]], 1)

    place = pl.ds(row, len(x)), pl.ds(column, PANEL)
    cosines, sines = (mosaic_load(tables.at[i, *place], MATRIX) for i in (0, 1))
    result: Array = x * cosines + (swapped(x * sines) if backwards else swapped(x) * sines)
    return result


def projected(x: Array, weight: Array, tables: Array, *bias: Array) -> Array:
    (batch, length, inner), (_, heads, width), size = x.shape, weight.shape, tables.shape[-1]
    rows, tables = batch * length, tables[:, 0]
    if length % PANEL:  # A panel may hold rows of two examples, so all the rows count as one.
        whole = jnp.broadcast_to(tables, (batch, *tables.shape[1:]))
        tables = aligned(jnp.moveaxis(whole, 0, 2).reshape(1, 2, 2, rows, size), PANEL, 1)
    job = Job(
        "rotary_matmul",
        PAIRED,
        of_rows(PAIRED, rows, inner),
        [jax.ShapeDtypeStruct((rows, heads * width), x.dtype)],
        [Factor(x.reshape(rows, inner), inner_first=False), inner_first(weight.reshape(inner, -1))],
        {_BIAS: bias[0].reshape(1, -1)} if bias else {},
        direct=[tables],
    )

    def finish(tile: Tile) -> None:
        def compute(piece: Piece, known: dict[Term, Array]) -> list[Array]:
            (y,) = tile.pieces_of_products(piece)
            y = y + known[_BIAS] if bias else y
            example, row = divided(tile.row + piece[0], tables.shape[3])
            head, column = divided(divided(tile.column + piece[1], width)[1], size)
            member = jnp.maximum(head - (width // size - 3), 0)  # The last two heads are the key and value.

            def turned() -> Array:
                # Tiles overhang the last example.
                return rotated(
                    y, tile.direct[0].at[jnp.minimum(example, len(tables) - 1), member], row, column
                )

            return [either(member < 2, turned, lambda: y)]

        tile.emit(compute)

    return launch(job, finish)[0].reshape(batch, length, heads, width)
