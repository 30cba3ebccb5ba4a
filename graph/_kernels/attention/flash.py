"""Our own attention kernel, which takes any plan."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from jax import Array

from ..._device import Device
from ..._varied import gradients, select
from .. import hopper
from ..kernel import Call, Kernel
from ..split import is_partly_manual
from ..terms import FLOAT
from .blocks import can_hide
from .cudnn import CUDNN
from .flash_call import EXPORTED, Inputs, attend, pull_back
from .joint import arranged_joint, separated, wanted_apart, written_or
from .learned import of_extras
from .plan import KEY, QUERY, Plan, arranged_data, arranged_extras, as_given
from .projection import by_key_head, misfit, with_projection
from .rotary import TABLES
from .speed import cudnn_is_faster, decoding, plain_ops_are_faster

_WIDEST = 256


def _inputs(plan: Plan, operands: Sequence[Array]) -> tuple[Inputs, list[Array]]:
    """With the joint, if there is one."""
    apart = separated(plan, operands)
    query, key, value = arranged_data(plan, apart)
    # In a partly manual `shard_map` its presence would keep XLA from splitting both the batch and the heads.
    joint = [arranged_joint(plan, operands[0])] if plan.joint and not is_partly_manual() else []
    return Inputs(plan, query, key, value, arranged_extras(plan, apart)), joint


def _forward(plan: Plan, *operands: Array) -> list[Array]:
    out, *residuals = attend(*_inputs(plan, operands))
    return [as_given(plan, out), out, *residuals]


def _backward(
    plan: Plan,
    wanted: Sequence[bool],
    operands: Sequence[Array],
    residuals: Sequence[Array],
    cotangents: Sequence[Array],
    tables: Array | None = None,
) -> list[Array]:
    """The gradients that are wanted, and then those of the projections' biases, if there are any."""
    (inputs, joint), (out, _, *drawn) = _inputs(plan, operands), residuals
    (of_out,) = gradients(functools.partial(as_given, plan), [out], [True], cotangents[0])
    names = [
        extra.variable for extra in select(plan.extras, wanted_apart(plan, wanted)[3 : 3 + len(plan.extras)])
    ]
    learned = [name for name in names if name.dtype == FLOAT]
    given = inputs if tables is None else inputs._replace(values={**inputs.values, TABLES: tables})
    found = pull_back(given, joint, of_out, *residuals, exact_delta=bool(learned))
    lines, *sums = found[3 + 2 * len(joint) :]

    def arranged(*given: Array) -> list[Array]:
        (_, *data, extras), _ = _inputs(plan, given)
        return [*data, *(extras[name] for name in learned)]

    of_learned = of_extras(inputs, learned, of_out, lines, drawn)
    results = gradients(arranged, operands, wanted, [*found[:3], *of_learned])
    if joint and wanted[0]:
        results[0] = written_or(plan, found[3], found[4], results[0])
    if plan.joint and sums:
        results.append(by_key_head(plan, [sums[i].sum((0, 1)) for i in plan.joint.members]))
    return results


def _refuses(call: Call, device: Device) -> str | None:
    plan = call.settings
    (_, queries, _, head), (_, keys, _, value_head) = map(plan.shape, (plan.wanted.query, plan.wanted.value))
    if reason := hopper.refusal("flash", device, plan.score, plan.weight):
        return reason
    if head % 8 or value_head % 8 or head > _WIDEST:
        size = head if head % 8 or head > _WIDEST else value_head
        return f"the flash kernel needs a head size that is a multiple of 8, up to {_WIDEST}, not {size}"
    if value_head > -(-head // 64) * 64:
        return f"the flash kernel has no room for values of {value_head} beside queries of {head}"
    if min(queries, keys) < 2:
        return "the flash kernel needs two queries and two keys"
    if refusal := decoding(plan):
        return refusal
    if plain_ops_are_faster(plan):
        return "the flash kernel is slower than the plain ops on so many short sequences"
    bare = replace(plan, projection=None)
    if cudnn_is_faster(plan) and CUDNN.refuses(call._replace(settings=bare), device) is None:
        return "the flash kernel is slower on sequences this long"
    return misfit(plan)


def _mode(call: Call) -> str:
    plan = call.settings
    _, _, queries, keys = ({*group} for group in plan.scores)
    shapes = [{axis for group in extra.grouping for axis in group} for extra in plan.extras]
    dense = [bool(axes & queries and axes & keys) for axes in shapes]
    read = {
        "positions": bool({QUERY, KEY} & (plan.score.variables | plan.weight.variables)),
        "vectors": not all(dense),
        "a dense operand": any(dense),
    }
    does = {
        f"reading {' and '.join(name for name, found in read.items() if found)}": any(read.values()),
        "skipping hidden blocks": can_hide(plan),
        "drawing dropout": plan.draw is not None,
        "with a sink": plan.sink is not None,
    }
    mode = ", ".join(text for text, holds in does.items() if holds) or "with no mask"
    if plan.projection is None:
        return mode
    rotary = " and rotary positions" if plan.projection.rotary else ""
    return f"{mode}, after one {'FP8 ' * plan.projection.float8}matmul for its projections{rotary}"


_FORWARD, _BACKWARD = with_projection(_forward, _backward)
FLASH = Kernel(
    "flash",
    _mode,
    _FORWARD,
    _BACKWARD,
    _refuses,
    hopper.runs_here,
    results_only=functools.partial(_FORWARD, keeps=False),
    exported=EXPORTED,
)
