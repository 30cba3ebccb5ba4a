"""`autocast` among JAX's transformations, and how it is called."""

import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expect import same_bits
from jax import export, lax
from mixed import assert_half_and_close, compiled, distance, equations, normal, products, with_gradient

import amp

W, X = normal(0, 16, 16, scale=0.25), normal(1, 8, 16)
half = functools.partial(amp.autocast, dtype="float16")


@jax.custom_vjp
def gate(w, h):
    return jnp.tanh(h @ w)


def gate_backward(kept, g):
    w, h = kept
    g = 2 * g * (1 - jnp.tanh(h @ w) ** 2)  # Twice the true gradient, so that losing the rule shows.
    return h.T @ g, g @ w.T


gate.defvjp(lambda w, h: (gate(w, h), (w, h)), gate_backward)


def smooth(w, x):
    h = lax.scan(lambda h, _: (jnp.tanh(h @ w), None), jax.nn.softplus(x @ w), length=2)[0]
    return jax.nn.softmax(jax.checkpoint(jnp.matmul)(h, w))


def gated(w, x):
    return smooth(w, gate(w, x))


def energy(f):
    return lambda w, x: jnp.sum(jnp.log(f(w, x)) ** 2) / 100


def mapped(f):
    return lambda w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, -x]))


TRANSFORMS = {
    "jit": (gated, lambda f: with_gradient(jax.jit(f))),
    "grad": (gated, lambda f: jax.grad(energy(f))),
    "grad of grad": (gated, lambda f: jax.grad(lambda w, x: jnp.sum(jax.grad(energy(f))(w, x) ** 2))),
    "jvp": (smooth, lambda f: lambda w, x: jax.jvp(f, (w, x), (w.T, x[::-1]))),
    "jvp of grad": (smooth, lambda f: lambda w, x: jax.jvp(jax.grad(energy(f)), (w, x), (w.T, x))),
    "linearize": (smooth, lambda f: lambda w, x: jax.linearize(f, w, x)[1](w.T, x)),
    "vmap": (gated, mapped),
    "vmap of grad": (gated, lambda f: mapped(jax.grad(energy(f)))),
    "checkpoint": (gated, lambda f: jax.grad(energy(jax.checkpoint(f)))),
    "scan": (gated, lambda f: jax.grad(energy(lambda w, x: lax.map(lambda x: f(w, x), x[None])))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformation_works_outside_and_inside(name):
    fn, transform = TRANSFORMS[name]
    wanted = compiled(transform(fn))(W, X)
    for mixed in (transform(half(fn)), half(transform(fn))):
        assert set(products(mixed, W, X)) == {"float16"}
        assert distance(compiled(mixed)(W, X), wanted) < 5e-3


def test_a_linear_function_can_be_transposed():
    def transposed(f):
        return lambda w, x: jax.linear_transpose(lambda x: f(w, x), x)(x)

    def fn(w, x):
        return (x @ w) @ w

    assert 0 < distance(compiled(transposed(half(fn)))(W, X), compiled(transposed(fn))(W, X)) < 5e-3


def test_a_named_vmap_axis_is_visible_inside():
    def fn(w, x):
        return lax.pmean(x @ w, "batch") @ w

    def batched(f):
        return jax.vmap(f, (None, 0), axis_name="batch")

    assert_half_and_close(with_gradient(batched(half(fn))), with_gradient(batched(fn)), W, X)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_export_with_a_symbolic_batch(level):
    def fn(w, x):
        h = jax.nn.relu(x @ w + w[0])
        h = (h @ w + h).reshape(-1, 8).reshape(x.shape)
        return jnp.mean(jax.nn.softmax(h @ h.T) @ gated(w, h), 0) @ w

    rows = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 16"), X.dtype)
    exported = export.export(jax.jit(half(fn, level=level)))(W, rows)
    dots = [line for line in exported.mlir_module().splitlines() if "stablehlo.dot_general" in line]
    assert dots and all(line.count("xf16>") >= 2 for line in dots)
    assert distance(compiled(exported.call)(W, X[:5]), compiled(fn)(W, X[:5])) < 5e-3


def test_an_exported_function_is_called_as_it_is_and_reported():
    exported = export.export(jax.jit(smooth))(W, X)

    def fn(w, x):
        return exported.call(w, x @ w) @ w

    with pytest.warns(UserWarning, match="call_exported at .* holds matmuls"):
        assert_half_and_close(half(fn), fn, W, X)


@pytest.mark.parametrize("inner", [{"dtype": "bfloat16"}, {"level": "O0"}, {"deny": ["matmul"]}])
def test_an_inner_autocast_has_the_last_word(inner):
    block = amp.autocast(gated, **inner)

    def fn(w, x):
        return block(w, x @ w) @ w

    def middle(f):
        return [dtype for dtype in products(with_gradient(f), W, X) if dtype != "float16"]

    assert products(half(fn), W, X) == ["float16", *products(block, W, X), "float16"]
    assert set(middle(half(fn))) == set(products(with_gradient(block), W, X))
    assert distance(compiled(with_gradient(half(fn)))(W, X), compiled(with_gradient(fn))(W, X)) < 3e-2


def test_autocast_twice_is_autocast_once():
    once, twice = (compiled(with_gradient(f))(W, X) for f in (half(gated), half(half(gated))))
    assert distance(twice, once) < 1e-6


def test_full_precision_reaches_into_bodies_and_derivative_rules():
    def fn(w, x):
        h = x @ w
        with amp.full_precision():
            h = gated(w, h)
        return h @ w

    dtypes = products(with_gradient(half(fn)), W, X)
    assert dtypes.count("float16") == 5
    assert set(dtypes) == {"float16", "float32"}


def test_full_precision_around_a_call_switches_autocast_off_and_on_again():
    jitted = jax.jit(half(gated))
    assert set(products(jitted, W, X)) == {"float16"}
    with amp.full_precision():
        assert set(products(jitted, W, X)) == {"float32"}
    assert set(products(jitted, W, X)) == {"float16"}


def test_full_precision_holds_under_inner_transformations():
    exact = amp.full_precision()(gated)
    assert set(products(half(mapped(jax.grad(energy(exact)))), W, X)) == {"float32"}


def test_methods_keywords_and_plain_arguments():
    class Model:
        weight = jnp.asarray(W)

        @half
        def predict(self, x, depth, *, activation="tanh", bias=None):
            """Some layers."""
            for _ in range(depth):
                x = getattr(jnp, activation)(x @ self.weight)
            return x if bias is None else x + bias

    def call(x):
        return Model().predict(x, 3, activation="abs", bias=1.5)

    assert products(call, X) == ["float16"] * 3
    assert distance(call(X), abs(abs(abs(X @ W) @ W) @ W) + 1.5) < 5e-3
    assert (Model.predict.__name__, Model().predict.__doc__) == ("predict", "Some layers.")


def test_a_wrapped_module_that_is_stored_in_a_model_still_gets_gradients():
    def loss(model, x):
        return jnp.sum(model["activation"](model["layer"](x)))

    plain = {"layer": jax.tree_util.Partial(jnp.matmul, W), "activation": jax.tree_util.Partial(jnp.tanh)}
    mixed = {"layer": half(plain["layer"]), "activation": half(jnp.tanh)}
    assert set(products(jax.grad(loss), mixed, X.T)) == {"float16"}
    ours, theirs = (jax.tree.leaves(compiled(jax.grad(loss))(model, X.T)) for model in (mixed, plain))
    assert len(ours) == 1
    assert distance(ours, theirs) < 5e-3


def test_the_marks_of_other_decorators_are_kept():
    def fn(x):
        return x

    fn.compact = True
    assert half(fn).compact


def test_a_concrete_array_can_set_a_shape():
    assert half(lambda w, x, rows: x[: int(rows)] @ w)(W, X, jnp.asarray(3)).shape == (3, 16)


def test_any_tree_comes_back_with_its_types():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Result:
        hidden: jax.Array
        label: str = dataclasses.field(metadata={"static": True})

    marker = object()

    def fn(w, x):
        h = x @ w
        return {"a": [Result(h, "h"), h, x], "b": (None, "text", 3, marker), "c": (h > 0, jnp.zeros(()))}

    got = half(fn)(W, X)
    assert got["b"] == (None, "text", 3, marker)
    assert got["a"][0].label == "h"
    assert same_bits(got["a"][2], X)
    types = jax.tree.map(jax.typeof, [(tree["a"], tree["c"]) for tree in (got, fn(jnp.asarray(W), X))])
    assert types[0] == types[1]


def test_a_rule_may_close_over_an_argument():
    def fn(w, x, gain):
        scaled = jax.custom_vjp(lambda h: h)
        scaled.defvjp(lambda h: (h, None), lambda _, g: (gain * g,))
        return scaled(x @ w) @ w

    assert_half_and_close(with_gradient(half(fn)), with_gradient(fn), W, X, np.float32(3))


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def _step(h, w):
    return jax.nn.relu(h @ w), None


def test_eager_calls_compile_once(compilations):
    sharded = jax.jit(jnp.matmul, out_shardings=jnp.asarray(X).sharding)

    @half
    def fn(w, x):
        return jax.nn.softmax(sharded(lax.scan(_step, jax.nn.relu(x @ w), jnp.stack([w, w]))[0], w))

    fn(W, X)
    assert compilations
    compilations.clear()
    fn(W + 1, X)
    assert not compilations


def test_no_call_sees_a_stale_graph():
    gain, layers = 1.0, jnp.stack([W, W])

    def fn(x):
        return gain * lax.scan(_step, x, layers)[0]

    mixed = half(fn)
    first = mixed(X)
    gain = 2.0
    assert same_bits(mixed(X), 2 * first)
    assert products(amp.autocast(fn, dtype="bfloat16"), X) == ["bfloat16"]
    assert products(half(fn, deny=["matmul"]), X) == ["float32"]
    assert products(mixed, X) == ["float16"]


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.grad(energy(f))])
def test_no_cache_holds_an_argument_alive(transform):
    mixed = half(lambda w, x: lax.scan(_step, gate(w, x), w[None])[0])
    w, x = jnp.asarray(W), jnp.asarray(X)
    watched = weakref.ref(w), weakref.ref(x)
    jax.block_until_ready(transform(mixed)(w, x))
    del w, x
    gc.collect()
    assert [ref() for ref in watched] == [None, None]


def test_no_tracer_leaks():
    def fn(w, x):
        return jnp.sum(lax.scan(_step, gate(w, x), w[None])[0] @ w)

    with jax.checking_leaks():
        assert jax.eval_shape(jax.grad(jax.jit(half(fn))), W, X).shape == W.shape


def test_strict_promotion_and_disabled_jit_change_nothing():
    wanted = compiled(half(smooth))(W, X)
    with jax.numpy_dtype_promotion("strict"):
        assert set(products(with_gradient(half(gated)), W, X)) == {"float16"}
    with jax.disable_jit():
        assert distance(half(smooth)(W, X), wanted) < 5e-3


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_that_is_already_half_keeps_its_types_and_gets_fp32_deny_ops(dtype, level):
    w, x = jnp.asarray(W, jnp.bfloat16), jnp.asarray(X, jnp.bfloat16)
    mixed = with_gradient(amp.autocast(gated, dtype=dtype, level=level))
    assert set(products(mixed, w, x)) == {"bfloat16"}
    exponentials = [eqn for eqn in equations(mixed, w, x) if eqn.primitive.name == "exp"]
    assert {str(eqn.invars[0].aval.dtype) for eqn in exponentials} == {"float32"}
    exact = compiled(with_gradient(gated))(w.astype(jnp.float32), x.astype(jnp.float32))
    assert distance(compiled(mixed)(w, x), jax.tree.map(lambda a: a.astype(jnp.bfloat16), exact)) < 3e-2


def test_half_weights_meet_fp32_data_in_half():
    def fn(w, x):
        return jnp.tanh(x @ w) @ w

    w = jnp.asarray(W, jnp.bfloat16)
    assert_half_and_close(with_gradient(amp.autocast(fn)), with_gradient(fn), w, X, dtype="bfloat16")


def test_a_bfloat16_product_with_an_fp32_result_runs_between_transposes():
    def fn(w, x):
        h = jnp.tanh(x @ w).T.reshape(16, 8).T
        return (h @ h.T).T, (x.T @ h).T, jax.nn.softmax((w @ x.T * 2).T @ h.T)

    mixed = amp.autocast(fn, allow=["dot_general"])
    assert_half_and_close(with_gradient(mixed), with_gradient(fn), W, X, dtype="bfloat16")


def test_float64_and_integer_products_are_not_touched():
    with jax.enable_x64():
        w, x = W.astype(np.float64), X.astype(np.float64)
        assert set(products(with_gradient(half(gated)), w, x)) == {"float64"}
        assert set(products(with_gradient(half(gated)), W, X)) == {"float16"}
    assert products(half(jnp.matmul), X.astype(np.int32), W.astype(np.int32)) == ["int32"]
