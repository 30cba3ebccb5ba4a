"""Rewriting inside bodies, and leaving alone what must keep its meaning."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expect import same_bits
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import mlir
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


def test_matmuls_that_cannot_be_reached_are_reported():
    with pytest.warns(UserWarning, match=r"pallas_call at test_control_flow.py:\d+ holds matmuls"):
        assert products(half(matmul_kernel), W, X) == ["float32"]
    assert "cannot be entered" in str(half(matmul_kernel).report(W, X))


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
    assert "cannot be entered" in str(report)


def test_autocast_inside_what_cannot_be_entered_counts_as_half():
    report = half(lambda w, x: sequential_vmap(half(layer))(w, layer(w, x))).report(W, X)
    assert report.half_flops_share == 1 and "cannot be entered" not in str(report)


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
