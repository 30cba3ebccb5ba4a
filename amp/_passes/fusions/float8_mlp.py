"""An MLP all of whose matmuls take FP8. If it is refused, they take FP8 one by one."""

from collections.abc import Sequence

from ...graph._ir import Node, Value
from ...graph._kernels.float8_mlp import FLOAT8_MLP
from ...graph._kernels.mlp_plan import Mlp, Part
from ...graph._sharding import most_devices
from ..matching.hidden import is_matmul
from ..matching.pattern import Context, Fusion, Match
from ..matching.projections import unrounded
from . import float8, mlp

_INCLUDED = ("float8", "with E4M3 operands and E5M2 gradients, in a float8-mlp")


def _match(found: Sequence[Node], context: Context) -> Match:
    float8.check_switched_on(context, "mlp")
    matmuls = [*filter(is_matmul, found)]
    for node in matmuls:
        float8.check_takes_float8(node, context, context.policy.float8_min_size)
    match = _in_float8(mlp.FUSION.match(found, context), len(matmuls), context)
    return match._replace(larger=match.larger and _in_float8(match.larger, len(matmuls), context))


def _in_float8(match: Match, matmuls: int, context: Context) -> Match:
    """With a row for each matmul, and with master weights where that spares them their copies in bf16."""
    settings, operands = match.settings, list(match.operands)
    assert isinstance(settings, Mlp)
    for parts in (settings.weights, (settings.second,)):
        masters = {part.position: _master(operands[part.position], part, context) for part in parts}
        if None not in masters.values():
            operands = [masters.get(i) or value for i, value in enumerate(operands)]
    return match._replace(operands=tuple(operands), includes=(_INCLUDED,) * matmuls)


def _master(weight: Value, part: Part, context: Context) -> Value | None:
    """Only a whole argument on one device. Any other would first be copied or gathered in fp32."""
    master = unrounded(weight, context)
    is_whole = not part.starts and part.given == part.wanted
    is_stored = master in context.index.graph.inputs and most_devices(master.aval) == 1
    return master if master is not weight and is_whole and is_stored else None


FUSION = Fusion(mlp.FUSION.find, _match, (FLOAT8_MLP,), is_wanted=float8.is_fused)
