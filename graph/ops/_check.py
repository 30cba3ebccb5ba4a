"""Argument checks. Each takes a label such as "conv2d's stride" and returns the value in one form.

One form matters because attributes key a cache, in which 1, 1.0 and True would collide.
"""

import math
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._sharding import varying_alike
from .._source import explain

Ints = int | Sequence[int]

_CHANNELS_FIRST = ("NC", "NCL", "NCHW", "NCDHW")
_CHANNELS_LAST = ("NLC", "NHWC", "NDHWC")


def invalid(cause: str, fix: str) -> ValueError:
    return ValueError(explain(cause, fix))


def mistyped(cause: str, fix: str) -> TypeError:
    return TypeError(explain(cause, fix))


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def array(label: str, value: Any) -> Array:
    """`value` as an array of floats, integers or booleans."""
    fix = "pass a JAX or NumPy array of real numbers."
    try:
        x = jnp.asarray(value)
    except (TypeError, ValueError):
        raise mistyped(f"{label} must be an array, not {type(value).__name__}.", fix) from None
    if not (is_float(x) or jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == jnp.bool_):
        raise mistyped(f"{label} has dtype {x.dtype}.", fix)
    return x


def data(op: str, **operands: Any) -> list[Array]:
    """The operands in one float dtype that holds all the floats among them."""
    arrays = [array(f"{op}'s {name}", value) for name, value in operands.items()]
    dtypes = {x.dtype for x in arrays if is_float(x)}
    if len(dtypes) != 1:
        dtypes = {np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)}
    (dtype,) = dtypes
    return varying_alike([jnp.asarray(x, dtype) for x in arrays])


def parameter(label: str, value: Any, shape: tuple[int, ...]) -> Array | None:
    """An optional scale, bias or statistic, which keeps its own dtype."""
    if value is None:
        return None
    x = array(label, value)
    if x.shape != shape:
        cause = f"{label} has shape {x.shape}, but the input needs {shape}."
        raise invalid(cause, "pass one value per channel, and check which axis holds the channels.")
    return x


def indices(label: str, value: Any) -> Array:
    x = array(label, value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise mistyped(f"{label} must be integers, not {x.dtype}.", "convert them with .astype(jnp.int32).")
    # A narrow type cannot hold the size that it is compared with.
    return x.astype(jnp.int32) if x.dtype.itemsize < 4 else x


def rank(label: str, x: Array, layout: str, low: int, high: float | None = None) -> None:
    """Require `low` axes, or from `low` to `high`."""
    if not low <= x.ndim <= (low if high is None else high):
        raise invalid(f"{label} has shape {x.shape}, but must be {layout}.", f"reshape it to {layout}.")


def _scalar(label: str, value: Any, kind: str) -> Any:
    if is_traced(value):
        fix = "pass a Python value; under jax.jit, mark that argument as static."
        raise mistyped(f"{label} is a traced array, but must be known while tracing.", fix)
    if isinstance(value, np.generic | np.ndarray | Array) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, int | float):
        raise mistyped(f"{label} must be {kind}, not {value!r}.", f"pass {kind}.")
    return value


def number(label: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    result = float(_scalar(label, value, "a number"))
    if not (math.isfinite(result) and low <= result <= high):
        bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}"
        wanted = "a finite number" + (bounds if low > -math.inf else "")
        raise invalid(f"{label} is out of range: {result}.", f"pass {wanted}.")
    return result


def integer(label: str, value: Any, low: float = -math.inf) -> int:
    result = _scalar(label, value, "an integer")
    if not float(result).is_integer():
        raise mistyped(f"{label} must be an integer, not {result}.", "pass an integer.")
    if result < low:
        raise invalid(f"{label} is out of range: {result}.", f"pass an integer of at least {low}.")
    return int(result)


def flag(label: str, value: Any) -> bool:
    result = _scalar(label, value, "True or False")
    if result not in (0, 1):
        raise mistyped(f"{label} must be True or False, not {result}.", "pass True or False.")
    return bool(result)


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray | Array) and value.ndim > 0)


def two(label: str, value: Any) -> tuple[Any, Any]:
    """One value for both spatial axes, or (height, width)."""
    if not is_sequence(value):
        return value, value
    if len(value) != 2:
        raise invalid(f"{label} has {len(value)} values.", "pass one value, or (height, width).")
    return value[0], value[1]


def pair(label: str, value: Any, low: int = 1) -> tuple[int, int]:
    height, width = two(label, value)
    return integer(label, height, low), integer(label, width, low)


def choice(label: str, value: Any, options: Collection[str]) -> str:
    if isinstance(value, str) and value in options:
        return str(value)
    folded = {option.lower(): option for option in options}
    near = get_close_matches(str(value).lower(), folded, n=1)
    hint = f" Did you mean {folded[near[0]]!r}?" if near else ""
    raise invalid(f"{label} cannot be {value!r}.{hint}", f"use one of {', '.join(map(repr, options))}.")


def axis(label: str, value: Any, x: Array) -> int:
    """An axis of `x`, counted from the front."""
    index = integer(label, value)
    if not -x.ndim <= index < x.ndim:
        fix = f"pass an axis from {-x.ndim} to {x.ndim - 1}." if x.ndim else "pass an array with an axis."
        raise invalid(f"{label} is {index}, but the input has shape {x.shape}.", fix)
    return index % x.ndim


def axes(label: str, value: Any, x: Array) -> tuple[int, ...]:
    found = sorted(axis(label, item, x) for item in (value if is_sequence(value) else [value]))
    if not found or len(set(found)) < len(found):
        raise invalid(f"{label} cannot be {value!r}.", "name at least one axis, and each only once.")
    return tuple(found)


def groups(op: str, value: Any, **channels: int) -> int:
    count = integer(f"{op}'s groups", value, low=1)
    for side, size in channels.items():
        if size % count:
            cause = f"{op} cannot split {size} {side} channels into {count} groups."
            raise invalid(cause, "choose a number of groups that divides the channels.")
    return count


def channels_first(op: str, data_format: Any) -> bool:
    """Only the place of the C matters, so the default "NCHW" serves any rank."""
    return choice(f"{op}'s data_format", data_format, _CHANNELS_FIRST + _CHANNELS_LAST) in _CHANNELS_FIRST


def channel_axis(op: str, x: Array, data_format: Any) -> int:
    first = channels_first(op, data_format)
    rank(f"{op}'s x", x, "[batch, channels, ...]" if first else "[batch, ..., channels]", 2, math.inf)
    return 1 if first else x.ndim - 1
