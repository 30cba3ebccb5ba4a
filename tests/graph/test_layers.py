import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expect import explained, same_bits

import amp
from amp.graph import init, layers, ops

KEY = jax.random.key(0)
X = np.sin(np.arange(40, dtype=np.float32)).reshape(5, 8)


def shapes(fn, *args):
    trees = jax.eval_shape(amp.model(fn).init, KEY, *args)
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(trees))
    return [{name: leaf.shape for name, leaf in tree.items()} for tree in trees]


def dense(x, **options):
    return layers.linear(x, 8, bias=False, **options)


def test_the_names_and_shapes_that_checkpoints_hold():
    def fn(images, ids):
        h = layers.batch_norm(layers.conv2d(images, 4, (3, 1)))
        h = layers.prelu(layers.instance_norm(layers.conv2d_transpose(h, 6, 2)), per_channel=True)
        h = layers.prelu(layers.group_norm(h, 2, bias=False))
        with layers.scope("text"):
            t = layers.rms_norm(layers.layer_norm(layers.embedding(ids, 11, 8)))
            t = dense(dense(dense(t), name="head"))
            t = layers.attention(t, 4, kv_heads=2, bias=False)
        return h, layers.linear(t, 3)

    params, state = shapes(fn, jnp.ones((2, 3, 5, 5)), jnp.zeros((2, 7), int))
    assert state == {"batch_norm_0/mean": (4,), "batch_norm_0/variance": (4,)}
    assert params == {
        "conv2d_0/weight": (4, 3, 3, 1),
        "conv2d_0/bias": (4,),
        "batch_norm_0/weight": (4,),
        "batch_norm_0/bias": (4,),
        "conv2d_transpose_0/weight": (4, 6, 2, 2),
        "conv2d_transpose_0/bias": (6,),
        "instance_norm_0/weight": (6,),
        "instance_norm_0/bias": (6,),
        "prelu_0/weight": (6,),
        "group_norm_0/weight": (6,),
        "prelu_1/weight": (1,),
        "text/embedding_0/weight": (11, 8),
        "text/layer_norm_0/weight": (8,),
        "text/layer_norm_0/bias": (8,),
        "text/rms_norm_0/weight": (8,),
        "text/linear_0/weight": (8, 8),
        "text/head/weight": (8, 8),
        "text/linear_1/weight": (8, 8),
        "text/attention_0/query/weight": (8, 8),
        "text/attention_0/key/weight": (8, 4),
        "text/attention_0/value/weight": (8, 4),
        "text/attention_0/output/weight": (8, 8),
        "linear_0/weight": (8, 3),
        "linear_0/bias": (3,),
    }


def test_layers_hand_their_options_to_the_ops():
    last = {"data_format": "NHWC"}
    conv = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2, **last}
    up = {"output_padding": 1, **conv}

    def built(x):
        h = layers.conv2d(x, 4, 2, act="gelu", name="a", **conv)
        h = layers.conv2d_transpose(h, 4, 2, act=jnp.sin, name="b", **up)
        h = layers.prelu(
            layers.instance_norm(h, eps=0.1, name="c", **last), per_channel=True, name="d", **last
        )
        h = layers.layer_norm(layers.group_norm(h, 2, eps=0.2, name="e", **last), axis=1, eps=0.3, name="f")
        return layers.rms_norm(h, axis=2, eps=0.4, name="g")

    def by_hand(p, x):
        h = ops.gelu(ops.conv2d(x, p["a/weight"], p["a/bias"], **conv))
        h = jnp.sin(ops.conv2d_transpose(h, p["b/weight"], p["b/bias"], **up))
        h = ops.instance_norm(h, weight=p["c/weight"], bias=p["c/bias"], eps=0.1, **last)
        h = ops.group_norm(
            ops.prelu(h, p["d/weight"], **last), 2, p["e/weight"], p["e/bias"], eps=0.2, **last
        )
        h = ops.layer_norm(h, p["f/weight"], p["f/bias"], axis=1, eps=0.3)
        return ops.rms_norm(h, p["g/weight"], axis=2, eps=0.4)

    x, rng = X.reshape(1, 5, 4, 2), np.random.default_rng(0)
    params = {name: rng.normal(size=shape).astype("f") for name, shape in shapes(built, x)[0].items()}
    got, _ = jax.jit(amp.model(built, level="O0").apply)(params, {}, x)
    np.testing.assert_allclose(got, jax.jit(by_hand)(params, x), rtol=1e-5, atol=1e-6)


def test_attention_against_numpy():
    net = amp.model(lambda x: layers.attention(x, 2, causal=True, bias=False), level="O0")
    params, _ = jax.jit(net.init)(KEY, X[None])
    weights = {name.split("/")[1]: np.asarray(value, float) for name, value in params.items()}
    q, k, v = ((X @ weights[role]).reshape(5, 2, 4) for role in ("query", "key", "value"))
    odds = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / 2))
    mixed = np.einsum("hqk,khd->qhd", odds / odds.sum(-1, keepdims=True), v).reshape(5, 8)
    with jax.default_matmul_precision("highest"):
        got, _ = jax.jit(net.apply)(params, {}, X[None])
    np.testing.assert_allclose(got[0], mixed @ weights["output"], atol=1e-5)


def test_a_weight_depends_on_the_key_and_its_name_alone():
    alone, _ = amp.model(lambda x: dense(x, name="b")).init(KEY, X)
    net = amp.model(lambda x: dense(dense(x, name="a"), name="b"))
    both, other = net.init(KEY, X)[0], net.init(jax.random.key(1), X)[0]
    assert same_bits(both["b/weight"], alone["b/weight"])
    assert not same_bits(both["b/weight"], both["a/weight"])
    assert not same_bits(both["b/weight"], other["b/weight"])


def test_a_shared_parameter_gets_the_gradient_of_every_use():
    def scale(x):
        with layers.scope("tied", shared=True):
            return x * layers.param("gain", (), init.constant(3))

    net = amp.model(lambda x: scale(scale(x)))
    params, state = net.init(KEY, 1.0)
    assert jax.value_and_grad(lambda p: net.apply(p, state, 1.0)[0])(params) == (9, {"tied/gain": 6})


def test_an_output_head_can_be_tied_to_an_embedding():
    def fn(ids):
        h = layers.embedding(ids, 11, 8, name="tokens")
        with layers.scope("tokens", shared=True):
            return ops.linear(h, layers.param("weight", (11, 8), init.zeros()).T)

    params, _ = amp.model(fn).init(KEY, jnp.arange(3))
    assert list(params) == ["tokens/weight"]
    assert np.all(params["tokens/weight"])


@pytest.mark.parametrize("level", ["O0", "O1"])
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: jax.jit(jax.checkpoint(f))])
def test_a_cached_block_called_twice_has_two_weights(wrap, level):
    def gradients(block):
        net = amp.model(lambda x: jnp.sum(block(block(x)) ** 2), level=level)
        params, state = net.init(KEY, X)
        assert list(params) == ["linear_0/weight", "linear_1/weight"]
        # Traced twice, so that the second trace meets whatever the first left in JAX's caches.
        jax.eval_shape(net.apply, params, state, X)
        return jax.jit(jax.grad(lambda p: net.apply(p, state, X)[0]))(params)

    got, wanted = gradients(wrap(lambda x: dense(x))), gradients(dense)
    for name, gradient in wanted.items():
        assert np.all(gradient)
        np.testing.assert_allclose(got[name], gradient, atol=2**-7 * np.abs(gradient).max())


def test_a_cached_block_follows_the_training_flag_and_the_running_model():
    block = jax.jit(lambda x: x * layers.param("gain", (), init.ones()) + layers.is_training())
    inner = amp.model(lambda x: block(x), level="O0")
    assert [inner.apply({"gain": 2.0}, {}, 1.0, training=flag)[0] for flag in (True, False)] == [3, 2]
    outer = amp.model(lambda x: inner.apply({"gain": 2.0}, {}, x)[0] + block(x), level="O0")
    assert outer.apply({"gain": 10.0}, {}, 1.0)[0] == 3 + 11


def scan_with_a_promoted_carry(f, x):
    return jax.lax.scan(lambda total, row: (total + row[0], f(row)), 0, x)[1]


REPEATS = {
    "vmap": lambda f, x: jax.vmap(f)(x),
    "scan": lambda f, x: jax.lax.scan(lambda _, row: (None, f(row)), None, x)[1],
    "scan traced twice": scan_with_a_promoted_carry,
    "map with a remainder": functools.partial(jax.lax.map, batch_size=2),
    "fori_loop": lambda f, x: jax.lax.fori_loop(0, 5, lambda i, y: y.at[i].set(f(y[i])), jnp.asarray(x)),
}


@pytest.mark.parametrize("repeat", REPEATS.values(), ids=REPEATS)
def test_a_repeated_body_has_one_set_of_weights(repeat):
    def body(x):
        return dense(dense(x), name="named")

    def run(fn):
        net = amp.model(lambda x: jnp.sum(dense(fn(dense(x))) ** 2), level="O0")
        params, state = net.init(KEY, X)
        with jax.default_matmul_precision("highest"), jax.checking_leaks():
            return jax.jit(jax.grad(lambda p: net.apply(p, state, X)[0]))(params)

    got, wanted = run(functools.partial(repeat, body)), run(body)
    assert list(got) == ["linear_0/weight", "linear_1/weight", "linear_2/weight", "named/weight"]
    for name, gradient in wanted.items():
        np.testing.assert_allclose(got[name], gradient, atol=1e-5 * np.abs(gradient).max())


def test_each_loop_has_its_own_weights_even_without_jit():
    def fn(x):
        for _ in range(2):
            x = REPEATS["scan"](dense, x)
        return x

    with jax.disable_jit():
        assert list(shapes(fn, X)[0]) == ["linear_0/weight", "linear_1/weight"]


@pytest.mark.parametrize("repeat", REPEATS.values(), ids=REPEATS)
def test_a_repeated_body_cannot_draw_one_key_for_all_or_update_state(repeat):
    with explained(ValueError, "every element would get the same", "layers.dropout(", "jax.random.split"):
        shapes(lambda x: repeat(lambda row: layers.dropout(row, 0.5), x), X)
    with explained(ValueError, "cannot leave it", "layers.batch_norm(", "move the layer out"):
        shapes(lambda x: repeat(lambda row: layers.batch_norm(row.reshape(4, 2)).ravel(), x), X)


def test_a_whole_model_can_be_repeated():
    net = amp.model(lambda x: layers.dropout(layers.batch_norm(x), 0.5))
    params, state = net.init(KEY, X)

    def once(key):
        return net.apply(params, state, X, key=key)[0] == 0

    keys = jax.random.split(KEY, 2)
    mapped, looped = jax.jit(lambda: (jax.vmap(once)(keys), jax.lax.map(once, keys)))()
    assert same_bits(mapped, looped)
    assert not same_bits(*mapped)


def test_each_draw_has_its_own_key_and_evaluation_needs_none():
    block = jax.checkpoint(lambda x: layers.dropout(x, 0.5))
    net = amp.model(lambda x: jnp.stack([layers.dropout(x, 0.5), block(x), block(x)]))
    apply, x = jax.jit(net.apply, static_argnames="training"), jnp.ones(64)
    first, again, other = (apply({}, {}, x, key=jax.random.key(seed))[0] for seed in (0, 0, 1))
    assert same_bits(first, again)
    assert len(np.unique(np.concatenate([first, other]), axis=0)) == 6
    assert np.unique(first).tolist() == [0, 2]
    assert np.all(apply({}, {}, x, training=False)[0] == 1)
    with explained(ValueError, "was given no key", "layers.dropout(", "key=jax.random.key"):
        apply({}, {}, x)


def test_batch_norm_follows_the_training_flag():
    net = amp.model(lambda x: (layers.batch_norm(x, momentum=0.75), layers.batch_norm(x, training=False)))
    apply = jax.jit(net.apply, static_argnames="training")
    params, start = net.init(KEY, X)
    (y, frozen), state = apply(params, start, X)
    np.testing.assert_allclose(y, (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5), atol=1e-5)
    np.testing.assert_allclose(frozen, X / np.sqrt(1 + 1e-5), atol=1e-6)
    np.testing.assert_allclose(state["batch_norm_0/mean"], 0.25 * X.mean(0), atol=1e-6)
    assert not np.any(state["batch_norm_1/mean"])

    (y, _), after = apply(params, state, X, training=False)
    mean, variance = state["batch_norm_0/mean"], state["batch_norm_0/variance"]
    np.testing.assert_allclose(y, (X - mean) / np.sqrt(variance + 1e-5), atol=1e-5)
    assert same_bits(after, state)


def test_custom_state_is_read_back_and_carries_no_gradient():
    def add(x):
        with layers.scope("total", shared=True):
            layers.update_state("sum", layers.state("sum", ()) + x)
            return layers.state("sum", ())

    net = amp.model(lambda x: add(x) * add(x))
    params, state = net.init(KEY, 3.0)
    assert (params, state) == ({}, {"total/sum": 0})
    assert net.apply(params, state, jnp.float32(3)) == (18, {"total/sum": 6})
    assert state == {"total/sum": 0}
    assert jax.grad(lambda x: net.apply(params, state, x)[0])(3.0) == 0


def shared(x, features):
    with layers.scope("tied", shared=True):
        return layers.linear(x, features)


@pytest.mark.parametrize(
    ("cause", "at", "fix", "fn"),
    [
        ("'a/weight' already exists", "linear", "shared=True", lambda x: dense(dense(x, name="a"), name="a")),
        ("has shape (8, 2) at", "linear", "one shape", lambda x: shared(shared(x, 2), 2)),
        ("'a/b' cannot name", "linear", "layers.scope", lambda x: dense(x, name="a/b")),
        ("Did you mean 'relu'", "linear", "'gelu'", lambda x: dense(x, act="rleu")),
        ("has shape (5, 8)", "conv2d", "reshape", lambda x: layers.conv2d(x, 4, 3)),
        ("8 features among 3 heads", "attention", "head_size", lambda x: layers.attention(x[None], 3)),
        ("no state 'sum'", "update_state", "layers.state", lambda x: layers.update_state("sum", x)),
    ],
)
def test_errors(cause, at, fix, fn):
    with explained(ValueError, cause, f"layers.{at}(", fix):
        shapes(fn, X)


def test_a_layer_outside_a_model_is_an_error_even_after_a_model_failed():
    with pytest.raises(ZeroDivisionError):
        shapes(lambda x: (dense(x), 1 / 0), X)
    with explained(RuntimeError, "outside a model", "layers.linear(", "@amp.model"):
        dense(X)
