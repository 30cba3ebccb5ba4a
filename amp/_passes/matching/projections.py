"""Recognising that attention's query, key and value are one input times weights, plus biases.

The query and the key may then be rotated.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...graph._ir import CAST, FLOAT32, DType, Node, Value
from ...graph._products import asks_for_precision, dot_dimensions
from ...graph._sharding import most_devices
from ...lists._lists import PARTS, RESHAPES
from ..precision.keys import centres_keys
from .axes import Axis, Layout, axes_of, finest, fresh, shape_of
from .joints import factor_of, maker_of
from .pattern import Context
from .places import Places, axes_in, before, places_of, unbroadcast
from .products import result_sources
from .repeats import Laid
from .rotary import ENDS, Read, rotation_of
from .views import is_conversion

# Beyond these, a score could overflow or vanish where the original does not.
_SCALES = 2.0**-10, 1.0


class Box(NamedTuple):
    """A part of an array, once that is reshaped."""

    value: Value
    shape: tuple[int, ...]
    layout: Layout
    starts: tuple[int, ...]


class Rotary(NamedTuple):
    features: Layout  # As the kernels order them: runs of pairs, the members of a pair, and one run.
    is_interleaved: bool
    factors: tuple[tuple[float, Box], ...]  # Each with a constant that it is multiplied by.


class Projected(NamedTuple):
    """`scale * rotary(x @ weight + bias)`"""

    product: Node
    x: Laid
    inner: Layout  # What the product sums over.
    weight: Box
    bias: Box | None
    scale: float
    is_centred: bool  # Its bias is taken off again, and only gets a gradient.
    rotary: Rotary | None = None


def projections(
    data: Sequence[Laid], wanted: Sequence[Layout], half: DType, context: Context
) -> dict[int, Projected]:
    """Those of the three that share an input, if one matmul for all would gain."""
    groups: dict[Hashable, dict[int, Projected]] = {}
    for i, (laid, layout) in enumerate(zip(data, wanted, strict=False)):
        fits = _fits_beside(laid, layout, wanted[1])
        found = fits and _projected(Read(laid.value, places_of(laid.layout)), layout, half, context, i < 2)
        if found and (found.scale == 1 if i == 2 else _SCALES[0] <= found.scale <= _SCALES[1]):
            rows = axes_of(layout[:2])
            form = (tuple((rows.index(a), a.size) for a in finest(g) if a in rows) for g in found.x.layout)
            order = tuple(found.x.layout.index(group) for group in found.inner if group)
            groups.setdefault((unrounded(found.x.value, context), *form, order), {})[i] = found
    best = max(map(_rotated_alike, groups.values()), key=len, default={})
    gains = len({x.weight.value for x in best.values()}) > 1 or any(x.bias or x.rotary for x in best.values())
    may_be_saved = any(is_under_a_policy(x.x.value, context) for x in best.values())
    return best if len(best) > 1 and gains and not may_be_saved else {}


def _fits_beside(laid: Laid, layout: Layout, key: Layout) -> bool:
    """Devices share out a joint by key head. With too few of those, more query heads could not stay split."""
    (heads, size), (key_heads, key_size) = shape_of(layout[2:]), shape_of(key[2:])
    return size == key_size and (heads == key_heads or key_heads % most_devices(laid.value.aval) == 0)


def _rotated_alike(group: dict[int, Projected]) -> dict[int, Projected]:
    """The kernels reorder the features of what is rotated, which must be both query and key, or neither."""
    pairings = [x.rotary.is_interleaved for x in group.values() if x.rotary]
    is_whole = len(group) == 3 and pairings in ([False] * 2, [True] * 2)
    return group if is_whole else {i: x for i, x in group.items() if not x.rotary}


def unrounded(x: Value, context: Context) -> Value:
    """Each product reads a rounding of its own."""
    node = context.index.producers.get(x)
    is_own = node and node.op == CAST and is_conversion(node) and context.index.read_count(x) == 1
    return node.inputs[0] if node and is_own and node.inputs[0].dtype == FLOAT32 else x


def is_under_a_policy(x: Value, context: Context) -> bool:
    """Whether it is read in a checkpoint whose policy could not see the products inside a kernel."""

    def under_a_policy() -> set[Value]:
        outer = (node for node in context.index.positions if node.op == "remat2" and node.attrs["policy"])
        return {value for node in outer for inner in node.bodies[0].walk() for value in inner.inputs}

    return x in context.constants.once(is_under_a_policy, under_a_policy)


def _projected(
    read: Read, wanted: Layout, half: DType, context: Context, may_rotate: bool = False
) -> Projected | None:
    value, scale, is_centred = read.value, 1.0, False
    places: Places | None = read.places
    bias: tuple[Value, Places] | None = None
    while places is not None and (node := maker_of(value, context)):
        source = node.inputs[0]
        if dot_dimensions(node):
            parts = _operands(node, places, wanted, half)
            added = bias and _box(*bias)
            is_vector = not bias or (added and {*axes_of(added.layout)}.isdisjoint(axes_of(wanted[:2])))
            return Projected(node, *parts, added, scale, is_centred) if parts and is_vector else None
        may_be_rotated = may_rotate and node.op in ENDS and not (bias or is_centred)
        if may_be_rotated and (found := _rotated(Read(value, places), scale, wanted, half, context)):
            return found
        if node.op in RESHAPES | PARTS and source.size >= value.size:
            places = before(node, value, places, context.constants)
        elif centres_keys(node):
            is_centred = True
        elif not bias and node.op in ("mul", "div") and (factor := factor_of(node, context)):
            source, scale = factor[0], scale * factor[1]
        elif not bias and node.op == "bias_add":
            bias = _unspread(node.inputs[1], (places[node.attrs["axis"]],), context)
        elif not bias and node.op == "add":
            sides = [_unspread(x, unbroadcast(places, x.shape), context) for x in node.inputs]
            side = min((0, 1), key=lambda i: len(axes_in(sides[i][1])))
            source, bias = node.inputs[1 - side], sides[side]
        elif not _converts(node, half):
            return None
        if source.size < value.size:
            return None
        value = source
    return None


def _rotated(read: Read, scale: float, wanted: Layout, half: DType, context: Context) -> Projected | None:
    """The `scale` that follows goes into the factors, so that what is rounded is what the model rounds."""

    def is_data(part: Read, pairs: Sequence[Axis]) -> bool:
        return _projected(part, (*wanted[:3], tuple(pairs)), half, context) is not None

    rotation = rotation_of(read, wanted[3], is_data, context)
    if rotation is None:
        return None
    features = rotation.pairs[:-1], rotation.members, rotation.pairs[-1:]
    found = _projected(rotation.source, (*wanted[:3], axes_of(features)), half, context)
    boxes = [_box(*_unspread(*x.factor, context)) for x in rotation.summands]
    # All heads must share the factors.
    shared = {*axes_of((*wanted[:2], rotation.pairs))}
    factors = tuple(
        (scale * x.scale, box)
        for x, box in zip(rotation.summands, boxes, strict=True)
        if box and {*axes_of(box.layout)} <= shared
    )
    if found is None or found.is_centred or len(factors) < len(boxes):
        return None
    return found._replace(rotary=Rotary(features, rotation.is_interleaved, factors))


def _converts(node: Node, half: DType) -> bool:
    """A cast that may broadcast does not, if its operand is as large as its result."""
    return (node.op == CAST or is_conversion(node)) and node.inputs[0].dtype in (half, FLOAT32)


def _unspread(value: Value, places: Places, context: Context) -> tuple[Value, Places]:
    """A bias as it was before it was rounded or broadcast."""
    while node := maker_of(value, context):
        source = node.inputs[0]
        if node.op == CAST:
            earlier: Places | None = unbroadcast(places, source.shape)
        elif node.op == "broadcast_in_dim" and source.size < value.size:
            earlier = before(node, value, places, context.constants)
        else:
            break
        assert earlier is not None
        value, places = source, earlier
    return value, places


def _box(value: Value, places: Places) -> Box | None:
    """Each logical axis gets a dimension of its own, which ends where the next slower one takes a step."""
    box = Box(value, (), (), ())
    for size, place in zip(value.shape, places, strict=True):
        steps = [(stride, (axis,)) for axis, stride in sorted(place.finest.items(), key=lambda x: -x[1])]
        outer = size
        for stride, group in [*steps, (1, ())]:
            start = place.start % outer // stride if stride > 0 else 0
            if stride <= 0 or outer % stride or start + shape_of((group,))[0] > outer // stride:
                return None
            box = Box(value, (*box.shape, outer // stride), (*box.layout, group), (*box.starts, start))
            outer = stride
    return box


def _operands(node: Node, places: Places, wanted: Layout, half: DType) -> tuple[Laid, Layout, Box] | None:
    """Of a half matmul: the input, the layout of what it sums over, and the weight's part."""
    dimensions = dot_dimensions(node)
    is_half = all(value.dtype == half and value.is_static for value in (*node.inputs, *node.outputs))
    if not (dimensions and is_half) or dimensions[1][0] or asks_for_precision(node):
        return None
    inner = tuple(fresh(node.inputs[0].shape[d]) for d in dimensions[0][0])
    known = {own[0]: place for own, place in zip(result_sources(node), places, strict=True)}
    known |= {(i, d): x for i in (0, 1) for d, x in zip(dimensions[0][i], places_of(inner), strict=True)}
    read = [tuple(known[i, d] for d in range(len(value.shape))) for i, value in enumerate(node.inputs)]
    for side in (0, 1):
        x, layout = node.inputs[side], tuple(place.group or () for place in read[side])
        roles = [axes_in(read[i]) - {*axes_of(inner)} for i in (side, 1 - side)]
        if roles == [{*axes_of(wanted[:2])}, {*axes_of(wanted[2:])}] and shape_of(layout) == x.shape:
            weight = _box(node.inputs[1 - side], read[1 - side])
            return weight and (Laid(x, layout), inner, weight)
    return None
