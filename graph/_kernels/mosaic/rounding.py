"""The kernel's part of `handover.py`: before each tile, a warpgroup rounds a few pieces of weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from ..._compat import mosaic_load, mosaic_store
from .registers import PANEL, Ref, divided, each_of, mg, pl

# A piece is 64 x 64 consecutive elements, and each thread reads 16 bytes at a time.
_PIECE = mg.Layout.WG_STRIDED((PANEL, PANEL), 4)


class Rounding(NamedTuple):
    masters: Sequence[Any]  # A gate's two fp32 weights and the second weight, each cut into lines of 64.
    # In a transposed stack, the two weights take turns of so many pieces. In any other, of one line.
    run: int | None

    @staticmethod
    def of(masters: Sequence[Array], transposed: bool) -> "Rounding":
        run = masters[0].shape[1] // PANEL if transposed else None
        return Rounding([x.reshape(-1, PANEL) for x in masters], run)

    def results(self, dtype: Any) -> list[jax.ShapeDtypeStruct]:
        lines = len(self.masters[0])
        stack = (2 * lines, PANEL) if self.run else (lines, 2 * PANEL)
        return [jax.ShapeDtypeStruct(shape, dtype) for shape in (stack, self.masters[2].shape)]


def round_share(rounding: Rounding, results: Sequence[Ref], tile: Array, tiles: int) -> None:
    """The pieces of all three weights are dealt out to the tiles in turn, as cards are."""
    stack, second = results

    def target(member: int, piece: Array) -> Ref:
        if member == 2:
            return second.at[_lines(piece)]
        if rounding.run is None:
            return stack.at[_lines(piece), pl.ds(member * PANEL, PANEL)]
        return stack.at[_lines(piece + (divided(piece, rounding.run)[0] + member) * rounding.run)]

    def round_weight(member: int, dealt: int) -> int:
        master = rounding.masters[member]
        pieces, first = master.shape[0] // PANEL, divided(tile + -dealt % tiles, tiles)[1]

        @each_of(0, divided(pieces - first + (tiles - 1), tiles)[0])
        def _(turn: Array) -> None:
            piece = first + turn * tiles
            x = mosaic_load(master.at[_lines(piece)], _PIECE)
            mosaic_store(target(member, piece), x.astype(stack.dtype))

        return int(dealt + pieces)

    dealt = 0
    for member in range(3):
        dealt = round_weight(member, dealt)


def _lines(piece: Array) -> Any:
    return pl.ds(piece * PANEL, PANEL)
