"""The precision of one node, and the reason for it.

A user's override beats the dataflow rules here, and they beat the lists.
"""

import functools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph._builder import GraphBuilder
from ...graph._import import record
from ...graph._index import Index
from ...graph._ir import FLOAT32, HALF_TYPES, Decision, DType, Node, Value, dtypes_of
from ...graph._op import OpCall
from ...graph._opaque import SOLVES
from ...graph._products import asks_for_precision, contraction
from ...lists import Policy, family_of
from ...lists._lists import MATMULS, NUMERICAL_ROUTINES
from ..traits import SHORTEST_CONTRACTION, is_product, is_short
from .layers import router_sizes
from .magnitudes import Form, too_large
from .overrides import Ask, Overrides
from .provenance import Provenance, Provenances
from .uses import Use, Uses

_NEEDS_EXACT_OPERANDS = {
    Use.INDEX: "its result becomes an index or is rounded to a whole number",
    Use.ANGLE: "its result becomes an angle",
    Use.FACTORISATION: "its result is factorised or solved for, which amplifies rounding",
    Use.CANCELLATION: "its result enters a difference of squares, which cancels",
}
_NEEDS_EXACT_RESULT = {
    Use.OUTPUT: "it is an output",
    Use.EXPONENT: "it feeds a softmax or an exponential",
    Use.RANKING: "it is ranked, and rounding would make ties",
    Use.SCALED_DOWN: "it is scaled down afterwards, so it is large",
}
_NEVER_STORED_IN_HALF = ~(Use.PRODUCT | Use.SCALED_DOWN)
# A sum of this many terms near 16 overflows float16.
_LONG_CONTRACTION = 4096
SOLVER_REASON = "a loop runs it to a tolerance, which rounding noise would keep out of reach"
POOLS = frozenset({"reduce_window_max", "max_pool2d"})
_BROADCASTING = frozenset({"broadcast_in_dim", "broadcast_to", "tile", "max", "min", "clamp", "select_n"})


@dataclass(frozen=True)
class Facts:
    """Everything that the rules may look at."""

    policy: Policy
    overrides: Overrides
    provenances: Provenances
    uses: Uses
    index: Index
    non_layers: Mapping[Node, str]
    solver_values: Set[Value]
    # What leads up to a product that is no layer, since the last sum or product.
    exact: Set[Value]
    # The products that would be slower in half, and why.
    bound: Mapping[Node, str]

    @property
    def half(self) -> DType:
        return np.dtype(self.policy.half)


def as_traced(node: Node, reason: str) -> Decision:
    return Decision(dtypes_of(node.inputs), dtypes_of(node.outputs), reason)


def recorded(
    builder: GraphBuilder, beside: Node, reason: str, fn: Any, *operands: Value
) -> tuple[Value, ...]:
    """Adds `fn`'s nodes to a graph that is decided already. They keep their dtypes."""
    own = GraphBuilder()
    with beside.origin.entered():
        results = record(own, fn, *operands, origin=beside.origin)
    for node in own.build().nodes:
        builder.add(replace(node, decision=as_traced(node, reason)))
    return results


def decide(node: Node, have: Sequence[Any], facts: Facts) -> Decision | None:
    """For a node without bodies, whose operands arrive in the dtypes `have`. None if it has no floats."""
    if not any(value.castable for value in (*node.inputs, *node.outputs)):
        return None
    family, override = family_of(node.op), facts.overrides.get(node.origin)
    if override is not None and override.asks is Ask.LEAVE:
        return as_traced(node, override.reason)
    if node.op in SOLVES and NUMERICAL_ROUTINES.isdisjoint(node.origin.within):
        return as_traced(node, "a solver's operator stays fp32, because the solve runs to a tolerance")
    if family.pinned:
        return as_traced(node, family.reason)
    if not _data(node):
        return as_traced(node, "it reads no fp32 or half value")
    if node.op == "convert_element_type":
        return _conversion(node, have[0], facts)
    if is_product(node):
        return _product(node, facts)
    if override is not None and override.asks is Ask.DENY:
        return _computed_in(FLOAT32, node, override.reason)
    if override is not None:
        if any(_lost_in(facts.half, facts.provenances[node.inputs[i]]) for i in _data(node)):
            return _computed_in(FLOAT32, node, f"{override.reason}, but a constant would become 0 or inf")
        return _computed_in(facts.half, node, override.reason)
    if family.list == "deny":
        return _computed_in(FLOAT32, node, family.reason)
    dtype, reason = (_clear if family.list == "clear" else _infer)(node, have, facts)
    return _computed_in(dtype, node, reason)


def _data(node: Node) -> list[int]:
    """The positions of the operands whose dtype a decision sets."""
    return [i for i, value in enumerate(node.data_inputs) if value.castable]


def _computed_in(dtype: DType, node: Node, reason: str) -> Decision:
    data = _data(node)
    operands = tuple(dtype if i in data else value.dtype for i, value in enumerate(node.inputs))
    if node.call is not None and dtype != FLOAT32:  # An op may return fp32 regardless, as a loss does.
        shapes = tuple(value.shape for value in node.inputs)
        return Decision(operands, _result_dtypes(node.call, shapes, operands), reason)
    return Decision(operands, tuple(dtype if v.castable else v.dtype for v in node.outputs), reason)


@functools.lru_cache(maxsize=4096)
def _result_dtypes(call: OpCall, shapes: tuple[Any, ...], dtypes: tuple[Any, ...]) -> tuple[Any, ...]:
    return dtypes_of(jax.tree.leaves(jax.eval_shape(call, *map(jax.ShapeDtypeStruct, shapes, dtypes))))


def _lost_in(half: DType, provenance: Provenance) -> bool:
    """Whether a constant overflows or underflows."""
    if provenance.numbers is None:
        return False
    limits = jnp.finfo(half)
    return provenance.size > float(limits.max) or 0 < provenance.size < float(limits.smallest_normal)


def _conversion(node: Node, have: DType, facts: Facts) -> Decision:
    (operand,), (result,) = node.inputs, node.outputs
    # With several readers, the gradient is meant to be summed in fp32.
    only_widens = result.dtype == FLOAT32 and facts.index.read_count(result) == 1
    if result.dtype == operand.dtype or only_widens:
        return Decision((have,), (have,), "a widening is left to the op that needs it")
    return Decision((have,), (result.dtype,), "the function's own conversion")


def _product(node: Node, facts: Facts) -> Decision:
    override = facts.overrides.get(node.origin)
    count = 2 if node.call is None else node.call.data_count
    if not all(value.castable for value in (*node.inputs[:count], *node.outputs)):
        return as_traced(node, "it has an integer, complex or float64 operand or result")
    if override is not None and override.asks is Ask.DENY:
        return _computed_in(FLOAT32, node, override.reason)

    traced = set(dtypes_of(node.inputs[:count]))
    already_half = len(traced) == 1 and traced != {FLOAT32}
    allowed = Ask.ALLOW in facts.overrides.asks(node)
    if asks_for_precision(node) and not allowed:
        return as_traced(node, "it asks for its own precision, such as HIGHEST")
    danger = None if allowed or already_half else _danger(node, facts)
    if danger is not None:
        return _computed_in(FLOAT32, node, f"{danger}; `allow` rounds it anyway")

    reason = family_of(node.op).reason if override is None else override.reason
    decision = _computed_in(traced.pop() if already_half else facts.half, node, reason)
    if family_of(node.op) is not MATMULS or any(facts.provenances[value].tangent for value in node.inputs):
        return decision
    if Ask.WIDE in facts.overrides.asks(node):
        return decision._replace(results=(FLOAT32,))
    why = _why_wide(node, facts)
    if already_half and node.outputs[0].dtype == FLOAT32:
        why = "the function asks for it"
    return decision if why is None else Decision(decision.operands, (FLOAT32,), f"fp32 result: {why}")


def _danger(node: Node, facts: Facts) -> str | None:
    """Why this product's operands must not be rounded, or gain nothing by it."""
    if is_short(node):
        return f"a contraction of {contraction(node)} (under {SHORTEST_CONTRACTION}) gains nothing in half"
    if NUMERICAL_ROUTINES.intersection(node.origin.within):
        return "it is a step of a linear algebra routine"
    if node.op == "dot_general" and _is_inner_product(node):
        return "an inner product of two vectors is a plain sum, and gains nothing in half"
    if node.outputs[0] in facts.solver_values:
        return SOLVER_REASON
    operands, uses = [facts.provenances[node.inputs[i]] for i in _data(node)], facts.uses[node.outputs[0]]
    lhs, rhs = operands[:2]
    if Use.RANKING in uses and (lhs.widened or rhs.widened) and router_sizes(node, facts.provenances):
        return "the function converts an operand up to fp32 for it, and ranks the result, as a router does"
    if Use.LINEAR_CARRY in uses and Form.STATE in (lhs.form, rhs.form):
        return "it is a linear recurrence, in which the rounding of every step adds up"
    reasons = (
        *(_out_of_range(provenance, facts.half) for provenance in operands),
        *(reason for use, reason in _NEEDS_EXACT_OPERANDS.items() if use in uses),
        facts.non_layers.get(node),
        facts.bound.get(node),
    )
    return next(filter(None, reasons), None)


def _is_inner_product(node: Node) -> bool:
    (_, _), (batch, _) = node.attrs["dimension_numbers"]
    return len(node.outputs[0].shape) == len(batch)


def _out_of_range(provenance: Provenance, half: DType) -> str | None:
    limits = jnp.finfo(half)
    if too_large(provenance.size, float(limits.max)):
        return f"constants or sums take an operand to about {provenance.size:.3g}, too large for {half}"
    if 0 < provenance.size < float(limits.smallest_normal):
        return f"constants take an operand to about {provenance.size:.3g}, too small for {half}"
    if provenance.form is Form.EXPONENTIAL and half == np.float16:
        return "an operand is an exponential with no maximum subtracted, which float16 cannot span"
    return None


def _why_wide(node: Node, facts: Facts) -> str | None:
    (result,) = node.outputs
    uses = facts.uses[result]
    if Use.PRODUCT not in uses and Use.OUTPUT not in uses:
        # Class scores can be the largest tensor of a model, and O2 trades their last digits for it.
        halved = facts.policy.level == "O2" and _outgrows_operands(node)
        return None if halved else "it feeds only outputs"
    reason = next((reason for use, reason in _NEEDS_EXACT_RESULT.items() if use in uses), None)
    if node.op == "attention":  # An average of its values is no larger than they are.
        return reason
    lhs, rhs = (facts.provenances[value] for value in node.inputs[:2])
    if reason is None and facts.half == np.float16:
        if facts.provenances[result].size > 1:
            return "its operands are scaled up, so it is large"
        if _is_long_sum(node, lhs, rhs):
            return "it is a long sum of activations, which nothing has normalised"
    return reason


def _is_long_sum(node: Node, lhs: Provenance, rhs: Provenance) -> bool:
    """Weights and probabilities are scaled for the length of the sum; other operands are not."""
    terms = contraction(node)
    unscaled = all(p.form is not Form.RATIO and (not p.is_weight or p.form is Form.WHOLE) for p in (lhs, rhs))
    return unscaled and isinstance(terms, int) and terms >= _LONG_CONTRACTION


def _outgrows_operands(node: Node) -> bool:
    result, lhs, rhs = (np.prod(value.shape) for value in (*node.outputs, *node.inputs[:2]))
    return all(isinstance(size, np.number) for size in (result, lhs, rhs)) and bool(result > lhs + rhs)


def _clear(node: Node, have: Sequence[Any], facts: Facts) -> tuple[DType, str]:
    data, reason = _data(node), family_of(node.op).reason
    halves = {have[i] for i in data if have[i] in HALF_TYPES}
    if not halves and node.op in POOLS and _may_be_stored_in_half(node, facts):
        return facts.half, "O2 stores activations in half"
    if not halves and node.op == "rev" and _rounded_anyway(node.outputs[0], facts.half, facts):
        return facts.half, "XLA knows a transposed convolution by the flip that comes straight before it"
    if len(halves) != 1:
        return FLOAT32, reason
    (half,) = halves
    if node.op in _BROADCASTING and node.outputs[0].dtype == FLOAT32:
        size = np.prod(node.outputs[0].shape)
        if any(have[i] == half and np.prod(node.inputs[i].shape) != size for i in data):
            return FLOAT32, "the gradient of a broadcast is a sum"
    if all(have[i] == half or _exact_in(half, facts.provenances[node.inputs[i]]) for i in data):
        return half, reason
    if node.op in ("concatenate", "stack") and _rounded_anyway(node.outputs[0], half, facts):
        return half, "every reader rounds the result anyway"
    return FLOAT32, "one operand is fp32, and is not rounded"


def _exact_in(half: DType, provenance: Provenance) -> bool:
    if provenance.numbers is None or _lost_in(half, provenance):
        return False
    return np.array_equal(
        provenance.numbers.astype(half).astype(np.float64), provenance.numbers, equal_nan=True
    )


def _rounded_anyway(value: Value, half: DType, facts: Facts) -> bool:
    def rounds(reader: Node) -> bool:
        if reader.op in ("rev", "transpose"):
            return _rounded_anyway(reader.outputs[0], half, facts)
        return is_product(reader) and _product(reader, facts).operands[reader.inputs.index(value)] == half

    return value not in facts.index.outputs and all(map(rounds, facts.index.readers[value]))


def _infer(node: Node, have: Sequence[Any], facts: Facts) -> tuple[DType, str]:
    data = _data(node)
    if node.op == "mul" and node.inputs[0] is node.inputs[1]:
        return FLOAT32, family_of("square").reason
    if all(have[i] == node.inputs[i].dtype != FLOAT32 for i in data):
        return have[data[0]], "the function computes it in half"
    if _may_be_stored_in_half(node, facts):
        if node.call is not None and have[0] in HALF_TYPES:
            return have[0], "O2 stores activations in half; the op computes in fp32"
        if node.op == "add" and _joins_branches(node, have, facts):
            return facts.half, "O2 stores biased results and the residual stream in half"
    return FLOAT32, family_of(node.op).reason


def _may_be_stored_in_half(node: Node, facts: Facts) -> bool:
    result, uses = node.outputs[0], facts.uses[node.outputs[0]]
    if result in facts.solver_values or result in facts.exact:
        return False
    return facts.policy.level == "O2" and Use.PRODUCT in uses and not uses & _NEVER_STORED_IN_HALF


def _joins_branches(node: Node, have: Sequence[Any], facts: Facts) -> bool:
    """A bias or a residual sum, as opposed to an addition inside a norm or an activation."""
    lhs, rhs = (facts.provenances[value] for value in node.inputs)
    if lhs.branch == rhs.branch or max(lhs.size, rhs.size) > float(jnp.finfo(facts.half).max):
        return False
    uniform = any(
        provenance.numbers is not None and provenance.numbers.size == 1 for provenance in (lhs, rhs)
    )
    if uniform or not all(value.shape for value in node.inputs):
        return False  # A scalar is never rounded.
    whole = [value.shape == node.outputs[0].shape for value in node.inputs]
    return all(whole) or any(
        is_whole and dtype == facts.half for is_whole, dtype in zip(whole, have, strict=True)
    )
