"""Making a graph node by node."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ._ir import CAST, Constant, Decision, Graph, Input, Node, Origin, Value


class GraphBuilder:
    """Collects inputs and nodes. `amp.graph.record` adds the nodes of any JAX function."""

    def __init__(self) -> None:
        self._inputs: list[Input] = []
        self._nodes: list[Node] = []

    def input(self, like: Any, name: str = "", *, initializer: str | None = None) -> Input:
        """Add an argument typed like an array, a `jax.ShapeDtypeStruct` or a JAX abstract value."""
        aval = like if isinstance(like, jax.core.AbstractValue) else jax.typeof(like)
        self._inputs.append(Input(aval, name, initializer))
        return self._inputs[-1]

    def add(self, node: Node) -> tuple[Value, ...]:
        """Append a node whose inputs belong to this builder, and return its outputs."""
        self._nodes.append(node)
        return node.outputs

    def cast(
        self,
        value: Value,
        dtype: Any,
        *,
        shape: Sequence[int] | None = None,
        sharding: Any = None,
        origin: Origin | None = None,
        reason: str = "",
    ) -> Value:
        """`value` as `dtype`. With `shape`, it is broadcast first, so its gradient sums before the cast.

        `sharding` says how that broadcast is split among devices.
        """
        dtype = np.dtype(dtype)
        if value.dtype == dtype:
            return value
        aval = value.aval_as(dtype)
        if isinstance(value, Constant) and value.known and not value.shape:
            return Constant(aval, np.asarray(value.data).astype(dtype))
        attrs = {} if shape is None or tuple(shape) == value.shape else {"shape": tuple(shape)}
        if attrs:
            aval = jax.core.ShapedArray(
                attrs["shape"], dtype, sharding=sharding, manual_axis_type=aval.manual_axis_type
            )
        decision = Decision((value.dtype,), (dtype,), reason) if reason else None
        return self.add(Node(CAST, (value,), (Value(aval),), attrs, origin or Origin(), decision=decision))[0]

    def copy(self, node: Node, inputs: Sequence[Value], **changes: Any) -> tuple[Value, ...]:
        """Append `node` with other inputs."""
        return self.add(replace(node, inputs=tuple(inputs), **changes))

    def build(self, *outputs: Value) -> Graph:
        """The graph of all that was added, which returns `outputs`."""
        return Graph(tuple(self._inputs), tuple(self._nodes), outputs)
