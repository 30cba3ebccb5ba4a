"""FP8: which matmuls take it, what they compute, and what happens to zeros and overflow."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from mixed import compiled, distance, normal, with_gradient

import amp
from amp.graph import ops, verify
from amp.graph._device import default_device

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
SMALL = {"dtype": "float8", "float8_min_size": 32}
WEIGHTS = (normal(0, 32, 64, scale=0.2), normal(1, 64, 32, scale=0.1), normal(2, 32, 32, scale=0.2))
X = normal(3, 2, 16, 32)


def network(weights, x):
    return jnp.tanh(ops.linear(jnp.tanh(x @ weights[0]), weights[1])) @ weights[2]


def outcomes(mixed, *args):
    return [(made, detail) for kind, made, detail in mixed.report(*args).fusions if kind == "float8"]


def matmul_types(fn, *args):
    text = jax.jit(fn).lower(*args).as_text()
    lines = (line for line in text.splitlines() if "dot_general" in line)
    return {tuple(re.findall(r"x(\w+)>", line)[-3:-1]) for line in lines}


def test_operands_are_e4m3_gradients_e5m2_and_the_head_is_bf16():
    mixed = amp.autocast(network, **SMALL)
    verify(mixed.graph(WEIGHTS, X))
    assert [made for made, _ in outcomes(mixed, WEIGHTS, X)] == [True, True, False]
    types = {
        tuple(sorted(name.split("x")[-1] for name in pair))
        for pair in matmul_types(with_gradient(mixed), WEIGHTS, X)
    }
    assert types == {("f8E4M3FN", "f8E4M3FN"), ("f8E4M3FN", "f8E5M2"), ("bf16", "bf16")}
    emulated = not default_device().has_float8
    assert ("emulated" in outcomes(mixed, WEIGHTS, X)[0][1]) == emulated


@pytest.mark.parametrize(
    ("sizes", "options", "phrase"),
    [
        ((256, 2048, 2048), {}, "E4M3"),
        ((256, 2048, 2032), {}, "too small"),
        ((256, 2048, 2056), {}, "not aligned"),
        ((64, 2048, 2048), {}, "waits for a large fp32 weight"),
        ((2, 2048, 2048), {"allow": ["product:0"]}, "too few"),
        ((256, 2048, 2048), {"wide": ["product:0"]}, "more than bfloat16"),
        ((256, 2048, 2048), {"fuse": False}, "E4M3"),
    ],
)
def test_the_default_sizes(sizes, options, phrase):
    rows, terms, columns = sizes
    args = [jax.ShapeDtypeStruct(s, np.float32) for s in ((rows, terms), (terms, columns), (columns, 4096))]
    mixed = amp.autocast(lambda x, w, head: jnp.tanh(x @ w) @ head, dtype="float8", **options)
    (_, first), (_, last) = outcomes(mixed, *args)
    assert phrase in first and ("head" in last or rows < 256)


def rounded(x, dtype):
    x = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    scale = 2 ** np.floor(np.log2(np.float32(ml_dtypes.finfo(dtype).max) / np.abs(x).max()))
    return (x * scale).astype(dtype).astype(np.float64) / scale


def off_the_ties(x, dtype):
    """2% below FP8 values. In bf16, random ones often lie midway, and XLA may skip that first rounding."""
    return (0.98 * rounded(x, dtype)).astype(np.float32)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("subscripts", ["abk,kn->abn", "kab,nk->abn", "ajk,knj->an", "eak,ekn->ean"])
def test_the_numerics_are_those_of_per_tensor_scaling(subscripts, size):
    sizes = {"a": 16, "b": 3, "e": 2, "j": 2, "k": 32, "n": 32}
    (left, right), out = subscripts.split("->")[0].split(","), subscripts.split("->")[1]
    x, w, g = (normal(i, *map(sizes.get, letters)) for i, letters in enumerate((left, right, out)))
    x, w = off_the_ties(x * np.float32(size), E4M3), off_the_ties(w, E4M3)
    g = off_the_ties(g, E5M2)
    mixed = amp.autocast(lambda xw, head: jnp.einsum(subscripts, *xw) @ head, **SMALL)

    def both(x, w):
        result, pullback = jax.vjp(lambda *xw: mixed(xw, np.eye(32, dtype="f")), x, w)
        return result, *pullback(g)

    x8, w8, g8 = (
        rounded(x, E4M3),
        rounded(w, E4M3),
        rounded(g, E5M2),
    )
    wanted = (
        np.einsum(subscripts, x8, w8),
        np.einsum(f"{out},{right}->{left}", g8, w8),
        np.einsum(f"{out},{left}->{right}", g8, x8),
    )
    # What is left is the rounding to bf16. Without FP8 the result would be off by 4%.
    assert distance(compiled(both)(x, w), tuple(part.astype(np.float32) for part in wanted)) < 2**-7


def test_zero_tensors_give_zeros():
    zeros = jax.tree.map(np.zeros_like, WEIGHTS)
    result, grads = compiled(with_gradient(amp.autocast(network, **SMALL)))(zeros, 0 * X)
    assert not any(np.any(part) for part in (result, *grads))


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("in_gradient", [False, True])
def test_a_non_finite_value_reaches_the_scaler(bad, in_gradient):
    mixed, optimizer = amp.autocast(network, **SMALL), amp.loss_scaled(optax.sgd(0.1))
    x, gain = X.copy(), np.ones_like(X)
    (gain if in_gradient else x)[1, 2, 3] = bad

    @compiled
    def step(x, gain):
        state = optimizer.init(WEIGHTS)
        _, grads = amp.value_and_grad(lambda w: jnp.mean(mixed(w, x) * gain), state)(WEIGHTS)
        return grads[0], optimizer.update(grads, state)[1]

    first_gradient, state = step(x, gain)
    assert state.skipped and not np.isfinite(first_gradient).all()


def test_forward_mode_and_vmap_keep_working():
    def transformed(fn):
        per_example = jax.vmap(jax.grad(lambda w, x: jnp.sum(fn(w, x) ** 2)), (None, 0))
        return per_example(WEIGHTS, X), jax.jvp(lambda w: fn(w, X), (WEIGHTS,), (WEIGHTS,))

    got, wanted = compiled(lambda: (transformed(amp.autocast(network, **SMALL)), transformed(network)))()
    # Up to eight FP8 roundings of 3% to 5% each lie on the way to a gradient.
    assert 0.01 < distance(got, wanted) < 0.05 * 8**0.5


@pytest.mark.parametrize("device", ["H100", "cpu"])
def test_attention_never_takes_it(device):
    def fn(q, k, v):
        return jax.nn.softmax(q @ k.mT) @ v @ WEIGHTS[2]

    mixed = amp.autocast(fn, device=device, **SMALL)
    assert [made for made, _ in outcomes(mixed, *normal(0, 3, 2, 32, 32))] == [False]
