"""What a value is before anything runs: along which axes it can vary and, for a constant, what it holds."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ...graph._index import Index
from ...graph._ir import CAST, Constant, Node, Value
from ...graph._wiring import carries, entries
from ...lists._lists import RESHAPES

Array = np.ndarray[Any, Any]

# Masks and scales are a few ops deep. The limits keep the search short and its arrays small.
_DEEPEST = 40
_LARGEST = 1 << 28

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((CAST, "convert_element_type", "copy", "stop_gradient", "pvary"), lambda x: x),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "sqrt": np.sqrt, "log": np.log},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    "div": np.true_divide,  # Converting to an integer result truncates, as JAX does.
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which, cases),
}
_FOLDED = frozenset({*_ELEMENTWISE, *RESHAPES, "slice", "dynamic_slice", "iota"})


class Folded(NamedTuple):
    """`shape` has 1 on every axis that the value is constant along. `data`, if known, has that shape."""

    shape: tuple[int, ...]
    data: Array | None = None

    @property
    def scalar(self) -> float | None:
        return float(self.data.item()) if self.data is not None and self.data.size == 1 else None


class Constants:
    """Folds a graph's values on demand. Every layer builds the same mask; it is made once."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._of_value: dict[Value, Folded] = {}
        self._of_work: dict[Hashable, Folded] = {}

    @functools.cached_property
    def _outer(self) -> dict[Value, Value]:
        """The operand behind each body input that is that operand, whole, on every run of the body."""
        nodes = [node for node in self._index.positions if node.bodies and node.op != "shard_map"]
        carried = {inner for node in nodes for _, inner in carries(node)}
        pairs = (pair for node in nodes for pair in entries(node))
        return {inner: outer for outer, inner in pairs if inner not in carried and inner.shape == outer.shape}

    def __call__(self, value: Value, depth: int = 0) -> Folded:
        if value not in self._of_value:
            if depth > _DEEPEST:
                return Folded(value.shape)
            self._of_value[value] = self._fold(value, depth + 1)
        return self._of_value[value]

    def _fold(self, value: Value, depth: int) -> Folded:
        if not isinstance(value.dtype, np.dtype) or not value.is_static:
            return Folded(value.shape)
        if isinstance(value, Constant):
            key = id(value.data) if value.shape or not value.known else np.asarray(value.data).tobytes()
            return self._once((key, value.dtype), lambda: Folded(value.shape, value.numbers(_LARGEST)))
        if value in self._outer:
            return self(self._outer[value], depth)
        node = self._index.producers.get(value)
        if node is None or node.call is not None or node.op not in _FOLDED:
            return Folded(value.shape)
        operands = [self(operand, depth) for operand in node.inputs]
        work = (node.op, str(node.attrs), value.shape, value.dtype, *map(id, operands))
        if any(operand.data is None for operand in operands):
            return _evaluate(node, operands)
        return self._once(work, lambda: _evaluate(node, operands))

    def _once(self, work: Hashable, make: Callable[[], Folded]) -> Folded:
        if work not in self._of_work:
            self._of_work[work] = make()
        return self._of_work[work]


def _evaluate(node: Node, operands: list[Folded]) -> Folded:
    (result,) = node.outputs
    if node.op in _ELEMENTWISE:
        shape = np.broadcast_shapes((1,) * len(result.shape), *(operand.shape for operand in operands))
        if any(operand.data is None for operand in operands) or math.prod(shape) > _LARGEST:
            return Folded(shape)
        with np.errstate(all="ignore"):
            data = _ELEMENTWISE[node.op](*(operand.data for operand in operands))
            return Folded(shape, np.asarray(data).astype(result.dtype, copy=False).reshape(shape))
    if node.op == "iota":
        shape = tuple(n if axis == node.attrs["dimension"] else 1 for axis, n in enumerate(result.shape))
        return Folded(shape, np.arange(math.prod(shape)).astype(result.dtype).reshape(shape))

    first, *others = operands
    if any(operand.scalar is None for operand in others):
        return Folded(result.shape)
    # An unknown value goes through the same moves as a view of no memory.
    moved = _move(node, np.broadcast_to(False, first.shape) if first.data is None else first.data, others)
    if moved is None:
        return Folded(result.shape)
    return Folded(moved.shape, None if first.data is None else moved)


def _move(node: Node, data: Array, others: list[Folded]) -> Array | None:
    before, after = node.inputs[0].shape, node.outputs[0].shape
    match node.op:
        case "transpose":
            return data.transpose(node.attrs["permutation"])
        case "broadcast_in_dim":
            sizes = dict(zip(node.attrs["broadcast_dimensions"], data.shape, strict=True))
            data = data.transpose(
                np.argsort(node.attrs["broadcast_dimensions"])
            )  # They may come in any order.
            return data.reshape([sizes.get(axis, 1) for axis in range(len(after))])
        case "slice":
            strides = node.attrs["strides"] or [1] * len(before)
            cuts = list(map(slice, node.attrs["start_indices"], node.attrs["limit_indices"], strides))
        case "dynamic_slice":
            wanted = zip(others, before, after, strict=True)
            starts = [min(max(int(start.scalar or 0), 0), n - m) for start, n, m in wanted]
            cuts = [slice(start, start + m) for start, m in zip(starts, after, strict=True)]
        case _:
            return (
                None if node.op == "reshape" and node.attrs["dimensions"] else _reshaped(data, before, after)
            )
    return np.asarray(
        data[tuple(cut if n > 1 else slice(None) for cut, n in zip(cuts, data.shape, strict=True))]
    )


def _reshaped(data: Array, before: tuple[int, ...], after: tuple[int, ...]) -> Array | None:
    """A reshape maps runs of axes onto runs of axes. A run that is constant stays so."""
    if not math.prod(before):
        return None
    ends = sorted({*np.cumprod([1, *before])} & {*np.cumprod([1, *after])})
    old_runs, new_runs = (np.searchsorted(ends, np.cumprod(shape)) for shape in (before, after))
    varying = {run for run, n in zip(old_runs, data.shape, strict=True) if n > 1}
    old = [n if run in varying else 1 for run, n in zip(old_runs, before, strict=True)]
    new = [n if run in varying else 1 for run, n in zip(new_runs, after, strict=True)]
    return np.broadcast_to(data, old).reshape(new) if math.prod(new) <= _LARGEST else None
