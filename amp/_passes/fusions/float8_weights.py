"""Matmuls of a few rows with weights that are stored in FP8. Those of one input share a launch."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from ...graph._ir import Graph, Node, Value
from ...graph._kernels.thin import MOST_ROWS, THIN, Result, Thin, is_aligned
from ...graph._products import asks_for_precision, contraction, dot_dimensions, least_size
from ..matching.pattern import Context, Fusion, Match, Mismatch
from ..matching.products import check_half, dimensions_of
from ..matching.projections import unrounded
from ..matching.rms import Normed, rms_normed
from ..matching.stored import StoredWeight, float8_source, stored_weight

# Each weight adds a branch to the kernel, and to the one before it.
_MOST_WEIGHTS = 4
_INCLUDED = ("layer-norm", "inside the matmuls of FP8 weights that read it")


class _Product(NamedTuple):
    node: Node
    x: Value
    order: tuple[int, ...]  # See `Thin`.
    stored: StoredWeight


class _Launch(NamedTuple):
    products: Sequence[_Product]
    ahead: Sequence[_Product]


def _weight_side(node: Node, context: Context) -> int | None:
    dimensions = dot_dimensions(node)
    if dimensions is None or dimensions[1][0] or not context.index.read_count(node.outputs[0]):
        return None
    for side in (1, 0):
        x = node.inputs[1 - side]
        if x.castable and float8_source(node.inputs[side], context.index):
            return side if least_size(x.size) <= MOST_ROWS * least_size(contraction(node)) else None
    return None


def _product(node: Node, context: Context) -> _Product:
    side = _weight_side(node, context)
    assert side is not None
    check_half(node)
    if asks_for_precision(node):
        raise Mismatch("it asks for its own precision")
    x, summed = node.inputs[1 - side], dimensions_of(node)[0]
    stored = stored_weight(node.inputs[side], summed[side], context.index)
    last = [summed[1 - side][summed[side].index(axis)] for axis in stored.summed]
    return _Product(node, x, (*(axis for axis in range(len(x.shape)) if axis not in last), *last), stored)


def _groups(body: Graph, context: Context) -> list[Sequence[_Product]]:
    """In order, the products that can share a launch."""
    groups: defaultdict[Hashable, list[_Product]] = defaultdict(list)
    for node in body.nodes:
        if _weight_side(node, context) is None or not all(value.is_static for value in node.inputs):
            continue
        try:
            product = _product(node, context)
        except Mismatch:
            continue
        if is_aligned(weight := product.stored.weight):
            x = unrounded(product.x, context), product.x.dtype, product.order
            groups[x, weight.inner, weight.transposed, product.stored.computed_place].append(product)
    parts = (
        all_[i : i + _MOST_WEIGHTS] for all_ in groups.values() for i in range(0, len(all_), _MOST_WEIGHTS)
    )
    return sorted(parts, key=lambda group: context.index.positions[group[0].node])


def _launches(context: Context) -> dict[Node, _Launch]:
    index, launches = context.index, dict[Node, _Launch]()
    for body in (index.graph, *(body for node in index.positions for body in node.bodies)):
        for group, later in itertools.pairwise([*_groups(body, context), ()]):
            # Another place in a stack may not be known yet.
            is_known = later and later[0].stored.computed_place in (None, group[0].stored.computed_place)
            launches |= dict.fromkeys((p.node for p in group), _Launch(group, later if is_known else ()))
    return launches


def _launch_of(node: Node, context: Context) -> _Launch | None:
    return context.constants.once(_launches, lambda: _launches(context)).get(node)


def _find(node: Node, context: Context) -> Sequence[Node] | None:
    if _weight_side(node, context) is None:
        return None
    launch = _launch_of(node, context)
    return [product.node for product in launch.products] if launch else (node,)


def _match(found: Sequence[Node], context: Context) -> Match:
    products, ahead = _launch_of(found[0], context) or _Launch([_product(found[0], context)], ())
    first = products[0]
    results = tuple(node.outputs[0] for node in found)
    settings = Thin(
        first.order,
        tuple(product.stored.weight for product in products),
        tuple(product.stored.weight for product in ahead),
        tuple(
            Result(y.shape, y.dtype, p.x is p.node.inputs[1]) for y, p in zip(results, products, strict=True)
        ),
    )
    arrays = [value for product in (*products, *ahead) for value in product.stored.operands]
    twins = tuple(dict.fromkeys(product.x for product in products if product.x is not first.x))
    larger = None
    if norm := _norm_of(first, context):
        operands, with_norm = (norm.data, *norm.gains, *arrays), settings._replace(rms=norm.rms)
        larger = Match(operands, results, with_norm, includes=(_INCLUDED,), costly=norm.sums)
    return Match((first.x, *arrays), results, settings, twins=twins, larger=larger)


def _norm_of(product: _Product, context: Context) -> Normed | None:
    """The kernel rounds the data before it is normalised, and only bf16 has the range for that."""
    x, is_allowed = product.x, "layer-norm" not in context.policy.unfused
    sums_a_row = product.order == tuple(range(len(x.shape))) and x.shape[-1] == product.stored.weight.inner
    return rms_normed(x, context) if is_allowed and sums_a_row and x.dtype == jnp.bfloat16 else None


FUSION = Fusion(_find, _match, (THIN,))
