"""Flax NNX in fp16, with BatchNorm and dropout. The three marked changes are all that differs from fp32.

python examples/frameworks/train_nnx.py
"""

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import amp


class Net(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(64, 64, rngs=rngs)
        self.norm = nnx.BatchNorm(64, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def loss_fn(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


@nnx.jit
def step(model, optimizer, x, y):
    def objective(model):
        loss = amp.autocast(loss_fn, dtype="float16")(model, x, y)  # 1. Run the loss in mixed precision.
        return amp.scale_loss(loss, optimizer), loss  # 2. Differentiate the scaled loss...

    grads, loss = nnx.grad(objective, has_aux=True)(model)
    optimizer.update(model, amp.unscale(grads, optimizer))  # ...and unscale its gradients.
    return loss


def main():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)

    model = Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        model, amp.loss_scaled(optax.adam(1e-2)), wrt=nnx.Param
    )  # 3. Wrap the optimizer.

    for rows in np.random.default_rng(0).integers(1500, size=(200, 64)):
        loss = step(model, optimizer, images[rows], labels[rows])
    model.eval()
    logits = model(images[1500:])
    print(f"last loss {loss:.3f}, held-out accuracy {np.mean(np.argmax(logits, -1) == labels[1500:]):.1%}")


if __name__ == "__main__":
    main()
