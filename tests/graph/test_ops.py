"""Every op, forward and gradient, against the float64 references."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import op_reference as ref
import pytest

from amp.graph import ops
from amp.graph._op import call_traced_as

HALVES = [jnp.float16, jnp.bfloat16]
RNG = np.random.default_rng(0)


def tolerance(dtype, expected):
    """The error allowed in any element of `expected`: the one rule for all ops.

    Errors scale with the largest element, taken to be at least 1 because the inputs are. Rounding to
    `dtype` costs half an epsilon of it, and no op rounds more than four times on the way to one result
    (attention's gradient does). The fp32 arithmetic gets an epsilon for each of 128 terms, the longest sum.
    """
    relative = 4 * float(jnp.finfo(dtype).eps) / 2 + 128 * float(np.finfo(np.float32).eps)
    return relative * max(np.abs(expected).max(), 1)


def assert_close(actual, expected, dtype=None):
    assert actual.shape == np.shape(expected)
    atol = tolerance(dtype or actual.dtype, expected)
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=0, atol=atol)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def distinct(*shape):
    """Values that no dtype rounds together, so that a maximum is never tied."""
    return (RNG.permutation(np.prod(shape)).reshape(shape) / 64 - 2).astype(np.float32)


class Case(NamedTuple):
    op: Callable
    reference: Callable
    data: list
    fp32: tuple = ()


IMAGE, IMAGE_LAST, CHANNEL = normal(2, 4, 6, 5), normal(2, 6, 5, 4), (normal(4), normal(4))
ROWS = np.concatenate([3 * normal(3, 7), np.zeros((1, 7), np.float32)])
IDS = np.array([[0, 4, 4], [2, 4, 1]])
MEAN, VARIANCE = normal(4), np.exp(normal(4))
MASK = (RNG.random((2, 1, 1, 6)) < 0.6) | (np.arange(6) == 0)
UNEVEN = ((1, 2), (0, 1))
KEY = np.array([0, 7], np.uint32)

# fmt: off
CASES = {
    "linear": Case(ops.linear, ref.biased(ref.matmul, -1), [normal(2, 3, 16), normal(16, 5)], [normal(5)]),
    "matmul": Case(ops.matmul, ref.matmul, [normal(2, 1, 3, 16), normal(4, 16, 5)]),
    "bias_add": Case(partial(ops.bias_add, axis=1), ref.biased(ref.identity, 1), [IMAGE], CHANNEL[:1]),
    "embedding": Case(partial(ops.embedding, IDS), partial(ref.embedding, ids=IDS), [normal(5, 4)]),
    "dot": Case(ops.dot, ref.dot, [normal(3, 121), normal(3, 121)]),
    "cross": Case(ops.cross, partial(ref.cross, axis=1), [normal(2, 3, 3), normal(2, 3, 3)]),
    "conv2d": Case(
        partial(ops.conv2d, stride=(2, 1), padding=(1, 2, 0, 1), dilation=(1, 2), groups=2),
        ref.biased(partial(ref.conv2d, stride=(2, 1), pads=UNEVEN, dilation=(1, 2), groups=2), 1),
        [IMAGE, normal(6, 2, 3, 2)], [normal(6)],
    ),
    "conv2d-same-nhwc": Case(
        partial(ops.conv2d, stride=2, padding="SAME", data_format="NHWC"),
        ref.channels_last(ref.biased(partial(ref.conv2d, stride=(2, 2), pads=((0, 1), (1, 1))), 1)),
        [IMAGE_LAST, normal(3, 4, 3, 3)], [normal(3)],
    ),
    "conv2d_transpose": Case(
        partial(ops.conv2d_transpose, stride=(2, 3), padding=UNEVEN, output_padding=(1, 2), dilation=(2, 1),
                groups=2),
        ref.biased(partial(ref.conv2d_transpose, size=(13, 15), stride=(2, 3), crop=(1, 0), dilation=(2, 1),
                           groups=2), 1),
        [IMAGE, normal(4, 3, 3, 2)], [normal(6)],
    ),
    "conv2d_transpose-same-nhwc": Case(
        partial(ops.conv2d_transpose, stride=2, padding="SAME", data_format="NHWC"),
        ref.channels_last(partial(ref.conv2d_transpose, size=(12, 10), stride=(2, 2), crop=(1, 0))),
        [IMAGE_LAST, normal(4, 3, 5, 1)],
    ),
    "max_pool2d": Case(
        partial(ops.max_pool2d, kernel_size=3, stride=2, padding=1, data_format="NHWC"),
        ref.channels_last(partial(ref.max_pool2d, kernel=(3, 3), stride=(2, 2), pads=((1, 1), (1, 1)))),
        [distinct(2, 6, 5, 4)],
    ),
    "avg_pool2d": Case(
        partial(ops.avg_pool2d, kernel_size=(3, 2), stride=(2, 1), padding=UNEVEN, data_format="NHWC"),
        ref.channels_last(partial(ref.avg_pool2d, kernel=(3, 2), stride=(2, 1), pads=UNEVEN)),
        [IMAGE_LAST],
    ),
    "avg_pool2d-inclusive": Case(
        partial(ops.avg_pool2d, kernel_size=3, padding=UNEVEN, exclusive=False),
        partial(ref.avg_pool2d, kernel=(3, 3), stride=(3, 3), pads=UNEVEN, exclusive=False),
        [IMAGE],
    ),
    "interpolate-nearest": Case(
        partial(ops.interpolate, size=(12, 3)),
        partial(ref.interpolate, size=(12, 3), mode="nearest"), [IMAGE],
    ),
    "interpolate-bilinear": Case(
        partial(ops.interpolate, scale_factor=1.5, mode="bilinear", data_format="NHWC"),
        ref.channels_last(partial(ref.interpolate, size=(9, 7), mode="bilinear", factor=1.5)),
        [IMAGE_LAST],
    ),
    "interpolate-corners": Case(
        partial(ops.interpolate, size=(4, 9), mode="bilinear", align_corners=True),
        partial(ref.interpolate, size=(4, 9), mode="bilinear", align_corners=True),
        [IMAGE],
    ),
    "batch_norm": Case(
        lambda x, w, b: ops.batch_norm(x, MEAN, VARIANCE, w, b, training=True)[0],
        ref.affine(partial(ref.standardise, axes=(0, 2, 3)), [1]),
        [IMAGE], CHANNEL,
    ),
    "batch_norm-frozen": Case(
        lambda x, w, b: ops.batch_norm(x, MEAN, VARIANCE, w, b, data_format="NHWC")[0],
        ref.channels_last(ref.affine(partial(ref.standardise_by, mean=MEAN, variance=VARIANCE), [1])),
        [IMAGE_LAST], CHANNEL,
    ),
    "instance_norm": Case(
        lambda x, w, b: ops.instance_norm(x, weight=w, bias=b, eps=0.1),
        ref.affine(partial(ref.standardise, axes=(2, 3), eps=0.1), [1]),
        [IMAGE], CHANNEL,
    ),
    "instance_norm-nhwc": Case(
        partial(ops.instance_norm, data_format="NHWC"), partial(ref.standardise, axes=(1, 2)), [IMAGE_LAST]
    ),
    "group_norm": Case(
        lambda x, w, b: ops.group_norm(x, 2, w, b, data_format="NHWC"),
        ref.channels_last(ref.affine(partial(ref.standardise_groups, groups=2), [1])),
        [IMAGE_LAST], CHANNEL,
    ),
    "layer_norm": Case(
        partial(ops.layer_norm, axis=(-2, -1)),
        ref.affine(partial(ref.standardise, axes=(2, 3)), [2, 3]),
        [IMAGE], [normal(6, 5), normal(6, 5)],
    ),
    "rms_norm": Case(
        ops.rms_norm,
        ref.affine(partial(ref.standardise, axes=-1, eps=1e-6, centre=False), [3]),
        [IMAGE_LAST], CHANNEL[:1],
    ),
    "prelu": Case(
        partial(ops.prelu, data_format="NHWC"), ref.channels_last(ref.prelu), [IMAGE_LAST], CHANNEL[:1]
    ),
    "prelu-one-slope": Case(ops.prelu, ref.prelu, [ROWS], [normal(1)]),
    "relu": Case(ops.relu, partial(ref.leaky_relu, slope=0), [ROWS]),
    "leaky_relu": Case(ops.leaky_relu, partial(ref.leaky_relu, slope=0.01), [ROWS]),
    "elu": Case(partial(ops.elu, alpha=0.7), partial(ref.elu, alpha=0.7), [ROWS]),
    "gelu": Case(ops.gelu, ref.gelu, [ROWS]),
    "gelu-tanh": Case(partial(ops.gelu, approximate=True), ref.gelu_tanh, [ROWS]),
    "silu": Case(ops.silu, ref.silu, [ROWS]),
    "sigmoid": Case(ops.sigmoid, ref.sigmoid, [ROWS]),
    "tanh": Case(ops.tanh, ref.tanh, [ROWS]),
    "softplus": Case(ops.softplus, ref.softplus, [ROWS]),
    # Taking the mask from an fp32 run also shows that it is the same in every dtype.
    "dropout": Case(
        lambda x: ops.dropout(x, KEY, 0.3),
        lambda x: ref.dropout(x, np.asarray(ops.dropout(np.ones(x.shape), KEY, 0.3)) > 0, 0.3),
        [ROWS],
    ),
    "softmax": Case(partial(ops.softmax, axis=0), partial(ref.softmax, axis=0), [ROWS]),
    "log_softmax": Case(ops.log_softmax, ref.log_softmax, [ROWS]),
    "softmax_cross_entropy": Case(
        ops.softmax_cross_entropy, ref.cross_entropy, [ROWS], [np.maximum(normal(4, 7), 0)]
    ),
    "softmax_cross_entropy-classes": Case(
        partial(ops.softmax_cross_entropy, labels=IDS, axis=1, ignore_index=4),
        partial(ref.class_cross_entropy, classes=IDS, axis=1),
        [normal(2, 4, 3)],
    ),
    "label_smooth": Case(ops.label_smooth, ref.label_smooth, [np.eye(5, dtype=np.float32)[IDS]]),
    "label_smooth-prior": Case(
        partial(ops.label_smooth, epsilon=0.3), partial(ref.label_smooth, epsilon=0.3), [ROWS], [normal(1, 7)]
    ),
    "attention": Case(
        partial(ops.attention, causal=True),
        partial(ref.attention, visible=np.tri(5, dtype=bool)),
        [normal(2, 5, 2, 8) for _ in range(3)],
    ),
    "attention-grouped": Case(
        lambda q, k, v, bias: ops.attention(q, k, v, mask=MASK, bias=bias, scale=0.3),
        partial(ref.attention, visible=MASK, scale=0.3),
        [normal(2, 5, 4, 8), normal(2, 6, 2, 8), normal(2, 6, 2, 3)], [normal(4, 5, 6)],
    ),
}
# fmt: on


@pytest.fixture(autouse=True)
def strict():
    """Products in true fp32, not TF32, and no implicit promotion of dtype or rank."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        yield


def arguments(case, dtype):
    return [*(x.astype(dtype) for x in case.data), *case.fp32]


def result_dtype(name, dtype):
    return jnp.float32 if name.startswith("softmax_cross_entropy") and dtype in HALVES else dtype


def with_gradients(op):
    def run(cotangent, *args):
        y, pullback = jax.vjp(op, *args)
        return y, pullback(cotangent.astype(y.dtype))

    return run


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in filter(lambda param: hasattr(param, "eqns"), eqn.params.values()):
            yield from equations(inner)


def calls(op, *args):
    """The nodes that `op(*args)` records."""
    return [call_traced_as(eqn.params["jaxpr"]) for eqn in jax.make_jaxpr(op)(*args).eqns]


def test_every_op_has_a_case():
    assert {name.partition("-")[0] for name in CASES} == set(ops.__all__)


@pytest.mark.parametrize("dtype", [jnp.float32, *HALVES])
@pytest.mark.parametrize("name", CASES)
def test_op_and_gradient_match_the_reference(name, dtype):
    case = CASES[name]
    args = arguments(case, dtype)
    expected, pullback = case.reference(*(x.astype(np.float64) for x in args))
    cotangent = np.random.default_rng(1).standard_normal(expected.shape).astype(dtype)

    y, gradients = jax.jit(with_gradients(case.op))(cotangent, *args)

    assert y.dtype == result_dtype(name, dtype)
    assert_close(y, expected)
    for arg, gradient, wanted in zip(args, gradients, pullback(cotangent.astype(np.float64)), strict=True):
        assert gradient.dtype == arg.dtype
        # An fp32 parameter's gradient is held to fp32's tolerance, unless it comes out of a half product.
        assert_close(gradient, wanted, dtype if name.startswith("attention") else None)


@pytest.mark.parametrize("name", CASES)
def test_op_supports_vmap_and_jvp_and_keeps_float64(name):
    case = CASES[name]
    with jax.enable_x64(True):
        args = [np.stack([x, x]) for x in arguments(case, np.float64)]
        y, tangent = jax.eval_shape(lambda *xs: jax.jvp(jax.vmap(case.op), xs, xs), *args)
    assert y.dtype == tangent.dtype == np.float64
    assert y.shape[0] == 2


@pytest.mark.parametrize("name", ["attention-grouped", "instance_norm", "interpolate-bilinear"])
def test_float64_is_not_narrowed_on_the_way(name):
    case = CASES[name]
    args = [x.astype(np.float64) for x in arguments(case, np.float64)]
    with jax.enable_x64(True):
        np.testing.assert_allclose(case.op(*args), case.reference(*args)[0], atol=1e-12, rtol=0)


def backward_product_dtypes(op, args):
    program = jax.make_jaxpr(with_gradients(op))(jax.eval_shape(op, *args), *args)
    products = [e for e in equations(program) if e.primitive.name in ("dot_general", "conv_general_dilated")]
    assert len(products) >= 3
    return {operand.aval.dtype for eqn in products for operand in eqn.invars}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["linear", "matmul", "conv2d", "conv2d_transpose", "attention-grouped"])
def test_backward_products_are_half(name, dtype):
    case = CASES[name]
    assert backward_product_dtypes(case.op, arguments(case, dtype)) == {np.dtype(dtype)}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["linear", "matmul"])
def test_a_wide_product_has_an_fp32_result_and_half_backward_products(name, dtype):
    args = [x.astype(dtype) for x in CASES[name].data]
    (call,) = calls(CASES[name].op, *args)
    wide = call.with_attrs(wide=True)
    y = wide(*args)
    assert y.dtype == jnp.float32
    assert_close(y, args[0].astype(np.float64) @ args[1].astype(np.float64))
    assert backward_product_dtypes(wide, args) == {np.dtype(dtype)}


def test_a_bias_is_its_own_node():
    case = CASES["conv2d_transpose"]
    found = calls(case.op, *arguments(case, jnp.float32))
    assert [(call.name, call.data_count) for call in found] == [("conv2d_transpose", 2), ("bias_add", 1)]


def test_attributes_are_normalised():
    (plain,) = calls(partial(ops.instance_norm, eps=1.0), IMAGE)
    for eps in (1, True, np.float32(1), jnp.ones(())):
        (call,) = calls(partial(ops.instance_norm, eps=eps), IMAGE)
        assert repr(call.attrs) == repr(plain.attrs)


@pytest.mark.parametrize(
    ("padding", "data_format", "expected"),
    [
        ("valid", "NCHW", ((0, 0), (0, 0))),
        (np.int64(1), "NCHW", ((1, 1), (1, 1))),
        ([1, 2], "NCHW", ((1, 1), (2, 2))),
        (np.array([1, 2, 0, 1]), "NHWC", UNEVEN),
        ([[0, 0], [0, 0], [1, 2], [0, 1]], "NCHW", UNEVEN),
        ([[0, 0], [1, 2], [0, 1], [0, 0]], "NHWC", UNEVEN),
    ],
)
def test_padding_forms(padding, data_format, expected):
    (call,) = calls(partial(ops.conv2d, padding=padding, data_format=data_format), *[normal(4, 4, 4, 4)] * 2)
    assert dict(call.attrs)["padding"] == expected


@pytest.mark.parametrize("size", [4, 5])
@pytest.mark.parametrize(
    ("options", "extra"), [({"padding": "SAME"}, 0), ({"padding": "SAME", "dilation": 2}, 0), ({}, 1)]
)
def test_transposed_sizes(size, options, extra):
    op = partial(ops.conv2d_transpose, stride=2, **options)
    assert (
        jax.eval_shape(op, normal(1, 2, size, size), normal(2, 1, 3, 3)).shape[2:] == (2 * size + extra,) * 2
    )


def test_output_size_chooses_the_output_padding():
    (call,) = calls(partial(ops.conv2d_transpose, stride=2, output_size=(14, 11)), IMAGE, normal(4, 1, 3, 3))
    assert dict(call.attrs)["output_padding"] == (1, 0)


@pytest.mark.parametrize(
    ("x", "weight", "expected"),
    [
        (jnp.float16, jnp.float32, jnp.float32),
        (jnp.float16, jnp.bfloat16, jnp.float32),
        (jnp.uint8, jnp.float16, jnp.float16),
        (jnp.int32, jnp.bool_, jnp.float32),
    ],
)
def test_mixed_and_integer_data_promote(x, weight, expected):
    assert (
        jax.eval_shape(ops.conv2d, np.ones((1, 2, 3, 3), x), np.ones((2, 2, 1, 1), weight)).dtype == expected
    )


@pytest.mark.parametrize("dtype", HALVES)
class TestHalfDataIsComputedInFp32:
    def test_dot(self, dtype):
        # The first two products overflow fp16, and in either type swallow the ones that follow.
        x, y = np.ones((2, 5122), dtype)
        x[:2], y[:2] = (512, 512), (512, -512)
        assert ops.dot(x, y) == 5120

    def test_cross(self, dtype):
        # (1 + e)(1 - e) - 1 is -e^2, but the first product rounds to 1 in half.
        e = float(jnp.finfo(dtype).eps)
        x, y = np.array([[1 + e, 1, 0], [1, 1 - e, 0]], dtype)
        assert float(ops.cross(x, y)[2]) == -(e**2)

    def test_instance_norm(self, dtype):
        # Both the sum and the sum of squares are far beyond fp16, and a bf16 sum would stall.
        x = (1000 + 300 * np.random.default_rng(0).standard_normal((1, 2, 64, 64))).astype(dtype)
        assert_close(ops.instance_norm(x), ref.standardise(x.astype(np.float64), (2, 3))[0])

    def test_label_smooth(self, dtype):
        # Only one rounding, at the end, gives the nearest value every time.
        label = (np.arange(128).reshape(16, 8) / 128).astype(dtype)
        expected = ref.label_smooth(label.astype(np.float64), epsilon=2**-12 + 0.125)[0].astype(dtype)
        np.testing.assert_array_equal(ops.label_smooth(label, epsilon=2**-12 + 0.125), expected)

    def test_a_tiny_eps_survives(self, dtype):
        assert not np.asarray(ops.layer_norm(np.ones((1, 8), dtype), eps=1e-12), np.float32).any()

    def test_a_scale_beyond_half_is_not_rounded(self, dtype):
        y = ops.prelu(np.array([-(2.0**-10)], dtype), np.float32(2**20))
        assert float(y[0]) == -1024

    def test_the_gradients_of_a_repeated_id(self, dtype):
        run = jax.jit(with_gradients(partial(ops.embedding, np.zeros(5120, int))))
        _, (gradient,) = run(np.ones((5120, 1), dtype), np.ones((1, 1), dtype))
        assert float(gradient[0, 0]) == 5120


def test_variance_is_accurate_far_from_zero():
    x = np.tile(np.float32([9999, 10001]), (1, 8))
    assert_close(ops.layer_norm(x), ref.standardise(x.astype(np.float64), 1)[0])


def test_running_statistics_are_fp32_and_move_only_in_training():
    x = IMAGE.astype(jnp.float16)
    _, mean, variance = ops.batch_norm(x, MEAN, VARIANCE, training=True, momentum=0.75)
    assert mean.dtype == variance.dtype == jnp.float32
    assert_close(mean, 0.75 * MEAN + 0.25 * x.astype(np.float64).mean((0, 2, 3)))
    assert_close(variance, 0.75 * VARIANCE + 0.25 * x.astype(np.float64).var((0, 2, 3)))
    np.testing.assert_array_equal(ops.batch_norm(x, MEAN, VARIANCE)[1:], [MEAN, VARIANCE])


def test_instance_norm_can_use_running_statistics():
    y = ops.instance_norm(IMAGE, MEAN, VARIANCE, use_input_stats=False)
    assert_close(y, ref.standardise_by(IMAGE.astype(np.float64), MEAN, VARIANCE)[0])


def test_traced_ids_outside_the_table_give_nan():
    rows = jax.jit(ops.embedding)(np.array([-1, 2, 3]), normal(3, 1))
    assert np.isnan(rows).ravel().tolist() == [True, False, True]


def test_a_label_outside_the_classes_gives_nan_unless_ignored():
    loss = ops.softmax_cross_entropy(ROWS, np.array([-100, -1, 7, 6], np.int8), ignore_index=-100)
    np.testing.assert_allclose(loss, [0, np.nan, np.nan, np.log(7)], rtol=1e-5)


@pytest.mark.parametrize("labels", [np.uint32([0]), np.float32([[1, 0, 0]])])
def test_masked_logits_leave_the_loss_and_gradient_finite(labels):
    run = jax.jit(with_gradients(partial(ops.softmax_cross_entropy, labels=labels)))
    loss, (gradient,) = run(np.ones(1), np.float32([[0, 0, -np.inf]]))
    assert_close(loss, np.log([2]))
    assert_close(gradient, np.array([[-0.5, 0.5, 0]]))


@pytest.mark.parametrize("hide", [{"mask": np.zeros(5, bool)}, {"bias": np.full(5, -np.inf)}])
def test_a_query_that_sees_nothing_gets_the_mean_value(hide):
    query, key, value = args = arguments(CASES["attention"], jnp.float16)
    y, gradients = jax.jit(with_gradients(partial(ops.attention, **hide)))(np.ones_like(query), *args)
    assert_close(y, np.broadcast_to(value.astype(np.float64).mean(1, keepdims=True), key.shape))
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_dropout_rates():
    x, key = np.ones(4000, np.float32), jax.random.key(0)
    assert np.mean(np.asarray(ops.dropout(x, key, 0.25)) == 0) == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(ops.dropout(x, None, 0), x)
    np.testing.assert_array_equal(ops.dropout(x, key, 1), 0)
