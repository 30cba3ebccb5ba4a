"""The head's kernels on one device: on a Hopper GPU, and without one lowered and in the interpreter."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mixed import TOLERANCE, distance

from amp.graph._kernels import flash_head_call, hopper
from amp.graph._kernels.logits import Logits
from amp.graph._kernels.products import PRODUCTS
from amp.graph._kernels.terms import BOOL, FLOAT, apply, constant, evaluate, variable

pytestmark = pytest.mark.kernels

PRODUCT, ALLOWED = PRODUCTS[0], variable("allowed", BOOL)
BIAS, HEAT, SHIFT = (variable(name, FLOAT) for name in ("bias", "heat", "shift"))
TERMS = {
    "plain": PRODUCT,
    "bias": apply("add", PRODUCT, BIAS),
    "cap": apply("mul", apply("tanh", apply("add", apply("mul", PRODUCT, HEAT), SHIFT)), constant(5)),
    "negated": apply("mul", PRODUCT, constant(-8)),
    "mask": apply("select_n", ALLOWED, constant(-np.inf), apply("mul", PRODUCT, BIAS)),
}


class Case(NamedTuple):
    term: str
    rows: int
    inner: int
    classes: int
    transposed: bool = False
    count: Any = None
    dtype: str = "float16"
    total: bool = True
    spread: float = 2  # Of the products.
    of_log_sum: float = 1

    @property
    def logits(self):
        return Logits(
            TERMS[self.term],
            self.transposed,
            self.classes,
            self.total and self.term != "mask",
            self.term != "bias",
        )

    @property
    def names(self):
        return [name for name in (BIAS, HEAT, SHIFT, ALLOWED) if name in TERMS[self.term].variables]

    def arguments(self):
        rng, columns, half = np.random.default_rng(0), self.classes + -self.classes % 8, jnp.dtype(self.dtype)
        weight = (rng.normal(size=(self.inner, columns)) * self.spread / self.inner**0.5).astype(half)
        values = {
            BIAS: rng.normal(size=(1, columns)).astype(FLOAT),
            HEAT: np.full((1, 1), 0.2, FLOAT),
            SHIFT: rng.normal(0, 0.2, (self.rows, 1)).astype(FLOAT),
            ALLOWED: np.arange(columns)[None] >= 140,
        }
        labels = rng.integers(140, self.classes, self.rows, np.int32)
        labels[:2] = -100, self.classes
        cotangents = rng.normal(size=(3, self.rows)) * [[1], [1], [1 / self.classes]]
        cotangents[0] += 1  # As in a loss. Or the gradient of one number, a sum of all rows, may cancel.
        cotangents[0] *= self.of_log_sum
        return (
            rng.normal(size=(self.rows, self.inner)).astype(half),
            weight.T if self.transposed else weight,
            [values[name] for name in self.names],
            labels,
            cotangents.astype(FLOAT),
        )

    def by_kernel(self, x, weight, values, labels, cotangents):
        from amp.graph._kernels.mosaic import head

        count = None if self.count is None else jnp.int32(self.count)
        given = self.logits, x, weight, dict(zip(self.names, values, strict=True)), labels, count
        peak, log_total, picked, total, argmax, *kept = head.forward(*given)
        wanted = [name for name in self.names if name.dtype == FLOAT]
        gradients = head.backward(*given, peak, log_total, *kept, *cotangents, wanted)
        return [peak + log_total, picked, total, argmax, *gradients]

    def expected(self, x, weight, values, labels, cotangents):
        counted = np.arange(self.rows) < (self.rows if self.count is None else self.count)

        def statistics(x, weight, *values):
            known = {PRODUCT: x @ (weight.T if self.transposed else weight)}
            z = evaluate(TERMS[self.term], known | dict(zip(self.names, values, strict=True)))[
                :, : self.classes
            ]
            picked = jnp.where(labels[:, None] == np.arange(self.classes), z, 0).sum(1)
            total = z.sum(1) if self.logits.total else jnp.zeros(self.rows)
            return jnp.stack([jax.nn.logsumexp(z, 1), picked, total]) * counted, z.argmax(1) * counted

        found, pull_back, argmax = jax.vjp(
            statistics, x.astype(FLOAT), weight.astype(FLOAT), *values, has_aux=True
        )
        return [*found, argmax * self.logits.argmax, *(g for g in pull_back(cotangents) if g.dtype == FLOAT)]


EXPONENTIALS = {"dtype": "bfloat16", "total": False}
CASES = {
    "all rows": Case("plain", 136, 64, 256, transposed=True, dtype="bfloat16"),
    "some rows": Case("bias", 300, 72, 203, transposed=True, count=131),
    "learned numbers": Case("cap", 70, 64, 300, count=70),
    "masked classes": Case("mask", 64, 64, 260),
    "the smallest product wins": Case("negated", 64, 64, 192, dtype="bfloat16"),
    "no rows": Case("plain", 64, 64, 200, count=0),
    "exponentials": Case("plain", 136, 64, 256, True, **EXPONENTIALS),
    "exponentials of some rows": Case("plain", 300, 72, 203, count=131, **EXPONENTIALS),
    "exponentials of no rows": Case("plain", 64, 64, 200, count=0, **EXPONENTIALS),
    "losses of up to 50": Case("plain", 136, 64, 256, spread=8, **EXPONENTIALS),
    "losses too large for exponentials": Case("plain", 300, 64, 203, count=270, spread=30, **EXPONENTIALS),
    "only the label's logit is read": Case("plain", 64, 64, 256, of_log_sum=0, **EXPONENTIALS),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_agrees(case):
    arguments = case.arguments()
    got = jax.jit(case.by_kernel)(*arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.jit(case.expected)(*arguments)
    # The statistics never pass through half.
    np.testing.assert_allclose(got[:2], wanted[:2], atol=2e-4)
    np.testing.assert_allclose(got[2], wanted[2], atol=2e-4 * case.classes**0.5)
    assert np.mean(np.asarray(got[3]) != np.asarray(wanted[3])) < 1e-3  # A near tie may fall either way.
    for gradient, expected in zip(got[4:], wanted[4:], strict=True):
        gradient = np.asarray(gradient, FLOAT)
        assert (
            distance(gradient, expected) < TOLERANCE[case.dtype] if np.any(expected) else not np.any(gradient)
        )


@each_case
def test_it_lowers_for_cuda(case):
    text = jax.jit(case.by_kernel).trace(*case.arguments()).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == (2 if case.count is None else 4)


def test_xla_cannot_fuse_the_overwritten_logits_with_a_slice():
    """Such a fusion loses the aliasing, so the gradient's kernel would read what nothing wrote."""
    case = CASES["all rows"]
    text = jax.jit(case.by_kernel).trace(*case.arguments()).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.optimization_barrier") == 1 + text.count("custom_call @mosaic_gpu")


@each_case
def test_it_agrees_with_fp32(case, kernel_runs):
    assert_agrees(case)


def test_thread_blocks_may_share_the_sum_over_the_classes(kernel_runs, monkeypatch):
    """The last share is empty."""
    from amp.graph._kernels.mosaic import head_matmuls

    monkeypatch.setattr(head_matmuls, "shares_of_classes", lambda *_: 3)
    assert_agrees(CASES["some rows"])


def test_only_a_batch_that_would_leave_the_gpu_idle_is_shared(monkeypatch):
    from amp.graph._kernels.mosaic.head_matmuls import shares_of_classes

    monkeypatch.setattr(hopper, "multiprocessors", lambda: 132)
    assert [shares_of_classes(rows, 2048, 128_256) for rows in (512, 1024, 8192)] == [4, 2, 1]
    large = {shares_of_classes(rows, inner, 152_064) for rows in (8192, 16384) for inner in (2304, 3584)}
    assert large == {1}


def test_a_class_far_below_its_neighbours_keeps_its_gradient_in_fp16(kernel_runs):
    """Adam magnifies each class's gradient alike, so the error of the whole would hide this."""
    case = Case("plain", 64, 64, 192, True, total=False)
    x, weight, values, labels, _ = case.arguments()
    x /= 16  # The weight's gradient must not overflow.
    x[:, 0], weight[:, 0] = 1 / 16, 0
    weight[:9, 0] = 16 * (8 - np.array([0, *range(12, 20)]))  # So many nats below the first class.
    arguments = x, weight, values, labels, np.float32([[2**12], [-(2**12)], [0]]).repeat(case.rows, 1)
    got, wanted = (np.asarray(jax.jit(fn)(*arguments)[5], FLOAT) for fn in (case.by_kernel, case.expected))
    np.testing.assert_allclose(got[1:9, 0], wanted[1:9, 0], rtol=2e-3)


def test_a_confident_row_keeps_the_digits_of_its_small_gradient(kernel_runs):
    case = CASES["exponentials"]
    _, weight, values, labels, _ = case.arguments()
    labels = labels % case.classes
    arguments = weight[labels] * 3, weight, values, labels, np.float32([[1], [-1], [0]]).repeat(case.rows, 1)
    got, wanted = (jax.jit(fn)(*arguments) for fn in (case.by_kernel, case.expected))
    assert np.median(wanted[0] - wanted[1]) < 0.02
    assert distance([np.asarray(x, FLOAT) for x in got[4:]], wanted[4:]) < TOLERANCE[case.dtype]


@pytest.mark.skipif(not hopper.runs_here(), reason="needs a Hopper GPU")
@pytest.mark.parametrize("seed", range(10))
def test_a_random_case_agrees_with_fp32(seed):
    rng = np.random.default_rng(seed)
    rows, inner, classes = (
        int(rng.integers(3, 3000)),
        8 * int(rng.integers(1, 64)),
        int(rng.integers(200, 9000)),
    )
    count = int(rng.integers(rows)) if seed % 3 else None
    term, dtype = list(TERMS)[seed % len(TERMS)], ("float16", "bfloat16")[seed // 5]
    assert_agrees(Case(term, rows, inner, classes, bool(rng.integers(2)), count, dtype, total=seed != 5))


def exponentials_case():
    case = CASES["exponentials of some rows"]._replace(rows=64, count=50)
    return case, list(case.arguments())


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_spoils_only_its_own_gradient_and_the_weights(kernel_runs, special):
    case, arguments = exponentials_case()
    arguments[0][7, 3] = special
    of_x, of_weight = (np.asarray(x, FLOAT) for x in jax.jit(case.by_kernel)(*arguments)[4:])
    assert np.flatnonzero(~np.isfinite(of_x).all(1)).tolist() == [7] and not np.isfinite(of_weight).all()


def test_a_huge_row_that_does_not_count_spoils_nothing(kernel_runs):
    case, arguments = exponentials_case()
    arguments[0][55] *= 1e4
    got, wanted = (jax.jit(fn)(*arguments)[4:] for fn in (case.by_kernel, case.expected))
    assert distance([np.asarray(x, FLOAT) for x in got], wanted) < TOLERANCE[case.dtype]


@pytest.mark.parametrize(("forward", "backward", "spread"), [(2, 2, 2), (2, 2, 40), (2, 1, 2), (1, 2, 2)])
def test_classes_in_parts_agree_or_show_that_the_passes_were_split_differently(
    kernel_runs, forward, backward, spread
):
    from amp.graph._kernels.mosaic import head

    case = Case("plain", 64, 64, 512, True, spread=spread, **EXPONENTIALS)
    x, weight, _, labels, cotangents = arguments = case.arguments()
    layout = flash_head_call._Layout(case.logits, (), (), ("rows",), False, False)

    def parts(count):
        for own in np.split(np.arange(2, dtype=np.int32), count):
            yield own, (x, weight.reshape(2, 256, -1)[own], 256 * own, labels, np.ones(64, bool))

    run = jax.jit(functools.partial(flash_head_call._forward_on_a_part, layout, head))
    found = zip(*(run(*operands) for _, operands in parts(forward)), strict=True)
    peaks, totals, *_, stored, offsets, stamps = (np.concatenate(y, int(i == 5)) for i, y in enumerate(found))
    lines = (peak := peaks.max(0)), np.log(np.exp(peaks - peak + totals).sum(0)), *cotangents
    wanted = (True, True, False, False, False)
    run = jax.jit(functools.partial(flash_head_call._backward_on_a_part, layout, wanted, head))
    shares = [run(stored[:, own], offsets[own], stamps[own], *lines, *rest) for own, rest in parts(backward)]
    of_x, of_weight = ([np.asarray(y, FLOAT) for y in each] for each in zip(*shares, strict=True))
    got = [sum(of_x), np.concatenate(of_weight).reshape(weight.shape)]
    if forward == backward:
        assert distance(got, case.expected(*arguments)[4:]) < TOLERANCE[case.dtype]
    else:
        assert all(np.isnan(y).all() for y in got)
