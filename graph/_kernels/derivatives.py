"""Every JAX transformation for a kernel that has only a forward and a backward function.

The kernel computes the value and the first gradient. Forward mode and higher orders need more than it offers,
and use the body: the plain ops that it stands for.

`jax.custom_vjp` would forbid forward mode. So this is a `custom_jvp` whose tangent comes from one linear
primitive. Run as it stands, that primitive is the body's JVP. Transposed, which is how JAX makes a gradient,
it is the kernel's backward function.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._varied import Function, gradients, of_varied, select
from .twofold import differentiated_as


def with_derivatives(
    body: Function,
    forward: Function,
    backward: Function,
    results: int,
    alone: Function | None = None,
    aside: Collection[int] = (),
) -> Function:
    """`body(*operands)`, a list of so many `results`, computed by a kernel.

    `forward(*operands)` gives the results and then the residuals, and
    `backward(wanted, operands, residuals, cotangents)` gets a cotangent for each float result.
    Where nothing is differentiated, `alone(*operands)` gives the results in place of `forward`.
    The operands that are `aside` get no gradient and are not kept: the derivatives see zeros in their places.
    """

    def jvp(operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        count = len(operands)
        varied = tuple(not isinstance(t, SymbolicZero) and _is_float(t) for t in tangents)
        # A second derivative differentiates the kernel's own two functions, and gets the body's instead.
        outputs = differentiated_as(body, forward)(*operands)
        values, residuals = outputs[:results], outputs[results:]
        floats = list(map(_is_float, values))

        shapes = {i: operands[i].shape for i in aside}
        kept = [np.zeros((), x.dtype) if i in aside else x for i, x in enumerate(operands)]

        def whole(given: Sequence[Any]) -> list[Any]:
            return [jnp.broadcast_to(x, shapes[i]) if i in aside else x for i, x in enumerate(given)]

        def float_body(*given: Any) -> list[Any]:
            return select(body(*whole(given)), floats)

        # `known` is what the linear map depends on: the operands, then the residuals.
        def push_forward(known: Sequence[Any], directions: Sequence[Any]) -> Any:
            point = select(known[:count], varied)
            return jax.jvp(of_varied(float_body, known[:count], varied), point, list(directions))[1]

        def pull_back_by_kernel(known: Sequence[Any], cotangents: list[Any]) -> Any:
            return backward(varied, whole(known[:count]), known[count:], cotangents)

        def pull_back_by_body(known: Sequence[Any], cotangents: list[Any]) -> Any:
            return gradients(float_body, known[:count], varied, cotangents)

        moved = iter(
            _LINEAR.bind(
                *kept,
                *residuals,
                *select(tangents, varied),
                known=count + len(residuals),
                avals=tuple(jax.typeof(x).to_tangent_aval() for x in select(values, floats)),
                push_forward=push_forward,
                pull_back=differentiated_as(pull_back_by_body, pull_back_by_kernel, prunable=True),
            )
        )
        return values, [
            next(moved) if is_float else zero_from_primal(x, symbolic_zeros=True)
            for x, is_float in zip(values, floats, strict=True)
        ]

    function = jax.custom_jvp(lambda *operands: (alone or forward)(*operands)[:results])
    function.defjvp(jvp, symbolic_zeros=True)
    return lambda *operands: function(
        *(jax.lax.stop_gradient(x) if i in aside else x for i, x in enumerate(operands))
    )


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact))


# A linear map with its own transpose. JAX's `linear_call` is one, but cannot be vmapped.
# Its first `known` operands are the map's coefficients, and the rest are what it is applied to.
_LINEAR = Primitive("amp_linear")
_LINEAR.multiple_results = True


def _apply(*operands: Any, known: int, push_forward: Function, **_: Any) -> Any:
    return push_forward(operands[:known], operands[known:])


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    varied = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    fn = of_varied(functools.partial(_apply, **params), operands, varied)
    return jax.jvp(fn, select(operands, varied), select(tangents, varied))


def _transpose(cotangents: Any, *operands: Any, known: int, pull_back: Function, **_: Any) -> list[Any]:
    if all(isinstance(ct, ad.Zero) for ct in cotangents):
        return [None] * len(operands)
    pulled = pull_back(operands[:known], list(map(ad.instantiate_zeros, cotangents)))
    pairs = zip(pulled, operands[known:], strict=True)
    return [None] * known + [ct if ad.is_undefined_primal(x) else None for ct, x in pairs]


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> tuple[Any, list[Any]]:
    """The same primitive, around both functions vmapped. Every direction gets the mapped axis in front."""
    if all(axis is None for axis in axes):
        return _LINEAR.bind(*operands, **params), [None] * len(params["avals"])
    known, push_forward, pull_back = params["known"], params["push_forward"], params["pull_back"]
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    directions = tuple(
        jax.lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[known:], axes[known:], strict=True)
    )
    push, pull = (jax.vmap(fn, (tuple(axes[:known]), 0)) for fn in (push_forward, pull_back))
    avals = tuple(jax.make_jaxpr(push)(tuple(operands[:known]), directions).out_avals)
    tangents = _LINEAR.bind(
        *operands[:known], *directions, known=known, avals=avals, push_forward=push, pull_back=pull
    )
    return tangents, [0] * len(tangents)


_LINEAR.def_impl(_apply)
_LINEAR.def_abstract_eval(lambda *_, avals, **__: list(avals))
mlir.register_lowering(_LINEAR, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_jvps[_LINEAR] = _jvp
ad.primitive_transposes[_LINEAR] = _transpose
batching.fancy_primitive_batchers[_LINEAR] = _batch
