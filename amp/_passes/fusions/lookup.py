"""Rows that are picked from a large fp32 table, as an embedding picks them."""

from collections.abc import Sequence

from jax import lax

from ...graph._ir import FLOAT32, Node
from ...graph._kernels.lookup import SUMMED_ROWS, Lookup
from ..matching.pattern import Context, Fusion, Match

# The gradient of a smaller table stays in the cache.
FEWEST_ELEMENTS = 2**24


def _find(node: Node, _: Context) -> Sequence[Node] | None:
    if node.op not in ("gather", "embedding") or not all(value.is_static for value in node.inputs):
        return None
    table, indices = node.inputs
    is_large = table.dtype == FLOAT32 and table.size >= FEWEST_ELEMENTS and indices.size
    return (node,) if is_large and (node.op == "embedding" or _takes_rows(node)) else None


def _takes_rows(node: Node) -> bool:
    (table, indices), numbers = node.inputs, tuple(map(tuple, node.attrs["dimension_numbers"]))
    by_row = numbers == ((len(indices.shape) - 1,), (0,), (0,), (), ())
    return by_row and node.attrs["slice_sizes"] == (1, table.shape[-1])


def _match(found: Sequence[Node], _: Context) -> Match:
    (node,) = found
    if node.op == "embedding":
        mode, fill = lax.GatherScatterMode.FILL_OR_DROP, None  # A row of NaN.
    else:
        mode, fill = node.attrs["mode"], node.attrs["fill_value"]
    return Match(node.inputs, node.outputs, Lookup(node.outputs[0].shape[:-1], mode, fill))


FUSION = Fusion(_find, _match, (SUMMED_ROWS,))
