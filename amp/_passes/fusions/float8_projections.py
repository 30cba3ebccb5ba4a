"""Projections of one input, of which one takes FP8. Those beside it are then wide enough to gain too."""

from collections.abc import Sequence

from ...graph._ir import Node
from ...graph._kernels.projections import FLOAT8_JOINTS
from ...graph._sharding import most_devices
from ..matching.pattern import Context, Fusion, Match, Mismatch
from . import float8, projections

_INCLUDED = ("float8", "with E4M3 operands and E5M2 gradients, in one matmul with those beside it")
# So much narrower than `float8_min_size` may a member be. Narrower ones, as most adapters are, stay apart.
_NARROWEST = 4


def _find(node: Node, context: Context) -> Sequence[Node] | None:
    return projections.find(node, context, context.policy.float8_min_size // _NARROWEST)


def _match(found: Sequence[Node], context: Context) -> Match:
    float8.check_switched_on(context, "projections")
    widest = max(found, key=projections.columns_of)
    for node in found:
        float8.check_takes_float8(node, context, context.policy.float8_min_size if node is widest else 0)
    return projections.FUSION.match(found, context)._replace(includes=(_INCLUDED,) * len(found))


def rows_if_joined(products: Sequence[Node], context: Context) -> tuple[tuple[str, str], ...]:
    """For a fusion that would take just these products in place of this one: their rows, or none."""
    found, is_off = _find(products[0], context), "float8-projections" in context.policy.unfused
    if is_off or {*(found or ())} != {*products} or most_devices(products[0].inputs[0].aval) > 1:
        return ()
    try:
        return _match(products, context).includes
    except Mismatch:
        return ()


FUSION = Fusion(_find, _match, FLOAT8_JOINTS, is_wanted=float8.is_fused)
