"""Small models that meet every fusion, and their training step on one device and on a mesh."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from mixed import compiled, normal

import amp
from amp.graph import layers, ops

# No other axis is as long as the batch, so a compiled shape shows whether it holds a whole one.
BATCH, LENGTH, WIDTH, CLASSES = 12, 8, 64, 1028


def _built_gpt(tokens, labels):
    h = layers.embedding(tokens, 32, WIDTH, name="tokens")
    h += layers.attention(layers.layer_norm(h), 2, causal=True, bias=False, name="attention")
    logits = layers.linear(ops.gelu(h), CLASSES, name="head")
    return jnp.mean(ops.softmax_cross_entropy(logits, labels))


def _built_cnn(images, labels):
    h = layers.prelu(layers.batch_norm(layers.conv2d(images, 8, 3, padding=1, bias=False, name="conv")))
    logits = layers.linear(ops.max_pool2d(h, 2).reshape(len(h), -1), 16, name="head")
    return jnp.mean(ops.softmax_cross_entropy(logits, labels))


def _like(x, *spec):
    """What explicit sharding asks of plain JAX code."""
    return P(*spec) if any(jax.typeof(x).sharding.spec) else None


def _project(x, weight):
    columns = "model" if jax.typeof(weight).sharding.spec[1] == "model" else None
    return jnp.matmul(x, weight, out_sharding=_like(x, "data", *[None] * (x.ndim - 2), columns))


def _normed(x, axes, scale, bias):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 1e-5) * scale + bias


def _cross_entropy(logits, labels):
    if jax.typeof(logits).sharding.spec[-1]:
        return -jnp.mean(jnp.sum(jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(logits), -1))
    return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1))


def _traced_gpt(w, tokens, labels):
    h = w["tokens/weight"].at[tokens].get(out_sharding=_like(tokens, "data"))
    x = _normed(h, -1, w["scale"], w["bias"])
    q, k, v = (
        _project(x, w[f"{role}/weight"]).reshape(*tokens.shape, 2, -1) for role in ("query", "key", "value")
    )
    scores = jnp.where(jnp.tri(LENGTH, dtype=bool), jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8, -jnp.inf)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(h.shape)
    h += _project(mixed, w["output/weight"]) + w["bias"]
    return _cross_entropy(_project(jax.nn.gelu(h), w["head/weight"]), labels)


def _traced_cnn(w, images, labels):
    layout = ("NCHW", "OIHW", "NHWC")
    h = lax.conv_general_dilated(
        images, w["conv/weight"], (1, 1), "SAME", dimension_numbers=layout, out_sharding=_like(images, "data")
    )
    h = jnp.tanh(_normed(h, (0, 1, 2), w["scale"], w["bias"]))
    h = lax.reduce_window(h, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return _cross_entropy(_project(h.reshape(len(h), -1), w["head/weight"]), labels)


def _weights(shapes):
    return {f"{n}/weight": normal(i, *shape, scale=0.1) for i, (n, shape) in enumerate(shapes.items())}


def _classes(seed, count, *shape):
    return np.random.default_rng(seed).integers(count, size=shape, dtype=np.int32)


_TEXT = _classes(0, 32, BATCH, LENGTH), _classes(1, CLASSES, BATCH, LENGTH)
_IMAGES = normal(0, BATCH, 8, 8, 8), _classes(1, 16, BATCH)
_SQUARES = dict.fromkeys(("query", "key", "value", "output"), (WIDTH, WIDTH))
_TRACED_WEIGHTS = {
    "gpt": _weights({"tokens": (32, WIDTH), **_SQUARES, "head": (WIDTH, CLASSES)})
    | {"scale": 1 + normal(7, WIDTH, scale=0.1), "bias": normal(8, WIDTH, scale=0.1)},
    "cnn": _weights({"conv": (8, 8, 3, 3), "head": (128, 16)})
    | {"scale": 1 + normal(7, 8, scale=0.1), "bias": normal(8, 8, scale=0.1)},
}
_MODELS = {
    "built gpt": (_built_gpt, _TEXT),
    "built cnn": (_built_cnn, _IMAGES),
    "traced gpt": (_traced_gpt, _TEXT),
    "traced cnn": (_traced_cnn, _IMAGES),
}
POLICIES = {
    "fp16": amp.Policy(dtype="float16"),
    "fp16 O2": amp.Policy(dtype="float16", level="O2"),
    "fp8": amp.Policy(dtype="float8", level="O2", float8_min_size=16),
}


class Job(NamedTuple):
    """`step(params, state, opt_state, *batch)` has the results of `amp.train_step`."""

    step: Callable[..., Any]
    carried: tuple[Any, Any, Any]
    batch: tuple[Any, ...]
    fusions: Callable[..., set[str]]  # Those that are made for these parameters and this batch.


def job(model: str, policy: str, axis_name: Any = None) -> Job:
    fn, batch = _MODELS[model]
    # After one step, the momentum is the gradient.
    optimizer = amp.loss_scaled(optax.sgd(0.1, 0.9), initial_scale=2**8, axis_name=axis_name)
    if model.startswith("built"):
        net = amp.model(fn, policy=POLICIES[policy])
        shapes, state = jax.eval_shape(net.init, jax.random.key(0), *batch)
        params = {
            name: normal(i, *p.shape, scale=0.1) + (p.ndim == 1) for i, (name, p) in enumerate(shapes.items())
        }
        state = {name: np.ones(s.shape, s.dtype) for name, s in state.items()}
        step, report = amp.train_step(net, optimizer), lambda _, *batch: net.report(*batch)
    else:
        mixed = amp.autocast(fn, policy=POLICIES[policy])
        params, state, report = _TRACED_WEIGHTS[model.split()[1]], {}, mixed.report

        def step(params, state, opt_state, *batch):
            def loss_of(params):
                loss = mixed(params, *batch)
                return loss if axis_name is None else lax.pmean(loss, axis_name)

            loss, grads = amp.value_and_grad(loss_of, opt_state)(params)
            grads = grads if axis_name is None else lax.pmean(grads, axis_name)
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), state, opt_state, loss

    def fusions(*args):
        return {kind for kind, made, _ in report(*args).fusions if made}

    return Job(step, (params, state, jax.device_get(optimizer.init(params))), batch, fusions)


@functools.cache
def on_one_device(model: str, policy: str) -> Any:
    one = job(model, policy)
    return jax.device_get(compiled(one.step)(*one.carried, *one.batch))


def mesh_of(layout: str, kind: AxisType = AxisType.Auto) -> Mesh:
    shape = {"data": 2, "model": 2} if layout == "tensor" else {"data": 4}
    devices = np.reshape(jax.devices("cpu"), tuple(shape.values()))
    return Mesh(devices, tuple(shape), axis_types=(kind,) * len(shape))


def _spec(layout: str, name: str, ndim: int) -> P:
    if layout == "full":  # Along the first axis, or the last for every other matrix.
        last = any(role in name for role in ("key", "head")) and ndim == 2
        return P(None, "data") if last else P("data") if ndim and "/" in name and "prelu" not in name else P()
    if layout == "tensor" and "weight" in name:
        if any(role in name for role in ("query", "key", "value", "head")):
            return P(None, "model")
        if any(role in name for role in ("output", "conv", "tokens")):
            return P("model")
    return P()


def placed(tree: Any, mesh: Mesh, layout: str) -> Any:
    """Weights, or what mirrors them, split for "data", "full" or "tensor" parallelism."""

    def place(path, leaf):
        spec = _spec(layout, str(getattr(path[-1], "key", "")), leaf.ndim)
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    return jax.tree.map_with_path(place, tree)


def split(batch: Any, mesh: Mesh) -> Any:
    return jax.device_put(batch, NamedSharding(mesh, P("data")))


def collectives(text: str, kind: str) -> list[tuple[str, tuple[int, ...]]]:
    """The dtype and shape of every result of an "all-gather" or "all-reduce" in a compiled program."""
    results = " ".join(re.findall(rf"= (.*?) {kind}(?:-start)?\(", text))
    return [
        (dtype, tuple(map(int, filter(None, sizes.split(",")))))
        for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", results)
    ]


@contextlib.contextmanager
def on_the_cpu() -> Iterator[None]:
    """Kernels are chosen for the default device, which may be a GPU."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield
