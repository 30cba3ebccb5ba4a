"""One warning when skipped steps have sunk the loss scale, and none for a scale that is only settling."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sharded
from jax import P
from jax.sharding import AxisType, NamedSharding

import amp

W = np.ones(4, np.float32)


def every(period, steps):
    return np.where(np.arange(1, steps + 1) % period, 1, np.nan).astype(np.float32)


def burst(before, length):
    return np.float32([1] * before + [np.nan] * length + [1] * 20)


def in_steps(opt, step, values):
    state, step = opt.init(W), jax.jit(step)
    for value in values:
        state = step(state, value)
    return state


def in_a_scan(opt, step, values):
    """The host sees only the last state."""
    return jax.jit(lambda s: jax.lax.scan(lambda s, v: (step(s, v), None), s, values)[0])(opt.init(W))


def beside_a_healthy_run(opt, step, values):
    states = jax.vmap(opt.init)(np.stack([W, W]))
    step = jax.jit(jax.vmap(step))
    for value in values:
        states = step(states, np.float32([1, value]))
    return jax.tree.map(lambda x: x[1], states)


def on_a_mesh(opt, step, values):
    mesh = sharded.mesh_of("data", AxisType.Auto)
    state = jax.device_put(opt.init(W), NamedSharding(mesh, P()))
    step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=P(), out_specs=P()))
    for value in values:
        state = step(state, value)
    return state


def run(values, way=in_a_scan, **options):
    """The last scale, and the number of warnings. Gradients overflow as they would in fp16."""
    opt = amp.loss_scaled(optax.sgd(0.1), **options)

    def step(state, value):
        return opt.update(W * jnp.where(value * state.scale > 65504, np.inf, value), state)[1]

    with warnings.catch_warnings(record=True) as caught, sharded.on_the_cpu():
        warnings.simplefilter("always")
        scale = float(amp.scaler_state(way(opt, step, values)).scale)
    assert all("sunk below 1" in str(warning.message) for warning in caught)
    return scale, len(caught)


@pytest.mark.parametrize("way", [in_steps, in_a_scan, beside_a_healthy_run, on_a_mesh])
def test_rare_nan_is_reported_once(way):
    assert run(every(5, 203), way) == (2**-14, 1)


@pytest.mark.parametrize(
    ("values", "options", "scale"),
    [
        pytest.param(every(1000, 19_500), {}, 2**-4, id="long before the floor"),
        pytest.param(burst(10, 20), {}, 2**-5, id="a burst that passes"),
        pytest.param(burst(0, 29), {}, 2**-13, id="a burst at the start"),
        pytest.param(every(50, 999), {"min_scale": 8}, 8, id="a floor above 1"),
        pytest.param(every(50, 2999), {"backoff_factor": 0.75}, 2**16 * 0.75**60, id="a gentle backoff"),
    ],
)
def test_a_sunk_scale_is_reported(values, options, scale):
    assert run(values, **options) == (pytest.approx(scale), 1)


def test_a_scale_that_sinks_and_recovers_is_not_reported_again():
    values = np.concatenate([burst(5, 24), np.ones(200, np.float32)] * 3)
    assert run(values, in_steps, growth_interval=10)[1] == 1


@pytest.mark.parametrize(
    ("values", "options", "scale"),
    [
        pytest.param(np.ones(900, np.float32), {}, 2**15, id="growth is tried and taken back"),
        pytest.param(np.full(900, 1e6, np.float32), {}, 2**-4, id="a large loss needs a scale below 1"),
        pytest.param(np.geomspace(1e5, 1e7, 900, dtype="f"), {"initial_scale": 0.5}, 2**-8, id="as asked"),
        pytest.param(every(150, 905), {}, 2**14, id="NaN is rarer than growth"),
        pytest.param(burst(10, 12), {}, 2**3, id="a short burst"),
        pytest.param(every(5, 900), {"dynamic": False, "initial_scale": 0.5}, 0.5, id="a fixed scale"),
    ],
)
def test_healthy_runs_are_silent(values, options, scale):
    last, count = run(values, in_steps, growth_interval=50, **options)
    assert count == 0 and scale <= last <= 2 * scale
