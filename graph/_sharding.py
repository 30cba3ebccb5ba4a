"""Running code that was written for one device on arrays whose type says how they are split."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.sharding import AbstractMesh, use_abstract_mesh

R = TypeVar("R")


def is_sharded(x: Array) -> bool:
    """Whether its type says so. Such an array cannot be sliced or reduced at will."""
    return any(jax.typeof(x).sharding.spec)


def with_result_sharding(fn: Callable[..., R], sharding: Any) -> Callable[..., R]:
    """`fn` with an explicit sharding for each result, if one is given. The compiler shards the inside."""
    if sharding is None:
        return fn
    axes = jax.tree.leaves(sharding)[0].mesh.explicit_axes
    sharded: Callable[..., R] = jax.sharding.auto_axes(fn, axes=axes, out_sharding=sharding)
    return sharded


def varying_alike(operands: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, the operands marked as differing between the same devices.

    The gradient of that mark is the sum over devices. An op would add the mark after its cast, and so sum
    in half; a kernel would not add it at all.
    """
    own = [jax.typeof(x).manual_axis_type.varying for x in operands]
    missing = [tuple(sorted(frozenset().union(*own) - axes, key=str)) for axes in own]
    pairs = zip(operands, missing, strict=True)
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in pairs]


def outside_any_mesh(work: Callable[[], R]) -> R:
    """`work()` as on one device, with no mesh in scope and no check of which values vary between devices.

    Only a `shard_map` can switch that check off, so it runs in the body of one that computes nothing.
    """
    results: list[R] = []

    def body() -> tuple[()]:
        with use_abstract_mesh(AbstractMesh((), ())):
            results.append(work())
        return ()

    with use_abstract_mesh(AbstractMesh((), ())):
        mesh = AbstractMesh((1,), ("amp_one_device",))
        jax.eval_shape(jax.shard_map(body, mesh=mesh, in_specs=(), out_specs=(), check_vma=False))
    return results[0]


def most_devices(aval: Any) -> int:
    """That XLA may split an array of this type among."""
    mesh = aval.sharding.mesh
    if mesh.manual_axes:
        return math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
    return int(max(jax.device_count(), mesh.size))
