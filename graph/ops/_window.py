"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from typing import Any, TypeVar

from jax import Array

from . import _check

Pair = tuple[int, int]
Pads = tuple[Pair, ...]
Padding = str | int | Sequence[int] | Sequence[Sequence[int]]
T = TypeVar("T")


def image(op: str, x: Array, data_format: Any) -> tuple[int, Pair]:
    """The channels and the (height, width) of a batch of images."""
    _check.choice(f"{op}'s data_format", data_format, ("NCHW", "NHWC"))
    layout = (
        "[batch, channels, height, width]" if data_format == "NCHW" else "[batch, height, width, channels]"
    )
    _check.rank(f"{op}'s x", x, layout, 4)
    channels, height, width = (x.shape[data_format.index(letter)] for letter in "CHW")
    return channels, (height, width)


def on_image_axes(spatial: Sequence[T], other: T, data_format: str) -> tuple[T, ...]:
    """Values for height and width, completed with `other` for the batch and the channels."""
    return (other, other, *spatial) if data_format == "NCHW" else (other, *spatial, other)


def spans(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]


def explicit_pads(op: str, padding: Any, data_format: str) -> Pads | None:
    """((top, bottom), (left, right)), or None for "SAME", which depends on the op."""
    label = f"{op}'s padding"
    if isinstance(padding, str):
        return (
            None if _check.choice(label, padding.upper(), ("SAME", "VALID")) == "SAME" else ((0, 0), (0, 0))
        )
    items = list(padding) if _check.is_sequence(padding) else [padding, padding]
    if len(items) == 4 and not any(map(_check.is_sequence, items)):
        items = [items[:2], items[2:]]
    if len(items) not in (2, 4) or any(_check.is_sequence(item) and len(item) != 2 for item in items):
        fix = 'pass "SAME", "VALID", one integer, (height, width) or (top, bottom, left, right).'
        raise _check.invalid(f"{label} cannot be {padding!r}.", fix)
    pads = tuple(_check.pair(label, item, low=0) for item in items)
    if len(pads) == 2:
        return pads
    spatial = pads[2:] if data_format == "NCHW" else pads[1:3]
    if pads != on_image_axes(spatial, (0, 0), data_format):
        cause = f"{label} {padding!r} pads the batch or the channels of an {data_format} input."
        raise _check.invalid(cause, "give those two axes (0, 0).")
    return spatial


def sliding_pads(
    op: str, padding: Any, size: Pair, span: Sequence[int], stride: Pair, data_format: str
) -> Pads:
    """The padding of a window that covers `span` pixels as it slides over `size`."""
    pads = explicit_pads(op, padding, data_format)
    if pads is None:
        totals = (max(k - ((n - 1) % s + 1), 0) for n, k, s in zip(size, span, stride, strict=True))
        pads = tuple((total // 2, total - total // 2) for total in totals)
    padded = tuple(n + sum(pad) for n, pad in zip(size, pads, strict=True))
    if any(n < k for n, k in zip(padded, span, strict=True)):
        cause = f"{op}'s window covers {tuple(span)} pixels, but the padded input has only {padded}."
        raise _check.invalid(cause, "use a smaller window or more padding, and check data_format.")
    return pads
