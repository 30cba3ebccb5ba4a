"""What is particular to the head, padding and the norms. `test_fusions.py` runs their spellings."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from forms.cross_entropy import CLASSES, WIDTH, by_arange, head, integer_loss, small_head, taken
from fusion_forms import NORM, matmul
from mixed import TOLERANCE, compiled, distance, equations, normal, with_gradient

import amp
from amp.graph import ops
from amp.graph._kernels import variance


def made(mixed, *args):
    return {kind for kind, fired, _ in mixed.report(*args).fusions if fired}


def primitives(fn, *args):
    return [eqn.primitive.name for eqn in equations(with_gradient(fn), *args)]


@pytest.mark.parametrize(
    ("unfused", "kinds", "width"),
    [
        ([], {"centring", "padding", "cross-entropy"}, 1088),
        (["padding"], {"centring", "cross-entropy"}, CLASSES),
        (["cross-entropy", "centring"], {"padding", "pick"}, 1088),
    ],
)
def test_a_head_is_centred_padded_and_fused_each_by_itself(unfused, kinds, width):
    fn, *args = head(integer_loss)
    mixed = amp.autocast(fn, unfused=unfused)
    assert made(mixed, *args) == kinds
    (product,) = (eqn for eqn in equations(mixed, *args) if eqn.primitive.name == "dot_general")
    assert product.outvars[0].aval.shape[-1] == width


@pytest.mark.parametrize(
    "loss",
    [
        integer_loss,
        ops.softmax_cross_entropy,
        lambda x, y: -taken(jax.nn.log_softmax(x), y),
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


def test_an_unusual_cross_entropy_still_loses_its_scatter():
    fn, *args = small_head(lambda x, y: -taken(jax.nn.log_softmax(x[:, :-1]), y[:, 1:]))
    assert "scatter-add" in primitives(amp.autocast(fn, fuse=False), *args)
    assert "scatter-add" not in primitives(amp.autocast(fn), *args)


def test_bad_labels_behave_as_in_the_original():
    fn, weights, labels = head(optax.softmax_cross_entropy_with_integer_labels)
    labels[0, :3] = -1, CLASSES, CLASSES + 20  # The last is a column of the padding.
    got, wanted = (compiled(f)(weights, labels) for f in (amp.autocast(fn, dtype="float16"), fn))
    assert np.isnan(wanted).sum() == 2
    np.testing.assert_allclose(got, wanted, rtol=TOLERANCE["float16"])


def test_a_clamped_label_gets_no_gradient():
    fn, weights, labels = head(by_arange, classes=10)
    labels[:, ::2] = -100
    mixed = amp.autocast(fn, dtype="float16")
    assert made(mixed, weights, labels) == {"cross-entropy"}
    got, wanted = (compiled(with_gradient(f))(weights, labels) for f in (mixed, fn))
    assert distance(got, wanted) < TOLERANCE["float16"]


@pytest.mark.parametrize("shape", [(64, 515, 128), (64, 128, 515)])
def test_the_backward_products_are_padded_too(shape):
    fn, weights = matmul(*shape)
    dots = [
        e for e in equations(with_gradient(amp.autocast(fn)), weights) if e.primitive.name == "dot_general"
    ]
    assert {n for eqn in dots for var in eqn.invars for n in var.aval.shape} == {64, 128, 576}


def test_a_folded_norm_saves_sums_over_the_data_in_its_gradient():
    def sums(**options):
        gradient = jax.jit(with_gradient(amp.autocast(fn, **options))).lower(*args).as_text()
        return sum("stablehlo.reduce" in line and "128x64xf32" in line for line in gradient.splitlines())

    fn, *args = NORM.spellings["scale and bias"]
    assert sums() < sums(unfused=["norm"])


def test_a_sum_beside_a_variance_stays_exact():
    counts = np.random.default_rng(0).poisson(2, (1000, 100)).astype(np.float32)
    mixed = amp.autocast(lambda x: (x.sum(-1).astype(int), x.var(-1)))
    assert made(mixed, counts) == {"variance"}
    np.testing.assert_array_equal(jax.jit(mixed)(counts)[0], counts.sum(-1))


@pytest.mark.parametrize("shape", [(1, 1, 96, 64), (1, 1, 1, 2**18), (1, 1, 512, 512)])
@pytest.mark.parametrize("norm", [ops.instance_norm, lambda x: ops.group_norm(x, 1)])
@pytest.mark.parametrize("which", range(3))
def test_a_peak_in_a_sample_does_not_spoil_a_variance(shape, norm, which):
    x = normal(0, *shape, scale=1e-3)
    x.flat[variance._sample(np.arange(x.size).reshape(shape), (2, 3), which).flat[0]] = 1003
    wanted = (x - x.mean(dtype=float)) / x.std(dtype=float)
    np.testing.assert_allclose(jax.jit(norm)(x).max(), wanted.max(), rtol=2e-5)


@pytest.mark.parametrize("shape", [(768,), (28, 28), (32, 32), (45, 45), (1, 1030), (2, 500)])
@pytest.mark.parametrize("level, peak", [(0, 1003.3), (1003.3, 0)])
def test_a_variance_is_exact_wherever_a_peak_or_a_hole_lies(shape, level, peak):
    count, axes = np.prod(shape), tuple(range(1, len(shape) + 1))
    x = np.where(np.eye(count), peak, level + normal(0, count, count, scale=1e-3)).astype(np.float32)
    x = x.reshape(count, *shape)
    mixed = amp.autocast(lambda x: x.var(axes))
    assert made(mixed, x) == {"variance"}
    np.testing.assert_allclose(jax.jit(mixed)(x), x.var(axes, float), rtol=2e-5)


def test_lines_and_mirror_images_do_not_spoil_a_variance():
    dots = np.eye(32 * 32).reshape(-1, 32, 32)
    mirrored = [dots + each for each in (dots[:, ::-1], dots[:, :, ::-1], dots[:, ::-1, ::-1], dots.mT)]
    rows = np.eye(32)[:, :, None] * np.ones(32)
    x = (1003.3 * np.concatenate([*mirrored, rows, rows.mT, [np.eye(32), np.eye(32)[::-1]]])).astype("f")
    got = jax.jit(amp.autocast(lambda x: x.var((1, 2))))(x)
    np.testing.assert_allclose(got, x.var((1, 2), float), rtol=2e-5)
