"""Small functions whose values, not their graphs, break half precision. Each returns (fn, args)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def normal(seed, *shape, scale=1.0, mean=0.0):
    return np.random.default_rng(seed).normal(mean, scale, shape).astype(np.float32)


def weight(seed, *shape, gain=1.0):
    return normal(seed, *shape, scale=gain / np.sqrt(shape[-2]))


def rms_norm(h):
    return h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True))


def block(params, x):
    hidden = jax.nn.silu(x @ params["up"])
    large = hidden @ params["down"]  # It overflows.
    return rms_norm(large) @ params["head"]


def large_result(gain=2e3):
    params = {
        "up": weight(0, 16, 32, gain=30),
        "down": weight(1, 32, 16, gain=gain),
        "head": weight(2, 16, 8),
    }
    return block, (params, normal(3, 24, 16))


def large_operand():
    def energy(w, x, bands):
        return jnp.log1p(jnp.square(x @ w) @ bands)

    return energy, (weight(0, 32, 16, gain=15), normal(1, 24, 32, scale=15), np.abs(normal(2, 16, 8)))


def tiny_operand():
    def faint(w, x, basis):
        return rms_norm((jnp.tanh(x @ w) @ basis) * 1e7)

    return faint, (weight(0, 16, 16), normal(1, 24, 16), normal(2, 16, 16, scale=4e-8))


def shared_offset(reduce=False):
    """Scores that differ by little beside what they share."""

    def scores(w, x, offset, keys):
        shares = jax.nn.log_softmax((jnp.tanh(x @ w) + offset) @ keys)
        return -shares[:, 0].mean() if reduce else shares

    keys = normal(3, 16, 1, scale=40) + normal(4, 16, 12, scale=0.02)
    return scores, (weight(0, 16, 16), normal(1, 24, 16), normal(2, 16, scale=40), keys)


def cancelling_gradient():
    """Forward all is well. Backward, the centring makes a gradient sum to zero against a large mean."""

    def centred(params, x, constant):
        h = jnp.tanh(x @ params["first"])
        h = h + lax.stop_gradient(-(y := constant @ params["second"])) + y
        return h - h.mean(0)

    params = {"first": weight(0, 16, 16), "second": weight(1, 16, 16, gain=1e-3)}
    return centred, (params, normal(2, 64, 16), normal(3, 64, 16, mean=300))


def large_convolution():
    def features(params, images):
        h = lax.conv(images, params["wide"], (1, 1), "SAME")
        return lax.conv(rms_norm(h), params["mix"], (1, 1), "SAME")

    params = {"wide": normal(0, 8, 8, 3, 3, scale=60), "mix": normal(1, 8, 8, 1, 1, scale=0.3)}
    return features, (params, normal(2, 2, 8, 6, 6, scale=100))


def large_values():
    """The values of an attention, which is fused, do not fit."""

    def attend(params, x):
        q, k, v = (x @ params[name] for name in "qkv")
        return rms_norm(jax.nn.softmax(q @ k.T / 4) @ v) @ params["o"]

    params = {name: weight(i, 16, 16, gain=4e4 if name == "v" else 1) for i, name in enumerate("qkvo")}
    return attend, (params, normal(5, 24, 16))


def distant_gradients():
    """Two branches whose gradients no one loss scale can serve."""

    def loss(big, small, x):
        return jnp.sum(jnp.tanh(x @ big)) + 1e-13 * jnp.sum(jnp.tanh(x[:8] @ small))

    return loss, (weight(0, 16, 16), weight(1, 16, 16), normal(2, 64, 16))
