"""A matmul's main loop. One warpgroup fills a ring of slots in shared memory, and two multiply from it.

A slot holds 64 steps along the inner axis, of both operands. One barrier says that it is filled, and
another that it is emptied. Where two thread blocks share an operand, each copies half of it into both
rings, so a slot counts as emptied only once both blocks are done with it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..terms import FLOAT
from .registers import PANEL, Ref, divided, each_of, iota, mg, panel_buffers, pl, tiled_buffers, view, when
from .tiling import Span, Tiling

PAIR = "pair"  # The name of the axis along which the two thread blocks of a cluster lie.


class Factor(NamedTuple):
    """An operand of a matmul, perhaps with an axis of groups in front."""

    array: Any
    # It is [inner, rows or columns], and not the other way round. Then 8 divides the first and 64 the second.
    inner_first: bool
    part: tuple[Any, ...] = ()  # Its index in the array, if that holds another operand too.


class Ring(NamedTuple):
    left: Any  # Buffers for each warpgroup, if they work together, and else for both.
    right: Any  # For each weight.
    filled: Any
    emptied: Any
    turns: Any  # For each warpgroup, if their turns are ordered.


def slot_bytes(tiling: Tiling, weights: int) -> int:
    return 2 * PANEL * (tiling.rows * (1 + tiling.together) + tiling.read_columns * weights)


def ring_types(tiling: Tiling, slots: int, left: Factor, right: Sequence[Factor]) -> Ring:
    def buffers(factor: Factor, count: int, length: int) -> Any:
        dtype = factor.array.dtype
        if factor.inner_first:
            return tiled_buffers((count, PANEL, length), dtype)
        return panel_buffers(count, length, dtype)

    readers = 1 + tiling.together
    # A thread keeps track of the phase of the barriers that it waits on, so it must see every phase.
    # Warpgroups that take turns therefore have a barrier each.
    filled = mg.Barrier(num_arrivals=readers + len(right), num_barriers=slots * (2 // readers))
    if not tiling.paired:
        emptied = mg.Barrier(num_arrivals=readers, num_barriers=slots)
    else:
        emptied = mg.ClusterBarrier(collective_axes=(PAIR,), num_arrivals=readers, num_barriers=slots)
    rights = [buffers(factor, slots, tiling.read_columns) for factor in right]
    turns = mg.Barrier(num_barriers=2) if tiling.is_ordered else ()
    return Ring(buffers(left, slots * readers, tiling.rows), rights, filled, emptied, turns)


class Loop(NamedTuple):
    """The ring in a kernel, with the operands in global memory."""

    tiling: Tiling
    slots: int
    ring: Ring
    left: Factor
    right: Sequence[Factor]
    busy: Ref | None  # See `Job.busy`.

    def filled(self, turn: Array, slot: Array) -> Ref:
        return self.ring.filled.at[slot if self.tiling.together else turn * self.slots + slot]


def _slot(factor: Factor, buffers: Any, index: Array, *, tiled: bool) -> Ref:
    return buffers.at[index] if factor.inner_first else view(buffers, index, tiled=tiled)


def fill(loop: Loop, span: Span, row: Array, column: Array, turn: Array, before: Array) -> None:
    """Copy in the operands of a thread block's tile, for the warpgroup whose `turn` it is.

    So many slots were filled `before`.
    """
    tiling, readers = loop.tiling, 1 + loop.tiling.together

    def fill_slot(step: Array, panel: Array) -> None:
        slot, inner = divided(before + step, loop.slots)[1], pl.ds(span.start + panel * PANEL, PANEL)
        when(before + step >= loop.slots)(lambda: mg.barrier_wait(loop.ring.emptied.at[slot]))

        def copy(factor: Factor, buffers: Any, index: Array, outer: Any, shared: bool) -> None:
            place = (inner, outer) if factor.inner_first else (outer, inner)
            mg.copy_gmem_to_smem(
                factor.array.at[*[span.group] * (factor.array.ndim - 2), *place],
                _slot(factor, buffers, index, tiled=False),
                loop.filled(turn, slot),
                collective_axes=PAIR if shared else None,
            )

        for i in range(readers):
            rows = pl.ds(row + i * tiling.rows, tiling.rows)
            copy(loop.left, loop.ring.left, slot * readers + i, rows, False)
        columns = pl.ds(2 * column if tiling.woven else column, tiling.read_columns)
        for factor, buffers in zip(loop.right, loop.ring.right, strict=True):
            copy(factor, buffers, slot, columns, tiling.paired)

    if (busy := loop.busy) is None:
        each_of(0, span.steps)(lambda step: fill_slot(step, step))
        return

    def unless_idle(panel: Array, step: Array) -> Array:
        is_busy: Array = busy[panel]
        when(is_busy > 0)(lambda: fill_slot(step, panel))
        return step + is_busy

    lax.fori_loop(0, busy.shape[0], unless_idle, jnp.int32(0))


def wait_until_empty(loop: Loop, filled: Array) -> None:
    """The other thread block of a pair arrives on this one's barriers, which must still be there."""
    each_of(0, jnp.minimum(filled, loop.slots))(lambda slot: mg.barrier_wait(loop.ring.emptied.at[slot]))


def wait_for_turn(loop: Loop, warpgroup: Array, is_first: Array) -> None:
    """Until the other warpgroup has started the last products of the tile before."""
    if loop.tiling.is_ordered:
        when(~is_first)(lambda: mg.barrier_wait(loop.ring.turns.at[warpgroup]))


def multiply(
    loop: Loop, span: Span, warpgroup: Array, before: Array, is_last: Array, *, trimmed: bool
) -> list[list[Array]]:
    """A warpgroup's tile of each product, by 64 rows. If `trimmed`, the span may start and end in a slot.

    No turn follows if this `is_last` among the thread block's tiles.
    """
    tiling, steps = loop.tiling, span.steps
    panels = [pl.ds(row, PANEL) for row in range(0, tiling.rows, PANEL)]

    def release(step: Array) -> None:
        mg.barrier_arrive(loop.ring.emptied.at[divided(before + step, loop.slots)[1]])

    def end_turn() -> None:
        if tiling.is_ordered:
            when(~is_last)(lambda: mg.barrier_arrive(loop.ring.turns.at[1 - warpgroup]))

    def operands(step: Array) -> list[tuple[Ref, Ref]]:
        """For each accumulator, once they have arrived."""
        slot = divided(before + step, loop.slots)[1]
        mg.barrier_wait(loop.filled(warpgroup, slot))
        left = _slot(loop.left, loop.ring.left, 2 * slot + warpgroup if tiling.together else slot, tiled=True)
        right = [_slot(*pair, slot, tiled=True) for pair in zip(loop.right, loop.ring.right, strict=True)]
        if trimmed:
            _trim([left, *right], span, span.start + step * PANEL)
        lefts = [left.at[:, r].transpose((1, 0)) if loop.left.inner_first else left.at[r] for r in panels]
        rights = [y if f.inner_first else y.transpose((1, 0)) for f, y in zip(loop.right, right, strict=True)]
        return [(x, y) for y in rights for x in lefts]

    def accumulate(first: Ref, *others: Ref) -> list[Array]:
        @each_of(0, steps)
        def _(step: Array) -> None:
            pair, *rest = operands(step)
            mg.wgmma(first, *pair)
            mg.wgmma_wait(1)  # This product runs on, and the step before is done.
            when(step > 0)(lambda: release(step - 1))
            for accumulator, pair in zip(others, rest, strict=True):
                mg.wgmma(accumulator, *pair)

            # The last slot is released in here. After the loop, the compiler would move much of the epilogue
            # ahead of that, and the copies for the next tile would wait.
            @when(step == steps - 1)
            def _() -> None:
                end_turn()
                mg.wgmma_wait(0)
                release(step)

        if tiling.is_ordered:
            when(steps == 0)(end_turn)
        return [accumulator[...] for accumulator in (first, *others)]

    types = [mg.ACC((PANEL, tiling.read_columns), FLOAT)] * (len(loop.right) * len(panels))
    products: list[Array] = pl.run_scoped(accumulate, *types)
    return [products[i : i + len(panels)] for i in range(0, len(products), len(panels))]


def _trim(slots: Sequence[Ref], span: Span, start: Array) -> None:
    """Zero what belongs to other groups, in every operand, as zero times their NaN would be NaN."""

    @when((start < span.first) | (start + PANEL > span.last))
    def _() -> None:
        for slot in slots:
            place = iota(slot.shape, 0) + start
            slot[...] = lax.select(
                (place >= span.first) & (place < span.last), x := slot[...], jnp.zeros_like(x)
            )
        mg.commit_smem()
