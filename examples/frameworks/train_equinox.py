"""Equinox in fp16. The three marked lines differ from fp32.

python examples/frameworks/train_equinox.py
"""

import equinox as eqx
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import amp

opt = amp.loss_scaled(optax.adam(1e-2))  # 1. Wrap the optimizer.


@amp.autocast(dtype="float16")  # 2. Run the loss in mixed precision.
def loss_fn(params, static, x, y):
    logits = jax.vmap(eqx.combine(params, static))(x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


@eqx.filter_jit
def step(model, opt_state, x, y):
    params, static = eqx.partition(model, eqx.is_inexact_array)
    loss, grads = amp.value_and_grad(loss_fn, opt_state)(params, static, x, y)  # 3. Was jax.value_and_grad.
    updates, opt_state = opt.update(grads, opt_state, params)
    return eqx.apply_updates(model, updates), opt_state, loss


def main():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)

    model = eqx.nn.MLP(64, 10, width_size=64, depth=1, key=jax.random.key(0))
    opt_state = opt.init(eqx.filter(model, eqx.is_inexact_array))

    for rows in np.random.default_rng(0).integers(1500, size=(200, 64)):
        model, opt_state, loss = step(model, opt_state, images[rows], labels[rows])
    logits = jax.vmap(model)(images[1500:])
    print(f"last loss {loss:.3f}, held-out accuracy {np.mean(np.argmax(logits, -1) == labels[1500:]):.1%}")


if __name__ == "__main__":
    main()
