"""Follow the result of a product through masks and a softmax, however they are spelled, to a second one.

Each value on the way gets a meaning. With x the masked scores and m their row maximum:

    scores   x, or x - m          peak        m, or any function of it
    exp      exp(scores)          total       the row sum of exp, and `inverse` is 1 / total
    weights  exp / total          log total   log(total), and `log sum` is that plus m
    log weights
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...graph import _compat
from ...graph._ir import CAST, Node, Value
from ...graph._kernels.attention.cudnn import MASKED
from ...graph._source import is_user_file
from ...graph._wiring import entries, exits
from .axes import Axis, Layout, Mismatch, axes_of, lines_up, moved
from .constants import Constants

_MOVES = frozenset({"transpose", "reshape", "squeeze", "broadcast_in_dim"})
_ROWS = frozenset({"peak", "total", "inverse", "log total", "log sum"})
# (op, the meanings of its operands) -> the meaning of its result.
_ALGEBRA: dict[tuple[object, ...], str] = {
    ("exp", "scores"): "exp",
    ("exp", "log weights"): "weights",
    ("div", "exp", "total"): "weights",
    ("mul", "exp", "inverse"): "weights",
    ("mul", "inverse", "exp"): "weights",
    ("abs", "total"): "total",
    ("sign", "total"): "sign",  # logsumexp makes it, and nothing may use it.
    ("log", "total"): "log total",
    ("add", "log total", "peak"): "log sum",
    ("add", "peak", "log total"): "log sum",
    ("sub", "scores", "peak"): "scores",
    ("sub", "scores", "log total"): "log weights",
    ("sub", "scores", "log sum"): "log weights",
}
# What softmaxes do to a maximum to guard against infinities, each with the constant that it may use.
_ON_PEAKS = {"max": -math.inf, "select_n": 0, "stop_gradient": None, "is_finite": None}


class Step(NamedTuple):
    """An `Edit` of the scores, while its operand is still a value of the graph."""

    kind: str
    number: float
    operand: Value | None = None
    layout: Layout = ()


@dataclass(frozen=True)
class Meaning:
    kind: str
    layout: Layout
    steps: tuple[Step, ...] = ()
    keys: frozenset[Axis] = frozenset()  # The axes that the softmax runs over, once they are known.
    shifted: bool = False
    # Without a subtracted maximum, or with it folded into a logsumexp, a fully masked row is not uniform.
    fragile: bool = False


def follow(nodes: Sequence[Node], meanings: dict[Value, Meaning], constants: Constants) -> None:
    """Add the meaning of each result of `nodes` that depends on a value in `meanings`."""
    for node in nodes:
        if not any(value in meanings for value in node.inputs):
            continue
        # Some JAX versions wrap softmax and logsumexp in a rule for their ordinary derivative.
        if node.op == "custom_jvp_call" and _is_jax_softmax(node):
            meanings.update((inner, meanings[outer]) for outer, inner in entries(node) if outer in meanings)
            if any(value.dtype == bool for value in node.inputs):
                raise Mismatch("its softmax is given `where`")
            follow(node.bodies[0].nodes, meanings, constants)
            meanings.update((outer, meanings[inner]) for inner, outer in exits(node) if inner in meanings)
            if len({meanings[v].steps for v in (*node.inputs, *node.outputs) if v in meanings}) > 1:
                raise Mismatch("its softmax is given weights or a mask")
        else:
            meanings[node.outputs[0]] = _meaning(node, [meanings.get(v) for v in node.inputs], constants)


def _is_jax_softmax(node: Node) -> bool:
    body = node.attrs["call_jaxpr"]
    name = _compat.function_name(body)
    return ("softmax" in name or "logsumexp" in name) and not is_user_file(_compat.definition_file(body))


def _meaning(node: Node, given: list[Meaning | None], constants: Constants) -> Meaning:
    known = [meaning for meaning in given if meaning is not None]
    first, kinds = known[0], tuple(meaning and meaning.kind for meaning in given)
    if node.op in _MOVES:
        if first.kind not in _ROWS and node.op == "broadcast_in_dim" and _grows(node):
            raise Mismatch("its scores are broadcast")
        return replace(first, layout=moved(node, first.layout))
    if (
        node.op == "copy"
        or (node.op == CAST and "shape" not in node.attrs)
        or (node.op == "convert_element_type" and node.outputs[0].castable)
    ):
        return first
    if (node.op, *kinds) in (("reduce_max", "scores"), ("reduce_sum", "exp")):
        axes = node.attrs["axes"]
        rest = tuple(group for d, group in enumerate(first.layout) if d not in axes)
        return replace(_over(first, axes), kind="peak" if first.kind == "scores" else "total", layout=rest)
    if (node.op, *kinds) in (("softmax", "scores"), ("log_softmax", "scores")):
        kind = "weights" if node.op == "softmax" else "log weights"
        return replace(_over(first, [node.attrs["axis"]]), kind=kind)
    if node.op in _ON_PEAKS and set(kinds) <= {"peak", None} and _only_guards(node, given, constants):
        return _combined("peak", known)
    if (node.op, *kinds) in _ALGEBRA:
        return _combined(_ALGEBRA[node.op, *kinds], known)
    if kinds[-1] == "total" and _inverts(node, constants):
        return replace(first, kind="inverse")
    if first.kind == "scores" and len(known) == 1 and not first.shifted:
        return replace(first, steps=(*first.steps, _step(node, given.index(first), first, constants)))
    if first.kind == "weights":
        dropout = ", as dropout does" if node.op in ("select_n", "mul", "div", "dropout") else ""
        raise Mismatch(f"{node.op} reads or changes its weights{dropout}")
    raise Mismatch(f"{node.op} is applied to its scores")


def _grows(node: Node) -> bool:
    return sorted(n for n in node.inputs[0].shape if n > 1) != sorted(
        n for n in node.outputs[0].shape if n > 1
    )


def _only_guards(node: Node, given: list[Meaning | None], constants: Constants) -> bool:
    others = (value for value, meaning in zip(node.inputs, given, strict=True) if meaning is None)
    return all(constants(value).scalar == _ON_PEAKS[node.op] for value in others)


def _inverts(node: Node, constants: Constants) -> bool:
    if node.op == "integer_pow":
        return bool(node.attrs["y"] == -1)
    return node.op == "div" and constants(node.inputs[0]).scalar == 1


def _over(meaning: Meaning, dimensions: Sequence[int]) -> Meaning:
    keys = frozenset(axes_of(meaning.layout, dimensions))
    if meaning.keys and keys != meaning.keys:
        raise Mismatch("its maximum and its sum run over different axes")
    return replace(meaning, keys=keys)


def _combined(kind: str, operands: list[Meaning]) -> Meaning:
    whole = next((meaning for meaning in operands if meaning.kind not in _ROWS), operands[0])
    keys = frozenset().union(*(meaning.keys for meaning in operands))
    kinds = {meaning.kind for meaning in operands}
    # A total is that of the shifted scores exactly where the scores beside it are shifted.
    shifts = {m.shifted for m in operands if m.kind not in ("peak", "log sum")}
    if (
        any(m.steps != whole.steps or m.keys not in (keys, frozenset()) for m in operands)
        or not all(lines_up(meaning.layout, whole.layout) for meaning in operands)
        or len(shifts) > 1
        or (kind == "log sum" and shifts != {True})
        or (kinds & {"peak", "log sum"} and whole.kind == "scores" and whole.shifted)
        or ("peak" in kinds and any(m.shifted for m in operands if m.kind == "peak"))
    ):
        raise Mismatch("its softmax is normalised by something other than its own rows")
    shifted = whole.shifted or kinds == {"scores", "peak"}
    fragile = whole.fragile or (bool(kinds & {"total", "inverse", "log total", "log sum"}) and not shifted)
    return replace(whole, kind=kind, keys=keys, shifted=shifted, fragile=fragile)


def _step(node: Node, position: int, scores: Meaning, constants: Constants) -> Step:
    others = tuple(value for i, value in enumerate(node.inputs) if i != position)
    if node.op == "select_n" and len(others) == 2 and others[0].dtype == bool:
        fill = constants(others[1]).scalar
        if fill is None or not fill <= MASKED:
            raise Mismatch(f"its mask fills in something other than one constant of {MASKED:g} or less")
        return Step("keep" if position == 2 else "drop", fill, others[0], scores.layout)
    if node.op not in ("add", "sub", "mul", "div") or (node.op in ("sub", "div") and position):
        raise Mismatch(f"{node.op} is applied to its scores")
    if node.inputs[position].shape != node.outputs[0].shape:
        raise Mismatch("its scores are broadcast")
    if node.op in ("add", "sub"):
        return Step(node.op, 0.0, others[0], scores.layout)
    factor = constants(others[0]).scalar
    if factor is None or not 0 < factor < math.inf:
        raise Mismatch("its scores are scaled by something other than one positive constant")
    return Step("scale", factor if node.op == "mul" else 1 / factor)
