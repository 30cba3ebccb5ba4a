"""Our matmul itself: on a Hopper GPU, and without one lowered for CUDA and in the interpreter."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import on_hopper

from amp.graph._kernels import ahead, hopper
from amp.graph._kernels.products import PRODUCTS, Epilogue, group_sums, product
from amp.graph._kernels.terms import BOOL, FLOAT, apply, constant, evaluate, variable

pytestmark = pytest.mark.kernels

BIAS, SHARE, NUMBER, WHOLE, OTHER = (
    variable(name, FLOAT) for name in ("bias", "share", "n", "whole", "other")
)
KEPT = variable("kept", BOOL)
FIRST, SECOND = PRODUCTS
BIASED = apply("add", FIRST, BIAS)
SLOPED = apply("mul", FIRST, apply("tanh", WHOLE))
EPILOGUES = {
    "plain": Epilogue(),
    "wide": Epilogue(wide=True),
    "activation": Epilogue((BIASED, apply("mul", apply("erf", BIASED), apply("mul", SHARE, NUMBER)))),
    "gate": Epilogue((FIRST, SECOND, apply("mul", apply("logistic", FIRST), SECOND))),
    "derivative": Epilogue((SLOPED,), (SLOPED,)),
    "three operands": Epilogue(
        (SLOPED, apply("select_n", KEPT, constant(0), apply("mul", FIRST, OTHER))),
        (apply("exp", apply("mul", WHOLE, OTHER)),),
    ),
}


class Case(NamedTuple):
    epilogue: str
    rows: int
    inner: int
    columns: int
    transposed: bool = False
    sizes: Any = None
    dtype: str = "float16"

    def drawn(self, seed, *shape):
        return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(self.dtype))

    def arguments(self):
        stored, summed, *_ = EPILOGUES[self.epilogue]
        names = frozenset().union(*(term.variables for term in (*stored, *summed)))
        groups = () if self.sizes is None else (len(self.sizes),)
        shape = (*groups, *(self.inner, self.columns)[:: -1 if self.transposed else 1])
        weights = [self.drawn(i, *shape) / int(self.inner**0.5) for i, p in enumerate(PRODUCTS) if p in names]
        whole = (self.rows, self.columns)
        values = {
            BIAS: self.drawn(2, 1, self.columns).astype(FLOAT),
            SHARE: self.drawn(3, self.rows, 1).astype(FLOAT),
            NUMBER: np.full((1, 1), 1.5, FLOAT),
            WHOLE: self.drawn(4, *whole),
            OTHER: self.drawn(5, *whole) / 4,
            KEPT: self.drawn(6, *whole) > 0,
        }
        values = {name: x for name, x in values.items() if name in names}
        return list(values), (self.drawn(7, self.rows, self.inner), weights, list(values.values()))

    def by_kernel(self, names):
        sizes = None if self.sizes is None else np.array(self.sizes, np.int32)
        return lambda lhs, weights, values: product(
            lhs,
            [x.astype(lhs.dtype) for x in weights],
            EPILOGUES[self.epilogue],
            {
                name: x.astype(lhs.dtype) if name == OTHER else x
                for name, x in zip(names, values, strict=True)
            },
            transposed=self.transposed,
            sizes=sizes,
        )

    def expected(self, names, lhs, weights, values):
        def times(weight):
            weight = (weight.swapaxes(-1, -2) if self.transposed else weight).astype(FLOAT)
            if self.sizes is None:
                return lhs.astype(FLOAT) @ weight
            *groups, left_over = np.split(lhs.astype(FLOAT), np.cumsum(self.sizes))
            zeros = np.zeros((len(left_over), self.columns), FLOAT)
            return np.concatenate([*map(np.matmul, groups, weight), zeros])

        known = {name: x.astype(name.dtype) for name, x in zip(names, values, strict=True)}
        known.update(zip(PRODUCTS, map(times, weights), strict=False))
        stored, summed, *_ = EPILOGUES[self.epilogue]
        return [evaluate(term, known) for term in stored] + [evaluate(term, known).sum(0) for term in summed]


# Between them, these take every path in the kernel.
CASES = {
    "many tiles": Case("plain", 520, 400, 256),
    "awkward sizes": Case("activation", 131, 72, 328, dtype="bfloat16"),
    "two weights": Case("gate", 200, 136, 200, transposed=True),
    "sums": Case("derivative", 300, 64, 256, transposed=True),
    "more operands than fit": Case("three operands", 130, 64, 72),
    "groups": Case("derivative", 300, 128, 256, sizes=(1, 0, 139, 77)),
    "groups in fp32": Case("wide", 100, 64, 104, sizes=(21, 70)),
    "groups with two weights": Case("gate", 150, 64, 128, sizes=(83, 67)),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_close(got, wanted, dtype):
    """Element by element, as one wrong row would be lost in a norm."""
    for x, y in zip(got, wanted, strict=True):
        y = np.asarray(y)
        step = float(jnp.finfo(dtype).eps)
        np.testing.assert_allclose(
            np.asarray(x, FLOAT), y, rtol=step, atol=2 * step * np.sqrt((y * y).mean())
        )


def assert_agrees(case):
    names, arguments = case.arguments()
    assert_close(jax.jit(case.by_kernel(names))(*arguments), case.expected(names, *arguments), case.dtype)


@each_case
def test_it_lowers_for_cuda(case):
    names, arguments = case.arguments()
    lowered = jax.jit(case.by_kernel(names)).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic_gpu") == 1


def test_an_exported_function_holds_no_kernel_for_one_gpu():
    names, arguments = CASES["awkward sizes"].arguments()
    exported = jax.export.export(jax.jit(CASES["awkward sizes"].by_kernel(names)), platforms=["cuda"])
    assert "custom_call @" not in exported(*arguments).mlir_module()


@each_case
def test_it_agrees_with_fp32(case, kernel_runs):
    assert_agrees(case)


def test_equal_rows_and_columns_get_equal_bits_in_any_tile(kernel_runs):
    """So an argmax breaks ties as written, and a token's result does not depend on where it is routed."""
    case = Case("wide", 128, 256, 128)
    lhs, weight = np.tile(case.drawn(0, 128, 256), (5, 1)), np.tile(case.drawn(1, 256, 128), (1, 2))
    (result,) = jax.jit(case.by_kernel([]))(lhs, [weight], [])
    np.testing.assert_array_equal(result, np.tile(result[:128, :128], (5, 2)))


def assert_group_sums_agree(case):
    lhs, rhs = case.drawn(0, case.rows, case.inner), case.drawn(1, case.rows, case.columns)
    lhs[sum(case.sizes) :] = rhs[sum(case.sizes) :] = np.nan
    parts = (np.split(x.astype(FLOAT), np.cumsum(case.sizes))[:-1] for x in (lhs, rhs))
    wanted = np.stack([x.T @ y for x, y in zip(*parts, strict=True)])
    assert_close([jax.jit(group_sums)(lhs, rhs, np.array(case.sizes, np.int32))], [wanted], case.dtype)


def test_group_sums_lower_for_cuda():
    x = jax.ShapeDtypeStruct((300, 136), jnp.bfloat16)
    lowered = jax.jit(group_sums).trace(x, x, np.ones(3, np.int32)).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic_gpu") == 1


def test_group_sums_read_only_their_own_rows(kernel_runs):
    assert_group_sums_agree(Case("plain", 301, 72, 200, sizes=(3, 0, 189, 64, 20)))


@on_hopper
@pytest.mark.parametrize("seed", range(18))
def test_a_random_case_agrees_with_fp32(seed):
    rng = np.random.default_rng(seed)
    rows, inner, columns = int(rng.integers(2, 9000)), *(8 * int(n) for n in rng.integers(1, 160, 2))
    sizes = tuple(rng.multinomial(rows, rng.dirichlet([0.5] * 9))[:-1]) if seed >= 12 else None
    epilogue, dtype = list(EPILOGUES)[seed % len(EPILOGUES)], ("float16", "bfloat16")[seed // 6 % 2]
    case = Case(epilogue, rows, inner, columns, bool(rng.integers(2)), sizes, dtype)
    assert_agrees(case)
    if sizes:
        assert_group_sums_agree(case)


def test_equal_calls_share_a_kernel_whose_compilation_starts_as_it_is_lowered(monkeypatch):
    started = []
    monkeypatch.setattr(ahead, "_is_worthwhile", lambda: True)
    monkeypatch.setattr(ahead._POOL, "submit", lambda *job: started.append(job))

    def twice(x, weight):
        (once,) = product(x, [weight], Epilogue(), {})
        return product(once, [weight], Epilogue(), {})

    x = jax.ShapeDtypeStruct((136, 136), jnp.bfloat16)
    jax.jit(twice).trace(x, x).lower(lowering_platforms=("cuda",))
    ((compile_kernel, *kernel),) = started
    if hopper.runs_here():
        compile_kernel(*kernel)


def test_a_branch_in_a_kernel_converts_no_boolean():
    """Mosaic's lowering would start a process for each."""
    from amp.graph._kernels.mosaic.registers import either

    def choose(condition):
        return either(condition, lambda x: x + 1, lambda x: x - 1, np.float32(5))

    assert [choose(np.bool_(value)) for value in (True, False)] == [6, 4]
    assert "convert_element_type" not in str(jax.make_jaxpr(choose)(np.True_))
