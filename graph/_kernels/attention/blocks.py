"""Which blocks of the scores a kernel can skip, and in which it can ignore the masks.

Both follow from interval arithmetic on each block's least and greatest operands. That runs on the device, so
it sees padding and packed documents as it sees a causal mask, and takes one number a block, not one a score.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..intervals import Bounds, exactly, of_term
from ..terms import INT, Term, constant, evaluate, parts, substituted
from .plan import KEY, MASKED, QUERY, SCORE, Plan, positions

# A block is skipped if its scores are at most _HIDDEN, and each of its rows has one of at least _SHOWN.
# A mask that is added leaves that to the products, which are taken to be moderate. They would have to be
# off by the gap between the two for a skipped weight to be more than zero.
_PRODUCTS = Bounds(np.float32(-1e3), np.float32(1e3))
_HIDDEN, _SHOWN = MASKED + 1e3, -2e3


def _gates(score: Term) -> list[tuple[Term, Term]]:
    """The largest parts that do not read the product, each with the part that joins it to the product."""
    reading = (part for part in parts(score) if SCORE in part.variables)
    return [
        (arg, part) for part in reading for arg in part.args if arg.variables and SCORE not in arg.variables
    ]


def _neutral(gate: Term, reader: Term) -> Term | None:
    """The value at which a gate leaves the score alone."""
    if reader.op in ("add", "sub", "mul", "div"):
        return constant(reader.op in ("mul", "div"), gate.dtype)
    if reader.op == "select_n" and gate == reader.args[0]:
        passing = [i for i, case in enumerate(reader.args[1:]) if SCORE in case.variables]
        return constant(passing[0], gate.dtype) if len(passing) == 1 else None
    return None


def open_gates(plan: Plan) -> dict[Term, Term]:
    """The masks and biases, and what they are in a block that is open."""
    _, _, *inner = plan.scores
    axes = {axis for group in inner for axis in group}
    varying = {QUERY, KEY, *(x.variable for x in plan.extras if any(axes & {*g} for g in x.grouping))}
    found = {gate: _neutral(gate, reader) for gate, reader in _gates(plan.score) if gate.variables & varying}
    return {gate: value for gate, value in found.items() if value is not None}


def open_score(plan: Plan) -> Term:
    """The function of the scores in an open block."""
    return substituted(plan.score, open_gates(plan))


def has_no_fill(score: Term) -> bool:
    """Whether it reads only the product, and gives nothing that is huge beside that."""
    low, high = of_term(score, {SCORE: _PRODUCTS})
    return score.variables == {SCORE} and bool(np.maximum(-low, high) < 100 * _PRODUCTS.high)


def can_hide(plan: Plan) -> bool:
    """Whether some positions and operands might give a score that is low enough to skip."""
    return bool(open_gates(plan)) and not of_term(plan.score, {SCORE: _PRODUCTS}).low > _HIDDEN


def may_have_padding(plan: Plan) -> bool:
    """Whether the data can hide keys. Positions alone, as in a causal mask, mark no padding."""
    return can_hide(plan) and any(gate.variables - {QUERY, KEY} for gate in open_gates(plan))


def classify(
    plan: Plan, values: Mapping[Term, Array], lengths: tuple[int, int], block: tuple[int, int]
) -> tuple[Array, Array]:
    """Whether each block can be skipped, and whether it is open: [batch or 1, heads or 1, rows, columns]."""
    values = {
        name: x for name, x in {**values, **positions(*lengths)}.items() if name in plan.score.variables
    }
    bounds = {name: _by_block(exactly(x), block) for name, x in values.items()}
    counts = (1, 1, *(-(-n // size) for n, size in zip(lengths, block, strict=True)))

    def facts(bounds: Mapping[Term, Bounds]) -> list[Any]:
        is_open: Any = True
        for gate, neutral in open_gates(plan).items():
            low, high = of_term(gate, bounds)
            is_open &= (low == neutral.number) & (high == neutral.number)
        low, high = of_term(plan.score, {**bounds, SCORE: _PRODUCTS})
        return [is_open, low >= _SHOWN, high <= _HIDDEN, high == -np.inf]

    is_open, is_shown, is_hidden, is_empty = _proved(facts, bounds, counts)
    # A row that shows no key is left to weigh the fills of all its keys, as it does in the original.
    rows = _shows(plan, values, _likely_keys(*lengths))
    shown = (_by_block(exactly(rows), block).low == 1) | is_shown.any(3, keepdims=True)
    return (is_hidden & shown) | (is_empty & plan.empty_is_zero), is_open


def _proved(
    facts: Callable[[Mapping[Term, Bounds]], list[Any]], bounds: Mapping[Term, Bounds], least: tuple[int, ...]
) -> list[Array]:
    """Up to 8 `facts(bounds)`, as boolean arrays of one shape, to which `least` broadcasts too.

    Each bound reads both bounds of the step before. If a fusion reads such a ladder at two different places,
    as a broadcast makes it do, XLA walks every path through it, and a mask of twenty ops takes minutes. So
    the barriers give it a fusion of its own, with one result and one shape throughout.
    """
    shape = jnp.broadcast_shapes(least, *(end.shape for pair in bounds.values() for end in pair))
    ends = [[jnp.broadcast_to(end, shape) for end in pair] for pair in bounds.values()]
    found = facts(dict(zip(bounds, map(Bounds._make, lax.optimization_barrier(ends)), strict=True)))
    bits = sum(jnp.broadcast_to(fact, shape).astype(np.uint8) << i for i, fact in enumerate(found))
    bits = lax.optimization_barrier(bits)
    return [bits & (1 << i) != 0 for i in range(len(found))]


def _by_block(x: Bounds, block: tuple[int, int]) -> Bounds:
    def reduced(end: Array, reduce: Any, fill: float) -> Array:
        sizes = [size if n > 1 else 1 for n, size in zip(end.shape[2:], block, strict=True)]
        widths = [(0, -n % size) for n, size in zip(end.shape, (1, 1, *sizes), strict=True)]
        end = jnp.pad(end, widths, constant_values=fill)
        result: Array = reduce(
            end.reshape(*end.shape[:2], -1, sizes[0], end.shape[3] // sizes[1], sizes[1]), (3, 5)
        )
        return result

    return Bounds(reduced(x.low, jnp.min, np.inf), reduced(x.high, jnp.max, -np.inf))


def _likely_keys(queries: int, keys: int) -> Array:
    """Where each query most often has a key to see: at either end, and at its own place from either end."""
    own = jnp.arange(queries, dtype=INT)
    diagonals = [jnp.clip(own + shift, 0, keys - 1) for shift in {0, keys - queries}]
    return jnp.stack([0 * own, 0 * own + (keys - 1), *diagonals], 1)


def _shows(plan: Plan, values: Mapping[Term, Array], keys: Array) -> Array:
    """Whether each query surely sees one of its `keys`: [batch or 1, heads or 1, queries or 1, 1]."""
    at = {
        name: jnp.take_along_axis(x, keys[None, None], 3, mode="clip") if x.shape[3] > 1 else x
        for name, x in values.items()
    }
    gates = {gate: exactly(evaluate(gate, at)) for gate, _ in _gates(plan.score)}

    def facts(gates: Mapping[Term, Bounds]) -> list[Any]:
        return [of_term(plan.score, {**gates, SCORE: _PRODUCTS}).low >= _SHOWN]

    return _proved(facts, gates, (1, 1, 1, 1))[0].any(3, keepdims=True)


def itinerary(skipped: Array, is_open: Array, *, backwards: bool) -> Array:
    """For each row of blocks: how many are open, how many are visited, and those, the open ones first."""
    kind = jnp.where(skipped, 2, 1 - is_open.astype(INT)).astype(INT)
    count = kind.shape[-1]
    place = jnp.arange(count, dtype=INT)[None, None, None]
    order = jnp.sort(kind * count + (count - 1 - place if backwards else place)) % count
    totals = [(kind <= most).sum(-1, keepdims=True, dtype=INT) for most in (0, 1)]
    return jnp.concatenate([*totals, count - 1 - order if backwards else order], -1)
