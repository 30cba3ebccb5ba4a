"""A gate's two weights as one array, or the two gradients that go back through them.

In a plain stack, the axis of columns becomes [2, columns]. In a woven one it becomes [runs, 2, RUN]: the two
take turns, so that one matrix instruction covers the same columns of both. That makes the gate's matmul up
to 5% faster, but only a plain stack can be split among devices as its members are.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._sharding import most_devices

RUN = 64  # The width of a panel in our matmul, which reads and writes one run at a time.


def can_weave(member: Array, axis: int) -> bool:
    return member.shape[axis] % RUN == 0 and most_devices(jax.typeof(member)) == 1


def stacked(pair: Sequence[Array], axis: int, *, woven: bool) -> Array:
    """Their columns lie along `axis`. It is stored, or XLA would stack them again for each reader."""
    before, columns, after = pair[0].shape[:axis], pair[0].shape[axis], pair[0].shape[axis + 1 :]
    stack: Array
    if woven:
        # XLA selects faster than it concatenates short runs. A mask along one axis would become a constant,
        # and XLA would make the stacks of all the layers that share it at once. So it is spelled with two.
        shape = (*before, columns // RUN, 2, RUN, *after)
        member, place = (lax.broadcasted_iota(jnp.int32, shape, axis + i) for i in (1, 2))
        runs = [x.reshape(*before, columns // RUN, 1, RUN, *after) for x in pair]
        stack = lax.optimization_barrier(jnp.where(member + place == place, *runs))
    elif most_devices(jax.typeof(pair[0])) > 1:
        stack = lax.optimization_barrier(jnp.stack(pair, axis))
    else:  # This is nearly twice as fast, but would move columns that are split among devices.
        stack = lax.optimization_barrier(jnp.concatenate(pair, axis)).reshape(*before, 2, columns, *after)
    return stack


def is_woven(weight: Array) -> bool:
    return weight.ndim == 4


def members(stack: Array, axis: int) -> list[Array]:
    """The pair of weights that was `stacked`, or their gradients."""
    woven = is_woven(stack)
    pair = jnp.unstack(stack, axis=axis + woven)
    return [lax.collapse(x, axis, axis + 2) if woven else x for x in pair]
