"""Cross-entropy and its targets."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._kernels.cross_entropy import integer_cross_entropy
from . import _check
from ._numeric import along, op, widen


def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: int = -1, *, ignore_index: int | None = None
) -> Array:
    """One fp32 loss per example, over the classes along `axis`.

    Float labels are weights with the shape of `logits`. Integer labels are classes and lack `axis`; one
    that equals `ignore_index` gives 0, and any other that names no class gives NaN.
    """
    name = "softmax_cross_entropy"
    (logits,) = _check.data(name, logits=logits)
    axis = _check.axis(f"{name}'s axis", axis, logits)
    labels = _check.array(f"{name}'s labels", labels)
    soft = _check.is_float(labels)
    examples = logits.shape[:axis] + logits.shape[axis + 1 :]
    if labels.shape != (logits.shape if soft else examples):
        cause = (
            f"{name} got {labels.dtype} labels of shape {labels.shape} for logits of shape {logits.shape}."
        )
        fix = f"pass integer classes of shape {examples}, or float weights of shape {logits.shape}."
        raise _check.invalid(cause, fix)
    if ignore_index is not None:
        ignore_index = _check.integer(f"{name}'s ignore_index", ignore_index)
        if soft:
            fix = "pass integer labels, or give the examples to ignore all-zero weights."
            raise _check.invalid(f"{name}'s ignore_index does not apply to float labels.", fix)
    if not soft:
        labels = _check.indices(f"{name}'s labels", labels)
    return _softmax_cross_entropy(logits, labels, axis=axis, ignore_index=ignore_index)


@op("softmax_cross_entropy")
def _softmax_cross_entropy(logits: Array, labels: Array, *, axis: int, ignore_index: int | None) -> Array:
    logits = widen(logits)
    if _check.is_float(labels):
        weights, log_p = labels.astype(logits.dtype), jax.nn.log_softmax(logits, axis)
        # A class that is masked out and has no weight would otherwise give 0 * inf.
        return -jnp.sum(weights * jnp.where((weights == 0) & jnp.isneginf(log_p), 0, log_p), axis)

    return integer_cross_entropy(jnp.moveaxis(logits, axis, -1), labels, logits.shape[axis], ignore_index)


def label_smooth(label: ArrayLike, prior_dist: ArrayLike | None = None, epsilon: float = 0.1) -> Array:
    """`(1 - epsilon) * label + epsilon * prior_dist`, for one-hot labels [..., classes].

    The prior has shape [classes] or [1, classes], is uniform by default, and gets no gradient.
    """
    (label,) = _check.data("label_smooth", label=label)
    _check.rank("label_smooth's label", label, "[..., classes]", 1, math.inf)
    if prior_dist is not None:
        prior_dist, classes = _check.array("label_smooth's prior_dist", prior_dist), label.shape[-1]
        if prior_dist.shape not in ((classes,), (1, classes)):
            cause = (
                f"label_smooth's prior_dist has shape {prior_dist.shape}, but there are {classes} classes."
            )
            raise _check.invalid(cause, "pass one probability per class; give the smoothing as epsilon=.")
    return _label_smooth(label, prior_dist, epsilon=_check.number("label_smooth's epsilon", epsilon, 0, 1))


@op("label_smooth")
def _label_smooth(label: Array, prior: Array | None, *, epsilon: float) -> Array:
    wide = widen(label)
    if prior is None:
        return ((1 - epsilon) * wide + epsilon / label.shape[-1]).astype(label.dtype)
    prior = along(lax.stop_gradient(prior).ravel(), wide, [label.ndim - 1])
    return ((1 - epsilon) * wide + epsilon * prior).astype(label.dtype)
