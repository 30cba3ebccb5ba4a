"""The text form: one node a line, numbered in order, the same on every run."""

import enum
import itertools
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ._ir import Constant, Graph, Input, Node, Value

_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}
# Attributes that repeat what the types say, or that are JAX's own bookkeeping.
_HIDDEN = frozenset(
    {
        *("preferred_element_type", "new_dtype", "weak_type", "dtype", "shape", "new_sizes", "wide"),
        *("symbolic_zeros", "num_consts", "num_carry", "cond_nconsts", "body_nconsts", "ft_in", "ft_out"),
        *("donated_invars", "in_layouts", "out_layouts", "inline", "keep_unused", "compiler_options_kvs"),
    }
)


def dtype_text(dtype: Any) -> str:
    return re.sub("^(" + "|".join(_PREFIXES) + ")", lambda match: _PREFIXES[match[0]], str(dtype))


def type_text(value: Value) -> str:
    if value.dtype is None:
        return type(value.aval).__name__
    text = f"{dtype_text(value.dtype)}[{','.join(map(str, value.shape))}]"
    return f"ref<{text}>" if isinstance(value.aval, jax.ref.AbstractRef) else text


def printable(text: str) -> str:
    """A user's text with control characters escaped, so that it cannot break a line or drive a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def attrs_text(node: Node) -> str:
    shown = ((key, _attr_text(item)) for key, item in node.attrs.items() if key not in _HIDDEN)
    return " ".join(f"{key}={text}" for key, text in shown if text is not None)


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


def to_text(graph: Graph) -> str:
    return "\n".join(_lines(graph, {}, itertools.count(), ""))


def _lines(graph: Graph, names: dict[Value, str], numbers: Iterator[int], indent: str) -> Iterator[str]:
    def define(value: Value) -> str:
        names[value] = f"%{next(numbers)}"
        return f"{names[value]}: {type_text(value)}"

    def use(value: Value) -> str:
        return _constant_text(value) if isinstance(value, Constant) else names[value]

    for value in graph.inputs:
        yield f"{indent}{define(value)} = {_input_text(value)}"
    for node in graph.nodes:
        call = f"{node.op}({', '.join(map(use, node.inputs))}) {attrs_text(node)}".rstrip()
        results = ", ".join(map(define, node.outputs))
        yield f"{indent}{results}{' = ' if results else ''}{call}{_comment(node)}"
        for body in node.bodies:
            yield f"{indent}  body:"
            yield from _lines(body, names, numbers, indent + "    ")
    yield f"{indent}return {', '.join(map(use, graph.outputs))}".rstrip()


def _input_text(value: Input) -> str:
    if value.initializer is not None:
        return printable(f"param {value.name} init={value.initializer}")
    return printable(f"input {value.name}").rstrip()


def _constant_text(value: Constant) -> str:
    if value.known and not value.shape and isinstance(value.dtype, np.dtype):
        return f"{np.asarray(value.data, value.dtype)!s}:{dtype_text(value.dtype)}"
    return f"constant:{type_text(value)}"


def _comment(node: Node) -> str:
    parts = ("/".join(node.origin.scope), node.origin.source, node.decision and node.decision.reason)
    text = " | ".join(str(part) for part in parts if part)
    return f"  # {printable(text)}" if text else ""
