"""What the ops that made a value say about its numbers: their form and their rough size."""

import enum
import math
from collections.abc import Sequence

import jax.numpy as jnp

from ...graph._ir import Node
from ...lists import family_of
from ...lists._lists import LAYOUT


class Form(enum.Enum):
    ANY = enum.auto()
    FIXED = enum.auto()  # Made of literals alone: ones, an identity, a triangular mask.
    GRID = enum.auto()  # Fixed, and counting 0, 1, 2 and so on.
    WHOLE = enum.auto()  # Converted from integers or booleans.
    SUM = enum.auto()  # A sum or a mean along an axis.
    SQUARE = enum.auto()  # A second moment: squares, their sums, or a product of two sums.
    SHIFTED = enum.auto()  # A difference, a negation or a minimum: how code keeps an exponent below zero.
    EXPONENTIAL = enum.auto()  # Of an exponent that was not shifted.
    RATIO = enum.auto()  # Divided by a computed value, as probabilities are.
    STATE = enum.auto()  # The carry of a long scan.


FIXED_FORMS = (Form.FIXED, Form.GRID)
_MASKS_AND_SCALES = frozenset({*FIXED_FORMS, Form.WHOLE})
_FORM_OF_OP = {
    "iota": Form.GRID,
    "square": Form.SQUARE,
    "softmax": Form.RATIO,
    **dict.fromkeys(("sub", "neg", "min", "log_softmax"), Form.SHIFTED),
}
_GROWING = frozenset({"exp", "exp2", "sinh", "cosh"})
_SUMS = frozenset({"reduce_sum", "cumsum"})
_EXPONENTS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}
_KEEP_SIZE = frozenset(
    "add add_any sub bias_add dropout gather embedding prelu leaky_relu gelu silu elu softplus".split()  # noqa: SIM905
)
_SIZE_LIMIT = 1e60


def form_after(node: Node, forms: Sequence[Form], squares: bool) -> Form:
    """`forms` describes every operand, and `squares` says that two of them are views of one value."""
    op, family = node.op, family_of(node.op)
    if forms and not family.pinned and all(form in FIXED_FORMS for form in forms):
        return Form.GRID if forms[0] is Form.GRID and family is LAYOUT else Form.FIXED
    if family.list == "allow":
        return Form.SQUARE if squares or Form.SQUARE in forms[:2] else Form.ANY
    if op in _FORM_OF_OP:
        return _FORM_OF_OP[op]
    if op in _GROWING:
        return Form.ANY if forms[0] is Form.SHIFTED else Form.EXPONENTIAL
    if op == "convert_element_type" and not jnp.issubdtype(node.inputs[0].dtype, jnp.inexact):
        return Form.WHOLE
    if op == "div" and forms[1] not in FIXED_FORMS:
        return Form.RATIO
    if op == "mul" and (squares or forms[0] is forms[1] is Form.SUM):
        return Form.SQUARE
    if op == "integer_pow" and node.attrs["y"] == 2:
        return Form.SQUARE
    if (op in _SUMS or op == "add") and all(form is Form.SQUARE for form in forms):
        return Form.SQUARE
    if op == "reduce_sum":
        return Form.SUM
    if family is LAYOUT or op in ("mul", "div", "select_n", "dropout"):
        # Moving, masking and scaling by a constant leave the form as it is.
        floats = {form for form, value in zip(forms, node.inputs, strict=True) if value.castable}
        rest = floats.difference(FIXED_FORMS) if family is LAYOUT else floats - _MASKS_AND_SCALES
        return rest.pop() if len(rest) == 1 else Form.ANY
    return Form.ANY


def size_after(node: Node, sizes: Sequence[float], constant: Sequence[bool]) -> float:
    """The magnitude of a result, from those of the float operands. Whatever is unknown counts as 1."""
    op = node.op
    if op == "mul":
        size = math.prod(sizes)
    elif op == "div":
        size = sizes[0] / sizes[1] if constant[1] and sizes[1] else 1.0
    elif op in _EXPONENTS or op == "integer_pow":
        exponent = _EXPONENTS.get(op) or node.attrs["y"]
        size = sizes[0] ** exponent if sizes[0] and -1 < exponent <= 4 else 1.0
    elif op in _SUMS:
        axes = node.attrs["axes"] if op == "reduce_sum" else (node.attrs["axis"],)
        terms = math.prod(node.inputs[0].shape[axis] for axis in axes)
        size = sizes[0] * terms if isinstance(terms, int) else sizes[0]
    elif op in ("max", "min", "clamp"):
        # A constant bound is rarely reached, so only an upper one tells anything.
        size = max((s for s, bound in zip(sizes, constant, strict=True) if not bound), default=max(sizes))
        size = size if op == "max" or not constant[-1] else min(size, max(sizes[-1], 1.0))
    elif op in _KEEP_SIZE or family_of(op).list == "clear":
        size = 1.0 if op == "sign" else max(sizes)
    else:
        size = 1.0
    return bounded(size)


def bounded(size: float) -> float:
    """Far outside every dtype, but safe to raise to a small power."""
    return size and min(max(size, 1 / _SIZE_LIMIT), _SIZE_LIMIT)


def too_large(size: float, largest: float) -> bool:
    """Elements stray several times above their typical size."""
    return size > largest / 8
