"""A fast kernel that keeps every transformation of the plain formula that it stands for.

Kernels come with one reverse-mode rule and nothing else. Here they compute the value and the first
gradient, and the plain formula serves forward mode and higher orders.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Any]


def accelerated(plain: Function, fast: Function, *, stacks: bool = False) -> Callable[..., Array]:
    """`plain(*operands)`, one array, computed by `fast`.

    With `stacks`, `vmap` never reaches `fast`, which is given operands with extra leading axes.
    """

    def batchable(fn: Function, stacked: Function) -> Function:
        return _with_vmap_rule(fn, stacked) if stacks else fn

    value = batchable(fast, lambda *operands: value(*operands))

    def jvp(operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[Array, Array]:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        count, layout = len(operands), list[Any]()

        def vjp(fn: Function, given: Sequence[Any]) -> tuple[Any, Any]:
            return jax.vjp(*_of_moving(fn, given, moving))

        def forward(*given: Any) -> list[Any]:
            result, pullback = vjp(fast, given)
            leaves, tree = jax.tree.flatten(pullback)
            # Most residuals are an operand or the result, which must not be stored twice.
            known = [*given, result]
            known += [leaf for leaf in leaves if not any(leaf is x for x in known)]
            places = [next(i for i, x in enumerate(known) if x is leaf) for leaf in leaves]
            layout[:] = [tree, places, [jax.typeof(x) for x in known[count + 1 :]]]
            return known[count:]

        def blanks(leading: tuple[int, ...] = ()) -> list[Array]:
            return [jnp.zeros(leading + leaf.shape, leaf.dtype) for leaf in layout[2]]

        # Under vmap the kernel's residuals have other shapes, so the backward pass makes them again.
        def stacked_forward(*given: Any) -> list[Any]:
            result = vjp(fast, given)[0]
            return [result, *blanks(result.shape[: result.ndim - rank])]

        def backward(cotangent: Array, *known: Any) -> Any:
            return layout[0].unflatten(known[i] for i in layout[1])(cotangent)

        def backward_by(fn: Function) -> Function:
            return lambda cotangent, *known: vjp(fn, known[:count])[1](cotangent)

        def forward_mode(known: Sequence[Any], directions: Sequence[Any]) -> Any:
            fn, *points = _of_moving(plain, known[:count], moving)
            return jax.jvp(fn, tuple(points), tuple(directions))[1]

        rank = len(jax.eval_shape(plain, *operands).shape)
        forward_pass = batchable(forward, _stackable(stacked_forward))
        backward_pass = batchable(backward, _stackable(backward_by(fast)))
        result, *residuals = _differentiated_as(lambda *given: [plain(*given)], forward_pass)(*operands)
        tangent = _LINEAR.bind(
            *operands,
            result,
            *residuals,
            *(tangent for tangent, moves in zip(tangents, moving, strict=True) if moves),
            known=count + 1 + len(residuals),
            aval=jax.typeof(result).to_tangent_aval(),
            forward=forward_mode,
            backward=_differentiated_as(backward_by(plain), backward_pass),
        )
        return result, tangent

    function = jax.custom_jvp(lambda *operands: value(*operands))
    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _of_moving(fn: Function, operands: Sequence[Any], moving: Sequence[bool]) -> tuple[Any, ...]:
    """`fn` as a function of the moving operands alone, followed by those."""

    def partial(*given: Any) -> Any:
        rest = iter(given)
        return fn(*(next(rest) if moves else x for x, moves in zip(operands, moving, strict=True)))

    return partial, *(x for x, moves in zip(operands, moving, strict=True) if moves)


def _differentiated_as(plain: Function, fast: Function) -> Function:
    """`fast`, whose first results are those of `plain`. Any others are residuals, and have no derivative."""

    def jvp(operands: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        results, result_tangents = jax.jvp(plain, operands, tangents)
        residuals = fast(*map(jax.lax.stop_gradient, operands))[len(results) :]
        return [*results, *residuals], [*result_tangents, *map(zero_from_primal, residuals)]

    function = jax.custom_jvp(lambda *operands: list(fast(*operands)))
    function.defjvp(jvp)
    return function


def _with_vmap_rule(fn: Function, stacked: Function) -> Function:
    def rule(size: int, batched: Sequence[bool], *operands: Any) -> tuple[Any, Any]:
        results = stacked(
            *(x if b else jax.lax.broadcast(x, (size,)) for x, b in zip(operands, batched, strict=True))
        )
        return results, jax.tree.map(lambda _: True, results)

    function = jax.custom_batching.custom_vmap(fn)
    function.def_vmap(rule)
    return function


def _stackable(fn: Function) -> Function:
    return _with_vmap_rule(fn, lambda *operands: _stackable(fn)(*operands))


# A linear map with its own transpose. JAX's `linear_call` is one, but cannot be vmapped.
_LINEAR = Primitive("amp_linear")


def _apply(*operands: Any, known: int, forward: Function, **_: Any) -> Any:
    return forward(operands[:known], operands[known:])


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    fn, *points = _of_moving(functools.partial(_apply, **params), operands, moving)
    return jax.jvp(fn, tuple(points), tuple(t for t, moves in zip(tangents, moving, strict=True) if moves))


def _transpose(cotangent: Any, *operands: Any, known: int, backward: Function, **_: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    cotangents = zip(backward(cotangent, *operands[:known]), operands[known:], strict=True)
    return [None] * known + [ct if ad.is_undefined_primal(x) else None for ct, x in cotangents]


def _batch(
    operands: Sequence[Any],
    axes: Sequence[Any],
    *,
    known: int,
    aval: Any,
    forward: Function,
    backward: Function,
) -> tuple[Any, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    directions = [
        jax.lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[known:], axes[known:], strict=True)
    ]
    mapped = jax.vmap(lambda k, d: forward(k, d), (tuple(axes[:known]), 0))
    result = jax.make_jaxpr(mapped)(tuple(operands[:known]), tuple(directions)).out_avals[0]
    transposed = jax.vmap(backward, (0, *axes[:known]))
    tangent = _LINEAR.bind(
        *operands[:known], *directions, known=known, aval=result, forward=mapped, backward=transposed
    )
    return tangent, 0


_LINEAR.def_impl(_apply)
_LINEAR.def_abstract_eval(lambda *_, aval, **__: aval)
mlir.register_lowering(_LINEAR, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_LINEAR] = _jvp
ad.primitive_transposes[_LINEAR] = _transpose
batching.primitive_batchers[_LINEAR] = _batch
