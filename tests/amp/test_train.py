import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from expect import explained, same_bits

import amp
from amp.graph import init, layers

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)


@amp.model(dtype="float16")
def net(x, gain):
    h = layers.dropout(layers.batch_norm(layers.linear(x, 8)), 0.25)
    y = layers.linear(h, 8)
    return gain * jnp.mean((y - x) ** 2), {"y": y}


ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.01, 9)))
OPT = amp.loss_scaled(ADAMW, initial_scale=256)
STEP = amp.train_step(net, OPT)


@pytest.fixture(scope="module")
def run():
    """The params, state and optimizer state after one step."""
    params, state = jax.jit(net.init)(KEY, X, 1.0)
    *after, (loss, aux) = STEP(params, state, OPT.init(params), X, 1.0, key=KEY)
    assert (loss.dtype, aux["y"].shape, after[2].skipped) == (jnp.float32, X.shape, False)
    assert not same_bits(after[0], params)
    assert not same_bits(after[1], state)
    return after


@pytest.mark.parametrize(("x", "gain"), [(X, 1e9), (X * 1e5, 1.0)], ids=["backward", "forward"])
def test_an_overflow_leaves_everything_but_the_scaler_bit_for_bit(run, x, gain):
    params, state, opt_state, _ = STEP(*run, x, gain, key=KEY)
    assert same_bits((params, state, opt_state.inner), (*run[:2], run[2].inner))
    assert (opt_state.skipped, opt_state.total_skipped, opt_state.scale) == (True, 1, 128)

    params, _, opt_state, _ = STEP(params, state, opt_state, X, 1.0, key=KEY)
    assert (opt_state.skipped, opt_state.total_skipped) == (False, 1)
    assert not same_bits(params, run[0])


def test_a_step_keeps_its_types_and_stays_on_the_device(run):
    batch = jax.device_put((X, 1.0))
    with jax.transfer_guard("disallow"):
        *after, _ = STEP(*run, *batch, key=KEY)
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, run)


def test_the_state_can_be_donated_and_training_switched_off(run):
    params, state = jax.tree.map(jnp.copy, run[:2])
    _, frozen, _, _ = amp.train_step(net, OPT, donate=True)(
        params, state, OPT.init(params), X, gain=1.0, training=False
    )
    assert params["linear_0/weight"].is_deleted()
    assert same_bits(frozen, run[1])


def regression(x, target, gain=1.0):
    y = layers.linear(x, 8, bias=False, weight_init=init.constant(np.eye(8)))
    return gain * jnp.mean((y - x @ target) ** 2)


def progress(model, optimizer, *batch, weights=jnp.float32):
    """The last loss as a share of the first."""
    params, state = model.init(KEY, *batch)
    params = jax.tree.map(lambda p: p.astype(weights), params)
    step, opt_state, losses = amp.train_step(model, optimizer), optimizer.init(params), []
    for _ in range(200):
        params, state, opt_state, loss = step(params, state, opt_state, *batch)
        losses.append(loss)
    return float(losses[-1]) / float(losses[0])


def test_small_gradients_stall_without_loss_scaling():
    model, sgd = amp.model(regression, dtype="float16"), optax.sgd(2.0**24)
    batch = X, 2 * np.eye(8, dtype=np.float32), 2.0**-24
    assert progress(model, sgd, *batch) == 1
    assert progress(model, amp.loss_scaled(sgd), *batch) < 1e-3


def test_small_updates_stall_with_half_weights():
    model, sgd = amp.model(regression, dtype="bfloat16"), optax.sgd(0.04)
    # Only the weights of 1.0 have a gradient, 1 / 64, and its step is under half their last digit.
    batch = np.eye(8, dtype=np.float32), 1.5 * np.eye(8, dtype=np.float32)
    assert progress(model, sgd, *batch, weights=jnp.bfloat16) == 1
    assert progress(model, amp.loss_scaled(sgd), *batch) < 0.7


def test_an_fp32_run_resumes_in_fp16():
    adam, target = optax.adam(0.1), 2 * np.eye(8, dtype=np.float32)
    full, scaled = amp.model(regression, level="O0"), amp.loss_scaled(adam)
    params, state = full.init(KEY, X, target)
    step = amp.train_step(full, adam)
    params, state, old, _ = step(params, state, adam.init(params), X, target)
    wanted, *_ = step(params, state, old, X, target)

    resumed = scaled.init(params)._replace(inner=old, scale=jnp.float32(256))
    got, _, resumed, _ = amp.train_step(amp.model(full, dtype="float16"), scaled)(
        params, state, resumed, X, target
    )
    assert resumed.inner[0].count == 2
    np.testing.assert_allclose(got["linear_0/weight"], wanted["linear_0/weight"], atol=0.1 * 2**-4)


def test_errors():
    with explained(TypeError, "needs a built model", "amp.train_step(", "@amp.model"):
        amp.train_step(amp.autocast(jnp.sum), OPT)
    with explained(TypeError, "float32[32,8] in place of its loss", "amp.train_step(", "jnp.mean"):
        amp.train_step(amp.model(lambda x: x), OPT)({}, {}, OPT.init({}), X)
    nested = optax.chain(optax.clip(1.0), OPT)
    with explained(ValueError, "must be outermost", "amp.train_step(", "amp.loss_scaled("):
        amp.train_step(amp.model(lambda x: x.sum()), nested)({}, {}, nested.init({}), X)


@amp.model(dtype="float16")
def tracker(x, seen, gain=1.0):
    best = layers.state("best", (2,), init.constant(-np.inf))
    layers.update_state("best", best.at[0].max(seen))
    return gain * jnp.mean(layers.linear(layers.batch_norm(x), 8) ** 2)


@pytest.mark.parametrize("optimizer", [ADAMW, OPT], ids=["bare", "scaled"])
@pytest.mark.parametrize(
    ("batch", "moved"),
    [
        pytest.param((X, 3.0), ("best", "batch_norm"), id="an infinity that was there"),
        pytest.param((X, np.inf), ("batch_norm",), id="a new one holds back its own array"),
        pytest.param((X * 1e20, 3.0), ("best",), id="a variance that overflows holds back its mean"),
        pytest.param((X, np.nan, np.nan), (), id="with the loss, it holds back everything"),
    ],
)
def test_which_statistics_move(optimizer, batch, moved):
    params, state = tracker.init(KEY, *batch)
    _, after, _, _ = amp.train_step(tracker, optimizer)(params, state, optimizer.init(params), *batch)
    assert {name: not same_bits(after[name], state[name]) for name in state} == {
        name: name.startswith(moved) for name in state
    }
