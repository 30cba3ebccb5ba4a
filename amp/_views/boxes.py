"""A graph as the boxes and arrows that DOT, SVG and the page draw."""

from collections import Counter
from collections.abc import Container
from typing import Literal, NamedTuple

from ..graph._ir import CAST, HALF_TYPES, Graph, Node, Origin, Value
from ..graph._text import dtype_text, is_float8, type_text
from ..graph._wiring import entries, exits
from .outline import Group, Outline, weights_of
from .summary import Tone

# Other nodes with a body only wrap it, so arrows pass straight through them.
_DRAWN_WITH_BODIES = frozenset({"scan", "while", "cond", "shard_map"})
# An input with more readers is drawn in each group that reads it, which saves a fan of long arrows.
_MOST_READERS = 8


class Box(NamedTuple):
    kind: Literal["input", "weight", "op", "cast", "output"]
    group: Group
    subject: Node | Value


class Arrow(NamedTuple):
    tail: int
    head: int
    label: str
    tone: Tone


class Drawing(NamedTuple):
    boxes: list[Box]  # Each comes after those that it reads.
    arrows: list[Arrow]


def value_tone(value: Value) -> Tone:
    if value.castable:
        return "half" if value.dtype in HALF_TYPES else "f32"
    return "f8" if dtype_text(value.dtype).startswith("f8") else "other"


def draw(graph: Graph, outline: Outline, marked: Container[Origin] = ()) -> Drawing:
    """Constants and unread inputs are left out. A weight sits beside its first reader."""
    boxes: list[Box] = []
    arrows: list[Arrow] = []
    made_by: dict[Value, int] = {}
    same_as: dict[Value, Value] = {}
    inputs, weights = set[Value](graph.inputs), weights_of(graph)
    readers = Counter(value for node in graph.nodes for value in node.inputs if value in inputs)

    def box_of(value: Value, reader: Group) -> int | None:
        shared = readers[value] > _MOST_READERS
        if value in inputs and (
            value not in made_by or (shared and boxes[made_by[value]].group is not reader)
        ):
            made_by[value] = len(boxes)
            kind: Literal["weight", "input"] = "weight" if value in weights else "input"
            boxes.append(Box(kind, reader if shared or value in weights else outline.root, value))
        return made_by.get(value)

    def add(box: Box, reads: tuple[Value, ...]) -> int:
        tails = [box_of(same_as.get(value, value), box.group) for value in reads]
        for i, (tail, value) in enumerate(zip(tails, reads, strict=True)):
            if tail is None:
                continue
            if i < 2 and isinstance(box.subject, Node) and is_float8(box.subject):
                arrows.append(Arrow(tail, len(boxes), f"{type_text(value)} as f8", "f8"))
            else:
                arrows.append(Arrow(tail, len(boxes), type_text(value), value_tone(value)))
        boxes.append(box)
        return len(boxes) - 1

    def visit(body: Graph, group: Group) -> None:
        for node in body.nodes:
            group = outline.homes.get(node.origin, group)
            reads = node.inputs
            if node.bodies and node.fused is None:  # A fusion is one box.
                same_as.update((inner, same_as.get(outer, outer)) for outer, inner in entries(node))
                for inner_body in node.bodies:
                    visit(inner_body, group)
                if node.op not in _DRAWN_WITH_BODIES and node.origin not in marked:
                    same_as.update((outer, same_as.get(inner, inner)) for inner, outer in exits(node))
                    continue
                returned = tuple(value for inner_body in node.bodies for value in inner_body.outputs)
                reads = node.inputs[:1] + returned if node.op == "cond" else returned
            box = Box("cast" if node.op == CAST else "op", group, node)
            made_by.update(dict.fromkeys(node.outputs, add(box, reads)))

    visit(graph, outline.root)
    # A model's many small results, such as running statistics or gradients, stay where they are made.
    for value in graph.outputs:
        tail = made_by.get(same_as.get(value, value))
        stays = len(graph.outputs) > 4 and tail is not None and value is not graph.outputs[0]
        add(Box("output", boxes[tail].group if stays and tail is not None else outline.root, value), (value,))
    return Drawing(boxes, arrows)
