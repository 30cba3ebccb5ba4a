"""Reading a stored array that has a companion: FP8 with its scales, or a head without its shared part.

The two travel side by side through loops, slices and lookups, and are put together right where they are
read. Done any earlier, that would write the whole array out again. A matmul even takes the stored numbers
alone, and its result gets the companion: XLA folds a conversion into a matmul's loads, but no arithmetic.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...graph import _compat
from ...graph._builder import GraphBuilder
from ...graph._ir import FLOAT32, Decision, Graph, Input, Node, Value, dtypes_of
from ...graph._products import dot_dimensions
from ...graph._wiring import body_positions, carries
from ...lists._lists import PARTS
from ..companions import takes_companions, with_companions
from ..job import Job, Stored
from ..moves import LOOKUPS, is_move, reshaped_from
from ..outcome import Outcome
from .centring import centred_as_stored, rounds
from .rules import recorded
from .stacks import with_whole_stacks

# It holds every FP8 number times any power of two, so scaling loses nothing.
_SCALED_IN = np.dtype(jnp.bfloat16)
_KEEP_SHAPE = frozenset({"copy", "name", "stop_gradient", "sharding_constraint"})
_FOLLOWED = PARTS | LOOKUPS | _KEEP_SHAPE | {"transpose", "squeeze", "pvary"}
_FOLLOWS = "it moves the companion of a stored array"

# For a value that still lacks its companion, the companion and how its array was stored.
Packed = dict[Value, tuple[Value, Stored]]


def is_followed(node: Node) -> bool:
    """Whether a companion can take the same move."""
    if not is_move(node):
        return False
    # On an explicit mesh, the companion's reshape would need a sharding of its own.
    reshapes = reshaped_from(node) is not None and not any(node.inputs[0].aval.sharding.spec)
    return reshapes or node.op in _FOLLOWED


def unpack(graph: Graph, job: Job) -> tuple[Graph, list[Outcome]]:
    """The decided graph with each companion as an input after its array."""
    packed: Packed = {}
    inputs: list[Input] = []
    for value in graph.inputs:
        inputs.append(value)
        stored = (job.calling.stored or {}).get(value)
        if stored and (aval := stored.scale or stored.shared_part):
            inputs.append(Input(aval, f"{value.name}/{'scale' if stored.scale else 'shared_part'}"))
            packed[value] = inputs[-1], stored
    outcomes: list[Outcome] = []
    return replace(_unpacked(graph, packed, outcomes), inputs=tuple(inputs)) if packed else graph, outcomes


def _unpacked(graph: Graph, packed: Packed, outcomes: list[Outcome]) -> Graph:
    builder = GraphBuilder()

    def whole(value: Value, reader: Node | None) -> Value:
        return _put_together(builder, value, *packed[value], reader) if value in packed else value

    for node in graph.nodes:
        if packed.keys().isdisjoint(node.inputs):
            builder.add(node)
        elif takes_companions(node):
            if node.op == "scan":
                node = with_whole_stacks(
                    builder, node, [v for v in node.inputs if v in packed and packed[v][1].scale]
                )
            carried = {value for _, value in carries(node)}
            entering: dict[Value, int] = {
                inner: i
                for body, positions in zip(node.bodies, body_positions(node), strict=True)
                for i, inner in zip(positions, body.inputs, strict=True)
                if node.inputs[i] in packed and inner not in carried
            }
            operands = [v if i in entering.values() else whole(v, node) for i, v in enumerate(node.inputs)]
            builder.add(_entered(builder, replace(node, inputs=tuple(operands)), entering, packed, outcomes))
        elif is_followed(node):
            _follow(builder, node, packed)
        elif centred := _as_head(node, packed):
            nodes, outcome = centred
            outcomes.append(outcome)
            for part in nodes:
                builder.add(part)
        elif (side := _scaled_side(node, packed)) is not None:
            _scale_result(builder, node, side, packed[node.inputs[side]][0])
        else:
            builder.copy(node, [whole(value, node) for value in node.inputs])
    outputs = tuple(whole(value, None) for value in graph.outputs)
    return Graph(graph.inputs, builder.build().nodes, outputs)


def _as_head(node: Node, packed: Packed) -> tuple[tuple[Node, ...], Outcome] | None:
    side, *others = (i for i, value in enumerate(node.inputs) if value in packed)
    companion, stored = packed[node.inputs[side]]
    return centred_as_stored(node, side, companion) if stored.shared_part and not others else None


def _scaled_side(node: Node, packed: Packed) -> int | None:
    """The FP8 operand of a matmul, if each of its scales serves a whole sum."""
    side, *others = (i for i, value in enumerate(node.inputs) if value in packed)
    scale, stored = packed[node.inputs[side]]
    dimensions = dot_dimensions(node) if stored.scale and rounds(node) and not others else None
    return side if dimensions and all(scale.shape[axis] == 1 for axis in dimensions[0][side]) else None


def _scale_result(builder: GraphBuilder, node: Node, side: int, scale: Value) -> None:
    dimensions, result = dot_dimensions(node), node.outputs[0]
    assert dimensions is not None and node.decision is not None
    summed, batch = dimensions[0][side], dimensions[1][side]
    free = [axis for axis in range(len(scale.shape)) if axis not in (*summed, *batch)]
    # A result has the batch axes, then the left operand's own, and then the right one's.
    first = len(batch) + (0 if side else len(free))
    others = range(first, first + len(result.shape) - len(batch) - len(free))

    def arranged(scale: Array) -> Array:
        kept = scale.transpose(*summed, *batch, *free).squeeze(tuple(range(len(summed))))
        spread, sharding = lax.expand_dims(kept, others), result.aval.sharding
        if not sharding.mesh.explicit_axes:
            return spread
        spec = (
            names if length > 1 else None for names, length in zip(sharding.spec, spread.shape, strict=True)
        )
        placed: Array = jax.sharding.reshard(spread, sharding.update(spec=jax.P(*spec)))
        return placed

    (factor,) = recorded(builder, node, _FOLLOWS, arranged, scale)
    (product,) = builder.copy(node, node.inputs, outputs=(Value(result.aval),))
    builder.add(_joining(lax.mul_p, product, factor, result, node.decision.results[0], node))


def _entered(
    builder: GraphBuilder, node: Node, entering: Mapping[Value, int], packed: Packed, outcomes: list[Outcome]
) -> Node:
    """A loop or a branch that takes the arrays at these positions as they are stored."""
    assert node.decision is not None
    companions: dict[Value, Value] = {}
    dtypes = list(node.decision.operands)
    for inner, i in entering.items():
        outer = node.inputs[i]
        companion, stored = packed[outer]
        aval = companion.aval
        if len(inner.shape) < len(outer.shape):  # A scan takes a slice of each on every trip.
            (companion,) = recorded(builder, node, _FOLLOWS, lambda c, v=outer: _spread(c, v, [0]), companion)
            aval = _compat.without_leading_axis(companion.aval)
        companions |= {outer: companion, inner: Input(aval)}
        packed[inner], dtypes[i] = (companions[inner], stored), stored.dtype
    bodies = [_unpacked(body, packed, outcomes) for body in node.bodies]
    node = replace(node, decision=node.decision._replace(operands=tuple(dtypes)))
    return with_companions(node, bodies, companions)


def _follow(builder: GraphBuilder, node: Node, packed: Packed) -> None:
    """Move the stored numbers, and their companion with them."""
    array, *indices = node.inputs
    companion, stored = packed[array]
    dtypes = (stored.dtype, *dtypes_of(indices)), (stored.dtype,) * len(node.outputs)
    builder.add(replace(node, decision=Decision(*dtypes, "it moves an array as it is stored")))

    def move(small: Array, *fixed: Array) -> list[Array]:
        if (sources := reshaped_from(node)) is not None:
            return [_reshaped(small, array, node.outputs[0], sources)]
        cut, attrs = _cut_axes(node), dict(node.attrs)
        small = _spread(small, array, cut)
        for name in {"limit_indices", "slice_sizes"} & attrs.keys():
            attrs[name] = tuple(n if axis in cut else small.shape[axis] for axis, n in enumerate(attrs[name]))
        return (
            [node.call(small, *fixed)] if node.call else _compat.bind(node.primitive, attrs, [small, *fixed])
        )

    moved = (
        [companion]
        if node.op in _KEEP_SHAPE
        else recorded(builder, node, _FOLLOWS, move, companion, *indices)
    )
    packed.update((value, (new, stored)) for value, new in zip(node.outputs, moved, strict=True))


def _reshaped(companion: Array, before: Value, after: Value, sources: Sequence[set[int]]) -> Array:
    """It stays of length 1 on each axis that the reshape does not mix with one along which it varies."""
    varying = {axis for axis, length in enumerate(companion.shape) if length > 1}
    for _ in sources:
        varying = varying.union(*(own for own in sources if own & varying))
    shape = [length if own & varying else 1 for length, own in zip(after.shape, sources, strict=True)]
    return _spread(companion, before, sorted(varying)).reshape(shape)


def _cut_axes(node: Node) -> Sequence[int]:
    """Those along which a move takes a part. The companion must be as long as the array on them."""
    shape = node.inputs[0].shape
    if node.op == "gather":
        numbers, sizes = node.attrs["dimension_numbers"], node.attrs["slice_sizes"]
        indexed = (*numbers.start_index_map, *numbers.operand_batching_dims)
        return [axis for axis, length in enumerate(shape) if axis in indexed or sizes[axis] != length]
    if node.op in ("slice", "dynamic_slice"):
        return [axis for axis, length in enumerate(shape) if node.outputs[0].shape[axis] != length]
    if node.op in ("split", "unstack"):
        return [node.attrs["axis"]]
    return [0] if node.op == "embedding" else []


def _spread(companion: Array, array: Value, axes: Sequence[int]) -> Array:
    return jnp.broadcast_to(
        companion, [array.shape[axis] if axis in axes else n for axis, n in enumerate(companion.shape)]
    )


def _put_together(
    builder: GraphBuilder, array: Value, companion: Value, stored: Stored, reader: Node | None
) -> Value:
    """The array's numbers, typed as they were traced."""
    primitive, dtype = (lax.mul_p, _SCALED_IN) if stored.scale else (lax.add_p, FLOAT32)
    return builder.add(_joining(primitive, array, companion, Value(array.aval), dtype, reader))[0]


def _joining(
    primitive: Any, array: Value, companion: Value, result: Value, dtype: Any, at: Node | None
) -> Node:
    scales = primitive is lax.mul_p
    reason = "it scales an FP8 weight's channels" if scales else "it adds what a head's classes share"
    node = Node(
        primitive.name,
        (array, companion),
        (result,),
        _compat.binary_params(primitive),
        primitive=primitive,
        decision=Decision((dtype, dtype), (dtype,), reason),
    )
    return replace(node, origin=replace(at.origin)) if at else node
