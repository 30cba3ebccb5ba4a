"""Following a head's product through elementwise ops, slices and a softmax, to all that reads it."""

import heapq
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ...graph._ir import Node, Value
from ...graph._kernels.attention.plan import KEY, QUERY
from ...graph._kernels.pick import Gather
from ...graph._kernels.products import PRODUCTS
from ...graph._kernels.terms import FLOAT, Term, apply, constant, parts, substituted, variable
from ...lists._lists import RESHAPES
from ..traits import is_heavy
from .axes import Axis, Layout, axes_of, finest, fresh, is_same, moved
from .elementwise import applied, elementwise_op, operand_places
from .operands import MOST_PARTS, Tracer
from .pattern import Context, Mismatch
from .places import MOVES, Places, axes_in, before, places_of
from .softmax import Meaning, Part, follow
from .twins import twin_of
from .views import MOST_READERS, is_conversion

DENSE = "a full-size array that is no function of one 32-bit integer label a row, as soft labels are"
_MOST_NODES = 4 * MOST_READERS


class Cut(NamedTuple):
    """A slice along some merged axes, which puts a new one in their place."""

    old: tuple[Axis, ...]
    start: int
    new: tuple[Axis, ...]


class Logit(NamedTuple):
    """An array with an element for each logit that the `cuts` leave."""

    term: Term  # Of the product, of vectors, and of parts of a softmax.
    layout: Layout
    cuts: tuple[Cut, ...]


class Source(NamedTuple):
    """What a vector is read from."""

    value: Value | None  # None counts the elements.
    shape: tuple[int, ...]
    starts: tuple[int, ...]
    layout: Layout
    gather: Gather | None = None


def product_behind(logits: Value, context: Context) -> list[Node]:
    """The nodes from the logits back to the product that they are made from. Raises `Mismatch`."""
    pending: list[tuple[Value, list[Node]]] = [(logits, [])]
    obstacles = []
    for value, path in pending:
        node = context.index.producers.get(value)
        if node is None or len(pending) > MOST_READERS:
            continue
        if is_heavy(node):
            return [*path, node]
        if node.op in (*MOVES, "bias_add") or elementwise_op(node):
            whole = (v for v in dict.fromkeys(node.inputs) if v.castable and v.is_static)
            pending += ((v, [*path, node]) for v in whole if v.size >= value.size)
        else:
            obstacles.append(node.op)
    if obstacles:
        raise Mismatch(f"{obstacles[0]} makes its logits, and not a matmul and elementwise ops")
    raise Mismatch("its logits come from outside its function, loop or checkpoint, and not from a matmul")


def class_axis(path: Sequence[Node], layout: Layout, classes: frozenset[Axis], context: Context) -> int:
    """Of the product at the end of a path, from the axes of the logits that the softmax runs over."""
    places: Places | None = places_of(layout)
    for node in path[:-1]:
        if places is not None and node.op in MOVES:
            places = before(node, node.outputs[0], places, context.constants)
    keys = set(finest(classes))
    found = [axis for axis, place in enumerate(places or ()) if not keys.isdisjoint(axes_in((place,)))]
    if len(found) != 1 or not places or axes_in((places[found[0]],)) != keys:
        raise Mismatch("its softmax does not run over one whole axis of the matmul's result")
    return found[0]


def after(axes: Sequence[Axis], cuts: Sequence[Cut]) -> tuple[Axis, ...]:
    """What the cuts make of some axes. Raises `Mismatch`."""
    axes = finest(axes)
    for cut in cuts:
        if (at := place_of(cut, axes)) is not None:
            axes = (*axes[: at.start], *finest(cut.new), *axes[at.stop :])
    return axes


def place_of(cut: Cut, axes: tuple[Axis, ...]) -> slice | None:
    old = finest(cut.old)
    if set(old).isdisjoint(axes):
        return None
    start = axes.index(old[0]) if old[0] in axes else 0
    if axes[start : start + len(old)] != old:
        raise Mismatch("a slice mixes its axes")
    return slice(start, start + len(old))


class Walk:
    """All that is computed from a product, as far as it has an element for each logit or is a softmax's."""

    def __init__(self, product: Node, axis: int, context: Context) -> None:
        self._context, self._axis = context, axis
        self.layout: Layout = tuple(map(fresh, product.outputs[0].shape))
        self.logits = {product.outputs[0]: Logit(PRODUCTS[0], self.layout, ())}
        # The steps of these are the scores' term and their cuts.
        self.meanings = {product.outputs[0]: Meaning(Part.SCORES, self.layout, (PRODUCTS[0], ()))}
        self.nodes: list[Node] = []
        self.exits: dict[Node, str] = {}  # The other readers of its values, each with why it is no part.
        self.sources: dict[Term, Source] = {}
        self.softmaxes: dict[Term, Meaning] = {}  # Of the variables for shifted scores and log-weights.
        self.read: dict[Value, None] = {}  # With the twins of the sources.
        self._names: dict[Hashable, Term] = {}
        self._new_axes: dict[Hashable, tuple[Axis, ...]] = {}

        index = context.index
        pending = [(index.positions[node], node) for node in index.readers[product.outputs[0]]]
        seen = {node for _, node in pending}
        while pending:
            _, node = heapq.heappop(pending)
            try:
                self._follow(node)
            except Mismatch as mismatch:
                self.exits[node] = str(mismatch)
                continue
            self.nodes.append(node)
            for reader in (r for v in node.outputs if v in self for r in index.readers[v] if r not in seen):
                seen.add(reader)
                heapq.heappush(pending, (index.positions[reader], reader))

    def __contains__(self, value: Value) -> bool:
        return value in self.logits or value in self.meanings

    def classes(self, cuts: Sequence[Cut]) -> tuple[Axis, ...]:
        return after(self.layout[self._axis], cuts)

    def rows(self, cuts: Sequence[Cut]) -> tuple[Axis, ...]:
        return after(axes_of((*self.layout[: self._axis], *self.layout[self._axis + 1 :])), cuts)

    def vector(self, source: Source, dtype: Any) -> Term:
        """One variable for all who read the same elements. Each float needs its own gradient."""
        value = source.value
        twin = value if value is None or value.castable else twin_of(value, self._context)
        name = self._name((twin, source.starts, axes_of(source.layout), source.gather, dtype), dtype)
        self.sources.setdefault(name, source)
        self.read.update({} if value is None else {value: None})
        return name

    def operand(self, value: Value, places: Places, cuts: Sequence[Cut]) -> Term:
        """An array that is combined with the logits, as a term of vectors. Raises `Mismatch`."""
        rows, classes = self.rows(cuts), self.classes(cuts)
        node = self._context.index.producers.get(value)
        if node and node.op == "label_smooth" and len(node.inputs) == 1:
            share = node.attrs["epsilon"]
            kept = apply("mul", self.operand(node.inputs[0], places, cuts), constant(1 - share))
            return apply("add", kept, constant(share / value.shape[-1]))
        if node and self._passes_on_smoothed(node):
            term = self.operand(node.inputs[0], places, cuts)
            return apply(node.op, term) if node.op == "stop_gradient" else term
        tracer = Tracer(self._context, (), rows, classes, stops_gradients=True)
        term, names = tracer.term(value, places), {}
        for name, (array, layout, starts, _) in tracer.operands(term).items():
            if not (
                set(axes_of(layout)) <= set(finest(rows)) or set(axes_of(layout)) <= set(finest(classes))
            ):
                raise Mismatch(f"its logits meet {DENSE}")
            source = Source(array, array.shape, starts or (0,) * len(layout), layout)
            names[name] = self.vector(source, name.dtype)
        for name, axes in ((QUERY, rows), (KEY, classes)):
            if name in term.variables:
                size = math.prod(axis.size for axis in axes)
                names[name] = self.vector(Source(None, (size,), (0,), (axes,)), name.dtype)
        self.read.update(dict.fromkeys(tracer.sources))
        return substituted(term, names)

    def _passes_on_smoothed(self, node: Node) -> bool:
        """Whether it only converts or stops the result of `label_smooth`, which a tracer cannot follow."""
        if not (is_conversion(node) or node.op == "stop_gradient"):
            return False
        maker = self._context.index.producers.get(node.inputs[0])
        return maker is not None and (maker.op == "label_smooth" or self._passes_on_smoothed(maker))

    def _name(self, key: Hashable, dtype: Any) -> Term:
        return self._names.setdefault(key, variable(f"vector {len(self._names)}", dtype))

    def _follow(self, node: Node) -> None:
        """A value may be both, as the exponential of scores is. Raises `Mismatch` if it is neither."""
        if len(self.nodes) > _MOST_NODES:
            raise Mismatch("too many ops read its logits")
        is_part, result = self._is_part_of_softmax(node), node.outputs[0] if node.outputs else None
        if result is None:
            raise Mismatch(f"{node.op} reads its logits")
        try:
            logit = self.logits[result] = self._logit(node)
        except Mismatch:
            if not is_part:
                raise
            for value in filter(self.meanings.__contains__, node.outputs):
                self._name_part(value, self.meanings[value])
            return
        if not is_part and logit.term.dtype == FLOAT and logit.term.variables.isdisjoint(self.softmaxes):
            self.meanings[result] = Meaning(Part.SCORES, logit.layout, (logit.term, logit.cuts))

    def _is_part_of_softmax(self, node: Node) -> bool:
        known = [value for value in node.inputs if value in self]
        if not all(value in self.meanings for value in known):
            return False
        found = {value: self.meanings[value] for value in known}
        try:
            follow([node], found, self._context)
        except Mismatch:
            return False
        made = {value: found[value] for value in node.outputs if value in found}
        if any(meaning.steps != found[known[0]].steps for meaning in made.values()):  # A scale or a mask.
            return False
        self.meanings.update(made)
        return True

    def _name_part(self, value: Value, meaning: Meaning) -> None:
        """What the loss may do to logits, it may also do to these."""
        # Unless a maximum is stopped, its gradient cancels only later.
        is_shifted = meaning.part is Part.SCORES and meaning.shifted and meaning.stopped
        if is_shifted or meaning.part in (Part.LOG_WEIGHTS, Part.WEIGHTS):
            name = self._name((is_shifted, meaning.steps, meaning.keys), FLOAT)
            self.softmaxes[name] = meaning
            term = apply("exp", name) if meaning.part is Part.WEIGHTS else name
            self.logits[value] = Logit(term, meaning.layout, scores_of(meaning)[1])

    def _logit(self, node: Node) -> Logit:
        known, result = [value for value in node.inputs if value in self], node.outputs[0]
        if inside := [self.meanings[value] for value in known if value not in self.logits]:
            if inside[0].part is Part.SCORES and inside[0].shifted:
                raise Mismatch("the maximum that its logits lose has a gradient; give it `lax.stop_gradient`")
            raise Mismatch(f"{node.op} is applied inside its softmax")
        first, *others = (self.logits[value] for value in known)
        if node.op == "slice" and set(node.attrs["strides"] or [1]) == {1} and result.size:
            return self._sliced(first, node.attrs["start_indices"], known[0].shape, result.shape)
        if node.op in RESHAPES and result.size == known[0].size:
            return first._replace(layout=moved(node, first.layout))
        if not (node.op == "bias_add" or elementwise_op(node)) or node.op == "dot_general":
            raise Mismatch(f"{node.op} is applied to its logits, and is not elementwise")
        is_alike = all(is_same(other.layout, first.layout) and other.cuts == first.cuts for other in others)
        if not is_alike or any(value.shape != result.shape for value in known):
            raise Mismatch(f"{node.op} broadcasts or mixes its logits")

        places = places_of(first.layout)
        by_operand = (
            [places, (places[node.attrs["axis"]],)] if node.op == "bias_add" else operand_places(node, places)
        )
        args = [
            self.logits[value].term if value in self else self.operand(value, at, first.cuts)
            for value, at in zip(node.inputs, by_operand, strict=True)
        ]
        own = {"bias_add": "add", "stop_gradient": "stop_gradient"}.get(node.op)
        term = apply(own, *args) if own else applied(node, args, exact=False)
        if term is None or len([*parts(term)]) > MOST_PARTS:
            raise Mismatch(f"a kernel cannot compute the {node.op} of its logits")
        if term.variables.isdisjoint({PRODUCTS[0], *self.softmaxes}):
            raise Mismatch(f"{node.op} discards its logits")
        return first._replace(term=term)

    def _sliced(self, logit: Logit, starts: Sequence[int], old: Sequence[int], new: Sequence[int]) -> Logit:
        layout, cuts, classes = list(logit.layout), list(logit.cuts), set(self.classes(logit.cuts))
        for d, (start, group) in enumerate(zip(starts, map(finest, logit.layout), strict=True)):
            if new[d] < old[d]:
                if not classes.isdisjoint(group) and (start or classes != set(group)):
                    raise Mismatch("a slice leaves out its first classes")
                layout[d] = self._new_axes.setdefault((group, start, new[d]), fresh(new[d]))
                cuts.append(Cut(group, start, layout[d]))
        return Logit(logit.term, tuple(layout), tuple(cuts))


def scores_of(meaning: Meaning) -> tuple[Term, tuple[Cut, ...]]:
    """The term and the cuts of the scores that a `Walk` has found a part of a softmax of."""
    term, cuts = meaning.steps
    assert isinstance(term, Term) and isinstance(cuts, tuple)
    return term, cuts
