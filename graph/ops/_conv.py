"""Convolutions, with PaddlePaddle's arguments and weight layouts."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._sharding import with_result_sharding
from . import _check, _window
from ._check import Ints
from ._linear import with_bias
from ._numeric import op
from ._sharding import sharding_from
from ._window import Padding, Pads, Pair


def _check_channels(name: str, x: Array, channels: int, weight: Array, wanted: int, layout: str) -> None:
    if channels != wanted:
        cause = f"{name}'s x {x.shape} has {channels} channels, but its weight {weight.shape} takes {wanted}."
        raise _check.invalid(cause, f"lay the weight out as {layout}, and check groups and data_format.")


def _sharded(
    convolve: Callable[..., Array], x: Array, weight: Array, outputs: int, data_format: str
) -> Array:
    """The result is split like the batch of `x` and like the weight's axis `outputs`."""
    sources = {"N": (x, 0), "C": (weight, outputs)}
    sharding = sharding_from(*map(sources.get, data_format), operands=(x, weight))
    return with_result_sharding(convolve, sharding)(x, weight)


def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    data_format: str = "NCHW",
) -> Array:
    """Convolve images with a weight [out, in / groups, kh, kw], in either `data_format`.

    `padding` is "SAME", "VALID", one integer, (height, width), (top, bottom, left, right), or a
    (before, after) pair for each spatial axis or for each axis of `x`.
    """
    name, layout = "conv2d", "[out, in / groups, kh, kw]"
    x, weight = _check.data(name, x=x, weight=weight)
    channels, size = _window.image(name, x, data_format)
    _check.rank(f"{name}'s weight", weight, layout, 4)
    groups = _check.groups(name, groups, input=channels, output=weight.shape[0])
    _check_channels(name, x, channels, weight, weight.shape[1] * groups, layout)
    stride, dilation = _check.pair(f"{name}'s stride", stride), _check.pair(f"{name}'s dilation", dilation)
    span = _window.spans(weight.shape[2:], dilation)
    pads = _window.sliding_pads(name, padding, size, span, stride, data_format)
    y = _conv2d(
        x, weight, stride=stride, padding=pads, dilation=dilation, groups=groups, data_format=data_format
    )
    return with_bias(name, y, bias, data_format.index("C"))


@op("conv2d", data=2)
def _conv2d(
    x: Array, weight: Array, *, stride: Pair, padding: Pads, dilation: Pair, groups: int, data_format: str
) -> Array:
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=stride,
        padding=padding,
        rhs_dilation=dilation,
        dimension_numbers=(data_format, "OIHW", data_format),
        feature_group_count=groups,
    )
    return _sharded(convolve, x, weight, 0, data_format)


def conv2d_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    output_size: Ints | None = None,
    data_format: str = "NCHW",
) -> Array:
    """The transpose of `conv2d`, with a weight [in, out / groups, kh, kw].

    `padding` crops the result, and "SAME" crops it to size x stride. Several sizes convolve to the same
    one: choose among them with `output_padding`, which extends the far edges, or with `output_size`.
    """
    name, layout = "conv2d_transpose", "[in, out / groups, kh, kw]"
    x, weight = _check.data(name, x=x, weight=weight)
    channels, size = _window.image(name, x, data_format)
    _check.rank(f"{name}'s weight", weight, layout, 4)
    groups = _check.groups(name, groups, input=channels)
    _check_channels(name, x, channels, weight, weight.shape[0], layout)
    stride, dilation = _check.pair(f"{name}'s stride", stride), _check.pair(f"{name}'s dilation", dilation)
    span = _window.spans(weight.shape[2:], dilation)
    pads = _window.explicit_pads(name, padding, data_format)
    if pads is None:
        # A kernel shorter than the stride leaves the result too small, so its far crop is negative.
        totals = (k - s for k, s in zip(span, stride, strict=True))
        pads = tuple((max(total, 0) // 2, total - max(total, 0) // 2) for total in totals)
    base = tuple((n - 1) * s + k - sum(p) for n, s, k, p in zip(size, stride, span, pads, strict=True))
    y = _conv2d_transpose(
        x,
        weight,
        stride=stride,
        padding=pads,
        output_padding=_output_padding(base, output_padding, output_size, stride, dilation),
        dilation=dilation,
        groups=groups,
        data_format=data_format,
    )
    return with_bias(name, y, bias, data_format.index("C"))


def _output_padding(
    base: tuple[int, ...], output_padding: Ints, output_size: Ints | None, stride: Pair, dilation: Pair
) -> Pair:
    """How far to extend a result of size `base`."""
    name = "conv2d_transpose"
    extra = _check.pair(f"{name}'s output_padding", output_padding, low=0)
    if output_size is not None:
        if any(extra):
            raise _check.invalid(f"{name} got both output_size and output_padding.", "pass only one of them.")
        height, width = _check.pair(f"{name}'s output_size", output_size)
        extra = (height - base[0], width - base[1])
        if not all(0 <= e < s for e, s in zip(extra, stride, strict=True)):
            largest = tuple(n + s - 1 for n, s in zip(base, stride, strict=True))
            fix = f"ask for a size from {base} to {largest}, or change the stride or padding."
            raise _check.invalid(f"{name} cannot reach output_size {(height, width)}.", fix)
    if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
        cause = f"{name}'s output_padding {extra} is too large for stride {stride} and dilation {dilation}."
        raise _check.invalid(cause, "keep it below the stride or the dilation.")
    if any(n + e < 1 for n, e in zip(base, extra, strict=True)):
        raise _check.invalid(f"{name}'s padding crops the whole result away.", "use less padding.")
    return extra


@op("conv2d_transpose", data=2)
def _conv2d_transpose(
    x: Array,
    weight: Array,
    *,
    stride: Pair,
    padding: Pads,
    output_padding: Pair,
    dilation: Pair,
    groups: int,
    data_format: str,
) -> Array:
    inputs, outputs, *kernel = weight.shape
    sides = list(zip(_window.spans(kernel, dilation), padding, output_padding, strict=True))

    def convolve(x: Array, weight: Array) -> Array:
        if groups > 1:
            # XLA wants the groups along the output channels: [in / groups, out, kh, kw].
            weight = weight.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(0, 1)
            weight = weight.reshape(inputs // groups, groups * outputs, *kernel)
        return lax.conv_general_dilated(
            x,
            jnp.flip(weight, (2, 3)),
            (1, 1),
            [(span - 1 - before, span - 1 - after + extra) for span, (before, after), extra in sides],
            lhs_dilation=stride,
            rhs_dilation=dilation,
            dimension_numbers=(data_format, "IOHW", data_format),
            feature_group_count=groups,
        )

    return _sharded(convolve, x, weight, 1, data_format)
