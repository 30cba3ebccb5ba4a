"""Who makes and who reads each value of a graph, in its bodies too. Each table is built on first use."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from functools import cached_property

from ._ir import Graph, Node, Value, is_inexact
from ._wiring import carries, entries, exits


class Index:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: i for i, node in enumerate(self.graph.walk())}

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.positions for value in node.outputs}

    @cached_property
    def readers(self) -> defaultdict[Value, list[Node]]:
        """In order, each once."""
        readers = defaultdict(list)
        for node in self.positions:
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
        return readers

    @cached_property
    def outputs(self) -> Counter[Value]:
        """How often the graph or one of its bodies returns a value."""
        graphs = (self.graph, *(body for node in self.positions for body in node.bodies))
        return Counter(value for graph in graphs for value in graph.outputs)

    @cached_property
    def crossings(self) -> defaultdict[Value, list[Value]]:
        """The values that become a value by entering a body, leaving it, or going round a loop."""
        crossings = defaultdict(list)
        for node in self.positions:
            if node.bodies:
                for earlier, later in (*entries(node), *exits(node), *carries(node)):
                    crossings[later].append(earlier)
        return crossings

    @cached_property
    def onward(self) -> defaultdict[Value, list[Value]]:
        """`crossings`, the other way round."""
        onward = defaultdict(list)
        for later, values in self.crossings.items():
            for earlier in values:
                onward[earlier].append(later)
        return onward

    def read_count(self, value: Value) -> int:
        return self.outputs[value] + sum(reader.inputs.count(value) for reader in self.readers[value])

    def parents(self, value: Value, passes: Callable[[Node], bool] = lambda _: True) -> Sequence[Value]:
        """The values that `value` is made from, across bodies and through a producer that `passes`."""
        producer = self.producers.get(value)
        if producer is None or producer.bodies:
            return self.crossings.get(value, ())
        return producer.inputs if passes(producer) else ()

    def upstream(self, seeds: Iterable[Value], passes: Callable[[Node], bool] = lambda _: True) -> set[Value]:
        """The float seeds, and the floats that they are made from."""
        found: set[Value] = set()
        pending = list(seeds)
        while pending:
            value = pending.pop()
            if value not in found and is_inexact(value):
                found.add(value)
                pending.extend(self.parents(value, passes))
        return found

    def downstream(self, seeds: Iterable[Value], passes: Callable[[Node, Set[Value]], bool]) -> set[Value]:
        """The seeds, and what is made from them by readers that `passes`, given the values found so far."""
        found: set[Value] = set()
        pending = list(seeds)
        while pending:
            value = pending.pop()
            if value not in found:
                found.add(value)
                pending.extend(self.onward.get(value, ()))
                readers = (node for node in self.readers[value] if not node.bodies and passes(node, found))
                pending.extend(result for node in readers for result in node.outputs)
        return found
