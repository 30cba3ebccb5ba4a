"""Ops whose derivative jumps, such as relu, and choices, such as top-k.

Rounding moves a few elements across each kink. The value hardly changes, but their gradient changes
entirely: one element in 400 is an error of 5%. That is no fault, so the flips are counted and allowed for.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ..graph._ir import Constant, Graph, Node, Origin
from ..graph._lower import run_node
from ..lists import family_of

_SLOPED = frozenset(
    """relu leaky_relu prelu abs max min clamp reduce_max reduce_min reduce_window_max reduce_window_min
    max_pool2d""".split()  # noqa: SIM905
)
_CHOICES = frozenset({"lt", "le", "gt", "ge", "argmax", "argmin", "top_k", "approx_top_k"})


def find_kinks(graph: Graph) -> dict[Origin, Node]:
    return {node.origin: node for node in _kinks(graph)}


def _kinks(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if node.derivative is not None:
            # A rule over a body that computes, as in softplus, is smooth whatever its body compares.
            ops = {inner.op for inner in node.bodies[0].walk()}
            if ops & _SLOPED and all(family_of(op).list == "clear" for op in ops) and _moving(node):
                yield node
        elif node.op in _SLOPED or node.op in _CHOICES:
            if _moving(node):
                yield node
        else:
            for body in node.bodies:
                yield from _kinks(body)


def _moving(node: Node) -> list[int]:
    return [i for i, v in enumerate(node.inputs) if v.castable and v.shape and not isinstance(v, Constant)]


def is_choice(node: Node) -> bool:
    return node.op in _CHOICES


def side_taken(node: Node, operands: list[Any], results: list[Any]) -> Any:
    """An array that changes only where an element changes sides: the choice itself, or the slope."""
    if is_choice(node):
        return results[-1]
    i = max(_moving(node), key=lambda i: jnp.size(operands[i]))
    result, pull = jax.vjp(lambda x: run_node(node, [*operands[:i], x, *operands[i + 1 :]])[0], operands[i])
    return pull(jnp.ones_like(result))[0]
