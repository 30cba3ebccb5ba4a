"""A schedule as nodes that can run: each region becomes one, with inputs and outputs."""

from collections import Counter
from typing import Any

from ._ir import Constant, Graph, Node, Region

REGION = "region"


def steps_of(graph: Graph) -> list[Node]:
    """A region's body holds the graph's own nodes, and not copies of them."""
    steps = graph.schedule or graph.nodes
    every = (node for step in steps for node in (step.nodes if isinstance(step, Region) else (step,)))
    reads = Counter(value for node in every for value in node.inputs) + Counter(graph.outputs)
    # A node may be repeated in later regions. Only its first run gives its results to others.
    defined = {value for step in steps if isinstance(step, Node) for value in step.outputs}

    def block(region: Region) -> Node:
        inside = Counter(value for node in region.nodes for value in node.inputs)
        made = dict.fromkeys(value for node in region.nodes for value in node.outputs)
        inputs: Any = tuple(
            value for value in inside if value not in made and not isinstance(value, Constant)
        )
        outputs = tuple(value for value in made if reads[value] > inside[value] and value not in defined)
        defined.update(made)
        body = Graph(inputs, region.nodes, outputs)
        return Node(REGION, inputs, outputs, {"barrier": region.barrier}, bodies=(body,))

    return [block(step) if isinstance(step, Region) else step for step in steps]
