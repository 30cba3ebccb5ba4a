"""What a value depends on, through integers and control flow too."""

from collections.abc import Callable, Iterable

from ..graph._index import Index
from ..graph._ir import Node, Value


def ancestors(
    index: Index, seeds: Iterable[Value], passes: Callable[[Node], bool] = lambda _: True
) -> set[Node]:
    """The nodes that make the seeds, up to and including those that do not pass."""
    return {index.producers[value] for value in sources(index, seeds, passes) if value in index.producers}


def sources(
    index: Index, seeds: Iterable[Value], passes: Callable[[Node], bool] = lambda _: True
) -> set[Value]:
    """The seeds and the values that they depend on."""
    found, pending = set(), list(seeds)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += index.parents(value, passes)
            if (producer := index.producers.get(value)) and producer.op in ("cond", "while"):
                pending += producer.inputs[:1] if producer.op == "cond" else producer.bodies[0].outputs
    return found
