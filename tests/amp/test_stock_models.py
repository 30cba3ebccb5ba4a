"""Models made of each framework's stock layers train as in fp32, with their matmuls in half."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from stock_models import FRAMEWORKS, KINDS, product_dtypes, quick_compiles, stock_model  # noqa: F401

import amp

STEPS = 30
EVERY_MODEL = pytest.mark.parametrize(("framework", "kind"), list(itertools.product(FRAMEWORKS, KINDS)))


@EVERY_MODEL
def test_every_product_is_half_forward_and_backward(framework, kind):
    model = stock_model(framework, kind)
    forward = product_dtypes(model.loss, *model.args)
    for dtype, level in (("float16", "O1"), ("bfloat16", "O2")):
        loss = amp.autocast(model.loss, dtype=dtype, level=level)
        found = product_dtypes(jax.grad(loss, has_aux=True), *model.args)
        assert found == [{dtype}] * len(found)
        # A fused attention kernel may hide two products, and no gradient is taken for the images.
        assert len(found) >= 3 * (len(forward) - 2 * (kind == "transformer")) - (kind == "cnn")


def train(model, loss):
    """The loss of each step, the first step's gradient and state, and the number of skipped steps."""
    opt = amp.loss_scaled(optax.adam(1e-2), initial_scale=2**12)

    @jax.jit
    def run(params, state):
        # One vector of weights, so that the optimizer is compiled once rather than for each leaf.
        weights, unravel = ravel_pytree(params)

        def step(carry, _):
            weights, state, opt_state = carry
            grad = amp.value_and_grad(
                lambda w: loss(unravel(w), state, *model.batch), opt_state, has_aux=True
            )
            (value, state), grads = grad(weights)
            updates, opt_state = opt.update(grads, opt_state, weights)
            statistics = [leaf for leaf in jax.tree.leaves(state) if leaf.dtype == jnp.float32]
            return (weights + updates, state, opt_state), (value, grads, ravel_pytree(statistics)[0])

        carry, (losses, grads, states) = jax.lax.scan(step, (weights, state, opt.init(weights)), length=STEPS)
        return losses, grads[0], states[0], amp.scaler_state(carry[2]).total_skipped

    return jax.device_get(run(model.params, model.state))


@EVERY_MODEL
def test_trains_like_fp32(framework, kind):
    model = stock_model(framework, kind)
    want_losses, want_grads, want_state, _ = train(model, model.loss)
    losses, grads, state, skipped = train(model, amp.autocast(model.loss, dtype="float16"))

    assert want_losses[-1] < want_losses[0] / 2
    assert skipped == 0
    np.testing.assert_allclose(losses, want_losses, atol=0.01 * want_losses[0])
    # Rounding flips a share of about eps of the relu and max-pool choices, and each flip moves a whole term.
    eps = 2.0**-10
    tolerance = 3 * eps**0.5 if kind == "cnn" else 4 * eps
    assert 0 < np.linalg.norm(grads - want_grads) < tolerance * np.linalg.norm(want_grads)
    assert np.linalg.norm(state - want_state) <= 4 * eps * np.linalg.norm(want_state)
    assert (state.size > 0) == (kind == "cnn")
