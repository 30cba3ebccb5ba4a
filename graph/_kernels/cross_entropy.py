"""A model's head and its cross-entropy in plain JAX. The loss reads the product as the matmul left it.

It takes one pass forward and one elementwise pass backward, both over rows of the padded length.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._recompute import recomputing
from .._sharding import is_sharded
from .head import Head, for_each_row, padded, read, results_of, statistics_text, unread, vectors_of
from .kernel import Call, Kernel
from .logits import Logits
from .matmul import with_padded_columns
from .pick import pick
from .products import PRODUCTS
from .terms import FLOAT, INT, Term, evaluate, parts

# XLA would rather store their fp32 results than compute them again.
_COSTLY = frozenset({"exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "erf", "sin", "cos"})


def _forward(head: Head, *operands: Array) -> list[Array]:
    product, columns = with_padded_columns(head.matmul, *operands[:2])
    if head.product_spec is not None:  # Or the compiler may split the classes instead, and gather the batch.
        product = lax.with_sharding_constraint(product, head.product_spec)
    bare, vectors = product[..., :columns], vectors_of(head, operands)
    if head.class_axis < product.ndim - 1:
        product = jnp.moveaxis(bare, head.class_axis, -1)
    names = [name for name in vectors if name in head.logits.term.variables]
    labels = for_each_row(head.label, head, vectors)
    values = [padded(vectors[name], product.shape[-1]) for name in names]

    # A slice's gradient is padding, for which XLA may copy the logits. A few more rows cost less.
    takes_all = 2 * labels.size > math.prod(product.shape[:-1])
    if takes_all:
        labels, values = unread(labels, head.rows), [_for_all_rows(head, value) for value in values]

    def statistics(product: Array, labels: Array, *values: Array) -> list[Array]:
        rows = product if takes_all else read(product, head.rows, product.shape[-1:])
        return statistics_of(head.logits, names, rows, labels, values)

    # Without a costly op the passes share no work, and a barrier could only add a copy of the product.
    found = recomputing(statistics, barrier=_is_costly(head.logits.term))(product, labels, *values)
    found = [read(statistic, head.rows) for statistic in found] if takes_all else found
    return [bare] * head.returns_product + results_of(head, found, vectors)


def _is_costly(term: Term) -> bool:
    return any(part.op in _COSTLY for part in parts(term))


def _for_all_rows(head: Head, value: Array) -> Array:
    if value.size > value.shape[-1]:
        return unread(value[..., 0], head.rows)[..., None]
    return lax.broadcast_to_rank(value.ravel(), len(head.rows.windows[0].shape) + 1)


def statistics_of(
    logits: Logits, names: Sequence[Term], product: Array, labels: Array, values: Sequence[Array]
) -> list[Array]:
    """The `STATISTICS` of [*rows, columns] products, given the `values` of the term's other variables."""
    x, is_padded = product.astype(FLOAT), product.shape[-1] > logits.classes
    real = lax.broadcasted_iota(INT, x.shape, x.ndim - 1) < logits.classes
    if is_padded and any(part.op != "add" for part in parts(logits.term) if part.args):
        x = jnp.where(real, x, 1)  # The function's slope in the padding may not be finite.
    known = {PRODUCTS[0]: x, **dict(zip(names, values, strict=True))}
    x = summed = evaluate(logits.term, known)
    if is_padded:
        x, summed = jnp.where(real, x, -np.inf), jnp.where(real, x, 0)
    # XLA would store a costly result rather than compute it for two readers.
    is_costly, picked = _is_costly(logits.term), pick(x, labels)
    if is_costly:
        at_labels = (
            pick(jnp.broadcast_to(v, x.shape), labels)[..., None] if v.shape[-1] > 1 else v
            for v in known.values()
        )
        picked = evaluate(logits.term, dict(zip(known, at_labels, strict=True)))[..., 0]
    picked = jnp.where((labels >= 0) & (labels < logits.classes), picked, 0)
    # It would also store the maximum of the pieces of a bare fp32 product.
    peak, exponentials = peak_and_total(x, not is_costly and (is_padded or product.dtype != FLOAT))
    total = summed.sum(-1) if logits.total else jnp.zeros_like(peak)
    argmax = lax.argmax(x, x.ndim - 1, INT) if logits.argmax else jnp.zeros_like(peak, INT)
    return [peak, jnp.log(exponentials), picked, total, argmax]


def integer_cross_entropy(logits: Array, labels: Array, classes: int, ignore_index: int | None) -> Array:
    """Over the last axis. A label that names none of the `classes` gives NaN, unless it is ignored."""
    labels = labels.astype(int)  # A narrow or unsigned type could hold neither bound.
    peak, total = peak_and_total(logits, True)
    loss = jnp.log(total) - (pick(logits, labels) - peak)
    loss = jnp.where((labels >= 0) & (labels < classes), loss, jnp.nan)
    return loss if ignore_index is None else jnp.where(labels == ignore_index, 0, loss)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def peak_and_total(x: Array, in_pieces: bool) -> tuple[Array, Array]:
    """The maximum of the last axis, which has no derivative, and the sum of `exp(x - maximum)`."""
    lowest = np.array(jnp.finfo(x.dtype).min, x.dtype)
    if is_sharded(x):
        peak = jnp.max(x, -1, initial=lowest)
        return peak, jnp.sum(jnp.exp(x - peak[..., None]), -1)

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        """`jnp.where` would be a call, and XLA crashes on an unread reduction that holds one."""
        gap = a[0] - b[0] if in_pieces else lax.select(a[0] == b[0], lax.full_like(a[0], 0), a[0] - b[0])
        shrink = jnp.exp(-jnp.abs(gap))
        return jnp.maximum(a[0], b[0]), lax.select(gap > 0, a[1] + b[1] * shrink, a[1] * shrink + b[1])

    pairs = x, jnp.ones_like(x)
    if in_pieces:
        # Merging is slow, so each step brings several classes. With the floor, masked ones give no inf - inf.
        pieces = jnp.split(x, 4 if isinstance(x.shape[-1], int) and x.shape[-1] % 4 == 0 else 1, -1)
        peaks = functools.reduce(jnp.maximum, pieces, jnp.asarray(lowest))
        pairs = peaks, functools.reduce(jnp.add, (jnp.exp(piece - peaks) for piece in pieces))
    peak, total = lax.reduce(pairs, (lowest, np.zeros((), x.dtype)), merge, (x.ndim - 1,))
    return peak, total


@peak_and_total.defjvp
def _(in_pieces: bool, primals: Any, tangents: Any) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (x,), (dx,) = primals, tangents
    peak, total = peak_and_total(x, in_pieces)
    return (peak, total), (jnp.zeros_like(peak), jnp.sum(jnp.exp(x - peak[..., None]) * dx, -1))


def _mode(call: Call) -> str:
    head = call.settings
    dtype = FLOAT if head.matmul.wide else call.operands[0].dtype
    return f"which takes {statistics_text(head)} from {dtype} products, and does not copy them"


HEAD = Kernel("fused_head", _mode, _forward)
