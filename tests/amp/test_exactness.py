"""Rewrites change nothing but rounding, also where the data or the spelling is unusual."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forms.cross_entropy import head, integer_loss, small_head, taken
from hopper import autocast, rows, stand_ins_expected
from jax import lax
from mixed import TOLERANCE, compiled, distance, normal, with_gradient

from amp.graph import ops

pytestmark = stand_ins_expected


def made(mixed, kind, *args):
    return [fired for fired, _ in rows(mixed, kind, *args)]


def assert_agrees(fn, *args, dtype="float16"):
    functions = autocast(fn, dtype=dtype), fn
    got, wanted = compiled(lambda *given: [with_gradient(f)(*given) for f in functions])(*args)
    assert distance(got, wanted) < TOLERANCE[dtype]


# Centring.

USED = np.arange(1024) < 1000
HEADS = {
    "sliced": lambda w, x: (x @ w)[:, :1000],
    "masked": lambda w, x: jax.nn.softmax(jnp.where(USED, x @ w, -np.inf)),
    "gathered": lambda w, x: (x @ w)[:, np.arange(0, 1000, 7)],
    "on the left": lambda w, x: jax.vmap(lambda row: w.T @ row)(x)[:, :1000],
    "with a loss": lambda w, x: integer_loss(jnp.where(USED, x @ w, -1e9), np.arange(4)),
    "in a loop": lambda w, x: lax.map(lambda part: (part @ w)[:, :1000], x.reshape(2, 2, 16)),
}


@pytest.mark.parametrize(
    ("name", "junk"), [*((name, np.nan) for name in HEADS), ("sliced", np.inf), ("masked", -np.inf)]
)
def test_junk_in_an_unused_class_stays_there(name, junk):
    w, x = 1 + np.abs(normal(0, 16, 1024, scale=0.1)), normal(1, 4, 16)
    w[::2] *= -1
    w[:, 1000:] = junk
    assert made(autocast(HEADS[name]), "centring", w, x) == [True]
    assert_agrees(HEADS[name], w, x)


def test_a_feature_that_is_infinite_for_every_class_gives_no_nan():
    w, x = normal(0, 16, 1024), np.abs(normal(1, 4, 16))
    w[0] = -np.inf
    assert np.isneginf(compiled(autocast(lambda w, x: x @ w))(w, x)).all()


def test_junk_in_an_unused_class_leaves_the_others_centred():
    x, w = normal(0, 32, 64), normal(1, 64, 1024, scale=0.1)
    x[:, 0], w[0], w[:, -1], w[:, -2] = 300, 0.3 + w[0] / 100, np.nan, -np.inf
    wanted = x.astype(float) @ w[:, :1000]
    on, off = (compiled(autocast(HEADS["sliced"], unfused=kinds))(w, x) for kinds in ([], ["centring"]))
    assert np.std(on - wanted) < np.std(off - wanted) / 10


def biased_keys(x, w, bias):
    """The first key is masked."""
    scores = jnp.where(jnp.arange(16) > 0, x @ (x @ w + bias).mT / 4, -np.inf)
    return jax.nn.softmax(scores) @ x


@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e4])
def test_junk_in_the_bias_of_a_masked_key_stays_there(junk):
    x, w, bias = normal(0, 2, 16, 16), normal(1, 16, 16, scale=0.25), np.full((16, 16), 300, np.float32)
    wanted = biased_keys(x, w, 0 * bias)
    bias[0] = junk
    on, off = (compiled(autocast(biased_keys, fuse=False, unfused=k))(x, w, bias) for k in ([], ["centring"]))
    assert distance(on, wanted) < TOLERANCE["bfloat16"] < distance(off, wanted)


# Softmaxes.


def logsumexp_with(subtracted, added):
    def loss(x, labels):
        peak = x.max(-1)
        return added(peak) + jnp.log(jnp.exp(x - subtracted(peak)[..., None]).sum(-1)) - taken(x, labels)

    return small_head(loss)


@pytest.mark.parametrize(
    ("subtracted", "added", "fused"),
    [
        (lax.stop_gradient, lax.stop_gradient, True),
        (lax.stop_gradient, lambda m: m, True),  # The second maximum stays outside, with its gradient.
        (lambda m: m, lax.stop_gradient, False),
        (lambda m: m, lambda m: jnp.where(jnp.isfinite(m), m, 0), True),
        (lambda m: m, lambda m: jnp.where(jnp.isfinite(m), 0, m), False),
        (lambda m: jnp.where(jnp.zeros(m.shape, bool), m, 0), lambda m: m, False),
        (lambda m: m, lambda m: jnp.maximum(m, lax.stop_gradient(m)), False),
    ],
)
def test_a_logsumexp_must_add_back_the_maximum_that_it_subtracted(subtracted, added, fused):
    fn, *args = logsumexp_with(subtracted, added)
    assert_agrees(fn, *args)
    assert any(made(autocast(fn), "cross-entropy", *args)) == fused


@pytest.mark.parametrize(
    "softmax",
    [
        lambda s: (e := jnp.exp(s - s.max())) / e.sum(),
        lambda s: jnp.exp(s - jax.nn.logsumexp(s)),
        lambda s: (e := jnp.exp(s)) * (jnp.ones(s.shape) / e.sum(-1, keepdims=True)).mT.reshape(s.shape),
        lambda s: (e := jnp.exp(s)) * (jnp.ones(s.shape) / e.sum(-1, keepdims=True)).ravel().reshape(s.shape),
    ],
)
def test_a_statistic_that_is_broadcast_by_its_op(softmax):
    assert_agrees(lambda x: softmax(x[0] @ x[1].mT / 4) @ x[2], normal(0, 3, 2, 16, 8))


# Masks with a finite fill.


def attention(edit):
    return lambda x, *rest: jax.nn.softmax(edit(x[0] @ x[1].mT / 4, *rest)) @ x[2]


@pytest.mark.parametrize("second", [-1e4, -1e9, -10001.0])
def test_a_fully_masked_row_weighs_its_fills_as_the_original_does(second):
    fn = attention(lambda s, a, b: jnp.where(b, jnp.where(a, s, -1e4), second))
    args = normal(0, 3, 2, 16, 8), np.zeros(16, bool), np.arange(16) % 2 == 0
    assert_agrees(fn, *args)
    assert made(autocast(fn), "attention", *args) == [True]


@pytest.mark.parametrize(
    ("edit", "dtype", "size"),
    [
        (lambda s, bias, keep: jnp.where(keep, s + bias, -1e4), "float16", 5e3),
        (lambda s, bias, keep: jnp.where(keep, s + bias, -1e4), "bfloat16", 1e6),
        (lambda s, bias, keep: jnp.where(keep, s, -np.inf) + bias, "bfloat16", 1e6),
        (lambda s, bias, keep: s + bias + (1 - keep) * -1e9, "bfloat16", 1e6),
    ],
)
def test_a_large_key_does_not_leak_through_its_mask(edit, dtype, size):
    x, keep = normal(0, 3, 2, 16, 8), np.arange(16) < 12
    x[0, :, :, 0], x[1, :, 12:] = 16, size * (np.arange(8) == 0)
    x[1, :, :12, 0] = 0
    fn, args = attention(edit), (x, normal(1, 16, 16), keep)
    assert made(autocast(fn, dtype=dtype), "attention", *args) == [True]
    assert distance(compiled(autocast(fn, dtype=dtype))(*args), fn(*args)) < TOLERANCE[dtype]


@pytest.mark.parametrize(("key", "lift"), [(np.nan, 0), (np.inf, 0), (1, 1e4)])
def test_a_fill_replaces_its_score_beside_a_bias(key, lift):
    x, bias, keep = normal(0, 3, 2, 16, 8), normal(1, 16, 16), np.arange(16) < 12
    x[1, :, 12:], bias[:, 12:] = key, lift
    fn = attention(lambda s, bias, keep: jnp.where(keep, s, -1e4) + bias)
    mixed = autocast(fn, dtype="float16")
    assert made(mixed, "attention", x, bias, keep) == [True]
    assert distance(compiled(mixed)(x, bias, keep), compiled(fn)(x, bias, keep)) < TOLERANCE["float16"]


# Norms.


@pytest.mark.parametrize("outlier", [np.inf, -np.inf, np.nan, 1e25])
def test_an_outlier_gives_the_statistics_that_it_gave(outlier):
    def fn(x):
        mean = x.mean(-1, keepdims=True)
        variance = jnp.square(x - mean).mean(-1, keepdims=True)
        return 2 * mean, variance, (x - mean) * lax.rsqrt(variance)

    x = normal(0, 130, 128)
    x[range(128), range(128)] = outlier  # In every place, as a few are sampled.
    x[128, :96] = outlier
    assert made(autocast(fn), "variance", x) == [True]
    for got, wanted in zip(compiled(autocast(fn))(x), compiled(fn)(x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("spread", "scale", "first"), [(0, 1, 0), (1, np.inf, 0), (1, 1, np.inf), (1, 1, np.nan), (np.inf, 1, 0)]
)
def test_a_folded_norm_saturates_where_the_original_does(spread, scale, first):
    def fn(x, spread, scale):
        return jnp.clip((x - x.mean(0)) / spread * scale + 1, -5, 5)

    x = normal(0, 128, 2)
    x[0, 0] = first
    args = x, np.float32([spread, 1]), np.float32([scale, 2])
    assert made(autocast(fn), "norm", *args) == [True]
    np.testing.assert_allclose(compiled(autocast(fn))(*args), compiled(fn)(*args), rtol=1e-5, atol=1e-6)


def test_a_folded_norm_stops_at_a_product_that_changes_the_dtype():
    def fn(x, scale):
        return lax.mul((x - x.mean(0)) * scale + 1, scale[None], out_dtype=jnp.bfloat16)

    args = normal(0, 128, 8), normal(1, 8)
    assert distance(compiled(autocast(fn))(*args), compiled(fn)(*args)) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("shape", [(0, 8), (128, 0)])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: ((d := x - x.mean(0)) * d + 1) * 2,
        lambda x: jax.nn.standardize(x, 0, algorithm="stable") * 2 + 1,
        lambda x: jax.nn.softmax(x @ x.T) @ x,
        lambda x: integer_loss(x @ jnp.ones((x.shape[1], 1031)), jnp.zeros(len(x), int)),
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "SAME"),
    ],
)
def test_an_empty_axis(fn, shape):
    x = np.zeros(shape, np.float32)
    got, wanted = (compiled(with_gradient(f))(x) for f in (autocast(fn), fn))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, strict=True), got, wanted)


@pytest.mark.parametrize(
    "read",
    [
        lambda x, mean: mean.astype(int),
        lambda x, mean: jnp.floor(mean),
        lambda x, mean: x >= mean,
        lambda x, mean: jnp.sign(x - mean),
        lambda x, mean: mean,
    ],
)
def test_a_mean_that_is_thresholded_or_returned_beside_a_variance_stays_exact(read):
    def fn(x):
        mean = x.mean(-1, keepdims=True)
        return read(x, mean), jnp.square(x - mean).mean(-1)

    counts = np.random.default_rng(0).permuted(np.tile(np.arange(5, dtype=np.float32), (64, 1400)), axis=1)
    assert made(autocast(fn), "variance", counts) == [True]
    np.testing.assert_array_equal(compiled(autocast(fn))(counts)[0], compiled(fn)(counts)[0])


@pytest.mark.parametrize(
    "read", [lambda x: x.var(-1).astype(int), lambda x: jnp.where(x.std(-1) > 1, 1.0, 0)]
)
def test_a_variance_that_is_thresholded_stays_exact(read):
    x = np.random.default_rng(0).permuted(np.tile(np.float32([0, 2]), (64, 4096)), axis=1)
    assert made(autocast(read), "variance", x) == [False]
    np.testing.assert_array_equal(compiled(autocast(read))(x), compiled(read)(x))


# Cross-entropy.


def test_an_infinite_logit_gives_an_infinite_loss():
    fn, (x, w, bias), labels = small_head(integer_loss)
    bias[0], labels = np.inf, np.maximum(labels, 1)
    assert made(autocast(fn), "cross-entropy", (x, w, bias), labels) == [True]
    assert np.isposinf(compiled(autocast(fn))((x, w, bias), labels)).all()


@pytest.mark.parametrize(
    ("loss", "classes"),  # The second is centred, which also shifts each row.
    [(ops.softmax_cross_entropy, 40), (lambda x, y: -taken(jax.nn.log_softmax(x), y), 1024)],
)
def test_a_row_of_logits_that_is_masked_whole_is_uniform(loss, classes):
    fn, *args = head(lambda x, y: loss(x + jnp.where(y % 2, 0, -1e12)[..., None], y), classes)
    assert made(autocast(fn), "cross-entropy", *args) == [True]
    assert_agrees(fn, *args)
