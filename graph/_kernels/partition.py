"""Telling XLA how to share out a call that it cannot see into, whose operands it would otherwise gather."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning

from .._compat import device_grid, sharding_of_grid
from .._varied import Function
from .platforms import Exported, on_each_device

# For each axis of an array, a name if it may be split among devices, and None if the kernel needs it whole.
# Trailing Nones may be left out.
Axes = tuple[str | None, ...]
# The copy engine moves rows of whole 16-byte words.
_ALIGNED = 8
# The dtype of a result that is the largest of the devices' own. As bits, magnitudes order with NaN on top.
PEAK = np.dtype(np.uint32)


class Signature(NamedTuple):
    operands: tuple[Axes, ...]
    results: tuple[Axes, ...]
    shared: frozenset[int] = frozenset()  # The operands that may have size 1 on any axis.
    exported: Exported = Exported.NEVER


class _Array(NamedTuple):
    type: Any
    axes: dict[str, int]  # Those that have a name, and a size above 1.


def partitioned(local: Function, signature: Signature, types: Sequence[Any], *operands: Array) -> Any:
    """`local` on each device's part of the operands. The whole results have these `types`."""
    function = custom_partitioning(lambda *given: on_each_device(local, types, *given))
    partition = functools.partial(_partition, local, signature, _manual_groups())
    function.def_partition(
        partition,
        infer_sharding_from_operands=lambda *given: partition(*given)[2],  # If Shardy is switched off.
        decode_shardings=False,
        sharding_rule=_rule(signature, operands, types),
    )
    return function(*operands)


def _manual_groups() -> list[list[int]] | None:
    """Inside a `shard_map`, each set of devices that XLA still shares the work among."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return None
    manual = [mesh.axis_names.index(axis) for axis in mesh.manual_axes]
    devices = np.moveaxis(np.arange(mesh.size).reshape(mesh.axis_sizes), manual, range(len(manual)))
    groups: list[list[int]] = devices.reshape(math.prod(devices.shape[: len(manual)]), -1).tolist()
    return groups


def _arrays(signature: Signature, operands: Sequence[Any], results: Sequence[Any]) -> list[_Array]:
    pairs = zip((*operands, *results), (*signature.operands, *signature.results), strict=True)
    return [
        _Array(x, {name: d for d, name in enumerate(axes) if name and x.shape[d] > 1}) for x, axes in pairs
    ]


def _rule(signature: Signature, operands: Sequence[Any], results: Sequence[Any]) -> SdyShardingRule:
    """Tells Shardy which axes are split alike. Every other axis gets a name of its own."""
    own = (f"own{i}" for i in itertools.count())

    def mapping(x: _Array) -> ArrayMapping:
        names = {d: name for name, d in x.axes.items()}
        return ArrayMapping(*(names.get(d) or next(own) for d in range(x.type.ndim)))

    mappings = tuple(map(mapping, _arrays(signature, operands, results)))
    return SdyShardingRule(mappings[: len(operands)], mappings[len(operands) :])


def _partition(
    local: Function, signature: Signature, groups: list[list[int]] | None, _: Any, operands: Any, results: Any
) -> tuple[Any, Function, list[Any], tuple[Any, ...]]:
    """XLA asks which shardings the call takes and gives, and what one device runs. It reshards to those."""
    arrays, count = _arrays(signature, operands, results), len(operands)
    devices = sorted(operands[0].sharding.device_set, key=lambda device: device.id)
    # In a `shard_map`, XLA numbers the devices within their group, so a sum can only name all of them. The
    # operands count too, so that a call is split as the one that gives their gradients will be.
    floats = [
        x
        for i, x in enumerate(arrays)
        if groups and i not in signature.shared and jnp.issubdtype(x.type.dtype, jnp.floating)
    ]
    places = _places(arrays, floats)
    names, grid = list(places), _grid(places)
    tiles = [_tiles(grid, names, x) for x in arrays]

    def combined(x: Array, result: _Array) -> Array:
        lacking = [i for i, name in enumerate(names) if name not in result.axes]
        if not lacking or not (x.dtype == PEAK or jnp.issubdtype(x.dtype, jnp.floating)):
            return x
        ways = math.prod(grid.shape[i] for i in lacking)
        among = groups or np.moveaxis(grid, lacking, range(-len(lacking), 0)).reshape(-1, ways).tolist()
        if x.dtype == PEAK:
            largest: Array = lax.pmax(x, "devices", axis_index_groups=among)
            return largest
        total: Array = lax.psum(x.astype(np.float32), "devices", axis_index_groups=among)
        return (total / (len(among[0]) // ways)).astype(x.dtype)

    def on_a_device(*given: Array) -> list[Array]:
        types = [
            jax.core.ShapedArray(tuple(map(int.__floordiv__, x.shape, tile.shape)), x.dtype)
            for x, tile in zip(results, tiles[count:], strict=True)
        ]
        # The mesh that is in scope while XLA compiles has nothing to do with this program.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return list(map(combined, on_each_device(local, types, *given), arrays[count:]))

    shardings = [sharding_of_grid(devices, tile) for tile in tiles]
    mesh = jax.sharding.Mesh(np.array(devices), ("devices",))
    return mesh, on_a_device, shardings[count:], tuple(shardings[:count])


def _places(arrays: Sequence[_Array], all_or_none: Sequence[_Array]) -> dict[str, np.ndarray]:
    """For each name that is split, the part that each device has. The largest arrays stay as they are."""

    def is_allowed(places: Mapping[str, np.ndarray]) -> bool:
        _, copies = np.unique(list(places.values()), axis=1, return_counts=True)
        is_grid = len(copies) == math.prod(x.max() + 1 for x in places.values()) and len({*copies}) == 1
        return is_grid and all(len({name in x.axes for name in places}) == 1 for x in all_or_none)

    places: dict[str, np.ndarray] = {}
    for x in sorted((x for x in arrays if x.type.sharding is not None), key=lambda x: -x.type.size):
        grid = device_grid(x.type.sharding, x.type.ndim)
        indices = np.unravel_index(np.argsort(grid, axis=None), grid.shape)
        for name, axis in x.axes.items():
            # What does not divide its axis evenly holds copies instead.
            ways = math.gcd(grid.shape[axis], *(_most_parts(y, name) for y in arrays if name in y.axes))
            more = places | {name: indices[axis] // (grid.shape[axis] // ways)}
            if ways > 1 and name not in places and is_allowed(more):
                places = more
    return places


def _most_parts(x: _Array, name: str) -> int:
    size: int = x.type.shape[x.axes[name]]
    is_half_row = x.axes[name] == x.type.ndim - 1 and x.type.dtype.itemsize == 2
    return size // _ALIGNED if is_half_row and size % _ALIGNED == 0 else size


def _grid(places: Mapping[str, np.ndarray]) -> np.ndarray:
    """The devices by [*names, copies]."""
    order = np.lexsort(list(places.values())[::-1]) if places else np.zeros(1, int)
    return order.reshape(*(x.max() + 1 for x in places.values()), -1)


def _tiles(grid: np.ndarray, names: Sequence[str], x: _Array) -> np.ndarray:
    """The devices by [*the array's axes, copies]."""
    used = {axis: names.index(name) for name, axis in x.axes.items() if name in names}
    ways = [grid.shape[used[axis]] if axis in used else 1 for axis in range(x.type.ndim)]
    return np.moveaxis(grid, list(used.values()), range(len(used))).reshape(*ways, -1)
