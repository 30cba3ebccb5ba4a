"""Leaving alone what must keep its meaning: effects, refs, random draws and ops that cannot be entered."""

import functools

import jax
import jax.numpy as jnp
import pytest
from expect import same_bits
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import mlir
from mixed import assert_half_and_close, compiled, distance, equations, normal, products, with_gradient

import amp

W, X = normal(0, 16, 16, scale=0.25), normal(1, 8, 16)
half = functools.partial(amp.autocast, dtype="float16")


def layer(w, x):
    return jnp.tanh(x @ w)


def named(name, fn, *args):
    return [eqn for eqn in equations(fn, *args) if eqn.primitive.name == name]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_effects_run_once_each_in_order_and_see_fp32(wrap):
    log, unused = [], []

    def note(label, value):
        jax.debug.callback(lambda v: log.append((label, str(v.dtype))), value, ordered=True)

    def step(h, _):
        note("loop", h @ W)
        return h @ W, None

    def fn(w, x):
        note("first", x @ w)
        h = lax.scan(step, x @ w, length=2)[0]
        io_callback(lambda v: unused.append(str(v.dtype)), None, h @ w, ordered=True)
        lax.cond(True, lambda: note("branch", h), lambda: note("not taken", h))
        return h @ w

    wrap(half(fn))(W, X)
    jax.effects_barrier()
    assert log == [(label, "float32") for label in ("first", "loop", "loop", "branch")]
    assert unused == ["float32"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_refs_keep_their_dtype_and_their_writes(wrap):
    def fn(total, w, x):
        scratch = jax.new_ref(x @ w)
        scratch[0] = x[1] @ w

        def step(_, row):
            total[...] += row @ w
            return None, None

        lax.scan(step, None, scratch[...])
        return scratch[...] @ w

    ours, theirs = jax.new_ref(jnp.ones(16)), jax.new_ref(jnp.ones(16))
    assert distance(wrap(half(fn))(ours, W, X), compiled(fn)(theirs, W, X)) < 5e-3
    assert distance(ours[...], theirs[...]) < 5e-3
    assert set(products(lambda w, x: half(fn)(ours, w, x), W, X)) == {"float16"}


def test_a_gradient_flows_through_a_ref():
    def fn(w, x):
        kept = jax.new_ref(jnp.zeros_like(x))
        kept[...] = x @ w
        kept[...] += layer(w, kept[...])
        return kept[...]

    assert_half_and_close(with_gradient(half(fn)), with_gradient(fn), W, X)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_random_draws_are_the_same_bits(level):
    def fn(w, x, key):
        h, keys = x @ w, jax.random.split(key, 4)
        draws = [
            jax.random.normal(keys[0], h.shape, h.dtype),
            jax.random.bernoulli(keys[1], 0.3, h.shape),
            jax.random.uniform(keys[2], h.shape, h.dtype, -2, 5),
            jax.random.key_data(keys[3]),
        ]
        return draws, (h + draws[0]) @ w

    args = W, X, jax.random.key(7)
    assert same_bits(compiled(half(fn, level=level))(*args)[0], compiled(fn)(*args)[0])


def test_an_unknown_primitive_gets_its_traced_dtype():
    triple = Primitive("triple")
    triple.def_abstract_eval(lambda x: x)
    mlir.register_lowering(triple, mlir.lower_fun(lambda x: 3 * x, multiple_results=False))

    def fn(w, x):
        return triple.bind(x @ w) @ w

    assert named("triple", half(fn), W, X)[0].invars[0].aval.dtype == jnp.float32
    assert_half_and_close(half(fn), fn, W, X)


def kernel_call(kernel, *operands):
    return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)(*operands)


def test_a_pallas_kernel_gets_its_traced_dtypes():
    def double(x, out):
        out[...] = 2 * x[...]

    def fn(w, x):
        return kernel_call(double, x @ w) @ w

    assert named("pallas_call", half(fn), W, X)[0].invars[0].aval.dtype == jnp.float32
    assert_half_and_close(half(fn), fn, W, X)


def matmul_kernel(w, x):
    def multiply(w, x, out):
        out[...] = x[...] @ w[...]

    return kernel_call(multiply, w, x)


def has_warning(report):
    """The whole phrase, on any lines: an op's reason in the table says "cannot be entered" too."""
    return "holds matmuls or convolutions, but cannot be entered" in " ".join(str(report).split())


def test_matmuls_that_cannot_be_reached_are_reported():
    with pytest.warns(UserWarning, match=r"pallas_call at test_opaque.py:\d+ holds matmuls"):
        assert products(half(matmul_kernel), W, X) == ["float32"]
    assert has_warning(half(matmul_kernel).report(W, X))


def gridded_kernel(w, x):
    def multiply(w, x, out):
        out[...] = x[...] @ w[...]

    rows = pl.BlockSpec((2, 16), lambda i: (i, 0))
    specs = {"in_specs": [pl.BlockSpec((16, 16), lambda i: (0, 0)), rows], "out_specs": rows}
    return pl.pallas_call(multiply, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=4, **specs)(w, x)


def exported(fn):
    return lambda w, x: jax.export.export(jax.jit(fn))(W, X).call(w, x)


def convolved(w, x):
    return lax.conv(x[:, :, None], w[:, :, None], (1,), "SAME")[:, :, 0]


def twice(w, x):
    return lax.scan(lambda h, _: (layer(w, h), None), x, length=2)[0]


@pytest.mark.parametrize(
    ("opaque", "layers"),
    [
        (matmul_kernel, 1),
        (gridded_kernel, 1),
        (sequential_vmap(layer), 1),
        (sequential_vmap(twice), 2),
        (sequential_vmap(jax.checkpoint(matmul_kernel)), 1),
        (exported(layer), 1),
        (exported(convolved), 1),
    ],
)
def test_what_cannot_be_entered_counts_as_fp32(opaque, layers):
    report = half(lambda w, x: opaque(w, layer(w, x))).report(W, X)
    assert report.half_flops_share == pytest.approx(1 / (1 + layers))
    assert has_warning(report)


def test_autocast_inside_what_cannot_be_entered_counts_as_half():
    report = half(lambda w, x: sequential_vmap(half(layer))(w, layer(w, x))).report(W, X)
    assert report.half_flops_share == 1 and not has_warning(report)


@pytest.mark.parametrize("solver", ["cg", "gmres", "bicgstab"])
def test_a_solver_stays_fp32_on_purpose(solver):
    def solve(w, x):
        return getattr(jax.scipy.sparse.linalg, solver)(lambda v: v + v @ w @ w.T, x, maxiter=3)[0]

    mixed = half(lambda w, x: jnp.tanh(solve(w, x) @ w))
    assert products(mixed, W, X).count("float16") == 1  # A warning would be an error here.
    assert 0 < mixed.report(W, X).half_flops_share <= 1 / 3
    (node,) = (node for node in mixed.graph(W, X).walk() if node.op == "custom_linear_solve")
    assert "operator stays fp32, because the solve runs to a tolerance" in node.decision.reason


def test_nothing_is_reported_where_fp32_is_meant():
    assert products(half(amp.full_precision()(matmul_kernel)), W, X) == ["float32"]
    assert set(products(half(lambda w, x: jnp.linalg.solve(w, x.T)), W, X)) <= {"float32"}


UPGRADES = {"jax_custom_vjp3": jax.custom_vjp, "jax_custom_jvp3": jax.custom_jvp}


@pytest.mark.parametrize("flag", [flag for flag in UPGRADES if flag in jax.config.values])
def test_an_opaque_upgrade_of_jax_is_reported_and_stays_correct(flag):
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        block = UPGRADES[flag](lambda w, x: layer(w, x))
        if flag == "jax_custom_vjp3":
            block.defvjp(lambda w, x: jax.vjp(layer, w, x), lambda pullback, g: pullback(g))
        elif flag == "jax_custom_jvp3":
            block.defjvp(lambda primals, tangents: jax.jvp(layer, primals, tangents))

        def fn(w, x):
            return jax.nn.softmax(jax.nn.relu(block(w, x) @ w) @ w)

        with pytest.warns(UserWarning, match="cannot be entered"):
            got = compiled(with_gradient(half(fn)))(W, X)
        assert 0 < distance(got, compiled(with_gradient(fn))(W, X)) < 5e-3
        assert half(fn).report(W, X).half_flops_share == pytest.approx(2 / 3)
    finally:
        jax.config.update(flag, before)
