"""The AMP pass on built models and straight-line functions."""

import dataclasses
import functools
import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import amp
from amp._passes import rewrite
from amp.graph import layers, ops, verify

KEY = jax.random.key(0)
HALVES = ("float16", "bfloat16")
NORMS = ("batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm")
PRODUCTS = ("linear", "conv2d", "conv2d_transpose", "attention", "dot_general", "conv_general_dilated")


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def convolutional(x, labels):
    h = layers.prelu(layers.instance_norm(layers.conv2d(x, 8, 3, padding=1), eps=1e-9))
    skip = ops.relu(layers.batch_norm(layers.conv2d(h, 8, 3, padding=1)))
    h = layers.conv2d_transpose(ops.max_pool2d(skip, 2), 8, 2, stride=2, act="silu")
    h = layers.group_norm(layers.conv2d(jnp.concatenate([h, skip], 1), 8, 1), 2)
    logits = layers.linear(jnp.mean(h, (2, 3)), 8)
    return jnp.mean(ops.softmax_cross_entropy(logits, ops.label_smooth(jax.nn.one_hot(labels, 8))))


def transformer(ids, labels):
    h = layers.embedding(ids, 8, 16)
    h += layers.attention(layers.layer_norm(h), 2, causal=True)
    h += layers.linear(layers.linear(layers.rms_norm(h), 16, act="gelu"), 16)
    return jnp.mean(ops.softmax_cross_entropy(layers.linear(layers.layer_norm(h), 8), labels))


def plain(params, x):
    h = jax.nn.relu(jax.lax.conv(x, params["conv"], (1, 1), "SAME")).reshape(8, -1)
    h = h @ params["hidden"] + params["bias"]
    h = (h - h.mean(-1, keepdims=True)) * jax.lax.rsqrt(h.var(-1, keepdims=True) + 1e-9)
    return -jnp.mean(jax.nn.log_softmax(jnp.tanh(h) @ params["head"])[:, 0])


IDS = np.arange(16).reshape(2, 8) % 7
WEIGHTS = {"conv": random(2, 8, 3, 3), "hidden": random(8, 16), "bias": random(16), "head": random(16, 8)}
CASES = {
    "convolutional": (amp.model, convolutional, (random(2, 8, 4, 4), np.arange(2))),
    "transformer": (amp.model, transformer, (IDS, IDS + 1)),
    "plain": (amp.autocast, plain, (WEIGHTS, random(8, 8, 2, 2))),
}
every_case = pytest.mark.parametrize("case", CASES)
every_policy = pytest.mark.parametrize(("dtype", "level"), list(itertools.product(HALVES, ("O1", "O2"))))


@functools.cache
def rewritten(case, dtype, level):
    decorate, fn, args = CASES[case]
    return decorate(fn, dtype=dtype, level=level, fuse=False).graph(*args)


def loss_and_params(case, **options):
    decorate, fn, args = CASES[case]
    net = decorate(fn, fuse=False, **options)
    if decorate is amp.autocast:
        return lambda params: net(params, *args[1:]), args[0]
    params, state = jax.tree.map(lambda s: random(*s.shape) / 4, jax.eval_shape(net.init, KEY, *args))
    return lambda params: net.apply(params, state, *args)[0], params


def equations(jaxpr):
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def types(values):
    return [str(value.dtype) for value in values]


@every_case
@pytest.mark.parametrize("dtype", HALVES)
def test_o0_changes_nothing(case, dtype):
    graph = rewritten(case, dtype, "O0")
    assert all(node.decision is None and node.op != "cast" for node in graph.walk())
    assert dtype not in {name for node in graph.walk() for name in types(node.outputs)}


def test_o0_runs_the_functions_own_program():
    args = CASES["plain"][2]
    assert str(jax.make_jaxpr(amp.autocast(plain, level="O0"))(*args)) == str(jax.make_jaxpr(plain)(*args))


@every_case
@every_policy
def test_the_graph_is_valid_and_explained(case, dtype, level):
    graph, traced = rewritten(case, dtype, level), rewritten(case, dtype, "O0")
    verify(graph)
    assert (types(graph.inputs), types(graph.outputs)) == (types(traced.inputs), types(traced.outputs))
    for node in graph.walk():
        if any(value.castable for value in (*node.inputs, *node.outputs)):
            assert node.decision.reason
            assert node.decision[:2] == tuple(
                tuple(v.dtype for v in vs) for vs in (node.inputs, node.outputs)
            )
            assert node.origin.source.file == __file__
        if node.op in PRODUCTS:
            assert types(node.inputs[:2]) == [dtype, dtype]


@every_case
@every_policy
def test_no_cast_does_nothing(case, dtype, level):
    graph = rewritten(case, dtype, level)
    casts = {node.outputs[0]: node.inputs[0] for node in graph.nodes if node.op == "cast"}
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    assert casts
    for result, operand in casts.items():
        assert result in read
        assert result.dtype != operand.dtype
        assert operand not in casts
    widenings = Counter(operand for result, operand in casts.items() if result.dtype == np.float32)
    assert max(widenings.values(), default=1) == 1


@every_case
@every_policy
def test_a_second_pass_changes_nothing(case, dtype, level):
    graph = rewritten(case, dtype, level)
    assert str(rewrite(graph, amp.Policy(dtype=dtype, level=level, fuse=False)).after) == str(graph)


@every_policy
def test_decorating_twice_changes_nothing(dtype, level):
    cast = amp.autocast(dtype=dtype, level=level, fuse=False)

    def arithmetic(fn):
        program = jax.make_jaxpr(jax.value_and_grad(fn))(*CASES["plain"][2])
        steps = (eqn for eqn in equations(program) if not any(jaxprs_in_params(eqn.params)))
        found = [
            (eqn.primitive.name, types(var.aval for var in (*eqn.invars, *eqn.outvars))) for eqn in steps
        ]
        return [step for step in found if step[0] != "optimization_barrier"]

    assert arithmetic(cast(cast(plain))) == arithmetic(cast(plain)) != arithmetic(plain)


@every_policy
@pytest.mark.parametrize("allow", [(), NORMS], ids=["by default", "allowed"])
def test_norm_parameters_statistics_and_attributes_are_not_rounded(dtype, level, allow):
    def fn(x):
        x = layers.conv2d(x, 8, 1)
        for norm in NORMS:
            x = getattr(layers, norm)(x, *([2] if norm == "group_norm" else []), eps=1e-9)
        return layers.conv2d(x, 8, 1)

    graph = amp.model(fn, dtype=dtype, level=level, allow=allow, fuse=False).graph(random(2, 8, 2, 2))
    norms = [node for node in graph.nodes if node.op in NORMS]
    assert len(norms) == len(NORMS)
    for node in norms:
        assert node.attrs["eps"] == 1e-9
        assert not allow or node.inputs[0].dtype == dtype
        assert all(value in graph.inputs for value in node.inputs[1:])
        assert set(types((*node.inputs[1:], *node.outputs[1:]))) == {"float32"}


@every_policy
def test_scalar_constants_are_not_rounded(dtype, level):
    def fn(x, w):
        h = x @ w  # Exactly 0 and 1.
        return jax.lax.rsqrt(h + 1e-9), h * 1.0001, jnp.maximum(h, 1e-9), jnp.where(h > 0, h, -1e9), h @ w

    eye = np.eye(8, dtype=np.float32)
    got = jax.jit(amp.autocast(fn, dtype=dtype, level=level, fuse=False))(eye, eye)
    np.testing.assert_allclose(got, jax.jit(fn)(eye, eye), rtol=1e-6)


@pytest.mark.parametrize("dtype", HALVES)
def test_small_ops_accumulate_in_fp32_when_their_data_is_half(dtype):
    """Each input is exact in both halves, and each would overflow or cancel in half arithmetic."""
    cases = {
        "dot": (ops.dot, ([255, 254, 2], [255, -256, 1]), 3),
        "cross": (ops.cross, ([255, 254, 0], [256, 255, 0]), [0, 0, 1]),
        "instance_norm": (ops.instance_norm, ([[[32768, 33024] * 64]],), [[[-1, 1] * 64]]),
        "label_smooth": (ops.label_smooth, (np.eye(1, 70000),), 0.9 * np.eye(1, 70000) + 0.1 / 70000),
    }
    for name, (op, args, wanted) in cases.items():
        args = [np.asarray(arg, np.float32) for arg in args]
        fn = amp.autocast(op, dtype=dtype, allow=[name], fuse=False)
        (node,) = (node for node in fn.graph(*args).nodes if node.op == name)
        assert node.inputs[0].dtype == dtype
        np.testing.assert_array_equal(jax.jit(fn)(*args).astype(dtype), np.asarray(wanted, dtype), name)
        for eqn in equations(jax.make_jaxpr(fn)(*args)):
            if eqn.primitive.name in ("add", "sub", "mul", "div", "reduce_sum", "dot_general"):
                assert eqn.outvars[0].aval.dtype == np.float32, (name, eqn)


@every_case
@every_policy
def test_the_backward_products_are_half_too(case, dtype, level):
    loss, params = loss_and_params(case, dtype=dtype, level=level)

    def products(program):
        found = (eqn for eqn in equations(program) if eqn.primitive.name in PRODUCTS)
        return [types(var.aval for var in eqn.invars) for eqn in found]

    gradient = jax.make_jaxpr(jax.grad(loss))(params)
    forward = products(jax.make_jaxpr(loss)(params))
    # Each product gains two, except that the images get no gradient. A fused attention hides its own.
    assert len(products(gradient)) >= 3 * len(forward) - 1 > 7
    assert all(operands == [dtype, dtype] for operands in products(gradient))
    assert set(types(gradient.out_avals)) == {"float32"}


@functools.cache
def results(case, **options):
    loss, params = loss_and_params(case, **options)
    value, grads = jax.jit(jax.value_and_grad(loss))(params)
    return float(value), np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(grads)])


@pytest.mark.parametrize(
    ("case", "dtype", "level"),
    [("convolutional", "float16", "O2"), ("transformer", "bfloat16", "O2"), ("plain", "float16", "O1")],
)
def test_loss_and_gradients_stay_close_to_fp32(case, dtype, level):
    with jax.default_matmul_precision("highest"):
        wanted_loss, wanted = results(case, level="O0")
    loss, grads = results(case, dtype=dtype, level=level)
    eps = float(jnp.finfo(dtype).eps)
    assert loss == pytest.approx(wanted_loss, rel=eps)
    # About thirty roundings of at most eps / 2 lie on a path, and add up like a random walk.
    assert 0 < np.linalg.norm(grads - wanted) < 4 * eps * np.linalg.norm(wanted)


@pytest.mark.parametrize("dtype", HALVES)
def test_o2_stores_the_residual_stream_in_half_and_o1_does_not(dtype):
    for level, wanted in (("O1", "float32"), ("O2", dtype)):
        sums = [node for node in rewritten("transformer", dtype, level).nodes if node.op == "add"]
        assert types(node.outputs[0] for node in sums) == [wanted, wanted]


def regions(x):
    with layers.scope("body"):
        x = ops.softmax(layers.linear(layers.linear(x, 8, name="first"), 8, name="second"))
    with amp.full_precision():
        x = layers.linear(x, 8, name="exact")
    return layers.linear(layers.linear(x, 4, name="narrow"), 8, name="short")


@pytest.mark.parametrize(
    ("options", "half"),
    [
        ({}, "first second narrow"),
        ({"deny": ["linear"]}, ""),
        ({"deny": ["matmul"]}, ""),
        ({"deny": ["scope:body"]}, "narrow"),
        ({"deny": ["param:*/second/weight"]}, "first narrow"),
        ({"deny": ["product:0"]}, "second narrow"),
        ({"allow": ["scope:*"]}, "first second narrow short"),
        ({"allow": ["softmax"]}, "first second softmax narrow"),
        ({"allow": ["linear"], "deny": ["scope:first"]}, "second narrow short"),
        ({"allow": ["scope:first", "softmax"], "deny": ["scope:body"]}, "narrow"),
    ],
    ids=str,
)
def test_deny_beats_allow_which_beats_the_rules(options, half):
    nodes = amp.model(regions, fuse=False, **options).graph(random(2, 8)).nodes
    lowered = [n for n in nodes if n.op in ("linear", "softmax") and n.inputs[0].dtype == jnp.bfloat16]
    assert [n.origin.scope[-1] if n.op == "linear" else n.op for n in lowered] == half.split()


def test_a_reason_quotes_the_selector():
    policy = amp.Policy(deny=["scope:first"], reasons={"scope:first": "it overflowed"})
    first = next(n for n in amp.model(regions, policy=policy).graph(random(2, 8)).nodes if n.op == "linear")
    assert first.decision.reason == "deny='scope:first': it overflowed"


def test_a_glob_that_matches_nothing_warns_at_the_users_line():
    fn = amp.autocast(plain, deny=["param:haed"])
    with pytest.warns(UserWarning, match="'param:haed' matches nothing") as caught:
        jax.eval_shape(fn, *CASES["plain"][2])
    assert [warning.filename for warning in caught] == [__file__]


def test_the_tests_verify_every_pass(monkeypatch):
    def reversing(graph, _):
        return dataclasses.replace(graph, schedule=graph.nodes[::-1]), []

    monkeypatch.setattr(amp._passes, "PASSES", (*amp._passes.PASSES[:2], ("faulty", reversing)))
    with pytest.raises(ValueError, match="is scheduled before") as caught:
        amp.autocast(lambda x: jnp.tanh(x @ x)).graph(random(8, 8))
    assert "'faulty' pass" in caught.value.__notes__[0]


def test_a_ragged_product_can_have_an_fp32_result():
    def experts(w, x, sizes):
        return (jax.lax.ragged_dot(x, w, sizes) * x[0, 0] ** -2) @ w[0] / 300

    args = 300 * random(2, 16, 16), 300 * random(32, 16), np.array([10, 22])
    plain, mixed = (
        amp.autocast(experts, dtype="float16"),
        amp.autocast(experts, dtype="float16", wide=["product:0"]),
    )
    assert not np.isfinite(jax.jit(plain)(*args)).all()
    got, wanted = (jax.jit(fn)(*args) for fn in (mixed, experts))
    assert np.linalg.norm(got - wanted) < 5e-3 * np.linalg.norm(wanted)
    small = (random(2, 16, 16), 2 + random(32, 16), args[2])
    got, wanted = (jax.jit(jax.grad(lambda *a, f=f: jax.jit(f)(*a).sum()))(*small) for f in (mixed, experts))
    assert np.linalg.norm(got - wanted) < 5e-3 * np.linalg.norm(wanted)
