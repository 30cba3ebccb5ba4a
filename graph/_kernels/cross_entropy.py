"""A model's head and its cross-entropy. The loss reads the logits as the matmul left them.

It takes one pass forward and one elementwise pass backward, both over rows of the padded length.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._recompute import recomputing
from .._sharding import is_sharded
from .kernel import Call, Kernel
from .matmul import Matmul, with_padded_columns
from .pick import Gather, as_gathered, chosen_classes, pick


class Head(NamedTuple):
    """The operands are the matmul's, the labels, and then any bias for each class and offset for each row.

    The results are the matmul's, then one of three forms of the loss:

    - with no `gather`, that of `ops.softmax_cross_entropy`;
    - with a `gather` and one of `shapes`, the label's log-probability;
    - with two, the label's logit and the row's logsumexp.
    """

    matmul: Matmul
    has_bias: bool
    has_offset: bool
    shapes: tuple[tuple[int, ...], ...]
    gather: Gather | None
    ignore_index: int | None
    logits_spec: jax.P | None  # How the logits are split among devices, if their type said so.


def _forward(head: Head, lhs: Array, rhs: Array, labels: Array, *addends: Array) -> list[Array]:
    padded, classes = with_padded_columns(head.matmul, lhs, rhs)
    if head.logits_spec is not None:  # Or the compiler may split the classes instead, and gather the batch.
        padded = lax.with_sharding_constraint(padded, head.logits_spec)
    bias, offset = addends[0] if head.has_bias else None, addends[-1] if head.has_offset else None
    # The two passes share no work that XLA could merge, and a barrier could only add a copy of the logits.
    loss = recomputing(functools.partial(_loss, head, classes), barrier=False)
    parts = zip(loss(padded, labels, bias, offset), head.shapes, strict=True)
    return [padded[..., :classes], *(part.reshape(shape) for part, shape in parts)]


def _loss(
    head: Head, classes: int, padded: Array, labels: Array, bias: Array | None, offset: Array | None
) -> list[Array]:
    logits, rows, width = padded.astype(jnp.float32), padded.shape[:-1], padded.shape[-1]
    if bias is not None:
        bias = jnp.pad(bias.ravel().astype(jnp.float32), (0, width - classes))
        logits += lax.broadcast_to_rank(bias, logits.ndim)
    if width > classes:
        logits = jnp.where(lax.broadcasted_iota(np.int32, logits.shape, len(rows)) < classes, logits, -np.inf)
    if head.gather is None:
        return [integer_cross_entropy(logits, labels.reshape(rows), classes, head.ignore_index)]
    chosen = chosen_classes(labels, head.gather).reshape(rows)
    (peak, total), picked = peak_and_total(logits), pick(logits, chosen)
    if len(head.shapes) == 1:
        return [as_gathered(picked - peak - jnp.log(total), labels, head.gather)]
    # A log-probability does not change when a whole row shifts, so only this form needs the offset.
    if offset is not None:
        picked, peak = picked + offset[..., 0], peak + offset[..., 0]
    return [as_gathered(picked, labels, head.gather), jnp.where(peak == np.inf, peak, peak + jnp.log(total))]


def integer_cross_entropy(logits: Array, labels: Array, classes: int, ignore_index: int | None) -> Array:
    """Over the last axis. A label that names none of the `classes` gives NaN, unless it is ignored."""
    labels = labels.astype(int)  # A narrow or unsigned type could hold neither bound.
    peak, total = peak_and_total(logits)
    loss = jnp.log(total) - (pick(logits, labels) - peak)
    loss = jnp.where((labels >= 0) & (labels < classes), loss, jnp.nan)
    return loss if ignore_index is None else jnp.where(labels == ignore_index, 0, loss)


@jax.custom_jvp
def peak_and_total(x: Array) -> tuple[Array, Array]:
    """The maximum of the last axis, which has no derivative, and the sum of `exp(x - maximum)`."""
    lowest = np.array(jnp.finfo(x.dtype).min, x.dtype)
    if is_sharded(x):
        peak = jnp.max(x, -1, initial=lowest)
        return peak, jnp.sum(jnp.exp(x - peak[..., None]), -1)

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        gap = a[0] - b[0]
        shrink = jnp.exp(-jnp.abs(gap))
        return jnp.maximum(a[0], b[0]), jnp.where(gap > 0, a[1] + b[1] * shrink, a[1] * shrink + b[1])

    # Merging is slow, so each step brings several classes. With the floor, masked ones give no inf - inf.
    parts = jnp.split(x, 4 if isinstance(x.shape[-1], int) and x.shape[-1] % 4 == 0 else 1, -1)
    peaks = functools.reduce(jnp.maximum, parts, jnp.asarray(lowest))
    pairs = (peaks, functools.reduce(jnp.add, (jnp.exp(part - peaks) for part in parts)))
    peak, total = lax.reduce(pairs, (lowest, np.zeros((), x.dtype)), merge, (x.ndim - 1,))
    return peak, total


@peak_and_total.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (x,), (dx,) = primals, tangents
    peak, total = peak_and_total(x)
    return (peak, total), (jnp.zeros_like(peak), jnp.sum(jnp.exp(x - peak[..., None]) * dx, -1))


def _mode(call: Call) -> str:
    return f"one pass each way over integer labels and {call.results[0].dtype} logits, which it does not copy"


HEAD = Kernel("fused_head", _mode, _forward)
