"""A few rows of a large table, whose gradient is a gather from those rows' sums.

JAX's gradient scatters into an fp32 array of the table's size, which has to be written first and read back
afterwards. A gather fuses with the optimizer that reads it, so that array is never stored.

It is a primitive for the sake of `vmap`, which would give each example a gradient of the table's size if
it only saw a derivative rule.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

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


def _rows(table: Array, indices: Array, *, lookup: Lookup) -> Array:
    numbers = lax.GatherDimensionNumbers((len(lookup.shape),), (0,), (0,))
    indices, sizes = indices.reshape(*lookup.shape, 1), (1, table.shape[1])
    return lax.gather(table, indices, numbers, sizes, mode=lookup.mode, fill_value=lookup.fill)


def _tangent(of_table: Array, _: Array, indices: Array, *, lookup: Lookup) -> Any:
    return _LOOKUP.bind(of_table, indices, lookup=lookup._replace(fill=0))


def _transpose(cotangent: Any, table: Any, indices: Array, *, lookup: Lookup) -> list[Array | None]:
    (size, width), count = table.aval.shape, indices.size
    # As in JAX, an index that is out of range has a gradient only if it is clipped.
    mode = lookup.mode if lookup.mode == lax.GatherScatterMode.CLIP else lax.GatherScatterMode.FILL_OR_DROP
    every = lax.broadcasted_iota(INT, (size, 1), 0)
    rows = _rows(every, indices, lookup=Lookup(lookup.shape, mode, size)).ravel()
    # A row's sum goes where it was first looked up. The other rows' place is beyond the sums, and reads zero.
    places = jnp.full(size, count, INT).at[rows].min(lax.iota(INT, count), mode="drop")
    targets = places.at[rows].get(mode="fill", fill_value=count)
    terms = ad.instantiate_zeros(cotangent).reshape(count, width)
    sums = jnp.zeros_like(terms).at[targets].add(terms, mode="drop")
    return [sums.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False), None]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, lookup: Lookup) -> tuple[Any, int]:
    """Examples that share the table are one larger lookup."""
    table, indices = operands
    if axes[0] is not None or axes[1] is None or indices.size * _SPARSEST > len(table):
        return jax.vmap(functools.partial(_rows, lookup=lookup), tuple(axes))(table, indices), 0
    indices = jnp.moveaxis(indices, axes[1], 0)
    return _LOOKUP.bind(table, indices, lookup=lookup._replace(shape=(len(indices), *lookup.shape))), 0


_LOOKUP = Primitive("amp_lookup")
_LOOKUP.def_impl(_rows)
_LOOKUP.def_abstract_eval(
    lambda table, _, lookup: jax.core.ShapedArray((*lookup.shape, table.shape[1]), table.dtype)
)
mlir.register_lowering(_LOOKUP, mlir.lower_fun(_rows, multiple_results=False))
ad.defjvp(_LOOKUP, _tangent, None)
ad.primitive_transposes[_LOOKUP] = _transpose
batching.primitive_batchers[_LOOKUP] = _batch


def _refuses(call: Call, device: Device) -> str | None:
    table, indices = call.operands
    if not device.capability:
        return f"a gather beats a scatter on a GPU, and this runs on {device.name}"
    if most_devices(table) > 1 or not all(x.sharding.mesh.empty for x in call.operands):
        return "on several devices, each would need the others' indices"
    count, size = math.prod(indices.shape), table.shape[0]
    return f"it reads {count:,} rows of only {size:,}" if count * _SPARSEST > size else None


def _forward(lookup: Lookup, table: Array, indices: Array) -> list[Array]:
    return [_LOOKUP.bind(table, indices, lookup=lookup)]


SUMMED_ROWS = Kernel(
    "summed_rows",
    lambda _: "whose gradient is a gather from the sums of the rows that were read",
    _forward,
    refuses=_refuses,
)
