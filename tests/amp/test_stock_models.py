"""Models made of each framework's stock layers train as in fp32, with their matmuls in half."""

import itertools

import jax
import numpy as np
import optax
import pytest
from stock_models import FRAMEWORKS, KINDS, product_dtypes, stock_model

import amp

STEPS = 30


@pytest.mark.parametrize(
    ("framework", "kind", "level"),
    [*itertools.product(FRAMEWORKS, KINDS, ["O1"]), *itertools.product(["linen"], KINDS, ["O2"])],
)
def test_every_product_is_half_forward_and_backward(framework, kind, level):
    model = stock_model(framework, kind)
    loss = amp.autocast(model.loss, dtype="float16", level=level)
    found = product_dtypes(jax.grad(loss, has_aux=True), *model.args)
    assert found == [{"float16"}] * len(found)
    # Three for each layer with weights, less the gradient of the images. Attention may be one kernel.
    assert len(found) >= {"transformer": 3 * 7, "cnn": 3 * 3 - 1, "lstm": 3 * 2}[kind]


OPT = amp.loss_scaled(optax.adam(1e-2), initial_scale=2**12)
# The optimizer sees every model as one padded vector, so that it is compiled once.
MOST_WEIGHTS = 2**14
update = jax.jit(OPT.update)


def train(model, loss):
    """The loss of each step, the first step's gradient and state, and the number of skipped steps."""

    @jax.jit
    def gradient(params, state, opt_state):
        return amp.value_and_grad(loss, opt_state, has_aux=True)(params, state, *model.batch)

    leaves, tree = jax.tree.flatten(model.params)
    ends = np.cumsum([leaf.size for leaf in leaves])
    weights = np.pad(floats(leaves), (0, MOST_WEIGHTS - ends[-1]))
    state, opt_state, history = model.state, OPT.init(weights), []
    for _ in range(STEPS):
        params = tree.unflatten(map(np.reshape, np.split(weights, ends), (leaf.shape for leaf in leaves)))
        (value, state), grads = gradient(params, state, opt_state)
        history.append((value, floats(grads), floats(state)))
        updates, opt_state = update(np.pad(floats(grads), (0, MOST_WEIGHTS - ends[-1])), opt_state)
        weights = weights + np.asarray(updates)
    losses, grads, states = zip(*history, strict=True)
    return np.array(losses), grads[0], states[0], amp.scaler_state(opt_state).total_skipped


def floats(tree):
    leaves = (np.asarray(leaf).ravel() for leaf in jax.tree.leaves(tree) if leaf.dtype == np.float32)
    return np.concatenate([np.zeros(0, np.float32), *leaves])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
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
