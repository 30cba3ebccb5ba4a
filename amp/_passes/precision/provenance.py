"""What the graph shows about where each value comes from."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...graph._ir import Constant, Graph, Node, Value
from ...graph._wiring import carries, entries, exits
from ...lists import family_of
from .magnitudes import FIXED_FORMS, Form, bounded, form_after, size_after, too_large

# Larger constants are weights in all but name, and reading them would cost a copy from the device.
_LARGEST_READ = 1 << 16
# A mixture of more arguments than this is no longer one of them, and listing them would be quadratic.
_MOST_WEIGHTS = 64
# An error that is made anew at every step matters from about this many steps.
_LONG_SCAN = 64
_FLOAT16 = np.finfo(np.float16)
_PARTS = frozenset({"slice", "dynamic_slice", "split", "unstack"})


class Past(NamedTuple):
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
    branch: int = -1
    # A tangent in a custom derivative rule. JAX transposes the ops that read it.
    tangent: bool = False


class Pasts(dict[Value, Past]):
    def __missing__(self, value: Value) -> Past:
        self[value] = _constant_past(value) if isinstance(value, Constant) else Past()
        return self[value]


def _constant_past(value: Constant) -> Past:
    if not value.known:
        return Past()
    if not value.shape:
        return _scalar_past(float(value.data), value.dtype) if value.castable else Past(form=Form.FIXED)
    if not (value.castable and 0 < math.prod(value.shape) <= _LARGEST_READ):
        return Past()
    numbers = np.unique(np.asarray(value.data, value.dtype).astype(np.float64))
    return Past(numbers=numbers, size=float(np.max(np.abs(numbers), where=np.isfinite(numbers), initial=0.0)))


@functools.lru_cache(maxsize=1024)
def _scalar_past(number: float, dtype: Any) -> Past:
    numbers = np.asarray([number], dtype).astype(np.float64)
    return Past(
        numbers=numbers, size=abs(float(numbers[0])) if math.isfinite(number) else 0.0, form=Form.FIXED
    )


def find_pasts(graph: Graph, given: Mapping[Value, Past] | None = None) -> Pasts:
    """The past of every value, in bodies too. `given` describes the inputs of a derivative rule."""
    pasts = Pasts(given or {value: Past(frozenset({value.name})) for value in graph.inputs if value.name})
    _visit(graph, pasts, itertools.count(max((past.branch for past in pasts.values()), default=-1) + 1))
    return pasts


def _visit(graph: Graph, pasts: Pasts, branches: Iterator[int]) -> None:
    for node in graph.nodes:
        if not node.bodies:
            pasts.update(dict.fromkeys(node.outputs, _after(node, pasts, branches)))
            continue
        pasts.update((inner, pasts[outer]) for outer, inner in entries(node))
        carried = [value for _, value in carries(node)]
        # A carry that starts as zeros can become a tangent on a later step.
        tangent = any(pasts[value].tangent for value in node.inputs)
        steps = node.attrs["length"] if node.op == "scan" else None
        form = Form.STATE if isinstance(steps, int) and steps >= _LONG_SCAN else Form.ANY
        for value in carried:
            pasts[value] = pasts[value]._replace(numbers=None, size=1.0, form=form, tangent=tangent)
        if node.op == "scan":  # Its body sees slices.
            pasts.update((value, pasts[value]._replace(view_of=None)) for value in node.bodies[0].inputs)
        for body in node.bodies:
            _visit(body, pasts, branches)
        results: dict[Value, Past] = {}
        for inner, outer in exits(node):
            past = pasts[inner]
            if node.op in ("cond", "while", "scan"):
                past = _either(results.get(outer, past), past)
            results[outer] = past
        pasts.update(results)


def _either(one: Past, other: Past) -> Past:
    """A value that is chosen at run time."""
    return Past(
        weights=one.weights | other.weights,
        size=max(one.size, other.size),
        branch=max(one.branch, other.branch),
        tangent=one.tangent or other.tangent,
    )


def _after(node: Node, pasts: Pasts, branches: Iterator[int]) -> Past:
    family = family_of(node.op)
    floats = [value for value in node.inputs if value.castable]
    operands = [pasts[value] for value in floats]
    views = [past.view_of or value for value, past in zip(floats, operands, strict=True)]
    squares = len(views) == 2 and views[0] is views[1]
    # Complex values carry tangents too, as through an FFT, and integers can be fixed.
    every = operands if len(floats) == len(node.inputs) else [pasts[value] for value in node.inputs]
    form = form_after(node, [past.form for past in every], squares)
    tangent = any(past.tangent for past in every)
    if not operands:
        return Past(form=form, tangent=tangent)
    if family.list == "allow":
        return Past(size=_product_size(node, operands), form=form, branch=next(branches), tangent=tangent)
    if family.name == "layout" and len(operands) == 1:
        rounds = node.op == "convert_element_type" and node.outputs[0].dtype != node.inputs[0].dtype
        numbers, view_of = None if rounds else operands[0].numbers, None if node.op in _PARTS else views[0]
        return operands[0]._replace(numbers=numbers, form=form, view_of=view_of)

    branch = max(past.branch for past in operands)
    constant = [past.numbers is not None or past.form in FIXED_FORMS for past in operands]
    scales = node.op in ("mul", "div")
    view_of = None
    if scales and constant.count(False) == 1 and (node.op == "mul" or constant[1]):
        view_of = views[constant.index(False)]
    named = branch < 0 and (scales or family.name in ("layout", "collectives"))
    return Past(
        weights=_weights(node, pasts) if named else frozenset(),
        size=size_after(node, [past.size for past in operands], constant),
        form=form,
        view_of=view_of,
        branch=branch,
        tangent=tangent,
    )


def _weights(node: Node, pasts: Pasts) -> frozenset[str]:
    # A scale that is broadcast over the result is not what a later product reads.
    whole = [v for v in node.inputs if node.op not in ("mul", "div") or v.shape == node.outputs[0].shape]
    weights = frozenset[str]().union(*(pasts[value].weights for value in whole))
    return weights if len(weights) <= max(_MOST_WEIGHTS, len(whole)) else frozenset()


def _product_size(node: Node, operands: Sequence[Past]) -> float:
    """Weights are taken to bring a result back near 1, unless it is far from there."""
    sizes = [past.size for past in operands[:2]] if node.op != "attention" else [operands[2].size]
    size = math.prod(sizes)
    far = too_large(size, float(_FLOAT16.max)) or 0 < size < float(_FLOAT16.smallest_normal)
    return bounded(size) if far else 1.0
