"""Rounding to FP8 by a guessed scale: on a Hopper GPU, and without one in the interpreter or the stand-in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import stand_ins_expected
from mixed import normal

from amp.graph._kernels.guessing import quantised_by_guess
from amp.graph._kernels.quantising import E4M3, E5M2, Quantising, in_both_layouts, scale_for
from amp.graph._kernels.terms import FLOAT, apply, variable

pytestmark = [pytest.mark.kernels, stand_ins_expected]
X, Y = variable("x", FLOAT), variable("y", FLOAT)
TERMS = apply("add", X, Y), Y
SAMPLED, UNSAMPLED = (0, 33, 5), (1, 127, 383)


def inputs(places=()):
    """On a GPU too, there are more tiles than the second pass has thread blocks."""
    batch = 80 if jax.default_backend() == "gpu" else 2
    x, y = (np.array(normal(seed, batch, 128, 384)) for seed in (0, 1))
    for place, value in places:
        x[place] = value
    return {X: x.astype(jnp.bfloat16), Y: y.astype(jnp.bfloat16)}


def run(job, values):
    def rounded(*given):
        return quantised_by_guess(job, dict(zip(values, given, strict=True)), headroom=2)

    return jax.device_get(jax.jit(rounded)(*values.values()))


def assert_rounded(got, exact):
    """It has the bits of a plain rounding by its own scale, which clips nothing."""
    dtype, exact = got.values.dtype, np.float32(exact)
    assert got.peak >= np.abs(exact).max()
    wanted = (exact / np.float32(scale_for(got.peak, dtype))).astype(dtype).view(np.uint8)
    np.testing.assert_array_equal(got.values.view(np.uint8), wanted)
    np.testing.assert_array_equal(np.moveaxis(got.turned.view(np.uint8), (-2, -1), (0, 1)), wanted)


@pytest.mark.parametrize(("dtype", "stacks"), [(E4M3, False), (E5M2, True)])
@pytest.mark.parametrize("outlier", [1, -(2.0**9)])
def test_nothing_is_clipped_whether_the_guess_holds_or_not(kernel_runs, dtype, stacks, outlier):
    values = inputs([(UNSAMPLED, outlier)])
    arrays, (total,) = run(Quantising(TERMS, (Y,), dtype, 2, stacks), values)
    exact = [values[X] + values[Y], values[Y]]
    for got, wanted in zip(arrays, [np.stack(exact, 2)] if stacks else exact, strict=True):
        assert_rounded(got, wanted)
    peak = np.abs(np.float32(exact[0])).max()
    assert (
        arrays[0].peak == peak
        if outlier < 0
        else peak < arrays[0].peak <= 4 * np.abs(np.float32(exact)).max()
    )
    np.testing.assert_allclose(total, np.float32(values[Y]).sum((0, 1)), atol=1e-3)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("place", [SAMPLED, UNSAMPLED])
def test_one_value_that_is_not_finite_reaches_the_scale(kernel_runs, value, place):
    ((got,), _) = run(Quantising(TERMS[:1], (), E4M3, 2), inputs([(place, value)]))
    assert not np.isfinite(got.peak)


def test_the_second_pass_leaves_a_guess_that_holds_alone(kernel_runs):
    job, values = Quantising(TERMS[:1], (), E4M3, 2), inputs()

    @jax.jit
    def twice(*given):
        given = dict(zip(values, given, strict=True))
        first = in_both_layouts(job, given, [jnp.float32(16)]).layouts
        # A false earlier peak, so that rounding again would show.
        return first, in_both_layouts(job, given, [jnp.float32(64)], [jnp.float32(63), *first]).layouts

    for first, second in zip(*jax.device_get(twice(*values.values())), strict=True):
        np.testing.assert_array_equal(first.view(np.uint8), second.view(np.uint8))


@pytest.mark.parametrize("outliers", [SAMPLED, UNSAMPLED, (..., slice(0, 384, 64))], ids=str)
@pytest.mark.parametrize("share_of_zeros", [0, 0.9])
def test_no_headroom_is_taken_where_outliers_have_used_up_the_range(one_device, outliers, share_of_zeros):
    x = inputs([(outliers, 2.0**14)])[X]
    x[(np.random.default_rng(0).random(x.shape) < share_of_zeros) & (x < 2.0**14)] = 0
    ((got,), _) = run(Quantising((X,), (), E4M3, 2), {X: x})
    assert got.peak == 2.0**14


@pytest.mark.parametrize("shape", [(8, 32), (4, 64), (8192,)])
def test_outlying_first_tokens_do_not_pass_for_typical(shape):
    x = np.array(normal(0, *shape, 128))
    x.reshape(-1, min(shape[-1], 64), 128)[:, 0] = 2.0**14
    ((got,), _) = run(Quantising((X,), (), E4M3, len(shape)), {X: x.astype(jnp.bfloat16)})
    assert got.peak == 2.0**14


@pytest.mark.parametrize(("factor", "headroom"), [(1e-4, 1), (0, 4)])
def test_the_smaller_of_a_stack_keeps_its_range(one_device, factor, headroom):
    x, y = np.sign(inputs()[X]), (inputs()[Y] * factor).astype(jnp.bfloat16)
    ((got,), _) = run(Quantising((X, Y), (), E4M3, 2, stacks=True), {X: x, Y: y})
    assert got.peak == headroom


@pytest.mark.parametrize("factor", [1e-20, 1, 1e37])
def test_zeros_and_the_magnitude_do_not_take_the_headroom_away(factor):
    x = (np.maximum(np.float32(inputs()[X]) - 1, 0) * factor).astype(jnp.bfloat16)
    ((got,), _) = run(Quantising((X,), (), E4M3, 2), {X: x})
    assert got.peak == 4 * np.float32(x[:, ::33]).max()


def test_headroom_does_not_make_a_finite_peak_infinite():
    x = (np.float32(inputs()[X]) * 2e37).astype(jnp.bfloat16)
    ((got,), _) = run(Quantising((X,), (), E5M2, 2), {X: x})
    assert np.isfinite(got.peak)
    assert_rounded(got, x)


def test_a_sample_of_zeros_loses_nothing():
    x = inputs([((slice(None), slice(0, None, 33)), 0)])[X]
    ((got,), _) = run(Quantising((X,), (), E5M2, 2), {X: x})
    assert got.peak == np.abs(np.float32(x)).max()
    assert_rounded(got, x)
