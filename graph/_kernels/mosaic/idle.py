"""The kernel of `weight_gradient.py`, on one GPU. A panel of rows is idle if its cotangent is zero."""

import jax
import jax.numpy as jnp
from jax import Array

from ..weight_gradient import RUN, TILE
from .epilogue import as_it_is, inner_first
from .gemm import launch
from .job import Job
from .registers import PANEL, padded
from .tiling import LARGE, of_rows

assert (LARGE.height, LARGE.columns, PANEL) == (TILE, TILE, RUN)


def summed_without_idle_rows(lhs: Array, rhs: Array, cotangent: Array) -> Array:
    """`lhs.T @ rhs` over the panels of rows that are not idle, in order."""
    (rows, width), shape = cotangent.shape, (lhs.shape[1], rhs.shape[1])
    panels = -(-rows // PANEL)
    is_busy = (padded(cotangent, (panels * PANEL, width)) != 0).reshape(panels, -1).any(1)
    job = Job(
        "weight_gradient",
        LARGE,
        of_rows(LARGE, shape[0], rows),
        [jax.ShapeDtypeStruct(shape, lhs.dtype)],
        [inner_first(lhs), inner_first(rhs)],
        busy=is_busy.astype(jnp.int32),
    )
    return launch(job, as_it_is)[0]
