"""Getting summaries out of a computation, from inside its loops, branches and backward pass.

A tap is an identity primitive that marks an array. It survives differentiation, and `harvested` then runs
the traced program with a summary in place of each tap, carrying the summaries through the control flow.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from ..graph import _compat
from ..graph._builder import GraphBuilder
from ..graph._import import splice
from ..graph._ir import Graph, Node, Origin, Value
from ..graph._lower import evaluate, run_node, watching
from .stats import BUCKETS, Stats, Summary, folded, merged, nothing, summarise, trip_summary, unpack

# Arrays are padded to a multiple of this, so that all small ones can share a batch.
_SMALL = 4096
# A batch holds this part of a graph's tapped elements, which bounds both compile time and waiting memory.
_BATCHES = 64
_SMALLEST_BATCH = 1 << 21
# Fewer arrays than this are not worth copying into a batch.
_FEWEST = 12
_SALT_STEP = np.uint32(0x68E31DA5)

# The tap itself. Linear in its first operand; a second one is the value whose gradient the first is.
_TAP = Primitive("amp_tap")
_TAP.def_abstract_eval(lambda array, *primal, slot: array)
ad.primitive_transposes[_TAP] = lambda ct, _, *primal, slot: [
    ct if isinstance(ct, ad.Zero) else _TAP.bind(ct, *primal, slot=slot),
    *(None for _ in primal),
]
# An identity that puts a tap on its tangent.
_HOOK = Primitive("amp_hook")
_HOOK.def_abstract_eval(lambda array, *, slot, harm: array)
ad.defjvp(_HOOK, lambda tangent, array, *, slot, harm: _TAP.bind(tangent, *[array] * harm, slot=slot))


# An identity on the result of a while loop's test, which asks for the loop's trips.
_COUNT = Primitive("amp_count")
_COUNT.def_abstract_eval(lambda more, *, slot: more)
_NO_LIMIT = 2**32 - 1


class _Setup(NamedTuple):
    half: str
    limits: Mapping[Hashable, Any]  # By slot, the trips after which a counted loop is cut off.


def tap(array: Any, slot: Hashable, *primal: Any) -> Any:
    """Inside a derivative rule, JAX drops a tap unless the returned copy is used."""
    return _TAP.bind(array, *primal, slot=slot) if jnp.size(array) else array


def counting(loop: Node, slot: Hashable) -> Node:
    """A while loop whose trips are summarised in `slot`."""
    test, body = loop.bodies
    count = Node(_COUNT.name, test.outputs, (Value(test.outputs[0].aval),), {"slot": slot}, primitive=_COUNT)
    schedule = test.schedule and (*test.schedule, count)
    return replace(loop, bodies=(Graph(test.inputs, (*test.nodes, count), count.outputs, schedule), body))


def tap_gradient(array: Any, slot: Hashable, *, harm: bool) -> Any:
    """`array`, with a tap on the gradient that flows back through the returned copy."""
    return _HOOK.bind(array, slot=slot, harm=harm)


def harvested(
    fn: Callable[..., list[Any]], avals: Sequence[Any], half: str
) -> Callable[..., tuple[list[Any], dict[Any, Stats]]]:
    """`fn`, traced now and compiled as one program, which also returns the statistics of each slot.

    It takes `limits` by keyword: for the slots of counted loops, the most trips of one run.
    """
    closed = _compat.trace(fn, avals)
    builder = GraphBuilder()
    inputs = [builder.input(aval) for aval in avals]
    # As arguments, weights that the function closed over are neither copied nor folded by the compiler.
    jaxpr, constants = _compat.open_up(closed)
    captured = {id(x): builder.input(v.aval) for v, x in zip(jaxpr.constvars, constants, strict=True)}
    constants = jax.device_put(list({id(x): x for x in constants}.values()))
    graph = builder.build(*splice(builder, closed, inputs, Origin(), captured=captured))
    taps = list(_taps([graph]))
    slots, sizes = [node.attrs["slot"] for node in taps], list(map(_size, taps))
    counted = [node.attrs["slot"] for node in taps if node.primitive is _COUNT]

    def program(limits: list[Any], *arguments: Any) -> tuple[list[Any], Summary]:
        return _run(graph, arguments, np.uint32(0), _Setup(half, dict(zip(counted, limits, strict=True))))

    # Otherwise XLA may skip a rounding, and with it the fault.
    compiled = jax.jit(program, compiler_options={"xla_allow_excess_precision": False})

    def run(*arguments: Any, limits: Mapping[Hashable, int]) -> tuple[list[Any], dict[Any, Stats]]:
        most = [np.uint32(min(limits.get(slot, _NO_LIMIT), _NO_LIMIT)) for slot in counted]
        results, rows = compiled(most, *arguments, *constants)
        pairs = zip(slots, unpack(jax.device_get(rows), sizes), strict=True)
        return results, {slot: stats for slot, stats in pairs if stats.size}

    return run


def _size(tap: Node) -> int:
    return 1 if tap.primitive is _COUNT else math.prod(tap.inputs[0].shape)


def _length(size: int) -> int:
    """With its padding."""
    return size + -size % _SMALL


def _batches(graph: Graph) -> list[list[Node]]:
    """Taps that are summarised together, since compiling a reduction can take longer than running it."""
    batches: list[list[Node]] = []
    filling: dict[tuple[int, int], list[Node]] = {}
    lengths = {node: _length(_size(node)) for node in graph.nodes if node.primitive is _TAP}
    room = max(_SMALLEST_BATCH, sum(lengths.values()) // _BATCHES)
    for node, length in lengths.items():
        kind, most = (length, len(node.inputs)), room // length
        if kind not in filling or most < _FEWEST or len(filling[kind]) == most:
            filling[kind] = []
            batches.append(filling[kind])
        filling[kind].append(node)
    return batches


def _taps(graphs: Sequence[Graph]) -> Iterator[Node]:
    """In the order of the rows that `_run` returns."""
    for graph in graphs:
        for node in graph.nodes:
            yield from _taps_within(node)
        yield from itertools.chain(*_batches(graph))


def _taps_within(node: Node) -> Iterator[Node]:
    yield from _taps(node.bodies)
    yield from _counts(node)


def _counts(node: Node) -> list[Node]:
    return [part for part in node.bodies[0].nodes if part.primitive is _COUNT] if node.op == "while" else []


def _run(graph: Graph, arguments: Sequence[Any], salt: Any, setup: _Setup) -> tuple[list[Any], Summary]:
    """The graph's outputs, and a summary with one row for each tap."""
    blocks: list[Summary] = []
    tapped: dict[Node, list[Any]] = {}

    def watch(node: Node, operands: list[Any], _: Any) -> list[Any]:
        if node.primitive is _TAP:
            tapped[node] = operands
        if node.primitive in (_TAP, _HOOK, _COUNT):
            return operands[:1]
        if not any(_taps_within(node)):
            return run_node(node, operands)
        results, rows = _THROUGH.get(node.op, _inline)(node, operands, salt, setup)
        blocks.append(rows)
        return list(results)

    with watching(watch):
        outputs = evaluate(graph, *arguments)
    for batch in _batches(graph):
        sides = zip(*(tapped[node] for node in batch), strict=True)
        blocks.append(summarise(*map(_padded, sides), salt=salt, half=setup.half))
    return outputs, _joined(blocks)


def _padded(arrays: Sequence[Any]) -> Any:
    """[array, bucket, element] in fp32, filled up with zeros."""
    length = _length(jnp.size(arrays[0]))
    pieces = []
    for array in arrays:
        if any(jax.typeof(array).sharding.spec):
            array = jax.sharding.reshard(array, jax.P())
        pieces.append(lax.reshape(lax.convert_element_type(array, np.float32), (jnp.size(array),)))
        if missing := length - jnp.size(array):
            pieces.append(lax.full((missing,), 0, np.float32))
    flat = lax.concatenate(_varying(pieces), 0)
    if length == _SMALL:  # Interleaved, so that the few elements fill every bucket.
        return flat.reshape(len(arrays), -1, BUCKETS).swapaxes(1, 2)
    return lax.reshape(flat, (len(arrays), BUCKETS, length // BUCKETS))


def _joined(blocks: Sequence[Summary]) -> Summary:
    return Summary._make(lax.concatenate(x, 0) for x in zip(*blocks, strict=True)) if blocks else _empty([])


def _empty(graphs: Sequence[Graph]) -> Summary:
    return Summary._make(_varying(nothing(sum(1 for _ in _taps(graphs)))))


def _varying(tree: Any) -> Any:
    """Inside `shard_map`, every summary has one type: that of a value that differs between all devices."""
    axes = jax.sharding.get_abstract_mesh().manual_axes

    def vary(x: Any) -> Any:
        missing = tuple(axis for axis in axes if axis not in jax.typeof(x).manual_axis_type.varying)
        return lax.pcast(jnp.asarray(x), missing, to="varying") if missing else x

    return jax.tree.map(vary, tree) if axes else tree


def _first_salt(outer: Any) -> Any:
    """Each step of each loop gets its own signs, so that the steps' errors do not cancel."""
    return jnp.asarray(outer) * np.uint32(0x2C1B3C6D) + _SALT_STEP


def _inline(node: Node, operands: list[Any], salt: Any, setup: _Setup) -> tuple[Any, Summary]:
    """Nothing is differentiated any more, so a call means only its body."""
    if node.op == "remat2" and node.attrs["differentiated"] and node.attrs["prevent_cse"]:
        operands = lax.optimization_barrier(operands)  # Or XLA would keep what the user chose to recompute.
    return _run(node.bodies[0], operands, salt, setup)


def _scan(node: Node, operands: list[Any], salt: Any, setup: _Setup) -> tuple[Any, Summary]:
    fixed, carried = _compat.scan_counts(node.attrs)

    def step(state: Any, xs: Any) -> Any:
        carry, total, salt = state
        results, rows = _run(node.bodies[0], [*operands[:fixed], *carry, *xs], salt, setup)
        return (results[:carried], merged(total, rows), salt + _SALT_STEP), results[carried:]

    start = (operands[fixed : fixed + carried], tuple(_empty(node.bodies)), _first_salt(salt))
    options = {name: node.attrs[name] for name in ("length", "reverse")}
    (carry, total, _), ys = lax.scan(step, start, operands[fixed + carried :], **options)
    return [*carry, *ys], Summary._make(total)


def _while(node: Node, operands: list[Any], salt: Any, setup: _Setup) -> tuple[Any, Summary]:
    (test, body), tested = node.bodies, node.attrs["cond_nconsts"]
    fixed = tested + node.attrs["body_nconsts"]

    def with_test(carry: list[Any], of_tests: Any, of_steps: Any, salt: Any) -> Any:
        (more,), rows = _run(test, [*operands[:tested], *carry], salt, setup)
        return more, carry, merged(of_tests, rows), tuple(of_steps), salt + _SALT_STEP

    def step(counted: Any) -> Any:
        trips, of_elements, (more, carry, of_tests, of_steps, salt) = counted
        results, rows = _run(body, [*operands[tested:fixed], *carry], salt, setup)
        if more.ndim:  # Under `vmap`, the elements that have finished keep their values.
            wide = (lax.broadcast_in_dim(more, jnp.shape(x), range(more.ndim)) for x in carry)
            results = list(map(lax.select, wide, results, carry))
        state = with_test(results, of_tests, merged(of_steps, rows), salt)
        return trips + 1, of_elements + jnp.sum(more, dtype=np.uint32), state

    start = with_test(operands[fixed:], _empty([test]), _empty([body]), _first_salt(salt))
    counts, zero = _counts(node), jnp.zeros((), np.uint32)
    limit = setup.limits[counts[0].attrs["slot"]] if counts else np.uint32(_NO_LIMIT)
    trips, of_elements, (more, carry, *totals, _) = lax.while_loop(
        lambda counted: jnp.any(counted[2][0]) & (counted[0] < limit), step, (zero, _varying(zero), start)
    )
    if counts:
        totals.append(_varying(trip_summary(trips, of_elements, more.size, jnp.any(more))))
    return carry, _joined(totals)


def _cond(node: Node, operands: list[Any], salt: Any, setup: _Setup) -> tuple[Any, Summary]:
    def branch(i: int) -> Any:
        results, rows = _run(node.bodies[i], operands[1:], salt, setup)
        return results, _joined([_empty(node.bodies[:i]), rows, _empty(node.bodies[i + 1 :])])

    branches = [functools.partial(branch, i) for i in range(len(node.bodies))]
    if platforms := node.attrs.get("branches_platforms"):  # The other platforms' branches may not compile.
        pairs = zip(platforms, branches, strict=True)
        results, rows = lax.platform_dependent(
            **{p: run for names, run in pairs for p in names or ["default"]}
        )
    else:
        results, rows = lax.switch(operands[0], branches)
    return results, rows


def _shard_map(node: Node, operands: list[Any], salt: Any, setup: _Setup) -> tuple[Any, Summary]:
    def body(salt: Any, *shards: Any) -> Any:
        results, rows = _run(node.bodies[0], shards, salt, setup)
        return (*results, jax.tree.map(lambda x: x[None], _varying(rows)))

    specs = {
        "in_specs": (jax.P(), *node.attrs["in_specs"]),
        "out_specs": (*node.attrs["out_specs"], jax.P(tuple(sorted(node.attrs["newly_manual_axes"])))),
    }
    *results, stack = _compat.shard_map_like({**node.attrs, **specs}, body)(jnp.asarray(salt), *operands)
    return results, folded(stack)


_THROUGH = {"scan": _scan, "while": _while, "cond": _cond, "shard_map": _shard_map}
