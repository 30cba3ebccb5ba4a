import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expect import explained

import amp
from amp.graph import init, layers

KEY = jax.random.key(0)
# A fan-in of 3 * 3 * 16 = 144 and a fan-out of 576.
SHAPE = (3, 3, 16, 64)


def weight_of(layer, x, **options):
    params, _ = jax.jit(amp.model(layer, **options).init)(KEY, x)
    return np.asarray(next(value for name, value in params.items() if name.endswith("weight")))


@pytest.mark.parametrize(
    ("initializer", "mean", "variance", "bounded"),
    [
        (init.normal(0.5, mean=2), 2, 0.25, False),
        (init.uniform(1, 4), 2.5, 0.75, True),
        (init.xavier_normal(gain=3), 0, 9 * 2 / 720, False),
        (init.xavier_uniform(), 0, 2 / 720, True),
        (init.kaiming_normal(), 0, 2 / 144, False),
        (init.kaiming_normal(mode="fan_out"), 0, 2 / 576, False),
        (init.kaiming_uniform(negative_slope=0.5), 0, 2 / 1.25 / 144, True),
    ],
    ids=str,
)
def test_distributions(initializer, mean, variance, bounded):
    values = np.asarray(initializer(KEY, SHAPE))
    standard = (values - mean) / np.sqrt(variance)
    error = 4 / np.sqrt(values.size)  # Four standard errors.
    assert values.dtype == np.float32
    assert abs(standard.mean()) < error
    assert abs(standard.var() - 1) < np.sqrt(2) * error
    assert (np.abs(standard).max() < 1.7321) == bounded


def test_a_half_result_is_the_fp32_draw_rounded():
    normal = init.normal(1.0)
    np.testing.assert_array_equal(normal(KEY, SHAPE, jnp.float16), normal(KEY, SHAPE).astype(jnp.float16))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_model_with_half_inputs_initializes_in_fp32(dtype):
    asked = []

    def tiny(key, shape, dtype):
        asked.append(dtype)
        return jnp.full(shape, 1e-10, dtype)

    x = jnp.ones((2, 8), dtype)
    weight = weight_of(lambda x: layers.linear(x, 8, weight_init=tiny), x, dtype=dtype, level="O2")
    assert asked == [jnp.float32]
    assert weight.dtype == np.float32
    assert np.all(weight == np.float32(1e-10))


def test_an_initializer_that_has_no_half_kernel_works():
    def layer(x):
        return layers.linear(x, 4, weight_init=jax.nn.initializers.orthogonal())

    weight = weight_of(layer, jnp.ones((2, 8)), dtype="float16")
    np.testing.assert_allclose(weight.T @ weight, np.eye(4), atol=1e-5)


@pytest.mark.parametrize("layer", [layers.conv2d, layers.conv2d_transpose])
@pytest.mark.parametrize("initializer", [init.kaiming_normal(), jax.nn.initializers.he_normal()])
def test_convolutions_draw_with_the_fan_in_of_one_group(layer, initializer):
    x = jnp.ones((1, 32, 4, 4))
    weight = weight_of(lambda x: layer(x, 64, 3, groups=2, weight_init=initializer), x)
    assert weight.shape == ((64, 16, 3, 3) if layer is layers.conv2d else (32, 32, 3, 3))
    assert weight.var() == pytest.approx(2 / 144, rel=4 * np.sqrt(2 / weight.size))


@pytest.mark.parametrize("layer", [layers.conv2d, layers.conv2d_transpose])
def test_a_kernel_is_drawn_as_height_width_in_out(layer):
    drawn = np.arange(12, dtype=np.float32).reshape(1, 1, 2, 6)
    net = amp.model(lambda x: layer(x, 6, 1, groups=2, weight_init=lambda *_: drawn), level="O0")
    x = np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1)
    y, _ = jax.jit(lambda: net.apply(*net.init(KEY, x), x))()
    assert y.ravel().tolist() == [
        *(x.ravel()[:2] @ drawn[0, 0, :, :3]),
        *(x.ravel()[2:] @ drawn[0, 0, :, 3:]),
    ]


def test_constant_values_are_in_the_stored_layout():
    values = np.arange(24, dtype=np.float32).reshape(3, 2, 2, 2)
    x = jnp.ones((1, 2, 4, 4))
    weight = weight_of(lambda x: layers.conv2d(x, 3, 2, weight_init=init.constant(values)), x)
    np.testing.assert_array_equal(weight, values)


def test_a_graph_names_each_initializer():
    he = jax.nn.initializers.he_normal()
    net = amp.model(lambda x: layers.linear(x, 2, weight_init=he, bias_init=init.normal(0.01)))
    text = str(net.graph(jnp.ones(8)))
    assert "param linear_0/weight init=variance_scaling\n" in text
    assert "param linear_0/bias init=normal(std=0.01)\n" in text


@pytest.mark.parametrize(
    ("error", "cause", "fix", "make"),
    [
        (TypeError, "must be callable, not float", "init.constant", lambda: layers.param("p", 3, 0.5)),
        (TypeError, "is not one", "zeros(...)", lambda: layers.param("p", 3, init.zeros)),
        (TypeError, "is not one", "normal(...)", lambda: layers.param("p", 3, jax.nn.initializers.normal)),
        (ValueError, "out of range", "at least 0", lambda: layers.param("p", 3, init.normal(-1))),
        (ValueError, "to find its fans", "init.normal", lambda: layers.param("p", 3, init.xavier_normal())),
        (ValueError, "cannot fill", "number", lambda: layers.param("p", 3, init.constant([1.0, 2.0]))),
        (ValueError, "made shape (2,)", "shape", lambda: layers.param("p", 3, lambda *_: jnp.ones(2))),
    ],
)
def test_errors(error, cause, fix, make):
    with explained(error, cause, "layers.param(", fix):
        amp.model(make).init(KEY)
