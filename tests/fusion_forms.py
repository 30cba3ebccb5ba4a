"""The table of each kind of fusion. The longer ones are in `forms`, which says what a table is."""

import attention_forms
import jax
import jax.numpy as jnp
import numpy as np
from forms import (
    Table,
    cross_entropy,
    depthwise,
    float8_weights,
    layer_norm,
    lookup,
    mlp,
    patches,
    permutation,
    projections,
    ragged_dot,
    stem,
    upsampling,
)
from forms.cross_entropy import head, integer_loss, small_head, taken
from jax import lax
from mixed import normal

from amp.graph import ops


def routed(mix):
    def fn(w, x):
        gates = jax.nn.softmax(x @ w[0])
        return mix(gates, jnp.einsum("td,edf->tef", x, w[1])) @ w[1][0]

    return fn, (normal(0, 16, 8), normal(1, 8, 16, 16, scale=0.2)), normal(2, 32, 16)


def top_two(gates, experts):
    best, chosen = lax.top_k(gates, 2)
    return jnp.einsum("tk,tkf->tf", best, jnp.take_along_axis(experts, chosen[..., None], 1))


def shared_queries(arrays, _):
    q, k, v = (x[:, :, 0] for x in arrays[:3])
    return jax.nn.softmax(jnp.einsum("qd,bkd->bqk", q[0], k)) @ v


ATTENTION = Table(
    {name: (form, *attention_forms.arguments()) for name, (form, _) in attention_forms.FORMS.items()},
    {
        name: ((form, *attention_forms.arguments()), phrase)
        for name, (form, phrase) in attention_forms.NEAR_MISSES.items()
    }
    | {
        "heads of 12": ((attention_forms.spelled(), *attention_forms.arguments(size=12)), "multiple of 8"),
        "heads of 264": ((attention_forms.spelled(), *attention_forms.arguments(size=264)), "264"),
        "four keys": ((attention_forms.spelled(), *attention_forms.arguments(4)), "gains nothing in half"),
        "a router over all experts": (routed(lambda g, e: jnp.einsum("te,tef->tf", g, e)), None),
        "a router that multiplies": (routed(lambda g, e: (g[..., None] * e).sum(1)), None),
        "a router with expert biases": (routed(lambda g, e: jnp.einsum("te,tef->tf", g, e) + g @ e[0]), None),
        "an expected value": (routed(lambda g, e: (g @ e[0, :, 0])[:, None] * e[:, 0]), None),
        "queries that a batch shares": ((shared_queries, *attention_forms.arguments()), "same batch axes"),
        "a router of the top two": (routed(top_two), None),
    },
)

PICK = Table(
    {
        "later classes": small_head(lambda x, y: integer_loss(x[..., 8:], y // 2)),
        "summed logits": small_head(lambda x, y: integer_loss(x.cumsum(1), y)),
        "over tokens": small_head(lambda x, y: x.mean(-1) - taken(jax.nn.log_softmax(x, 1), y)),
    },
    {
        name: (small_head(loss), None)
        for name, loss in {
            "rows reversed": lambda x, y: jax.nn.log_softmax(x[0])[jnp.arange(16)[::-1], y[0]],
            "two labels a row": lambda x, y: jnp.take_along_axis(
                jax.nn.log_softmax(x), jnp.stack([y, y // 2], -1), -1
            ),
            "columns": lambda x, y: jax.nn.log_softmax(x)[..., y[0]],
            "fused whole": integer_loss,
        }.items()
    },
)


def matmul(rows, terms, columns, **options):
    weights = normal(0, rows, terms), normal(1, terms, columns, scale=0.05)
    return lambda w: jnp.tanh(jnp.matmul(*w, **options)), weights


PADDING = Table(
    {
        "odd terms": matmul(64, 515, 128),
        "odd columns": matmul(64, 128, 515),
        "a head whose loss is not fused": head(lambda x, y: integer_loss(x, (x > 99).argmax(-1))),
    },
    {
        "odd rows": (matmul(515, 128, 64), None),
        "aligned": (matmul(64, 520, 128), None),
        "short": (matmul(512, 99, 99), None),
        "fp32": (matmul(64, 515, 128, precision="highest"), "its own precision"),
    },
)


def two_layers(rows, width, product=jnp.matmul):
    weights = normal(0, width, width, scale=0.2), normal(1, width, 8, scale=0.2)
    return lambda w, x: jnp.tanh(product(x, w[0])) @ w[1], weights, normal(2, rows, width)


FLOAT8 = Table(
    {
        "matmul": two_layers(32, 32),
        "ours": two_layers(32, 32, ops.linear),
        "weight first": two_layers(32, 32, lambda x, w: (w @ x.T).T),
    },
    {
        "small": (two_layers(32, 16), "too small"),
        "unaligned": (two_layers(40, 40), "not aligned"),
        "fp32": (two_layers(32, 32, lambda x, w: jnp.matmul(x, w, precision="highest")), "own precision"),
    },
    {"dtype": "float8", "float8_min_size": 32},
)


def three_layers(activation, width=128):
    weights = [normal(i, 128, width, scale=0.1) for i in range(2)], normal(2, width, 128, scale=0.1)

    def fn(w, x):
        return activation(*(x @ up for up in w[0])) @ w[1] @ normal(3, 128, 8, scale=0.1)

    return fn, weights, normal(4, 128, 128)


FLOAT8_MLP = Table(
    {"gated": three_layers(lambda a, b: jax.nn.silu(a) * b), "plain": three_layers(lambda a, _: jnp.tanh(a))},
    {
        "unaligned": (three_layers(jnp.multiply, width=64), "multiples of 128"),
        "small": (three_layers(jnp.multiply, width=16), "does not take FP8"),
    },
    FLOAT8.options,
)


def standardised(variance, rows=5000):
    """Far from zero, where E[x^2] - E[x]^2 would cancel."""

    def fn(w, x):
        h = x @ w + 300
        return (h - h.mean(0)) * lax.rsqrt(variance(h))

    return fn, normal(0, 16, 8), normal(1, rows, 16)


VARIANCE = Table(
    {
        "var": standardised(lambda h: h.var(0)),
        "power": standardised(lambda h: ((h - h.mean(0)) ** 2).mean(0)),
        "product": standardised(lambda h: ((d := h - h.sum(0) * (1 / len(h))) * d).mean(0)),
    },
    {
        "another centre": (standardised(lambda h: ((h - 0.99 * h.mean(0)) ** 2).mean(0)), "plain mean"),
        "few terms": (standardised(lambda h: h.var(0), rows=32), "32 terms"),
        "mean of another axis": (standardised(lambda h: ((h - h.mean(1)[:, None]) ** 2).mean(0)), None),
        "fourth power": (standardised(lambda h: ((h - h.mean(0)) ** 4).mean(0)), None),
    },
)


def normed(steps, axis=0):
    def fn(w, x):
        h = x @ w[0] + 30
        centred = h - h.mean(axis, keepdims=True)
        return jnp.tanh(steps(centred, lax.rsqrt(h.var(axis, keepdims=True) + 1e-5), w[1], w[2]))

    return fn, (normal(0, 16, 64), 1 + normal(1, 64, scale=0.1), normal(2, 64)), normal(3, 128, 16)


NORM = Table(
    {
        "scale and bias": normed(lambda d, r, scale, bias: d * r * scale + bias),
        "divided": normed(lambda d, r, scale, bias: bias + scale * (d / (1 / r))),
        "bias before the scale": normed(lambda d, r, scale, bias: (d * r + bias) * scale),
        "scales joined": normed(lambda d, r, scale, bias: d * (r * scale) + bias),
    },
    {
        "a layer norm": (normed(lambda d, r, scale, bias: d * r * scale + bias, axis=1), None),
        "one step": (normed(lambda d, r, scale, bias: d * r), None),
        "the divisor": (normed(lambda d, r, scale, bias: scale / (d + 50) + bias), None),
    },
)


def pooled(window, ties=np.round, **options):
    """The gradient of ties must go where JAX sends it."""

    def fn(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, window, window), (1, 2, 2), "SAME", **options)

    return fn, ties(normal(0, 2, 9, 8))


POOLING = Table(
    {"no ties": pooled(3, np.asarray), "3 x 3": pooled(3), "2 x 2": pooled(2)},
    {"5 x 5": (pooled(5), "25 elements"), "dilated": (pooled(2, window_dilation=(1, 2, 2)), "dilated")},
)

TABLES = {
    "attention": ATTENTION,
    "float8-weights": float8_weights.TABLE,
    "float8-mlp": FLOAT8_MLP,
    "float8-projections": projections.FLOAT8_TABLE,
    "float8": FLOAT8,
    "cross-entropy": cross_entropy.TABLE,
    "mlp": mlp.TABLE,
    "projections": projections.TABLE,
    "ragged_dot": ragged_dot.TABLE,
    "permutation": permutation.TABLE,
    "lookup": lookup.TABLE,
    "padding": PADDING,
    "pick": PICK,
    "layer-norm": layer_norm.TABLE,
    "variance": VARIANCE,
    "norm": NORM,
    "pooling": POOLING,
    "depthwise": depthwise.TABLE,
    "patches": patches.TABLE,
    "stem": stem.TABLE,
    "upsampling": upsampling.TABLE,
}
