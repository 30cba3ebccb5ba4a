"""A weight's gradient that leaves out the rows whose cotangent is zero, as that of padding is.

They are found from the data on every step, so it does not matter why they are zero.
"""

import math
from typing import Any

import jax
from jax import Array, lax

from .._sharding import most_devices
from . import hopper
from .products import ALIGNED

# Of the gradient, a pair of multiprocessors makes so many rows and columns at a time.
TILE = 256
# Ours is as fast as cuBLAS's only if each tile is a long sum, and the tiles leave little of the GPU unused.
FEWEST_ROWS = 4096
LEAST_FILL = 0.93
RUN = 64  # So many consecutive rows are skipped together, and so many columns copied together.


def skips_rows(rows: int, shape: tuple[int, int], aval: Any) -> bool:
    """Whether a gradient of that shape does, if it sums so many rows of an array of this type."""
    if most_devices(aval) > 1 or rows < FEWEST_ROWS:
        return False
    if rows % ALIGNED or any(size % RUN for size in shape):  # The operands would be copied.
        return False
    tiles, at_once = math.prod(-(-size // TILE) for size in shape), hopper.multiprocessors() // 2
    return math.prod(shape) / TILE**2 >= LEAST_FILL * (tiles + -tiles % at_once)


def weight_gradient(lhs: Array, rhs: Array, cotangent: Array) -> Array:
    """`lhs.T @ rhs` of two [*rows, *features] arrays.

    One of them is linear in the `cotangent`, [*rows, features], and so has zeros in the rows where that does.
    """
    count = math.prod(cotangent.shape[:-1])
    skips = skips_rows(count, (lhs.size // count, rhs.size // count), jax.typeof(cotangent))
    result: Array = (_skipping if skips else _plain)(lhs, rhs, cotangent)[0]
    return result


def _plain(lhs: Array, rhs: Array, cotangent: Array) -> list[Array]:
    rows = tuple(range(cotangent.ndim - 1))
    return [lax.dot_general(lhs, rhs, ((rows, rows), ((), ())), preferred_element_type=lhs.dtype)]


@jax.jit  # So that equal calls share one kernel.
def _skipping(*arrays: Array) -> Any:
    count, shape = math.prod(arrays[-1].shape[:-1]), jax.eval_shape(_plain, *arrays)[0].shape

    def native(*arrays: Array) -> list[Array]:
        from .mosaic import idle

        return [idle.summed_without_idle_rows(*(x.reshape(count, -1) for x in arrays)).reshape(shape)]

    whole = [(None,) * x.ndim for x in arrays]
    run = hopper.on_hopper(native, _plain, whole, [(None,) * len(shape)])
    # Under `vmap`, a shared weight's gradient is summed over the mapped axis, which XLA does in its matmul.
    return hopper.unless_mapped(run, _plain)(*arrays)
