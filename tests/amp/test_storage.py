"""What the backward pass keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mixed import TOLERANCE, compiled, distance, normal, with_gradient

import amp
from amp.graph import ops

TOKENS, WIDTH = 512, 16
WEIGHTS = [
    (normal(i, WIDTH, 4 * WIDTH, scale=0.2), normal(i, 4 * WIDTH), normal(i, 4 * WIDTH, WIDTH, scale=0.1))
    for i in range(3)
]
X = normal(9, TOKENS, WIDTH)


def traced_block(x, up, bias, down):
    h = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return x + jax.nn.gelu(h @ up + bias) @ down


def built_block(x, up, bias, down):
    return x + ops.linear(ops.gelu(ops.linear(ops.layer_norm(x), up, bias)), down)


def unrolled(block):
    def fn(weights, x):
        for layer in weights:
            x = block(x, *layer)
        return x

    return fn


def scanned(weights, x):
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *weights)
    return jax.lax.scan(lambda x, layer: (traced_block(x, *layer), None), x, stacked)[0]


def kept(fn, *args):
    return jax.tree.leaves(jax.eval_shape(lambda *given: jax.vjp(fn, *given)[1], *args))


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("fn", [unrolled(traced_block), unrolled(built_block), scanned])
def test_an_activation_keeps_only_its_half_input_and_output(fn, level):
    mixed = amp.autocast(fn, level=level)
    hidden = [x for x in kept(mixed, WEIGHTS, X) if x.shape[-2:] == (TOKENS, 4 * WIDTH)]
    assert {x.dtype for x in hidden} == {np.dtype(jnp.bfloat16)}
    assert sum(x.size for x in hidden) == 2 * len(WEIGHTS) * TOKENS * 4 * WIDTH
    got, wanted = compiled(lambda *a: (with_gradient(mixed)(*a), with_gradient(fn)(*a)))(WEIGHTS, X)
    assert distance(got, wanted) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(("level", "bytes_each"), [("O1", [4, 4, 4]), ("O2", [4, 2, 2])])
def test_a_norm_keeps_the_residual_stream_once(level, bytes_each):
    stream = [
        x for x in kept(amp.autocast(unrolled(traced_block), level=level), WEIGHTS, X) if x.shape == X.shape
    ]
    normalised = [2] * len(WEIGHTS)
    assert sorted(x.dtype.itemsize for x in stream) == sorted(bytes_each + normalised)


def test_dropout_keeps_a_mask_and_not_its_random_bits():
    def fn(w, x):
        h = jnp.tanh(x @ w)
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, h.shape), h / 0.9, 0) @ w.T

    hidden = [x for x in kept(amp.autocast(fn), WEIGHTS[0][0], X) if x.shape == (TOKENS, 4 * WIDTH)]
    assert sorted(x.dtype.itemsize for x in hidden) == [1, 2, 2]
