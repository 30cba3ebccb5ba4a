"""Recognising a matmul that a kernel can stand in for."""

from ...graph._ir import FLOAT32, HALF_TYPES, Node, dtypes_of
from ...graph._kernels.matmul import Dimensions
from ...graph._products import dot_dimensions
from .pattern import Mismatch


def check_half(node: Node) -> None:
    """Raise unless a product has half operands and fixed sizes."""
    if not all(value.is_static and value.size for value in node.inputs):
        raise Mismatch("its sizes are symbolic or zero")
    first, *others = dtypes_of(node.data_inputs)
    if first not in HALF_TYPES or set(others) != {first} or node.outputs[0].dtype not in (first, FLOAT32):
        why = node.decision.reason if node.decision else "it has no fp32 or half operand"
        raise Mismatch(f"its {node.op} stays in {'fp32' if first == FLOAT32 else first}: {why}")


def half_dimensions(node: Node) -> Dimensions:
    """The dimension numbers of a half matmul. Raises `Mismatch`."""
    check_half(node)
    return dimensions_of(node)


def dimensions_of(node: Node) -> Dimensions:
    dimensions = dot_dimensions(node)
    if dimensions is None:
        raise Mismatch(f"its {node.op} broadcasts its batch axes, or is not a plain matmul")
    return dimensions
