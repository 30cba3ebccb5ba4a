"""What our matmul is asked to do, and what it hands to its epilogue."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from ..terms import Term
from .registers import (
    PANEL,
    cut_off,
)
from .ring import Factor
from .rounding import Rounding
from .staging import Piece
from .tiling import Spans, Tiling

SHAPE = (PANEL, PANEL)  # Of a piece of a tile.


class Job(NamedTuple):
    name: str
    tiling: Tiling
    spans: Spans
    # They have the product's shape, after any axis of groups, and one dtype: half, unless nothing else is
    # read or summed.
    results: Sequence[jax.ShapeDtypeStruct]
    factors: Sequence[Factor] = ()  # The left one, and one or two to its right. With none, it is elementwise.
    values: Mapping[Term, Array] = {}  # [1 or rows, 1 or columns]
    # The epilogue gives each result, and then any other tiles that are summed. These are their positions.
    summed: Sequence[int] = ()
    lines: Sequence[Any] = ()  # The dtypes of results with a number for each row and tile.
    read_lines: Sequence[Array] = ()  # Operands of that kind: [tiles across, rows].
    direct: Sequence[Array] = ()  # The epilogue reads these from global memory itself.
    marks: Array | None = None  # An integer for every 64 rows of each tile: [tiles across, rows / 64].
    # For each panel of the inner axis, 1 to sum it or 0 to skip it. Its spans are `of_rows`, untrimmed.
    busy: Array | None = None
    rounding: Rounding | None = None  # Work on the side. It needs paired tiles, and all of its spans in use.
    overwritten: Term | None = None  # A whole value, in whose memory the first result is left.
    stacks: bool = False  # The first two results leave as one, [rows, 2, columns].
    weaves: bool = False  # And that one is [rows, 2 * columns], a panel of each in turn.
    clipped: bool = False  # A span's rows may end within a tile, and the rest belongs to another.
    trimmed: bool = False  # See `ring.multiply`.
    exact_math: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.results[0].shape[-2:])

    @property
    def staged(self) -> int:
        return max(len(self.results), *(i + 1 for i in self.summed), 0)


class Tile(NamedTuple):
    """What an epilogue works with."""

    row: Array
    column: Array
    end: Array  # The first row that does not count.
    products: list[list[Array]]  # For each weight, every 64 rows.
    woven: bool  # Then `products` has one entry, in which two weights' panels take turns.
    width: int  # Of a piece.
    read_lines: list[list[Array]]  # For each operand, a vector for every 64 rows.
    direct: list[Any]
    marks: list[Array]
    # `write_line(number, first row, vector)`
    write_line: Callable[[int, int, Array], None]
    # `emit(compute)`, where `compute(piece, the job's values there)` gives that piece of each staged tile.
    emit: Callable[[Callable[[Piece, dict[Term, Array]], Sequence[Array]]], None]

    def pieces_of_products(self, piece: Piece) -> list[Array]:
        row, column = piece
        if self.woven:
            both = self.products[0][row // PANEL]
            return [both[:, start : start + PANEL] for start in (2 * column, 2 * column + PANEL)]
        return [x[row // PANEL][:, column : column + self.width] for x in self.products]

    def only_counted(self, piece: Piece, x: Array) -> Array:
        return cut_off(x, 0, self.end - self.row - piece[0], 0)
