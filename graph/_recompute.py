"""Telling JAX what to recompute in the backward pass."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ._ir import CAST, HALF_TYPES, Constant, Graph, Node, Value
from ._op import OpCall

# Primitives that XLA fuses into the kernel that reads their result.
CHEAP = frozenset(
    """add add_any sub mul div neg abs sign max min clamp select_n square integer_pow pow sqrt rsqrt exp exp2
    expm1 log log1p tanh logistic erf erfc one_minus_square eq ne lt le gt ge and or not is_finite iota copy
    convert_element_type stop_gradient broadcast_in_dim reshape transpose squeeze slice split concatenate pad
    pvary""".split()  # noqa: SIM905
)


def steps_of(graph: Graph) -> list[Node | Graph]:
    """A graph's schedule, with each region as a graph of the values that cross its border."""
    reads = Counter(value for node in graph.nodes for value in node.inputs) + Counter(graph.outputs)
    # A node may be repeated in later regions. Only its first run gives its results to others.
    defined = {value for step in graph.schedule or () if isinstance(step, Node) for value in step.outputs}

    def region(nodes: tuple[Node, ...]) -> Graph:
        inside = Counter(value for node in nodes for value in node.inputs)
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        inputs: Any = tuple(
            value for value in inside if value not in made and not isinstance(value, Constant)
        )
        outputs = tuple(value for value in made if reads[value] > inside[value] and value not in defined)
        defined.update(made)
        return Graph(inputs, tuple(_with_pinned_biases(nodes)), outputs)

    return [region(step) if isinstance(step, tuple) else step for step in graph.schedule or graph.nodes]


def _with_pinned_biases(nodes: tuple[Node, ...]) -> Iterator[Node]:
    """The gradient of a half bias sum is rounded for the product and widened again for the bias. XLA cancels
    that pair and then stores the gradient in fp32, unless half arithmetic stands between the two."""
    biases = {node.outputs[0] for node in nodes if node.op == CAST and "shape" in node.attrs}
    for node in nodes:
        adds_bias = node.op == "bias_add" or (node.op == "add" and not biases.isdisjoint(node.inputs))
        if adds_bias and node.outputs[0].dtype in HALF_TYPES:
            unpinned = Value(node.outputs[0].aval)
            yield replace(node, outputs=(unpinned,))
            yield Node("mul", (unpinned,), node.outputs, origin=node.origin, call=_TIMES_ONE)
        else:
            yield node


def _times_one(x: Any) -> Any:
    return x * jax.lax.optimization_barrier(jnp.ones((), x.dtype))


_TIMES_ONE = OpCall("mul", _times_one, 1, (True,), (), None)


def _is_saved(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name not in CHEAP


def recomputing(fn: Callable[..., Any], *, barrier: bool = True) -> Callable[..., Any]:
    """`fn`, whose backward pass keeps its operands and sums, and recomputes the cheap rest.

    Without the barrier, XLA is free to merge the recomputation with the forward pass.
    """
    return jax.checkpoint(fn, policy=_is_saved, prevent_cse=barrier)
