"""Tracing a mask or a bias back to what it is made of: positions, constants, vectors and random bits.

The kernel computes it from those, tile by tile. What cannot be traced any further becomes an operand.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...graph import _compat
from ...graph._ir import FLOAT32, HALF_TYPES, Graph, Node, Value
from ...graph._kernels.attention.plan import BITS, KEY, QUERY
from ...graph._kernels.intervals import ANYTHING, Bounds
from ...graph._kernels.terms import BOOL, FLOAT, INT, Term, apply, parts, substituted, variable
from ...lists._lists import PARTS
from ..precision.overrides import Ask
from .axes import Axis, Layout, axes_of, finest, fresh
from .bands import of_positions, ramp, reading
from .elementwise import (
    applied,
    elementwise_op,
    exact_constant,
    held_in,
    is_added_mask,
    operand_places,
)
from .pattern import Context, Mismatch
from .pieces import JOINS, cut, joined
from .places import MOVES, Place, Places, axes_in, before, places_of, unbroadcast
from .twins import twin_of
from .views import is_conversion

# A kernel evaluates a term for every score, so a longer one costs more than reading its result.
MOST_PARTS = 96
_DEEPEST = 64
# A vector that takes these is cheaper to read, and its elements bound it more tightly than its formula.
_IRREGULAR = frozenset(
    {"div", "rem", "exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "sin", "cos"}
)


class Operand(NamedTuple):
    value: Value
    layout: Layout  # Without the axes that it is constant along.
    starts: tuple[int, ...] = ()  # If only a part is read.
    bounds: Bounds = ANYTHING


class RandomKeys(NamedTuple):
    value: Value
    layout: Layout
    axes: tuple[Axis, ...]  # Of what each key draws.


class _Traced(NamedTuple):
    term: Term
    # What it was made from, with the variable of each. The term may have lost some by simplification.
    reads: frozenset[tuple[Term, Value]] = frozenset()


class _Path(NamedTuple):
    """What lies between the scores and a value."""

    draws: bool  # It leads to the weights, where a kernel can draw bits.
    compared: bool = False  # Then even a rounding would matter.
    shared: bool = False  # Others read a value on it too.
    spread: bool = False  # Other devices do.
    outside: bool = False  # It cannot be an operand, as when it is outside the body that holds the attention.


class Tracer:
    """For one attention or head, whose scores have these axes.

    The float result of a `stop_gradient` is an operand. A head cannot read a dense one, so it asks with
    `stops_gradients` to have that traced further.
    """

    def __init__(
        self,
        context: Context,
        rest: Sequence[Axis],
        queries: Sequence[Axis],
        keys: Sequence[Axis],
        *,
        stops_gradients: bool = False,
    ):
        self._context, self._queries, self._keys = context, queries, keys
        self._stops_gradients = stops_gradients
        self._scores = (*rest, *queries, *keys)
        self._done: dict[tuple[Value, Places, _Path], _Traced | None] = {}
        self._variables: dict[Hashable, Term] = {}
        self._operands: dict[Term, Operand] = {}
        self._read: set[tuple[Term, Value]] = set()
        self._seen: dict[Value, None] = {}
        self._draw: RandomKeys | None = None
        # Of the bodies that are followed as if they were written in place.
        self._given: dict[Value, Value] = {}
        self._inner: dict[Value, Node] = {}

    def operands(self, *terms: Term) -> dict[Term, Operand]:
        """What the variables of these terms stand for. A float that was read is kept, for its gradient."""
        names = {name for name, value in self._read if value.castable}.union(*(t.variables for t in terms))
        return {name: operand for name, operand in self._operands.items() if name in names}

    @property
    def sources(self) -> list[Value]:
        """Every value that was read, which includes twins of the operands, and those that do not matter."""
        read = {value for _, value in self._read}
        return [value for value in self._seen if value in read]

    @property
    def random_keys(self) -> RandomKeys | None:
        return self._draw

    def enter(self, body: Graph, operands: Iterable[Value]) -> None:
        self._given.update(zip(body.inputs, operands, strict=True))
        self._inner.update((value, node) for node in body.nodes for value in node.outputs)

    def term(self, value: Value, places: Places, *, draws: bool = False, compared: bool = False) -> Term:
        """Raises `Mismatch`."""
        traced = self._trace(value, places, _Path(draws, compared), 0)
        if traced is None:
            raise Mismatch(f"it reads a {value.dtype} array that a kernel can neither take nor compute")
        self._read |= traced.reads
        return traced.term

    def logarithm(self, value: Value, places: Places) -> Term | None:
        """Of a positive constant, or of an exponential."""
        number = self._context.constants(value).scalar
        if number is not None:
            return exact_constant(float(np.float32(math.log(number))), FLOAT) if number > 0 else None
        node = self._context.index.producers.get(value)
        if node is None or not (node.op in ("exp", *MOVES) or is_conversion(node)):
            return None
        earlier = before(node, value, places, self._context.constants) if node.op in MOVES else places
        if earlier is None:
            return None
        return (self.term if node.op == "exp" else self.logarithm)(node.inputs[0], earlier)

    def _trace(self, value: Value, places: Places, path: _Path, depth: int) -> _Traced | None:
        if value in self._given:
            return self._trace(self._given[value], places, path, depth)
        if held_in(value.dtype) is None or not (value.is_static and value.size):
            return None
        path = path._replace(shared=path.shared or self._context.index.read_count(value) > 1)
        if (value, places, path) not in self._done:
            self._done[value, places, path] = self._best(value, places, path, depth + 1)
        return self._done[value, places, path]

    def _best(self, value: Value, places: Places, path: _Path, depth: int) -> _Traced | None:
        """The value from what makes it, or as an operand."""
        constants, (low, high) = self._context.constants, self._bounds(value, places)
        if low == high and (number := exact_constant(low, value.dtype)):
            return _Traced(number)
        node, traced = self._inner.get(value) or self._context.index.producers.get(value), None
        if node is not None and depth < _DEEPEST:
            traced = self._through(node, value, places, path, depth)
            if traced and self._is_worth_it(node, value, places, path, traced):
                return traced
        elif value in constants.outer and constants(value).known:
            traced = self._trace(constants.outer[value], places, path._replace(outside=True), depth)
        if traced and not traced.reads and node is None:
            return traced
        local = not path.outside and value not in self._inner
        return self._stored(value, places) or (self._operand(value, places) if local else traced)

    def _bounds(self, value: Value, places: Places) -> Bounds:
        array, box = self._context.constants(value), tuple(place.span for place in places)
        if not array.known:
            return ANYTHING
        return self._context.constants.once((array, box), lambda: Bounds(*map(float, array.bounds(box))))

    def _through(self, node: Node, result: Value, places: Places, path: _Path, depth: int) -> _Traced | None:
        constants = self._context.constants
        if not all(value.is_static for value in node.inputs):
            return None
        if node.op == "iota":
            return self._position(places[node.attrs["dimension"]], result.dtype)
        if node.op == "cumsum" and constants(node.inputs[0]).scalar == 1 and not node.attrs["reverse"]:
            along = places[node.attrs["axis"]]  # Keras counts positions so.
            return self._position(along._replace(start=along.start + 1), result.dtype)
        if node.op == "random_bits":
            can_draw = path.draws and path.compared and not (path.shared or path.outside)
            return self._bits(node, places) if can_draw else None
        if node.op in MOVES and (earlier := before(node, result, places, constants)) is not None:
            return self._trace(node.inputs[0], earlier, path, depth)
        if node.op in JOINS or node.op == "dynamic_slice":
            return self._in_pieces(node, places, path, depth)
        if elementwise_op(node) is None:
            return None
        compared, spread = path.compared or result.dtype == BOOL, path.spread or node.op == "pvary"
        below = path._replace(compared=compared, spread=spread)
        args = []
        for value, at in zip(node.inputs, operand_places(node, places), strict=True):
            if (arg := self._trace(value, at, below, depth)) is None:
                return None
            args.append(arg)
        fits = all(abs(end) < 2**31 for end in self._bounds(result, places))
        terms = [arg.term for arg in args]
        # A model's own roundings stand: its positions may be far from whole numbers in half.
        exact = path.compared or not (node.op == "add" and any(map(is_added_mask, terms)))
        term = applied(node, terms, exact=exact, fits=fits, compared=path.compared)
        reads = frozenset().union(*(arg.reads for arg in args))
        if term is not None and node.op == "stop_gradient" and any(value.castable for _, value in reads):
            term = apply(node.op, term)
        return None if term is None else _Traced(term, reads)

    def _in_pieces(self, node: Node, places: Places, path: _Path, depth: int) -> _Traced | None:
        given = node.inputs[1:] if node.op == "dynamic_slice" else ()
        found = [
            *(self._position(at, INT) for at in places),
            *(self._trace(v, (), path, depth) for v in given),
        ]
        terms = [traced.term for traced in found if traced is not None]
        if len(terms) < len(found):
            return None
        index, element = terms[: len(places)], functools.partial(self._element, depth=depth)
        term = cut(node, index, terms[len(places) :], element) if given else joined(node, index, element)
        return None if term is None else _Traced(term, frozenset().union(*(x.reads for x in found if x)))

    def _element(self, value: Value, index: Sequence[Term], depth: int) -> Term | None:
        """Of an array that is a function of its own positions, along two dimensions at most."""
        layout = tuple(map(fresh, self._context.constants(value).shape))
        varying = [d for d, group in enumerate(layout) if group]
        if len(varying) > 2:
            return None
        queries, keys, *_ = *(layout[d] for d in varying), (), ()
        path = _Path(draws=False, compared=True, outside=True)
        traced = Tracer(self._context, (), queries, keys)._trace(value, places_of(layout), path, depth)
        positions = {name: index[d] for name, d in zip((QUERY, KEY), varying, strict=False)}
        return None if traced is None else substituted(traced.term, positions)

    def _is_worth_it(self, node: Node, result: Value, places: Places, path: _Path, traced: _Traced) -> bool:
        """Whether the kernel should compute a node's result, rather than read it."""
        term, reads = traced
        ops = [part.op for part in parts(term)]
        operands = {name: self._operands[name] for name, _ in reads if name != BITS}
        floats = any(operand.value.castable for operand in operands.values())
        if len(ops) > MOST_PARTS or (reads and self._context.overrides.asks(node) & (Ask.DENY | Ask.LEAVE)):
            return False
        if floats and node.op == "stop_gradient":
            return self._stops_gradients and self._is_dense(axes_in(places))
        if node.op in (*(MOVES - PARTS), "pvary") or is_conversion(node):
            # Where it is widened for several readers, their gradients are summed in fp32.
            widens = result.dtype == FLOAT32 and node.inputs[0].dtype in HALF_TYPES
            return not (widens and (path.shared or path.spread) and floats)
        if not self._is_dense(axes_in(places)):
            if not reads:
                return _IRREGULAR.isdisjoint(ops)
            # A kernel can tell what a boolean hides.
            return result.dtype != BOOL and [name.dtype for name in term.variables] == [BOOL]
        dense = {name: x for name, x in operands.items() if self._is_dense(axes_of(x.layout))}
        masks = [name for name in dense if name.dtype == BOOL]
        if result.dtype == BOOL and len(masks) < len(dense):
            return False
        if sum(_size(axes_of(operand.layout)) for operand in dense.values()) < _size(axes_in(places)):
            return True
        # It saves no memory, but may show which scores are hidden.
        if any(name.dtype != FLOAT for name in term.variables.difference(dense)):
            return True
        return node.op not in PARTS and (len(masks) == 1 or bool(masks and result.dtype != BOOL))

    def _is_dense(self, axes: Iterable[Axis]) -> bool:
        found = set(axes)
        return not (found.isdisjoint(finest(self._queries)) or found.isdisjoint(finest(self._keys)))

    def _position(self, place: Place, dtype: Any) -> _Traced | None:
        how = reading((place,), self._queries, self._keys)
        whole = 2 ** (jnp.finfo(dtype).nmant + 1) if held_in(dtype) == FLOAT else jnp.iinfo(dtype).max
        if how is None or len(how.sizes) > 2 or place.span.high > min(whole, 2**24):
            return None
        by_query, by_key = how.strides[0]
        return _Traced(ramp(how.starts[0], by_query, by_key, dtype))

    def _stored(self, value: Value, places: Places) -> _Traced | None:
        constants = self._context.constants
        array, how = constants(value), reading(places, self._queries, self._keys)
        if how is None or not array.known:
            return None
        term = constants.once((array, how), lambda: of_positions(array, value.dtype, how))
        return None if term is None else _Traced(term)

    def _operand(self, value: Value, places: Places) -> _Traced | None:
        varying = unbroadcast(places, self._context.constants(value).shape)
        groups = [place.group for place in varying]
        if (
            None in groups
            or value.dtype.itemsize > INT.itemsize
            or not axes_in(varying) <= {*finest(self._scores)}
        ):
            return None
        layout, starts = tuple(group or () for group in groups), tuple(place.start for place in varying)
        is_whole = not any(starts) and all(
            not group or _size(group) == size for group, size in zip(layout, value.shape, strict=True)
        )
        operand = Operand(value, layout, () if is_whole else starts, self._bounds(value, places))
        # A mask that is computed twice is one mask. Each float needs its own gradient.
        twins = (value if value.castable else twin_of(value, self._context), layout, starts)
        new = variable(f"operand {len(self._variables)}", held_in(value.dtype))
        name = self._variables.setdefault(twins, new)
        self._operands.setdefault(name, operand)
        self._seen[value] = None
        return _Traced(name, frozenset([(name, value)]))

    def _bits(self, node: Node, places: Places) -> _Traced | None:
        """If it draws one word for each score."""
        (keys,), (bits,) = node.inputs, node.outputs
        layout = tuple(place.group or () for place in places)
        outer, inner = layout[: len(keys.shape)], axes_of(layout[len(keys.shape) :])
        with node.origin.entered():
            if not _compat.draws_by_index(keys.dtype, node.attrs):
                return None
        if keys in self._inner:  # One of our ops was given a key as two words, which a kernel takes too.
            keys = self._inner[keys].inputs[0] if self._inner[keys].op == "random_wrap" else keys
        draw = RandomKeys(self._given.get(keys, keys), outer, inner)
        is_whole = {*axes_of(layout)} == {*finest(self._scores)} and bits.size == _size(self._scores)
        if not is_whole or _size(inner) >= 2**32 or not {*finest(self._keys)} <= {*inner}:
            return None
        if keys in self._inner or self._draw not in (None, draw):
            return None
        self._draw = draw
        self._seen[draw.value] = None
        return _Traced(BITS, frozenset([(BITS, draw.value)]))


def _size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)
