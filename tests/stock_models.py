"""A transformer, a BatchNorm CNN and an LSTM from each framework's stock layers, behind one interface.

`stock_model("nnx", "transformer")` gives `loss(params, state, x, y) -> (loss, state)` and its arguments.
The transformers are causal. No model holds a cast.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import jaxprs_in_params

FRAMEWORKS = ("linen", "nnx", "equinox", "haiku")
KINDS = ("transformer", "cnn", "lstm")
BATCH, LENGTH, CLASSES, WIDTH, HEADS, CHANNELS = 16, 12, 10, 32, 2, 3
CAUSAL = np.tri(LENGTH, dtype=bool)


class StockModel(NamedTuple):
    loss: Callable[..., tuple[jax.Array, Any]]
    params: Any
    state: Any
    batch: tuple[jax.Array, jax.Array]

    @property
    def args(self) -> tuple[Any, ...]:
        return self.params, self.state, *self.batch


def import_nnx():
    """NNX reads JAX's private names, so a new JAX can come before a Flax that works with it."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@functools.cache
def stock_model(framework: str, kind: str) -> StockModel:
    """Skips the test if the framework cannot be imported."""
    x, y = map(jnp.asarray, _data(kind))
    build = {"linen": _linen, "nnx": _nnx, "equinox": _equinox, "haiku": _haiku}[framework]
    # The default generator takes longer to compile than the models do.
    apply, params, state = build(kind, jax.random.key(0, impl="unsafe_rbg"), x)

    def loss(params, state, x, y):
        logits, state = apply(params, state, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), state

    return StockModel(loss, params, state, (x, y))


def _data(kind: str) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    if kind == "cnn":
        labels = rng.integers(CLASSES, size=BATCH)
        images = rng.normal(size=(CLASSES, 8, 8, CHANNELS))[labels] + rng.normal(size=(BATCH, 8, 8, CHANNELS))
        return images.astype(np.float32), labels
    # Each label is the previous token, which only attention or a carry can supply.
    tokens = rng.integers(CLASSES, size=(BATCH, LENGTH + 1))
    return tokens[:, 1:], tokens[:, :-1]


def product_dtypes(fn: Callable[..., Any], *args: Any) -> list[set[str]]:
    """The operand dtypes of every matmul and convolution in JAX's own trace of `fn`, bodies included."""

    def visit(jaxpr: Any) -> Iterator[set[str]]:
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("dot_general", "conv_general_dilated"):
                yield {operand.aval.dtype.name for operand in equation.invars}
            for body in jaxprs_in_params(equation.params):
                yield from visit(body)

    return list(visit(jax.make_jaxpr(fn)(*args).jaxpr))


class LinenTransformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        h = nn.Embed(CLASSES, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        h += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(h), mask=nn.make_causal_mask(tokens))
        inner = nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(h)))
        h += nn.Dense(WIDTH)(inner)
        return nn.Dense(CLASSES)(nn.LayerNorm()(h))


class LinenCNN(nn.Module):
    @nn.compact
    def __call__(self, h):
        for _ in range(2):
            h = nn.BatchNorm(use_running_average=False, momentum=0.9)(nn.Conv(16, (3, 3), use_bias=False)(h))
            h = nn.max_pool(nn.relu(h), (2, 2), (2, 2))
        return nn.Dense(CLASSES)(h.mean((1, 2)))


class LinenLSTM(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(CLASSES)(nn.RNN(nn.OptimizedLSTMCell(WIDTH))(nn.Embed(CLASSES, WIDTH)(tokens)))


def _linen(kind, key, x):
    model = {"transformer": LinenTransformer, "cnn": LinenCNN, "lstm": LinenLSTM}[kind]()
    state = jax.jit(model.init)(key, x)

    def apply(params, state, x):
        return model.apply({"params": params, **state}, x, mutable=["batch_stats"])

    return apply, state.pop("params"), state


def _nnx(kind, key, x):
    nnx = import_nnx()

    class Transformer(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(CLASSES, WIDTH, rngs=rngs)
            self.position = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
            self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(3))
            self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
            self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
            self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
            self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

        def __call__(self, tokens):
            h = self.embed(tokens) + self.position(jnp.arange(LENGTH))
            h += self.attention(self.norms[0](h), mask=nnx.make_causal_mask(tokens))
            h += self.down(nnx.gelu(self.up(self.norms[1](h))))
            return self.head(self.norms[2](h))

    def cnn(rngs):
        layers = []
        for channels in (CHANNELS, 16):
            layers += [
                nnx.Conv(channels, 16, (3, 3), use_bias=False, rngs=rngs),
                nnx.BatchNorm(16, momentum=0.9, rngs=rngs),
                lambda h: nnx.max_pool(nnx.relu(h), (2, 2), (2, 2)),
            ]
        return nnx.Sequential(*layers, lambda h: h.mean((1, 2)), nnx.Linear(16, CLASSES, rngs=rngs))

    def lstm(rngs):
        return nnx.Sequential(
            nnx.Embed(CLASSES, WIDTH, rngs=rngs),
            nnx.RNN(nnx.OptimizedLSTMCell(WIDTH, WIDTH, rngs=rngs), rngs=rngs),
            nnx.Linear(WIDTH, CLASSES, rngs=rngs),
        )

    make = {"transformer": Transformer, "cnn": cnn, "lstm": lstm}[kind]
    graphdef, params, state = jax.jit(lambda key: nnx.split(make(nnx.Rngs(key)), nnx.Param, ...))(key)

    def apply(params, state, x):
        model = nnx.merge(graphdef, params, state, copy=True)
        return model(x), nnx.state(model, nnx.Not(nnx.Param))

    return apply, params, state


class EquinoxTransformer(eqx.Module):
    embed: eqx.nn.Embedding
    position: eqx.nn.Embedding
    norms: list[eqx.nn.LayerNorm]
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    head: eqx.nn.Linear

    def __init__(self, keys):
        self.embed = eqx.nn.Embedding(CLASSES, WIDTH, key=keys[0])
        self.position = eqx.nn.Embedding(LENGTH, WIDTH, key=keys[1])
        self.norms = [eqx.nn.LayerNorm(WIDTH) for _ in range(3)]
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=keys[2])
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, 1, jax.nn.gelu, key=keys[3])
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=keys[4])

    def __call__(self, tokens, state):
        h = jax.vmap(self.embed)(tokens) + self.position.weight
        normed = jax.vmap(self.norms[0])(h)
        h += self.attention(normed, normed, normed, mask=CAUSAL)
        h += jax.vmap(self.mlp)(jax.vmap(self.norms[1])(h))
        return jax.vmap(self.head)(jax.vmap(self.norms[2])(h)), state


def _equinox_cnn(keys):
    layers = [eqx.nn.Lambda(lambda image: image.transpose(2, 0, 1))]
    for channels, key in zip((CHANNELS, 16), keys, strict=False):
        layers += [
            eqx.nn.Conv2d(channels, 16, 3, padding=1, use_bias=False, key=key),
            eqx.nn.BatchNorm(16, "batch", momentum=0.9, mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.MaxPool2d(2, 2),
        ]
    head = eqx.nn.Linear(16, CLASSES, key=keys[2])
    return eqx.nn.Sequential([*layers, eqx.nn.Lambda(lambda h: h.mean((1, 2))), head])


class EquinoxLSTM(eqx.Module):
    embed: eqx.nn.Embedding
    cell: eqx.nn.LSTMCell
    head: eqx.nn.Linear

    def __init__(self, keys):
        self.embed = eqx.nn.Embedding(CLASSES, WIDTH, key=keys[0])
        self.cell = eqx.nn.LSTMCell(WIDTH, WIDTH, key=keys[1])
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=keys[2])

    def __call__(self, tokens, state):
        def step(carry, x):
            carry = self.cell(x, carry)
            return carry, carry[0]

        _, h = jax.lax.scan(step, (jnp.zeros(WIDTH), jnp.zeros(WIDTH)), jax.vmap(self.embed)(tokens))
        return jax.vmap(self.head)(h), state


def _equinox(kind, key, x):
    make = {"transformer": EquinoxTransformer, "cnn": _equinox_cnn, "lstm": EquinoxLSTM}[kind]
    init = eqx.filter_jit(eqx.nn.make_with_state(make))
    model, state = init(jax.random.split(key, 5))
    params, static = eqx.partition(model, eqx.is_array)

    def apply(params, state, x):
        model = eqx.combine(params, static)
        return jax.vmap(model, in_axes=(0, None), out_axes=(0, None), axis_name="batch")(x, state)

    return apply, params, state


def _haiku(kind, key, x):
    hk = pytest.importorskip("haiku")

    def transformer(tokens):
        def norm(h):
            return hk.LayerNorm(-1, create_scale=True, create_offset=True)(h)

        h = hk.Embed(CLASSES, WIDTH)(tokens) + hk.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        attention = hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=hk.initializers.VarianceScaling())
        normed = norm(h)
        h += attention(normed, normed, normed, mask=CAUSAL[None, None])
        h += hk.nets.MLP([2 * WIDTH, WIDTH], activation=jax.nn.gelu)(norm(h))
        return hk.Linear(CLASSES)(norm(h))

    def cnn(h):
        for _ in range(2):
            h = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(16, 3, with_bias=False)(h), is_training=True)
            h = hk.max_pool(jax.nn.relu(h), (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return hk.Linear(CLASSES)(h.mean((1, 2)))

    def lstm(tokens):
        core, h = hk.LSTM(WIDTH), hk.Embed(CLASSES, WIDTH)(tokens)
        h, _ = hk.dynamic_unroll(core, h, core.initial_state(len(tokens)), time_major=False)
        return hk.Linear(CLASSES)(h)

    forward = {"transformer": transformer, "cnn": cnn, "lstm": lstm}[kind]
    model = hk.without_apply_rng(hk.transform_with_state(forward))
    return model.apply, *jax.jit(model.init)(key, x)
