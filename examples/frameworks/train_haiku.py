"""Haiku in fp16. The three marked lines differ from fp32.

python examples/frameworks/train_haiku.py
"""

import haiku as hk
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import amp

net = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([64, 10])(x)))
opt = amp.loss_scaled(optax.adam(1e-2))  # 1. Wrap the optimizer.


@amp.autocast(dtype="float16")  # 2. Run the loss in mixed precision, outside the transform.
def loss_fn(params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(net.apply(params, x), y).mean()


@jax.jit
def step(params, opt_state, x, y):
    loss, grads = amp.value_and_grad(loss_fn, opt_state)(params, x, y)  # 3. Was jax.value_and_grad.
    updates, opt_state = opt.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def main():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)

    params = net.init(jax.random.key(0), images[:1])
    opt_state = opt.init(params)

    for rows in np.random.default_rng(0).integers(1500, size=(200, 64)):
        params, opt_state, loss = step(params, opt_state, images[rows], labels[rows])
    logits = net.apply(params, images[1500:])
    print(f"last loss {loss:.3f}, held-out accuracy {np.mean(np.argmax(logits, -1) == labels[1500:]):.1%}")


if __name__ == "__main__":
    main()
