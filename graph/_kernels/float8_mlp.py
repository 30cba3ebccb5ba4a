"""An MLP of FP8 matmuls, whose hidden value and its gradient are rounded in the passes that compute them."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from .._device import Device
from . import float8, hopper
from .attention.plan import arranged
from .guessing import quantised_by_guess
from .kernel import Call, Kernel
from .matmul import Dimensions
from .mlp_plan import Mlp, Part, extras_of, matrices, to_operands
from .products import PRODUCTS
from .quantising import (
    E4M3,
    E5M2,
    STACK,
    TILE,
    Quantised,
    Quantising,
    evaluated,
    quantised,
    quantised_stack,
)
from .shortening import shortened
from .terms import FLOAT, Term, pulled_back, variable

_NAME = "float8_mlp"
_COTANGENT = variable("cotangent", FLOAT)  # Of the hidden value.
# Octaves of headroom for guessed scales. With these, every guess holds in pretrained GPT-2 and SmolLM2.
_FOR_HIDDEN, _FOR_GRADIENTS = 2, 4


def _hidden(mlp: Mlp) -> Quantising:
    return Quantising((mlp.of_products(mlp.function),), (), E4M3, len(mlp.hidden) - 1)


def _gradients(mlp: Mlp, learned: Sequence[Term]) -> Quantising:
    def gradient(name: Term) -> Term:
        return shortened(pulled_back(mlp.of_products(mlp.function), name, _COTANGENT))

    of_products = tuple(map(gradient, PRODUCTS[: len(mlp.weights)]))
    return Quantising(of_products, tuple(map(gradient, learned)), E5M2, len(mlp.hidden) - 1, mlp.stacks)


def _dimensions(mlp: Mlp, which: int) -> Dimensions:
    """Of the first matmuls (0) or of the second."""
    return ((len(mlp.hidden) - 1,), (int(mlp.transposed[which]),)), ((), ())


def _values(mlp: Mlp, products: Sequence[Array], operands: Sequence[Array]) -> dict[Term, Array]:
    names = (STACK,) if len(products) < len(mlp.weights) else PRODUCTS
    return dict(zip(names, products, strict=False)) | extras_of(mlp, operands)


def _forward(mlp: Mlp, *operands: Array, keeps: bool = True) -> list[Array]:
    """The residuals are the products, and each `Quantised` operand of a matmul."""
    (given, *all_weights), rows = matrices(mlp, operands), len(mlp.hidden) - 1 if keeps else None
    x = quantised(given, E4M3, leading=rows)
    stacks = mlp.stacks and keeps
    apart = all_weights[:1] if stacks else all_weights
    second, *weights = (quantised(w, E4M3, leading=1 if keeps else None) for w in apart)
    weights += [quantised_stack(all_weights[1:], E4M3)] if stacks else []
    products = [float8.dot(x, weight, _dimensions(mlp, 0)) for weight in weights]
    job, values = _hidden(mlp), _values(mlp, products, operands)
    if keeps:
        (hidden,), _ = quantised_by_guess(job, values, _FOR_HIDDEN)
    else:
        hidden = quantised(evaluated(job, values)[job.terms[0]], E4M3)
    result = arranged(float8.dot(hidden, second, _dimensions(mlp, 1)), *mlp.result, mlp.sizes)
    return [result, *products, *jax.tree.leaves([x, hidden, second, *weights])] if keeps else [result]


def _backward(
    mlp: Mlp,
    wanted: Sequence[bool],
    operands: Sequence[Array],
    residuals: Sequence[Array],
    cotangents: Sequence[Array],
) -> list[Array]:
    count, rest = 1 if mlp.stacks else len(mlp.weights), iter(residuals)
    products = [next(rest) for _ in range(count)]
    x, hidden, second, *weights = map(Quantised, rest, rest, rest)

    rows = len(mlp.hidden) - 1 if wanted[mlp.second.position] else None
    of_result = quantised(arranged(cotangents[0], *mlp.result[::-1], mlp.sizes), E5M2, leading=rows)
    of_hidden, of_second = float8.pulled_back(_dimensions(mlp, 1), (True, True), (hidden, second), of_result)

    learned = [name for name, part in mlp.extras if wanted[part.position]]
    values = {_COTANGENT: of_hidden} | _values(mlp, products, operands)
    of_products, sums = quantised_by_guess(_gradients(mlp, learned), values, _FOR_GRADIENTS)

    of_matrices = [(mlp.second, of_second)]
    for i, (of_product, weight) in enumerate(zip(of_products, weights, strict=True)):
        of_x, of_weight = float8.pulled_back(_dimensions(mlp, 0), (True, True), (x, weight), of_product)
        of_weights = jnp.unstack(of_weight, axis=1) if mlp.stacks else [of_weight]
        of_matrices += [(mlp.inputs[i], of_x), *zip(mlp.weights[i:], of_weights, strict=False)]
    return to_operands(mlp, wanted, operands, of_matrices, dict(zip(learned, sums, strict=True)))


def _varies_by_row(mlp: Mlp, part: Part) -> bool:
    rows = {axis for group in part.wanted[:-1] for axis in group if mlp.sizes[axis] > 1}
    return any(rows.intersection(group) for group in part.given)


def _refuses(call: Call, device: Device) -> str | None:
    mlp: Mlp = call.settings
    if refusal := float8.needs_units(call, device):
        return refusal
    if mlp.stacks and mlp.transposed[0]:
        return f"the {_NAME} kernel stacks only weights that are [in, out]"
    if any(name.dtype != FLOAT or _varies_by_row(mlp, part) for name, part in mlp.extras):
        return f"the {_NAME} kernel takes no activation that reads a mask, or an array along the rows"
    job = _gradients(mlp, [name for name, _ in mlp.extras])
    if len(job.staged) > len(mlp.weights) + 1:
        return f"its activation has more parameters than the {_NAME} kernel has room for"
    if any(size % TILE for size in (math.prod(mlp.hidden[:-1]), *mlp.widths)):
        return f"the {_NAME} kernel needs multiples of {TILE}"
    return hopper.refusal(_NAME, device, *job.staged, *_hidden(mlp).terms)


FLOAT8_MLP = Kernel(
    _NAME,
    lambda _: "rounding its hidden value and its gradient to FP8 in the passes that compute them",
    _forward,
    _backward,
    _refuses,
    hopper.runs_here,
    rounds_to=E4M3,
    results_only=functools.partial(_forward, keeps=False),
)
