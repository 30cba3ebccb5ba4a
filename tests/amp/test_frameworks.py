"""Flax linen, Equinox and Haiku under autocast and the loss scaler."""

import functools
import os
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from stock_models import product_dtypes

import amp

RNG = np.random.default_rng(0)
X, Y = (jnp.asarray(RNG.normal(size=(16, 8)), jnp.float32) for _ in range(2))
KEY = jax.random.key(0, impl="unsafe_rbg")
HALF, FULL = {"float16"}, {"float32"}
WRAP_APPLY = r"(?s)holding tracers.*test_frameworks.py.*wrap the whole `apply`"
autocast = functools.partial(amp.autocast, dtype="float16")


def assert_close(got, want, atol=2e-2):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert jnp.result_type(a) == jnp.result_type(b)
        np.testing.assert_allclose(a, b, atol=atol)


def scaled_sgd():
    return amp.loss_scaled(optax.sgd(0.1), initial_scale=1024)


def test_no_framework_is_imported():
    code = (
        "import sys, amp; amp.autocast(lambda x: x)(1.0); amp.loss_scaled;"
        "sys.exit(bool({'flax', 'equinox', 'haiku'} & set(sys.modules)))"
    )
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        h = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(8)(x))
        self.sow("intermediates", "hidden", h)
        return nn.Dense(8, name="head")(nn.Dropout(0.5, deterministic=not train)(h))


@pytest.fixture(scope="module")
def variables():
    return jax.jit(lambda: Linen().init(KEY, X, train=False))()


def test_linen_apply_with_mutable_and_rngs(variables):
    def call(apply):
        mutable = ["batch_stats", "intermediates"]
        return apply(variables, X, train=True, mutable=mutable, rngs={"dropout": KEY})

    want = jax.jit(lambda: call(Linen().apply))()
    assert np.abs(want[1]["batch_stats"]["BatchNorm_0"]["mean"]).max() > 0.1
    assert_close(call(autocast(Linen().apply)), want)
    assert product_dtypes(lambda: call(autocast(Linen().apply))) == [HALF] * 2


def test_linen_train_state(variables):
    @jax.jit
    def step(state):
        def loss(params):
            return jnp.mean((state.apply_fn({**variables, "params": params}, X, train=False) - Y) ** 2)

        return state.apply_gradients(grads=amp.value_and_grad(loss, state)(state.params)[1])

    got, want = (
        step(step(TrainState.create(apply_fn=apply, params=variables["params"], tx=scaled_sgd())))
        for apply in (autocast(Linen().apply), Linen().apply)
    )
    assert amp.scaler_state(got).good_steps == 2
    assert_close(got.params, want.params, atol=1e-3)
    assert np.abs(got.params["head"]["kernel"] - variables["params"]["head"]["kernel"]).max() > 0.01


@pytest.mark.parametrize("selector", ["scope:head", "param:params/head/kernel"])
def test_linen_selectors(variables, selector):
    apply = autocast(Linen().apply, deny=[selector])
    assert product_dtypes(lambda v: apply(v, X, train=False), variables) == [HALF, FULL]


class WrapsSubmodule(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        return autocast(Linen(name="inner"))(x, train=train)


class WrapsOwnMethod(nn.Module):
    @autocast
    @nn.compact
    def __call__(self, x, *, train):
        return Linen(name="inner")(x, train=train)


@pytest.mark.parametrize("model", [WrapsSubmodule(), WrapsOwnMethod()], ids=["submodule", "method"])
def test_inside_a_linen_module_reading_works_and_writing_raises(model, variables):
    nested = {collection: {"inner": tree} for collection, tree in variables.items()}
    apply = functools.partial(model.apply, x=X, train=False)
    assert product_dtypes(apply, nested) == [HALF] * 2
    assert_close(jax.jit(apply)(nested), Linen().apply(variables, X, train=False))
    with pytest.raises(RuntimeError, match=WRAP_APPLY):
        model.init(KEY, X, train=False)
    with pytest.raises(RuntimeError, match=WRAP_APPLY):
        model.apply(nested, X, train=True, mutable=["batch_stats"], rngs={"dropout": KEY})


def test_other_routes_into_mutable_linen_state_raise(variables):
    with pytest.raises(RuntimeError, match=WRAP_APPLY):
        nn.init(lambda model: autocast(lambda: model(X, train=False))(), Linen())(KEY)
    bound = Linen().bind(variables, mutable=["batch_stats"], rngs={"dropout": KEY})
    with pytest.raises(RuntimeError, match=WRAP_APPLY):
        autocast(bound)(X, train=True)


def test_a_whole_linen_init_can_be_wrapped(variables):
    assert_close(jax.jit(lambda: autocast(Linen().init)(KEY, X, train=False))(), variables, atol=1e-6)


class Equinox(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    head: eqx.nn.Linear

    def __init__(self):
        self.first = eqx.nn.Linear(8, 8, key=KEY)
        self.norm = eqx.nn.BatchNorm(8, "batch", momentum=0.5, mode="batch")
        self.head = eqx.nn.Linear(8, 8, key=jax.random.fold_in(KEY, 1))

    def __call__(self, x, state):
        h, state = self.norm(self.first(x), state)
        return self.head(eqx.nn.Dropout(0.5)(h, key=KEY)), state

    def forward(self, x, state):
        return self(x, state)

    @autocast
    def decorated(self, x, state):
        return self(x, state)


def batched(fn, state):
    return jax.vmap(fn, in_axes=(0, None), out_axes=(0, None), axis_name="batch")(X, state)


EQUINOX_CALLS = {
    "argument": autocast(batched),
    "module": lambda model, state: batched(autocast(model), state),
    "bound method": lambda model, state: batched(autocast(model.forward), state),
    "decorated method": lambda model, state: batched(model.decorated, state),
    "filter_jit outside": eqx.filter_jit(autocast(batched)),
    "filter_jit inside": autocast(eqx.filter_jit(batched)),
}


def gradient_and_state(call, model, state):
    def loss(model):
        out, new = call(model, state)
        return jnp.mean((out - Y) ** 2), new

    return eqx.filter_grad(loss, has_aux=True)(model)


@pytest.mark.parametrize("call", EQUINOX_CALLS.values(), ids=list(EQUINOX_CALLS))
def test_equinox_state_and_filtered_transformations(call):
    model, state = eqx.nn.make_with_state(Equinox)()
    run = eqx.filter_jit(gradient_and_state)
    assert_close(run(call, model, state), run(batched, model, state), atol=2e-3)
    assert product_dtypes(lambda state: gradient_and_state(call, model, state), state) == [HALF] * 5


def test_equinox_state_in_an_eager_call_and_a_report():
    model, state = eqx.nn.make_with_state(Equinox)()
    want = eqx.filter_jit(batched)(model, state)
    report = autocast(batched, deny=["param:head/weight"]).report(model, state)
    assert report.half_flops_share == 0.5
    assert "param:fn/first/weight " in str(report)
    assert_close(autocast(batched)(model, state), want)


def test_equinox_module_with_functions_for_leaves_under_the_scaler():
    model = eqx.nn.MLP(8, 8, 8, 1, key=KEY)
    opt_state = scaled_sgd().init(eqx.filter(model, eqx.is_array))

    def loss(model):
        return jnp.mean((jax.vmap(model)(X) - Y) ** 2)

    @eqx.filter_jit
    def gradient(model):
        grads = eqx.filter_grad(lambda model: amp.scale_loss(autocast(loss)(model), opt_state))(model)
        return amp.unscale(grads, opt_state)

    assert_close(gradient(model), eqx.filter_jit(eqx.filter_grad(loss))(model), atol=1e-3)
    assert autocast(lambda model: model)(model).activation is model.activation


def test_a_wrapped_equinox_module_keeps_its_gradient_inside_another():
    layer = eqx.nn.Linear(8, 8, key=KEY)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda model: model(X[0]).sum()))
    got, want = (jax.tree.leaves(gradient(eqx.nn.Sequential([f]))) for f in (autocast(layer), layer))
    assert_close(got, want, atol=2e-3)


@pytest.fixture
def hk():
    return pytest.importorskip("haiku")


def test_haiku_apply_with_state_and_rng(hk):
    @hk.transform_with_state
    def model(x, *, train):
        h = hk.BatchNorm(True, True, 0.5)(hk.Linear(8)(x), is_training=train)
        return hk.Linear(8, name="head")(hk.dropout(hk.next_rng_key(), 0.5, h))

    params, state = jax.jit(lambda: model.init(KEY, X, train=True))()
    opt_state = scaled_sgd().init(params)

    def step(apply, params):
        def loss(params):
            out, new = apply(params, state, KEY, X, train=True)
            return jnp.mean((out - Y) ** 2), new

        return amp.value_and_grad(loss, opt_state, has_aux=True)(params)

    got, want = (jax.jit(functools.partial(step, f))(params) for f in (autocast(model.apply), model.apply))
    assert_close(got, want, atol=5e-3)
    for selector in ("scope:head", "param:head/w"):
        apply = functools.partial(autocast(model.apply, deny=[selector]), train=True)
        assert product_dtypes(apply, params, state, KEY, X) == [HALF, FULL]


def test_inside_a_haiku_transform_reading_works_and_writing_raises(hk):
    def models(layer):
        return (hk.transform_with_state(lambda x, w=w: w(layer)(x)) for w in (lambda f: f, autocast))

    plain, wrapped = models(lambda x: hk.Linear(8)(x))
    arguments = *plain.init(KEY, X), KEY, X
    assert_close(wrapped.apply(*arguments), plain.apply(*arguments))
    assert product_dtypes(wrapped.apply, *arguments) == [HALF]
    with pytest.raises(RuntimeError, match=WRAP_APPLY):
        wrapped.init(KEY, X)

    for layer in (lambda x: hk.set_state("x", x + 1), lambda x: hk.dropout(hk.next_rng_key(), 0.5, x)):
        plain, wrapped = models(layer)
        with pytest.raises(RuntimeError, match=WRAP_APPLY):
            wrapped.apply(*plain.init(KEY, X), KEY, X)
