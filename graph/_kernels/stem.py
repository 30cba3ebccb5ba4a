"""A strided convolution over a few channels, such as an image's, with each row of its window as channels.

The matrix units read 8 channels at a time, and cuDNN's fast kernels want several times that.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._device import Device
from .._recompute import recomputing
from .convolution import Convolution, unordered, window_text
from .kernel import Call, Kernel

_WORD = 8  # Halves, in the 16 bytes that a thread moves at once.
# Each pixel is copied this many times at most.
_MOST_COPIES = 4


def _copies(convolution: Convolution) -> int:
    return -(-convolution.window[1] // convolution.strides[1])


def _forward(convolution: Convolution, x: Array, weight: Array) -> list[Array]:
    x, weight = x.transpose(convolution.input_order), weight.transpose(convolution.weight_order)
    (width, channels), copies = x.shape[2:], _copies(convolution)
    window, stride, (before, after) = convolution.window[1], convolution.strides[1], convolution.padding[1]
    count = (before + width + after - window) // stride + 1
    # The pixels of one stride become one cell of whole words, and a window's row is some cells side by side.
    zeros, cells = -channels % (_WORD // math.gcd(_WORD, stride)), count + copies - 1
    padding = [(0, 0), convolution.padding[0], (before, cells * stride - before - width), (0, zeros)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(*sides, 0) for sides in padding])
    weight = jnp.pad(weight, [(0, 0), (0, copies * stride - window), (0, zeros), (0, 0)])

    def convolved(x: Array, weight: Array) -> Array:
        rows = jnp.concatenate([x[:, :, i : i + count] for i in range(copies)], -1)
        # The last cell may reach beyond the window. A weight of zero would not hide a NaN there.
        rows = jnp.where(np.arange(rows.shape[-1]) < window * (channels + zeros), rows, 0)
        return lax.conv_general_dilated(
            rows,
            weight.reshape(len(weight), 1, rows.shape[-1], -1),
            (convolution.strides[0], 1),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )

    # The copies are made again for the weight's gradient, or they would stay through the whole step.
    result = recomputing(convolved, barrier=True)(x.reshape(*x.shape[:2], cells, -1), weight)
    return [unordered(result, convolution.result_order)]


def _refuses(call: Call, device: Device) -> str | None:
    if device.capability < (8, 0):
        return f"that is known to be faster only on recent NVIDIA GPUs, and this runs on {device.name}"
    copies = _copies(call.settings)
    return f"it would copy each pixel {copies} times" if copies > _MOST_COPIES else None


def _mode(call: Call) -> str:
    return f"with each row of its {window_text(call.settings)} window as channels"


UNFOLDED = Kernel("unfolded_stem", _mode, _forward, refuses=_refuses)
