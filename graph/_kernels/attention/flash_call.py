"""The flash kernels on whole arrays: `hopper/` on each GPU's shard, and plain JAX on other platforms.

A joint array is passed beside its members, as only XLA's partitioner knows which will be read: the joint
where a GPU has all the heads, and else that GPU's part of each member. Likewise a flag tells whether the
joint's gradient was written, or its members'. XLA sees a constant there, and drops the copies that nothing
reads.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._varied import gradients
from .. import hopper
from ..platforms import Exported
from ..terms import FLOAT, Term, evaluate
from .joint import parts_of
from .plan import SCORE, WEIGHT, Plan, drawing, positions
from .reference import attention, products
from .residuals import DELTA, LOG2_E, LOG_TOTAL, PEAK, drawn_masks, padded_length, residual_types
from .rotary import TABLES, rotated
from .shards import Like, on_shards
from .slopes import OF_SCORE, OF_WEIGHT, of_extra

# Its stand-in stores the scores, so this kernel is worth tying an exported function to Hopper.
EXPORTED = Exported.FOR_ONE_GPU
_DATA = (Like.QUERY, Like.KEY, Like.KEY)


class Inputs(NamedTuple):
    """In the kernels' layout."""

    plan: Plan
    query: Array
    key: Array
    value: Array
    values: Mapping[Term, Array]  # Of the extras.


def attend(inputs: Inputs, joint: Sequence[Array]) -> list[Array]:
    """The result, the statistics of its rows, and each mask that was drawn."""
    results = (Like.QUERY, *[Like.SCORES] * (1 + len(drawn_masks(inputs.plan))))
    return _run("attend", _attend, inputs, joint, [], [], results)


def pull_back(
    inputs: Inputs, joint: Sequence[Array], cotangent: Array, out: Array, *residuals: Array, exact_delta: bool
) -> list[Array]:
    """The gradients of the query, key and value, any joint's with its flag, and the statistics' four lines.

    If the plan `has_biases`, the three gradients' sums along the length follow: [batch, 1, heads, size].

    Delta is cheapest to take from the rounded result. A row of the scores' cotangents then does not quite sum
    to zero, which ruins the gradient of a slope or a temperature: that needs an `exact_delta`.
    """
    results = (*_DATA, *[Like.JOINT] * 2 * len(joint), Like.SCORES, *_DATA * inputs.plan.has_biases)
    return _run("pull_back", _pull_back, inputs, joint, [cotangent, out], residuals, results, exact_delta)


def by_score(
    inputs: Inputs, names: Sequence[Term], cotangent: Array, lines: Array, *drawn: Array
) -> list[Array]:
    """What each score adds to the gradients of some extras: [batch, heads, padded queries, padded keys]."""
    return _run(
        "by_score", _by_score, inputs, [], [cotangent], [lines, *drawn], [Like.SCORES] * len(names), names
    )


def _run(
    name: str,
    plain: Callable[..., list[Array]],
    inputs: Inputs,
    joint: Sequence[Array],
    like_query: Sequence[Array],
    like_scores: Sequence[Array],
    results: Sequence[Like],
    *settings: Any,
) -> list[Array]:
    """`plain`, or its `name` in `hopper`, of the inputs, the settings and the other arrays."""
    plan, names = inputs.plan, list(inputs.values)

    def native(given: Inputs, joint: Sequence[Array], *rest: Any) -> list[Array]:
        from . import hopper as kernels

        data = dict(enumerate(given[1:4]))
        has_all_heads = given.query.shape[2] == plan.shape(plan.scores)[1]
        parts = parts_of(plan, *joint) if joint and has_all_heads else {}
        query, key, value = (data | parts).values()
        call = kernels.Call(plan, query, key, value, given.values, hopper.INTERPRET)
        found: list[Any] = getattr(kernels, name)(call, *rest)
        if not (parts and Like.JOINT in results):
            return apart(found, joint)
        own = (jnp.zeros_like(x) if i in parts else found[i] for i, x in data.items())
        return [*own, found[min(parts)], jnp.ones(len(given.query), bool), *found[3:]]

    def stand_in(given: Inputs, joint: Sequence[Array], *rest: Any) -> list[Array]:
        return apart(plain(given, *rest), joint)

    def apart(found: list[Array], joint: Sequence[Array]) -> list[Array]:
        if Like.JOINT not in results:
            return found
        return [*found[:3], jnp.zeros_like(*joint), jnp.zeros(len(found[0]), bool), *found[3:]]

    def on_arrays(fn: Callable[..., list[Array]], *arrays: Array) -> Any:
        (query, key, value, *rest), count = arrays, len(names) + len(joint)
        given = Inputs(plan, query, key, value, dict(zip(names, rest, strict=False)))
        run = functools.partial(fn, given, rest[len(names) : count], *settings)
        return hopper.with_default_settings(run, *rest[count:])

    likes = (
        *_DATA,
        *[Like.SCORES] * len(names),
        *[Like.JOINT] * len(joint),
        *[Like.QUERY] * len(like_query),
        *[Like.SCORES] * len(like_scores),
    )
    run = on_shards(
        functools.partial(on_arrays, native), functools.partial(on_arrays, stand_in), likes, results, EXPORTED
    )
    return list(run(*inputs[1:4], *inputs.values.values(), *joint, *like_query, *like_scores))


def _values(inputs: Inputs) -> dict[Term, Array]:
    return {**inputs.values, **positions(inputs.query.shape[1], inputs.key.shape[1])}


def _attend(inputs: Inputs) -> list[Array]:
    """The plain functions draw dropout again wherever they need it, so this leaves its masks blank."""
    plan, query, key, value, _ = inputs
    out, peak, total = attention(plan, query, key, value, _values(inputs))
    statistics, *masks = (jnp.zeros(x.shape, x.dtype) for x in residual_types(plan, query, key))
    return [out, statistics.at[..., : query.shape[1]].set(jnp.stack([peak, jnp.log2(total)], 2)), *masks]


def _pull_back(
    inputs: Inputs, exact_delta: bool, cotangent: Array, out: Array, statistics: Array, *_: Array
) -> list[Array]:
    def result(query: Array, key: Array, value: Array) -> Array:
        return attention(inputs.plan, query, key, value, _values(inputs))[0]

    found = gradients(result, (inputs.query, inputs.key, inputs.value), [True] * 3, cotangent)
    for member in (0, 1) if TABLES in inputs.values else ():
        found[member] = rotated(found[member], inputs.values[TABLES], member, backwards=True).astype(
            out.dtype
        )
    delta = (out.astype(FLOAT) * cotangent.astype(FLOAT)).sum(3).mT
    if exact_delta:
        values, reaching = _weights(inputs, cotangent, statistics)
        delta = (values[WEIGHT] * reaching).sum(3)
    lines = jnp.concatenate([statistics, statistics], 2)
    sums = [x.sum(1, FLOAT, keepdims=True) for x in found if inputs.plan.has_biases]
    return [*found, lines.at[:, :, DELTA, : out.shape[1]].set(delta), *sums]


def _weights(inputs: Inputs, cotangent: Array, statistics: Array) -> tuple[dict[Term, Array], Array]:
    """What the plan's terms read, the softmax included, and the cotangent that reaches that."""
    plan, query, key, value, _ = inputs
    peak, log_total = (statistics[:, :, i, : query.shape[1], None] for i in (PEAK, LOG_TOTAL))
    values = _values(inputs) | {SCORE: products(query, key), OF_WEIGHT: products(cotangent, value)}
    values[WEIGHT] = jnp.exp2((evaluate(plan.score, values) - peak) * LOG2_E - log_total)
    return values, evaluate(drawing(plan.weight), values | {WEIGHT: values[OF_WEIGHT]})


def _by_score(
    inputs: Inputs, names: Sequence[Term], cotangent: Array, lines: Array, *_: Array
) -> list[Array]:
    plan, (values, reaching) = inputs.plan, _weights(inputs, cotangent, lines)
    shape = values[SCORE].shape
    values[OF_SCORE] = values[WEIGHT] * (reaching - lines[:, :, DELTA, : shape[2], None])
    widths = [(0, 0), (0, 0), *((0, padded_length(n) - n) for n in shape[2:])]
    terms = (drawing(of_extra(plan.score, plan.weight, name)) for name in names)
    return [jnp.pad(jnp.broadcast_to(evaluate(term, values), shape), widths) for term in terms]
