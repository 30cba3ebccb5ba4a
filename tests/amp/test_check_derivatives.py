"""`check` blames the products in the rules of custom derivatives, and its advice reaches them."""

import linecache

import faulty
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from faulty import normal, rms_norm, weight
from mixed import compiled, distance, products

import amp

PARAMS = {"head": weight(0, 32, 512), "first": weight(1, 32, 32)}
ARGS = (PARAMS, normal(2, 128, 32), np.arange(128) * 3, np.array(65536, "f"))
FORCED = {"dtype": "float16", "allow": ["dot_general"]}


pytestmark = pytest.mark.usefixtures("true_fp32")


def loss_and_slope(head, h, labels, count):
    logp, wanted = jax.nn.log_softmax(h @ head), jax.nn.one_hot(labels, head.shape[1])
    return -jnp.sum(logp * wanted) / count, (jnp.exp(logp) - wanted) / count


def gradients(head, h, slope):
    return h.T @ slope, slope @ head.T  # Too small for float16.


def loss_and_gradients(head, h, labels, count):
    loss, slope = loss_and_slope(head, h, labels, count)
    return loss, gradients(head, h, slope)


def in_forward_rule(body=loss_and_slope):
    fused = jax.custom_vjp(lambda *args: body(*args)[0])
    fused.defvjp(loss_and_gradients, lambda kept, g: (g * kept[0], g * kept[1], None, None))
    return fused


def in_backward_rule():
    def forward(head, h, labels, count):
        loss, slope = loss_and_slope(head, h, labels, count)
        return loss, (head, h, slope)

    fused = jax.custom_vjp(lambda *args: forward(*args)[0])
    fused.defvjp(forward, lambda kept, g: (*(g * part for part in gradients(*kept)), None, None))
    return fused


def in_jvp_rule():
    def jvp(primals, tangents):
        loss, (of_head, of_h) = loss_and_gradients(*primals)
        return loss, jnp.sum(of_head * tangents[0]) + jnp.sum(of_h * tangents[1])

    fused = jax.custom_jvp(lambda *args: loss_and_slope(*args)[0])
    fused.defjvp(jvp)
    return fused


def in_chunks():
    def total(head, h, labels, count):
        chunk = jax.checkpoint(lambda pair: in_forward_rule()(head, *pair, count))
        return jax.lax.map(chunk, (h.reshape(2, -1, 32), labels.reshape(2, -1))).sum()

    return total


def model(fused):
    return lambda params, x, *rest: fused(params["head"], rms_norm(x @ params["first"] + 1), *rest)


def scaled_gradient(fn):
    return compiled(jax.grad(lambda *args: 2.0**20 * fn(*args)))(*ARGS)


@pytest.mark.parametrize(
    ("fused", "rule"),
    [
        (in_forward_rule(), "forward"),
        (in_forward_rule(loss_and_gradients), "forward"),
        (in_chunks(), "forward"),
        (in_backward_rule(), "backward"),
        (in_jvp_rule(), "JVP"),
    ],
)
def test_an_underflow_that_no_loss_scale_reaches_is_blamed_and_cured(fused, rule):
    fn = model(fused)
    report = amp.check(fn, *ARGS, **FORCED)
    assert not report.ok and report.fix == {"deny": ["param:head"]}
    for culprit in report.culprits:
        assert culprit.problem == "underflow" and f"in the {rule} rule" in culprit.detail
        line = linecache.getline(culprit.file, culprit.line)
        assert ("fused(params" if rule == "backward" else "Too small") in line
    assert f"the {rule} rule" in report.to_html()

    mixed = amp.autocast(fn, policy=report.policy, **report.fix)
    assert distance(scaled_gradient(mixed), scaled_gradient(fn)) < 5e-3
    assert "float16" in products(mixed, *ARGS)


def test_calibrate_reaches_the_rules():
    assert amp.calibrate(model(in_forward_rule()), [ARGS], **FORCED).deny == ("param:head",)


@pytest.mark.parametrize("selector", ["param:head", "product:1", "custom_vjp_call"])
def test_deny_beats_allow_in_the_rules_too(selector):
    mixed = amp.autocast(model(in_forward_rule()), **FORCED, deny=[selector])
    assert sorted(products(jax.grad(mixed), *ARGS)) == ["float16"] * 2 + ["float32"] * 3


def custom_layer(gain=1.0):
    def backward(kept, g):
        w, h = kept
        return h.T @ g, (gain * g) @ w.T / gain

    layer = jax.custom_vjp(lambda w, h: h @ w)
    layer.defvjp(lambda w, h: (h @ w, (w, h)), backward)
    return layer


def test_the_loss_scale_suits_a_backward_rules_products():
    def fn(params, x):
        return jnp.mean(custom_layer(1e3)(params["head"], jnp.tanh(x @ params["first"])) ** 2)

    report = amp.check(fn, *ARGS[:2], **FORCED)
    assert report.ok
    too_high = amp.check(fn, *ARGS[:2], **FORCED, loss_scale=2 * report.loss_scales[1])
    assert too_high.culprit.problem == "overflow" and "backward rule" in too_high.culprit.detail


@pytest.mark.parametrize("at_fault", ["inside", "outside"])
def test_a_custom_function_is_blamed_only_for_its_own_error(at_fault):
    inner, outer = (custom_layer(), lambda w, h: h @ w)[:: 1 if at_fault == "inside" else -1]

    def scores(w, x, offset, keys):
        return -jax.nn.log_softmax(inner(keys, jnp.tanh(outer(w, x)) + offset))[:, 0].mean()

    report = amp.check(scores, *faulty.shared_offset()[1], dtype="bfloat16", allow=["dot_general"])
    assert report.fix == {"deny": ["param:keys"]}
