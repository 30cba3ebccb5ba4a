"""The two matmuls of a head's backward pass. They are ours if they skip rows."""

import jax
import jax.numpy as jnp
from jax import Array

from .. import hopper
from ..logits import Logits
from ..terms import FLOAT
from .epilogue import as_it_is, right_factor, row_sums
from .gemm import launch
from .job import Job
from .ring import Factor
from .tiling import LARGE, of_shared_rows

# Shares fill the GPU at most so many times, which keeps their fp32 sums under 70 MB.
_MOST_WAVES, _MOST_SHARES = 4, 16
# In the time that the GPU writes and reads one tile of fp32, each thread block could sum so many classes.
_CLASSES_A_PARTIAL_SUM = 16


def of_operands(logits: Logits, gradient: Array, x: Array, weight: Array, count: Array | None) -> list[Array]:
    """The gradients of `x` and of the weight, from that of the first `count` rows of their product."""
    if count is None:
        matrix = weight if logits.transposed else weight.T
        return [gradient @ matrix, gradient.T @ x if logits.transposed else x.T @ gradient]
    factors = (gradient, x) if logits.transposed else (x, gradient)
    return [_of_x(logits, gradient, weight, count), row_sums("head_to_weight", *factors, count)]


def shares_of_classes(rows: int, inner: int, classes: int) -> int:
    """A small batch has too few tiles to fill the GPU, so several thread blocks share the sum of each."""
    tiles, at_once = -(-rows // LARGE.height) * -(-inner // LARGE.columns), hopper.multiprocessors() // 2

    def time(shares: int) -> float:
        waves, partial_sums = -(-tiles * shares // at_once), tiles * shares if shares > 1 else 0
        return waves * classes / shares + partial_sums * _CLASSES_A_PARTIAL_SUM

    most = min(_MOST_SHARES, _MOST_WAVES * at_once // tiles)
    return min(range(1, most + 1), key=time, default=1)


def _of_x(logits: Logits, gradient: Array, weight: Array, count: Array) -> Array:
    """The rows after `count` are zero."""
    (rows, columns), inner = gradient.shape, weight.shape[logits.transposed]
    shares = shares_of_classes(rows, inner, columns)
    shape, dtype = ((shares, rows, inner), FLOAT) if shares > 1 else ((rows, inner), gradient.dtype)
    job = Job(
        "head_to_x",
        LARGE,
        of_shared_rows(LARGE, rows, columns, count, shares),
        [jax.ShapeDtypeStruct(shape, dtype)],
        [Factor(gradient, inner_first=False), right_factor(weight, inner_last=not logits.transposed)],
    )
    (of_x,) = launch(job, as_it_is)
    of_x = of_x.sum(0).astype(gradient.dtype) if shares > 1 else of_x
    return jnp.where(jnp.arange(rows)[:, None] < count, of_x, 0)
