"""An MLP in FP8, against the same matmuls in FP8 one by one: on a Hopper GPU, or lowered and interpreted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import rows, stand_ins_expected
from jax import P
from jax.sharding import AxisType, NamedSharding
from mixed import distance, normal, with_gradient
from sharded import collectives, mesh_of, on_the_cpu

import amp

pytestmark = [pytest.mark.kernels, stand_ins_expected]
OPTIONS = {"dtype": "float8", "float8_min_size": 32, "device": "H100", "level": "O2"}
# Any other rounding to bf16 on the way moves a few in a hundred of the FP8 values by a step.
TOLERANCE = 0.04


def weights(batch=(2, 64), hidden=256, width=128):
    return {
        "x": normal(0, *batch, 128),
        "gate": normal(1, 128, hidden, scale=0.1),
        "up": normal(2, 128, hidden, scale=0.1),
        "down": normal(3, hidden, width, scale=0.1),
        "bias": normal(4, hidden),
        "other": normal(5, hidden),
        "slope": np.float32(0.3),
        "head": normal(6, width, 8),
    }


def gated(w):
    return (jax.nn.silu(w["x"] @ w["gate"]) * (w["x"] @ w["up"])) @ w["down"]


def with_biases(w):
    return (jax.nn.gelu(w["x"] @ w["gate"] + w["bias"]) * (w["x"] @ w["up"] + w["other"])) @ w["down"]


def stored_out_by_in(w):
    hidden = jnp.tanh(jnp.einsum("btd,hd->bth", w["x"], w["down"]) + w["bias"])
    return jnp.einsum("bth,dh->btd", hidden, w["up"])


def with_a_learned_number(w):
    product = w["x"] @ w["up"]
    return (product * jax.nn.sigmoid(w["slope"] * product)) @ w["down"]


def halves(w):
    gate, up = jnp.split(w["x"] @ w["up"], 2, -1)
    return (jax.nn.silu(gate) * up) @ w["down"][:128]


def both_ways(layer):
    def fn(w):
        return layer(w) @ w["head"]

    return amp.autocast(fn, **OPTIONS), amp.autocast(fn, **OPTIONS, unfused=["float8-mlp"])


def assert_agrees(layer, w, transform=with_gradient):
    whole, apart = both_ways(layer)
    assert rows(whole, "float8-mlp", w)[0][0], rows(whole, "float8-mlp", w)
    assert sorted(made for made, _ in rows(whole, "float8", w)) == sorted(
        made for made, _ in rows(apart, "float8", w)
    )
    got, wanted = (jax.tree.leaves(jax.jit(transform(fn))(w)) for fn in (whole, apart))
    assert max(distance(a, b) for a, b in zip(got, wanted, strict=True) if b.any()) < TOLERANCE


@pytest.mark.parametrize("layer", [gated, with_biases, stored_out_by_in, with_a_learned_number, halves])
def test_it_agrees_with_its_matmuls_one_by_one(kernel_runs, layer):
    assert_agrees(layer, weights())


def test_a_token_that_the_sample_misses_is_not_clipped(kernel_runs, one_device):
    w = weights()
    w["x"] = w["x"].copy()
    w["x"][1, 7] *= 16
    assert_agrees(gated, w)


def test_it_lowers_for_cuda(one_device):
    whole, w = both_ways(with_biases)[0], weights()
    text = jax.jit(with_gradient(whole)).trace(w).lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @mosaic_gpu" in text


@pytest.mark.parametrize("width", [128, 4096])
def test_outliers_in_different_places_leave_the_other_gradients_their_digits(width):
    """The largest cotangent times the largest slope is then a million times the usual gradient."""
    w = weights(width=width)
    w["up"] = w["up"] * np.where(np.arange(256) == 0, 2.0**10, 1).astype(np.float32)
    w["down"] = w["down"] * np.where(np.arange(256) == 1, 2.0**10, 1).astype(np.float32)[:, None]

    def of_the_others(fn):
        return lambda w: jax.grad(lambda w: jnp.sum(fn(w) * normal(7, 2, 64, 8)))(w)["gate"][:, 2:]

    assert_agrees(gated, w, of_the_others)


@pytest.mark.parametrize("factor", [0, 1e-20, 1e20, np.inf, np.nan])
def test_the_gradient_follows_the_scale_of_the_loss(factor):
    whole, w = both_ways(gated)[0], weights()
    gradient = jax.jit(jax.grad(lambda w, factor: jnp.sum(whole(w) * normal(7, 2, 64, 8)) * factor))
    got, plain = (np.float64(gradient(w, np.float32(x))["gate"]) for x in (factor, 1))
    if np.isfinite(factor):
        assert np.linalg.norm(got - plain * factor) <= 0.15 * np.linalg.norm(plain * factor)
    else:
        assert not np.isfinite(got).any()


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: with_gradient(jax.checkpoint(fn)),
        lambda fn: with_gradient(
            lambda w: jax.vmap(lambda s: fn({**w, "x": s * w["x"]}))(jnp.arange(1.0, 3))
        ),
        lambda fn: jax.grad(lambda w: fn({**jax.lax.stop_gradient(w), "x": w["x"]}).sum()),
        lambda fn: lambda w: jax.jvp(fn, (w,), (w,))[1],
    ],
    ids=["checkpoint", "vmap", "frozen weights", "jvp"],
)
def test_it_composes(one_device, transform):
    assert_agrees(with_biases, weights(), transform)


@pytest.mark.parametrize("unfused", [[], ["float8-mlp"]])
def test_an_input_that_mapped_examples_share_gets_the_gradient_of_fp32(unfused):
    def fn(w):
        return with_biases(w) @ w["head"]

    def of_x(f):
        mapped = with_gradient(lambda w: jax.vmap(lambda s: f(w | {"x": s * w["x"]}))(jnp.arange(1.0, 3)))
        return jax.jit(mapped)(weights())[1]["x"]

    # It has been through two gradients in E5M2, which rounds by 5%, and four operands in E4M3.
    assert distance(of_x(amp.autocast(fn, **OPTIONS, unfused=unfused)), of_x(fn)) < 0.12


@pytest.mark.parametrize(
    ("layer", "w", "phrase"),
    [
        (gated, weights(batch=(2, 48)), "multiples of 128"),
        (lambda w: (jnp.tanh(w["x"] @ w["up"]) * w["x"][..., :1]) @ w["down"], weights(), "along the rows"),
        (
            lambda w: jnp.tanh((w["x"] @ w["up"]) * w["other"] + w["bias"]) @ w["down"],
            weights(),
            "more parameters",
        ),
    ],
)
def test_the_matmuls_of_one_that_is_refused_still_take_fp8(layer, w, phrase):
    whole, apart = both_ways(layer)
    ((made, detail),) = rows(whole, "float8-mlp", w)
    assert not made and phrase in detail
    assert rows(whole, "float8", w) == rows(apart, "float8", w)
    assert sum(made for made, _ in rows(whole, "float8", w)) >= 2


@pytest.mark.parametrize("options", [{"unfused": ["float8"]}, {"float8_min_size": 256}])
def test_nothing_takes_fp8_that_would_not_without_it(options):
    mixed = amp.autocast(lambda w: gated(w) @ w["head"], **OPTIONS | options)
    assert not any(made for kind, made, _ in mixed.report(weights()).fusions if "float8" in kind)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@on_the_cpu()
def test_split_rows_and_features_stay_where_they_are(kind):
    def loss(w):
        hidden = jax.nn.gelu(w["x"] @ w["up"] + w["bias"])
        sharding = P("data") if jax.sharding.get_abstract_mesh().explicit_axes else None
        return jnp.sum(jnp.dot(hidden, w["down"], out_sharding=sharding) @ w["head"] * normal(7, 64, 8))

    w, mesh = weights(batch=(4, 64)), mesh_of("tensor", kind)
    specs = {"x": P("data"), "up": P(None, "model"), "bias": P("model"), "down": P("model")}
    gradient = jax.jit(jax.grad(mixed := amp.autocast(loss, **OPTIONS)))
    wanted = jax.device_get(gradient(w))
    given = {name: jax.device_put(x, NamedSharding(mesh, specs.get(name, P()))) for name, x in w.items()}
    with jax.set_mesh(mesh):
        assert rows(mixed, "float8-mlp", given)[0][0]
        program = gradient.lower(given).compile()
    assert distance(jax.device_get(program(given)), wanted) < TOLERANCE
    assert not any(collectives(program.as_text(), op) for op in ("all-gather", "all-to-all"))
