"""A few rows times FP8 weights: the kernel itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import autocast, rows, stand_ins_expected
from mixed import TOLERANCE, distance, normal

from amp.graph._kernels import hopper, thin
from amp.graph._kernels.thin import Result, Thin, Weight

pytestmark = [pytest.mark.kernels, stand_ins_expected]
E4M3 = jnp.float8_e4m3fn


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr(thin, "most_devices", lambda _: 1)


def launch(count, inner, columns, transposed=False, places=None, ahead=(), dtype=jnp.bfloat16):
    """The function, its operands, and each weight as [inner, columns]. Each stack has another length."""
    weights = tuple(Weight(inner, n, transposed, places is not None) for n in columns)
    results = tuple(Result((count, n), np.dtype("float32"), False) for n in columns)
    operands, matrices = [normal(9, count, inner).astype(dtype)], []
    for i, weight in enumerate((*weights, *ahead)):
        stack = normal(i, 3 + i if weight.stacked else 1, *weight.shape, scale=60).astype(E4M3)
        operands += [stack, np.int32(places[i])] if weight.stacked else [stack[0]]
        matrix = stack[np.clip(places[i], 0, len(stack) - 1) if weight.stacked else 0]
        matrices.append(matrix.T if weight.transposed else matrix)
    settings = Thin((0, 1), weights, ahead, results)
    return jax.jit(functools.partial(thin.THIN.forward, settings)), operands, matrices[: len(weights)]


def assert_sums_in_fp32(products, x, matrices):
    for got, matrix in zip(products, matrices, strict=True):
        assert distance(got, np.float32(np.float64(x) @ matrix.astype(np.float64))) < 1e-5


CASES = {
    "one row": launch(1, 128, [128]),
    "round the ring": launch(16, 1024, [384], ahead=(Weight(256, 1024, True, False),)),
    "uneven parts": launch(5, 896, [128]),
    "three weights": launch(24, 256, [256, 128, 128], ahead=(Weight(128, 128, False, False),) * 2),
    "out by in": launch(9, 1152, [128, 256], transposed=True),
    "the most rows, in fp16": launch(thin.MOST_ROWS, 512, [128], transposed=True, dtype=jnp.float16),
    "from stacks": launch(8, 256, [128, 128], places=(2, 1, 3), ahead=(Weight(128, 256, True, True),)),
    "clamped places": launch(3, 256, [128] * 3, True, (3, 3, -1, 99), (Weight(128, 256, False, True),)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_sums_in_fp32(name, kernel_runs):
    fn, operands, matrices = CASES[name]
    assert_sums_in_fp32(fn(*operands), operands[0], matrices)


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
    fn, operands, matrices = launch(
        count, inner, columns, transposed, ahead=(Weight(1280, 40960, False, False),)
    )
    on_device = jax.device_put(operands)
    first, *others = (fn(*on_device) for _ in range(20))
    assert_sums_in_fp32(first, operands[0], matrices)
    assert all(jnp.array_equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_it_lowers(name):
    fn, operands, _ = CASES[name]
    text = fn.trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text


def normed(x, gain, weights):
    x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain
    return [jnp.tanh(x @ weight.astype(jnp.float32) / 4000) @ normal(0, 128, 8) for weight in weights]


def normed_arguments(count, inner):
    sizes = np.logspace(6, -6, count, dtype=np.float32)[:, None]
    weights = [normal(i, inner, 128, scale=60).astype(E4M3) for i in range(2)]
    return normal(2, count, inner) * sizes, 1 + normal(3, inner, scale=0.3), weights


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(("count", "inner"), [(1, 128), (64, 256), (17, 896), (8, 4096)])
def test_it_sums_the_squares_of_a_norm(count, inner, level, kernel_runs):
    mixed, args = autocast(normed, level=level), normed_arguments(count, inner)
    assert rows(mixed, "layer-norm", *args) == [(True, "inside the matmuls of FP8 weights that read it")]
    for got, wanted in zip(jax.jit(mixed)(*args), normed(*args), strict=True):
        assert max(map(distance, got, wanted)) < TOLERANCE["bfloat16"]


def test_it_lowers_with_a_norm():
    traced = jax.jit(autocast(normed)).trace(*normed_arguments(17, 896))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 1
