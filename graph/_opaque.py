"""The products inside ops whose sub-programs cannot be rewritten, such as a Pallas kernel."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import _compat
from ._import import graph_of
from ._ir import HALF_TYPES, Node, Origin
from ._products import flops, runs

SOLVE = "custom_linear_solve"
_PRODUCT_PRIMITIVES = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated"})
_PRODUCT_OPS = frozenset({"linear", "matmul", "attention", "conv2d", "conv2d_transpose"})

_HLO_PRODUCT = re.compile(
    r"stablehlo\.(?:dot_general .*contracting_dims = \[(?P<contracted>[\d, ]*)\]"
    r"|convolution.*dim_numbers = \[[^]]*\]x\[(?P<kernel>[^]]*)\])"
    r".*: \(tensor<(?P<lhs>[^>]*)>, tensor<(?P<rhs>[^>]*)>\) -> tensor<(?P<result>[^>]*)>"
)


class Hidden(NamedTuple):
    """A product that keeps the dtypes that it was traced with."""

    flops: int
    half: bool
    scope: tuple[str, ...] = ()


def hidden_products(node: Node) -> Iterator[Hidden]:
    """Those of one forward run of a node that has no bodies."""
    if node.op == "call_exported":
        yield from _exported_products(node.attrs["exported"])
    elif node.primitive is not None and not node.bodies and _holds_product(node.attrs):
        # A solve also holds its operator and their transposes, which only derivatives run.
        held = [node.attrs["jaxprs"].solve] if node.op == SOLVE else _compat.nested_jaxprs(node.attrs)
        for jaxpr in held:
            graph = graph_of(jaxpr, Origin(node.origin.scope), own_lines=False)
            for inner, times in runs(graph, _compat.grid_size(node.attrs)):
                yield from (found._replace(flops=times * found.flops) for found in _products_of(inner))


def _products_of(node: Node) -> Iterator[Hidden]:
    if node.op in _PRODUCT_PRIMITIVES or node.op in _PRODUCT_OPS:
        static = all(value.is_static for value in node.inputs)
        half = all(value.dtype in HALF_TYPES for value in node.inputs[:2])
        yield Hidden(flops(node) if static else 0, half, node.origin.scope)
    else:
        yield from hidden_products(node)


def _holds_product(params: Any) -> bool:
    jaxprs = (_compat.open_up(jaxpr)[0] for jaxpr in _compat.nested_jaxprs(params))
    return any(
        eqn.primitive.name in (*_PRODUCT_PRIMITIVES, "call_exported") or _holds_product(eqn.params)
        for jaxpr in jaxprs
        for eqn in jaxpr.eqns
    )


def _exported_products(exported: Any) -> Iterator[Hidden]:
    """From its StableHLO, where each product counts once and a symbolic size counts as 1."""
    bytecode = exported.mlir_module_serialized
    if b"dot_general" not in bytecode and b"convolution" not in bytecode:  # It lists the names of its ops.
        return
    for found in _HLO_PRODUCT.finditer(exported.mlir_module()):
        (lhs, dtype), (rhs, _), (result, _) = (_hlo_type(found[name]) for name in ("lhs", "rhs", "result"))
        if found["kernel"] is None:
            terms = [lhs[int(axis)] for axis in re.findall(r"\d+", found["contracted"])]
        else:
            terms = [size for size, role in zip(rhs, found["kernel"].split(", "), strict=True) if role != "o"]
        yield Hidden(2 * math.prod(result) * math.prod(terms), dtype in ("f16", "bf16"))


def _hlo_type(text: str) -> tuple[list[int], str]:
    """The shape and the element type of a text such as "8x?xf32"."""
    *sizes, dtype = re.split(r"(?<=[\d?])x", text)
    return [1 if size == "?" else int(size) for size in sizes], dtype
