"""Optimizers that freeze leaves, and those that read the loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sharded
from expect import explained, same_bits
from jax import P
from jax.sharding import AxisType
from mixed import distance, normal

import amp
from amp.graph import init, layers

KEY, X, ADAM = jax.random.key(0), normal(0, 32, 8), optax.adam(0.01)
FROZEN, TRAINED = {"w": False, "base": True}, {"w": True, "base": False}


def partition(frozen, trained=ADAM):
    return optax.multi_transform({True: frozen, False: trained}, FROZEN)


def needs_a_gain():
    return optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda g, state, params=None, *, gain, **_: (optax.tree.scale(gain, g), state)
    )


FREEZERS = {
    "multi_transform": partition(optax.set_to_zero()),
    "selective_transform": optax.selective_transform(optax.adamw(0.01), freeze_mask=FROZEN),
    "freeze last": optax.chain(optax.adamw(0.01, eps=1e-4), optax.freeze(FROZEN)),
    "freeze first": optax.chain(optax.freeze(FROZEN), optax.sgd(0.01, momentum=0.9)),
    "masked": optax.chain(optax.masked(ADAM, TRAINED), optax.masked(optax.set_to_zero(), FROZEN)),
    "a rate of zero": partition(optax.sgd(0.0)),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), partition(optax.set_to_zero())),
    "accumulated": optax.MultiSteps(partition(optax.set_to_zero()), 2),
    "scheduled": optax.chain(partition(optax.set_to_zero()), optax.scale_by_schedule(lambda n: 1 / (n + 1))),
}
BASES = {
    "bfloat16": jnp.full(3, 1.5, jnp.bfloat16),
    "float16": jnp.full(3, 1.5, jnp.float16),
    "int32": jnp.full(3, 2**24 + 1),  # It would not survive a float update.
    "uint8": jnp.full(3, 255, jnp.uint8),
    "bool": jnp.ones(3, bool),
}


def loss_of(params):
    return jnp.sum(params["w"] * (params["base"].astype(jnp.float32) % 7))


@pytest.mark.parametrize("base", BASES.values(), ids=BASES)
@pytest.mark.parametrize("inner", FREEZERS.values(), ids=FREEZERS)
def test_frozen_leaves_stay_and_the_rest_trains(inner, base):
    opt, start = amp.loss_scaled(inner, initial_scale=4), {"w": jnp.ones(3), "base": base}

    @jax.jit
    def step(params, state, gain):
        _, grads = amp.value_and_grad(lambda p: gain * loss_of(p), state)(params)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state = step(*step(start, opt.init(start), 1.0), 1.0)
    assert same_bits(params["base"], base) and (params["w"] < 1).all() and not state.total_skipped
    after, state = step(params, state, np.inf)
    assert same_bits(after, params) and state.skipped


@pytest.mark.parametrize("base", BASES.values(), ids=BASES)
def test_masked_with_gradients_that_are_stopped(base):
    opt, params = amp.loss_scaled(optax.masked(ADAM, TRAINED)), {"w": jnp.ones(3), "base": base}
    grads = jax.grad(lambda p: loss_of({**p, "base": jax.lax.stop_gradient(p["base"])}), allow_int=True)(
        params
    )
    after = optax.apply_updates(params, opt.update(grads, opt.init(params), params)[0])
    assert same_bits(after["base"], base) and (after["w"] < 1).all()


@pytest.mark.parametrize("trained", [ADAM, optax.sgd(0.1)], ids=["adam", "sgd"])
def test_labels_that_go_by_dtype(trained):
    def labels(tree):
        return jax.tree.map(lambda leaf: leaf.dtype != jnp.float32, tree)

    opt = amp.loss_scaled(optax.multi_transform({True: optax.set_to_zero(), False: trained}, labels))
    params = {"w": jnp.ones(3), "base": BASES["bfloat16"], "table": BASES["int32"]}
    _, grads = amp.value_and_grad(loss_of, state := opt.init(params))(params)
    after = optax.apply_updates(params, jax.jit(opt.update)(grads, state, params)[0])
    assert (after.pop("w") < 1).all() and same_bits(after, {name: params[name] for name in after})


def test_the_gradient_of_a_frozen_half_leaf_is_neither_checked_nor_computed():
    opt = amp.loss_scaled(FREEZERS["multi_transform"])
    params = {"w": jnp.ones((8, 8)), "base": jnp.ones((8, 8), jnp.float16)}
    state = opt.init(params)
    assert not opt.update({**params, "base": np.inf * params["base"]}, state, params)[1].skipped

    def step(params):
        _, grads = amp.value_and_grad(lambda p: jnp.sum(jnp.tanh(X @ p["base"]) @ p["w"]), state)(params)
        return opt.update(grads, state, params)

    assert jax.jit(step).lower(params).as_text().count("dot_general") == 2  # X @ base, and w's gradient.


@pytest.mark.parametrize(
    "inner",
    [
        optax.sgd(optax.linear_schedule(0.0, 1.0, 100)),
        optax.lion(0.01),
        optax.lbfgs(),
        optax.MultiSteps(ADAM, 4),
        partition(optax.sgd(1e-9), optax.set_to_zero()),
        optax.masked(ADAM, FROZEN),
        optax.chain(optax.freeze(FROZEN), optax.adamw(0.01)),
    ],
    ids=["warm-up", "sign", "line search", "accumulated", "the wrong label", "the wrong mask", "decay alone"],
)
def test_a_half_leaf_that_is_trained_is_refused(inner):
    with explained(TypeError, "['base'] is bfloat16", ".init(", "astype(jnp.float32)"):
        amp.loss_scaled(inner).init({"w": jnp.ones(3), "base": BASES["bfloat16"]})


def test_the_refusal_names_the_trained_leaf_and_not_a_frozen_one_before_it():
    with explained(TypeError, "['w'] is float16", ".init(", "freeze"):
        amp.loss_scaled(FREEZERS["clipped"]).init(dict.fromkeys(FROZEN, BASES["float16"]))


def test_an_optimizer_with_arguments_of_its_own_is_judged_when_it_has_them():
    params = {"w": jnp.ones(3), "base": BASES["bfloat16"]}
    opt = amp.loss_scaled(partition(optax.set_to_zero(), needs_a_gain()))
    assert opt.update(params, opt.init(params), params, gain=2.0)[0]["w"].tolist() == [2] * 3
    opt = amp.loss_scaled(needs_a_gain())
    with explained(TypeError, "['base'] is bfloat16", "opt.update(", "astype(jnp.float32)"):
        opt.update(params, opt.init(params), params, gain=2.0)


def test_an_argument_with_no_float_in_it_cannot_be_differentiated():
    with pytest.raises(TypeError, match="int32"):
        amp.value_and_grad(lambda n: 2.0 * n, amp.loss_scaled(ADAM).init(X))(3)


@pytest.mark.parametrize("base", BASES.values(), ids=BASES)
@pytest.mark.parametrize(
    "wrap", [optax.chain, functools.partial(amp.loss_scaled, initial_scale=4)], ids=["bare", "scaled"]
)
def test_train_step_takes_frozen_leaves(wrap, base):
    net = amp.model(lambda: loss_of({name: layers.param(name, (3,), init.zeros()) for name in FROZEN}))
    opt, params = wrap(FREEZERS["clipped"]), {"w": jnp.ones(3), "base": base}
    after, *_ = amp.train_step(net, opt)(params, {}, opt.init(params))
    assert same_bits(after["base"], base) and (after["w"] < 1).all()


def regression(x, gain=1.0):
    return gain * jnp.mean((layers.linear(x, 8) - 2 * x) ** 2)


def train(net, opt, steps, *batch):
    params, state = net.init(KEY, *batch)
    step, opt_state = amp.train_step(net, opt), opt.init(params)
    for _ in range(steps):
        params, state, opt_state, loss = step(params, state, opt_state, *batch)
    return params, opt_state, loss


READERS = {
    "reduce_on_plateau": optax.chain(ADAM, optax.contrib.reduce_on_plateau(patience=1, rtol=0.5)),
    "polyak_sgd": optax.polyak_sgd(10.0),
    "momo": optax.contrib.momo(),
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(9.0), optax.scale_by_backtracking_linesearch(9, store_grad=True)),
    "accumulated": optax.MultiSteps(optax.polyak_sgd(10.0), 2),
}


@pytest.mark.parametrize(("name", "scaled"), [*((name, True) for name in READERS), ("accumulated", False)])
def test_an_optimizer_that_reads_the_loss_steps_as_in_a_loop_of_ones_own(name, scaled):
    net, inner = amp.model(regression, level="O0"), READERS[name]

    @jax.jit
    def step(params, state):
        def value_fn(params):
            return net.apply(params, {}, X)[0]

        value, grad = jax.value_and_grad(value_fn)(params)
        updates, state = inner.update(grad, state, params, value=value, grad=grad, value_fn=value_fn)
        return optax.apply_updates(params, updates), state

    start, _ = net.init(KEY, X)
    wanted, _ = step(*step(*step(start, inner.init(start))))
    assert distance(train(net, amp.loss_scaled(inner) if scaled else inner, 3, X)[0], wanted) < 1e-4
    assert distance(start, wanted) > 1e-3


def test_a_line_search_gets_gradients_that_fp16_would_flush():
    net = amp.model(regression, dtype="float16")
    params, state, _ = train(net, amp.loss_scaled(optax.lbfgs(), initial_scale=2**28), 1, X, 2.0**-24)
    wanted = jax.grad(lambda p: amp.model(net, level="O0").apply(p, {}, X, 2.0**-24)[0])(params)
    assert distance(optax.tree.get(state.inner, "grad"), wanted) < 0.01


def test_an_optimizer_that_differentiates_the_loss_twice():
    net = amp.model(regression, dtype="float16")
    opt = amp.loss_scaled(optax.contrib.sophia(0.1), initial_scale=64)
    assert train(net, opt, 30, X)[2] < 0.5 * train(net, opt, 1, X)[2]


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_line_search_sees_the_whole_batch_on_every_device(check_vma):
    net, opt = amp.model(regression, level="O0"), amp.loss_scaled(optax.lbfgs(), axis_name="data")
    with sharded.on_the_cpu():
        params, _ = net.init(KEY, X)
        specs = {"in_specs": (P(), P(), P(), P("data")), "out_specs": P(), "check_vma": check_vma}
        step = jax.shard_map(amp.train_step(net, opt), mesh=sharded.mesh_of("data", AxisType.Auto), **specs)
        got, *_ = jax.jit(step)(params, {}, opt.init(params), X)
        assert distance(got, train(net, optax.lbfgs(), 1, X)[0]) < 1e-4


@pytest.mark.parametrize("wrap", [lambda opt: opt, amp.loss_scaled, optax.chain])
def test_an_optimizer_gets_only_the_arguments_that_it_names(wrap):
    def update(grads, state, params=None, *, value):
        return grads, value

    strict = optax.GradientTransformationExtraArgs(lambda _: jnp.float32(0), update)
    _, state, loss = train(amp.model(regression), wrap(strict), 1, X)
    assert jax.tree.leaves(state)[-1] == loss


@pytest.mark.parametrize(("inner", "skipped"), [(READERS["reduce_on_plateau"], True), (ADAM, False)])
def test_an_infinite_loss_with_finite_gradients_is_skipped_only_where_it_is_read(inner, skipped):
    _, state, _ = train(amp.model(lambda x: regression(x) + np.inf), amp.loss_scaled(inner), 1, X)
    assert state.skipped == skipped
