"""Pooling and resizing."""

import math
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.typing import NDArray

from .._kernels.pooling import max_pool
from . import _check, _window
from ._check import Ints
from ._numeric import along, op, widen
from ._window import Padding, Pads, Pair, on_image_axes


def _pool_attrs(
    name: str, x: Array, kernel_size: Ints, stride: Ints | None, padding: Padding, data_format: str
) -> dict[str, Hashable]:
    _, size = _window.image(name, x, data_format)
    kernel = _check.pair(f"{name}'s kernel_size", kernel_size)
    stride = kernel if stride is None else _check.pair(f"{name}'s stride", stride)
    pads = _window.sliding_pads(name, padding, size, kernel, stride, data_format)
    if any(max(pad) >= k for pad, k in zip(pads, kernel, strict=True)):
        cause = f"{name}'s padding {pads} would fill a whole {kernel} window."
        raise _check.invalid(cause, "keep the padding smaller than kernel_size.")
    return {"kernel_size": kernel, "stride": stride, "padding": pads, "data_format": data_format}


def _windows(
    kernel_size: Pair, stride: Pair, padding: Pads, data_format: str
) -> tuple[tuple[int, ...], tuple[int, ...], Pads]:
    return (
        on_image_axes(kernel_size, 1, data_format),
        on_image_axes(stride, 1, data_format),
        on_image_axes(padding, (0, 0), data_format),
    )


def max_pool2d(
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    data_format: str = "NCHW",
) -> Array:
    """The largest value of each window. `stride` defaults to `kernel_size`; `padding` is as in `conv2d`."""
    (x,) = _check.data("max_pool2d", x=x)
    return _max_pool2d(x, **_pool_attrs("max_pool2d", x, kernel_size, stride, padding, data_format))


@op("max_pool2d")
def _max_pool2d(x: Array, *, kernel_size: Pair, stride: Pair, padding: Pads, data_format: str) -> Array:
    window, strides, pads = _windows(kernel_size, stride, padding, data_format)
    return max_pool(x, window=tuple(window), strides=tuple(strides), padding=tuple(pads))


def avg_pool2d(
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    exclusive: bool = True,
    data_format: str = "NCHW",
) -> Array:
    """The mean of each window. With `exclusive`, padding does not count towards it."""
    (x,) = _check.data("avg_pool2d", x=x)
    attrs = _pool_attrs("avg_pool2d", x, kernel_size, stride, padding, data_format)
    return _avg_pool2d(x, **attrs, exclusive=_check.flag("avg_pool2d's exclusive", exclusive))


@op("avg_pool2d")
def _avg_pool2d(
    x: Array, *, kernel_size: Pair, stride: Pair, padding: Pads, data_format: str, exclusive: bool
) -> Array:
    wide = widen(x)
    windows = _windows(kernel_size, stride, padding, data_format)
    total: Array = lax.reduce_window(wide, np.zeros((), wide.dtype), lax.add, *windows)
    if not (exclusive and any(map(any, padding))):
        return (total / math.prod(kernel_size)).astype(x.dtype)
    axes = [data_format.index(letter) for letter in "HW"]
    inside = []
    for axis, kernel, step, (before, _) in zip(axes, kernel_size, stride, padding, strict=True):
        starts = np.arange(total.shape[axis]) * step - before
        inside.append(np.minimum(starts + kernel, x.shape[axis]) - np.maximum(starts, 0))
    return (total / along(jnp.asarray(np.outer(*inside)), total, axes)).astype(x.dtype)


def interpolate(
    x: ArrayLike,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    *,
    data_format: str = "NCHW",
) -> Array:
    """Resize images to `size` or by `scale_factor`, sampling where PyTorch does, without antialiasing.

    `mode` is "nearest" or "bilinear", and only "bilinear" takes `align_corners`.
    """
    name = "interpolate"
    (x,) = _check.data(name, x=x)
    _, old = _window.image(name, x, data_format)
    mode = _check.choice(f"{name}'s mode", mode, ("nearest", "bilinear"))
    align_corners = _check.flag(f"{name}'s align_corners", align_corners)
    if align_corners and mode == "nearest":
        raise _check.invalid("align_corners has no meaning for nearest.", 'drop it, or pass mode="bilinear".')
    if (size is None) == (scale_factor is None):
        raise _check.invalid(f"{name} needs exactly one of size and scale_factor.", "pass one of them.")
    factors = None
    if scale_factor is not None:
        label = f"{name}'s scale_factor"
        factors = tuple(_check.number(label, factor, low=0) for factor in _check.two(label, scale_factor))
        size = [math.floor(n * factor) for n, factor in zip(old, factors, strict=True)]
        if 0 in size:
            raise _check.invalid(
                f"{label} {factors} shrinks {old} pixels to nothing.", "use a larger factor."
            )
    size = _check.pair(f"{name}'s size", size)
    return _interpolate(
        x, size=size, scale_factor=factors, mode=mode, align_corners=align_corners, data_format=data_format
    )


@op("interpolate")
def _interpolate(
    x: Array,
    *,
    size: Pair,
    scale_factor: tuple[float, float] | None,
    mode: str,
    align_corners: bool,
    data_format: str,
) -> Array:
    y = widen(x)
    for index, (letter, new) in enumerate(zip("HW", size, strict=True)):
        axis = data_format.index(letter)
        old, pixels = x.shape[axis], np.arange(new)
        if new == old:
            continue
        # Kept as a ratio, so that whole source positions come out exact.
        source, target = (1, scale_factor[index]) if scale_factor else (old, new)
        if mode == "nearest":
            y = _pick(y, np.floor(pixels * source / target), axis)
        elif align_corners:
            y = _blend(y, pixels * (old - 1) / max(new - 1, 1), axis)
        else:
            y = _blend(y, np.maximum((pixels + 0.5) * source / target - 0.5, 0), axis)
    return y.astype(x.dtype)


def _pick(x: Array, positions: NDArray[np.floating], axis: int) -> Array:
    old = x.shape[axis]
    copies = len(positions) // old
    if np.array_equal(positions, np.arange(old).repeat(copies)):
        # The gradient of a repeat is a plain sum, where a gather's is a scatter.
        return jnp.repeat(x, copies, axis)
    return jnp.take(x, positions.astype(np.int32), axis, mode="clip")


def _blend(x: Array, positions: NDArray[np.floating], axis: int) -> Array:
    below = np.floor(positions)
    share = along(jnp.asarray(positions - below), x, [axis])
    return _pick(x, below, axis) * (1 - share) + _pick(x, below + 1, axis) * share
