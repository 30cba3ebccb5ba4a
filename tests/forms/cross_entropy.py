"""Heads and their losses. `kernels/test_head.py` has more spellings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from mixed import normal

from amp.graph import ops
from amp.graph._kernels import flash_head

from . import Table

ROWS, WIDTH, CLASSES = (4, 16), 64, 1031
integer_loss = optax.softmax_cross_entropy_with_integer_labels


def head(loss, classes=CLASSES):
    weights = (normal(0, *ROWS, WIDTH), normal(1, WIDTH, classes, scale=0.2) + 0.3, normal(2, classes))
    labels = np.random.default_rng(3).integers(0, classes, ROWS, np.int32)
    return lambda w, labels: loss(w[0] @ w[1] + w[2], labels), weights, labels


def small_head(loss):
    return head(loss, classes=40)


def taken(x, labels):
    return jnp.take_along_axis(x, labels[..., None], -1)[..., 0]


def right(x, y):
    return x.argmax(-1) == y


def one_hot(logits, labels):
    return jax.nn.one_hot(labels, logits.shape[-1])


def by_arange(logits, labels):
    flat = jax.nn.log_softmax(logits.reshape(-1, logits.shape[-1]))
    return -flat[jnp.arange(len(flat)), labels.ravel()]


def shifted(logits, labels):
    return integer_loss(logits[:, :-1], labels[:, 1:])


def smoothed_with_accuracy(logits, labels):
    targets = optax.smooth_labels(one_hot(logits, labels), 0.1)
    return optax.softmax_cross_entropy(logits, targets) + 1e-3 * jnp.mean(logits.argmax(-1) == labels)


def with_a_histogram(logits, labels):
    counts = jnp.bincount(logits.argmax(-1).ravel(), length=4)
    return integer_loss(logits, jnp.asarray(labels).at[0].set(0)) + 1e-4 * counts[0]


def with_soft_labels(loss):
    return small_head(lambda x, y: loss(x, jax.nn.softmax(y[..., None] * normal(5, 40))))


TABLE = Table(
    {
        "shifted, capped and masked": small_head(
            lambda x, y: shifted(9 * jnp.tanh(x / 9), y) * (y[:, 1:] > 9)
        ),
        "ours": head(
            lambda x, y: ops.softmax_cross_entropy(x, jnp.where(y < 99, -100, y), ignore_index=-100)
        ),
        "smoothed, with accuracy": head(smoothed_with_accuracy),
        "z-loss first": head(lambda x, y: 0.01 * (z := jax.nn.logsumexp(x, -1)) ** 2 + z - taken(x, y)),
        "with the logits": head(lambda x, y: (integer_loss(x, y), x)),
        "labels through a scatter": head(with_a_histogram),
    },
    {
        "soft labels": (with_soft_labels(optax.softmax_cross_entropy), "soft labels"),
        "soft labels, ours": (with_soft_labels(ops.softmax_cross_entropy), "soft labels"),
        "noise for each logit": (
            small_head(lambda x, y: integer_loss(x + normal(5, *x.shape), y)),
            "full-size",
        ),
        "sorted": (small_head(lambda x, y: integer_loss(x.sort(-1), y)), "sort makes its logits"),
        "later classes": (small_head(lambda x, y: integer_loss(x[..., 8:], y)), "first classes"),
        "over tokens": (small_head(lambda x, y: taken(jax.nn.log_softmax(x, 1), y)), "same axis"),
        "less a maximum with a gradient": (
            small_head(
                lambda x, y: jnp.log(jnp.exp(z := x - x.max(-1, keepdims=True)).sum(-1)) - taken(z, y)
            ),
            "`lax.stop_gradient`",
        ),
        "own labels": (small_head(lambda x, y: integer_loss(x, x.argmax(-1))), "from one of its results"),
        "with the log-probabilities": (
            small_head(lambda x, y: (taken(p := jax.nn.log_softmax(x), y), p)),
            "read elsewhere",
        ),
        "squared": (
            small_head(lambda x, y: (jnp.square(jax.nn.log_softmax(x)) * (0.1 + one_hot(x, y))).sum(-1)),
            "not linear",
        ),
        "where": (small_head(lambda x, y: integer_loss(x, y, where=y > 9)), "`where`"),
        "where, one-hot": (
            small_head(lambda x, y: optax.softmax_cross_entropy(x, one_hot(x, y), where=y > 9)),
            "`where`",
        ),
        "optax's safe one": (
            small_head(lambda x, y: optax.losses.safe_softmax_cross_entropy(x, one_hot(x, y))),
            "custom derivative",
        ),
        "entropy of probabilities": (
            small_head(lambda x, y: ((p := jax.nn.softmax(x)) * jnp.log(p + 1e-9)).sum(-1)),
            None,
        ),
        "no matmul": ((integer_loss, normal(0, 8, 10), np.arange(8)), "not from a matmul"),
        "entropy": (small_head(lambda x, y: (jnp.exp(p := jax.nn.log_softmax(x)) * p).sum(-1)), None),
        "log-probabilities alone": (small_head(lambda x, y: jax.nn.log_softmax(x)), None),
    },
    small=tuple((flash_head, f"FEWEST_{name}", 0) for name in ("LOGITS", "CLASSES", "ROWS_A_FEATURE")),
)
