"""Which products are rounded: layers and softmax attention, however they are written, and little else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mixed import compiled, normal, products

import amp

W, X = normal(0, 32, 32, scale=0.2), normal(1, 48, 32)
LARGE = jax.ShapeDtypeStruct((256, 256), jnp.float32)


def reasons(mixed, *args):
    """Of the products that stay in fp32."""
    nodes = (n for n in mixed.graph(*args).walk() if n.op in ("dot_general", "conv_general_dilated"))
    return [node.decision.reason for node in nodes if node.inputs[0].dtype == np.float32]


def depthwise(h):
    return lax.conv_general_dilated(
        h[None, :3], jnp.tanh(h[:3, None, :9]), (1,), "SAME", feature_group_count=3
    )


# Each takes the results of a layer.
NO_LAYERS = {
    "a Gram matrix": (lambda h: h.T @ h, "two activations outside softmax attention"),
    "sigmoid attention": (lambda h: jax.nn.sigmoid(h @ h.T) @ h, "two activations outside softmax attention"),
    "a correlation": (lambda h: lax.conv(h[None], h[None, :, :9], (1,), "SAME"), "two activations"),
    "a lookup": (lambda h: jax.nn.one_hot(h.argmax(0), 48) @ h, "fixed or one-hot matrix"),
    "a masked sum": (lambda h: (h[:, :16].T > 0).astype(h.dtype) @ h, "fixed or one-hot matrix"),
    "a closed-over stencil": (lambda h: np.diff(np.eye(48, dtype="f")).T @ h, "fixed or one-hot matrix"),
    "a cosine transform": (lambda h: h @ jnp.cos(jnp.outer(*[jnp.arange(32.0)] * 2)), "fixed or one-hot"),
    "a filter of colours": (depthwise, "filters a few channels"),
}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", NO_LAYERS)
def test_a_product_that_is_no_layer_stays_fp32_unless_it_is_allowed(name, level):
    product, why = NO_LAYERS[name]

    def fn(w, x):
        h = x @ w
        with jax.named_scope("other"):
            return product(h)

    found = reasons(amp.autocast(fn, level=level), W, X)
    assert found and all(why in reason and "`allow` rounds it anyway" in reason for reason in found)
    assert products(amp.autocast(fn, level=level), W, X).count("bfloat16") == 1
    assert set(products(amp.autocast(fn, level=level, allow=["scope:other"]), W, X)) == {"bfloat16"}


def test_the_gradients_inside_a_function_follow_their_forward_products():
    def loss(w, x):
        h = jnp.tanh(x @ w)
        return jnp.sum(jnp.tanh(h[:, :16].T @ h[:, 16:]))

    found = products(amp.autocast(jax.grad(lambda w, x: jnp.sum(jnp.tanh(jnp.tanh(x @ w) @ w)))), W, X)
    assert set(found) == {"bfloat16"}
    assert products(amp.autocast(jax.grad(loss)), W, X).count("float32") == 3


def test_a_derivative_rule_keeps_in_fp32_what_its_function_does():
    gram = jax.custom_vjp(lambda h: h.T @ h)
    gram.defvjp(lambda h: (h.T @ h, h), lambda h, g: (h @ (g + g.T),))
    mixed = amp.autocast(lambda w, x: jnp.sum(jnp.tanh(gram(x @ w))))
    assert sorted(products(jax.grad(mixed), W, X)) == ["bfloat16"] * 2 + ["float32"] * 2


def attention(weigh):
    return lambda w, x: weigh((x @ w) @ (x @ w.T).T) @ jnp.tanh(x @ w)


def adapted(w, x):
    step = jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)
    return jnp.tanh(x @ w) @ (w - 0.1 * step)


def dispatched(w, x):
    gates = jax.nn.softmax(x @ w)
    chosen = jax.nn.one_hot(gates.argmax(1), len(w))
    return (chosen * gates.max(1, keepdims=True)) @ jnp.tanh((chosen.T @ jnp.tanh(x @ w)) @ w)


def dropped(scores):
    return jax.nn.softmax(scores) * jax.random.bernoulli(jax.random.key(0), 0.9, scores.shape) / 0.9


LAYERS = {
    "attention with dropout": attention(dropped),
    "attention with a cap": attention(lambda s: jax.nn.softmax(30 * jnp.tanh(s / 30))),
    "attention by a log-softmax": attention(lambda s: jnp.exp(jax.nn.log_softmax(s))),
    "attention with a sink": attention(lambda s: jax.nn.softmax(jnp.pad(s, ((0, 0), (0, 1))))[:, :-1]),
    "a merged adapter": lambda w, x: jnp.tanh(x @ w) @ (w + w[:, :16] @ w[:16]),
    "a normalised weight": lambda w, x: jnp.tanh(x @ w) @ (w / jnp.linalg.norm(w, axis=0)),
    "a pruned weight": lambda w, x: jnp.tanh(x @ w) @ (w * (jnp.abs(w) > 0.1)),
    "a weight after an inner step": adapted,
    "a large dispatch to experts": dispatched,
    "a large one-hot embedding": lambda w, x: jax.nn.one_hot(x.argmax(1), len(w)) @ w,
    "large fixed features": lambda w, x: jnp.sin(jnp.arange(256.0)[:, None] / jnp.arange(1, 257)) @ w,
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_rounded_however_it_is_written(name):
    assert set(products(amp.autocast(LAYERS[name], fuse=False), LARGE, LARGE)) == {"bfloat16"}


def test_a_closed_over_weight_makes_a_layer():
    assert set(products(amp.autocast(lambda x: jnp.tanh(x @ W) @ W), X)) == {"bfloat16"}


ROUTERS = {
    "top_k": lambda scores: lax.top_k(jax.nn.softmax(scores), 4)[1],
    "argmax": lambda scores: (jax.nn.sigmoid(scores) + 0.1).argmax(-1),
    "argsort": lambda scores: jnp.argsort(scores)[:, :2],
}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_whose_author_widens_its_input_picks_the_same_experts(name, level):
    def route(w, x):
        return ROUTERS[name](x.reshape(-1, 32).astype(jnp.float32) @ w)

    x, mixed = jnp.asarray(normal(2, 4, 256, 32), jnp.bfloat16), amp.autocast(route, level=level)
    np.testing.assert_array_equal(compiled(mixed)(W, x), compiled(route)(W, x))
    assert "converts an operand up to fp32" in reasons(mixed, W, x)[0]


def test_a_widened_input_of_a_layer_or_a_large_head_is_rounded():
    x, head = jnp.asarray(X, jnp.bfloat16), normal(2, 32, 2048)
    assert not reasons(amp.autocast(lambda w, x: jnp.tanh(x.astype(jnp.float32) @ w)), W, x)
    assert not reasons(amp.autocast(lambda w, x: (x.astype(jnp.float32) @ w).argmax(-1)), head, x)


@pytest.mark.parametrize("scale", [np.float32(1e-6), np.float64(1e-6), np.int32(1 << 20)])
def test_a_numpy_scalar_is_reported_on_as_the_array_that_jit_makes_of_it(scale):
    mixed = amp.autocast(lambda w, x, scale: (x * scale) @ w, dtype="float16")
    assert str(mixed.report(W, X, scale)) == str(mixed.report(W, X, np.asarray(scale)))
    assert mixed.report(W, X, scale).half_flops_share == 1
    assert products(mixed, W, X, scale) == ["float16"]


def test_a_numpy_scalar_can_still_be_a_size():
    mixed = amp.autocast(lambda w, x, rows: x.reshape(rows, -1, 32) @ w)
    assert mixed.report(W, X, np.int64(4)).half_flops_share == 1
