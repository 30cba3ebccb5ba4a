"""Rewriting inside bodies: loops, branches, checkpoints, custom rules and `shard_map`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from mixed import assert_half_and_close, compiled, distance, equations, normal, products, with_gradient

import amp
from amp.graph import verify

W, X = normal(0, 16, 16, scale=0.25), normal(1, 8, 16)
half = functools.partial(amp.autocast, dtype="float16")


def layer(w, x):
    return jnp.tanh(x @ w)


def named(name, fn, *args):
    return [eqn for eqn in equations(fn, *args) if eqn.primitive.name == name]


@jax.custom_jvp
def steep_layer(w, x):
    return layer(w, x)


@steep_layer.defjvp
def _(primals, tangents):
    """Not the true derivative, so that losing the rule shows."""
    (w, x), (dw, dx) = primals, tangents
    return steep_layer(w, x), 3 * (x @ dw) + dx @ w


@jax.custom_vjp
def reversed_layer(w, x):
    return layer(w, x)


reversed_layer.defvjp(lambda w, x: (layer(w, x), (w, x)), lambda kept, g: (-kept[1].T @ g, g @ kept[0].T))


def repeated(step):
    return lambda w, x: lax.scan(lambda h, _: (step(w, h), None), x, length=3)[0]


@jax.custom_jvp
def rule_with_loop(w, x):
    return layer(w, x)


rule_with_loop.defjvp(lambda primals, tangents: jax.jvp(repeated(layer), primals, tangents))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def with_integers(gain, w, x, rows):
    return x[rows] @ w, rows + 1


with_integers.defvjp(
    lambda gain, w, x, rows: (with_integers(gain, w, x, rows), (x, rows)),
    lambda gain, kept, g: (gain * kept[0][kept[1]].T @ g[0], None, None),
)

BODIES = {
    "jit": jax.jit(layer),
    "scan": repeated(layer),
    "scan with outputs": lambda w, x: lax.scan(
        lambda h, row: (layer(w, h + row), h @ w), x[0], x, reverse=True, unroll=2
    ),
    "fori_loop": lambda w, x: lax.fori_loop(0, 3, lambda _, h: layer(w, h), x),
    "map": lambda w, x: lax.map(functools.partial(layer, w), x, batch_size=3),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, layer, lambda w, x: jnp.zeros_like(x), w, x),
    "switch": lambda w, x: lax.switch(jnp.argmax(x[0, :3]), [layer, lambda w, x: x @ w, steep_layer], w, x),
    "platform_dependent": lambda w, x: lax.platform_dependent(w, x, tpu=lambda w, x: x, default=layer),
    "checkpoint": jax.checkpoint(layer),
    "checkpoint with a constant": jax.checkpoint(lambda w, x: layer(w, x * X) @ W),
    "custom_jvp": lambda w, x: steep_layer(w, steep_layer(w, x)),
    "custom_jvp between products": lambda w, x: jax.nn.relu(x @ w) @ w,
    "custom_jvp whose rule loops": rule_with_loop,
    "custom_vjp": lambda w, x: reversed_layer(w, reversed_layer(w, x)),
    "custom_vjp with integers": lambda w, x: with_integers(2.0, w, x, jnp.arange(8) // 2)[0],
    "custom_vjp in scan in checkpoint": jax.checkpoint(repeated(reversed_layer)),
    "custom_jvp in checkpoint in scan": repeated(jax.checkpoint(steep_layer)),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_body_runs_in_half_forward_and_backward(name):
    fn = BODIES[name]
    verify(half(fn).graph(W, X))
    assert_half_and_close(with_gradient(half(fn)), with_gradient(fn), W, X)


def test_a_while_loop_is_rewritten_in_its_body_and_its_condition():
    def fn(w, x):
        def going(state):
            return (state[0] < 3) & jnp.isfinite(state[1] @ w).all()

        return lax.while_loop(going, lambda state: (state[0] + 1, layer(w, state[1])), (0, x))

    def forward_mode(f):
        return lambda w, x: jax.jvp(lambda w: f(w, x)[1], (w,), (w,))

    assert products(half(fn), W, X) == ["float16"] * 2
    assert_half_and_close(forward_mode(half(fn)), forward_mode(fn), W, X)


def test_carries_and_the_gradient_of_a_loop_weight_stay_fp32():
    scans = named("scan", with_gradient(half(repeated(layer))), W, X)
    assert (W.shape, jnp.float32) in [(var.aval.shape, var.aval.dtype) for var in scans[-1].outvars]
    assert {var.aval.dtype for var in scans[-1].outvars} == {np.dtype("float32")}


def test_relu_keeps_its_own_derivative_at_zero():
    gradient = jax.jit(jax.grad(half(lambda w: jnp.sum(jax.nn.relu(X @ w) @ W))))(np.zeros_like(W))
    assert not gradient.any()


def test_one_loop_body_is_rewritten_for_each_place_that_runs_it():
    loop = jax.jit(repeated(reversed_layer))

    def fn(w, x):
        with amp.full_precision():
            x = loop(w, x)
        return loop(w, x)

    forward = products(half(fn), W, X)
    assert forward == ["float32", "float16"]
    both = products(with_gradient(half(fn)), W, X)
    assert both.count("float32") == both.count("float16") == 3


@pytest.mark.parametrize(
    "policy",
    [
        jax.checkpoint_policies.nothing_saveable,
        jax.checkpoint_policies.dots_saveable,
        jax.checkpoint_policies.save_only_these_names("kept"),
    ],
)
def test_a_checkpoint_saves_what_its_policy_says_and_in_half(policy):
    def block(w, x):
        return jax.nn.softmax(jnp.tanh(checkpoint_name(x @ w, "kept")) @ w[:, :12])

    def saved(f):
        pullback = jax.eval_shape(lambda w, x: jax.vjp(f, w, x)[1], W, X)
        return sorted((leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(pullback))

    fn = jax.checkpoint(block, policy=policy)
    ours, theirs = saved(half(fn)), saved(fn)
    assert [shape for shape, _ in ours] == [shape for shape, _ in theirs]
    assert (((8, 16), "float16") in ours) == (policy is not jax.checkpoint_policies.nothing_saveable)
    assert len(products(with_gradient(half(fn)), W, X)) == len(products(with_gradient(fn), W, X))
    assert_half_and_close(with_gradient(half(fn)), with_gradient(fn), W, X)


def cpu_mesh(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def placed(mesh, w=P(), x=P("data")):  # noqa: B008
    return jax.device_put(W, NamedSharding(mesh, w)), jax.device_put(X, NamedSharding(mesh, x))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("check_vma", [False, True])
def test_shard_map_multiplies_in_half_and_sums_across_devices_in_fp32(kind, inside, check_vma):
    mesh = cpu_mesh(kind)

    def local(w, x):
        h = jax.nn.relu(repeated(layer)(w, x) @ w + w[0]) @ w
        return lax.pmean(jnp.mean(jnp.where(h > 0, h, 0.1 * h) ** 2), "data")

    def spread(f):
        return jax.shard_map(f, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma)

    mixed = jax.value_and_grad(spread(half(local)) if inside else half(spread(local)))
    assert_half_and_close(mixed, jax.value_and_grad(spread(local)), *placed(mesh))
    sums = [eqn for eqn in equations(mixed, *placed(mesh)) if eqn.primitive.name.startswith("psum")]
    assert {str(var.aval.dtype) for eqn in sums for var in eqn.invars} == {"float32"}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_partly_manual_shard_map_with_custom_rules(level):
    mesh = cpu_mesh(AxisType.Explicit)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    def local(x):
        w = jnp.concatenate([x, lax.ppermute(x, "data", [(0, 1), (1, 0)])]) / 4
        return steep_layer(w, reversed_layer(w, x @ w + x[:1]))

    def loss(x):
        return jnp.sum(local(x) ** 2)

    rows = jax.device_put(normal(2, 16, 16), NamedSharding(mesh, P("data")))
    assert_half_and_close(jax.grad(half(loss, level=level)), jax.grad(loss), rows)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_explicit_shardings_are_kept(level):
    mesh = cpu_mesh(AxisType.Explicit)

    def fn(w, x):
        h = jax.nn.relu(x @ w + jnp.sum(w, 0))
        return jnp.tanh(jnp.matmul(h, w.T, out_sharding=P("data", None))) @ w

    with jax.set_mesh(mesh):
        args = placed(mesh, w=P(None, "model"))
        assert half(fn, level=level)(*args).sharding.spec == P("data", "model")
        mixed, plain = (jax.grad(lambda w, x, f=f: f(w, x).sum()) for f in (half(fn, level=level), fn))
        assert_half_and_close(mixed, plain, *args)


def test_sharding_constraints_and_the_shardings_of_an_inner_jit_are_kept():
    mesh = cpu_mesh(AxisType.Auto)
    columns, rows = NamedSharding(mesh, P(None, "model")), NamedSharding(mesh, P("model"))

    def fn(w, x):
        h = lax.with_sharding_constraint(x @ w, columns)
        return jax.jit(layer, out_shardings=rows)(w, h)

    args = placed(mesh)
    assert [eqn.params["sharding"] for eqn in named("sharding_constraint", half(fn), *args)] == [columns]
    assert half(fn)(*args).sharding.is_equivalent_to(rows, 2)
    assert_half_and_close(with_gradient(half(fn)), with_gradient(fn), *args)


@pytest.fixture
def remat3():
    before = jax.config.values["jax_remat3"]
    jax.config.update("jax_remat3", True)
    yield
    jax.config.update("jax_remat3", before)


def test_a_checkpoint_of_remat3_is_entered(remat3):
    def fn(w, x):
        inner = jax.checkpoint(lambda h: layer(w, h))
        return jax.checkpoint(lambda h: lax.scan(lambda h, _: (inner(h), None), h, length=2)[0])(x)

    assert half(fn).report(W, X).half_flops_share == 1
    assert set(products(with_gradient(half(fn)), W, X)) == {"float16"}
    assert 0 < distance(compiled(with_gradient(half(fn)))(W, X), compiled(with_gradient(fn))(W, X)) < 5e-3
    assert amp.check(fn, W, X, dtype="float16").ok
    assert amp.check(fn, W * 1e6, X, dtype="float16").culprit.weight == "w"


@pytest.mark.parametrize(("saved", "kept"), [((), []), (("hidden",), ["float16"])])
def test_a_checkpoint_of_remat3_keeps_its_policy_and_saves_half(remat3, saved, kept):
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(*saved))
    def block(w, x):
        return jnp.tanh(checkpoint_name(x @ w, "hidden")) @ w.T

    narrow = W[:, :12]
    residuals = jax.tree.leaves(jax.eval_shape(lambda w: jax.vjp(half(block), w, X)[1], narrow))
    assert [str(x.dtype) for x in residuals if x.shape == (8, 12)] == kept
