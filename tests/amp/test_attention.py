"""Attention is found however it is spelled, and computes what the original does. On a GPU, cuDNN runs it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_forms import FORMS, NEAR_MISSES, arguments, causal, library, padded, spelled
from mixed import TOLERANCE, compiled, distance, with_gradient
from stock_models import stock_model

import amp
from amp.graph import _compat, verify
from amp.graph._kernels.attention import cudnn

ON_GPU = _compat.cuda_capability() >= (8, 0)


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    """Without a GPU, XLA's attention stands in for cuDNN's, so that the code around the kernel still runs."""
    if ON_GPU:
        return
    real = jax.nn.dot_product_attention

    def stand_in(*arrays, implementation=None, **options):
        assert not implementation or not any(x.shape[1] % 2 for x in arrays)
        wide = [x.astype(jnp.float32) for x in arrays] if implementation else arrays
        return real(*wide, **options).astype(arrays[0].dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(_compat, "cuda_capability", lambda: (9, 0))
    monkeypatch.setattr(cudnn, "_refusal", lambda head: None)


def attentions(mixed, *args):
    return [node for node in mixed.graph(*args).walk() if node.op == "attention"]


def outcomes(mixed, *args):
    return [(made, detail) for kind, made, detail in mixed.report(*args).fusions if kind == "attention"]


def error(transform, mixed, plain, *args):
    got, wanted = compiled(lambda *given: (transform(mixed)(*given), transform(plain)(*given)))(*args)
    return distance(got, wanted)


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_fused_and_agrees(name):
    (form, is_causal), args = FORMS[name], arguments()
    mixed = amp.autocast(form, dtype="float16")
    (node,) = attentions(mixed, *args)
    assert (node.attrs["cudnn"], node.attrs["causal"]) == (True, is_causal)
    assert error(with_gradient, mixed, form, *args) < TOLERANCE["float16"]
    if ON_GPU:
        assert "__cudnn$fmha" in jax.jit(mixed).lower(*args).as_text()


@pytest.mark.parametrize("name", ["causal by tril", "two fills", "additive padding", "keys first", "grouped"])
def test_without_the_kernel_the_result_is_the_same_and_the_report_says_why(name, monkeypatch):
    monkeypatch.setattr(_compat, "cuda_capability", tuple)
    form, args = FORMS[name][0], arguments()
    mixed = amp.autocast(form)
    ((made, detail),) = outcomes(mixed, *args)
    assert not made and "NVIDIA GPU" in detail
    verify(mixed.graph(*args))
    assert error(with_gradient, mixed, form, *args) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone_with_its_reason(name):
    (form, phrase), args = NEAR_MISSES[name], arguments()
    mixed = amp.autocast(form, dtype="float16")
    assert not attentions(mixed, *args)
    ((made, detail),) = outcomes(mixed, *args)
    assert not made and phrase in detail


def test_a_head_size_that_cudnn_refuses():
    form, args = spelled(padded), arguments(size=12)
    mixed = amp.autocast(form, dtype="float16")
    ((made, detail),) = outcomes(mixed, *args)
    assert not made and "multiple of 8" in detail
    assert error(with_gradient, mixed, form, *args) < TOLERANCE["float16"]


@pytest.mark.parametrize(
    ("form", "length"),
    [
        (spelled(causal), 2),
        *(
            (form, 15)
            for form in (spelled(), spelled(causal), spelled(padded), FORMS["bias, then a scale"][0])
        ),
        (library(keys=9), 16),
        (library(keys=10), 15),
    ],
)
def test_short_and_odd_lengths_are_fused(form, length):
    mixed, args = amp.autocast(form, dtype="float16"), arguments(length)
    assert [made for made, _ in outcomes(mixed, *args)] == [True]
    assert error(with_gradient, mixed, form, *args) < TOLERANCE["float16"]


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (2, 1), (2, 4)])
def test_a_bias_of_any_shape_gets_its_gradient(shape):
    form, args = spelled(lambda s, bias, _: s + jnp.stack([bias, -bias])[: shape[0], : shape[1]]), arguments()
    assert error(with_gradient, amp.autocast(form), form, *args) < TOLERANCE["bfloat16"]


def test_a_row_masked_with_infinity_stays_nan():
    form = spelled(lambda s, _, n: jnp.where((n > 0)[:, None, None, None], s, -jnp.inf))
    assert attentions(amp.autocast(form), *arguments())
    result = np.asarray(compiled(amp.autocast(form))(*arguments()))
    assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


@pytest.mark.parametrize(
    "options", [{"fuse": False}, {"level": "O0"}, {"deny": ["exp"]}, {"deny": ["product:1"]}]
)
def test_the_user_can_keep_it_apart(options):
    assert not attentions(amp.autocast(spelled(causal), **options), *arguments())


def test_full_precision_is_not_crossed():
    mixed = amp.autocast(spelled(softmax=amp.full_precision()(jax.nn.softmax)))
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
    assert (
        error(transform, amp.autocast(form, dtype="float16"), form, *arguments()) < 2 * TOLERANCE["float16"]
    )


@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox", "haiku"])
def test_stock_transformers_are_fused(framework):
    model = stock_model(framework, "transformer")
    (node,) = attentions(amp.autocast(model.loss), *model.args)
    assert node.attrs["cudnn"]
