"""Matmuls of a few rows with weights that are stored in FP8, as in decoding.

XLA's own read such a weight at two thirds of the memory's speed, and leave the memory idle between them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from .._device import Device
from .._sharding import most_devices
from .._varied import gradients
from . import hopper
from .kernel import Call, Kernel
from .platforms import Exported
from .terms import FLOAT
from .wide import multiply

_NAME = "thin_matmul"
# With more, the arithmetic takes longer than the reading.
MOST_ROWS = 64
_MULTIPLE = 128


class Weight(NamedTuple):
    """A matrix in an array, which may be a stack of them."""

    inner: int
    columns: int
    transposed: bool  # It is stored as [columns, inner].
    layer: int | None  # Its place in the stack. None stands for the launch's `layer`.

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.inner) if self.transposed else (self.inner, self.columns)


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    transposed: bool  # The weight is the left operand, so its columns come first.


class Thin(NamedTuple):
    """The operands are the input, the weights' arrays, those of the next launch, and perhaps the layer."""

    order: tuple[int, ...]  # The transposition that puts the input's summed axes last, in the weights' order.
    weights: tuple[Weight, ...]
    ahead: tuple[Weight, ...]
    results: tuple[Result, ...]


def _plain(thin: Thin, x: Array, *rest: Array) -> list[Array]:
    """[rows, columns] for each weight."""
    products = []
    for weight, result, array in zip(thin.weights, thin.results, rest, strict=False):
        layer = rest[-1] if weight.layer is None else weight.layer
        matrix = lax.dynamic_index_in_dim(
            array.reshape(-1, *weight.shape), layer, keepdims=False, allow_negative_indices=False
        )
        dot = functools.partial(
            lax.dot_general, dimension_numbers=(((1,), (int(weight.transposed),)), ((), ()))
        )
        products.append(multiply(dot, x, matrix.astype(x.dtype), wide=result.dtype == FLOAT))
    return products


def _native(thin: Thin, x: Array, *rest: Array) -> list[Array]:
    from .mosaic.thin import partial_products

    if len(x) > MOST_ROWS:  # A `vmap` has added some.
        return _plain(thin, x, *rest)
    count = len(thin.weights) + len(thin.ahead)
    parts = partial_products(thin.weights, thin.ahead, x, rest[:count], rest[count:])
    products, start = [], 0
    for weight, result in zip(thin.weights, thin.results, strict=True):
        # XLA fuses additions into whatever reads them, but would give a reduction a launch of its own.
        own = (parts[i, :, start : start + weight.columns] for i in range(len(parts)))
        products.append(functools.reduce(lax.add, own).astype(result.dtype))
        start += weight.columns
    return products


def _on_hopper(thin: Thin, x: Array, *rest: Array) -> list[Array]:
    native, plain = (functools.partial(fn, thin) for fn in (_native, _plain))

    @jax.custom_batching.custom_vmap
    def run(x: Array, *rest: Array) -> list[Array]:
        axes = [("rows", None), *((None,) * array.ndim for array in rest)]
        return list(hopper.on_hopper(native, plain, axes, [("rows", None)] * len(thin.weights))(x, *rest))

    @run.def_vmap
    def _(size: Any, mapped: Sequence[bool], x: Array, *rest: Array) -> tuple[list[Array], list[bool]]:
        """Examples are further rows. With weights of their own, they would each need a launch and a copy."""
        if any(mapped[1:]) or not isinstance(size, int):
            results = jax.vmap(plain, [0 if is_mapped else None for is_mapped in mapped])(x, *rest)
        else:
            results = [y.reshape(*x.shape[:2], -1) for y in run(lax.collapse(x, 0, 2), *rest)]
        return results, [True] * len(results)

    products: list[Array] = run(x, *rest)
    return products


def _forward(products: Any, thin: Thin, x: Array, *rest: Array) -> list[Array]:
    found = products(thin, x.transpose(thin.order).reshape(-1, thin.weights[0].inner), *rest)
    return [
        (y.T if to.transposed else y).reshape(to.shape) for y, to in zip(found, thin.results, strict=True)
    ]


def _backward(
    thin: Thin, wanted: Sequence[bool], operands: Sequence[Array], _: object, cotangents: Sequence[Array]
) -> list[Array]:
    return gradients(functools.partial(_forward, _plain, thin), operands, wanted, list(cotangents))


def _mode(call: Call) -> str:
    count = len(call.results)
    ahead = ", fetching the next ahead" * bool(call.settings.ahead)
    return f"reading {'one FP8 weight' if count == 1 else f'{count} FP8 weights at once'}{ahead}"


def is_aligned(weight: Weight) -> bool:
    return weight.inner % _MULTIPLE == weight.columns % _MULTIPLE == 0


def _refuses(call: Call, device: Device) -> str | None:
    if refusal := hopper.refusal(_NAME, device):
        return refusal
    if odd := [weight for weight in call.settings.weights if not is_aligned(weight)]:
        return f"the {_NAME} kernel takes multiples of {_MULTIPLE}, not {odd[0].inner} x {odd[0].columns}"
    if most_devices(call.operands[0]) > 1:
        return f"on several devices, the {_NAME} kernel would gather weights that are split among them"
    return None


THIN = Kernel(
    _NAME,
    _mode,
    functools.partial(_forward, _on_hopper),
    _backward,
    _refuses,
    lambda: hopper.runs_here(),
    exported=Exported.NEVER,
)
