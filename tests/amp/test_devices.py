"""A training step on four devices computes what it does on one, and keeps its arrays where they were."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sharded
from jax import P
from jax.sharding import AxisType
from mixed import compiled, distance, normal
from sharded import BATCH, collectives, job, mesh_of, on_one_device, placed, split

import amp
from amp.graph import ops

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
# Another order of summing flips a few roundings. In FP8, one flip is 6% to 25% of the value.
TOLERANCE = {"fp16": 3e-3, "fp16 O2": 3e-3, "fp8": 2e-2}
HEAD = {"centring", "padding", "cross-entropy"}
FUSIONS = {
    "built gpt": HEAD,
    "traced gpt": HEAD | {"variance"},
    "built cnn": {"cross-entropy"},
    "traced cnn": {"cross-entropy", "variance", "norm", "pooling"},
}


@pytest.fixture(autouse=True)
def cpu():
    with sharded.on_the_cpu():
        yield


def assert_same_step(got, model, policy):
    params, state, opt_state, loss = on_one_device(model, policy)
    assert not opt_state.skipped
    assert distance(got[2].inner, opt_state.inner) < TOLERANCE[policy]  # The gradients.
    assert distance((got[0], got[1], got[3]), (params, state, loss)) < TOLERANCE[policy]


@pytest.mark.parametrize(
    ("model", "policy", "kind", "layout"),
    [
        ("built gpt", "fp16 O2", AUTO, "tensor"),
        ("built gpt", "fp16 O2", EXPLICIT, "full"),
        ("built gpt", "fp8", AUTO, "data"),
        ("traced gpt", "fp16 O2", AUTO, "full"),
        ("traced gpt", "fp16 O2", EXPLICIT, "data"),
        ("traced gpt", "fp16 O2", EXPLICIT, "tensor"),
        ("built cnn", "fp16", EXPLICIT, "tensor"),
        ("traced cnn", "fp16 O2", AUTO, "data"),
        ("traced cnn", "fp16 O2", EXPLICIT, "data"),
    ],
)
def test_a_sharded_step_matches_one_device(model, policy, kind, layout):
    work, mesh = job(model, policy), mesh_of(layout, kind)
    carried, batch = placed(work.carried, mesh, layout), split(work.batch, mesh)
    with jax.set_mesh(mesh):
        program = compiled(work.step).lower(*carried, *batch).compile()
        result, fusions = program(*carried, *batch), work.fusions(carried[0], *batch)
    assert_same_step(result, model, policy)
    for new, old in zip(jax.tree.leaves(result[:3]), jax.tree.leaves(carried), strict=True):
        # Under automatic sharding, XLA may split what was whole.
        if kind == EXPLICIT or layout == "data" or not old.is_fully_replicated:
            assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    wanted = FUSIONS[model] | ({"float8"} if policy == "fp8" else set())
    if layout == "data":
        assert fusions == wanted
        for moving in ("all-gather", "all-to-all", "collective-permute"):
            assert not collectives(program.as_text(), moving)
    else:
        assert fusions >= wanted - {"padding", "cross-entropy"}
        assert not [shape for _, shape in collectives(program.as_text(), "all-gather") if BATCH in shape]


def per_device(step, how):
    """`step` for whole arrays, run by each device on its part of the batch."""
    if how != "pmap":
        specs = {"in_specs": (P(), P(), P(), P("data"), P("data")), "out_specs": P()}
        return compiled(jax.shard_map(step, mesh=mesh_of("data"), **specs))
    mapped = jax.pmap(step, "data", in_axes=(None, None, None, 0, 0), devices=jax.devices("cpu"))

    def run(*args):
        copies = jax.device_get(mapped(*args[:3], *(x.reshape(4, -1, *x.shape[1:]) for x in args[3:])))
        assert all((leaf == leaf[0]).all() for leaf in jax.tree.leaves(copies))
        return jax.tree.map(lambda leaf: leaf[0], copies)

    return run


@pytest.mark.parametrize(("model", "how"), [("traced gpt", "shard_map"), ("built gpt", "pmap")])
def test_a_step_on_each_device_matches_one_device(model, how):
    work = job(model, "fp16 O2", "data")
    assert_same_step(per_device(work.step, how)(*work.carried, *work.batch), model, "fp16 O2")


def test_each_device_has_its_own_batch_statistics_and_the_running_ones_are_averaged():
    work, alone = job("built cnn", "fp16", "data"), compiled(job("built cnn", "fp16").step)
    parts = [alone(*work.carried, *part) for part in zip(*(np.split(x, 4) for x in work.batch), strict=True)]
    wanted = jax.tree.map(lambda *each: np.mean(each, 0), *((s, o.inner, loss) for _, s, o, loss in parts))
    _, state, opt_state, loss = per_device(work.step, "shard_map")(*work.carried, *work.batch)
    assert distance((state, opt_state.inner, loss), wanted) < TOLERANCE["fp16"]


def test_fp8_is_typed_for_explicit_sharding():
    work, mesh = job("built gpt", "fp8"), mesh_of("tensor", EXPLICIT)
    carried = placed(work.carried, mesh, "tensor")
    with jax.set_mesh(mesh):
        traced = jax.jit(work.step).trace(*carried, *split(work.batch, mesh))
    assert "e5m2" in str(traced.jaxpr)
    assert traced.out_info[0]["head/weight"].sharding.spec == P(None, "model")


def test_fp8_is_typed_for_shard_map():
    work = job("built gpt", "fp8", "data")
    assert "e5m2" in str(per_device(work.step, "shard_map").trace(*work.carried, *work.batch).jaxpr)


@pytest.mark.parametrize("product", [jnp.matmul, ops.linear])
@pytest.mark.parametrize(("how", "dtype"), [(AUTO, "f16"), (EXPLICIT, "f16"), ("shard_map", "f32")])
def test_the_dtype_in_which_a_weights_gradient_is_reduced(product, how, dtype):
    gradient = jax.grad(amp.autocast(lambda w, x: jnp.tanh(product(x, w)).sum(), dtype="float16"))
    mesh = mesh_of("data", AUTO if how == "shard_map" else how)
    if how == "shard_map":
        gradient = jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    with jax.set_mesh(mesh):
        text = compiled(gradient).lower(normal(0, 16, 16), split(normal(1, 32, 16), mesh)).compile().as_text()
    assert collectives(text, "all-reduce") == [(dtype, (16, 16))]


def test_a_cast_may_sit_at_the_edge_of_an_automatic_region():
    def fn(w, x):
        return jax.sharding.auto_axes(lambda h, w: jnp.tanh(h) @ w.T, out_sharding=P("data"))(x @ w, w)

    mesh, w, x = mesh_of("data", EXPLICIT), normal(0, 16, 16, scale=0.2), normal(1, 8, 16)
    with jax.set_mesh(mesh):
        result = compiled(amp.autocast(fn, dtype="float16", level="O2"))(w, split(x, mesh))
    assert result.sharding.spec == P("data", None)
    assert distance(result, np.tanh(x @ w) @ w.T) < 3e-3
