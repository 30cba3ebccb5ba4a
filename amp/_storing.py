"""The forms in which `amp.inference` stores an array, and the way back to its fp32 numbers.

A stored array is a half array, or a plain dict of two arrays, so that checkpoints and exported functions
need nothing of ours to hold it.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._passes.job import Stored
from ._passes.plan import Choice
from ._passes.precision.centring import shared_part
from ._run import warn
from ._trace import is_array
from .graph import _compat
from .graph._ir import FLOAT32, HALF_TYPES
from .graph._sharding import varying_alike
from .graph._source import explain

ROUNDED, SCALE, SHARED = "rounded", "channel_scale", "shared_part"
_E4M3 = jnp.float8_e4m3fn
# With fewer representable numbers below its peak, an array is off by a percent or more.
_FEWEST_STEPS = 128


def is_packed(item: Any) -> bool:
    return isinstance(item, Mapping) and set(item) in ({ROUNDED, SCALE}, {ROUNDED, SHARED})


def is_stored(leaf: Any) -> bool:
    return is_packed(leaf) or (is_array(leaf) and leaf.dtype in HALF_TYPES)


def is_storable(leaf: Any) -> bool:
    return is_stored(leaf) or (is_array(leaf) and jax.typeof(leaf).dtype == FLOAT32)


def parts_of(leaf: Any) -> list[Any]:
    """The rounded numbers, and then their companion if they have one."""
    return [leaf[ROUNDED], leaf[SCALE if SCALE in leaf else SHARED]] if is_packed(leaf) else [leaf]


def operands_of(leaf: Any) -> list[Any]:
    """Under `shard_map`, a companion is marked as differing between the same devices as its array."""
    return varying_alike(parts_of(leaf)) if is_packed(leaf) else [leaf]


def form_of(leaf: Any) -> Stored:
    rounded, *companion = parts_of(leaf)
    if not companion:
        return Stored(rounded.dtype)
    aval = jax.typeof(companion[0]).update(manual_axis_type=jax.typeof(rounded).manual_axis_type)
    return Stored(rounded.dtype, **{"scale" if SCALE in leaf else "shared_part": aval})


def as_fp32_shape(leaf: Any) -> Any:
    """A new stand-in for the array that a leaf stands for."""
    return _compat.placeholder(jax.typeof(parts_of(leaf)[0]).update(dtype=FLOAT32, weak_type=False))


def widened(leaf: Any) -> Array:
    rounded, *companion = (jnp.asarray(part, FLOAT32) for part in parts_of(leaf))
    if not companion:
        return rounded
    return rounded * companion[0] if SCALE in leaf else rounded + companion[0]


def size_in_bytes(leaf: Any) -> Any:
    return sum(part.size * part.dtype.itemsize for part in parts_of(leaf))


def store(leaf: Any, choice: Choice, half: Any, name: str, *, shapes_only: bool) -> Any:
    """An array in the chosen form. Only a head's form depends on its numbers, where those are known."""
    if choice.form == "fp32" or is_packed(leaf) or (choice.form != "float8" and leaf.dtype == half):
        return leaf
    has_numbers = not isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer)
    convert: Any = functools.partial(_rounded, half=half)
    if choice.form == "float8":
        convert = functools.partial(_in_float8, axes=choice.axes)
    elif choice.form == "head" and has_numbers and _gains_by_centring(leaf, choice.axes, half):
        convert = functools.partial(_centred, axes=choice.axes, half=half)

    if shapes_only or isinstance(leaf, jax.ShapeDtypeStruct):
        return _placed_like(jax.eval_shape(convert, leaf), leaf, _as_shape_on)
    if not has_numbers:
        return convert(leaf)
    # This also waits for each array in turn, so that only one is on its way to the device at a time.
    _check_range(float(_peak(leaf)), half, name)
    return _placed_like(convert(leaf), leaf, jax.device_put)


def _check_range(peak: float, half: Any, name: str) -> None:
    limits, fix = jnp.finfo(half), f'pass dtype="bfloat16", or deny=["param:{name}"].'
    cause = f"{name} holds numbers up to {peak:.3g}, which {np.dtype(half)}"
    if peak > float(limits.max):
        raise OverflowError(explain(f"{cause} cannot hold.", fix))
    # Only a warning, as real checkpoints have weights that have decayed to nothing.
    if 0 < peak < _FEWEST_STEPS * float(limits.smallest_subnormal):
        warn(explain(f"{cause} rounds coarsely or to zero.", fix))


def _placed_like(stored: Any, original: Any, place: Any) -> Any:
    """The compiler may name the same split differently, and a jitted caller would take that for a change."""
    sharding = getattr(original, "sharding", None)
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return stored
    if is_packed(stored):
        return {**stored, ROUNDED: place(stored[ROUNDED], sharding)}
    return place(stored, sharding)


def _as_shape_on(shape: Any, sharding: Any) -> Any:
    return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding)


# Each of these is one compiled program, so that no fp32 temporary is as large as the array.
@functools.partial(jax.jit, static_argnames="half")
def _rounded(array: Array, half: Any) -> Array:
    return array.astype(half)


@jax.jit
def _peak(array: Array) -> Array:
    return jnp.max(jnp.abs(array.astype(FLOAT32)), where=jnp.isfinite(array), initial=0)


@functools.partial(jax.jit, static_argnames="axes")
def _in_float8(array: Array, axes: tuple[int, ...]) -> dict[str, Array]:
    array, largest = array.astype(FLOAT32), float(jnp.finfo(_E4M3).max)
    peak = jnp.max(jnp.abs(array), axes, keepdims=True)
    # A power of two costs a floating-point number no digits, and makes scaling it back exact.
    scale = jnp.ldexp(jnp.ones_like(peak), jnp.frexp(jnp.maximum(peak / largest, 1e-30))[1])
    return {ROUNDED: (array / scale).astype(_E4M3), SCALE: scale}


def _shared_where_it_helps(array: Array, axes: tuple[int, ...], half: Any) -> Array:
    """Zero for the features whose rounding it would not improve, as in a checkpoint that was half."""
    array, limits = array.astype(FLOAT32), jnp.finfo(half)

    def error(x: Array) -> Array:
        # XLA may drop a conversion to half and back, but not this.
        rounded = jax.lax.reduce_precision(x, int(limits.nexp), int(limits.nmant))
        return jnp.sum(jnp.square(rounded - x), axes, keepdims=True)

    shared = shared_part(array, axes)
    return jnp.where(2 * error(array - shared) < error(array), shared, 0)


@functools.partial(jax.jit, static_argnames=("axes", "half"))
def _gains_by_centring(array: Array, axes: tuple[int, ...], half: Any) -> Array:
    return jnp.any(_shared_where_it_helps(array, axes, half) != 0)


@functools.partial(jax.jit, static_argnames=("axes", "half"))
def _centred(array: Array, axes: tuple[int, ...], half: Any) -> dict[str, Array]:
    shared = _shared_where_it_helps(array, axes, half)
    return {ROUNDED: (array - shared).astype(half), SHARED: shared}
