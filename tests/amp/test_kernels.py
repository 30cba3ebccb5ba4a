"""Padding, cross-entropy, variance, pooling and centring: each fires, agrees, and has near misses."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from mixed import TOLERANCE, compiled, distance, equations, normal, with_gradient

import amp
from amp._passes import rewrite
from amp.graph import ops, verify

ROWS, WIDTH, CLASSES = (4, 16), 64, 1031


def made(mixed, *args):
    return [kind for kind, fired, _ in mixed.report(*args).fusions if fired]


def check(fn, *args, expected, level="O1", dtype="float16"):
    mixed = amp.autocast(fn, dtype=dtype, level=level)
    assert sorted(made(mixed, *args)) == sorted(expected)
    graph = mixed.graph(*args)
    verify(graph)
    assert str(rewrite(graph, mixed.policy).after) == str(graph)
    got, wanted = compiled(lambda *a: (with_gradient(mixed)(*a), with_gradient(fn)(*a)))(*args)
    assert distance(got, wanted) < TOLERANCE[dtype]


def head(loss, classes=CLASSES):
    weights = (normal(0, *ROWS, WIDTH), normal(1, WIDTH, classes, scale=0.2) + 0.3, normal(2, classes))
    labels = np.random.default_rng(3).integers(0, classes, ROWS, np.int32)
    return lambda w, labels: loss(w[0] @ w[1] + w[2], labels), weights, labels


def taken(x, labels):
    return jnp.take_along_axis(x, labels[..., None], -1)[..., 0]


def by_arange(logits, labels):
    flat = jax.nn.log_softmax(logits.reshape(-1, logits.shape[-1]))
    return -flat[jnp.arange(len(flat)), labels.ravel()]


def by_hand(logits, labels):
    peak = logits.max(-1)
    return peak + jnp.log(jnp.exp(logits - peak[..., None]).sum(-1)) - taken(logits, labels)


def with_accuracy(logits, labels):
    right = jnp.mean(logits.argmax(-1) == labels)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels) + 1e-3 * right


FUSED_WHOLE = {
    "optax": optax.softmax_cross_entropy_with_integer_labels,
    "ours": lambda x, y: ops.softmax_cross_entropy(x, jnp.where(y < 99, -100, y), ignore_index=-100),
    "log_softmax": lambda x, y: -taken(jax.nn.log_softmax(x), y),
    "arange": by_arange,
    "by hand": by_hand,
    "z-loss": lambda x, y: -taken(x, y) + (z := jax.nn.logsumexp(x, -1)) + 0.01 * z**2,
    "vmapped": jax.vmap(jax.vmap(lambda x, y: -jax.nn.log_softmax(x)[y])),
    "with accuracy": with_accuracy,
}


@pytest.mark.parametrize("name", FUSED_WHOLE)
def test_a_cross_entropy_is_fused_with_its_padded_head(name):
    fn, *args = head(FUSED_WHOLE[name])
    assert "softmax_cross_entropy" in {node.op for node in amp.autocast(fn).graph(*args).nodes}
    check(fn, *args, expected=["centring", "padding", "cross-entropy"])


@pytest.mark.parametrize(
    "loss",
    [
        *(FUSED_WHOLE[name] for name in ("optax", "ours", "log_softmax")),
        lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x[:, 1:] / 2, y[:, :-1]),
        lambda x, y: optax.softmax_cross_entropy(x, jax.nn.one_hot(y, CLASSES)),
    ],
)
def test_the_backward_pass_keeps_no_fp32_copy_of_half_logits(loss):
    fn, _, _ = head(loss)
    rows = (8, 64)
    weights = [jax.ShapeDtypeStruct(s, np.float32) for s in ((*rows, WIDTH), (WIDTH, CLASSES), (CLASSES,))]
    mixed = amp.autocast(fn, level="O2")
    kept = jax.eval_shape(lambda w: jax.vjp(lambda w: mixed(w, jnp.zeros(rows, int)), w)[1], weights)
    large = [leaf for leaf in jax.tree.leaves(kept) if leaf.size > math.prod(rows) * CLASSES / 2]
    assert [leaf.dtype for leaf in large] == [jnp.bfloat16]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x[:, :-1], y[:, 1:]),
        lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x / 2, y),
        lambda x, y: x.mean(-1) - taken(jax.nn.log_softmax(x, 1), y),
    ],
    ids=["shifted by a token", "temperature", "softmax over tokens"],
)
def test_an_unusual_cross_entropy_still_loses_its_scatter(loss):
    fn, *args = head(loss, classes=40)
    check(fn, *args, expected=["cross-entropy"])
    names = {eqn.primitive.name for eqn in equations(with_gradient(amp.autocast(fn)), *args)}
    assert "softmax_cross_entropy" not in {node.op for node in amp.autocast(fn).graph(*args).nodes}
    assert "select_n" in names


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: jax.nn.log_softmax(x[0])[jnp.arange(16)[::-1], y[0]],
        lambda x, y: jnp.take_along_axis(jax.nn.log_softmax(x), jnp.stack([y, y // 2], -1), -1),
        lambda x, y: jax.nn.log_softmax(x)[..., y[0]],
    ],
    ids=["rows reversed", "two labels a row", "columns"],
)
def test_other_gathers_are_left_alone(loss):
    check(*head(loss, classes=40), expected=[])


def test_bad_labels_behave_as_in_the_original():
    fn, weights, labels = head(optax.softmax_cross_entropy_with_integer_labels)
    labels[0, :3] = -1, CLASSES, CLASSES + 20  # The last is a column of the padding.
    got, wanted = (compiled(f)(weights, labels) for f in (amp.autocast(fn, dtype="float16"), fn))
    assert np.isnan(wanted).sum() == 2
    np.testing.assert_allclose(got, wanted, rtol=TOLERANCE["float16"])


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((64, 515, 128), ["padding"]),
        ((64, 128, 515), ["padding"]),
        ((515, 128, 64), []),
        ((64, 520, 128), []),
        ((512, 99, 99), []),
    ],
)
def test_only_large_odd_rows_are_padded(shape, expected):
    rows, terms, columns = shape
    check(
        lambda w: jnp.tanh(w[0] @ w[1]),
        (normal(0, rows, terms), normal(1, terms, columns, scale=0.05)),
        expected=expected,
    )
    if expected:
        mixed = amp.autocast(lambda a, b: a @ b)
        dots = equations(with_gradient(mixed), normal(0, rows, terms), normal(1, terms, columns))
        sizes = {n for e in dots if e.primitive.name == "dot_general" for v in e.invars for n in v.aval.shape}
        assert sizes == {64, 128, 576}


def test_centring_saves_a_head_whose_classes_share_large_weights():
    x, weight = normal(0, 32, WIDTH), normal(1, WIDTH, 1024, scale=0.1)
    x[:, 0], weight[0] = 200 + x[:, 0], 0.3 + weight[0] / 100

    def error(**options):
        fn = amp.autocast(lambda x, w: jax.nn.log_softmax(x @ w), **options)
        return float(jnp.std(compiled(fn)(x, weight) - jax.nn.log_softmax(x.astype(float) @ weight)))

    assert error() < error(fuse=False) / 10


def test_centring_finds_a_weight_on_the_left():
    fn = jax.vmap(lambda weight, x: weight @ x, (None, 0))
    check(fn, normal(0, 1024, WIDTH, scale=0.1) + 1, normal(1, 8, WIDTH), expected=["centring"])


@pytest.mark.parametrize(
    "weight", [jnp.exp, jax.nn.sigmoid, lambda w: w * 1e-9, lambda w: (w + 30).at[:, 7].set(0)]
)
def test_centring_spoils_no_single_element(weight):
    args = np.abs(normal(0, 4, 16)), normal(1, 16, 1024, scale=5)

    def fn(x, w):
        return x @ weight(w)

    wanted = args[0].astype(float) @ np.asarray(weight(jnp.asarray(args[1])))
    sizes = args[0].astype(float) @ np.abs(weight(jnp.asarray(args[1])))
    assert np.all(np.abs(compiled(amp.autocast(fn, dtype="float16"))(*args) - wanted) <= 2**-9 * sizes)


def test_a_clamped_label_gets_no_gradient():
    fn, weights, labels = head(by_arange, classes=10)
    labels[:, ::2] = -100
    check(fn, weights, labels, expected=["cross-entropy"])


def norm(variance):
    def fn(w, x):
        h = x @ w + 300
        return (h - h.mean(0)) * lax.rsqrt(variance(h))

    return fn, normal(0, 16, 8), normal(1, 5000, 16)


@pytest.mark.parametrize(
    ("variance", "expected"),
    [
        (lambda h: h.var(0), ["variance"]),
        (lambda h: ((h - h.mean(0)) ** 2).mean(0), ["variance"]),
        (lambda h: ((h - 0.99 * h.mean(0)) ** 2).mean(0), ["variance"]),
        (lambda h: ((h - h.mean(1, keepdims=True)) ** 2).mean(0), []),
        (lambda h: ((h - h.mean(0)) ** 4).mean(0), []),
    ],
)
def test_a_variance_is_taken_in_one_pass_even_far_from_zero(variance, expected):
    check(*norm(variance), expected=expected)


@pytest.mark.parametrize("shape", [(1, 1, 96, 64), (1, 1, 1, 2**18), (1, 1, 512, 512)])
@pytest.mark.parametrize("norm", [ops.instance_norm, lambda x: ops.group_norm(x, 1)])
def test_a_peak_in_the_sample_does_not_spoil_a_variance(shape, norm):
    x = normal(0, *shape, scale=1e-3)
    x[0, 0, (shape[2] - 1) // 2, (shape[3] - 1) // 2] = 1003
    wanted = (x - x.mean(dtype=float)) / x.std(dtype=float)
    np.testing.assert_allclose(jax.jit(norm)(x).max(), wanted.max(), rtol=1024 * 2**-23)


@pytest.mark.parametrize(("window", "expected"), [(3, ["pooling"]), (2, ["pooling"]), (5, [])])
def test_a_pool_routes_the_gradient_of_ties_as_jax_does(window, expected):
    def fn(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, window, window), (1, 2, 2), "SAME")

    check(fn, np.round(normal(0, 2, 9, 8)), expected=expected)
