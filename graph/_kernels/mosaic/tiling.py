"""How a matmul's result is cut into tiles, and which thread block takes which."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .registers import PANEL, Ref, divided


class Tiling(NamedTuple):
    """A thread block has two warpgroups that multiply. Each holds a tile of the result in its registers."""

    rows: int = 128
    columns: int = 128
    # They work on one tile above the other, and share the right operand. Otherwise they take turns, so
    # that one multiplies while the other runs its epilogue.
    together: bool = False
    # Two thread blocks work one above the other, and read the right operand only once. That measured
    # up to 10% faster, but no faster with `GATED`.
    paired: bool = False
    buffers: int = 4  # For each warpgroup, the panels of shared memory through which its results leave.
    band: int = 2048  # So many rows go through all the columns together, and stay in the cache meanwhile.
    woven: bool = False  # The right operand holds two weights, a panel of each in turn.

    @property
    def read_columns(self) -> int:
        """Of a right operand, for each tile."""
        return self.columns * (1 + self.woven)

    @property
    def height(self) -> int:
        """Of the tiles that are made in step."""
        return self.rows * (1 + self.together) * (1 + self.paired)

    @property
    def is_ordered(self) -> bool:
        """A warpgroup starts its turn only when the other ends its own, which keeps a pair in step."""
        return self.paired and not self.together


PAIRED = Tiling(paired=True)
# For the two weights of a gate. Nothing multiplies during its epilogue, which takes as long as 256 steps
# along the inner axis.
GATED = Tiling(64, 128, together=True, buffers=3)
# These tiles take turns, but read more for each multiplication. So they gain only on a short inner axis.
SHORT_GATED = Tiling(128, 64, paired=True, buffers=3)
# For a long inner axis and no epilogue. It reads the least for each multiplication.
LARGE = Tiling(64, 256, together=True, paired=True, buffers=2)
# For a job with nothing to multiply, which goes through memory in order.
ELEMENTWISE = Tiling(64, 128, buffers=2, band=64)


class Span(NamedTuple):
    """A row of tiles. It sums from `first` to `last` along the inner axis, with one group's weight."""

    row: Array
    end: Array  # Rows from here on are not its own.
    group: Array
    first: Array
    last: Array

    @property
    def start(self) -> Array:
        """The copy engine starts on a multiple of 8."""
        return self.first & -8

    @property
    def steps(self) -> Array:
        return jnp.where(self.last > self.first, divided(self.last - self.start + (PANEL - 1), PANEL)[0], 0)


class Spans(NamedTuple):
    table: Array  # [most spans, the fields of a `Span`]
    used: Array  # [1]: how many of them there are.


def _spans(count: Array | int, *fields: Array | np.ndarray | int) -> Spans:
    table = jnp.stack(jnp.broadcast_arrays(*fields), -1).reshape(-1, len(Span._fields))
    return Spans(table.astype(jnp.int32), jnp.reshape(count, 1).astype(jnp.int32))


def of_rows(
    tiling: Tiling, rows: int, inner: Array | int, count: Array | None = None, multiple: int = 1
) -> Spans:
    """Over all the rows, or over the first `count` of them and on to a `multiple`."""
    end = rows if count is None else count
    covered = rows if count is None else jnp.minimum(count + -count % multiple, rows)
    return _spans(-(-covered // tiling.height), np.arange(0, rows, tiling.height), end, 0, 0, inner)


def of_shared_rows(tiling: Tiling, rows: int, inner: int, count: Array, shares: int) -> Spans:
    """As `of_rows`, with the inner axis cut into shares. Each is a group, and has a result of its own."""
    length = -(-inner // (PANEL * shares)) * PANEL
    row, share = np.arange(0, rows, tiling.height)[:, None], np.arange(shares)
    first, last = share * length, np.minimum((share + 1) * length, inner)
    return _spans(-(-count // tiling.height) * shares, row, count, share, first, last)


def _running_sums(x: Array) -> Array:
    """XLA fuses this with its neighbours, while `cumsum` takes a kernel of 10 microseconds."""
    return jnp.where(jnp.tri(len(x), dtype=bool), x, 0).sum(1, dtype=x.dtype)


def _bounds(sizes: Array, rows: int) -> Array:
    """Where each group starts, and the last one ends. Wrong sizes must not lead outside the arrays."""
    ends = _running_sums(jnp.clip(sizes.astype(jnp.int32), 0, rows).astype(jnp.uint32))
    return jnp.pad(jnp.minimum(ends, rows).astype(jnp.int32), (1, 0))


def of_grouped_rows(tiling: Tiling, rows: int, inner: int, sizes: Array) -> Spans:
    """Each group starts a new span. The rows that are left over are one more group, which sums nothing."""
    bounds, groups = _bounds(sizes, rows), len(sizes)
    starts, ends = bounds, jnp.append(bounds[1:], rows)
    counts = -((starts - ends) // tiling.height)
    after = _running_sums(counts)
    index = np.arange(-(-rows // tiling.height) + groups)
    group = jnp.minimum((after <= index[:, None]).sum(1), groups)
    row = starts[group] + (index - (after - counts)[group]) * tiling.height
    return _spans(after[-1], row, ends[group], jnp.minimum(group, groups - 1), 0, inner * (group < groups))


def of_grouped_inner(tiling: Tiling, rows: int, inner: int, sizes: Array) -> Spans:
    """Each group of the inner axis has a result of its own."""
    bounds, row = _bounds(sizes, inner)[:, None], np.arange(0, rows, tiling.height)
    return _spans(len(sizes) * len(row), row, rows, np.arange(len(sizes))[:, None], bounds[:-1], bounds[1:])


def located(tiling: Tiling, table: Ref, count: Array, across: int, tile: Array) -> tuple[Array, Span, Array]:
    """The span's number, the span and the first column of a tile, with so many tiles `across` the result."""
    spans = max(1, tiling.band // tiling.height)
    band, rest = divided(tile, spans * across)
    height = jnp.minimum(spans, count - band * spans)
    column = lax.div(rest, height)
    index = band * spans + rest - column * height
    return index, Span(*(table[index, i] for i in range(len(Span._fields)))), column * tiling.columns
