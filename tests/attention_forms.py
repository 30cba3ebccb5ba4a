"""Attention spelled in many ways. A form takes (q, k, v, bias), and each example's length."""

import jax
import jax.numpy as jnp
import numpy as np
from mixed import normal

from amp.graph import ops

BATCH, LENGTH, HEADS, SIZE = 2, 16, 4, 8
CAUSAL = np.tri(LENGTH, dtype=bool)
LOWEST = float(np.finfo(np.float32).min)


def arguments(length=LENGTH, size=SIZE):
    """The second example has no key at all, so a padding mask empties its rows."""
    arrays = [normal(seed, BATCH, length, HEADS, size) for seed in range(3)]
    return (*arrays, normal(3, HEADS, length, length)), np.array([11, 0], np.int32)


def padding(lengths, length=LENGTH):
    return (jnp.arange(length) < lengths[:, None])[:, None, None, :]


def spelled(edit=lambda s, bias, lengths: s, softmax=jax.nn.softmax, precision=None):
    def form(arrays, lengths):
        q, k, v, bias = arrays
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision=precision) / jnp.sqrt(q.shape[-1])
        return jnp.einsum("bhqk,bkhd->bqhd", softmax(edit(scores, bias, lengths)), v)

    return form


def by_hand(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def by_reciprocal(s):
    e = jnp.exp(s - jax.lax.stop_gradient(s.max(-1))[..., None])
    return (1 / e.sum(-1))[..., None] * e


def by_logsumexp(s):
    return jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))


def causal(s, bias, lengths):
    return jnp.where(jnp.tril(jnp.ones(s.shape[-2:])) == 0, -jnp.inf, s)


def padded(s, bias, lengths):
    return jnp.where(padding(lengths, s.shape[-1]), s, -1e9)


def anti_causal(s, bias, lengths):
    return jnp.where(jax.lax.broadcast_in_dim(jnp.tri(LENGTH, dtype=bool), s.shape, (3, 2)), s, -1e9)


def heads_first(arrays, lengths):
    q, k, v = (x.swapaxes(1, 2) for x in arrays[:3])
    return ops.matmul(ops.softmax(ops.matmul(0.3 * q, k.mT) + np.where(CAUSAL, 0, -1e4).astype("f")), v)


def keys_first(arrays, lengths):
    q, k, v, bias = arrays
    scores = jnp.einsum("bkhd,bqhd->kbqh", k, q) * 0.3 - bias.transpose(2, 1, 0)[:, None]
    return jnp.einsum("bkhd,kbqh->hdqb", v, jax.nn.softmax(scores, 0))


def heads_in_batch(arrays, lengths):
    q, k, v = (x.swapaxes(1, 2).reshape(-1, LENGTH, SIZE) for x in arrays[:3])
    scores = padded((q @ k.mT / 3).reshape(BATCH, HEADS, LENGTH, LENGTH), None, lengths)
    return jax.nn.softmax(scores).reshape(-1, LENGTH, LENGTH) @ v


def grouped(arrays, lengths):
    q, k, v, bias = arrays
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q.reshape(BATCH, LENGTH, 2, 2, SIZE), k[:, :, :2])
    weights = jax.nn.softmax(scores.reshape(BATCH, HEADS, LENGTH, LENGTH) / 3 + bias)
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights.reshape(scores.shape), v[:, :, :2])


def in_a_scan(arrays, lengths):
    q, k, v, _ = arrays
    mask = jnp.arange(LENGTH)[:, None] >= jnp.arange(LENGTH)
    layer = jax.checkpoint(lambda q, _: (q + jax.nn.dot_product_attention(q, k, v, mask=mask), None))
    return jax.lax.scan(layer, q, length=2)[0]


def library(kv_heads=HEADS, keys=LENGTH, attend=jax.nn.dot_product_attention, **options):
    def form(arrays, lengths):
        q, k, v, bias = arrays
        given = {"bias": bias[None], "mask": padding(lengths, k.shape[1]), "key_value_seq_lengths": lengths}
        named = {name: given[name] if value is ... else value for name, value in options.items()}
        return attend(q, k[:, :keys, :kv_heads], v[:, :keys, :kv_heads], **named)

    return form


# Each with whether its mask is found to be causal and nothing else.
FORMS = {
    "no mask": (spelled(), False),
    "causal by tril": (spelled(causal), True),
    "softmax by hand": (spelled(padded, by_hand), False),
    "softmax by a reciprocal": (spelled(causal, by_reciprocal), True),
    "softmax by logsumexp": (spelled(causal, by_logsumexp), True),
    "softmax by log_softmax": (spelled(padded, lambda s: jnp.exp(jax.nn.log_softmax(s))), False),
    "additive padding": (spelled(lambda s, _, n: s + (1.0 - padding(n)) * -1e9), False),
    "soft additive padding": (spelled(lambda s, _, n: s + (1.0 - padding(n)) * -1e4), False),
    "two fills": (spelled(lambda s, b, n: padded(jnp.where(CAUSAL, s, LOWEST), b, n)), False),
    "left padding": (spelled(lambda s, _, n: jnp.where(CAUSAL & ~padding(n), s, LOWEST)), False),
    "bias, then a scale": (spelled(lambda s, b, n: padded(s + b, b, n) * 0.5), False),
    "nearly causal": (spelled(lambda s, *_: jnp.where(np.tri(LENGTH, k=1, dtype=bool), s, -1e9)), False),
    "strictly causal": (spelled(lambda s, *_: jnp.where(np.tri(LENGTH, k=-1, dtype=bool), s, -1e9)), False),
    "heads first, with our ops": (heads_first, True),
    "keys first": (keys_first, False),
    "heads in the batch": (heads_in_batch, False),
    "grouped": (grouped, False),
    "mask transposed by its broadcast": (spelled(anti_causal), False),
    "in a scan": (in_a_scan, True),
    "jax.nn causal": (library(is_causal=True), True),
    "jax.nn grouped": (library(2, is_causal=True), True),
    "jax.nn bias and mask": (library(1, bias=..., mask=...), False),
    "jax.nn lengths": (library(key_value_seq_lengths=..., is_causal=True), False),
    "jax.nn fewer keys": (library(keys=10, is_causal=True), False),
    "our op": (library(2, attend=ops.attention, causal=True), True),
    "our op, fewer keys": (library(keys=10, attend=ops.attention, causal=True), False),
    "our op, infinite bias": (
        library(attend=ops.attention, bias=np.where(CAUSAL.T & ~CAUSAL, 1, -np.inf)),
        False,
    ),
    "our op, masked": (library(attend=ops.attention, causal=True, mask=..., bias=...), False),
}


def weights_returned(arrays, lengths):
    q, k, v, _ = arrays
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 3)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights


def draws(s):
    return jax.random.bernoulli(jax.random.key(0), 0.9, s.shape)


def dropped(s):
    return jnp.where(draws(s), jax.nn.softmax(s) / 0.9, 0)


def sum_of_another_row(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1)[:, :, None, :]


# Each with a phrase of its reason.
NEAR_MISSES = {
    "weights returned": (weights_returned, "read elsewhere"),
    "dropout": (spelled(softmax=dropped), "dropout"),
    "dropout by multiplying": (spelled(softmax=lambda s: jax.nn.softmax(s) * (draws(s) / 0.9)), "dropout"),
    "integer head mask": (
        spelled(softmax=lambda s: jnp.einsum("bhqk,h->bhqk", jax.nn.softmax(s), jnp.ones(HEADS, int))),
        "head mask",
    ),
    "softmax in a checkpoint": (spelled(softmax=jax.checkpoint(jax.nn.softmax)), "a checkpoint"),
    "softmax over queries": (spelled(softmax=lambda s: jax.nn.softmax(s, -2)), "does not run over the keys"),
    "softmax over heads too": (spelled(softmax=lambda s: jax.nn.softmax(s, (1, 3))), "over the keys"),
    "sum of another row": (spelled(softmax=sum_of_another_row), "its own rows"),
    "softmax plus one": (spelled(softmax=lambda s: jnp.exp(s) / (1 + jnp.exp(s).sum(-1)[..., None])), "add"),
    "capped scores": (spelled(lambda s, *_: 5 * jnp.tanh(s / 5)), "tanh"),
    "mild fill": (spelled(lambda s, _, n: jnp.where(padding(n), s, -3.0)), "fills in"),
    "scaled by data": (spelled(lambda s, b, _: s * b), "scaled by"),
    "gradient stopped": (spelled(lambda s, *_: jax.lax.stop_gradient(s)), "stop_gradient"),
    "logsumexp of an empty row": (spelled(padded, by_logsumexp), "fully masked row"),
    "highest precision": (spelled(precision="highest"), "own precision"),
}
