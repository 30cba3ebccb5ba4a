"""What the graph shows about where each value comes from."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...graph._ir import FLOAT32, HALF_TYPES, Constant, Graph, Node, Value
from ...graph._wiring import carries, entries, exits
from ...lists import family_of
from ...lists._lists import COLLECTIVES, LAYOUT, PARTS
from ..traits import is_product
from .magnitudes import FIXED_FORMS, Form, bounded, form_after, size_after, too_large
from .roles import Role, role_after, role_of_table

# Larger constants are weights in all but name, and reading them would cost a copy from the device.
_LARGEST_READ = 1 << 16
# A mixture of more arguments than this is no longer one of them, and listing them would be quadratic.
_MOST_WEIGHTS = 64
# An error that is made anew at every step matters from about this many steps.
_LONG_SCAN = 64
_NO_BRANCH = -1
_FLOAT16 = np.finfo(np.float16)


class Provenance(NamedTuple):
    # The arguments that this value is a view or a rescaling of.
    weights: frozenset[str] = frozenset()
    # For a constant, the numbers that it can hold.
    numbers: np.ndarray[Any, Any] | None = None
    # Its rough magnitude, if arguments are near 1. For a constant, the largest finite one.
    size: float = 1.0
    form: Form = Form.ANY
    # The value that this one is a rearrangement or a constant multiple of.
    view_of: Value | None = None
    # Identifies the latest product upstream; two values with different branches meet in a residual sum.
    branch: int = _NO_BRANCH
    # A tangent in a custom derivative rule. JAX transposes the ops that read it.
    tangent: bool = False
    role: Role = Role.WEIGHT
    # The function itself converted it, or something that it is made from, up from half.
    widened: bool = False

    @property
    def is_weight(self) -> bool:
        """Whether no product comes before it. The graph cannot tell weights from input data."""
        return self.branch == _NO_BRANCH

    @property
    def is_constant(self) -> bool:
        return self.numbers is not None or self.form in FIXED_FORMS


_LITERAL = Provenance(form=Form.FIXED, role=Role.FIXED)


class Provenances(dict[Value, Provenance]):
    def __missing__(self, value: Value) -> Provenance:
        self[value] = _of_constant(value) if isinstance(value, Constant) else Provenance()
        return self[value]


def _of_constant(value: Constant) -> Provenance:
    if not value.known:
        return Provenance()
    if not value.shape:
        return _of_scalar(float(value.data), value.dtype) if value.castable else _LITERAL
    is_number = value.castable or jnp.issubdtype(value.dtype, jnp.integer)
    data = value.numbers(_LARGEST_READ) if is_number and value.size else None
    if data is None:
        return Provenance()
    if not value.castable:
        return Provenance(role=role_of_table(data))
    numbers = np.unique(data.astype(np.float64))
    size = float(np.max(np.abs(numbers), where=np.isfinite(numbers), initial=0.0))
    return Provenance(numbers=numbers, size=size, role=role_of_table(data))


@functools.lru_cache(maxsize=1024)
def _of_scalar(number: float, dtype: Any) -> Provenance:
    numbers = np.asarray([number], dtype).astype(np.float64)
    return _LITERAL._replace(numbers=numbers, size=abs(float(numbers[0])) if math.isfinite(number) else 0.0)


def find_provenances(graph: Graph, given: Mapping[Value, Provenance] | None = None) -> Provenances:
    """The provenance of every value, in bodies too. `given` describes the inputs of a derivative rule."""
    provenances = Provenances(
        given or {value: Provenance(frozenset({value.name})) for value in graph.inputs if value.name}
    )
    _visit(
        graph,
        provenances,
        itertools.count(
            max((provenance.branch for provenance in provenances.values()), default=_NO_BRANCH) + 1
        ),
    )
    return provenances


def _visit(graph: Graph, provenances: Provenances, branches: Iterator[int]) -> None:
    for node in graph.nodes:
        if not node.bodies:
            operands = [provenances[value] for value in node.inputs]
            result = _after(node, provenances, branches)._replace(
                role=role_after(node, [operand.role for operand in operands]),
                widened=_is_widened(node, operands),
            )
            provenances.update(dict.fromkeys(node.outputs, result))
            continue
        provenances.update((inner, provenances[outer]) for outer, inner in entries(node))
        carried = [value for _, value in carries(node)]
        # A carry that starts as zeros can become a tangent on a later step.
        tangent = any(provenances[value].tangent for value in node.inputs)
        steps = node.attrs["length"] if node.op == "scan" else None
        form = Form.STATE if isinstance(steps, int) and steps >= _LONG_SCAN else Form.ANY
        for value in carried:
            provenances[value] = provenances[value]._replace(
                numbers=None, size=1.0, form=form, tangent=tangent
            )
        if node.op == "scan":  # Its body sees slices.
            provenances.update(
                (value, provenances[value]._replace(view_of=None)) for value in node.bodies[0].inputs
            )
        _visit_bodies(node, provenances, branches)
        results: dict[Value, Provenance] = {}
        for inner, outer in exits(node):
            provenance = provenances[inner]
            if node.op in ("cond", "while", "scan"):
                provenance = _either(results.get(outer, provenance), provenance)
            results[outer] = provenance
        provenances.update(results)


def _visit_bodies(node: Node, provenances: Provenances, branches: Iterator[int]) -> None:
    """A carry that starts as zeros or as an argument may become an activation, so a loop is read again."""
    # In a training loop, the weights stay weights whatever the optimizer does to them.
    trains = any(inner.origin.backward for body in node.bodies for inner in body.nodes)
    kept = {old for _, old in carries(node) if trains and provenances[old].role is Role.WEIGHT}
    rising = True
    while rising:
        for body in node.bodies:
            _visit(body, provenances, branches)
        rising = False
        for new, old in carries(node):
            if old not in kept and provenances[new].role > provenances[old].role:
                provenances[old], rising = provenances[old]._replace(role=provenances[new].role), True


def _is_widened(node: Node, operands: Sequence[Provenance]) -> bool:
    if is_product(node) or not node.outputs or node.outputs[0].dtype != FLOAT32:
        return False
    widens = node.op == "convert_element_type" and node.inputs[0].dtype in HALF_TYPES
    return widens or any(operand.widened for operand in operands)


def _either(one: Provenance, other: Provenance) -> Provenance:
    """A value that is chosen at run time."""
    return Provenance(
        weights=one.weights | other.weights,
        size=max(one.size, other.size),
        branch=max(one.branch, other.branch),
        tangent=one.tangent or other.tangent,
        role=max(one.role, other.role),
    )


def _after(node: Node, provenances: Provenances, branches: Iterator[int]) -> Provenance:
    family = family_of(node.op)
    floats = [value for value in node.inputs if value.castable]
    operands = [provenances[value] for value in floats]
    views = [provenance.view_of or value for value, provenance in zip(floats, operands, strict=True)]
    squares = len(views) == 2 and views[0] is views[1]
    # Complex values carry tangents too, as through an FFT, and integers can be fixed.
    every = operands if len(floats) == len(node.inputs) else [provenances[value] for value in node.inputs]
    form = form_after(node, [provenance.form for provenance in every], squares)
    tangent = any(provenance.tangent for provenance in every)
    if not operands:
        return Provenance(form=form, tangent=tangent)
    if family.list == "allow":
        return Provenance(
            size=_product_size(node, operands), form=form, branch=next(branches), tangent=tangent
        )
    if family is LAYOUT and len(operands) == 1:
        rounds = node.op == "convert_element_type" and node.outputs[0].dtype != node.inputs[0].dtype
        numbers, view_of = None if rounds else operands[0].numbers, None if node.op in PARTS else views[0]
        return operands[0]._replace(numbers=numbers, form=form, view_of=view_of)

    branch = max(provenance.branch for provenance in operands)
    constant = [provenance.is_constant for provenance in operands]
    scales = node.op in ("mul", "div")
    view_of = None
    if scales and constant.count(False) == 1 and (node.op == "mul" or constant[1]):
        view_of = views[constant.index(False)]
    named = branch == _NO_BRANCH and (scales or family in (LAYOUT, COLLECTIVES))
    return Provenance(
        weights=_weights(node, provenances) if named else frozenset(),
        size=size_after(node, [provenance.size for provenance in operands], constant),
        form=form,
        view_of=view_of,
        branch=branch,
        tangent=tangent,
    )


def _weights(node: Node, provenances: Provenances) -> frozenset[str]:
    # A scale that is broadcast over the result is not what a later product reads.
    whole = [v for v in node.inputs if node.op not in ("mul", "div") or v.shape == node.outputs[0].shape]
    weights = frozenset[str]().union(*(provenances[value].weights for value in whole))
    return weights if len(weights) <= max(_MOST_WEIGHTS, len(whole)) else frozenset()


def _product_size(node: Node, operands: Sequence[Provenance]) -> float:
    """Weights are taken to bring a result back near 1, unless it is far from there."""
    sizes = [provenance.size for provenance in operands[:2]] if node.op != "attention" else [operands[2].size]
    size = math.prod(sizes)
    far = too_large(size, float(_FLOAT16.max)) or 0 < size < float(_FLOAT16.smallest_normal)
    return bounded(size) if far else 1.0
