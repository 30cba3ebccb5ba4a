"""A few rows of a large table, whose gradient is a gather from those rows' sums.

JAX's gradient scatters into an fp32 array of the table's size, which has to be written first and read back
afterwards. A gather fuses with the optimizer that reads it, so that array is never stored.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._device import Device
from .._sharding import most_devices
from .kernel import Call, Kernel
from .terms import INT

# With more rows looked up than one in so many, summing them apart costs what it saves.
_SPARSEST = 3


class Lookup(NamedTuple):
    """A gather of whole rows, one for each element of an array of this shape."""

    shape: tuple[int, ...]
    mode: lax.GatherScatterMode
    fill: float | None


def _rows(lookup: Lookup, table: Array, indices: Array) -> Array:
    numbers = lax.GatherDimensionNumbers((len(lookup.shape),), (0,), (0,))
    indices, sizes = indices.reshape(*lookup.shape, 1), (1, table.shape[1])
    return lax.gather(table, indices, numbers, sizes, mode=lookup.mode, fill_value=lookup.fill)


def _forward(lookup: Lookup, table: Array, indices: Array) -> list[Array]:
    return [_rows(lookup, table, indices)]


def _backward(
    lookup: Lookup, _wanted: Any, operands: Sequence[Array], _residuals: Any, cotangents: Sequence[Array]
) -> list[Array]:
    (table, indices), (cotangent,) = operands, cotangents
    (size, width), count = table.shape, indices.size
    # As in JAX, an index that is out of range has a gradient only if it is clipped.
    mode = lookup.mode if lookup.mode == lax.GatherScatterMode.CLIP else lax.GatherScatterMode.FILL_OR_DROP
    rows = _rows(Lookup(lookup.shape, mode, size), lax.broadcasted_iota(INT, (size, 1), 0), indices).ravel()
    # A row's sum goes where it was first looked up. The other rows' place is beyond the sums, and reads zero.
    places = jnp.full(size, count, INT).at[rows].min(lax.iota(INT, count), mode="drop")
    targets = places.at[rows].get(mode="fill", fill_value=count)
    sums = (
        jnp.zeros((count, width), table.dtype).at[targets].add(cotangent.reshape(count, width), mode="drop")
    )
    return [sums.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)]


def _refuses(call: Call, device: Device) -> str | None:
    table, indices = call.operands
    if not device.capability:
        return f"a gather beats a scatter on a GPU, and this runs on {device.name}"
    if most_devices(table) > 1:
        return "on several devices, each would need the others' indices"
    count, size = math.prod(indices.shape), table.shape[0]
    return f"it reads {count:,} rows of only {size:,}" if count * _SPARSEST > size else None


SUMMED_ROWS = Kernel(
    "summed_rows",
    lambda _: "whose gradient is a gather from the sums of the rows that were read",
    _forward,
    _backward,
    _refuses,
)
