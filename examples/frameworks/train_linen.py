"""Flax linen in fp16, with clipping and gradient accumulation. The three marked lines differ from fp32.

python examples/frameworks/train_linen.py
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import amp


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        h = nn.Dropout(0.1, deterministic=not train)(nn.relu(nn.Dense(64)(x)))
        return nn.Dense(10)(h)


@amp.autocast(dtype="float16")  # 1. Run the loss in mixed precision.
def loss_fn(params, x, y, key):
    logits = Net().apply({"params": params}, x, train=True, rngs={"dropout": key})
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


@jax.jit
def step(state, x, y):
    key = jax.random.fold_in(jax.random.key(1), state.step)
    loss, grads = amp.value_and_grad(loss_fn, state)(state.params, x, y, key)  # 2. Was jax.value_and_grad.
    return state.apply_gradients(grads=grads), loss


def main():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)

    # The gradients arrive unscaled, so the clipping threshold is the one that fp32 uses.
    tx = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2)), every_k_schedule=4)
    tx = amp.loss_scaled(tx)  # 3. Outermost, around clipping and accumulation.
    params = Net().init(jax.random.key(0), images[:1], train=False)["params"]
    state = TrainState.create(apply_fn=Net().apply, params=params, tx=tx)

    for rows in np.random.default_rng(0).integers(1500, size=(800, 16)):
        state, loss = step(state, images[rows], labels[rows])
    logits = state.apply_fn({"params": state.params}, images[1500:], train=False)
    print(f"last loss {loss:.3f}, held-out accuracy {np.mean(np.argmax(logits, -1) == labels[1500:]):.1%}")


if __name__ == "__main__":
    main()
