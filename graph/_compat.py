"""Everything that depends on the JAX version, or on the layout of its equations."""

import contextlib
import functools
import importlib
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.extend.sharding import GSPMDSharding, get_op_sharding_from_serialized_proto

R = TypeVar("R")

# The parameters that hold the bodies of the primitives that we enter.
_BODY_PARAMS = {
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}
_JAXPR_TYPES = (core.Jaxpr, core.ClosedJaxpr)
_PLAIN_CALLS = frozenset({"call", "closed_call", "eval_jaxpr"})


def open_up(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and the values of its `constvars`. Open and closed jaxprs are one class from JAX 0.11."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def read_as(eqn: Any) -> tuple[str, Mapping[str, Any]]:
    """An equation's name and parameters. What `jax_remat3` traces is read as the op that it replaces."""
    held = eqn.params.get("_prim")
    match type(held).__name__:
        case "RematTraced":
            settings = {"policy": held.policy, "prevent_cse": getattr(held, "prevent_cse", True)}
            return "remat2", {"jaxpr": held.jaxpr, "differentiated": False, **settings}
        case "CheckpointName":
            return "name", {"name": held.name}
    return eqn.primitive.name, eqn.params


def bodies(name: str, params: Mapping[str, Any]) -> tuple[Any, ...]:
    if name == "cond":
        return tuple(params["branches"])
    return tuple(params[key] for key in _BODY_PARAMS.get(name, ()))


def with_bodies(name: str, params: Mapping[str, Any], closed: Sequence[Any]) -> dict[str, Any]:
    if name == "cond":
        return {**params, "branches": tuple(closed)}
    if name == "remat2":
        return {**params, "jaxpr": open_up(closed[0])[0]}
    return {**params, **dict(zip(_BODY_PARAMS[name], closed, strict=True))}


def inlinable_body(eqn: Any) -> Any | None:
    """The body of a call that means nothing beyond its body: no shardings, layouts or placement."""
    name, params = eqn.primitive.name, eqn.params
    if name in _PLAIN_CALLS:
        return next(nested_jaxprs(params))
    if name != "jit":
        return None
    shardings = (*params["in_shardings"], *params["out_shardings"])
    plain = (
        not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
        and not eqn.ctx.xla_metadata
        and getattr(eqn.ctx, "compute_type", getattr(eqn.ctx, "compute_on_context_manager", None)) is None
    )
    return params["jaxpr"] if plain else None


def nested_jaxprs(params: Mapping[str, Any]) -> Iterator[Any]:
    """Every jaxpr in an equation's parameters, those inside a hijax primitive object included."""

    def search(item: Any) -> Iterator[Any]:
        if isinstance(item, _JAXPR_TYPES):
            yield item
        elif isinstance(item, jax.stages.Traced):
            yield item.jaxpr
        elif isinstance(item, tuple | list):
            for part in item:
                yield from search(part)

    for key, item in params.items():
        if item is not None:
            yield from search(list(vars(item).values()) if key == "_prim" else item)


def grid_size(params: Mapping[str, Any]) -> int:
    """How often a Pallas kernel runs, as far as that is static. 1 for any other op."""
    grid = params["grid_mapping"].grid if "grid_mapping" in params else ()
    return math.prod(size for size in grid if isinstance(size, int))


def has_effects(eqn: Any) -> bool:
    """JAX also counts the use of a mesh axis as one, though that orders nothing."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def definition_file(jaxpr: Any) -> str:
    """The file that defines the function that was traced into `jaxpr`."""
    return open_up(jaxpr)[0].debug_info.func_filename or ""


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are loop constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def with_scan_counts(
    params: Mapping[str, Any], consts: int, carried: int, operands: int, results: int
) -> dict[str, Any]:
    """The parameters of a scan with so many loop constants and carries, and operands and results in all."""
    if "num_consts" in params:
        return {**params, "num_consts": consts, "num_carry": carried}
    return {**params, **_scan_layout(consts, carried, operands - consts - carried, results - carried)}


@functools.cache
def _scan_layout(consts: int, carried: int, sliced: int, stacked: int) -> dict[str, Any]:
    """The classes that describe it are private, so a scan with as many values is traced to get them."""

    def loop(*given: Any) -> Any:
        def trip(state: Any, slices: Any) -> Any:
            total = sum((*given[:consts], *state, *slices), jax.lax.iota("float32", 1)[0])
            return tuple(total + total for _ in state), tuple(total + total for _ in range(stacked))

        return jax.lax.scan(trip, given[consts : consts + carried], given[consts + carried :], length=2)

    shapes = [()] * (consts + carried) + [(2,)] * sliced
    traced = trace(loop, [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes])
    params = next(eqn.params for eqn in traced.eqns if eqn.primitive.name == "scan")
    return {name: params[name] for name in ("ft_in", "ft_out")}


def without_leading_axis(aval: Any) -> Any:
    return aval.update(shape=aval.shape[1:], sharding=aval.sharding.update(spec=aval.sharding.spec[1:]))


@functools.cache
def binary_params(primitive: Any) -> Mapping[str, Any]:
    """Those of `lax.add` or `lax.mul`, by its primitive."""
    scalar = jax.ShapeDtypeStruct((), "float32")
    return dict(trace(getattr(jax.lax, primitive.name), [scalar, scalar]).eqns[0].params)


def mapped_examples(array: Any) -> int:
    """How many examples the `vmap`s around a call hold in this argument. One outside a `jit` is not seen."""
    count = 1
    while isinstance(array, jax.core.Tracer):
        axis = getattr(array, "batch_dim", None)
        array = getattr(array, "primal", getattr(array, "val", None))
        if isinstance(axis, int) and isinstance(length := jax.numpy.shape(array)[axis], int):
            count *= length
    return count


def scope_names(name_stack: Any) -> tuple[str, ...]:
    """The `named_scope` entries of a name stack, without transformations such as `vmap(...)`."""
    return tuple(entry.name for entry in name_stack.stack if type(entry).__name__ == "Scope")


@contextlib.contextmanager
def own_tracebacks() -> Iterator[None]:
    """While JAX transforms an equation, all that it traces takes that equation's line. This suspends that."""
    # JAX ignores None, and records a new traceback in place of a false one, which must see no exception.
    stack = contextlib.ExitStack()
    stack.enter_context(source_info_util.user_context(cast(Any, False)))
    try:
        yield
    finally:
        stack.close()


def is_transposed(name_stack: Any) -> bool:
    """Whether an equation belongs to a backward pass."""
    return any(type(part).__name__ == "Transform" and part.name == "transpose" for part in name_stack.stack)


def bind(primitive: Any, params: Mapping[str, Any], operands: Sequence[Any]) -> list[Any]:
    results = primitive.bind(*operands, **primitive.get_bind_params(dict(params)))
    return list(results) if primitive.multiple_results else [results]


def shard_map_like(params: Mapping[str, Any], body: Callable[..., Any]) -> Callable[..., Any]:
    return jax.shard_map(
        lambda *operands: tuple(body(*operands)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        check_vma=params["check_vma"],
        axis_names=params["newly_manual_axes"],
    )


def within_shard_map(params: Mapping[str, Any], work: Callable[[], R]) -> R:
    """`work()`, with the manual axes of a `shard_map` in scope, so that it can trace code for its body."""
    results: list[R] = []

    def body() -> tuple[()]:
        results.append(work())
        return ()

    jax.eval_shape(shard_map_like({**params, "in_specs": (), "out_specs": ()}, body))
    return results[0]


def device_grid(sharding: Any, ndim: int) -> np.ndarray:
    """The partitioner's numbers for the devices, by [*the array's axes, copies]. One, if nothing is split."""
    tiling = sharding._to_xla_hlo_sharding(ndim)
    if not tiling.is_tiled():
        return np.zeros((1,) * (ndim + 1), int)
    return np.reshape(tiling.tile_assignment_devices(), (*tiling.tile_assignment_dimensions()[:ndim], -1))


def sharding_of_grid(devices: Sequence[Any], grid: np.ndarray) -> Any:
    """The inverse. No `NamedSharding` can split an array over a part of a mesh axis."""
    tiling = get_op_sharding_from_serialized_proto(b"")  # Replicated.
    if grid.size > grid.shape[-1]:
        tiling.type = type(tiling.type).OTHER
        tiling.replicate_on_last_tile_dim = grid.shape[-1] > 1
        tiling.tile_assignment_dimensions = grid.shape if grid.shape[-1] > 1 else grid.shape[:-1]
        tiling.tile_assignment_devices = grid.ravel().tolist()
    return GSPMDSharding(devices, tiling)


def trace(fn: Callable[..., Any], avals: Sequence[Any]) -> Any:
    """The closed jaxpr of `fn` on operands of these types."""
    # A fresh function, because `make_jaxpr` would hand back a stale trace of one that it has seen.
    return jax.make_jaxpr(lambda *operands: fn(*operands))(*map(placeholder, avals))


def placeholder(aval: Any) -> Any:
    """What stands for an array of this type as an argument of a trace."""
    if not isinstance(aval, jax.core.ShapedArray):
        return aval
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        weak_type=aval.weak_type,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        manual_axis_type=aval.manual_axis_type,
    )


def function_name(jaxpr: Any) -> str:
    return str(open_up(jaxpr)[0].debug_info.func_name)


def zeros_for(symbolic_zero: Any) -> Any:
    """An array in place of a `SymbolicZero`, sharded and varying over the mesh as its type says."""
    aval = symbolic_zero.aval
    zeros = jax.lax.full(
        aval.shape, 0, aval.dtype, sharding=None if aval.sharding.mesh.empty else aval.sharding
    )
    varying = tuple(aval.manual_axis_type.varying)
    return jax.lax.pcast(zeros, varying, to="varying") if varying else zeros


def guard_widened(array: Any, operand_dtype: Any) -> Any:
    """Before JAX 0.12, the CPU has no kernel for a bf16 product with an fp32 result once XLA has folded a
    transpose of an operand or of the result into it."""
    affected = operand_dtype == jax.numpy.bfloat16 and jax.__version_info__ < (0, 12)
    return jax.lax.optimization_barrier(array) if affected and platform() == "cpu" else array


def platform() -> str:
    """Where computations run unless their inputs say otherwise."""
    device = jax.default_device.value
    return str(getattr(device, "platform", device) or jax.default_backend())


def is_for_export(ctx: Any) -> bool:
    """Whether a lowering rule was called by `jax.export`."""
    return bool(ctx.module_context.lowering_parameters.for_export)


def is_for_one_gpu(ctx: Any) -> bool:
    """Whether a lowering rule's op is for CUDA alone, on one device or in a `shard_map` over all of them."""
    axes = ctx.module_context.axis_context
    is_local = (
        {*axes.manual_axes} == {*axes.mesh.axis_names} if hasattr(axes, "mesh") else axes.num_devices == 1
    )
    return bool(is_local) and tuple(ctx.module_context.platforms) == ("cuda",)


def cudnn_attention(
    dtype: Any, head: int, scale: float, causal: bool, window: int | None
) -> list[Callable[..., list[Any]]]:
    """cuDNN's calls `forward(query, key, value, *bias)` and `backward(the same, statistics, out, cotangent)`.

    JAX's function rounds the statistics to half, offers the backward call only as a pullback, makes that
    differentiate the bias, and refuses odd lengths even without one. So the two primitives are taken from a
    trace of it, with their parameters.
    """

    def attend(x: Any) -> Any:
        options = {"scale": scale, "is_causal": causal, "local_window_size": window and (window - 1, 0)}
        return jax.nn.dot_product_attention(x, x, x, implementation="cudnn", **cast(Any, options))

    def equations(jaxpr: Any) -> Iterator[Any]:
        for eqn in open_up(jaxpr)[0].eqns:
            yield eqn
            for inner in nested_jaxprs(eqn.params):
                yield from equations(inner)

    example = jax.ShapeDtypeStruct((1, 64, 1, head), dtype)
    found = {
        e.primitive.name: e for e in equations(jax.make_jaxpr(lambda x: jax.vjp(attend, x)[1](x))(example))
    }

    def call(name: str, *last_ranks: int) -> Callable[..., list[Any]]:
        eqn = found.get(f"dot_product_attention_{name}_wrapper")
        # After the value come the bias and six operands for padded, packed or paged sequences.
        if eqn is None or [x.aval.ndim for x in eqn.invars] != [4, 4, 4, *[1] * 7, *last_ranks]:
            raise NotImplementedError(f"JAX {jax.__version__} calls it in a way that is not known here")

        def run(*operands: Any) -> list[Any]:
            count = len(operands) - len(last_ranks)
            unused = [jax.numpy.zeros(0, dtype)] * (10 - count)
            params = {**eqn.params, "variadic_args": (count > 3, False)}  # A bias, and its gradient.
            return bind(eqn.primitive, params, [*operands[:count], *unused, *operands[count:]])

        return run

    return [call("fwd"), call("bwd", 3, 4, 4)]


def cudnn_version() -> int | None:
    """Such as 91002 for 9.10.2, if JAX's plugin for CUDA is installed."""
    for cuda in (13, 12):
        with contextlib.suppress(ImportError, AttributeError, RuntimeError):
            return int(importlib.import_module(f"jax_cuda{cuda}_plugin._versions").cudnn_get_version())
    return None


# Mosaic GPU changes from one patch release to the next. Our kernels are tested from the first to the last.
MOSAIC_VERSIONS = ("0.10.2", "0.12.2")
_MOSAIC_GAINED = {"concatenate": (0, 11, 0), "sqrt": (0, 11, 2)}  # Of the ops that our kernels may use.
MOSAIC_LACKS = frozenset(op for op, version in _MOSAIC_GAINED.items() if jax.__version_info__ < version)
# Whether Mosaic GPU's interpreter can multiply a tile that is in registers, or add a product to one.
INTERPRETS_REGISTER_OPERANDS = jax.__version_info__ >= (0, 12, 2)


def untested_mosaic() -> str | None:
    """The version of JAX, if it is outside `MOSAIC_VERSIONS`."""
    first, this, last = (
        tuple(map(int, re.findall(r"\d+", text)[:3]))
        for text in (MOSAIC_VERSIONS[0], jax.__version__, MOSAIC_VERSIONS[1])
    )
    return None if first <= this <= last else jax.__version__


def mosaic_load(ref: Any, layout: Any, *, optimized: bool = False) -> Any:
    """All of a ref, in a layout of registers. Before JAX 0.11 that takes an index, which then warns."""
    index = [()] * (jax.__version_info__ < (0, 11))
    return mosaic_gpu()[1].load(ref, *index, layout=layout, optimized=optimized)


def taking_refs(kernel: Any) -> Any:
    """Before JAX 0.11, a Mosaic GPU kernel can write to an operand only without its rule for `vmap`."""
    return kernel.fun if jax.__version_info__ < (0, 11) else kernel


def mosaic_store(ref: Any, array: Any) -> None:
    """From JAX 0.12, a plain assignment refuses to write only a part of a cache line."""
    module = mosaic_gpu()[1]
    if hasattr(module, "store"):
        module.store(ref, array, optimized=False)
    else:
        ref[...] = array


def mosaic_gpu() -> tuple[Any, Any, Any]:
    """Pallas, its Mosaic GPU module, and the class for buffers that share memory. They are slow to import."""
    if jax.__version_info__ < (0, 12, 2):
        module = importlib.import_module("jax.experimental.pallas.mosaic_gpu")
        return importlib.import_module("jax.experimental.pallas"), module, module.RefUnion
    pallas = importlib.import_module("jax.pallas")
    return pallas, importlib.import_module("jax.pallas.mosaic_gpu"), pallas.RefUnion


def lowered_mosaic_kernels() -> list[tuple[bytes, bytes]]:
    """The hash and the module of each kernel that this process has lowered, in order."""
    return list(getattr(sys.modules.get("jax.experimental.mosaic.gpu.core"), "KNOWN_KERNELS", {}).items())


def mosaic_call(name: bytes, module: bytes) -> Callable[[Any], Any]:
    """One of those, fit only to be compiled. Each version of JAX reads some of these flags."""
    flags = {"use_custom_barrier": False, "skip_device_barrier": False, "uses_xla_collective_metadata": False}
    return lambda x: jax.ffi.ffi_call("mosaic_gpu_v2", x)(x, kernel_hash=name, module=module, **flags)


def draws_by_index(key_dtype: Any, params: Mapping[str, Any]) -> bool:
    """Whether `random_bits` gives whole words here, each a Threefry-2x32 hash of the key and its index."""
    is_threefry = key_dtype == jax.random.key_dtype("threefry2x32")
    plain = params["bit_width"] == 32 and params.get("num_streams", 1) == 1
    return bool(is_threefry and plain and jax.threefry_partitionable.value)
