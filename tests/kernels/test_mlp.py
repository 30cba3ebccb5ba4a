"""MLPs and grouped matmuls: more spellings, meshes, and the kernels on a Hopper GPU or in the interpreter."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forms import ragged_dot
from forms.mlp import (
    HIDDEN,
    ROWS,
    WIDTH,
    between,
    built,
    case,
    experts,
    gated,
    joint_under_vmap,
    of,
    of_experts,
)
from hopper import autocast, fused_nodes, on_hopper, rows, stand_ins_expected
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from mixed import TOLERANCE, compiled, distance, normal, with_gradient
from sharded import collectives, mesh_of, on_the_cpu

import amp
from amp._passes import rewrite
from amp._passes.fusions import mlp as matcher
from amp.graph import ops
from amp.graph._compat import MOSAIC_LACKS
from amp.graph._kernels import hopper, mlp, stacks
from amp.graph._kernels.shortening import shortened
from amp.graph._kernels.terms import apply, evaluate, slope
from amp.lists import Policy

pytestmark = [pytest.mark.kernels, stand_ins_expected, pytest.mark.usefixtures("any_mlp")]

exact_gelu = functools.partial(jax.nn.gelu, approximate=False)


def in_fp32(fn, *args):
    with on_the_cpu():
        return jax.jit(fn)(*args)


def assert_agrees(fn, *args, kind="mlp", dtype="float16", transform=with_gradient, **options):
    mixed = autocast(fn, dtype=dtype, **options)
    assert fused_nodes(mixed, kind, *args), rows(mixed, kind, *args)
    assert distance(compiled(transform(mixed))(*args), in_fp32(transform(fn), *args)) < TOLERANCE[dtype]


def dropped(h, shape=None):
    return jnp.where(jax.random.bernoulli(jax.random.key(1), 0.8, shape or h.shape), h / 0.8, 0)


def stacked_weight(w):
    both = jnp.einsum("btd,nhd->btnh", w["x"], w["up"])
    return (jax.nn.gelu(both[..., 0, :]) * both[..., 1, :]) @ w["down"]


def two_axes_each(w):
    hidden = jnp.tanh(jnp.einsum("btad,adnh->btnh", w["x"].reshape(*ROWS, 2, -1), w["up"]) + w["bias"])
    return jnp.einsum("btnh,hno->tob", hidden, w["down"])


def flattened(w):
    hidden = (w["x"].reshape(-1, WIDTH) @ w["up"]).reshape(*ROWS, -1)
    return (jax.nn.gelu(hidden) * w["share"]).swapaxes(0, 1).reshape(-1, HIDDEN) @ w["down"]


def of_equinox():
    model = eqx.nn.MLP(WIDTH, 8, HIDDEN, 1, jax.nn.gelu, key=jax.random.key(0))
    arrays, rest = eqx.partition(model, eqx.is_array)
    return lambda w: jax.vmap(eqx.combine(w[0], rest))(w[1]), (arrays, normal(0, 24, WIDTH))


def scanned(w):
    def layer(x, scale):
        return x + scale * jax.checkpoint(gated)({**w, "x": x}), None

    return lax.scan(layer, w["x"], jnp.array([0.5, 0.25]))[0]


def routed(w):
    sizes = np.array([5, 0, 17], np.int32)
    gate, up = jnp.split(lax.ragged_dot(w["x"], w["up"], sizes) + w["bias"], 2, -1)
    return lax.ragged_dot(jax.nn.silu(gate) * up * w["share"], w["down"], sizes) @ normal(9, WIDTH, 8)


WITH_VECTORS = between(
    lambda w, h: dropped(jnp.tanh(h * w["scale"] + w["shift"])) * w["share"] * w["gain"],
    scale=(HIDDEN,),
    shift=(3, 1, 1),
    share=(*ROWS, 1),
    gain=(),
)
SPELLINGS = {
    "squared ReLU": of(lambda h: jax.nn.relu(h) ** 2),
    "ReLU": of(jax.nn.relu),
    "hard swish": of(lambda h: jax.nn.hard_swish(2 * h)),
    "a stopped gradient": between(
        lambda w, h: h * lax.stop_gradient(jnp.tanh(h) * w["scale"]), scale=(HIDDEN,)
    ),
    "the product read twice": case(lambda w: (jnp.tanh((h := w["x"] @ w["up"]) + w["bias"]) * h) @ w["down"]),
    "vectors of every kind": WITH_VECTORS,
    "a multiplied mask that tokens share": of(lambda h: jax.nn.gelu(h) * dropped(1.0, (3, 1, HIDDEN))),
    "our PReLU": between(lambda w, h: ops.prelu(h[0], w["slope"]), rows=(1, 24), slope=(HIDDEN,)),
    "a stacked weight": case(stacked_weight, up=(2, HIDDEN, WIDTH)),
    "two axes each": case(two_axes_each, up=(2, 8, 4, 8), bias=(4, 8), down=(8, 4, 8)),
    "rows that are reshaped": case(flattened, share=(*ROWS, 1)),
    "Equinox": of_equinox(),
    "checkpointed in a scan": case(scanned),
    "experts with a joint weight": case(
        routed, (24,), up=(3, WIDTH, 64), bias=(64,), down=(3, HIDDEN, WIDTH), share=(24, 1)
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_agrees(name):
    assert_agrees(*SPELLINGS[name])


@pytest.mark.parametrize(
    "name",
    [
        "celu",
        "hard_tanh",
        "leaky_relu",
        "log_sigmoid",
        "relu6",
        "selu",
        "sparse_plus",
        "gelu",
        "mish",
        "silu",
    ],
)
def test_an_activations_slope_is_jaxs_even_at_its_kinks(name):
    activation, x = getattr(jax.nn, name), np.linspace(-8, 8, 65, dtype="f")
    fn, w = of(activation)
    (node,) = (
        node
        for node in rewrite(amp.autocast(fn, level="O0").graph(w), Policy()).stages["fuse"].walk()
        if node.fused
    )
    function, total = node.fused.call.settings.function, mlp.SUMS[0]
    got = [evaluate(shortened(term), {total: x}) for term in (function, slope(function, total))]
    np.testing.assert_allclose(got, jax.vmap(jax.value_and_grad(activation))(x), atol=1e-5, rtol=1e-5)


AFTER_A_CHOICE = {
    "a root": lambda h: h * jnp.sqrt(jax.nn.relu(h)),
    "a half power": lambda h: h * jnp.where(h > 0, h, 0) ** 0.5,
}


@pytest.mark.skipif("sqrt" in MOSAIC_LACKS, reason="this JAX has no square root in a kernel")
@pytest.mark.parametrize("name", AFTER_A_CHOICE)
def test_an_infinite_slope_that_a_choice_hides_stays_hidden(name):
    assert_agrees(*of(AFTER_A_CHOICE[name]), dtype="bfloat16")


@pytest.mark.parametrize("form", [of(exact_gelu), case(gated)], ids=["GELU", "gate"])
@pytest.mark.parametrize("keeps_slopes", [True, False])
def test_it_may_keep_slopes_or_sums(monkeypatch, form, keeps_slopes):
    monkeypatch.setattr(matcher, "KEEPS_SLOPES", keeps_slopes)
    assert_agrees(*form, level="O2")


@pytest.mark.parametrize("name", ["x", "up", "bias", "down", "share"])
def test_one_operand_alone_is_differentiated(name):
    fn, w = WITH_VECTORS
    assert_agrees(lambda one, w: fn({**w, name: one}), w[name], w)


@pytest.mark.parametrize("activation", [jax.nn.mish, jax.nn.elu])
def test_an_fp32_first_result_is_never_stored(activation):
    fn, w = of(activation)
    assert_agrees(fn, w, dtype="bfloat16", wide=["product:0"])
    ((made, detail),) = rows(autocast(fn, dtype="float16", wide=["product:0"]), "mlp", w)
    assert not made and "result in fp32" in detail


def test_a_chain_fuses_every_other_activation():
    def chain(w):
        return jnp.tanh(jnp.tanh(jnp.tanh(w["x"] @ w["up"]) @ w["down"]) @ w["gate"]) @ w["down"]

    fn, w = case(chain)
    assert [made for made, _ in rows(autocast(fn), "mlp", w)] == [True, False, True]
    assert_agrees(fn, w)


def test_a_policy_that_saves_other_names_lets_it_fuse():
    fn, w = of(lambda h: jax.nn.gelu(checkpoint_name(h, "sum")))
    for name in ("sum", "other"):
        saving = jax.checkpoint(fn, policy=jax.checkpoint_policies.save_only_these_names(name))
        assert bool(fused_nodes(autocast(saving), "mlp", w)) == (name == "other")


def test_a_small_one_is_left_to_xla(monkeypatch):
    monkeypatch.undo()
    for count, fused in ((1024, False), (2048, True)):
        w = {"x": (count, 8), "up": (8, 4096), "gate": (8, 4096), "down": (4096, 8)}
        ((made, detail),) = rows(
            autocast(gated), "mlp", {k: jax.ShapeDtypeStruct(s, "f") for k, s in w.items()}
        )
        assert made == fused and ("too small" in detail) != fused


def kernel_results(fn, *args):
    """How many arrays each kernel writes."""
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return [
        int(count or 1) for count in re.findall(r"%\w+(?::(\d+))? = stablehlo.custom_call @mosaic_gpu", text)
    ]


@pytest.mark.parametrize(
    ("form", "training"), [(of(exact_gelu), [2, 2]), (of(jax.nn.relu), [1, 2]), (case(gated), [3, 1])]
)
def test_only_training_writes_what_the_backward_pass_needs(form, training):
    fn, w = form
    mixed = amp.autocast(fn, device="H100")
    assert kernel_results(mixed, w) == [1]
    assert kernel_results(with_gradient(mixed), w) == training


@pytest.mark.parametrize(("stored", "matmuls"), [(jnp.float32, 4), (jnp.bfloat16, 6)])
def test_a_gates_weights_are_stacked_only_if_they_are_rounded_anyway(stored, matmuls):
    fn, w = case(gated)
    w = w | {name: jnp.asarray(w[name], stored) for name in ("gate", "up")}
    traced = jax.jit(with_gradient(amp.autocast(fn, device="H100"))).trace(w)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("stablehlo.dot_general") == matmuls


def of_sizes(rows, width, hidden, groups=None):
    """Forms that between them take every path into the kernels."""
    if groups:
        sizes = np.random.default_rng(rows).multinomial(rows - 5, [0, *[1 / (groups - 1)] * (groups - 1)])
        return {"experts": of_experts(lambda w: experts(w, sizes, sizes), rows, groups, width, hidden)}
    options = {"rows": (1, rows), "width": width, "hidden": hidden}
    joint = {"up": (2 * hidden, width), "bias": (2 * hidden,), "down": (width, hidden)}
    fn, w = case(joint_under_vmap, **options, **joint)
    return {
        "exact GELU": of(exact_gelu, **options),
        "built": case(built, **options),
        "joint": (fn, w),
        "gate": case(gated, **options),
        "vectors": case(WITH_VECTORS[0], **options, scale=(hidden,), shift=(1,), share=(rows, 1), gain=()),
    }


AWKWARD = of_sizes(70, 24, 72) | of_sizes(70, 24, 72, groups=3)


@pytest.mark.parametrize("name", AWKWARD)
def test_it_lowers_for_cuda(name):
    fn, w = AWKWARD[name]
    calls = kernel_results(with_gradient(amp.autocast(fn, device="H100")), w)
    assert len(calls) == (6 if name == "experts" else 2)  # Equal calls share a kernel.


# The interpreter takes seconds for each kernel.
@pytest.mark.parametrize(
    "name", AWKWARD if hopper.runs_here() else ["exact GELU", "vectors", "gate", "joint"]
)
def test_the_kernels_agree_with_fp32(name, kernel_runs):
    assert_agrees(*AWKWARD[name])


@pytest.mark.parametrize("op", ["log1p", "expm1"])
def test_a_kernels_functions_keep_the_digits_of_a_small_argument(op):
    from amp.graph._kernels.mosaic.registers import lowerable

    name, sizes = mlp.SUMS[0], np.geomspace(1e-20, 0.9, 400, dtype="f")
    x = np.concatenate([sizes, -sizes, np.float32([0, 80, np.inf])])
    np.testing.assert_allclose(evaluate(lowerable(apply(op, name)), {name: x}), getattr(np, op)(x), rtol=2e-5)


def test_tiny_activations_keep_their_digits(kernel_runs):
    fn, w = of(lambda h: 1e8 * (jax.nn.softplus(h - 20) + jax.nn.elu(1e-8 * h)))
    assert_agrees(fn, w, dtype="bfloat16")


# Each takes a value near 1e-9, of which `1 + x` in fp32 would keep no digit.
OF_TINY_VALUES = {
    "a logarithm of log1p": lambda h: jnp.log(jnp.log1p(jnp.exp(h - 20))) + 20,
    "a root of expm1": lambda h: 1e-4 * lax.rsqrt(jnp.expm1(jnp.exp(h - 20))),
    "a division by expm1": lambda h: 1e-9 / jnp.expm1(jnp.exp(h - 20)),
}


@pytest.mark.parametrize("name", OF_TINY_VALUES)
def test_a_function_that_magnifies_a_tiny_value_agrees(name, kernel_runs):
    assert_agrees(*of(OF_TINY_VALUES[name]), dtype="bfloat16")


def test_a_logarithm_of_a_written_out_expm1_agrees(kernel_runs):
    assert_agrees(*of(lambda h: jnp.log(jnp.exp(jax.nn.softplus(h)) - 1)), dtype="bfloat16")


def test_a_gate_with_a_long_inner_axis_has_other_tiles(kernel_runs, monkeypatch):
    from amp.graph._kernels.mosaic import epilogue

    monkeypatch.setattr(epilogue, "SHORT", 0)
    assert_agrees(*of_sizes(66, 32, 136)["gate"])


def gate_with_a_share(w):
    return (jax.nn.silu(w["x"] @ w["gate"] + w["bias"]) * (w["x"] @ w["up"]) * w["share"]) @ w["down"]


def woven_form(name):
    """Three runs of columns, so that the last tile overhangs."""
    if name == "a third result":
        return case(gate_with_a_share, (1, 66), width=24, hidden=192, share=(66, 1))
    return of_sizes(66, 24, 192)[name]


@pytest.mark.parametrize(("devices", "hidden", "woven"), [(1, 192, True), (1, 200, False), (2, 192, False)])
def test_a_gate_is_woven_on_one_device_if_its_runs_are_whole(monkeypatch, devices, hidden, woven):
    monkeypatch.setattr(stacks, "most_devices", lambda _: devices)
    jax.clear_caches()
    fn, w = of_sizes(66, 24, hidden)["gate"]
    traced = jax.jit(with_gradient(amp.autocast(fn, device="H100"))).trace(w)
    assert ("24x3x2x64xbf16" in traced.lower(lowering_platforms=("cuda",)).as_text()) == woven


@pytest.mark.parametrize("name", ["gate", "joint", "a third result"])
def test_a_woven_gate_agrees_alone_and_under_vmap(monkeypatch, name):
    monkeypatch.setattr(stacks, "most_devices", lambda _: 1)
    jax.clear_caches()
    fn, w = woven_form(name)
    assert_agrees(fn, w)
    both = jax.tree.map(lambda x: np.stack([x, -x]), w)
    assert_agrees(fn, w, transform=lambda f: lambda _: jax.vmap(with_gradient(f))(both))


@pytest.mark.parametrize(("name", "short"), [("gate", 0), ("joint", 64), ("a third result", 64)])
def test_the_kernels_of_a_woven_gate_agree_with_fp32(kernel_runs, monkeypatch, name, short):
    from amp.graph._kernels.mosaic import epilogue

    monkeypatch.setattr(epilogue, "SHORT", short)
    monkeypatch.setattr(stacks, "most_devices", lambda _: 1)
    assert_agrees(*woven_form(name))


@on_hopper
@pytest.mark.parametrize(
    "sizes", [(2049, 96, 384), (4100, 768, 3072), (333, 136, 264, 5), (4096, 512, 1024, 16)]
)
def test_larger_sizes_agree_with_fp32(sizes):
    for form in of_sizes(*sizes).values():
        assert_agrees(*form, dtype="bfloat16", level="O2")


def test_a_ragged_dot_keeps_an_fp32_result(kernel_runs):
    def fn(w):
        return lax.ragged_dot(*w, ragged_dot.SIZES)

    w = [x.astype(np.float16).astype(np.float32) for x in (normal(0, 40, 19), normal(1, 4, 19, 13))]
    mixed = autocast(fn, dtype="float16")
    assert fused_nodes(mixed, "ragged_dot", w)
    assert distance(compiled(mixed)(w), in_fp32(fn, w)) < 1e-6


def test_a_sum_over_each_groups_rows_has_a_gradient():
    """JAX gives it none, so the reference spells it with a mask."""
    across = ragged_dot.general(((0,), (0,)), groups=())
    member = np.repeat(np.eye(5, 4, dtype="f"), [*ragged_dot.SIZES, 3], 0)
    fn, *args = ragged_dot.case(across, (40, 19), (40, 24))
    masked, *_ = ragged_dot.case(
        lambda a, b, _: jnp.einsum("mg,mk,mn->gkn", member, a, b), (40, 19), (40, 24)
    )
    mixed = autocast(fn, dtype="float16")
    assert fused_nodes(mixed, "ragged_dot", *args)
    got = compiled(with_gradient(mixed))(*args)
    assert distance(got, in_fp32(with_gradient(masked), *args)) < TOLERANCE["float16"]


@pytest.mark.parametrize(("count", "made"), [(64, False), (128, True)])
def test_experts_wait_for_memory_only_if_all_of_them_together_have_few_rows(count, made):
    shapes = ((count, 512), "f"), ((64, 512, 512), "f"), ((64,), "i")
    args = (jax.ShapeDtypeStruct(*shape) for shape in shapes)
    assert rows(autocast(lambda x, w, sizes: lax.ragged_dot(x, w, sizes)), "ragged_dot", *args)[0][0] == made


def test_switching_grouped_matmuls_off_leaves_none_in_an_mlp():
    fn, w = of_experts(experts)
    assert not any(made for _, made, _ in autocast(fn, unfused=["ragged_dot"]).report(w).fusions)
    assert [made for made, _ in rows(autocast(fn, unfused=["mlp"]), "ragged_dot", w)] == [True] * 3


SPECS = {
    "x": P("data"),
    "up": P(None, "model"),
    "gate": P(None, "model"),
    "bias": P("model"),
    "down": P("model"),
}


@pytest.mark.parametrize("how", ["automatic", "explicit", "shard_map"])
def test_it_runs_on_a_mesh_without_gathering(how):
    def block(w, **sharding):
        hidden = jax.nn.gelu(w["x"] @ w["gate"] + w["bias"]) * (w["x"] @ w["up"])
        return jnp.matmul(hidden, w["down"], **sharding)

    _, w = case(block, (4, 8))
    mesh = mesh_of("tensor", AxisType.Explicit if how == "explicit" else AxisType.Auto)
    fn = {
        "automatic": block,
        "explicit": functools.partial(block, out_sharding=P("data")),
        "shard_map": jax.shard_map(
            lambda w: lax.psum(block(w), "model"), mesh=mesh, in_specs=(SPECS,), out_specs=P("data")
        ),
    }[how]

    def step(fn):
        return jax.value_and_grad(lambda w: jnp.sum(jnp.square(fn(w))))

    wanted, mixed = in_fp32(step(block), w), amp.autocast(fn, dtype="float16", device="H100")
    with on_the_cpu(), jax.set_mesh(mesh):
        placed = {name: jax.device_put(x, NamedSharding(mesh, SPECS[name])) for name, x in w.items()}
        assert fused_nodes(mixed, "mlp", placed)
        program = compiled(step(mixed)).lower(placed).compile()
        assert not collectives(program.as_text(), "all-gather")
        assert distance(program(placed), wanted) < TOLERANCE["float16"]
