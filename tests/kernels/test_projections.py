"""Attention that computes its own projections, in one matmul."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from hopper import fused_nodes, stand_ins_expected
from jax import P
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding
from joint_forms import heads, joint_attention
from mixed import TOLERANCE, compiled, distance, normal, with_gradient
from sharded import collectives, mesh_of, on_the_cpu

import amp
from amp.graph import ops
from amp.graph._kernels import hopper, layer_norm
from amp.graph._kernels.attention import projection

pytestmark = [pytest.mark.kernels, stand_ins_expected]
WIDTH, HEADS, SIZE = 16, 2, 8


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(projection, "FEWEST_ROWS", 1)


@pytest.fixture
def four_devices(monkeypatch):
    """As on the CPU. Whether grouped queries join their keys depends on the count."""
    monkeypatch.setattr(jax, "device_count", lambda: 4)


def weights(batch=2, length=10, width=WIDTH, columns=HEADS * SIZE):
    matrices = {name: normal(i, width, columns, scale=width**-0.5) for i, name in enumerate("qkv")}
    biases = {f"{name} bias": normal(3 + i, columns) for i, name in enumerate("qkv")}
    return {"x": normal(7, batch, length, width), **matrices, **biases}


def dense(w, name, x=None):
    return (w["x"] if x is None else x) @ w[name] + w[f"{name} bias"]


def attend(q, k, v, size=SIZE):
    q, k, v = heads(size, q, k, v)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q / jnp.sqrt(float(size)), k)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def apart(w, size=SIZE):
    return attend(*(dense(w, name) for name in "qkv"), size)


def cut(name):
    def fn(w):
        joined = {
            "j": jnp.hstack([w[n] for n in "qkv"]),
            "j bias": jnp.hstack([w[f"{n} bias"] for n in "qkv"]),
        }
        return joint_attention(name, 1, 1, HEADS, SIZE)[0](dense(w | joined, "j"))

    return fn


def our_ops(w):
    return ops.attention(
        *heads(SIZE, *(ops.linear(w["x"], w[n], w[f"{n} bias"]) for n in "qkv")), causal=True
    )


def from_linen(w):
    def layer(name):
        return {"kernel": w[name].reshape(WIDTH, HEADS, SIZE), "bias": w[f"{name} bias"].reshape(HEADS, SIZE)}

    out = {"kernel": w["q"].reshape(HEADS, SIZE, WIDTH), "bias": w["q bias"]}
    params = {"query": layer("q"), "key": layer("k"), "value": layer("v"), "out": out}
    return nn.MultiHeadDotProductAttention(HEADS).apply({"params": params}, w["x"])


def from_equinox(w):
    biases = dict.fromkeys(("use_query_bias", "use_key_bias", "use_value_bias"), True)
    layer = eqx.nn.MultiheadAttention(HEADS, WIDTH, **biases, key=jax.random.key(0))
    for name, role in zip("qkv", ("query", "key", "value"), strict=True):
        own = (w[name].T, w[f"{name} bias"])
        layer = eqx.tree_at(
            lambda m, role=role: tuple(jax.tree.leaves(getattr(m, f"{role}_proj"))), layer, own
        )
    return jax.vmap(lambda x: layer(x, x, x))(w["x"])


def after_a_norm(w):
    return apart(w | {"x": jax.nn.standardize(w["x"]) * w["q bias"]})


def in_a_loop(w):
    layer = jax.checkpoint(lambda x, _: (x + apart(w | {"x": x}).reshape(x.shape), None))
    return jax.lax.scan(layer, w["x"], length=2)[0]


def large_key_bias(w):
    return apart(w | {"k bias": 1000 + w["k bias"]})


def capped(w):
    """Its softmax does not ignore the key's bias."""
    q, k, v = heads(SIZE, *(dense(w, name) for name in "qkv"))
    return jnp.einsum(
        "bhqk,bkhd->bqhd", jax.nn.softmax(3 * jnp.tanh(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 9)), v
    )


def grouped(w):
    joint = w["x"] @ jnp.hstack([w["q"], w["k"][:, :SIZE], w["v"][:, :SIZE]]) + jnp.tile(w["q bias"], 2)
    return ops.attention(*jnp.split(*heads(SIZE, joint), [HEADS, HEADS + 1], 2))


def also_read(w):
    q, k, v = (dense(w, name) for name in "qkv")
    return attend(q, k, v), k @ w["v"]


def saved(w):
    return jax.checkpoint(apart, policy=jax.checkpoint_policies.dots_saveable)(w)


# Each function, and which of the query, key and value the kernel projects.
FORMS = {
    **{fn.__name__: (fn, (0, 1, 2)) for fn in (apart, our_ops, from_linen, from_equinox, after_a_norm)},
    **{fn.__name__: (fn, (0, 1, 2)) for fn in (in_a_loop, large_key_bias, capped)},
    **{name: (cut(name), (0, 1, 2)) for name in ("split", "transposed and indexed", "by head")},
    "no biases": (lambda w: attend(*(w["x"] @ w[name] for name in "qkv")), (0, 1, 2)),
    "a constant": (lambda w: attend(w["x"] @ w["q"], w["x"] @ w["k"], w["x"] @ w["v"] + 1), (0, 1, 2)),
    "across": (lambda w: attend(dense(w, "q", w["x"][:, :4]), dense(w, "k"), dense(w, "v")), (1, 2)),
    "scaled values": (lambda w: attend(dense(w, "q"), dense(w, "k"), dense(w, "v") / 2), (0, 1)),
    "a bias for each token": (
        lambda w: attend(dense(w, "q"), w["x"] @ w["k"] + w["x"], dense(w, "v")),
        (0, 2),
    ),
    "another order of tokens": (
        lambda w: attend(dense(w, "q"), dense(w, "k")[:, ::-1], dense(w, "v")),
        (0, 2),
    ),
    **{fn.__name__: (fn, None) for fn in (grouped, also_read, saved)},
}


def projected(mixed, *args):
    (node,) = fused_nodes(mixed, "attention", *args)
    plan = node.fused.call.settings
    return plan.projection and plan.joint.members


def error(got, wanted):
    """The gradient of a key's bias is zero, so it is judged with the other gradients."""
    return distance(*([ravel_pytree(part)[0] for part in x] for x in (got, wanted)))


@pytest.mark.parametrize("name", FORMS)
@on_the_cpu()
def test_the_results_are_those_of_fp32(name, four_devices):
    fn, members = FORMS[name]
    mixed = amp.autocast(fn, device="H100", dtype="float16")
    assert projected(mixed, weights()) == members
    got, wanted = compiled(lambda w: (with_gradient(mixed)(w), with_gradient(fn)(w)))(weights())
    assert error(got, wanted) < TOLERANCE["float16"]


@pytest.mark.parametrize("name", FORMS)
def test_the_same_is_found_at_o2(name, four_devices):
    fn, members = FORMS[name]
    assert projected(amp.autocast(fn, device="H100", level="O2"), weights()) == members


@on_the_cpu()
def test_a_single_key_head_joins_its_queries_on_one_device(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    mixed, w = amp.autocast(grouped, device="H100", dtype="float16"), weights()
    assert projected(mixed, w) == (0, 1, 2)
    assert projected(amp.autocast(grouped, device="H100", level="O2"), w) == (0, 1, 2)
    got, wanted = compiled(lambda w: (with_gradient(mixed)(w), with_gradient(grouped)(w)))(w)
    assert error(got, wanted) < TOLERANCE["float16"]


@on_the_cpu()
def test_a_norm_before_it_gets_one_gradient(monkeypatch):
    monkeypatch.setattr(layer_norm, "FEWEST_ELEMENTS", 1)
    mixed, w = amp.autocast(after_a_norm, device="H100", dtype="float16"), weights(width=32, columns=32)
    (norm,) = fused_nodes(mixed, "layer-norm", w)
    assert len(norm.outputs) == 1
    got, wanted = compiled(lambda w: (with_gradient(mixed)(w), with_gradient(after_a_norm)(w)))(w)
    assert error(got, wanted) < TOLERANCE["float16"]


@pytest.mark.parametrize("options", [{"device": "A100"}, {"dtype": "float8"}, {"deny": ["add"]}], ids=str)
def test_the_projections_stay_apart(options):
    assert not projected(amp.autocast(apart, **{"device": "H100", **options}), weights())


@pytest.mark.parametrize(
    "way",
    [
        lambda fn: lambda w: jax.jvp(fn, (w,), (w,)),
        lambda fn: with_gradient(jax.grad(lambda w: jnp.sin(fn(w)).sum())),
        lambda fn: with_gradient(
            lambda w: jax.vmap(lambda x: fn(w | {"x": x}))(jnp.stack([w["x"], -w["x"]]))
        ),
    ],
    ids=["forward mode", "second order", "vmap"],
)
@on_the_cpu()
def test_under_a_transformation(way):
    got = compiled(way(amp.autocast(apart, device="H100", dtype="float16")))(weights())
    assert error(got, jax.jit(way(apart))(weights())) < TOLERANCE["float16"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_heads_that_are_split_among_devices_stay_there(kind):
    def gradient(fn):
        return jax.jit(jax.value_and_grad(lambda w: jnp.sin(fn(w)).sum()))

    mesh, wanted = mesh_of("tensor", kind), jax.device_get(gradient(apart)(weights()))
    specs = {3: P("data"), 2: P(None, "model"), 1: P("model")}
    given = {name: jax.device_put(x, NamedSharding(mesh, specs[x.ndim])) for name, x in weights().items()}
    with on_the_cpu(), jax.set_mesh(mesh):
        mixed = amp.autocast(apart, device="H100", dtype="float16")
        assert projected(mixed, given)
        program = gradient(mixed).lower(given).compile()
    assert error(jax.device_get(program(given)), wanted) < TOLERANCE["float16"]
    assert not any(
        collectives(program.as_text(), op) for op in ("all-gather", "all-to-all", "collective-permute")
    )


def test_it_lowers_for_cuda():
    traced = jax.jit(with_gradient(amp.autocast(apart, device="H100"))).trace(weights())
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 4


@pytest.mark.parametrize(("shape", "size"), [((2, 70, 16, 80), 40), ((1, 40, 16, 136), 136)])
def test_the_kernels_sum_the_biases_gradients(kernel_runs, shape, size):
    def fn(w):
        return apart(w, size)

    mixed, w = amp.autocast(fn, device="H100", dtype="float16"), weights(*shape)
    assert projected(mixed, w)
    (_, got), (_, wanted) = (jax.jit(with_gradient(f))(w) for f in (mixed, fn))
    for name in ("q bias", "v bias"):
        assert distance(got[name], wanted[name]) < TOLERANCE["float16"]


@pytest.mark.skipif(not hopper.runs_here(), reason="needs a Hopper GPU")
@pytest.mark.parametrize(
    ("shape", "size", "level"), [((16, 197, 768, 768), 64, "O2"), ((3, 701, 200, 120), 40, "O1")]
)
def test_on_the_gpu(shape, size, level):
    def fn(w):
        return apart(w, size)

    mixed, w = amp.autocast(fn, level=level), weights(*shape)
    assert projected(mixed, w)
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(with_gradient(fn))(w)
    assert error(jax.jit(with_gradient(mixed))(w), wanted) < TOLERANCE["bfloat16"]
