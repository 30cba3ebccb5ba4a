"""A bias that all of attention's keys share is taken off before they are rounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from mixed import TOLERANCE, compiled, distance, normal, products, with_gradient

import amp
from amp.graph import ops

W, X, BIAS = normal(0, 32, 96, scale=0.2), normal(1, 2, 16, 32), normal(2, 96, scale=60)
BIAS[:32] = BIAS[64:] = 0


def heads(w, x, bias):
    return (part.reshape(*x.shape[:2], 2, 16) for part in jnp.split(x @ w + bias, 3, -1))


def joint(w, x, bias):
    q, k, v = heads(w, x, bias)
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k / 4))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def separate(w, x, bias):
    scores = (x @ w[:, 32:64] + bias[32:64]) @ (x @ w[:, :32]).mT / 6  # Keys by queries.
    return jax.nn.softmax(jnp.where(jnp.tri(16, dtype=bool), scores, -1e9), -2).mT @ (x @ w[:, 64:])


def sharded(w, x, bias):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    return jax.shard_map(joint, mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P("data"))(w, x, bias)


FORMS = {
    "joint": joint,
    "separate": separate,
    "library": lambda *args: jax.nn.dot_product_attention(*heads(*args)),
    "built": lambda *args: ops.attention(*heads(*args)),
    "scan": lambda w, x, bias: lax.map(lambda x: joint(w, x[None], bias), x),
    "checkpoint": jax.checkpoint(joint),
    "shard_map": sharded,
}


pytestmark = pytest.mark.usefixtures("true_fp32")


@pytest.mark.parametrize("name", FORMS)
def test_a_large_key_bias_costs_no_digits(name):
    def error(**options):
        return distance(compiled(with_gradient(amp.autocast(FORMS[name], **options)))(W, X, BIAS), wanted)

    wanted = compiled(with_gradient(FORMS[name]))(W, X, BIAS)
    assert error() < TOLERANCE["bfloat16"] < error(unfused=["centring"])
    assert set(products(amp.autocast(FORMS[name]), W, X, BIAS)) == {"bfloat16"}


def test_keys_keep_their_bias_where_the_scores_themselves_are_read():
    def fn(w, x, bias):
        scores = (x @ w[:, :32]) @ (x @ w[:, 32:64] + bias[32:64]).mT / 6
        return jax.nn.softmax(scores) @ x, jax.nn.logsumexp(scores, -1)

    got, wanted = (compiled(f)(W, X, BIAS / 20) for f in (amp.autocast(fn, dtype="float16"), fn))
    assert distance(got, wanted) < TOLERANCE["float16"]


def test_biases_that_differ_between_keys_still_count():
    bias = normal(3, 16, 96)
    got, wanted = (compiled(f)(W, X, bias) for f in (amp.autocast(joint, dtype="float16"), joint))
    assert distance(got, wanted) < TOLERANCE["float16"] < distance(joint(W, X, np.zeros(96, "f")), wanted)
