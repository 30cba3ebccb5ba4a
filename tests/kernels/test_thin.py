"""A few rows times FP8 weights: the kernel, and `amp.inference` around it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import autocast, rows, stand_ins_expected
from mixed import TOLERANCE, distance, normal

from amp.graph._kernels import hopper, thin
from amp.graph._kernels.thin import Result, Thin, Weight

pytestmark = [pytest.mark.kernels, stand_ins_expected]
E4M3, KIND = jnp.float8_e4m3fn, "float8-weights"


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr(thin, "most_devices", lambda _: 1)


def launch(count, inner, columns, transposed=False, layers=(0,), ahead=(), dtype=jnp.bfloat16):
    """The function, and its operands but for a layer's number."""
    weights = tuple(Weight(inner, n, transposed, layers[i % len(layers)]) for i, n in enumerate(columns))
    thin_ = Thin(
        (0, 1), weights, ahead, tuple(Result((count, n), np.dtype("float32"), False) for n in columns)
    )
    stacks = [
        normal(i, *(() if w.layer == 0 else (3 + i,)), *w.shape, scale=60).astype(E4M3)
        for i, w in enumerate((*weights, *ahead))
    ]
    return (
        jax.jit(lambda *given: thin.THIN.forward(thin_, *given)),
        weights,
        normal(9, count, inner).astype(dtype),
        stacks,
    )


def exact(x, weight, stack, layer):
    matrices = np.asarray(stack, np.float64).reshape(-1, *weight.shape)
    matrix = matrices[np.clip(layer, 0, len(matrices) - 1) if weight.layer is None else weight.layer]
    return np.float32(np.asarray(x, np.float64) @ (matrix.T if weight.transposed else matrix))


CASES = {
    "one row": launch(1, 128, [128]),
    "round the ring": launch(16, 1024, [384], ahead=(Weight(256, 1024, True, 0),)),
    "uneven parts": launch(5, 896, [128]),
    "three weights": launch(24, 256, [256, 128, 128], ahead=(Weight(128, 128, False, 0),) * 2),
    "out by in": launch(9, 1152, [128, 256], transposed=True),
    "the most rows, in fp16": launch(thin.MOST_ROWS, 512, [128], transposed=True, dtype=jnp.float16),
    "fixed layers": launch(8, 256, [128, 128], layers=(2, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_sums_in_fp32(name, kernel_runs):
    fn, weights, x, stacks = CASES[name]
    for got, weight, stack in zip(fn(x, *stacks), weights, stacks, strict=False):
        assert distance(got, exact(x, weight, stack, 0)) < 1e-5


@pytest.mark.parametrize("transposed", [False, True])
def test_a_layers_number_is_clamped_for_each_stack(transposed, kernel_runs):
    ahead = (Weight(128, 256, False, None),)
    fn, weights, x, stacks = launch(3, 256, [128, 128], transposed, (None,), ahead)
    for layer in (-1, 1, 3, 99):
        for got, weight, stack in zip(fn(x, *stacks, np.int32(layer)), weights, stacks, strict=False):
            assert distance(got, exact(x, weight, stack, layer)) < 1e-5


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_fp8_number_is_widened_exactly(dtype, kernel_runs):
    fn, *_ = launch(1, 128, [256])
    weight = np.zeros((128, 256), np.uint8)
    weight[7] = np.arange(256)
    (got,) = fn(jnp.ones((1, 128), dtype), weight.view(E4M3))
    np.testing.assert_array_equal(got[0], weight[7].view(E4M3).astype(np.float32))


@pytest.mark.skipif(not hopper.runs_here(), reason="too large for the interpreter")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("count", "inner", "columns"), [(16, 8192, [2048]), (33, 4096, [11008, 11008, 18944])]
)
def test_a_large_launch_is_right_every_time(count, inner, columns, transposed):
    fn, weights, x, stacks = launch(count, inner, columns, transposed, ahead=(Weight(1280, 40960, False, 0),))
    stacks = jax.device_put(stacks)
    first, *others = (fn(x, *stacks) for _ in range(20))
    for got, weight, stack in zip(first, weights, stacks, strict=False):
        assert distance(got, exact(x, weight, stack, 0)) < 1e-5
    assert all(jnp.array_equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_it_lowers(name):
    fn, _, *operands = CASES[name]
    text = fn.trace(operands[0], *operands[1]).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text


def normed(x, gain, weights):
    x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain
    return [jnp.tanh(x @ weight.astype(jnp.float32) / 4000) @ normal(0, 128, 8) for weight in weights]


def normed_arguments(count, inner):
    sizes = np.logspace(-6, 6, count, dtype=np.float32)[:, None]
    weights = [normal(i, inner, 128, scale=60).astype(E4M3) for i in range(2)]
    return normal(2, count, inner) * sizes, 1 + normal(3, inner, scale=0.3), weights


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(("count", "inner"), [(3, 128), (64, 256), (17, 896), (8, 4096)])
def test_it_sums_the_squares_of_a_norm(count, inner, level, kernel_runs):
    mixed, args = autocast(normed, level=level), normed_arguments(count, inner)
    assert rows(mixed, "layer-norm", *args) == [(True, "inside the matmuls of FP8 weights that read it")]
    for got, wanted in zip(jax.jit(mixed)(*args), normed(*args), strict=True):
        assert max(map(distance, got, wanted)) < TOLERANCE["bfloat16"]


def test_it_lowers_with_a_norm():
    traced = jax.jit(autocast(normed)).trace(*normed_arguments(17, 896))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 1
