"""Rows that are picked from a large fp32 table, as an embedding picks them from one that a head shares."""

from collections.abc import Sequence

from jax import lax

from ...graph._ir import FLOAT32, Node
from ...graph._kernels.lookup import SUMMED_ROWS, Lookup
from ...lists._lists import PARTS
from ..matching.pattern import Context, Fusion, Match, Mismatch
from ..moves import LOOKUPS

# The gradient of a smaller table stays in the cache.
FEWEST_ELEMENTS = 2**24


def _find(node: Node, _: Context) -> Sequence[Node] | None:
    if node.op not in LOOKUPS or not all(value.is_static for value in node.inputs):
        return None
    table, indices = node.inputs
    is_large = table.dtype == FLOAT32 and table.size >= FEWEST_ELEMENTS and indices.size
    return (node,) if is_large and (node.op == "embedding" or _takes_rows(node)) else None


def _takes_rows(node: Node) -> bool:
    (table, indices), numbers = node.inputs, tuple(map(tuple, node.attrs["dimension_numbers"]))
    by_row = numbers == ((len(indices.shape) - 1,), (0,), (0,), (), ())
    return by_row and node.attrs["slice_sizes"] == (1, table.shape[-1])


def _match(found: Sequence[Node], context: Context) -> Match:
    (node,) = found
    # The gather runs over the whole table. In a loop, which may lie outside this graph, JAX's scatter would
    # touch only a few rows on each trip, unless the table's gradient is dense anyway.
    if all(reader.op in LOOKUPS | PARTS for reader in context.index.readers[node.inputs[0]]):
        raise Mismatch("no head shares its table, so the gradient is as well left to a scatter")
    if node.op == "embedding":
        mode, fill = lax.GatherScatterMode.FILL_OR_DROP, None  # A row of NaN.
    else:
        mode, fill = node.attrs["mode"], node.attrs["fill_value"]
    return Match(node.inputs, node.outputs, Lookup(node.outputs[0].shape[:-1], mode, fill))


FUSION = Fusion(_find, _match, (SUMMED_ROWS,))
