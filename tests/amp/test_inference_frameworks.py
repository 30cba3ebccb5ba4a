"""`amp.inference` on the modules and caches of each framework."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mixed import TOLERANCE, compiled, distance, normal
from stock_models import import_nnx

import amp
from amp.graph import layers

X = normal(0, 2, 1, 64)


def by_rank(tree):
    """The dtypes of the vectors, and those of the larger arrays."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(getattr(x, "dtype", int), jnp.floating)]
    return [{str(x.dtype) for x in floats if (x.ndim > 1) == larger} for larger in (False, True)]


def test_linen_decodes_through_its_own_cache():
    attention = nn.MultiHeadDotProductAttention(2, decode=True, use_bias=False)
    variables = jax.jit(attention.init)(jax.random.key(0), jnp.zeros((2, 8, 64)))

    def step(params, cache, x):
        y, updated = attention.apply({"params": params, "cache": cache}, x, mutable=["cache"])
        return updated["cache"], y

    serve, given = amp.inference(step), (variables["params"], variables["cache"], X)
    params, cache, x = serve.cast(*given)
    cache, y = compiled(serve)(params, cache, x)
    assert by_rank((params, cache)) == [set(), {"bfloat16"}]
    assert cache["cache_index"] == 1
    assert distance(y, compiled(step)(*given)[1]) < TOLERANCE["bfloat16"]


def test_an_nnx_module_is_copied_and_its_cache_is_updated_in_half():
    nnx = import_nnx()
    module = nnx.MultiHeadAttention(2, 64, decode=True, use_bias=False, rngs=nnx.Rngs(0))
    module.init_cache((2, 8, 64))
    serve = amp.inference(lambda module, x: module(x))
    stored, x = serve.cast(module, X)
    y = nnx.jit(serve)(stored, x)
    assert by_rank(nnx.state(stored)) == [set(), {"bfloat16"}]
    assert by_rank(nnx.state(module)) == [set(), {"float32"}]
    assert (stored.cache_index[...], module.cache_index[...]) == (1, 0)
    assert np.any(stored.cached_key[...] != 0)
    assert distance(y, nnx.jit(lambda module, x: module(x))(module, X)) < TOLERANCE["bfloat16"]


def equinox_model():
    first, last = (eqx.nn.Linear(64, 64, use_bias=False, key=jax.random.key(i)) for i in range(2))
    model = eqx.nn.Sequential([first, eqx.nn.LayerNorm(64), eqx.nn.Lambda(jax.nn.gelu), last])
    return lambda model, x: jax.vmap(model)(x[:, 0]), (model, X), eqx.filter_jit


def haiku_model():
    hk = pytest.importorskip("haiku")

    def net(x):
        return hk.Linear(64, False)(hk.LayerNorm(-1, True, True)(hk.Linear(64, False)(x)))

    model = hk.without_apply_rng(hk.transform(net))
    return model.apply, (jax.jit(model.init)(jax.random.key(0), X), X), jax.jit


def nnx_model():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    first, last = (nnx.Linear(64, 64, use_bias=False, rngs=rngs) for _ in range(2))
    return lambda model, x: model(x), (nnx.Sequential(first, nnx.LayerNorm(64, rngs=rngs), last), X), nnx.jit


@pytest.mark.parametrize("make", [equinox_model, haiku_model, nnx_model])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8"])
def test_layers_are_stored_and_norms_are_not(make, dtype):
    fn, given, jit = make()
    serve = amp.inference(fn, dtype=dtype, float8_min_size=64)
    stored = serve.cast(*given)
    larger = {"float8_e4m3fn", "float32"} if dtype == "float8" else {"bfloat16"}  # With the scales.
    assert by_rank(stored[0]) == [{"float32"}, larger]
    assert distance(jit(serve)(*stored), jit(fn)(*given)) < (0.08 if dtype == "float8" else 0.03)


def test_a_built_model_is_served_in_evaluation_mode_under_its_own_policy():
    @amp.model(dtype="float16", deny=["param:last/weight"])
    def net(x):
        x = layers.dropout(layers.layer_norm(layers.linear(x, 64, name="first"), name="norm"), 0.5)
        return layers.linear(x, 64, name="last")

    params, state = net.init(jax.random.key(0), X)
    serve = amp.inference(net)
    stored = serve.cast(params, state, X)
    assert [name for name, array in stored[0].items() if array.dtype == jnp.float16] == ["first/weight"]
    with amp.full_precision():
        wanted = net.apply(params, state, X, training=False)
    assert distance(compiled(serve)(*stored), wanted) < TOLERANCE["float16"]
