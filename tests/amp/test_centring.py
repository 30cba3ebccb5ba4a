"""An output head keeps in fp32 what its classes share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import rows
from jax import P, lax
from mixed import TOLERANCE, compiled, distance, normal, with_gradient

import amp

X, WEIGHT = normal(0, 32, 64), normal(1, 64, 1024, scale=0.1)
X[:, 0], WEIGHT[0] = 200 + X[:, 0], 0.3 + WEIGHT[0] / 100


def head(weight, x):
    return jax.nn.log_softmax(x @ weight)


def on_two_devices(weight, x):
    devices = jax.devices()[:2]
    mesh = jax.make_mesh((len(devices),), ("data",), (jax.sharding.AxisType.Auto,), devices=devices)
    return jax.shard_map(head, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))(weight, x)


PLACES = {
    "outermost": head,
    "scan": lambda w, x: lax.map(lambda part: head(w, part), x.reshape(2, 16, 64)).reshape(32, -1),
    "checkpoint": jax.checkpoint(head),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, head, lambda w, x: jnp.zeros((32, 1024)), w, x),
    "shard_map": on_two_devices,
}


@pytest.mark.parametrize(("place", "fuse"), [*((place, True) for place in PLACES), ("scan", False)])
def test_centring_saves_a_head_whose_classes_share_large_weights(place, fuse):
    def error(**options):
        result = compiled(amp.autocast(PLACES[place], fuse=fuse, **options))(WEIGHT, X)
        return float(np.std(np.asarray(result) - head(WEIGHT.astype(float), X.astype(float))))

    assert error() < error(unfused=["centring"]) / 10
    mixed = amp.autocast(PLACES[place], dtype="float16")
    got, wanted = (compiled(with_gradient(fn))(WEIGHT, X) for fn in (mixed, head))
    assert distance(got, wanted) < TOLERANCE["float16"]


def test_a_layer_in_a_loop_is_no_head_but_one_that_picks_the_next_token_is():
    def layers(w, x):
        return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=2)[0]

    def generate(w, token):
        return lax.fori_loop(0, 2, lambda _, token: (jnp.tanh(w.T[token]) @ w).argmax(-1), token)

    assert not rows(amp.autocast(layers), "centring", normal(0, 1024, 1024), normal(1, 4, 1024))
    assert [made for made, _ in rows(amp.autocast(generate), "centring", WEIGHT, np.arange(4))] == [True]


def test_centring_finds_a_weight_on_the_left():
    fn, args = jax.vmap(lambda w, x: w @ x, (None, 0)), (normal(0, 1024, 64, scale=0.1) + 1, normal(1, 8, 64))
    mixed = amp.autocast(fn, dtype="float16")
    assert [made for made, _ in rows(mixed, "centring", *args)] == [True]
    assert distance(*(compiled(with_gradient(f))(*args) for f in (mixed, fn))) < TOLERANCE["float16"]


@pytest.mark.parametrize(
    "weight", [jnp.exp, jax.nn.sigmoid, lambda w: w * 1e-9, lambda w: (w + 30).at[:, 7].set(0)]
)
def test_centring_spoils_no_single_element(weight):
    args = np.abs(normal(0, 4, 16)), normal(1, 16, 1024, scale=5)

    def fn(x, w):
        return x @ weight(w)

    wanted = args[0].astype(float) @ np.asarray(weight(jnp.asarray(args[1])))
    sizes = args[0].astype(float) @ np.abs(weight(jnp.asarray(args[1])))
    assert np.all(np.abs(compiled(amp.autocast(fn, dtype="float16"))(*args) - wanted) <= 2**-9 * sizes)
