"""Taking one label's score from each row, with a gradient that needs no fp32 copy of the logits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._sharding import is_sharded
from .kernel import Kernel


class Gather(NamedTuple):
    """A gather that takes one element along `axis` from every row of an operand, in order."""

    shape: tuple[int, ...]
    axis: int
    numbers: lax.GatherDimensionNumbers
    mode: Any
    fill: float
    result_shape: tuple[int, ...]


@jax.custom_jvp
def pick(x: Array, classes: Array) -> Array:
    """Element `classes[...]` of each row of `x`.

    The gradient of a gather is a scatter, which makes XLA store its fp32 operand. This one is a comparison,
    which fuses with its neighbours.
    """
    if is_sharded(x):
        return _compared(x, classes)
    return jnp.take_along_axis(x, classes[..., None], -1, mode="clip")[..., 0]


def _compared(x: Array, classes: Array) -> Array:
    chosen = lax.broadcasted_iota(classes.dtype, x.shape, x.ndim - 1) == classes[..., None]
    return jnp.sum(jnp.where(chosen, x, 0), -1)


pick.defjvp(lambda primals, tangents: (pick(*primals), _compared(tangents[0], primals[1])))


def chosen_classes(indices: Array, gather: Gather, mode: Any = None) -> Array:
    """Each row's class, or -1. The gather itself says which, so its treatment of bad labels carries over."""
    classes = lax.broadcasted_iota(np.int32, gather.shape, gather.axis)
    sizes = (1,) * classes.ndim
    return lax.gather(classes, indices, gather.numbers, sizes, mode=mode or gather.mode, fill_value=-1)


def as_gathered(picked: Array, indices: Array, gather: Gather) -> Array:
    """For a label out of range, JAX fills the value in or clamps it. Only "clip" gives it a gradient."""
    if gather.mode == lax.GatherScatterMode.CLIP:
        return picked
    in_range = chosen_classes(indices, gather, "fill").reshape(picked.shape) >= 0
    fills = gather.mode == lax.GatherScatterMode.FILL_OR_DROP
    return jnp.where(in_range, picked, gather.fill if fills else lax.stop_gradient(picked))


def _forward(gather: Gather, operand: Array, indices: Array) -> list[Array]:
    rows = jnp.moveaxis(operand, gather.axis, -1)
    chosen = chosen_classes(indices, gather).reshape(rows.shape[:-1])
    return [as_gathered(pick(rows, chosen), indices, gather).reshape(gather.result_shape)]


COMPARED = Kernel(
    "compared_pick", lambda _: "whose gradient is a comparison and not a scatter", _forward, elementwise=True
)
