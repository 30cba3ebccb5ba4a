"""What the graph shows about where each value goes."""

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np

from ...graph._index import Index
from ...graph._ir import Node, Value
from ...graph._wiring import carries
from ...lists import family_of
from ...lists._lists import (
    ANGLES,
    ARITHMETIC,
    COMPARISONS,
    EXPONENTIALS,
    LAYOUT,
    LINEAR_ALGEBRA,
    RANKINGS,
    SEARCH_ROUTINES,
    SOFTMAX,
)
from ..traits import is_product, is_short
from .magnitudes import Form
from .provenance import Provenances
from .roles import Role

# A result that is divided by this much was not yet normalised.
_LARGE_DIVISOR = 64


class Use(enum.Flag):
    NONE = 0
    PRODUCT = enum.auto()  # Some later product depends on it.
    EXPONENT = enum.auto()
    RANKING = enum.auto()
    SCALED_DOWN = enum.auto()
    INDEX = enum.auto()
    ANGLE = enum.auto()
    FACTORISATION = enum.auto()
    OUTPUT = enum.auto()
    CARRY = enum.auto()
    LINEAR_CARRY = enum.auto()  # Nothing squashes or clips it on its way into a carry.
    CANCELLATION = enum.auto()


Uses = defaultdict[Value, Use]

_BY_FAMILY = {
    EXPONENTIALS: Use.EXPONENT,
    SOFTMAX: Use.EXPONENT,
    RANKINGS: Use.RANKING,
    ANGLES: Use.ANGLE,
    LINEAR_ALGEBRA: Use.FACTORISATION,
}
_BY_OP = {
    **dict.fromkeys(("softmax_cross_entropy", "cumlogsumexp"), Use.EXPONENT),
    **dict.fromkeys(("argmax", "argmin", "reduce_max", "reduce_min"), Use.RANKING),
    **dict.fromkeys(("floor", "ceil", "round", "rem"), Use.INDEX),
    **dict.fromkeys(("swap", "addupdate"), Use.OUTPUT),
    "fft": Use.NONE,
}


def _not_product(node: Node) -> bool:
    return not is_product(node)


def _not_rounding_product(node: Node) -> bool:
    return not is_product(node) or is_short(node)


def _is_clear(node: Node) -> bool:
    return family_of(node.op).list == "clear"


def _is_clear_or_bias(node: Node) -> bool:
    adds_bias = node.op == "add" and node.inputs[0].shape != node.inputs[1].shape
    return _is_clear(node) or adds_bias or node.op == "bias_add"


def _is_clear_or_arithmetic(node: Node) -> bool:
    return _is_clear(node) or family_of(node.op) is ARITHMETIC


def _is_linear(provenances: Provenances, node: Node) -> bool:
    if node.op == "mul":  # An activation or a norm multiplies a value by a function of itself.
        return provenances[node.inputs[0]].branch != provenances[node.inputs[1]].branch
    return family_of(node.op) in (LAYOUT, ARITHMETIC)


def _is_monomial(node: Node) -> bool:
    return family_of(node.op) is LAYOUT or node.op in ("mul", "div", "square", "integer_pow")


# The nodes through which a use of a result is also a use of the operands.
_PASSES_THROUGH: dict[Use, Callable[[Node], bool]] = {
    Use.PRODUCT: lambda _: True,
    Use.EXPONENT: _not_product,
    Use.RANKING: _not_product,
    Use.SCALED_DOWN: _is_clear,
    Use.INDEX: _not_rounding_product,
    Use.ANGLE: _not_rounding_product,
    Use.FACTORISATION: _not_rounding_product,
    Use.OUTPUT: _is_clear_or_bias,
    Use.CARRY: _is_clear_or_arithmetic,
    Use.CANCELLATION: _is_monomial,
}


def find_uses(index: Index, provenances: Provenances, of_outputs: Mapping[Value, Use]) -> Uses:
    """The uses of every value, across bodies and around loops, in one search for each kind of use."""
    seeds: defaultdict[Use, list[Value]] = defaultdict(list)
    for value, use in of_outputs.items():
        seeds[use].append(value)
    for node in index.positions:
        if node.bodies:
            seeds[Use.CARRY | Use.LINEAR_CARRY].extend(value for value, _ in carries(node))
        else:
            seeds[_direct_use(node, provenances)].extend(node.inputs)

    uses: Uses = defaultdict(lambda: Use.NONE)
    filters = _PASSES_THROUGH | {Use.LINEAR_CARRY: functools.partial(_is_linear, provenances)}
    for use, passes in filters.items():
        direct = (value for kinds, values in seeds.items() if use in kinds for value in values)
        for value in index.upstream(direct, passes):
            uses[value] |= use
    return uses


def _direct_use(node: Node, provenances: Provenances) -> Use:
    use = _BY_OP.get(node.op, _BY_FAMILY.get(family_of(node.op), Use.NONE))
    if is_product(node):
        use = Use.PRODUCT
    elif node.op == "convert_element_type" and jnp.issubdtype(node.outputs[0].dtype, jnp.integer):
        use = Use.INDEX
    elif node.op in ("mul", "div") and _scales_down(node, provenances):
        use = Use.SCALED_DOWN
    elif node.op == "exp" and jnp.issubdtype(node.outputs[0].dtype, jnp.complexfloating):
        use = Use.ANGLE
    elif node.op == "sub" and _cancels(node, provenances):
        use = Use.CANCELLATION
    elif (node.op == "sub" or family_of(node.op) is COMPARISONS) and _locates(node, provenances):
        use |= Use.INDEX
    return use


def _cancels(node: Node, provenances: Provenances) -> bool:
    """A difference of two second moments, or of one and the fixed matrix that it should equal."""
    others = [value for value in node.inputs if provenances[value].form is not Form.SQUARE]
    return len(others) < 2 and all(provenances[v].role is Role.FIXED and len(v.shape) > 1 for v in others)


def _locates(node: Node, provenances: Provenances) -> bool:
    """Whether a value is measured against the points of a grid or a sorted table."""
    on_grid = any(provenances[value].form is Form.GRID for value in node.inputs)
    return on_grid or not SEARCH_ROUTINES.isdisjoint(node.origin.within)


def _scales_down(node: Node, provenances: Provenances) -> bool:
    lhs, rhs = (provenances[value].numbers for value in node.inputs)
    if node.op == "div":
        return rhs is not None and bool(np.abs(rhs).min() >= _LARGE_DIVISOR)
    return any(c is not None and np.abs(c).max() <= 1 / _LARGE_DIVISOR for c in (lhs, rhs))
