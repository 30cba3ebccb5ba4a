"""What must hold for any program, tried on seeded random ones."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expect import same_bits
from jax import lax
from mixed import TOLERANCE, compiled, distance, normal, with_gradient

import amp
from amp._passes import rewrite
from amp.graph import lower, ops, verify

SEEDS = range(int(os.environ.get("AMP_PROPERTY_SEEDS", "4")))
ROWS, WIDTH, WEIGHTS = 12, 16, 3


@jax.custom_vjp
def damped(w, a):
    return a @ w


damped.defvjp(lambda w, a: (a @ w, (w, a)), lambda kept, g: (kept[1].T @ g / 2, g @ kept[0].T / 2))


@jax.custom_jvp
def straight_through(w, a):
    return jnp.tanh(a @ w)


straight_through.defjvp(lambda p, t: (straight_through(*p), p[1] @ t[0] + t[1] @ p[0]))

MASK = np.tri(ROWS, dtype=bool)
# Each step maps a weight and two activations to an activation of the same shape and about the same size.
# All are smooth: at a kink, one rounding can change a gradient by any amount.
PRODUCTS = [
    lambda w, a, b: a @ w,
    lambda w, a, b: a @ w + w[0],
    lambda w, a, b: jnp.einsum("oi,ni->no", w, a),
    lambda w, a, b: jnp.concatenate([a[:, :8], b[:, 8:]], 1) @ w,
    lambda w, a, b: lax.conv(a.T[None], jnp.stack([w, w.T], -1), (1,), "SAME")[0].T / 1.5,
    lambda w, a, b: jax.nn.softmax(jnp.where(MASK, a @ b.T / WIDTH, -1e9)) @ b,
    lambda w, a, b: ops.linear(a, w, w[1]),
    lambda w, a, b: damped(w, a),
    lambda w, a, b: straight_through(w, a),
]
OTHERS = [
    lambda w, a, b: 0.6 * a + 0.8 * b,
    lambda w, a, b: a * jax.nn.sigmoid(b),
    lambda w, a, b: jnp.tanh(a),
    lambda w, a, b: jax.nn.gelu(a),
    lambda w, a, b: jax.nn.softplus(a) - 0.5,
    lambda w, a, b: jax.nn.relu(a) - jax.nn.relu(-a) + 0 * b,
    lambda w, a, b: jax.nn.standardize(a),
    lambda w, a, b: jax.nn.log_softmax(a) + 3,
    lambda w, a, b: a / jnp.sqrt(1 + b * b),
    lambda w, a, b: jnp.cumsum(a, 0) / 3,
    lambda w, a, b: jnp.where(MASK[:, :1] & MASK[::-1, 5:6], a, b),
    lambda w, a, b: jnp.pad(a[1:], ((0, 1), (0, 0)))[::-1],
    lambda w, a, b: a.T.reshape(a.shape),
    lambda w, a, b: a[jnp.arange(ROWS) // 2],
    lambda w, a, b: a.at[2].add(b[3]),
    lambda w, a, b: a + jnp.broadcast_to(b[:1], a.shape) / 2,
    lambda w, a, b: a + jax.random.normal(jax.random.key(0), a.shape) / 4,
    lambda w, a, b: a + lax.stop_gradient(b) / 2,
]


def random_body(rng, depth):
    """A step that runs a random block inside a random higher-order primitive."""
    block, other = (random_block(rng, depth, 2) for _ in range(2))

    def scan(ws, a, b):
        last, each = lax.scan(lambda h, w: ((h + block(ws + w / 8, h, b)) / 2, h), a, ws[:2])
        return last + each[1] / 2

    def while_loop(ws, a, b):  # Reverse mode cannot enter one.
        ws, start, b = lax.stop_gradient((ws, a, b))
        _, h = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, block(ws, s[1], b)), (0, start))
        return a + h / 2

    index = rng.randrange(2)
    return rng.choice(
        [
            scan,
            while_loop,
            lambda ws, a, b: lax.switch(jnp.asarray(index), [block, other], ws, a, b),
            jax.jit(block),
            jax.checkpoint(block),
            jax.checkpoint(block, policy=jax.checkpoint_policies.dots_saveable),
            lambda ws, a, b: jax.vmap(block, (None, 0, None))(ws, jnp.stack([a, b]), b).mean(0),
            amp.full_precision()(block),
        ]
    )


def random_block(rng, depth, length):
    def plain(choices):
        step, index = rng.choice(choices), rng.randrange(WEIGHTS)
        return lambda ws, a, b: step(ws[index], a, b)

    steps = [plain(PRODUCTS), *(plain(rng.choice([PRODUCTS, OTHERS, OTHERS])) for _ in range(length - 1))]
    if depth:
        steps += [random_body(rng, rng.randrange(depth)) for _ in range(length // 2)]
    rng.shuffle(steps)
    partners = [rng.randrange(i + 2) for i in range(len(steps))]

    def block(ws, a, b):
        values = [b, a]
        for step, partner in zip(steps, partners, strict=True):
            values.append(step(ws, values[-1], values[partner]))
        return values[-1]

    return block


def structure(graph):
    return [(node.op, [value.aval for value in (*node.inputs, *node.outputs)]) for node in graph.walk()]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed):
    rng = random.Random(seed)
    block = random_block(rng, depth=2, length=4)
    dtype, level = ("float16", "bfloat16")[seed % 2], ("O1", "O1", "O2")[seed % 3]

    def program(ws, a, b):
        result = block(ws, a, b)
        return result, jnp.mean(jnp.square(result @ ws[0]))

    def run(fn):
        return compiled(with_gradient(fn))(*args)

    args = normal(seed, WEIGHTS, WIDTH, WIDTH, scale=0.25), *normal(seed + 1, 2, ROWS, WIDTH)
    mixed = amp.autocast(program, dtype=dtype, level=level)
    graph, untouched = mixed.graph(*args), amp.autocast(program, level="O0").graph(*args)

    verify(graph)
    assert [value.aval for value in graph.outputs] == [value.aval for value in untouched.outputs]
    assert any(node.op == "dot_general" and node.inputs[0].dtype == dtype for node in graph.walk())
    assert structure(rewrite(graph, mixed.policy).after) == structure(graph)

    wanted = run(program)
    assert distance(run(mixed), wanted) < TOLERANCE[dtype]

    # Only the CPU repeats its sums bit for bit.
    with jax.default_device(jax.devices("cpu")[0]):
        assert same_bits(compiled(lower(untouched))(*args), list(compiled(program)(*args)))
        assert jax.jit(amp.autocast(program, level="O0")).trace(*args).jaxpr.pretty_print() == (
            jax.jit(program).trace(*args).jaxpr.pretty_print()
        )
