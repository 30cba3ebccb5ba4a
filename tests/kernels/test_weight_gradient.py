"""An MLP's weight gradients without the rows that have no cotangent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forms.mlp import case, gated, joint_under_vmap, of
from hopper import on_hopper, rows, stand_ins_expected, uncentred
from mixed import TOLERANCE, compiled, distance, normal
from sharded import on_the_cpu

from amp.graph._kernels import weight_gradient

pytestmark = [pytest.mark.kernels, stand_ins_expected]


@pytest.fixture
def any_size(monkeypatch, one_device, any_mlp):
    monkeypatch.setattr(weight_gradient, "FEWEST_ROWS", 0)
    monkeypatch.setattr(weight_gradient, "LEAST_FILL", 0)


def gradient(fn, counted):
    return jax.grad(lambda w: jnp.sum(jnp.sin(fn(w)) * counted[..., None]))


def uses_the_kernel(fn, *args):
    return "weight_gradient_mosaic" in jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


# The rows of three whole panels and a short one.
ROWS = np.arange(200)
COUNTED = {
    "all": ROWS >= 0,
    "none": ROWS < 0,
    "not the first panel": ROWS >= 64,
    "one row in the first and in the short panel": np.isin(ROWS, (63, 199)),
    "padding that ends within panels": (ROWS < 30) | ((ROWS > 140) & (ROWS < 150)),
}


@pytest.mark.parametrize("name", COUNTED)
def test_it_sums_every_panel_that_has_a_cotangent_and_reads_no_other(name, kernel_runs, any_size):
    rng, counted = np.random.default_rng(0), COUNTED[name]
    # Small integers have exact sums.
    x, cotangent = (rng.integers(-2, 3, (200, n)).astype(np.float16) for n in (320, 64))
    cotangent[~counted] = 0
    wanted = x.astype("f").T @ cotangent.astype("f")
    x[~np.isin(ROWS // 64, ROWS[counted] // 64)] = np.nan
    np.testing.assert_array_equal(weight_gradient.weight_gradient(x, cotangent, cotangent), wanted)


@pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")  # The interpreter uses NumPy.
@pytest.mark.parametrize("value", [np.nan, np.inf, -(2.0**-24)])
def test_one_odd_cotangent_keeps_its_panel(value, kernel_runs, any_size):
    x, cotangent = np.full((128, 64), 1024, np.float16), np.zeros((128, 64), np.float16)
    cotangent[127, 63] = value
    got = weight_gradient.weight_gradient(x, cotangent, cotangent)
    np.testing.assert_array_equal(got[:, 63], np.full(64, 1024 * value))


def forms(shape, width, hidden):
    options = {"rows": shape, "width": width, "hidden": hidden}
    joint = {"up": (2 * hidden, width), "bias": (2 * hidden,), "down": (width, hidden)}
    return {
        "plain": of(jax.nn.gelu, **options),
        "gate": case(gated, **options),
        "joint and transposed": case(joint_under_vmap, **options, **joint),
    }


def assert_agrees(fn, w, counted, dtype):
    mixed = gradient(uncentred(fn, dtype=dtype), counted)
    with on_the_cpu():
        wanted = jax.jit(gradient(fn, counted))(w)
    got = compiled(mixed)(w)
    assert max(distance(got[name], wanted[name]) for name in ("up", "down")) < TOLERANCE[dtype]


SMALL = forms((2, 100), 64, 128)


@pytest.mark.parametrize("name", SMALL)
def test_a_padded_batch_agrees_with_fp32(name, kernel_runs, any_size):
    fn, w = SMALL[name]
    assert rows(uncentred(fn), "mlp", w)[0][1].endswith("with no cotangent in the weights' gradients")
    assert_agrees(fn, w, np.arange(100) < np.array([[40], [70]]), "float16")


@on_hopper
@pytest.mark.parametrize("name", SMALL)
def test_a_large_padded_batch_agrees_with_fp32(name):
    fn, w = forms((4, 1026), 1024, 4096)[name]
    counted = np.arange(1026) < np.array([[1026], [3], [500], [0]])
    assert uses_the_kernel(gradient(uncentred(fn), counted), w)
    assert_agrees(fn, w, counted, "bfloat16")


@pytest.mark.parametrize(
    ("count", "width", "hidden", "skips"),
    [
        (4096, 1024, 4096, True),
        (8192, 2304, 9216, True),
        (2048, 1024, 4096, False),
        (4100, 1024, 4096, False),
        (4096, 1016, 4096, False),
        (4096, 768, 3072, False),
        (4096, 1280, 4096, False),
    ],
)
def test_it_takes_only_gradients_that_fill_the_gpu_and_says_so(count, width, hidden, skips, one_device):
    shapes = {"x": (count, width), "up": (width, hidden), "down": (hidden, width)}
    w = {name: jax.ShapeDtypeStruct(shape, "f") for name, shape in shapes.items()}
    mixed = uncentred(lambda w: jax.nn.gelu(w["x"] @ w["up"]) @ w["down"], device="H100")
    ((made, detail),) = rows(mixed, "mlp", w)
    assert made and ("skipping" in detail) == skips
    assert uses_the_kernel(gradient(mixed, np.ones(count)), w) == skips


@pytest.mark.parametrize(("widths", "layer"), [((1024, 256), "first"), ((256, 1024), "second")])
def test_the_report_names_a_layer_that_skips_alone(widths, layer, one_device):
    shapes = (4096, widths[0]), (widths[0], 4096), (4096, widths[1])
    mixed = uncentred(lambda x, a, b: jax.nn.gelu(x @ a) @ b, device="H100")
    ((_, detail),) = rows(mixed, "mlp", *(jax.ShapeDtypeStruct(shape, "f") for shape in shapes))
    assert detail.endswith(f"in the {layer} layer's weight gradient")


def test_several_devices_keep_xlas_matmul(any_size, monkeypatch):
    monkeypatch.setattr(weight_gradient, "most_devices", lambda _: 2)
    fn, w = SMALL["gate"]
    assert not uses_the_kernel(gradient(uncentred(fn, device="H100"), np.ones((2, 100))), w)


def test_a_vmap_around_it_keeps_xlas_matmul(any_size):
    (fn, w), batches = SMALL["gate"], normal(5, 3, 2, 100, 64)

    def mapped(fn):
        return gradient(lambda w: jax.vmap(lambda x: fn({**w, "x": x}))(batches), np.ones((3, 2, 100)))

    mixed = mapped(uncentred(fn, dtype="float16"))
    assert not uses_the_kernel(mixed, w)
    with on_the_cpu():
        wanted = jax.jit(mapped(fn))(w)
    assert distance(compiled(mixed)(w), wanted) < TOLERANCE["float16"]
