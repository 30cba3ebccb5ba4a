"""A gate's kernel rounds the weights of the next gated MLP, and hands them over.

Its two warpgroups take turns to multiply, and the one that waits has time for that. In passes of their own,
with the matrix units idle, those roundings cost more than twice as much. What is handed over has no
gradient: the graph keeps its own casts for that, and XLA drops their unread results.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array

from . import hopper
from .products import Epilogue, product
from .stacks import stacked
from .terms import Term


def rounded(masters: Sequence[Array], dtype: Any, *, transposed: bool) -> list[Array]:
    """From an MLP's three fp32 weights, the woven stack of the first two, and the third."""
    *pair, second = (x.astype(dtype) for x in masters)
    return [stacked(pair, 1 - transposed, woven=True), second]


def product_and_rounded(
    x: Array,
    stack: Array,
    epilogue: Epilogue,
    values: Mapping[Term, Array],
    masters: Sequence[Array],
    transposed: tuple[bool, bool],
) -> list[Array]:
    """`product`'s results and then `rounded`'s, in one launch. `transposed` has a flag for each."""
    return list(_called(epilogue, tuple(values), transposed, x, stack, *masters, *values.values()))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # So that equal calls share one kernel.
def _called(
    epilogue: Epilogue, names: tuple[Term, ...], transposed: tuple[bool, bool], *arrays: Array
) -> Any:
    def apart(x: Array, stack: Array, *rest: Array) -> list[Array]:
        made = product(
            x, [stack], epilogue, dict(zip(names, rest[3:], strict=True)), transposed=transposed[0]
        )
        return made + rounded(rest[:3], x.dtype, transposed=transposed[1])

    types = jax.eval_shape(apart, *arrays)

    def native(x: Array, stack: Array, *rest: Array) -> list[Array]:
        from .mosaic.epilogue import product
        from .mosaic.rounding import Rounding

        values, rounding = dict(zip(names, rest[3:], strict=True)), Rounding.of(rest[:3], transposed[1])
        made = product(x, [stack], epilogue, values, transposed[0], rounding=rounding)
        return [y.reshape(like.shape) for y, like in zip(made, types, strict=True)]

    whole = ([(None,) * x.ndim for x in side] for side in (arrays, types))
    return hopper.unless_mapped(hopper.on_hopper(native, apart, *whole), apart)(*arrays)


@jax.custom_batching.custom_vmap
def received(handed: Array, own: Array) -> Array:
    """A weight as it was handed over, in place of the MLP's `own` rounding of it."""
    return handed


@received.def_vmap
def _own(_: int, batched: Sequence[bool], handed: Array, own: Array) -> tuple[Array, bool]:
    """Under a `vmap`, the gate before would hand over a copy for each example."""
    return own, batched[1]
