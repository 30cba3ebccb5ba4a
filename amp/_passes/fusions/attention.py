"""A product, any elementwise function of its scores, a softmax and a second product; or `ops.attention`."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ...graph._ir import FLOAT32, Node, Value
from ...graph._kernels.attention.cudnn import CUDNN
from ...graph._kernels.attention.flash import FLASH
from ...graph._kernels.attention.formula import FLOOR
from ...graph._kernels.attention.plan import (
    BITS,
    KEY,
    QUERY,
    SCORE,
    WEIGHT,
    Draw,
    Extra,
    Grouping,
    Groupings,
    Joint,
    Piece,
    Plan,
    Projection,
)
from ...graph._kernels.terms import BOOL, apply, constant, substituted, variable
from ...graph._products import asks_for_precision, contraction, dot_dimensions
from ...lists import family_of
from ...lists._lists import RANKINGS
from ..matching.axes import Axis, Layout, axes_of, finest, fresh
from ..matching.elementwise import by_cases
from ..matching.heads import Roles, roles_of
from ..matching.joints import joined, unscaled
from ..matching.operands import Tracer
from ..matching.pattern import Context, Fusion, Match, Mismatch
from ..matching.places import places_of, unbroadcast
from ..matching.products import check_half, product_layouts
from ..matching.projections import Box, Projected, projections
from ..matching.repeats import Laid
from ..matching.softmax import normalised_scores
from ..matching.views import MOST_READERS, is_view
from ..matching.visibility import drowns_no_row
from ..matching.weights import Mixing, Weights, layout_at, weights_of
from ..precision.overrides import Ask
from ..traits import is_product
from .float8_projections import rows_if_joined


def _find(node: Node, context: Context) -> Sequence[Node] | None:
    """The first product, the nodes between, the second, and any that divide its result by the total."""
    if node.op == "attention":
        return (node,)
    scores = normalised_scores(node, context)
    if scores is None:
        return None
    # A bias may come from a product too. That of the queries and keys has the most batch axes.
    firsts = (n for n in _neighbours(scores, context, forward=False) if dot_dimensions(n) and _contracts(n))
    first = min(firsts, key=lambda n: (-len(_batch(n)), context.index.positions[n]), default=None)
    if first is None:
        return None
    readers = _neighbours(scores, context, forward=True)
    seconds = [reader for reader in readers if _contracts(reader) and reader.outputs[0].shape]
    if not _batch(first):  # One matrix product and a softmax may as well be a router or a classifier.
        if any(_routes(reader, weights) for reader, weights in readers.items()):
            return None
        seconds = [n for n in seconds if _mixed_size(n, readers[n]) == contraction(first)]
    if not seconds:
        return None
    nodes = {first, *_between(first, seconds[0], context), seconds[0], *_division(first, seconds[0], context)}
    return sorted(nodes, key=context.index.positions.__getitem__)


def _division(first: Node, second: Node, context: Context) -> list[Node]:
    """If the second product's result is divided by something that comes from the scores, all that does so."""
    views, value, index = [], second.outputs[0], context.index
    while index.read_count(value) == 1 and index.readers[value] and is_view(index.readers[value][0]):
        views.append(index.readers[value][0])
        (value,) = views[-1].outputs
    for node in index.readers[value][:MOST_READERS]:
        if node.op in ("div", "mul") and (total := _between(first, node, context)):
            return [*views, *total, node]
    return []


def _routes(reader: Node, weights: Value) -> bool:
    """A router's weights are ranked, or scale what each token has of its own. Queries share their values."""
    if not _contracts(reader):
        ranks = family_of(reader.op) is RANKINGS or reader.op == "argmax"
        return ranks or any(
            value.is_static and weights.is_static and value.size >= 2 * weights.size
            for value in reader.outputs
        )
    dimensions = dot_dimensions(reader)
    return bool(dimensions and dimensions[1][0]) and not _free_sizes(reader, reader.inputs.index(weights))


def _mixed_size(second: Node, weights: Value) -> Any:
    """How many features the values have."""
    return math.prod(_free_sizes(second, 1 if second.inputs[0] is weights else 0))


def _free_sizes(node: Node, side: int) -> list[Any]:
    contracted, batch = dot_dimensions(node) or (((), ()), ((), ()))
    return [n for d, n in enumerate(node.inputs[side].shape) if d not in (*contracted[side], *batch[side])]


def _contracts(node: Node) -> bool:
    """`einsum` writes a multiplication by a head mask as a product that sums nothing."""
    dimensions = dot_dimensions(node)
    return is_product(node) and (dimensions is None or bool(dimensions[0][0]))


def _batch(node: Node) -> Sequence[int]:
    dimensions = dot_dimensions(node)
    return dimensions[1][0] if dimensions else range(len(node.outputs[0].shape) - 2)


def _neighbours(start: Value, context: Context, *, forward: bool) -> dict[Node, Value]:
    """Where a walk through floats of about the same size ends, with the value that led there.

    It ends at a product, a ranking or a lookup, and where the size changes.
    """
    index, ends, values = context.index, dict[Node, Value](), [start]
    for value in itertools.islice(values, MOST_READERS):
        producer = index.producers.get(value)
        for node in index.readers[value][:MOST_READERS] if forward else filter(None, [producer]):
            further = [v for v in (node.outputs if forward else node.inputs) if v.castable]
            if forward or node.op != "concatenate":  # Scores may be joined from several products.
                further = [v for v in further if _is_like(v, start if forward else value)]
            if _contracts(node) or family_of(node.op) is RANKINGS or node.op == "gather" or not further:
                ends.setdefault(node, value)
            else:
                values += [v for v in further if v not in values]
    return ends


def _is_like(value: Value, scores: Value) -> bool:
    """A sink adds a key or two, so the size may differ a little."""
    if not (value.is_static and scores.is_static):
        return bool(value.size == scores.size)
    return bool(scores.size < 2 * value.size < 4 * scores.size)


def _between(first: Node, second: Node, context: Context) -> list[Node]:
    """In order, the nodes that depend on the first product and that the second depends on."""
    positions, earlier, pending = context.index.positions, set[Node](), [second]
    while pending:
        for node in filter(None, map(context.index.producers.get, pending.pop().inputs)):
            if positions[node] > positions[first] and node not in earlier and not _contracts(node):
                earlier.add(node)
                pending.append(node)
    between, from_scores = [], set(first.outputs)
    for node in sorted(earlier, key=positions.__getitem__):
        if not from_scores.isdisjoint(node.inputs):
            between.append(node)
            from_scores.update(node.outputs)
    return between


def _match(found: Sequence[Node], context: Context) -> Match:
    first, second = found[0], next(filter(_contracts, reversed(found)))
    if not all(value.size for value in (*first.inputs, *second.inputs)):
        raise Mismatch("one of its sizes is zero")
    match = _of_our_op(first, context) if first is second else _of_products(first, found[1:], second, context)
    for product in (first, second):
        check_half(product)
        if asks_for_precision(product):
            raise Mismatch("a product asks for its own precision")
    half = first.inputs[0].dtype
    if second.inputs[0].dtype != half or match.results[0].dtype not in (half, FLOAT32):
        raise Mismatch("its products are in different dtypes")
    if Ask.WIDE in context.overrides.asks(second):
        raise Mismatch(f"a kernel would round its result ({context.overrides[second.origin].reason})")
    return match


def _of_our_op(node: Node, context: Context) -> Match:
    query, key, value, *extras = node.inputs
    batch, queries, key_heads, size = map(fresh, (*query.shape[:2], *key.shape[2:]))
    group, keys, value_size = map(fresh, (query.shape[2] // key.shape[2], key.shape[1], value.shape[3]))
    roles = Roles(batch, key_heads, group, queries, keys, size, value_size)
    data = list(map(Laid, (query, key, value), roles.wanted))
    tracer = Tracer(context, (*batch, *roles.heads), queries, keys)

    score = apply("mul", SCORE, constant(node.attrs["scale"]))
    visible = apply("ge", QUERY, KEY) if node.attrs["causal"] else constant(True, BOOL)
    for extra in extras:
        shown = tracer.term(extra, unbroadcast(places_of((batch, roles.heads, queries, keys)), extra.shape))
        if shown.dtype != BOOL:
            bias = apply("convert_element_type", shown, dtype=FLOAT32)
            test = bias, constant(-math.inf)
            score, shown = apply("add", score, bias), by_cases("ne", BOOL, test) or apply("ne", *test)
        visible = apply("and", visible, shown)
    score = apply("select_n", visible, constant(FLOOR), score)
    if SCORE not in score.variables:
        raise Mismatch("its masks leave nothing of its scores")
    weights = Weights(score, WEIGHT, None, False, frozenset(keys), roles.wanted[3], False)
    return _planned(data, roles, weights, tracer, node.outputs[0], query.dtype, context)


def _of_products(first: Node, rest: Sequence[Node], second: Node, context: Context) -> Match:
    lhs = tuple(map(fresh, first.inputs[0].shape))
    rhs, scores = product_layouts(first, 0, lhs)
    side, layout = layout_at(second, rest, first.outputs[0], scores)
    value, result = product_layouts(second, side, layout)
    operands = map(Laid, (*first.inputs[:2], second.inputs[1 - side]), (lhs, rhs, value))
    data, roles = roles_of(list(operands), scores, result, context)

    tracer = Tracer(context, (*roles.batch, *roles.heads), roles.queries, roles.keys)
    weights = weights_of(rest, first.outputs[0], scores, Mixing(second, layout, result), tracer, context)
    if weights.keys != {*finest(roles.keys)}:
        raise Mismatch("its softmax or second product does not run over the keys")
    if weights.fragile:
        bounds = {
            name: operand.bounds
            for name, operand in tracer.operands(weights.score).items()
            if name.dtype != BOOL
        }
        lengths = (math.prod(axis.size for axis in group) for group in (roles.queries, roles.keys))
        if not drowns_no_row(weights.score, bounds, *lengths):
            raise Mismatch("its softmax would not treat a fully masked row as the fused one does")
    return _planned(data, roles, weights, tracer, rest[-1].outputs[0], first.inputs[0].dtype, context)


def _planned(
    data: Sequence[Laid],
    roles: Roles,
    weights: Weights,
    tracer: Tracer,
    result: Value,
    half: Any,
    context: Context,
) -> Match:
    """With the match that also computes the projections, where there is one."""
    own = [*(unscaled(laid, half, context) for laid in data[:2]), (data[2], 1.0)]
    (apart, scales), plan = (
        zip(*own, strict=True),
        functools.partial(_numbered, roles, weights, tracer, result, half),
    )
    match = plan(*joined(apart, roles.wanted, context), math.prod(scales), {})
    found, rows = projections(data, roles.wanted, half, context), tuple[tuple[str, str], ...]()
    products = tuple(dict.fromkeys(x.product for x in found.values()))
    if context.policy.dtype == "float8":  # It takes them itself, unless their rotation can go along here.
        rows = rows_if_joined(products, context) if any(x.rotary for x in found.values()) else ()
        found = found if rows else {}
    if not found:
        return match
    for i, projected in found.items():
        batch, length, _, features = roles.wanted[i]
        layout = batch, length, roles.key_heads, () if i else roles.group, features
        own[i] = Laid(projected.x.value, layout), projected.scale
    apart, scales = zip(*own, strict=True)
    larger = plan(apart, Joint(tuple(found), axis=3), math.prod(scales), found, bool(rows))
    return match._replace(larger=larger._replace(includes=rows, float8=products if rows else ()))


def _numbered(
    roles: Roles,
    weights: Weights,
    tracer: Tracer,
    result: Value,
    half: Any,
    data: Sequence[Laid],
    joint: Joint | None,
    scale: float,
    projected: Mapping[int, Projected],
    float8: bool = False,
) -> Match:
    """With numbers for the axes and the operands, so that equal layers get equal plans."""
    score = substituted(weights.score, {SCORE: apply("mul", SCORE, constant(scale))})
    given = [laid.layout for laid in data]
    inner = (x.inner + (x.rotary.features if x.rotary else ()) for x in projected.values())
    numbers = dict(zip(dict.fromkeys(axes_of(sum((*given, *inner), ()))), itertools.count()))
    operands = tracer.operands(*filter(None, (weights.score, weights.weight, weights.sink)))
    keys = tracer.random_keys if BITS in weights.weight.variables else None
    names = {name: variable(i, name.dtype) for i, name in enumerate(operands)}

    def numbered(layout: Iterable[Sequence[Axis]]) -> Grouping:
        return tuple(tuple(numbers[axis] for axis in finest(group)) for group in layout)

    members = joint.members if joint else ()
    whole, apart = (
        [data[i].value for i in members[:1]],
        [x.value for i, x in enumerate(data) if i not in members],
    )
    sources, projection = _projection(projected, roles, numbered) if projected else (whole, None)
    plan = Plan(
        tuple(axis.size for axis in numbers),
        Groupings(*map(numbered, (*given, weights.result))),
        Groupings(*map(numbered, roles.wanted)),
        wide=result.dtype != half,
        extras=tuple(Extra(names[name], numbered(x.layout), x.starts) for name, x in operands.items()),
        score=substituted(score, names),
        weight=substituted(weights.weight, names),
        sink=weights.sink and substituted(weights.sink, names),
        draw=keys and Draw(numbered(keys.layout), numbered([keys.axes])[0]),
        empty_is_zero=weights.empty_is_zero,
        joint=joint,
        projection=projection and projection._replace(float8=float8),
    )
    read = (*sources, *apart, *(x.value for x in operands.values()), *([keys.value] if keys else []))
    rounded = range(len(sources) if projection else 0, len(sources) + len(apart))
    return Match(
        read,
        (result,),
        plan,
        intermediates="its scores or weights",
        rounded=tuple((i, half) for i in rounded if read[i].dtype != half),
        mask_size=math.prod(plan.shape(plan.scores)[2:]),
        spare=tuple(value for value in tracer.sources if value not in read),
        twins=tuple(dict.fromkeys(x.x.value for x in projected.values() if x.x.value is not sources[0])),
    )


def _projection(
    found: Mapping[int, Projected], roles: Roles, numbered: Callable[[Layout], Grouping]
) -> tuple[list[Value], Projection]:
    """And its operands."""
    (member, first), *_ = found.items()
    rotaries = {i: x.rotary for i, x in found.items() if x.rotary}
    boxes = [box for x in found.values() for box in (x.weight, x.bias) if box]
    boxes += [box for x in rotaries.values() for _, box in x.factors]
    operands = [first.x.value, *dict.fromkeys(box.value for box in boxes)]

    def piece(box: Box, *wanted: Sequence[Axis]) -> Piece:
        return Piece(
            operands.index(box.value),
            box.shape,
            box.starts,
            numbered(box.layout),
            numbered(tuple(map(tuple, wanted))),
        )

    def columns(i: int) -> Layout:
        return roles.wanted[i][2], axes_of(rotaries[i].features) if i in rotaries else roles.wanted[i][3]

    whole = Box(first.x.value, first.x.value.shape, first.x.layout, (0,) * len(first.x.layout))
    return operands, Projection(
        len(operands),
        piece(whole, *roles.wanted[member][:2], axes_of(first.inner)),
        tuple(piece(x.weight, axes_of(x.inner), *columns(i)) for i, x in found.items()),
        tuple(x.bias and piece(x.bias, *columns(i)) for i, x in found.items()),
        tuple(at for at, x in enumerate(found.values()) if x.is_centred),
        tuple(
            (scale, piece(box, *roles.wanted[i][:2], x.features[0], (), x.features[2]))
            for i, x in rotaries.items()
            for scale, box in x.factors
        ),
    )


FUSION = Fusion(_find, _match, (FLASH, CUDNN))
