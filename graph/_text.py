"""The text form: one node a line, numbered in order, the same on every run."""

import enum
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ._ir import CAST, Constant, Graph, Input, Node, Region, Value, dtypes_of

_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}
_FLOAT64 = np.dtype(np.float64)
# Attributes that repeat what the types say, or that are JAX's own bookkeeping.
_HIDDEN = frozenset(
    {
        *("preferred_element_type", "new_dtype", "weak_type", "dtype", "shape", "new_sizes", "wide"),
        *("symbolic_zeros", "num_consts", "num_carry", "cond_nconsts", "body_nconsts", "ft_in", "ft_out"),
        *("donated_invars", "in_layouts", "out_layouts", "inline", "keep_unused", "compiler_options_kvs"),
    }
)


@functools.cache
def dtype_text(dtype: Any) -> str:
    return re.sub("^(" + "|".join(_PREFIXES) + ")", lambda match: _PREFIXES[match[0]], str(dtype))


def type_text(value: Value) -> str:
    if value.dtype is None:
        return type(value.aval).__name__
    text = f"{dtype_text(value.dtype)}[{','.join(map(str, value.shape))}]"
    return f"ref<{text}>" if isinstance(value.aval, jax.ref.AbstractRef) else text


def printable(text: str) -> str:
    """A user's text with control characters escaped, so that it cannot break a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def is_float8(node: Node) -> bool:
    """Whether a product, or the kernel around it, rounds its half operands further, to FP8."""
    return node.decision is not None and node.decision.rounded_to is not None


def precision(node: Node) -> str:
    """Such as "f16" or "f16->f32"; empty for a node without floats."""
    reads, gives = (_floats(side) for side in (node.data_inputs, node.outputs))
    return "->".join(dict.fromkeys(filter(None, ("f8" if is_float8(node) else reads, gives))))


def _floats(values: tuple[Value, ...]) -> str:
    floats = (value for value in values if value.castable or value.dtype is _FLOAT64)
    return ",".join(dict.fromkeys(dtype_text(value.dtype) for value in floats))


def recomputed(graph: Graph) -> set[Node]:
    """The nodes, in bodies too, whose results the backward pass may compute again rather than keep."""
    graphs = (graph, *(body for node in graph.walk() for body in node.bodies))
    regions = (step for g in graphs for step in g.schedule or () if isinstance(step, Region))
    return {node for region in regions for node in region.nodes}


def shown_attrs(node: Node) -> dict[str, str]:
    """The attributes that tell a reader something, as text."""
    shown = {key: _attr_text(item) for key, item in node.attrs.items() if key not in _HIDDEN}
    if node.fused is not None and node.fused.kernel is not None:
        shown["kernel"] = node.fused.kernel.name
    elif node.decision is not None and node.decision.rounded_to is not None:
        shown["operands"] = dtype_text(node.decision.rounded_to)
    return {key: text for key, text in shown.items() if text is not None}


def attrs_text(node: Node) -> str:
    return " ".join(f"{key}={text}" for key, text in shown_attrs(node).items())


def _attr_text(item: Any) -> str | None:
    """None for what has no stable, short text, such as functions and jaxprs."""
    if isinstance(item, enum.Enum):
        return item.name
    if isinstance(item, bool | int | float | str | np.number | np.dtype):
        return printable(str(item))
    if isinstance(item, tuple):
        parts = [_attr_text(part) for part in item]
        return None if None in parts else f"({','.join(map(str, parts))})"
    return None


class _Line(NamedTuple):
    key: Hashable  # The same for a node before and after a pass.
    code: str
    comment: str = ""


def to_text(graph: Graph) -> str:
    numbers = itertools.count()
    return "\n".join(line.code + line.comment for line in _lines(graph, lambda _: next(numbers), {}))


def diff_text(before: Graph, after: Graph, *, comments: bool = False) -> str:
    """Every line, marked "-", "+" or " ". A value keeps its number, so only real changes are marked.

    With `comments`, a new reason counts as a change too.
    """
    numbers: defaultdict[Hashable, int] = defaultdict(itertools.count().__next__)
    old, new = (list(_lines(graph, numbers.__getitem__, {})) for graph in (before, after))
    position = {line.key: i for i, line in enumerate(old)}
    marked: list[tuple[str, _Line]] = []
    added: list[_Line] = []
    done = 0
    for line in new:
        at = position.get(line.key, -1)
        if at < done:
            added.append(line)
            continue
        same = old[at] == line if comments else old[at].code == line.code
        marked += [("-", gone) for gone in old[done : at + (not same)]]
        marked += [("+", fresh) for fresh in added] + [(" " if same else "+", line)]
        added, done = [], at + 1
    return "\n".join(f"{mark} {line.code}{line.comment}" for mark, line in marked)


def _lines(
    graph: Graph,
    number: Callable[[Hashable], int],
    names: dict[Value, str],
    owner: Hashable = None,
    indent: str = "",
) -> Iterator[_Line]:
    def define(value: Value, key: Hashable) -> str:
        names[value] = f"%{number(key)}"
        return f"{names[value]}: {type_text(value)}"

    def use(value: Value) -> str:
        return constant_text(value) if isinstance(value, Constant) else names[value]

    for i, value in enumerate(graph.inputs):
        yield _Line((owner, i), f"{indent}{define(value, (owner, i))} = {_input_text(value)}")
    # A cast shares the origin of the node that it serves.
    seen: Counter[Hashable] = Counter()
    again = recomputed(graph)
    for node in graph.nodes:
        kind = (owner, node.origin, node.op == CAST)
        key = (kind, seen[kind])
        seen[kind] += 1
        call = f"{node.op}({', '.join(map(use, node.inputs))}) {attrs_text(node)}".rstrip()
        results = ", ".join(define(value, (key, i)) for i, value in enumerate(node.outputs))
        code = f"{indent}{results}{' = ' if results else ''}{call}{_pending(node)}"
        yield _Line(key, code, _comment(node, node in again))
        for i, body in enumerate(node.bodies):
            yield _Line((key, "body", i), f"{indent}  body:")
            yield from _lines(body, number, names, (key, "body", i), indent + "    ")
    yield _Line((owner, "return"), f"{indent}return {', '.join(map(use, graph.outputs))}".rstrip())


def _pending(node: Node) -> str:
    """A decision that no cast has carried out yet."""
    if node.decision is None or node.decision[:2] == (dtypes_of(node.inputs), dtypes_of(node.outputs)):
        return ""
    operands, results = (",".join(map(dtype_text, side)) for side in node.decision[:2])
    return f" decided={operands}->{results}"


def _input_text(value: Input) -> str:
    if value.initializer is not None:
        return printable(f"param {value.name} init={value.initializer}")
    return printable(f"input {value.name}").rstrip()


def constant_text(value: Constant) -> str:
    if value.known and not value.shape and isinstance(value.dtype, np.dtype):
        return f"{np.asarray(value.data, value.dtype)!s}:{dtype_text(value.dtype)}"
    return f"constant:{type_text(value)}"


def _comment(node: Node, again: bool) -> str:
    parts = ("/".join(node.origin.scope), node.origin.source, node.decision and node.decision.reason)
    text = " | ".join(str(part) for part in (*parts, "recomputed" * again) if part)
    return f"  # {printable(text)}" if text else ""
