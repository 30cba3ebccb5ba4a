"""Normalisation. Variances are biased; statistics, scales and biases stay in fp32."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._kernels.norm import normalised
from .._kernels.variance import mean_and_squares
from . import _check
from ._check import Ints
from ._numeric import along, op, widen
from ._sharding import split_like


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    mean, squares = mean_and_squares(x, axes)
    return mean, squares / math.prod(x.shape[axis] for axis in axes)


def _standardise(x: Array, axes: Sequence[int], eps: float) -> Array:
    mean, variance = _moments(x, axes)
    return (x - mean) * lax.rsqrt(variance + eps)


def _by_channel(
    x: Array, moments: Sequence[Array], weight: Array | None, bias: Array | None, axis: int, eps: float
) -> Array:
    mean, variance = moments
    gain = _affine(lax.rsqrt(variance + eps), weight, None, [axis])
    return normalised(x, mean, gain, _affine(jnp.zeros_like(mean), None, bias, [axis]))


def _affine(x: Array, weight: Array | None, bias: Array | None, axes: Sequence[int]) -> Array:
    if weight is not None:
        x = x * along(weight, x, axes)
    return x if bias is None else x + along(bias, x, axes)


def _parameters(name: str, x: Array, axes: Sequence[int], **given: ArrayLike | None) -> list[Array | None]:
    shape = tuple(x.shape[axis] for axis in axes)
    return [_check.parameter(f"{name}'s {key}", value, shape) for key, value in given.items()]


def _eps(name: str, eps: float) -> float:
    return _check.number(f"{name}'s eps", eps, low=0)


def batch_norm(
    x: ArrayLike,
    running_mean: ArrayLike,
    running_var: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    training: bool = False,
    momentum: float = 0.9,
    eps: float = 1e-5,
    data_format: str = "NCHW",
) -> tuple[Array, Array, Array]:
    """Normalise each channel, and return the result with the new running mean and variance.

    Training uses the batch's statistics and keeps the share `momentum` of the running ones. Otherwise
    the running ones are used, and come back unchanged.
    """
    name = "batch_norm"
    (x,) = _check.data(name, x=x)
    axis = _check.channel_axis(name, x, data_format)
    if running_mean is None or running_var is None:
        raise _check.mistyped(f"{name} needs running_mean and running_var.", "start them at zeros and ones.")
    return _batch_norm(
        x,
        *_parameters(name, x, [axis], running_mean=running_mean, running_var=running_var),
        *_parameters(name, x, [axis], weight=weight, bias=bias),
        training=_check.flag(f"{name}'s training", training),
        momentum=_check.number(f"{name}'s momentum", momentum, 0, 1),
        eps=_eps(name, eps),
        axis=axis,
    )


@op("batch_norm")
def _batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    training: bool,
    momentum: float,
    eps: float,
    axis: int,
) -> tuple[Array, Array, Array]:
    y = widen(x)
    mean, variance = mean.astype(y.dtype), variance.astype(y.dtype)
    if training:
        moments = _moments(y, [a for a in range(x.ndim) if a != axis])
        mean, variance = (
            momentum * old + (1 - momentum) * split_like(lax.stop_gradient(new).ravel(), old)
            for old, new in zip((mean, variance), moments, strict=True)
        )
    else:
        moments = along(mean, y, [axis]), along(variance, y, [axis])
    return _by_channel(y, moments, weight, bias, axis, eps).astype(x.dtype), mean, variance


def instance_norm(
    x: ArrayLike,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.9,
    eps: float = 1e-5,
    data_format: str = "NCHW",
) -> Array:
    """Normalise each channel of each example over its spatial axes.

    The running statistics are read only when `use_input_stats` is False. They are never updated, so
    `momentum` has no effect; it keeps the arguments in PaddlePaddle's order.
    """
    name = "instance_norm"
    (x,) = _check.data(name, x=x)
    axis = _check.channel_axis(name, x, data_format)
    weight, bias = _parameters(name, x, [axis], weight=weight, bias=bias)
    mean = variance = None
    if not _check.flag(f"{name}'s use_input_stats", use_input_stats):
        mean, variance = _parameters(name, x, [axis], running_mean=running_mean, running_var=running_var)
        if mean is None or variance is None:
            cause = f"{name} has no statistics to use with use_input_stats=False."
            raise _check.invalid(cause, "pass running_mean and running_var.")
    return _instance_norm(x, weight, bias, mean, variance, eps=_eps(name, eps), axis=axis)


@op("instance_norm")
def _instance_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array | None,
    variance: Array | None,
    *,
    eps: float,
    axis: int,
) -> Array:
    y = widen(x)
    if mean is None or variance is None:
        moments = _moments(y, [a for a in range(1, x.ndim) if a != axis])
    else:
        moments = along(mean, y, [axis]), along(variance, y, [axis])
    return _by_channel(y, moments, weight, bias, axis, eps).astype(x.dtype)


def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    data_format: str = "NCHW",
) -> Array:
    """Normalise each example over its spatial axes and each of `groups` runs of channels."""
    name = "group_norm"
    (x,) = _check.data(name, x=x)
    axis = _check.channel_axis(name, x, data_format)
    groups = _check.groups(name, groups, input=x.shape[axis])
    weight, bias = _parameters(name, x, [axis], weight=weight, bias=bias)
    return _group_norm(x, weight, bias, groups=groups, eps=_eps(name, eps), axis=axis)


@op("group_norm")
def _group_norm(
    x: Array, weight: Array | None, bias: Array | None, *, groups: int, eps: float, axis: int
) -> Array:
    grouped = widen(x).reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    y = _standardise(grouped, [a for a in range(1, grouped.ndim) if a != axis], eps)
    return _affine(y.reshape(x.shape), weight, bias, [axis]).astype(x.dtype)


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Ints = -1,
    eps: float = 1e-5,
) -> Array:
    """Normalise over one or several axes, whose shape `weight` and `bias` have."""
    name = "layer_norm"
    (x,) = _check.data(name, x=x)
    axes = _check.axes(f"{name}'s axis", axis, x)
    return _layer_norm(
        x, *_parameters(name, x, axes, weight=weight, bias=bias), eps=_eps(name, eps), axes=axes
    )


@op("layer_norm")
def _layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, eps: float, axes: tuple[int, ...]
) -> Array:
    y = _standardise(widen(x), axes, eps)
    return _affine(y, weight, bias, axes).astype(x.dtype)


def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, *, axis: Ints = -1, eps: float = 1e-6) -> Array:
    """Divide by the root mean square over one or several axes, whose shape `weight` has."""
    name = "rms_norm"
    (x,) = _check.data(name, x=x)
    axes = _check.axes(f"{name}'s axis", axis, x)
    return _rms_norm(x, *_parameters(name, x, axes, weight=weight), eps=_eps(name, eps), axes=axes)


@op("rms_norm")
def _rms_norm(x: Array, weight: Array | None, *, eps: float, axes: tuple[int, ...]) -> Array:
    y = widen(x)
    y = y * lax.rsqrt(jnp.mean(jnp.square(y), axes, keepdims=True) + eps)
    return _affine(y, weight, None, axes).astype(x.dtype)
