"""Rotary positions inside attention's projections."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import fused_nodes, rows, stand_ins_expected
from jax import P
from jax.sharding import AxisType, NamedSharding
from mixed import TOLERANCE, compiled, distance, normal, with_gradient
from sharded import collectives, mesh_of, on_the_cpu

import amp
from amp._passes.fusions import projections
from amp.graph import _compat
from amp.graph._kernels import hopper
from amp.graph._kernels.attention import projection
from amp.graph._text import is_float8

old_mosaic = pytest.mark.skipif("concatenate" in _compat.MOSAIC_LACKS, reason="needs JAX 0.11")
pytestmark = [pytest.mark.kernels, stand_ins_expected, old_mosaic]


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(projection, "FEWEST_ROWS", 1)
    monkeypatch.setattr(jax, "device_count", lambda: 1)


def weights(batch=2, length=12, width=32, key_heads=2, group=2, size=64, biased=False):
    heads = {"q": key_heads * group, "k": key_heads, "v": key_heads}
    found = {name: normal(i, width, heads[name], size, scale=width**-0.5) for i, name in enumerate("qkv")}
    found |= {f"{name} bias": normal(3 + i, heads[name], size) for i, name in enumerate("qkv") if biased}
    return found | {"x": normal(7, batch, length, width)}


def angles(x, positions=None):
    """[batch or 1, length, 1, size / 2]"""
    positions = jnp.arange(x.shape[1])[None] if positions is None else positions
    return positions[..., None, None] * 100.0 ** -jnp.linspace(0, 1, x.shape[-1] // 2)


def halves(x, at=None):
    (a, b), at = jnp.split(x, 2, -1), angles(x) if at is None else at
    return jnp.concatenate([a * jnp.cos(at) - b * jnp.sin(at), b * jnp.cos(at) + a * jnp.sin(at)], -1)


def rotate_half(x):
    at, half = jnp.concatenate([angles(x)] * 2, -1), x.shape[-1] // 2
    return x * jnp.cos(at) + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * jnp.sin(at)


def heads_first(x):
    at, y = jnp.tile(angles(x), 2).swapaxes(1, 2), x.swapaxes(1, 2)
    a, b = jnp.split(y, 2, -1)
    return (jnp.sin(at) * jnp.concatenate([-b, a], -1) + jnp.cos(at) * y).swapaxes(1, 2)


def interleaved(x):
    a, b, at = x[..., ::2], x[..., 1::2], angles(x)
    turned = a * jnp.cos(at) - b * jnp.sin(at), a * jnp.sin(at) + b * jnp.cos(at)
    return jnp.stack(turned, -1).reshape(x.shape)


def every_two(x):
    at = jnp.repeat(angles(x), 2, -1)
    return x * jnp.cos(at) + jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * jnp.sin(at)


def pairs_then_halves(x):
    return halves(x.reshape(*x.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(x.shape))


def stored_tables(x):
    at = np.outer(np.arange(2 * x.shape[1]), np.linspace(1, 0.01, x.shape[-1])).astype("f")[:, None]
    cos, sin = (jnp.asarray(f(at))[: x.shape[1]] for f in (np.cos, np.sin))
    return x * cos + jnp.roll(x, x.shape[-1] // 2, -1) * sin


def own_positions(x):
    return halves(x, angles(x, jnp.arange(x.shape[1]) % (5 + jnp.arange(len(x))[:, None])))


def partial(x):
    return jnp.concatenate([halves(x[..., :32]), x[..., 32:]], -1)


def by_head(x):
    return halves(x, angles(x) * (1 + jnp.arange(x.shape[2])[:, None]))


def three_terms(x):
    return rotate_half(x) + x[..., ::-1] / 2


def other_partners(x):
    return x * jnp.cos(jnp.tile(angles(x), 2)) + jnp.roll(x, 16, -1) * jnp.sin(jnp.tile(angles(x), 2))


def through_fp8(x):
    return halves(x.astype(jnp.float8_e4m3fn).astype(x.dtype))


def attention(of_query, of_key=None, of_value=lambda x: x):
    def fn(w):
        q, k, v = (jnp.einsum("blk,khd->blhd", w["x"], w[name]) for name in "qkv")
        if "q bias" in w:
            q, k, v = q + w["q bias"], k + w["k bias"], v + w["v bias"]
        return jax.nn.dot_product_attention(of_query(q), (of_key or of_query)(k), of_value(v), is_causal=True)

    return fn


def one_weight(w):
    joint = jnp.einsum("blk,khd->blhd", w["x"], jnp.concatenate([w[name] for name in "qkv"], 1))
    q, k, v = jnp.split(joint, [4, 6], 2)
    return jax.nn.dot_product_attention(halves(q), halves(k), v)


def keys_returned(w):
    q, k, v = (jnp.einsum("blk,khd->blhd", w["x"], w[name]) for name in "qkv")
    return jax.nn.dot_product_attention(halves(q), k := halves(k), v), k


def in_a_loop(w):
    def layer(x, _):
        return x + attention(rotate_half)(w | {"x": x})[:, :, 0, :32], None

    return jax.lax.scan(jax.checkpoint(layer), w["x"], length=2)[0]


SPELLINGS = (halves, rotate_half, heads_first, interleaved, every_two, pairs_then_halves)
FUSED = {
    **{fn.__name__: attention(fn) for fn in (*SPELLINGS, stored_tables, own_positions)},
    "two spellings": attention(halves, own_positions),
    "scaled": attention(lambda x: halves(x / 2) / 4, halves),
    "scaled up": attention(lambda x: halves(-1 * x) * 1.13),
    **{fn.__name__: fn for fn in (one_weight, in_a_loop)},
}
LEFT = {
    **{fn.__name__: attention(fn) for fn in (partial, by_head, three_terms, other_partners)},
    "two pairings": attention(halves, interleaved),
    "only the query": attention(halves, lambda x: x),
    "the value too": attention(halves, halves, halves),
    "after a norm": attention(lambda x: halves(jax.nn.standardize(x))),
    "a bias after it": attention(lambda x: halves(x) + jnp.linspace(0, 1, 64)),
    "keys_returned": keys_returned,
}


def is_fused(mixed, *args):
    plans = [node.fused.call.settings for node in fused_nodes(mixed, "attention", *args)]
    return all(plan.projection and plan.projection.rotary for plan in plans) and bool(plans)


def assert_agrees(fn, w, fused=True, way=with_gradient):
    mixed = amp.autocast(fn, device="H100", dtype="float16")
    assert is_fused(mixed, w) == fused
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(way(fn))(w)
    assert distance(compiled(way(mixed))(w), wanted) < TOLERANCE["float16"]


@pytest.mark.parametrize("name", [*FUSED, *LEFT])
@on_the_cpu()
def test_the_results_are_those_of_fp32(name):
    assert_agrees((FUSED | LEFT)[name], weights(), name in FUSED)


@pytest.mark.parametrize("name", FUSED)
def test_the_same_is_found_at_o2(name):
    assert is_fused(amp.autocast(FUSED[name], device="H100", level="O2"), weights(size=128))


@pytest.mark.parametrize("fn", SPELLINGS)
@on_the_cpu()
def test_wide_heads_with_biases(fn):
    assert_agrees(attention(fn), weights(group=1, size=128, biased=True))


@pytest.mark.parametrize(("devices", "members"), [(2, (0, 1, 2)), (4, (1, 2))])
@on_the_cpu()
def test_grouped_queries_join_if_the_devices_can_share_out_the_key_heads(monkeypatch, devices, members):
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    fn, w = attention(lambda x: x), weights(group=3, size=24, biased=True)
    mixed = amp.autocast(fn, device="H100", dtype="float16")
    assert fused_nodes(mixed, "attention", w)[0].fused.call.settings.joint.members == members
    got, wanted = compiled(lambda w: (with_gradient(mixed)(w), with_gradient(fn)(w)))(w)
    del got[1]["k bias"], wanted[1]["k bias"]  # It is zero.
    assert distance(got, wanted) < TOLERANCE["float16"]


@pytest.mark.parametrize(
    ("fn", "size", "options"),
    [
        (halves, 48, {}),
        (through_fp8, 64, {}),
        (halves, 64, {"deny": ["sub"]}),
        (halves, 64, {"device": "A100"}),
    ],
)
def test_it_stays_outside(fn, size, options):
    assert not is_fused(amp.autocast(attention(fn), **{"device": "H100", **options}), weights(size=size))


@on_the_cpu()
def test_large_tables_that_a_later_factor_undoes_do_not_overflow():
    def magnified(x):
        cos, sin = (1e5 * f(jnp.tile(angles(x), 2)) for f in (jnp.cos, jnp.sin))
        return (x * cos + jnp.roll(x, 32, -1) * sin) / 1e5

    assert_agrees(attention(magnified, halves), weights())


@on_the_cpu()
def test_learned_angles_get_their_gradient():
    def fn(w):
        return attention(functools.partial(halves, at=w["angles"]))(w)

    assert_agrees(fn, weights(biased=True) | {"angles": normal(8, 12, 1, 32)})


@pytest.mark.parametrize(
    "way",
    [
        lambda fn: lambda w: jax.jvp(fn, (w,), (w,)),
        lambda fn: with_gradient(jax.grad(lambda w: jnp.sin(fn(w)).sum())),
        lambda fn: with_gradient(lambda w: jax.vmap(lambda x: fn(w | {"x": x}))(w["x"][:, None])),
    ],
    ids=["forward mode", "second order", "vmap"],
)
@on_the_cpu()
def test_under_a_transformation(way):
    assert_agrees(attention(halves), weights(), way=way)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_heads_that_are_split_among_devices_stay_there(kind):
    def gradient(fn):
        return jax.jit(jax.value_and_grad(lambda w: jnp.sin(fn(w)).sum()))

    fn, mesh = attention(own_positions), mesh_of("tensor", kind)
    w = weights(key_heads=mesh.size)
    wanted, specs = jax.device_get(gradient(fn)(w)), dict.fromkeys("qkv", P(None, "model")) | {"x": P("data")}
    given = {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in w.items()}
    with on_the_cpu(), jax.set_mesh(mesh):
        mixed = amp.autocast(fn, device="H100", dtype="float16")
        assert is_fused(mixed, given)
        program = gradient(mixed).lower(given).compile()
    assert distance(jax.device_get(program(given)), wanted) < TOLERANCE["float16"]
    assert not any(collectives(program.as_text(), op) for op in ("all-gather", "all-to-all"))


@pytest.mark.parametrize(("size", "length", "kernels"), [(64, 128, 4), (256, 70, 5)])
def test_it_lowers_for_cuda(size, length, kernels):
    mixed = amp.autocast(attention(own_positions), device="H100")
    traced = jax.jit(with_gradient(mixed)).trace(weights(length=length, size=size, biased=True))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == kernels


@pytest.mark.parametrize(("length", "size", "group"), [(64, 64, 3), (70, 128, 1)])
def test_the_kernels_agree_with_fp32(kernel_runs, length, size, group):
    w = weights(length=length, key_heads=1, group=group, size=size, biased=group == 1)
    assert_agrees(attention(halves, own_positions), w)


@pytest.mark.parametrize("biased", [False, True])
def test_in_fp8_it_rounds_what_the_projections_alone_would(kernel_runs, monkeypatch, biased):
    monkeypatch.setattr(projections, "FEWEST_ROWS", 1)
    fn, w = attention(halves, own_positions), weights(length=64, width=256, biased=biased)
    options = {"device": "H100", "dtype": "float8", "float8_min_size": 128, "level": "O2"}
    mixed = amp.autocast(fn, **options)
    assert is_fused(mixed, w) and [made for made, _ in rows(mixed, "float8", w)] == [True] * 3
    got = jax.jit(with_gradient(mixed))(w)
    assert sum(is_float8(node) for node in mixed.graph(w).walk()) == 3
    assert not is_fused(amp.autocast(fn, **options, unfused=["float8-projections"]), w)

    monkeypatch.setattr(projection, "FEWEST_ROWS", 2**30)
    apart = amp.autocast(fn, **options)
    assert rows(apart, "float8-projections", w)[0][0] and not is_fused(apart, w)
    # A gradient that differs in its last bit of bf16 may get another E5M2 number, so compare their errors.
    others = (jax.tree.leaves(jax.jit(with_gradient(f))(w)) for f in (apart, fn))
    for ours, theirs, exact in zip(jax.tree.leaves(got), *others, strict=True):
        assert distance(ours, exact) == pytest.approx(distance(theirs, exact), rel=0.2)


def test_in_fp8_only_training_writes_transposed_copies(monkeypatch):
    monkeypatch.setattr(projections, "FEWEST_ROWS", 1)
    mixed = amp.autocast(attention(halves), device="H100", dtype="float8", float8_min_size=128)
    for fn, kernels in ((mixed, 2), (with_gradient(mixed), 7)):
        lowered = jax.jit(fn).trace(weights(length=64, width=256)).lower(lowering_platforms=("cuda",))
        assert lowered.as_text().count("custom_call @mosaic_gpu") == kernels


@pytest.mark.skipif(not hopper.runs_here(), reason="needs a Hopper GPU")
@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (rotate_half, (3, 704, 512, 3, 4, 64)),
        (own_positions, (5, 197, 200, 2, 1, 128, True)),
        (interleaved, (2, 320, 256, 1, 2, 256, True)),
        (own_positions, (3, 192, 256, 2, 3, 192)),
    ],
)
def test_on_the_gpu(fn, shape):
    assert_agrees(attention(fn), weights(*shape))
