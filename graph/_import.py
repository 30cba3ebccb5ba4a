"""From JAX to the IR."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from . import _compat
from ._builder import GraphBuilder
from ._ir import Constant, Derivative, Graph, Node, Origin, Value, is_inexact
from ._op import NAME_PREFIX, call_traced_as
from ._source import is_user_file
from ._varied import of_varied, select


def record(
    builder: GraphBuilder, fn: Callable[..., Any], *values: Value, origin: Origin | None = None
) -> tuple[Value, ...]:
    """Add the nodes of `fn(*values)` to `builder`, and return the leaves of its result.

    With an `origin`, the nodes take its scope and source line.
    """
    closed = _compat.trace(fn, [value.aval for value in values])
    return splice(builder, closed, values, origin or Origin(), own_lines=origin is None)


def splice(
    builder: GraphBuilder,
    closed: Any,
    operands: Sequence[Value],
    outer: Origin,
    *,
    own_lines: bool = True,
    captured: Mapping[int, Value] | None = None,
) -> tuple[Value, ...]:
    """Add a jaxpr's equations to `builder`. `captured` gives values for its constants, by `id`."""
    jaxpr, consts = _compat.open_up(closed)
    captured = captured or {}
    values: dict[Any, Value] = dict(zip(jaxpr.invars, operands, strict=True))
    for var, data in zip(jaxpr.constvars, consts, strict=True):
        values[var] = captured.get(id(data)) or Constant(var.aval, data)

    def read(atom: Any) -> Value:
        return Constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        origin = _origin(eqn, outer, own_lines)
        results = _add_equation(builder, eqn, tuple(map(read, eqn.invars)), origin, captured)
        values.update(zip(eqn.outvars, results, strict=True))
    return tuple(map(read, jaxpr.outvars))


def _origin(eqn: Any, outer: Origin, own_lines: bool) -> Origin:
    stack = eqn.source_info.name_stack
    return Origin(
        scope=outer.scope + _compat.scope_names(stack),
        within=outer.within,
        traceback=eqn.source_info.traceback if own_lines else outer.traceback,
        name_stack=stack if outer.name_stack is None else outer.name_stack + stack,
        context=eqn.ctx,
    )


def _add_equation(
    builder: GraphBuilder, eqn: Any, inputs: tuple[Value, ...], origin: Origin, captured: Mapping[int, Value]
) -> tuple[Value, ...]:
    name, params = _compat.read_as(eqn)
    outputs = tuple(Value(var.aval) for var in eqn.outvars)
    call = call_traced_as(eqn.params["jaxpr"]) if name == "jit" else None
    if call is not None:
        return builder.add(Node(call.name, inputs, outputs, dict(call.attrs), origin, call=call))

    body = _compat.inlinable_body(eqn)
    if body is not None:
        within = (*origin.within, eqn.params.get("name", name).removeprefix(NAME_PREFIX))
        inside = Origin(origin.scope, within, origin.traceback, origin.name_stack)
        return splice(builder, body, inputs, inside, own_lines=_has_own_lines(body), captured=captured)

    # JAX keeps a body's name stack relative to its equation, so only `scope` is joined.
    inside = Origin(origin.scope, origin.within, origin.traceback, source_info_util.new_name_stack())
    bodies = tuple(graph_of(b, inside, _has_own_lines(b)) for b in _compat.bodies(name, params))
    derivative = _derivative(eqn, inputs, outputs, inside) if name in _RULES else None
    node = Node(name, inputs, outputs, params, origin, eqn.primitive, None, bodies, derivative)
    return builder.add(replace(node, has_effects=True) if _compat.has_effects(eqn) else node)


def _has_own_lines(jaxpr: Any) -> bool:
    """JAX caches the traces of library functions, whose tracebacks then point at an earlier caller."""
    return is_user_file(_compat.definition_file(jaxpr))


def graph_of(closed: Any, outer: Origin, own_lines: bool) -> Graph:
    builder = GraphBuilder()
    inputs = [builder.input(var.aval) for var in _compat.open_up(closed)[0].invars]
    return builder.build(*splice(builder, closed, inputs, outer, own_lines=own_lines))


def _derivative(eqn: Any, inputs: Sequence[Value], outputs: Sequence[Value], inside: Origin) -> Derivative:
    """Get at the user's rule by differentiating the equation, which needs none of JAX's rule thunks."""
    primitive, params, context = eqn.primitive, eqn.params, eqn.ctx
    avals = [value.aval for value in inputs]
    inexact = [is_inexact(value) for value in outputs]
    own_lines = _has_own_lines(params["call_jaxpr"])  # Who wrote the function wrote its rules.

    @functools.cache
    def derivative(varied: tuple[bool, ...]) -> tuple[Graph, ...]:
        def run(*operands: Any) -> tuple[list[Any], list[Any]]:
            results = _compat.bind(primitive, params, operands)
            return select(results, inexact), results

        with context.manager:
            jaxprs = _RULES[primitive.name](run, avals, varied, select(outputs, inexact))
        return tuple(graph_of(jaxpr, inside, own_lines) for jaxpr in jaxprs)

    return derivative


def _trace_jvp(
    run: Callable[..., Any], avals: list[Any], varied: tuple[bool, ...], _: list[Value]
) -> list[Any]:
    def jvp(*arguments: Any) -> list[Any]:
        operands, tangents = arguments[: len(avals)], arguments[len(avals) :]
        moving = tuple(select(operands, varied))
        _, result_tangents, results = jax.jvp(
            of_varied(run, operands, varied), moving, tangents, has_aux=True
        )
        return [*results, *result_tangents]

    return [_compat.trace(jvp, avals + [aval.to_tangent_aval() for aval in select(avals, varied)])]


def _trace_vjp(
    run: Callable[..., Any], avals: list[Any], varied: tuple[bool, ...], inexact_results: list[Value]
) -> list[Any]:
    layout: list[Any] = []

    def forward(*operands: Any) -> list[Any]:
        _, pullback, results = jax.vjp(
            of_varied(run, operands, varied), *select(operands, varied), has_aux=True
        )
        leaves, tree = jax.tree.flatten(pullback)
        residuals = [leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray | jax.Ref)]
        traced = {id(leaf) for leaf in residuals}
        layout.append((tree, [None if id(x) in traced else x for x in leaves], [*map(jax.typeof, residuals)]))
        return [*results, *residuals]

    forward_jaxpr = _compat.trace(forward, avals)
    tree, static_leaves, residual_avals = layout[0]

    def backward(*arguments: Any) -> Any:
        given = iter(arguments)
        pullback = tree.unflatten([next(given) if leaf is None else leaf for leaf in static_leaves])
        return pullback(list(given))

    cotangent_avals = [value.aval.to_ct_aval() for value in inexact_results]
    return [forward_jaxpr, _compat.trace(backward, residual_avals + cotangent_avals)]


_RULES = {"custom_jvp_call": _trace_jvp, "custom_vjp_call": _trace_vjp}
