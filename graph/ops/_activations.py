"""Activations, softmax and dropout."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from . import _check
from ._numeric import along, op, widen


def relu(x: ArrayLike) -> Array:
    """max(x, 0), with a gradient of 0 at 0."""
    return _relu(*_check.data("relu", x=x))


@op("relu")
def _relu(x: Array) -> Array:
    return jax.nn.relu(x)


def leaky_relu(x: ArrayLike, negative_slope: float = 0.01) -> Array:
    """x where it is positive, otherwise `negative_slope * x`."""
    slope = _check.number("leaky_relu's negative_slope", negative_slope)
    return _leaky_relu(*_check.data("leaky_relu", x=x), negative_slope=slope)


@op("leaky_relu")
def _leaky_relu(x: Array, *, negative_slope: float) -> Array:
    wide = widen(x)
    return jnp.where(wide > 0, wide, negative_slope * wide).astype(x.dtype)


def prelu(x: ArrayLike, weight: ArrayLike, data_format: str = "NCHW") -> Array:
    """x where it is positive, otherwise `weight * x`, with one slope in all or one per channel."""
    (x,) = _check.data("prelu", x=x)
    weight = _check.array("prelu's weight", weight)
    if weight.shape in ((), (1,)):
        _check.channels_first("prelu", data_format)
        return _prelu(x, weight, axis=None)
    axis = _check.channel_axis("prelu", x, data_format)
    return _prelu(x, _check.parameter("prelu's weight", weight, (x.shape[axis],)), axis=axis)


@op("prelu")
def _prelu(x: Array, weight: Array, *, axis: int | None) -> Array:
    wide = widen(x)
    slope = along(weight.reshape(()), wide, []) if axis is None else along(weight, wide, [axis])
    return jnp.where(wide > 0, wide, slope * wide).astype(x.dtype)


def elu(x: ArrayLike, alpha: float = 1.0) -> Array:
    """x where it is positive, otherwise `alpha * (exp(x) - 1)`."""
    return _elu(*_check.data("elu", x=x), alpha=_check.number("elu's alpha", alpha))


@op("elu")
def _elu(x: Array, *, alpha: float) -> Array:
    return jax.nn.elu(widen(x), alpha).astype(x.dtype)


def gelu(x: ArrayLike, approximate: bool = False) -> Array:
    """x times the normal distribution function of x; `approximate` selects the tanh form."""
    return _gelu(*_check.data("gelu", x=x), approximate=_check.flag("gelu's approximate", approximate))


@op("gelu")
def _gelu(x: Array, *, approximate: bool) -> Array:
    return jax.nn.gelu(widen(x), approximate).astype(x.dtype)


def silu(x: ArrayLike) -> Array:
    """x * sigmoid(x)."""
    return _silu(*_check.data("silu", x=x))


@op("silu")
def _silu(x: Array) -> Array:
    return jax.nn.silu(widen(x)).astype(x.dtype)


def sigmoid(x: ArrayLike) -> Array:
    """1 / (1 + exp(-x))."""
    return _sigmoid(*_check.data("sigmoid", x=x))


@op("sigmoid")
def _sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(widen(x)).astype(x.dtype)


def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent."""
    return _tanh(*_check.data("tanh", x=x))


@op("tanh")
def _tanh(x: Array) -> Array:
    return jnp.tanh(widen(x)).astype(x.dtype)


def softplus(x: ArrayLike) -> Array:
    """log(1 + exp(x))."""
    return _softplus(*_check.data("softplus", x=x))


@op("softplus")
def _softplus(x: Array) -> Array:
    return jax.nn.softplus(widen(x)).astype(x.dtype)


def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """exp(x), scaled to sum to 1 along `axis`."""
    (x,) = _check.data("softmax", x=x)
    return _softmax(x, axis=_check.axis("softmax's axis", axis, x))


@op("softmax")
def _softmax(x: Array, *, axis: int) -> Array:
    return jax.nn.softmax(widen(x), axis).astype(x.dtype)


def log_softmax(x: ArrayLike, axis: int = -1) -> Array:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    (x,) = _check.data("log_softmax", x=x)
    return _log_softmax(x, axis=_check.axis("log_softmax's axis", axis, x))


@op("log_softmax")
def _log_softmax(x: Array, *, axis: int) -> Array:
    return jax.nn.log_softmax(widen(x), axis).astype(x.dtype)


def dropout(x: ArrayLike, key: ArrayLike | None, rate: float) -> Array:
    """Zero each element with probability `rate` and scale the rest up. The mask is the same in any dtype."""
    (x,) = _check.data("dropout", x=x)
    rate = _check.number("dropout's rate", rate, 0, 1)
    if rate == 0:
        return x
    if not _is_one_key(key):
        found = jax.typeof(key).str_short() if isinstance(key, Array) else repr(key)
        raise _check.mistyped(f"dropout needs one random key, not {found}.", "pass jax.random.key(seed).")
    return _dropout(x, key, rate=rate)


def _is_one_key(key: object) -> bool:
    if not isinstance(key, Array | np.ndarray):
        return False
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key.ndim == 0
    return key.dtype == np.uint32 and key.ndim == 1


@op("dropout")
def _dropout(x: Array, key: Array, *, rate: float) -> Array:
    keep = jax.random.bernoulli(key, np.float32(1 - rate), x.shape)
    gain = 1 / (1 - rate) if rate < 1 else 0.0
    return jnp.where(keep, widen(x) * gain, 0).astype(x.dtype)
