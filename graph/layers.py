"""Layers: functions that create their parameters and call `ops`, inside an `@amp.model` function.

Each layer opens a scope, called `name` or else `kind_N`, so its parameters have flat names such as
"encoder/linear_1/bias". `act` is the name of an activation in `ops`, or a function. Biases start at zero
unless `bias_init` says otherwise, and `bias=False` leaves them out, as `weight=False` does a norm's weight.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from jax import Array
from jax.typing import ArrayLike

from . import _frame, ops
from ._frame import Initializer
from .init import _adopt, _rearranged, constant, kaiming_normal, normal, ones, xavier_uniform, zeros
from .ops import _check, _window
from .ops._check import Ints
from .ops._window import Padding

__all__ = [
    "attention",
    "batch_norm",
    "conv2d",
    "conv2d_transpose",
    "dropout",
    "embedding",
    "group_norm",
    "instance_norm",
    "is_training",
    "layer_norm",
    "linear",
    "next_key",
    "param",
    "prelu",
    "rms_norm",
    "scope",
    "state",
    "update_state",
]

_Act = str | Callable[[Array], Array] | None

_ACTIVATIONS = ("elu", "gelu", "leaky_relu", "relu", "sigmoid", "silu", "softplus", "tanh")
_ZEROS, _ONES, _XAVIER, _KAIMING = zeros(), ones(), xavier_uniform(), kaiming_normal()
_SMALL_NORMAL, _QUARTER = normal(0.02), constant(0.25)


def scope(name: str, *, shared: bool = False) -> AbstractContextManager[None]:
    """Nest the names made inside under `name`. With `shared`, a name that exists is reused, not refused."""
    return _frame.scope(name, shared=_check.flag("scope's shared", shared))


def param(name: str, shape: Ints, init: Initializer) -> Array:
    """A trainable fp32 array in the current scope, first filled by `init(key, shape, dtype)`."""
    return _frame.variable("params", name, _shape(name, shape), _adopt(init))


def state(name: str, shape: Ints, init: Initializer = _ZEROS) -> Array:
    """An fp32 array in the current scope that `update_state` changes, not the optimizer."""
    return _frame.variable("state", name, _shape(name, shape), _adopt(init))


def update_state(name: str, value: ArrayLike) -> None:
    """Replace the state `name` of the current scope. `apply` returns the new value; it has no gradient."""
    _frame.update_state(name, _check.array("update_state's value", value))


def next_key() -> Array:
    """A new random key, derived from the `key` that `apply` was given. Without one, this is an error."""
    return _frame.next_key()


def is_training() -> bool:
    """The `training` flag that `apply` was given."""
    return _frame.is_training()


def _shape(name: str, shape: Ints) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return tuple(_check.integer(f"A size in the shape of {name!r}", size, low=0) for size in sizes)


def _optional(kind: str, name: str, wanted: bool, shape: Ints, init: Initializer) -> Array | None:
    return param(name, shape, init) if _check.flag(f"{kind}'s {name}", wanted) else None


def _activate(kind: str, x: Array, act: _Act) -> Array:
    if isinstance(act, str) or not (act is None or callable(act)):
        act = getattr(ops, _check.choice(f"{kind}'s act", act, _ACTIVATIONS))
    return act(x) if callable(act) else x


def _training(kind: str, training: bool | None) -> bool:
    return is_training() if training is None else _check.flag(f"{kind}'s training", training)


def linear(
    x: ArrayLike,
    features: int,
    *,
    bias: bool = True,
    act: _Act = None,
    weight_init: Initializer = _XAVIER,
    bias_init: Initializer = _ZEROS,
    name: str | None = None,
) -> Array:
    """Map the last axis to `features`. Creates `weight` [in, features] and `bias`."""
    kind = "linear"
    with _frame.scope(name, kind=kind):
        x = _check.array(f"{kind}'s x", x)
        _check.rank(f"{kind}'s x", x, "[..., in]", 1, math.inf)
        features = _check.integer(f"{kind}'s features", features, low=1)
        weight = param("weight", (x.shape[-1], features), weight_init)
        return _activate(kind, ops.linear(x, weight, _optional(kind, "bias", bias, features, bias_init)), act)


def embedding(
    ids: ArrayLike,
    vocab_size: int,
    features: int,
    *,
    weight_init: Initializer = _SMALL_NORMAL,
    name: str | None = None,
) -> Array:
    """Look up `ids` in a new table `weight` [vocab_size, features].

    To tie an output head to it, fetch the table again by name:

        h = layers.embedding(ids, vocab_size, features, name="tokens")
        with layers.scope("tokens", shared=True):
            table = layers.param("weight", (vocab_size, features), init.zeros())
        logits = ops.linear(h, table.T)
    """
    with _frame.scope(name, kind="embedding"):
        vocab_size = _check.integer("embedding's vocab_size", vocab_size, low=1)
        features = _check.integer("embedding's features", features, low=1)
        return ops.embedding(ids, param("weight", (vocab_size, features), weight_init))


def _kernel_shape(
    kind: str, x: ArrayLike, out_channels: int, kernel_size: Ints, groups: int, data_format: str
) -> tuple[tuple[int, int, int, int], int]:
    """The shape [kh, kw, in / groups, out] in which initializers draw a kernel, and the groups."""
    channels, _ = _window.image(kind, _check.array(f"{kind}'s x", x), data_format)
    outputs = _check.integer(f"{kind}'s out_channels", out_channels, low=1)
    groups = _check.groups(kind, groups, input=channels, output=outputs)
    return (*_check.pair(f"{kind}'s kernel_size", kernel_size), channels // groups, outputs), groups


def conv2d(
    x: ArrayLike,
    out_channels: int,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    bias: bool = True,
    act: _Act = None,
    weight_init: Initializer = _KAIMING,
    bias_init: Initializer = _ZEROS,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Array:
    """`ops.conv2d` with a new `weight` [out, in / groups, kh, kw] and `bias`."""
    kind = "conv2d"
    with _frame.scope(name, kind=kind):
        drawn, groups = _kernel_shape(kind, x, out_channels, kernel_size, groups, data_format)
        *kernel, inputs, outputs = drawn
        weight_init = _rearranged(weight_init, drawn, lambda w: w.transpose(3, 2, 0, 1))
        weight = param("weight", (outputs, inputs, *kernel), weight_init)
        offset = _optional(kind, "bias", bias, outputs, bias_init)
        y = ops.conv2d(x, weight, offset, stride, padding, dilation, groups, data_format)
        return _activate(kind, y, act)


def conv2d_transpose(
    x: ArrayLike,
    out_channels: int,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    output_size: Ints | None = None,
    bias: bool = True,
    act: _Act = None,
    weight_init: Initializer = _KAIMING,
    bias_init: Initializer = _ZEROS,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Array:
    """`ops.conv2d_transpose` with a new `weight` [in, out / groups, kh, kw] and `bias`."""
    kind = "conv2d_transpose"
    with _frame.scope(name, kind=kind):
        drawn, groups = _kernel_shape(kind, x, out_channels, kernel_size, groups, data_format)
        *kernel, inputs, outputs = drawn
        stored = (inputs * groups, outputs // groups, *kernel)

        def to_stored(w: Array) -> Array:
            return w.reshape(*kernel, inputs, groups, -1).transpose(3, 2, 4, 0, 1).reshape(stored)

        weight = param("weight", stored, _rearranged(weight_init, drawn, to_stored))
        offset = _optional(kind, "bias", bias, outputs, bias_init)
        y = ops.conv2d_transpose(
            x, weight, offset, stride, padding, output_padding, dilation, groups, output_size, data_format
        )
        return _activate(kind, y, act)


def _channels(kind: str, x: ArrayLike, data_format: str) -> int:
    x = _check.array(f"{kind}'s x", x)
    return x.shape[_check.channel_axis(kind, x, data_format)]


def _sizes(kind: str, x: ArrayLike, axis: Ints) -> list[int]:
    x = _check.array(f"{kind}'s x", x)
    return [x.shape[index] for index in _check.axes(f"{kind}'s axis", axis, x)]


def _affine(
    kind: str, shape: Ints, weight: bool, bias: bool, weight_init: Initializer
) -> tuple[Array | None, Array | None]:
    return _optional(kind, "weight", weight, shape, weight_init), _optional(kind, "bias", bias, shape, _ZEROS)


def batch_norm(
    x: ArrayLike,
    *,
    training: bool | None = None,
    momentum: float = 0.9,
    eps: float = 1e-5,
    weight: bool = True,
    bias: bool = True,
    weight_init: Initializer = _ONES,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Array:
    """`ops.batch_norm` with a new `weight` and `bias`, and the state `mean` and `variance`.

    `training` defaults to the model's flag; False freezes the statistics.
    """
    kind = "batch_norm"
    with _frame.scope(name, kind=kind):
        channels, training = _channels(kind, x, data_format), _training(kind, training)
        affine = _affine(kind, channels, weight, bias, weight_init)
        running = state("mean", channels, _ZEROS), state("variance", channels, _ONES)
        y, mean, variance = ops.batch_norm(
            x, *running, *affine, training=training, momentum=momentum, eps=eps, data_format=data_format
        )
        if training:
            update_state("mean", mean)
            update_state("variance", variance)
        return y


def instance_norm(
    x: ArrayLike,
    *,
    eps: float = 1e-5,
    weight: bool = True,
    bias: bool = True,
    weight_init: Initializer = _ONES,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Array:
    """`ops.instance_norm` with a new `weight` and `bias` per channel."""
    kind = "instance_norm"
    with _frame.scope(name, kind=kind):
        scale, offset = _affine(kind, _channels(kind, x, data_format), weight, bias, weight_init)
        return ops.instance_norm(x, weight=scale, bias=offset, eps=eps, data_format=data_format)


def group_norm(
    x: ArrayLike,
    groups: int,
    *,
    eps: float = 1e-5,
    weight: bool = True,
    bias: bool = True,
    weight_init: Initializer = _ONES,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Array:
    """`ops.group_norm` with a new `weight` and `bias` per channel."""
    kind = "group_norm"
    with _frame.scope(name, kind=kind):
        affine = _affine(kind, _channels(kind, x, data_format), weight, bias, weight_init)
        return ops.group_norm(x, groups, *affine, eps=eps, data_format=data_format)


def layer_norm(
    x: ArrayLike,
    *,
    axis: Ints = -1,
    eps: float = 1e-5,
    weight: bool = True,
    bias: bool = True,
    weight_init: Initializer = _ONES,
    name: str | None = None,
) -> Array:
    """`ops.layer_norm` with a new `weight` and `bias` in the shape of `axis`."""
    kind = "layer_norm"
    with _frame.scope(name, kind=kind):
        affine = _affine(kind, _sizes(kind, x, axis), weight, bias, weight_init)
        return ops.layer_norm(x, *affine, axis=axis, eps=eps)


def rms_norm(
    x: ArrayLike,
    *,
    axis: Ints = -1,
    eps: float = 1e-6,
    weight: bool = True,
    weight_init: Initializer = _ONES,
    name: str | None = None,
) -> Array:
    """`ops.rms_norm` with a new `weight` in the shape of `axis`."""
    kind = "rms_norm"
    with _frame.scope(name, kind=kind):
        scale = _optional(kind, "weight", weight, _sizes(kind, x, axis), weight_init)
        return ops.rms_norm(x, scale, axis=axis, eps=eps)


def prelu(
    x: ArrayLike,
    *,
    per_channel: bool = False,
    weight_init: Initializer = _QUARTER,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Array:
    """`ops.prelu` with a new `weight`: one slope, or one per channel."""
    with _frame.scope(name, kind="prelu"):
        slopes = _channels("prelu", x, data_format) if _check.flag("prelu's per_channel", per_channel) else 1
        return ops.prelu(x, param("weight", slopes, weight_init), data_format)


def dropout(
    x: ArrayLike,
    rate: float,
    *,
    training: bool | None = None,
    key: Array | None = None,
    name: str | None = None,
) -> Array:
    """`ops.dropout` while training, which defaults to the model's flag; otherwise `x`.

    The key defaults to `next_key()`. In a loop body or under `vmap`, pass each element its own `key`.
    """
    with _frame.scope(name, kind="dropout"):
        rate = _check.number("dropout's rate", rate, 0, 1)
        if not _training("dropout", training) or rate == 0:
            return ops.dropout(x, None, 0)
        return ops.dropout(x, next_key() if key is None else key, rate)


def attention(
    x: ArrayLike,
    heads: int,
    *,
    context: ArrayLike | None = None,
    kv_heads: int | None = None,
    head_size: int | None = None,
    mask: ArrayLike | None = None,
    causal: bool = False,
    bias: bool = True,
    weight_init: Initializer = _XAVIER,
    name: str | None = None,
) -> Array:
    """Multi-head attention from `x` [batch, length, features] to `context`, by default `x` itself.

    Creates the linear layers `query`, `key`, `value` and `output`; `bias` says whether they have one.
    `kv_heads` defaults to `heads`, and `head_size` to features / heads. `ops.attention` explains the masks.
    """
    with _frame.scope(name, kind="attention"):
        x = _check.array("attention's x", x)
        context = x if context is None else _check.array("attention's context", context)
        _check.rank("attention's x", x, "[batch, length, features]", 3)
        _check.rank("attention's context", context, "[batch, length, features]", 3)
        features = x.shape[-1]
        heads = _check.integer("attention's heads", heads, low=1)
        kv_heads = heads if kv_heads is None else _check.integer("attention's kv_heads", kv_heads, low=1)
        if head_size is None and features % heads:
            cause = f"attention cannot split {features} features among {heads} heads."
            raise _check.invalid(cause, "choose heads that divide the features, or pass head_size.")
        size = _check.integer(
            "attention's head_size", features // heads if head_size is None else head_size, 1
        )

        def project(source: Array, count: int, role: str) -> Array:
            y = linear(source, count * size, bias=bias, weight_init=weight_init, name=role)
            return y.reshape(*source.shape[:2], count, size)

        query = project(x, heads, "query")
        key, value = project(context, kv_heads, "key"), project(context, kv_heads, "value")
        mixed = ops.attention(query, key, value, mask=mask, causal=causal).reshape(*x.shape[:2], heads * size)
        return linear(mixed, features, bias=bias, weight_init=weight_init, name="output")
