"""An overflow on one device, or in the sum over devices, skips the step on all of them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sharded
from jax import P
from jax.sharding import AxisType, NamedSharding
from mixed import compiled
from sharded import mesh_of, split

import amp
from amp.graph import layers

WAYS = ["automatic", "explicit", "shard_map", "unchecked shard_map", "pmap"]
PARAMS = {"linear_0/weight": np.zeros((8, 8), np.float32)}


@pytest.fixture(autouse=True)
def cpu():
    with sharded.on_the_cpu():
        yield


def model(x):
    """Each weight's gradient is the mean of `x`."""
    return jnp.mean(jnp.sum(layers.linear(x, 8, bias=False), -1))


def stepper(way, dtype="float16", scale=2.0**10):
    """From a batch of 32 rows to the weight, scale and `skipped` that each device holds after one step."""
    axis_name = None if way in ("automatic", "explicit") else "data"
    optimizer = amp.loss_scaled(optax.sgd(1.0), initial_scale=scale, axis_name=axis_name)
    step = amp.train_step(amp.model(model, dtype=dtype), optimizer)
    mesh = mesh_of("data", AxisType.Explicit if way == "explicit" else AxisType.Auto)

    def once(params, x):
        params, _, opt_state, _ = step(params, {}, optimizer.init(params), x)
        return params["linear_0/weight"], opt_state.scale, opt_state.skipped

    if way == "pmap":
        mapped = jax.pmap(once, "data", in_axes=(None, 0), devices=jax.devices("cpu"))
        return lambda x: jax.device_get(mapped(PARAMS, x.reshape(4, 8, 8)))
    if axis_name:
        specs = {"in_specs": (P(), P("data")), "out_specs": P()}
        once = jax.shard_map(once, mesh=mesh, check_vma=way == "shard_map", **specs)
    program = compiled(once)

    def run(x):
        with jax.set_mesh(mesh):
            results = program(jax.device_put(PARAMS, NamedSharding(mesh, P())), split(x, mesh))
        return [np.stack([shard.data for shard in result.addressable_shards]) for result in results]

    return run


def assert_everywhere(results, weight, scale, skipped):
    for result, wanted in zip(results, (weight, scale, skipped), strict=True):
        assert len(result) == 4
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("way", WAYS)
def test_one_shards_overflow_skips_the_step_everywhere(way):
    step, x = stepper(way), np.full((32, 8), 2, np.float32)
    assert_everywhere(step(x), -2, 2**10, False)
    x[-1, 0] = 6e4  # The loss stays finite; one device's gradient does not.
    assert_everywhere(step(x), 0, 2**9, True)


@pytest.mark.parametrize("way", WAYS[:3])
def test_gradients_that_fit_fp16_on_each_device_but_not_together(way):
    results = stepper(way)(np.full((32, 8), 128, np.float32))  # 2^15 on each device.
    if way == "shard_map":  # It sums in fp32.
        assert_everywhere(results, -128, 2**10, False)
    else:
        assert_everywhere(results, 0, 2**9, True)


@pytest.mark.parametrize(("way", "scale"), [("shard_map", 4), ("pmap", 1)])
def test_an_overflow_of_the_fp32_sum_is_caught(way, scale):
    results = stepper(way, "bfloat16", scale)(np.full((32, 8), 2.0**126, np.float32))  # 2^126 on each device.
    assert_everywhere(results, 0, scale / 2, True)


@pytest.mark.parametrize("axis_name", [("data", "model"), ["data", "model"]])
def test_devices_that_hold_different_weights_skip_together(axis_name):
    optimizer = amp.loss_scaled(optax.sgd(1.0), axis_name=axis_name)

    def update(grads):
        updates, state = optimizer.update(grads, optimizer.init(grads))
        return updates, state.scale

    spec = P("data", "model")
    run = compiled(jax.shard_map(update, mesh=mesh_of("tensor"), in_specs=spec, out_specs=(spec, P())))
    updates, scale = run(np.float32([[1, 2], [3, np.inf]]))
    assert not np.any(updates)
    assert [shard.data for shard in scale.addressable_shards] == [2**15] * 4


def test_each_device_draws_its_own_random_numbers_and_keeps_its_own_aux():
    @amp.model
    def net(x):
        return model(x), jax.random.bits(layers.next_key(), (1,))

    optimizer = optax.sgd(1.0)
    step = amp.train_step(net, optimizer, axis_name="data")

    def once(params, x):
        params, _, _, (loss, drawn) = step(params, {}, optimizer.init(params), x, key=jax.random.key(0))
        return params["linear_0/weight"], loss, drawn

    specs = {"in_specs": (P(), P("data")), "out_specs": (P(), P(), P("data"))}
    x = np.arange(4, dtype=np.float32).repeat(64).reshape(32, 8)
    ones = jax.tree.map(np.ones_like, PARAMS)
    weight, loss, drawn = compiled(jax.shard_map(once, mesh=mesh_of("data"), **specs))(ones, x)
    np.testing.assert_array_equal(weight, 1 - x.mean())
    assert loss == 64 * x.mean()
    assert len(set(drawn.tolist())) == 4


def test_an_axis_name_that_nothing_binds_is_explained():
    optimizer = amp.loss_scaled(optax.sgd(1.0), axis_name="data")
    with pytest.raises(NameError, match="leave axis_name out"):
        optimizer.update(PARAMS, optimizer.init(PARAMS))
    with pytest.raises(NameError, match="axis_name has 'data'"):
        amp.train_step(amp.model(model), optimizer)(PARAMS, {}, optimizer.init(PARAMS), np.ones((8, 8)))
