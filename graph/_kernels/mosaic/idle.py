"""The kernel of `weight_gradient.py`, on one GPU. A panel of rows is idle if its cotangent is zero."""

import jax.numpy as jnp
from jax import Array

from ..weight_gradient import RUN, TILE
from .epilogue import row_sums
from .registers import PANEL, aligned
from .tiling import LARGE

assert (LARGE.height, LARGE.columns, PANEL) == (TILE, TILE, RUN)


def summed_without_idle_rows(lhs: Array, rhs: Array, cotangent: Array) -> Array:
    """`lhs.T @ rhs` over the panels of rows that are not idle, in order."""
    is_busy = (aligned(cotangent, PANEL, 1) != 0).reshape(-1, PANEL * cotangent.shape[1]).any(1)
    return row_sums("weight_gradient", lhs, rhs, len(cotangent), is_busy.astype(jnp.int32))
