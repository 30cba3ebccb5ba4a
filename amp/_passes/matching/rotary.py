"""Recognising rotary positions: each of a head's features becomes a weighted sum of itself and its partner.

No spelling is looked for. The first feature of every pair is followed back through slices, joins and sums,
and then the second. It is a rotation if both turn out to be `a * x + b * y`, for the same `x` and `y`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...graph._ir import CAST, FLOAT32, HALF_TYPES, Node, Value
from ...graph._kernels.attention.plan import PAIRS
from ...lists._lists import PARTS, RESHAPES
from .axes import Axis, finest, fresh, shape_of
from .joints import factor_of, maker_of
from .pattern import Context
from .places import Place, Places, before, unbroadcast
from .views import is_conversion

_JOINS = ("concatenate", "stack")
# What a rotation ends with. The reshape merges a pair's members into the features.
ENDS = ("add", "sub", "reshape", *_JOINS)


class Read(NamedTuple):
    value: Value
    places: Places


class Summand(NamedTuple):
    """`scale * factor * data`"""

    scale: float
    factor: Read
    data: Read


class Rotation(NamedTuple):
    source: Read  # Its features are the next two axes.
    pairs: tuple[Axis, ...]
    members: tuple[Axis, ...]  # The first and the second of a pair.
    is_interleaved: bool  # In the result, partners are neighbours. Else they are half a head apart.
    # What the first member of the result takes of each member of the source, and then the second.
    summands: tuple[Summand, ...]


def rotation_of(
    result: Read, features: Sequence[Axis], is_data: Callable[..., bool], context: Context
) -> Rotation | None:
    """`is_data(read, pairs)` tells the rotated array from the sines and cosines."""
    (size,) = shape_of((tuple(features),))
    if size % (2 * PAIRS):
        return None
    for is_interleaved in (False, True):
        # The kernels want the members of `PAIRS` pairs side by side, which is why this axis comes in two.
        pairs, members = (*fresh(size // 2 // PAIRS), *fresh(PAIRS)), fresh(2)
        sums, is_own = [], functools.partial(is_data, pairs=pairs)
        for start in (0, 1 if is_interleaved else size // 2):
            places = _one_member(result.places, features, pairs, start, 1 + is_interleaved)
            found = _summands(Read(result.value, places), is_own, context) if places else []
            sums.append(sorted(found, key=lambda x: [place.start for place in x.data.places]))
        if all(len(found) == 2 for found in sums) and (source := _both_members(sums, members)):
            return Rotation(source, pairs, members, is_interleaved, (*sums[0], *sums[1]))
    return None


def _one_member(
    places: Places, features: Sequence[Axis], pairs: Sequence[Axis], start: int, step: int
) -> Places | None:
    """The places of the features `start`, `start + step` and so on, which the `pairs` count."""
    own, found = {*finest(features)}, []
    for place in places:
        stride, others = place.stride_along(features), [x for x in place.finest.items() if x[0] not in own]
        if stride is None:
            return None
        counted = [(axis, step * stride * n) for axis, n in zip(pairs[::-1], (1, PAIRS), strict=False)]
        found.append(Place(place.start + start * stride, (*others, *counted)) if stride else place)
    return tuple(found)


def _summands(read: Read, is_data: Callable[[Read], bool], context: Context) -> list[Summand]:
    """Empty unless it is a sum of two products."""
    scale, read, node = _origin(read, context)
    if node is None or node.op not in ("add", "sub"):
        return []
    scales = scale, scale if node.op == "add" else -scale
    sides = zip(scales, _operands(node, read), strict=True)
    return [x for scale, side in sides for x in itertools.islice(_products(scale, side, is_data, context), 1)]


def _products(
    scale: float, read: Read, is_data: Callable[[Read], bool], context: Context
) -> Iterator[Summand]:
    """Each way to see it as a factor times data."""
    outer, read, node = _origin(read, context)
    for factor, data in itertools.permutations(_operands(node, read)) if node and node.op == "mul" else ():
        inner, data, _ = _origin(data, context)
        if is_data(data):
            yield Summand(scale * outer * inner, factor, data)


def _operands(node: Node, result: Read) -> list[Read]:
    return [Read(x, unbroadcast(result.places, x.shape)) for x in node.inputs]


def _origin(read: Read, context: Context) -> tuple[float, Read, Node | None]:
    """Back through what only moves or scales these elements: their scale, their array and its maker."""
    scale = 1.0
    while node := maker_of(read.value, context):
        places: Places | None = None
        source = node.inputs[0] if node.inputs else read.value
        if node.op in _JOINS:
            source, places = _piece(node, read.places) or (source, None)
        elif node.op in RESHAPES | PARTS | {"rev"}:
            places = before(node, read.value, read.places, context.constants)
        elif node.op in ("mul", "div") and (factor := factor_of(node, context)):
            source, places, scale = factor[0], read.places, scale * factor[1]
        elif node.op in ("neg", CAST) or is_conversion(node):
            places = unbroadcast(read.places, source.shape)
            scale = -scale if node.op == "neg" else scale
        if places is None or source.dtype not in (FLOAT32, *HALF_TYPES):  # A rounding to FP8 must stay.
            break
        read = Read(source, places)
    return scale, read, node


def _piece(node: Node, places: Places) -> Read | None:
    """Of a join, the operand that holds all of these places."""
    stacks = node.op == "stack"
    d = node.attrs["axis" if stacks else "dimension"]
    start, (low, high) = 0, places[d].span
    for value in node.inputs:
        size = 1 if stacks else value.shape[d]
        if start <= low and high < start + size:
            along = () if stacks else (places[d]._replace(start=places[d].start - start),)
            return Read(value, (*places[:d], *along, *places[d + 1 :]))
        start += size
    return None


def _both_members(sums: Sequence[Sequence[Summand]], members: Sequence[Axis]) -> Read | None:
    """If both sums read the same two parts of one array, that array with an axis from one to the other."""

    def form(read: Read) -> object:
        return read.value, [place.finest for place in read.places]

    reads = [x.data for found in sums for x in found]
    starts = [[place.start for place in read.places] for read in reads]
    steps = [second - first for first, second in zip(*starts[:2], strict=True)]
    if any(form(read) != form(reads[0]) for read in reads) or starts[:2] != starts[2:]:
        return None
    if sum(map(bool, steps)) != 1:
        return None
    places = (
        place._replace(strides=(*place.strides, (members[0], step))) if step else place
        for place, step in zip(reads[0].places, steps, strict=True)
    )
    return Read(reads[0].value, tuple(places))
