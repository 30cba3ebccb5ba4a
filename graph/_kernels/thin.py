"""Matmuls of a few rows with weights that are stored in FP8, as in decoding.

XLA's own read such a weight at two thirds of the memory's speed, and first copy one that is part of a stack.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._device import Device
from .._sharding import most_devices
from .._varied import gradients
from . import hopper
from .kernel import Call, Kernel
from .platforms import Exported
from .terms import FLOAT, Term, evaluate, variable
from .wide import wide_product

_NAME = "thin_matmul"
# With more, the arithmetic takes longer than the reading.
MOST_ROWS = 64
_MULTIPLE = 128


class Weight(NamedTuple):
    """A matrix in an array, which may be a stack of them."""

    inner: int
    columns: int
    transposed: bool  # It is stored as [columns, inner].
    stacked: bool  # A further operand says which of the array's matrices it is, so all layers share a kernel.

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.inner) if self.transposed else (self.inner, self.columns)


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    transposed: bool  # The weight is the left operand, so its columns come first.


SQUARES = variable("squares", FLOAT)


class Rms(NamedTuple):
    """A norm of the input. Its factor for each row is applied to the products, and so need not come first.

    XLA would launch one kernel to sum the squares, and another for the factor. Ours sums them on the side.
    """

    gains: tuple[Term, ...]  # The variables of the operands that have an element for each column.
    of_columns: Term  # Of those.
    of_rows: Term  # Of `SQUARES`.


class Thin(NamedTuple):
    """Its operands are the input, any gains, and for each weight, here or ahead, its array and any place."""

    order: tuple[int, ...]  # The transposition that puts the input's summed axes last, in the weights' order.
    weights: tuple[Weight, ...]
    ahead: tuple[Weight, ...]  # Those of the next launch.
    results: tuple[Result, ...]
    rms: Rms | None = None

    @property
    def inputs(self) -> int:
        """How many arrays with rows the launch reads: one to multiply, and for a norm one to square."""
        return 1 + bool(self.rms)


def _by_weight(thin: Thin, operands: Sequence[Array]) -> list[list[Array]]:
    """For each weight and then each of those ahead, its array and any place in that."""
    rest = iter(operands)
    return [[next(rest) for _ in range(1 + weight.stacked)] for weight in (*thin.weights, *thin.ahead)]


def _plain(thin: Thin, x: Array, *rest: Array) -> list[Array]:
    """In fp32, [rows, columns] for each weight, and for a norm the [rows, 1] sums of squares."""
    results = []
    for weight, (array, *place) in zip(thin.weights, _by_weight(thin, rest[thin.inputs - 1 :]), strict=False):
        stack = array.reshape(-1, *weight.shape)
        matrix = lax.dynamic_index_in_dim(
            stack, place[0] if place else 0, keepdims=False, allow_negative_indices=False
        )
        dot = functools.partial(
            lax.dot_general, dimension_numbers=(((1,), (int(weight.transposed),)), ((), ()))
        )
        results.append(wide_product(dot, x, matrix.astype(x.dtype)))
    return [*results, jnp.square(rest[0].astype(FLOAT)).sum(1, keepdims=True)] if thin.rms else results


def _native(thin: Thin, *operands: Array) -> list[Array]:
    from .mosaic.thin import partial_sums

    if not 0 < len(operands[0]) <= MOST_ROWS:  # A `vmap` has changed their number.
        return _plain(thin, *operands)
    inputs, stored = operands[: thin.inputs], _by_weight(thin, operands[thin.inputs :])
    products, *squares = partial_sums(thin.weights, thin.ahead, inputs, stored)
    columns = itertools.accumulate((weight.columns for weight in thin.weights), initial=0)
    own = ([part[:, a:b] for part in products] for a, b in itertools.pairwise(columns))
    # XLA fuses additions into whatever reads them, but would give a reduction a launch of its own.
    return [functools.reduce(lax.add, parts) for parts in (*own, *squares)]


def _on_hopper(thin: Thin, *operands: Array) -> list[Array]:
    native, plain = (functools.partial(fn, thin) for fn in (_native, _plain))

    @jax.custom_batching.custom_vmap
    def run(*given: Array) -> list[Array]:
        by_row, rest = [("rows", None)], ((None,) * array.ndim for array in given[thin.inputs :])
        axes = [*by_row * thin.inputs, *rest], by_row * (len(thin.weights) + bool(thin.rms))
        return list(hopper.on_hopper(native, plain, *axes)(*given))

    @run.def_vmap
    def _(size: Any, mapped: Sequence[bool], *given: Array) -> tuple[list[Array], list[bool]]:
        """Examples are further rows. With weights of their own, each would need a launch and a copy."""
        if list(mapped) != [i < thin.inputs for i in range(len(given))] or not isinstance(size, int):
            results = jax.vmap(plain, [0 if is_mapped else None for is_mapped in mapped])(*given)
        else:
            inputs = (lax.collapse(x, 0, 2) for x in given[: thin.inputs])
            results = [
                y.reshape(*given[0].shape[:2], y.shape[1]) for y in run(*inputs, *given[thin.inputs :])
            ]
        return results, [True] * len(results)

    results: list[Array] = run(*operands)
    return results


def _forward(sums: Any, thin: Thin, x: Array, *rest: Array) -> list[Array]:
    x = x.transpose(thin.order).reshape(-1, thin.weights[0].inner)
    if rms := thin.rms:
        gains = {name: gain.astype(FLOAT).reshape(1, -1) for name, gain in zip(rms.gains, rest, strict=False)}
        gained = (x.astype(FLOAT) * evaluate(rms.of_columns, gains)).astype(jnp.bfloat16)
        *products, squares = sums(thin, gained, x, *rest[len(gains) :])
        products = [y * evaluate(rms.of_rows, {SQUARES: squares}) for y in products]
    else:
        products = sums(thin, x, *rest)
    pairs = zip(products, thin.results, strict=True)
    return [(y.T if to.transposed else y).reshape(to.shape).astype(to.dtype) for y, to in pairs]


def _backward(
    thin: Thin, wanted: Sequence[bool], operands: Sequence[Array], _: object, cotangents: Sequence[Array]
) -> list[Array]:
    def plain(x: Array, *rest: Array) -> list[Array]:
        """A norm reads its data twice, and the two gradients are to be summed in fp32."""
        return _forward(_plain, thin, x.astype(FLOAT) if thin.rms else x, *rest)

    return gradients(plain, operands, wanted, list(cotangents))


def _mode(call: Call) -> str:
    count, norm = len(call.results), ", with the norm before it" * bool(call.settings.rms)
    ahead = ", fetching the next ahead" * bool(call.settings.ahead)
    return f"reading {'one FP8 weight' if count == 1 else f'{count} FP8 weights at once'}{norm}{ahead}"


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
