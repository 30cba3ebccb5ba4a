"""An MLP all of whose matmuls take FP8. If it is refused, they take FP8 one by one."""

from collections.abc import Sequence

from ...graph._ir import Node
from ...graph._kernels.float8_mlp import FLOAT8_MLP
from ..matching.hidden import is_matmul
from ..matching.pattern import Context, Fusion, Match
from . import float8, mlp

_INCLUDED = ("float8", "with E4M3 operands and E5M2 gradients, in a float8-mlp")


def _match(found: Sequence[Node], context: Context) -> Match:
    float8.check_switched_on(context, "mlp")
    matmuls = [*filter(is_matmul, found)]
    for node in matmuls:
        float8.check_takes_float8(node, context, context.policy.float8_min_size)
    match, includes = mlp.FUSION.match(found, context), (_INCLUDED,) * len(matmuls)
    return match._replace(includes=includes, larger=match.larger and match.larger._replace(includes=includes))


FUSION = Fusion(mlp.FUSION.find, _match, (FLOAT8_MLP,), is_wanted=float8.is_fused)
