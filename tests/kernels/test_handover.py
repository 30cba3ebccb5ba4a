"""A gate's kernel that rounds the next gate's weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import autocast, fused_nodes, on_hopper, rows, stand_ins_expected, uncentred
from mixed import TOLERANCE, compiled, distance, normal
from sharded import on_the_cpu

from amp._passes import handover as planning
from amp.graph._kernels import handover, stacks
from amp.graph._kernels.products import PRODUCTS, Epilogue, product

pytestmark = [pytest.mark.kernels, stand_ins_expected]


@pytest.fixture
def any_size(monkeypatch, one_device, any_mlp):
    monkeypatch.setattr(planning, "FEWEST_ROWS", 0)
    monkeypatch.setattr(planning, "FEWEST_FEATURES", 0)


def assert_rounds_as_xla(count, inner, columns, later, transposed):
    x, *pair = (
        jnp.asarray(normal(i, *shape), jnp.bfloat16)
        for i, shape in enumerate([(count, inner), (inner, columns), (inner, columns)])
    )
    stack, epilogue = stacks.stacked(pair, 1, woven=True), Epilogue(PRODUCTS)
    first = later[1::-1] if transposed else later[:2]
    masters = [normal(3 + i, *shape) for i, shape in enumerate([first, first, later[1:]])]
    masters[0][0, :4] = np.nan, -np.inf, 3.4e38, 1 + 2.0**-8
    got = handover.product_and_rounded(x, stack, epilogue, {}, masters, (False, transposed))
    rounded = handover.rounded(list(map(jnp.asarray, masters)), x.dtype, transposed=transposed)
    for a, b in zip(got, product(x, [stack], epilogue, {}) + rounded, strict=True):
        np.testing.assert_array_equal(np.float32(a), np.float32(b))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("count", "columns", "later"), [(40, 64, (192, 128, 64)), (300, 192, (64, 64, 128))])
def test_it_rounds_every_piece_whether_tiles_or_pieces_are_more(
    count, columns, later, transposed, kernel_runs
):
    assert_rounds_as_xla(count, 64, columns, later, transposed)


@on_hopper
@pytest.mark.parametrize("transposed", [False, True])
def test_it_rounds_large_weights(transposed):
    assert_rounds_as_xla(4100, 1536, 4160, (2112, 2880, 1600), transposed)


LINEAR = {
    "in, out": (False, lambda x, w: x @ w),
    "transposed": (True, lambda x, w: x @ w.T),
    "out, in": (True, lambda x, w: jnp.einsum("...i,oi->...o", x, w)),
    "transposed back": (False, lambda x, w: jnp.einsum("...i,oi->...o", x, w.T)),
}


def network(name="in, out", width=64, hidden=(128, 192, 128), make=normal):
    turned, linear = LINEAR[name]

    def fn(layers, x):
        for gate, up, down in layers:
            x = x + linear(jax.nn.silu(linear(x, gate)) * linear(x, up), down)
        return x

    def weight(seed, ins, outs):
        return make(seed, *((outs, ins) if turned else (ins, outs)), scale=ins**-0.5)

    sides = ([(width, n), (width, n), (n, width)] for n in hidden)
    return fn, [[weight(3 * i + j, *each) for j, each in enumerate(layer)] for i, layer in enumerate(sides)]


def shape_only(_, *shape, scale=1):
    return jax.ShapeDtypeStruct(shape, "f")


def gradient(fn):
    return jax.value_and_grad(lambda *args: jnp.sum(jnp.square(fn(*args))), (0, 1))


def handed(fn, *args):
    return [made for made, _ in rows(fn, "handover", *args)]


def assert_agrees(fn, transform, *args, dtype="float16"):
    with on_the_cpu():
        wanted = jax.jit(transform(fn))(*args)
    got = compiled(transform(uncentred(fn, dtype=dtype)))(*args)
    assert max(jax.tree.leaves(jax.tree.map(distance, got, wanted))) < TOLERANCE[dtype]


X = normal(20, 2, 20, 64)


@pytest.mark.parametrize("name", LINEAR)
def test_a_network_agrees_with_fp32(name, kernel_runs, any_size):
    fn, layers = network(name)
    assert handed(uncentred(fn), layers, X) == [True, True]
    assert_agrees(fn, gradient, layers, X)


@on_hopper
@pytest.mark.parametrize("name", ["in, out", "transposed"])
def test_a_large_network_agrees_with_fp32(name):
    (fn, layers), x = network(name, 1536, (1152, 1088)), normal(20, 4, 1026, 1536)
    assert handed(uncentred(fn), layers, x) == [True]
    assert_agrees(fn, gradient, layers, x, dtype="bfloat16")


def of_one_layer(number):
    return lambda fn: (
        lambda w, x: gradient(lambda own, x: fn([*w[:number], own, *w[number + 1 :]], x))(w[number], x)
    )


def ensemble(fn):
    return lambda w, x: jax.vmap(gradient(fn), (0, None))(jax.tree.map(lambda a: jnp.stack([a, -a]), w), x)


def second_order(fn):
    return jax.grad(lambda w, x: jnp.sum(jnp.square(gradient(fn)(w, x)[1][1])) / 1000)


TRANSFORMS = {
    "no gradient": lambda fn: fn,
    "only the first layer learns": of_one_layer(0),
    "only the last": of_one_layer(2),
    "for each example": lambda fn: jax.vmap(gradient(fn), (None, 0)),
    "of a vmap": lambda fn: gradient(jax.vmap(fn, (None, 0))),
    "an ensemble": ensemble,
    "checkpoint": lambda fn: gradient(jax.checkpoint(fn)),
    "scan": lambda fn: gradient(lambda w, x: jax.lax.map(functools.partial(fn, w), x)),
    "forward mode": lambda fn: lambda *args: jax.jvp(fn, args, args),
    "second order": second_order,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_composes(name, any_size):
    fn, layers = network("transposed")
    assert_agrees(fn, TRANSFORMS[name], layers, X)


def test_under_vmap_no_weight_is_copied_for_each_example(any_size):
    (fn, layers), x = network(), normal(20, 7, 20, 64)
    mapped = jax.vmap(uncentred(fn), (None, 0))
    forward = jax.jit(lambda *args: jax.vjp(mapped, *args)[0])
    with on_the_cpu():
        text = forward.lower(layers, x).compile().as_text()
    assert "192,64]" in text and "[7,192,64]" not in text


def test_the_next_gate_reads_what_is_handed_over_and_not_its_own_casts(any_size):
    fn, layers = network(hidden=(128, 128))
    mixed = uncentred(fn, dtype="float16")
    first, second = fused_nodes(mixed, "mlp", layers, X)
    assert (len(first.outputs), len(second.outputs)) == (3, 1)
    with on_the_cpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(handover, "rounded", lambda *a, f=handover.rounded, **k: [0 * w for w in f(*a, **k)])
        got, wanted = (jax.jit(gradient(f))(w, X)[0] for f, w in ((mixed, layers), (fn, layers[:1])))
    assert distance(got, wanted) < TOLERANCE["float16"]


@pytest.mark.parametrize(
    ("count", "width", "hidden", "gives"),
    [
        (4096, 2048, (8192, 8192), True),
        (8192, 3072, (4096, 8192), True),
        (4096, 2048, (4096, 8192), False),
        (2048, 2048, (8192, 8192), False),
        (8192, 1024, (4096, 4096), False),
        (8192, 4096, (8192, 8192), False),
        (8192, 2048, (8192, 8200), False),
    ],
)
def test_only_a_gate_that_waits_long_enough_rounds(count, width, hidden, gives, one_device):
    fn, layers = network(width=width, hidden=hidden, make=shape_only)
    assert any(handed(uncentred(fn), layers, shape_only(0, count, width))) == gives


@pytest.mark.parametrize(
    "given",
    [
        lambda w: [w[0], w[0]],
        lambda w: [w[0], [2 * w[1][0], *w[1][1:]]],
        lambda w: [w[0], [*w[1][:2], w[2][2][:128]]],
        lambda w: [w[0], [w[1][0], w[1][2].T, w[1][1].T]],
    ],
)
def test_shared_computed_sliced_and_unevenly_transposed_weights_are_left_to_xla(given, any_size):
    fn, layers = network(hidden=(128, 128, 192))
    assert handed(uncentred(lambda w, x: fn(given(w), x)), layers, X) == [False]


def test_nothing_is_handed_over_among_several_devices(any_size, monkeypatch):
    monkeypatch.setattr(planning, "most_devices", lambda _: 2)
    fn, layers = network()
    assert handed(uncentred(fn), layers, X) == []


def test_a_gate_of_another_dtype_hands_nothing_over(any_size):
    fn, (first, second) = network(hidden=(128, 128))

    def both(joint, down, second, x):
        gate, up = jnp.split(x.astype(joint.dtype) @ joint, 2, -1)
        return fn([second], x + (jax.nn.silu(gate) * up) @ down)

    stored = (jnp.asarray(w, jnp.bfloat16) for w in (np.hstack(first[:2]), first[2]))
    found = rows(uncentred(both, dtype="float16"), "handover", *stored, second, X)
    assert found == [(False, "the gate before it has another dtype")]


def test_a_gate_hands_over_only_to_one_that_depends_on_it(any_size):
    fn, layers = network(hidden=(128,) * 3)
    assert handed(uncentred(lambda w, x: [fn([layer], x) for layer in w]), layers, X) == []
    forked = uncentred(lambda w, x: [fn([w[1]], h := fn(w[:1], x)), fn([w[2]], h)])
    assert handed(forked, layers, X) == [True, False]


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_the_backward_pass_keeps_no_more_than_a_half_copy_of_the_second_weights(wrap, any_size):
    fn, layers = network()

    def kept(**options):
        mixed = wrap(autocast(fn, **options))
        with on_the_cpu():
            arguments = jax.device_put((layers, X))
            arrays = jax.tree.leaves(jax.vjp(mixed, *arguments)[1])
        return sum(x.nbytes for x in arrays if x.ndim)

    assert handed(autocast(fn, unfused=["handover"]), layers, X) == [False, False]
    assert kept() - kept(unfused=["handover"]) == sum(2 * down.size for *_, down in layers[1:])
