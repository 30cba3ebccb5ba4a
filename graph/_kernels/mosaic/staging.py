"""Moving a tile between a warpgroup's registers and global memory, in panels of 64 x 64.

The copy engine reads and writes only shared memory, of which each warpgroup has a small ring of panels. A
panel of a result takes the place of the panel of an operand that it was computed from.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .. import hopper
from .registers import PANEL, Ref, divided, each_of, mg, pl, view, when

Piece = tuple[int, int]  # The first row and column of a panel, within its tile.


class Stage(NamedTuple):
    """One tile of one warpgroup."""

    buffers: Any  # See `registers.panel_buffers`.
    first: Array | int  # This warpgroup's first buffer,
    slots: int  # and how many it has.
    loaded: Ref  # A barrier for each buffer.
    operands: Sequence[Ref]  # [rows, columns] in global memory, as are the results.
    results: Sequence[Ref]
    weaves: bool  # The first two results are one array, in which their panels take turns.
    staged: int  # How many panels each piece gives. The results come first.
    row: Array
    column: Array
    end: Array | None  # The first row that must not be written, unless that is the array's end.
    pieces: Sequence[Piece]

    @property
    def depth(self) -> int:
        """How many pieces the ring holds."""
        return self.slots // max(self.staged, len(self.operands))

    def slot(self, piece: int, member: int) -> Array | int:
        return self.first + piece % self.depth * (self.slots // self.depth) + member


def fetch(stage: Stage) -> None:
    """Start copying the operands of the first pieces, once the tile before has left the ring."""
    if stage.operands:
        _hand_over()
        for piece in range(min(stage.depth, len(stage.pieces))):
            _load(stage, piece)


def emit(
    stage: Stage,
    compute: Callable[[Piece, list[Array]], Sequence[Array]],
    read_back: Callable[[Piece, list[Ref]], None],
) -> None:
    """`compute(piece, operands)` gives the staged panels. `read_back` then gets them in shared memory."""
    for number, piece in enumerate(stage.pieces):
        buffers = [
            view(stage.buffers, stage.slot(number, member), tiled=True)
            for member in range(stage.slots // stage.depth)
        ]
        if stage.operands:
            mg.barrier_wait(stage.loaded.at[stage.slot(number, 0)])
        panels = compute(piece, [buffer[...] for buffer in buffers[: len(stage.operands)]])
        panels = [panel.astype(buffers[0].dtype) for panel in panels]
        if not stage.operands and (number == 0 or number >= stage.depth):
            # Copies that may be left out cannot be counted.
            _drain(0 if number == 0 or stage.end is not None else (stage.depth - 1) * len(stage.results))
        for buffer, panel in zip(buffers, panels, strict=False):
            buffer[...] = panel
        mg.commit_smem()
        for member in range(len(stage.results)):
            _store(stage, view(stage.buffers, stage.slot(number, member), tiled=False), member, piece)
        read_back(piece, buffers)
        if stage.operands and number + stage.depth < len(stage.pieces):
            _hand_over()
            _load(stage, number + stage.depth)


def _drain(left: int) -> None:
    """Wait until all warps are here, and all copies out but the last few have read their panels."""
    mg.wait_smem_to_gmem(left, wait_read_only=True)


def _hand_over() -> None:
    """Before the copy engine writes into the ring, which ordinary loads have read."""
    mg.commit_smem()
    _drain(0)


def finish() -> None:
    """Before the thread block ends, and its shared memory goes to another."""
    mg.wait_smem_to_gmem(0, wait_read_only=not hopper.INTERPRET)


def _load(stage: Stage, number: int) -> None:
    row, column = stage.pieces[number]
    for member, operand in enumerate(stage.operands):
        mg.copy_gmem_to_smem(
            operand.at[pl.ds(stage.row + row, PANEL), pl.ds(stage.column + column, PANEL)],
            view(stage.buffers, stage.slot(number, member), tiled=False),
            stage.loaded.at[stage.slot(number, 0)],
        )


def _store(stage: Stage, panel: Ref, member: int, piece: Piece) -> None:
    result, row, column = stage.results[member], stage.row + piece[0], stage.column + piece[1]
    columns = pl.ds(2 * column + member * PANEL if stage.weaves and member < 2 else column, panel.shape[1])

    def copy(start: Array | int, rows: int) -> None:
        mg.copy_smem_to_gmem(panel.at[pl.ds(start, rows)], result.at[pl.ds(row + start, rows), columns])

    if stage.end is None:
        return copy(0, PANEL)
    left = stage.end - row
    when(left >= PANEL)(lambda: copy(0, PANEL))

    # The next group's rows start within this panel, and a copy's size is fixed when it is compiled.
    @when(left < PANEL)
    def _() -> None:
        eights = divided(jnp.maximum(left, 0), 8)[0]
        each_of(0, eights)(lambda i: copy(8 * i, 8))
        each_of(8 * eights, left)(lambda i: copy(i, 1))
