"""Flax NNX: a call under autocast changes its modules as the plain call does."""

import copy
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from stock_models import import_nnx, product_dtypes

import amp

nnx = import_nnx()
RNG = np.random.default_rng(0)
X, Y = (jnp.asarray(RNG.normal(size=(16, 8)), jnp.float32) for _ in range(2))
HALF, FULL = {"float16"}, {"float32"}
autocast = functools.partial(amp.autocast, dtype="float16")


def linear(seed=0):
    def init(key, shape, dtype):
        return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / 3, dtype)

    return nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0))


class Net(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([linear(0), linear(1)])
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.layers[1](self.dropout(self.norm(self.layers[0](x))))

    def forward(self, x):
        return self(x)

    @autocast
    def decorated(self, x):
        return self(x)


def loss(model, x):
    return jnp.mean((model(x) - Y) ** 2)


def assert_same_state(got, want):
    got, want = (jax.tree.leaves_with_path(nnx.state(model)) for model in (got, want))
    assert [path for path, _ in got] == [path for path, _ in want]
    for (path, a), (_, b) in zip(got, want, strict=True):
        assert a.dtype == b.dtype
        if not jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            np.testing.assert_allclose(a, b, atol=5e-3, err_msg=str(path))


CALLS = {
    "argument": lambda model, x: autocast(lambda m, x: m(x))(model, x),
    "keyword": lambda model, x: autocast(lambda x, *, nets: nets["a"][0](x))(x, nets={"a": [model, "text"]}),
    "module": lambda model, x: autocast(model)(x),
    "bound method": lambda model, x: autocast(model.forward)(x),
    "decorated method": lambda model, x: model.decorated(x),
    "partial": lambda model, x: autocast(functools.partial(Net.forward, model))(x),
    "nnx.jit outside": nnx.jit(autocast(Net.forward)),
    "nnx.jit inside": autocast(nnx.jit(Net.forward)),
    "nnx.remat inside": autocast(nnx.remat(Net.forward)),
    "nested": autocast(autocast(Net.forward), dtype="bfloat16"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_statistics_and_random_streams_are_written_back(call):
    model, plain = Net(), Net()
    mean = model.norm.mean
    for _ in range(2):  # The second dropout mask is right only if the stream moved on.
        np.testing.assert_allclose(call(model, X), plain(X), atol=2e-2)
    assert_same_state(model, plain)
    assert model.norm.mean is mean
    graphdef, state = nnx.split(model)
    assert product_dtypes(lambda state: call(nnx.merge(graphdef, state), X), state) == [HALF] * 2


def test_no_tracer_leaks():
    model = Net()
    with jax.checking_leaks():
        assert jax.eval_shape(autocast(loss), model, X).shape == ()


def plain_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(loss)(model, x))


def scaled_step(model, optimizer, x):
    grads = nnx.grad(lambda model: amp.scale_loss(autocast(loss)(model, x), optimizer))(model)
    optimizer.update(model, amp.unscale(grads, optimizer))


def sgd(model, initial_scale=1024):
    scaled = amp.loss_scaled(optax.sgd(0.1, momentum=0.9), initial_scale=initial_scale)
    return nnx.Optimizer(model, scaled, wrt=nnx.Param)


@pytest.mark.parametrize("step", [scaled_step, autocast(plain_step)], ids=["loss", "whole step"])
def test_training_with_an_optimizer(step):
    model, plain = Net(), Net()
    for net, run in ((model, nnx.jit(step)), (plain, nnx.jit(plain_step))):
        optimizer = sgd(net)
        for _ in range(3):
            run(net, optimizer, X)
        assert amp.scaler_state(optimizer).good_steps == 3
    assert_same_state(model, plain)
    assert np.abs(model.layers[0].kernel[...] - linear(0).kernel[...]).max() > 0.02


def test_an_overflow_skips_the_update_and_lowers_the_scale():
    model = Net()
    optimizer = sgd(model, initial_scale=2**30)
    nnx.jit(scaled_step)(model, optimizer, X)
    assert amp.scaler_state(optimizer).skipped
    assert amp.scaler_state(optimizer).scale == 2**29
    np.testing.assert_array_equal(model.layers[0].kernel[...], linear(0).kernel[...])


class Sowing(nnx.Module):
    def __init__(self):
        self.linear = linear()

    def __call__(self, x):
        self.sow(nnx.Intermediate, "hidden", self.linear(x))
        return x


def test_sow_creates_and_then_extends_a_variable():
    model = Sowing()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*outside of 'nnx.capture", DeprecationWarning)
        autocast(model)(X)
        autocast(model)(2 * X)
    first, second = nnx.pop(model, nnx.Intermediate)["hidden"].get_value()
    np.testing.assert_allclose(first, model.linear(X), atol=1e-2)
    np.testing.assert_allclose(second, model.linear(2 * X), atol=1e-2)


def test_capture_collects_what_is_sown():
    model = Sowing()
    _, sown = nnx.capture(autocast(lambda model, x: model(x)), nnx.Intermediate)(model, X)
    np.testing.assert_allclose(sown["hidden"][0], model.linear(X), atol=1e-2)


def test_changes_that_are_not_to_a_variables_value_are_written_back():
    def edit(model, x):
        model.eval()
        model.total += model.layers[0](x).sum()
        model.history.append(x.mean())
        model.Latest = nnx.data({"x": x + 1})
        model.layers.append(model.layers[0])
        model.tied = nnx.Sequential(model.layers[1])
        model.norm.mean.set_metadata(note="seen")
        del model.dropout

    model, plain = Net(), Net()
    for net, call in ((model, autocast(edit)), (plain, edit)):
        net.total, net.history = jnp.zeros(()), nnx.data([])
        call(net, X / 8)
    assert_same_state(model, plain)
    assert model.norm.use_running_average
    assert model.norm.mean.get_metadata("note") == "seen"
    assert model.layers[2] is model.layers[0]
    assert model.tied.layers[0] is model.layers[1]


def test_shared_and_returned_objects_keep_their_identity():
    def count(first, second, counter):
        first.calls[...] += 1
        second.calls[...] += 1
        counter[...] += 1
        made = nnx.Param(first.kernel[...] + 1)
        return first, nnx.List([made, made])

    first, second = linear(0), linear(1)
    first.calls = second.calls = nnx.Variable(jnp.zeros(()))
    returned, made = autocast(count)(first, second, first.calls)
    assert first.calls[...] == 3
    assert returned is first
    assert made[0] is made[1]
    np.testing.assert_array_equal(made[0][...], first.kernel[...] + 1)


def test_modules_that_are_not_pytrees_and_variables_that_hold_refs():
    class Loose(nnx.Module, pytree=False):
        def __init__(self):
            self.layers = [linear()]
            self.total = nnx.Variable(jnp.zeros(8), ref=True)
            self.calls = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            self.total[...] += self.layers[0](x)[0]
            self.calls[...] += 1

    model = Loose()
    autocast(model)(X)
    np.testing.assert_allclose(model.total[...], linear()(X)[0], atol=1e-2)
    assert model.calls[...] == 1


def test_layers_stacked_for_scan():
    def forward(stack, x):
        return nnx.scan(lambda h, net: net(h), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, stack)

    model = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), Net())
    plain = copy.deepcopy(model)
    np.testing.assert_allclose(nnx.jit(autocast(forward))(model, X), nnx.jit(forward)(plain, X), atol=3e-2)
    assert_same_state(model, plain)


def test_a_module_that_is_only_read_can_be_closed_over():
    model = Net()
    model.eval()
    for fn in (autocast(model), autocast(lambda x: model(x)), lambda x: model.decorated(x)):
        assert product_dtypes(fn, X) == [HALF] * 2
        np.testing.assert_allclose(jax.jit(fn)(X), model(X), atol=2e-2)


@pytest.mark.parametrize(
    "wrap",
    [lambda m: autocast(lambda x: m(x)), lambda m: jax.jit(lambda x: autocast(m)(x))],
    ids=["in", "out"],
)
def test_changing_a_module_that_is_closed_over_says_what_to_do(wrap):
    model = Net()
    with pytest.raises(RuntimeError, match=r"(?s)NNX object.*test_frameworks_nnx.py.*as arguments"):
        wrap(model)(X)
    assert_same_state(model, Net())


@pytest.mark.parametrize("selector", ["param:layers/1/kernel", "param:model/layers/1", "param:layers.1.*"])
def test_a_weight_is_selected_by_its_path(selector):
    assert product_dtypes(autocast(loss, deny=[selector]), Net(), X) == [HALF, FULL]


def test_reports_name_the_weights_and_change_nothing():
    model = Net()
    assert "param:model/layers/0/kernel " in str(autocast(loss).report(model, X))
    assert "layers/0/kernel" in [value.name for value in autocast(model).graph(X).inputs]
    assert autocast(loss).report(nnx.eval_shape(Net), X).half_flops_share == 1
    assert_same_state(model, Net())


def test_a_wrapped_module_can_be_stored_in_another():
    model, plain = nnx.Module(), nnx.Module()
    with pytest.raises(ValueError, match=r"nnx\.data"):
        model.block = autocast(Net())
    model.block, plain.block = nnx.data(autocast(Net())), Net()
    got, want = (jax.tree.leaves(nnx.grad(lambda m: loss(m.block, X))(m)) for m in (model, plain))
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, atol=5e-3)
    got, want = (jax.tree.leaves(nnx.state(m, nnx.BatchStat)) for m in (model, plain))
    np.testing.assert_allclose(got, want, atol=5e-3)
