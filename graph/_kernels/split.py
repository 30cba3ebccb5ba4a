"""Running a kernel on each device's part of its operands, under any mesh and under `vmap`."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from .._sharding import varying_alike, with_result_sharding
from .._varied import Function, of_varied, select
from .partition import PEAK, Axes, Signature, partitioned
from .platforms import Exported, has_symbolic_size, on_cuda

__all__ = ["PEAK", "Axes", "is_partly_manual", "on_parts"]


def on_parts(
    native: Function,
    stand_in: Function,
    operands: Sequence[Axes],
    results: Sequence[Axes],
    shared: Iterable[int] = (),
    exported: Exported = Exported.NEVER,
) -> Function:
    """`native` on each device's part where it is lowered for CUDA, and else `stand_in` on the whole arrays.

    Both close over no traced value, and give a list of the same types. `native` is traced only when it is
    lowered, with no mesh in scope. The result cannot be differentiated.

    Axes of one name are split alike, and the last axis of a half array stays a multiple of 8. A float result
    that lacks a name is a sum along it, and a uint32 (`PEAK`) is the largest; any other must be the same all
    along it. An operand may have size 1 where others have more, and one whose position is in `shared` may do
    so whatever the others have.
    """
    signature = Signature(tuple(operands), tuple(results), frozenset(shared), exported)

    def run(*arrays: Array) -> list[Array]:
        function, mesh = _mappable(native, stand_in, signature), jax.sharding.get_abstract_mesh()
        rest = {*mesh.axis_names} - {*mesh.manual_axes}
        if mesh.manual_axes and rest and not is_partly_manual():
            # JAX would ask XLA to partition the call, which fails where there is nothing left to split.
            function = jax.shard_map(function, in_specs=P(), out_specs=P(), axis_names=rest)
        return list(with_result_sharding(function, _explicit(signature, arrays))(*varying_alike(arrays)))

    return run


def is_partly_manual() -> bool:
    """Whether this is the body of a `shard_map` that leaves XLA some devices to share it among."""
    mesh = jax.sharding.get_abstract_mesh()
    rest = (size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
    return bool(mesh.manual_axes) and any(size > 1 for size in rest)


def _explicit(signature: Signature, arrays: Sequence[Array]) -> list[Any] | None:
    """The results' shardings, where types must state them. The largest operand has the first say."""
    types = list(map(jax.typeof, arrays))
    mesh = next((x.sharding.mesh for x in types if x.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return None
    splits: dict[str | None, Any] = {}
    taken: set[str] = set()
    for x, axes in sorted(zip(types, signature.operands, strict=True), key=lambda pair: -pair[0].size):
        for name, split in zip(axes, x.sharding.spec, strict=False):
            if name and split and name not in splits and taken.isdisjoint(jax.tree.leaves(split)):
                splits[name] = split
                taken.update(jax.tree.leaves(split))
    return [jax.NamedSharding(mesh, P(*map(splits.get, axes))) for axes in signature.results]


def _mappable(native: Function, stand_in: Function, signature: Signature, depth: int = 0) -> Function:
    """A mapped axis stays apart until it is on the device: merged any earlier, it could not be split."""

    @jax.custom_batching.custom_vmap
    def function(*arrays: Array) -> list[Array]:
        traced = jax.make_jaxpr(lambda *given: varying_alike([given[0], *stand_in(*given)])[1:])(*arrays)
        local = functools.partial(partitioned, native, signature, traced.out_avals)
        return on_cuda(local, stand_in, *arrays, exported=signature.exported)

    @function.def_vmap
    def _(size: int, batched: Sequence[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        if has_symbolic_size(arrays):
            results = jax.vmap(stand_in, [0 if is_mapped else None for is_mapped in batched])(*arrays)
            return list(results), [True] * len(results)
        mapped, shared, unmapped = list(batched), frozenset[int](), _looped
        if rows := _rows(signature, batched):
            most = max(
                x.shape[has_axis] for x, has_axis in select([*zip(arrays, batched, strict=True)], rows)
            )
            shared = signature.shared | {
                i for i, x in enumerate(arrays) if rows[i] and x.shape[batched[i]] < most
            }
            arrays = tuple(
                lax.broadcast(x, (1 if i in shared else size,)) if rows[i] and not batched[i] else x
                for i, x in enumerate(arrays)
            )
            mapped, unmapped = rows, _folded
        name = f"mapped{depth}"
        operands = (
            (name,) * has_axis + axes for axes, has_axis in zip(signature.operands, mapped, strict=True)
        )
        wider = Signature(
            tuple(operands), tuple((name, *axes) for axes in signature.results), shared, signature.exported
        )
        local, plain = (functools.partial(unmapped, fn, mapped) for fn in (native, stand_in))
        results = _mappable(local, plain, wider, depth + 1)(*arrays)
        return results, [True] * len(results)

    return function


def _rows(signature: Signature, batched: Sequence[bool]) -> list[bool] | None:
    """Which operands have the results' first axis, if a mapped axis can be merged into that.

    Every mapped operand must have it, and all that have it must start with it.
    """
    first = signature.results[0][:1]
    if not any(first) or any(axes[:1] != first for axes in signature.results):
        return None
    rows = [first[0] in axes for axes in signature.operands]
    needed = [has_rows or is_mapped for has_rows, is_mapped in zip(rows, batched, strict=True)]
    return (
        rows if any(rows) and all(axes[:1] == first for axes in select(signature.operands, needed)) else None
    )


def _folded(fn: Function, mapped: Sequence[bool], *arrays: Array) -> list[Array]:
    given = select(arrays, mapped)
    leading = jnp.broadcast_shapes(*(x.shape[:2] for x in given))

    def fold(x: Array) -> Array:
        x = x if x.shape[:2] == (1, 1) else jnp.broadcast_to(x, leading + x.shape[2:])
        return lax.collapse(x, 0, 2)

    return [x.reshape(leading + x.shape[1:]) for x in of_varied(fn, arrays, mapped)(*map(fold, given))]


def _looped(fn: Function, mapped: Sequence[bool], *arrays: Array) -> list[Array]:
    return list(lax.map(lambda one: of_varied(fn, arrays, mapped)(*one), select(arrays, mapped)))
