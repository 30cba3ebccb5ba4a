"""The builder, the verifier, the text form, and the way from JAX to the IR and back."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expect import explained

from amp.graph import GraphBuilder, lower, ops, record, verify
from amp.graph._ir import Region

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8)
W = np.cos(np.arange(64, dtype=np.float32)).reshape(8, 8)


def graph_of(fn, *args):
    builder = GraphBuilder()
    return builder.build(*record(builder, fn, *map(builder.input, args)))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))

FUNCTIONS = {
    "primitives": lambda x, w: jnp.tanh(x @ w) * 2 + W[0],
    "ops": lambda x, w: ops.layer_norm(ops.gelu(ops.linear(x, w, w[0])), w[1]),
    "vmap of an op": lambda x, w: jax.vmap(lambda row: ops.softmax(ops.linear(row, w), axis=0))(x),
    "grad of an op": lambda x, w: jax.grad(lambda x: jnp.sum(ops.softmax(x) * w[:3]))(x),
    "scan": lambda x, w: jax.lax.scan(lambda h, row: (jnp.tanh(h @ w + row), h), w[0], x)[1],
    "cond": lambda x, w: jax.lax.cond(x[0, 0] < 0, lambda: x @ w, lambda: x),
    "checkpoint": jax.checkpoint(lambda x, w: jax.nn.relu(x @ w)),
    "custom rule": lambda x, w: reversed_gradient(x) @ w,
    "several results": lambda x, w: jax.lax.top_k(x @ w, 2)[0],
}


@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_lowering_a_recorded_function_gives_its_values_and_gradients(fn):
    graph = graph_of(fn, X, W)
    verify(graph)

    def with_gradients(f):
        y, pullback = jax.vjp(f, X, W)
        return y, *pullback(jnp.cos(y))

    got, wanted = jax.jit(lambda: (with_gradients(lambda *a: lower(graph)(*a)[0]), with_gradients(fn)))()
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)
        assert np.any(b)


def test_an_op_is_one_node_with_its_attributes_scope_and_line():
    def fn(x):
        with jax.named_scope("block"):
            return ops.instance_norm(x, eps=1e-7)

    (node,) = graph_of(fn, X[None]).nodes
    assert (node.op, node.attrs["eps"], node.origin.scope) == ("instance_norm", 1e-7, ("block",))
    assert node.origin.source == (__file__, fn.__code__.co_firstlineno + 2)


def test_graphs_are_immutable():
    builder = GraphBuilder()
    (y,) = record(builder, jnp.exp, builder.input(X))
    graph = builder.build(y)
    record(builder, jnp.exp, y)
    assert len(graph.nodes) == 1
    for part, field in ((graph, "nodes"), (graph.nodes[0], "op"), (y, "aval")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, field, None)


def test_a_cast_is_a_node_unless_it_does_nothing():
    builder = GraphBuilder()
    x = builder.input(jax.ShapeDtypeStruct((2,), jnp.float32))
    assert builder.cast(x, "float32") is x
    graph = builder.build(builder.cast(x, "float16"))
    verify(graph)
    assert [node.op for node in graph.nodes] == ["cast"]
    assert lower(graph)(jnp.array([1 + 2**-12, 1e5]))[0].tolist() == [1, np.inf]


def test_a_broadcasting_cast_sums_its_gradient_in_fp32():
    builder = GraphBuilder()
    graph = builder.build(builder.cast(builder.input(X[0, :1]), "bfloat16", shape=(1001,)))
    assert jax.grad(lambda x: lower(graph)(x)[0].sum(dtype=jnp.float32))(X[0, :1]) == 1001


def test_the_text_form():
    builder = GraphBuilder()
    x = builder.input(X, "x")
    w = builder.input(W, "dense/weight", initializer="ones()")
    half = builder.cast(x, "bfloat16", reason="a reason")
    outputs = record(builder, lambda x, w: (ops.softmax(x), jax.lax.map(lambda r: r * 0.5, w)), half, w)
    text = re.sub(r"test_ir.py:\d+", "LINE", str(builder.build(*outputs)))
    assert re.sub(r"(scan\(%1\)).*length=8.*#", r"\1  #", text).splitlines() == [
        "%0: f32[3,8] = input x",
        "%1: f32[8,8] = param dense/weight init=ones()",
        "%2: bf16[3,8] = cast(%0)  # a reason",
        "%3: bf16[3,8] = softmax(%2) axis=1  # LINE",
        "%4: f32[8,8] = scan(%1)  # LINE",
        "  body:",
        "    %5: f32[8] = input",
        "    %6: f32[8] = mul(%5, 0.5:f32)  # LINE",
        "    return %6",
        "return %3, %4",
    ]


def test_the_text_form_holds_no_address_and_no_control_character():
    assert all("0x" not in str(graph_of(fn, X, W)) for fn in FUNCTIONS.values())
    builder = GraphBuilder()
    x = builder.input(X, "two\nlines")
    lines = str(builder.build(*record(builder, jax.named_scope("\x1b[31m")(lambda x: -x), x))).splitlines()
    assert len(lines) == 3
    assert lines[0].endswith(r"input two\nlines")
    assert r"# \x1b[31m" in lines[1]


def test_the_verifier_names_the_faulty_node_and_its_line():
    graph = graph_of(lambda x, w: jnp.exp(x @ w), X, W)
    product, exp = graph.nodes
    x, w = graph.inputs
    half = dataclasses.replace(exp.outputs[0], aval=exp.outputs[0].aval_as(jnp.float16))
    faults = {
        "exp reads a value that no earlier node": (exp, product),
        "exp assigns a value for the second time": (product, exp, exp),
        "dot_general rejects its operands": (dataclasses.replace(product, inputs=(w, x)), exp),
        "exp declares f16[3,8] but computes f32[3,8]": (product, dataclasses.replace(exp, outputs=(half,))),
    }
    for cause, nodes in faults.items():
        with explained(ValueError, cause, "jnp.exp(x @ w)", "record"):
            verify(dataclasses.replace(graph, nodes=nodes, outputs=nodes[-1].outputs))
    with explained(ValueError, "an output is never defined", "verify(", "this graph's values"):
        verify(dataclasses.replace(graph, nodes=(product,)))


def test_the_verifier_checks_the_schedule():
    def fn(x, w):
        jax.debug.print("first")
        jax.debug.print("second")
        return jnp.exp(x @ w)

    graph = graph_of(fn, X, W)
    first, second, product, exp = graph.nodes
    verify(dataclasses.replace(graph, schedule=(product, first, Region((exp,), False), second)))
    for cause, schedule in {
        "exp is scheduled before a value that it reads": graph.nodes[::-1],
        "exp is missing from the schedule": graph.nodes[:-1],
        "dot_general is scheduled twice": (first, second, product, Region((product, exp), False)),
        "exp is scheduled, but is not a node": (first, second, product, dataclasses.replace(exp)),
        "is scheduled before the earlier effect": (second, first, product, exp),
    }.items():
        with pytest.raises(ValueError, match=cause):
            verify(dataclasses.replace(graph, schedule=schedule))


def test_the_verifier_enters_bodies():
    graph = graph_of(lambda x: jax.lax.map(lambda row: -row, x), X)
    (scan,) = graph.nodes
    (body,) = scan.bodies
    (neg,) = body.nodes
    wrong = dataclasses.replace(neg.outputs[0], aval=neg.outputs[0].aval_as(jnp.float16))
    for cause, node in {
        "neg reads a value": dataclasses.replace(neg, inputs=graph.inputs),
        "neg declares f16": dataclasses.replace(neg, outputs=(wrong,)),
    }.items():
        faulty = dataclasses.replace(body, nodes=(node,), outputs=node.outputs)
        with pytest.raises(ValueError, match=cause):
            verify(dataclasses.replace(graph, nodes=(dataclasses.replace(scan, bodies=(faulty,)),)))


def test_the_verifier_names_an_op_whose_operand_has_the_wrong_shape():
    graph = graph_of(lambda x, w: ops.layer_norm(x, w[0]), X, W)
    *before, norm = graph.nodes
    faulty = dataclasses.replace(norm, inputs=graph.inputs)
    with pytest.raises(ValueError, match="Invalid graph: layer_norm"):
        verify(dataclasses.replace(graph, nodes=(*before, faulty)))


def test_a_value_from_another_builder_is_refused():
    stranger = GraphBuilder().input(X)
    builder = GraphBuilder()
    graph = builder.build(*record(builder, lambda x: jnp.exp(x), stranger))
    with explained(ValueError, "exp reads a value", "jnp.exp(x)", "record"):
        verify(graph)
