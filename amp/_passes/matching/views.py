"""Looking past the nodes that change only a value's shape or dtype, and at what is near a value."""

from collections.abc import Iterator

from ...graph._index import Index
from ...graph._ir import CAST, Node, Value
from ...lists._lists import RESHAPES
from ..traits import is_light

# A value can have thousands of readers, as in an unrolled loop. The patterns' own have a few.
MOST_READERS = 64


def is_conversion(node: Node) -> bool:
    """Whether it gives the same array in a float dtype, be it our cast or the user's."""
    if node.op == CAST:
        return "shape" not in node.attrs
    converts = node.op == "convert_element_type" and node.inputs[0].castable and node.outputs[0].castable
    return converts or node.op == "copy"


def is_view(node: Node) -> bool:
    return node.op in RESHAPES or is_conversion(node)


def source(value: Value, index: Index) -> Value:
    """The value that this one is a view of."""
    while (node := index.producers.get(value)) is not None and is_view(node):
        value = node.inputs[0]
    return value


def nearby(value: Value, steps: int, index: Index) -> Iterator[Node]:
    """The readers of a value and, through light ones, theirs, so many steps deep. A view is no step."""
    seen, level = set[Node](), [value]
    for _ in range(steps):
        pending, level = level, []
        while pending and len(seen) < MOST_READERS:
            for node in index.readers[pending.pop()][:MOST_READERS]:
                if node not in seen:
                    seen.add(node)
                    yield node
                    if is_light(node):
                        (pending if is_view(node) else level).extend(node.outputs)
