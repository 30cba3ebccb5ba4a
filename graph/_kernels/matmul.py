"""A half matmul whose operands are padded with zeros."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .kernel import Call, Kernel
from .wide import multiply

# The contracted axes and the batch axes, each of the left operand and of the right.
Dimensions = tuple[Any, Any]


class Matmul(NamedTuple):
    dimensions: Dimensions
    wide: bool  # Its result is fp32.
    zeros: tuple[tuple[int, ...], ...]  # How many each axis of each operand gains.


def with_padded_columns(matmul: Matmul, lhs: Array, rhs: Array) -> tuple[Array, int]:
    """The product with any padding still on its last axis, and how much of that axis is real."""
    dot = functools.partial(lax.dot_general, dimension_numbers=matmul.dimensions)
    *rows, columns = jax.eval_shape(lambda a, b: dot(a, b), lhs, rhs).shape or (1,)
    a, b = (jnp.pad(x, [(0, n) for n in zeros]) for x, zeros in zip((lhs, rhs), matmul.zeros, strict=True))
    return multiply(dot, a, b, wide=matmul.wide)[tuple(map(slice, rows))], columns


def _forward(matmul: Matmul, lhs: Array, rhs: Array) -> list[Array]:
    padded, columns = with_padded_columns(matmul, lhs, rhs)
    return [padded[..., :columns] if padded.ndim else padded]


def padding_text(matmul: Matmul, operands: Any) -> str:
    """Empty if nothing is padded."""
    sizes = {
        f"{size} to {size + more}": None
        for operand, zeros in zip(operands, matmul.zeros, strict=True)
        for size, more in zip(operand.shape, zeros, strict=True)
        if more
    }
    return f"padded {' and '.join(sizes)} for the matrix units" if sizes else ""


def _mode(call: Call) -> str:
    return padding_text(call.settings, call.operands)


PADDED = Kernel("padded_matmul", _mode, _forward)
