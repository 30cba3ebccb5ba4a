"""Ops on arrays whose type says how they are split among devices.

JAX asks for `out_sharding` wherever a result's is ambiguous, and a layer has nobody to ask. So each axis of a
result is split like the operand's axis that it comes from.
"""

from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding

# An operand and one of its axes.
Source = tuple[Array, int]


def sharding_from(*sources: Source | None, operands: tuple[Array, ...]) -> NamedSharding | None:
    """For a result with one source for each axis, or None if no operand is split.

    A mesh axis goes to the first that has it: a batch stays split, and a weight split the same way is
    gathered.
    """
    split = [jax.typeof(x).sharding for x in operands if any(jax.typeof(x).sharding.spec)]
    if not split:
        return None
    spec: list[Any] = []
    taken: set[Any] = set()
    for source in sources:
        names = () if source is None else _mesh_axes(*source)
        spec.append(tuple(name for name in names if name not in taken) or None)
        taken.update(names)
    return NamedSharding(split[0].mesh, jax.P(*spec))


def axes_of(x: Array, stop: int | None = None) -> list[Source]:
    return [(x, axis) for axis in range(x.ndim)[:stop]]


def split_like(x: Array, model: Array) -> Array:
    sharding = sharding_from(*axes_of(model), operands=(x, model))
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def _mesh_axes(x: Array, axis: int) -> tuple[Any, ...]:
    names = jax.typeof(x).sharding.spec[axis]
    return names if isinstance(names, tuple) else () if names is None else (names,)
