"""One matmul, with the biases added in its epilogue, for all the members of a joint.

Apart, each projection would take a pass over memory to add its bias or to be rotated, and write a gradient of
the input.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._compat import MOSAIC_LACKS
from ..._varied import Function, gradients
from .. import float8
from ..products import ALIGNED, PRODUCTS, Epilogue, product
from ..terms import FLOAT, apply, variable
from . import rotary
from .plan import Piece, Plan, arranged

# With fewer, the arrays stay in the cache, and joining the weights costs more than it saves.
FEWEST_ROWS = 2048
# With a longer sum, cuBLAS gains more on our matmul than the bias's pass takes.
_LONGEST = 4096
_BIAS = variable("bias", FLOAT)
_WITH_BIAS = Epilogue((apply("add", PRODUCTS[0], _BIAS),))
_FLOAT8 = float8.Float8((((2,), (0,)), ((), ())), weight=1)


def misfit(plan: Plan) -> str | None:
    if plan.projection is None:
        return None
    batch, length, inner = plan.shape(plan.projection.x.wanted)
    is_slower = inner > _LONGEST and not plan.projection.float8
    if plan.projection.rotary and (is_slower or "concatenate" in MOSAIC_LACKS):
        return "its rotary positions cannot join its projections"
    return (
        "its projections are too small to join" if batch * length < FEWEST_ROWS or inner % ALIGNED else None
    )


def with_projection(forward: Function, backward: Function) -> tuple[Function, Function]:
    """A kernel's two functions, from those that are given the joint.

    `backward` also gives the biases' gradient, last. Summing it here would take a pass over memory. Given the
    rotary `tables`, it gives the gradients from before the rotation.
    """

    def projected_forward(plan: Plan, *operands: Array, keeps: bool = True) -> Any:
        if plan.projection is None:
            return forward(plan, *operands)
        count = plan.projection.operands
        joint, *quantised = _joint(plan, *operands[:count], keeps=keeps)
        return [*forward(plan, joint, *operands[count:]), *quantised, joint]

    def projected_backward(
        plan: Plan, wanted: Sequence[bool], operands: Sequence[Array], residuals: Sequence[Array], *rest: Any
    ) -> Any:
        if plan.projection is None:
            return backward(plan, wanted, operands, residuals, *rest)
        count, (*residuals, joint) = plan.projection.operands, residuals
        cut = len(residuals) - plan.projection.float8 * float8.TURNED_RESIDUALS
        residuals, quantised = residuals[:cut], residuals[cut:]
        learns_tables = any(wanted[piece.position] for _, piece in plan.projection.rotary)
        tables = _tables(plan, *operands[:count]) if plan.projection.rotary and not learns_tables else None
        of_joint, *others = backward(
            plan, (True, *wanted[count:]), (joint, *operands[count:]), residuals, *rest, tables=tables
        )
        of_bias = [others.pop()] if plan.has_biases else []
        if learns_tables:  # Their gradient needs the joint from before the rotation, which was not kept.
            again = functools.partial(_plain_joint, plan)
            return [*gradients(again, operands[:count], wanted[:count], of_joint), *others]
        cotangent = lax.collapse(of_joint, 2)
        if quantised:
            found = [*float8.backward(_FLOAT8, (True, True), (), quantised, [cotangent]), *of_bias]
        else:
            found = [*_pulled_back(cotangent, *_matrices(plan, *operands[:count])[:2]), *of_bias]
        own = gradients(lambda *given: _matrices(plan, *given), operands[:count], wanted[:count], found)
        if of_joint.dtype == jnp.float16:  # The loss scaler reads them too, and XLA would part them twice.
            own = [lax.optimization_barrier(gradient) for gradient in own]
        return [*own, *others]

    return projected_forward, projected_backward


def _read(plan: Plan, piece: Piece, operands: Sequence[Array], dtype: Any = None) -> Array:
    """With size 1 where it does not vary."""
    x = jnp.asarray(operands[piece.position], dtype).reshape(piece.shape)
    x = lax.slice(x, piece.starts, np.add(piece.starts, plan.shape(piece.given)).tolist())
    result: Array = arranged(x, piece.given, piece.wanted, plan.sizes)
    return result


def _matrices(plan: Plan, *operands: Array) -> list[Array]:
    """The input [batch, length, inner], the weight [inner, columns], and any bias [columns] in fp32."""
    projection = plan.projection
    assert projection is not None

    def read(piece: Piece, dtype: Any = None) -> Array:
        return jnp.broadcast_to(_read(plan, piece, operands, dtype), plan.shape(piece.wanted))

    weights = list(map(read, projection.weights))
    matrices = [read(projection.x), by_key_head(plan, weights)]
    if not plan.has_biases:
        return matrices
    pairs = zip(projection.biases, weights, strict=True)
    biases = [read(piece, FLOAT) if piece else jnp.zeros(weight.shape[1:], FLOAT) for piece, weight in pairs]
    for i in projection.centred:
        biases[i] -= lax.stop_gradient(jnp.where(jnp.isfinite(biases[i]), biases[i], 0))
    return [*matrices, by_key_head(plan, biases)]


def by_key_head(plan: Plan, members: Sequence[Array]) -> Array:
    """From [..., heads, size] each, the joint's [..., columns].

    Each key head is followed by the next, so that devices which share out the heads have whole runs of them.
    """
    *_, heads, _ = plan.shape(plan.wanted.key)
    joint = jnp.concatenate([x.reshape(*x.shape[:-2], heads, -1) for x in members], -1)
    return lax.collapse(joint, joint.ndim - 2)


def _tables(plan: Plan, *operands: Array) -> Array:
    assert plan.projection is not None
    factors = (scale * _read(plan, piece, operands, FLOAT) for scale, piece in plan.projection.rotary)
    shape = (1, *plan.shape(plan.projection.rotary[0][1].wanted)[1:])
    return rotary.tables_of([jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, shape)) for x in factors])


def _for_rotary(plan: Plan, *operands: Array) -> list[Array]:
    """The arguments of `rotary.projected`."""
    (x, *others), heads = _matrices(plan, *operands), plan.shape(plan.wanted.key)[2]
    weight, *bias = (y.reshape(*y.shape[:-1], heads, -1) for y in others)
    return [x, weight, _tables(plan, *operands), *bias]


def _by_head(plan: Plan, joint: Array) -> Array:
    """[batch, length, key heads, the heads that go with each, size]"""
    *_, heads, size = plan.shape(plan.wanted.key)
    return joint.reshape(*joint.shape[:2], heads, -1, size)


def _plain_joint(plan: Plan, *operands: Array) -> Array:
    return _by_head(plan, rotary.plainly(*_for_rotary(plan, *operands)))


def _joint(plan: Plan, *operands: Array, keeps: bool) -> list[Array]:
    """With the residuals of its matmul, if that takes FP8. They are complete only if it `keeps` them."""
    assert plan.projection is not None
    (x, weight, *bias), quantised = _matrices(plan, *operands), list[Array]()
    if plan.projection.float8:
        joint, *quantised = float8.forward(_FLOAT8, x, weight, turns=keeps)
        joint = rotary.of_joint(lax.collapse(_by_head(plan, joint), 3), *_for_rotary(plan, *operands)[2:])
    elif plan.projection.rotary:
        joint = rotary.projected(*_for_rotary(plan, *operands))
    elif bias and len(weight) <= _LONGEST:
        (joint,) = product(x, [weight], _WITH_BIAS, {_BIAS: bias[0][None, None]})
    else:
        joint = lax.dot_general(x, weight, (((2,), (0,)), ((), ())), preferred_element_type=x.dtype)
        joint = (joint.astype(FLOAT) + bias[0][None, None]).astype(x.dtype) if bias else joint
    return [_by_head(plan, joint), *quantised]


def _pulled_back(cotangent: Array, x: Array, weight: Array) -> list[Array]:
    of_x = lax.dot_general(cotangent, weight, (((2,), (1,)), ((), ())), preferred_element_type=x.dtype)
    of_weight = lax.dot_general(x, cotangent, (((0, 1), (0, 1)), ((), ())), preferred_element_type=x.dtype)
    return [of_x, of_weight]
