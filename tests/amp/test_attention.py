"""What is particular to attention. `test_fusions.py` runs its spellings and near misses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_forms import FORMS, arguments, causal, library, padded, spelled
from hopper import ON_GPU, autocast, fused_nodes, rows, stand_ins_expected
from mixed import TOLERANCE, compiled, distance, normal, products, with_gradient
from stock_models import stock_model

import amp
from amp.graph import ops

pytestmark = stand_ins_expected


def attentions(mixed, *args):
    return fused_nodes(mixed, "attention", *args)


def outcomes(mixed, *args):
    return rows(mixed, "attention", *args)


def error(transform, mixed, plain, *args):
    got, wanted = compiled(lambda *given: (transform(mixed)(*given), transform(plain)(*given)))(*args)
    return distance(got, wanted)


@pytest.mark.parametrize("name", FORMS)
def test_causal_mode_is_found_and_named(name):
    form, is_causal = FORMS[name]
    ((_, detail),) = outcomes(autocast(form), *arguments())
    assert ("in causal mode" in detail) == is_causal


@pytest.mark.skipif(not ON_GPU, reason="needs cuDNN")
@pytest.mark.parametrize("name", ["causal by tril", "softmax by hand", "bias, then a scale", "our op"])
def test_cudnn_runs_once_each_way(name):
    text = jax.jit(with_gradient(autocast(FORMS[name][0]))).lower(*arguments()).compile().as_text()
    calls = [line for line in text.splitlines() if 'custom_call_target="__cudnn$fmha' in line]
    assert ["Backward" in call.partition("custom_call_target")[2][:60] for call in calls].count(False) == 1
    assert len(calls) == 2


def test_the_backward_pass_keeps_nothing_as_large_as_the_scores():
    x = jax.ShapeDtypeStruct((2, 512, 4, 64), np.float32)
    for edit in (causal, padded):
        mixed = autocast(lambda *qkv, edit=edit: spelled(edit)((*qkv, None), jnp.array([9, 0])))
        kept = jax.tree.leaves(jax.eval_shape(lambda x, mixed=mixed: jax.vjp(mixed, x, x, x)[1], x))
        assert max(leaf.size for leaf in kept) == x.size


@pytest.mark.parametrize("name", ["causal by tril", "two fills", "additive padding", "keys first", "grouped"])
def test_without_the_kernel_the_result_is_the_same_and_the_report_says_why(name):
    form, args = FORMS[name][0], arguments()
    mixed = autocast(form, device="cpu")
    ((made, detail),) = outcomes(mixed, *args)
    assert not made and "NVIDIA GPU" in detail
    assert error(with_gradient, mixed, form, *args) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("form", "length"),
    [
        (spelled(causal), 8),
        *(
            (form, 15)
            for form in (spelled(), spelled(causal), spelled(padded), FORMS["bias, then a scale"][0])
        ),
        (library(keys=9), 16),
        (library(keys=10), 15),
    ],
)
def test_short_and_odd_lengths_are_fused(form, length):
    mixed, args = autocast(form, dtype="float16"), arguments(length)
    assert [made for made, _ in outcomes(mixed, *args)] == [True]
    assert error(with_gradient, mixed, form, *args) < TOLERANCE["float16"]


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (2, 1), (2, 4)])
def test_a_bias_of_any_shape_gets_its_gradient(shape):
    form, args = spelled(lambda s, bias, _: s + jnp.stack([bias, -bias])[: shape[0], : shape[1]]), arguments()
    assert error(with_gradient, autocast(form), form, *args) < TOLERANCE["bfloat16"]


def test_a_row_masked_with_infinity_stays_nan():
    form = spelled(lambda s, _, n: jnp.where((n > 0)[:, None, None, None], s, -jnp.inf))
    assert attentions(autocast(form), *arguments())
    result = np.asarray(compiled(autocast(form))(*arguments()))
    assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


@pytest.mark.parametrize(
    "options",
    [{"fuse": False}, {"level": "O0"}, {"deny": ["exp"]}, {"deny": ["softmax"]}, {"deny": ["product:1"]}],
)
def test_the_user_can_keep_it_apart(options):
    assert not attentions(autocast(spelled(causal), **options), *arguments())


def test_a_selector_names_attention_or_a_part_of_it():
    def fn(w, q, k, v):
        return jnp.tanh(jax.nn.softmax(q @ k.mT / 4) @ v) @ w

    args = normal(0, 16, 16), *normal(1, 3, 2, 16, 16)
    for options in ({}, {"fuse": False}):
        assert products(autocast(fn, deny=["attention"], **options), *args) == [*["float32"] * 2, "bfloat16"]
    assert attentions(autocast(fn, wide=["product:0"]), *args)
    wide = autocast(fn, wide=["product:1"])
    assert "would round its result" in outcomes(wide, *args)[0][1]
    assert [n.outputs[0].dtype for n in wide.graph(*args).nodes if n.op == "dot_general"][1] == np.float32


def test_an_attention_that_gets_no_kernel_is_still_padded():
    x = jax.ShapeDtypeStruct((1, 577, 1, 64), np.float32)
    mixed = amp.autocast(jax.nn.dot_product_attention, dtype="float16", device="T4")
    found = sorted((kind, made) for kind, made, _ in mixed.report(x, x, x).fusions)
    assert found == [("attention", False), ("padding", True), ("padding", True)]


def test_a_shared_bias_gets_the_gradient_of_all_devices():
    def local(bias, x):
        return jax.lax.pmean(jnp.sum(jnp.tanh(ops.attention(*x, bias=bias) + 1)), "data")

    devices = jax.devices()[:4]
    mesh = jax.make_mesh((len(devices),), ("data",), (jax.sharding.AxisType.Auto,), devices=devices)
    around = jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    args = normal(0, 1, 2, 16, 16), tuple(normal(1, 3, 4, 16, 2, 8))
    mixed = autocast(local, dtype="float16")
    assert error(lambda fn: around(jax.grad(fn)), mixed, local, *args) < TOLERANCE["float16"]


@pytest.mark.parametrize(
    "transform", [with_gradient, lambda fn: lambda a, n: jax.jvp(lambda a: fn(a, n), (a,), (a,))]
)
def test_on_an_explicit_mesh(transform):
    devices = jax.devices()[:2]
    mesh = jax.make_mesh((len(devices),), ("data",), (jax.sharding.AxisType.Explicit,), devices=devices)
    form, ((*data, bias), lengths) = spelled(lambda s, bias, _: s + bias), arguments()
    with jax.set_mesh(mesh):
        args = (*jax.device_put(data, jax.P("data")), jax.device_put(bias, jax.P())), lengths
        mixed = autocast(form, dtype="float16")
        assert attentions(mixed, *args)
        assert error(transform, mixed, form, *args) < TOLERANCE["float16"]


def test_full_precision_is_not_crossed():
    mixed = autocast(spelled(softmax=amp.full_precision()(jax.nn.softmax)))
    ((made, detail),) = outcomes(mixed, *arguments())
    assert not made and "full_precision" in detail


def loss(form):
    return lambda arrays, lengths: jnp.sum(jnp.sin(form(arrays, lengths)))


def forward_mode(form):
    return lambda arrays, lengths: jax.jvp(lambda a: form(a, lengths), (arrays,), (arrays,))


def second_order(form):
    def penalty(arrays, lengths):
        return sum(jnp.sum(g**2) for g in jax.grad(loss(form))(arrays, lengths))

    return jax.grad(penalty)


def vmapped(form):
    def per_query(arrays, lengths):
        def one(q, n):
            return jax.value_and_grad(loss(form))((q, *arrays[1:]), n)

        return jax.vmap(one, (1, 0))(jnp.stack([arrays[0], arrays[1]], 1), jnp.stack([lengths, lengths + 2]))

    return per_query


@pytest.mark.parametrize("transform", [forward_mode, second_order, vmapped])
@pytest.mark.parametrize("name", ["softmax by hand", "bias, then a scale"])
def test_other_transformations_keep_working(transform, name):
    form = FORMS[name][0]
    # A second derivative goes through every rounding twice.
    assert error(transform, autocast(form, dtype="float16"), form, *arguments()) < 2 * TOLERANCE["float16"]


@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox", "haiku"])
def test_stock_transformers_are_fused(framework):
    model = stock_model(framework, "transformer")
    (node,) = attentions(autocast(model.loss), *model.args)
    assert node.fused.kernel.name == "cuDNN"
