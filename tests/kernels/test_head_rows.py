"""The rows that a head skips, as they do not count."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from forms.cross_entropy import CLASSES, TABLE, integer_loss, one_hot, right, small_head
from hopper import rows, stand_ins_expected
from jax.lax import stop_gradient
from jax.nn import log_softmax, logsumexp
from mixed import TOLERANCE, compiled, distance, with_gradient
from optax import softmax_cross_entropy as soft_loss
from sharded import on_the_cpu

import amp
from amp.graph import ops

pytestmark = [pytest.mark.kernels, stand_ins_expected]
KIND = "cross-entropy"
autocast = functools.partial(amp.autocast, device="H100")


@pytest.fixture(autouse=True)
def any_size_on_the_cpu(monkeypatch):
    for threshold in TABLE.small:
        monkeypatch.setattr(*threshold)
    with on_the_cpu():
        yield


def inside(weigh):
    """A loss whose one-hot labels, or its terms, are weighed before the classes are summed."""
    return lambda x, y: -weigh(one_hot(x, y), log_softmax(x), y[..., None]).sum()


def labelled(labels):
    return lambda x, y: soft_loss(x, one_hot(x, labels(y)))


def beside(other):
    """A loss whose labels under 20 name no class, with something else that is made from them."""
    return lambda x, y: soft_loss(x, one_hot(x, z := y - 20)) + other(z)


@pytest.mark.parametrize(
    ("loss", "skips"),
    [
        (inside(lambda hot, log, y: log * (hot * (y > 9))), True),
        (inside(lambda hot, log, y: optax.smooth_labels(hot, 0.1) * log * jnp.sin(y // 9)), True),
        (inside(lambda hot, log, y: jnp.where(y > 9, 0, hot * log)), True),
        (inside(lambda hot, log, y: hot * (y > 9) / (y > 9).sum() * log), True),
        (inside(lambda hot, log, y: jnp.where((hot > 0) & (y > 9), log, 0)), True),
        (inside(lambda hot, log, y: hot * log * (y > 30) + 0.1 * log * (y < 9)), True),
        (lambda x, y: soft_loss(x[:, :-1], one_hot(x, y[:, 1:]) * (y[:, 1:, None] % 3)), True),
        (lambda x, y: jnp.einsum("btc,btc->", log_softmax(x), one_hot(x, y) * (y > 9)[..., None]), True),
        (inside(lambda hot, log, y: optax.smooth_labels(hot * (y > 9), 0.1) * log), False),
        (inside(lambda hot, log, y: jnp.where(y > 9, 0.5, 1) * hot * log + 0.1 * log), False),
        (inside(lambda hot, log, y: hot * log * (1.0 * y.sum())), False),
        (inside(lambda hot, log, y: hot * log), False),
        (lambda x, y: soft_loss(x, one_hot(x, jnp.where(y > 9, y, -100))).mean(), True),
        (lambda x, y: soft_loss(x[:, :-1], one_hot(x, jnp.where(y > 9, y, CLASSES)[:, 1:])), True),
        (lambda x, y: soft_loss(x, one_hot(x, z := y - 20)).sum() / (z >= 0).sum(), True),
        (lambda x, y: soft_loss(x, one_hot(x, z := y - 20)).sum() / (z[:, 1:] >= 0).sum(), True),
        (labelled(lambda y: jnp.roll(jnp.where(y > 9, y, -100), -1, 1)), True),
        (labelled(lambda y: jnp.pad(y, ((0, 0), (0, 1)), constant_values=-100)[:, 1:]), True),
        (labelled(lambda y: jnp.concatenate([y[:, 1:], jnp.full_like(y[:, :1], -1)], 1)), True),
        (labelled(lambda y: jnp.asarray(y).at[:, :3].set(-100)), True),
        (labelled(lambda y: jnp.pad(y, ((0, 0), (0, 1)))[:, 1:]), False),
        (labelled(lambda y: jnp.asarray(y).at[:, -1].set(0)), False),
        (labelled(lambda y: jnp.concatenate([y[:, 1:], np.full((len(y), 1), -100)], 1)), True),
        (labelled(lambda y: jnp.where(y == 1, 2, stop_gradient(jnp.where(y > 9, y, -100)))), True),
        (labelled(lambda y: jnp.where(y < 0, 0, y)), False),
        (labelled(lambda y: y % 40), False),
        (beside(lambda z: z % 3), False),
        (beside(lambda z: jnp.where(z == -100, 0, 1).sum()), True),
        (beside(lambda z: jnp.arange(40.0)[jnp.where(z < 0, 0, z)]), True),
        (beside(lambda z: z.astype(jnp.float8_e5m2) < jnp.inf), False),
        (lambda x, y: soft_loss(x, stop_gradient(one_hot(x, y) * jnp.sin(y // 9)[..., None])), True),
        (lambda x, y: soft_loss(x, optax.smooth_labels(one_hot(x, jnp.where(y > 9, y, -1)), 0.1)), False),
        (lambda x, y: logsumexp(x, -1) - (x * one_hot(x, jnp.where(y > 9, y, -1))).sum(-1), False),
        (lambda x, y: soft_loss(x, one_hot(x, jnp.where(y > 9, y, 0))).sum() / (y != 0).sum(), False),
        (lambda x, y: soft_loss(x, one_hot(x, y)).sum() / (y != 0).sum(), False),
        (lambda x, y: soft_loss(x, one_hot(x, y)) + jnp.arange(40.0)[y] + jnp.take(y, y), False),
        (lambda x, y: soft_loss(x, 1 - one_hot(x, jnp.where(y > 9, y, -1))), False),
        (lambda x, y: (integer_loss(x, y) * (y > 9)).sum() / (y > 9).sum(), True),
        (lambda x, y: jnp.where(y > 9, 0, integer_loss(x, y) + logsumexp(x, -1) ** 2), True),
        (lambda x, y: jnp.mean(integer_loss(x, y).ravel(), where=y.ravel() > 9), True),
        (lambda x, y: jnp.einsum("bt,b->", integer_loss(x, y), y[:, 0] % 2.0, precision="highest"), True),
        (lambda x, y: (integer_loss(x, y) * (y > 30), 1.0 * (right(x + 0, y) & (y < 20))), True),
        (lambda x, y: integer_loss(x, y) * (1.0 + y) * (y > 99), True),
        (lambda x, y: (integer_loss(x, y) * (y > 9), 1.0 * right(x, y)), False),
        (lambda x, y: ((z := integer_loss(x, y)) * (y > 9), z), False),
        (lambda x, y: jnp.log(integer_loss(x, y)) * (y > 9), False),
        (lambda x, y: (z := integer_loss(x, y)) * (z > 3), False),
        (lambda x, y: integer_loss(x, y)[::-1] * (y > 9), False),
        (lambda x, y: 0.5 * integer_loss(x, y), False),
    ],
)
def test_rows_are_skipped_only_if_nothing_needs_them(loss, skips):
    fn, *args = small_head(loss)
    mixed = autocast(fn, dtype="float16")
    assert ("skipping rows" in rows(mixed, KIND, *args)[0][1]) == skips
    if not skips:
        return
    assert (
        distance(*compiled(lambda *a: [with_gradient(f)(*a) for f in (mixed, fn)])(*args))
        < TOLERANCE["float16"]
    )


def weighted(weights, w, y):
    return (integer_loss(w[0] @ w[1], y) * weights).sum()


def weighted_labels(weights, w, y):
    return soft_loss(x := w[0] @ w[1], one_hot(x, y) * weights[..., None]).sum()


def of_a_gradient(fn):
    return jax.grad(lambda *args: jax.grad(fn, 1)(*args)[0].sum(0)[3, 5])


@pytest.mark.parametrize(
    "transform", [jax.grad, jax.jacfwd, of_a_gradient, lambda f: jax.grad(jax.checkpoint(f))]
)
@pytest.mark.parametrize("fn", [weighted, weighted_labels])
def test_a_weight_of_zero_still_gets_its_gradient(fn, transform):
    _, w, labels = small_head(None)
    args, mixed = (np.float32(labels > 20), w, labels), autocast(fn, dtype="float16")
    assert "skipping rows" in rows(mixed, KIND, *args)[0][1]
    assert distance(*(compiled(transform(f))(*args) for f in (mixed, fn))) < TOLERANCE["float16"]


def test_a_gradient_that_does_not_read_the_logsumexp_compiles():
    def fn(weights, w, y):
        return (logsumexp(x := w[0] @ w[1], -1) - (x * one_hot(x, y) * weights[..., None]).sum(-1)).sum()

    _, w, labels = small_head(None)
    args, mixed = (np.float32(labels > 20), w, labels), autocast(fn, dtype="float16")
    assert distance(*(compiled(jax.grad(f))(*args) for f in (mixed, fn))) < TOLERANCE["float16"]


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("fn", [weighted, weighted_labels])
def test_junk_in_a_row_that_does_not_count_still_shows(fn, junk):
    _, w, labels = small_head(None)
    weights = np.float32(labels > 20)
    weights[0, 0], w[0][0, 0, 0] = 0, junk
    loss, gradient = compiled(jax.value_and_grad(autocast(fn), 1))(weights, w, labels)
    assert np.isnan(loss) and np.isnan(gradient[0][0, 0]).all() and np.isfinite(gradient[0][1:]).all()


@pytest.mark.parametrize(
    "loss",
    [
        soft_loss,
        lambda x, hot: -hot * log_softmax(x),
        lambda x, hot: soft_loss(x[:, :-1], hot[:, 1:]),
        lambda x, hot: soft_loss(x.reshape(-1, x.shape[-1]), hot.reshape(-1, x.shape[-1])),
        lambda x, hot: soft_loss(x, 0.5 * hot),
    ],
)
def test_weights_behind_stop_gradient_get_none(loss):
    def fn(weights, w, y):
        return loss(x := w[0] @ w[1], stop_gradient(one_hot(x, y) * weights[..., None])).sum()

    _, w, labels = small_head(None)
    args, mixed = (np.float32(labels > 20) / 3, w, labels), autocast(fn, dtype="float16")
    assert "skipping rows" in rows(mixed, KIND, *args)[0][1]
    got, wanted = (compiled(jax.grad(f, (0, 1)))(*args) for f in (mixed, fn))
    assert not got[0].any() and distance(got[1], wanted[1]) < TOLERANCE["float16"]


def test_a_weight_gets_the_gradient_of_only_its_unstopped_use():
    def fn(weights, w, y):
        x, weights = w[0] @ w[1], weights[..., None]
        return soft_loss(x, stop_gradient(one_hot(x, y) * weights) * weights).sum()

    _, w, labels = small_head(None)
    args, mixed = (np.float32(labels % 5) / 3, w, labels), autocast(fn, dtype="float16")
    assert "skipping rows" in rows(mixed, KIND, *args)[0][1]
    assert distance(*(compiled(jax.grad(f))(*args) for f in (mixed, fn))) < TOLERANCE["float16"]


def test_smoothed_labels_behind_stop_gradient_are_fused():
    def fn(weights, w, y):
        x = w[0] @ w[1]
        smoothed = stop_gradient(ops.label_smooth(one_hot(x, y) * weights[..., None]))
        return (soft_loss(x, smoothed) * (y > 9)).sum()

    _, w, labels = small_head(None)
    args, mixed = (np.float32(labels % 5) / 3, w, labels), autocast(fn, dtype="float16")
    assert "skipping rows" in rows(mixed, KIND, *args)[0][1]
    got, wanted = (compiled(jax.grad(f, (0, 1)))(*args) for f in (mixed, fn))
    assert not got[0].any() and distance(got[1], wanted[1]) < TOLERANCE["float16"]
