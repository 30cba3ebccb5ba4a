"""Round a language model's output head around its mean.

Trained heads give every class nearly the same weight for a few very large features. Rounding those weights
gives each class a fixed error: on GPT-2 in bf16, 2.5% of perplexity. With m the mean over the classes,
`x @ w = x @ (w - m) + x . m`, and only the small remainder is rounded.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...graph._builder import GraphBuilder
from ...graph._import import record
from ...graph._ir import FLOAT32, Graph, Node, Value
from ...graph._products import asks_for_precision, dot_dimensions
from ...graph._wide import with_result_sharding
from ..uses import CENTRING, is_product, is_short
from ..wishes import Wishes
from .edits import Changes, Fusion

_FEWEST_CLASSES = 1024


def centre_heads(graph: Graph, wishes: Wishes) -> tuple[Changes, list[Fusion]]:
    """For the products of the outermost graph that no later product depends on."""
    changes: Changes = {}
    before_product: set[Value] = set()
    for node in reversed(graph.nodes):
        followed = not before_product.isdisjoint(node.outputs)
        if followed or any(map(is_product, (node, *(part for body in node.bodies for part in body.walk())))):
            before_product.update(node.inputs)
        left_alone = node.origin in wishes and wishes[node.origin].kind in ("deny", "keep")
        if not (followed or left_alone) and (axis := _class_axis(node)) is not None:
            changes[node] = _centred(node, axis)
    detail = "the head's weights are rounded around their mean over the classes"
    return changes, [Fusion("centring", node.origin, True, detail) for node in changes]


def _class_axis(node: Node) -> int | None:
    """The axis of the right operand, if that is a matrix of many classes."""
    dimensions = dot_dimensions(node)
    if dimensions is None or node.decision is not None or asks_for_precision(node) or is_short(node):
        return None
    (contracted, batch), (x, weight) = dimensions, node.inputs
    plain = contracted[0] == (len(x.shape) - 1,) and not batch[0] and len(weight.shape) == 2
    if not plain or {value.dtype for value in (x, weight, *node.outputs)} != {FLOAT32}:
        return None
    axis = 1 - contracted[1][0]
    many = isinstance(weight.shape[axis], int) and weight.shape[axis] >= _FEWEST_CLASSES
    return axis if many else None


def _centred(node: Node, axis: int) -> tuple[Node, ...]:
    builder, product = GraphBuilder(), Value(node.outputs[0].aval)
    x, weight = node.inputs
    origin = replace(node.origin, within=(*node.origin.within, CENTRING))
    sharding = product.aval.sharding
    by_row = sharding.update(spec=jax.P(*sharding.spec[:-1]))
    like_weight = sharding.update(spec=weight.aval.sharding.spec)
    shardings = (like_weight, by_row) if sharding.mesh.explicit_axes else None
    split = with_result_sharding(functools.partial(_split, axis=axis), shardings)
    centred, offset = record(builder, split, x, weight, origin=origin)
    builder.copy(node, (x, centred), outputs=(product,))
    record(builder, lax.add, product, offset, origin=node.origin)
    *nodes, last = builder.build().nodes
    return (*nodes, replace(last, outputs=node.outputs))


def _split(x: Array, weight: Array, *, axis: int) -> tuple[Array, Array]:
    fixed = lax.stop_gradient(weight)
    mean, power = (jnp.mean(part, axis, keepdims=True) for part in (fixed, jnp.square(fixed)))
    # A mean that a few large weights make would only add to the rounding of the others.
    mean = jnp.where(4 * jnp.square(mean) > power, mean, 0)
    return weight - mean, jnp.sum(x * lax.broadcast_to_rank(mean.ravel(), x.ndim), -1, keepdims=True)
