"""The textbook networks. Each is written once, against a `kit` of layers that every contender supplies.

Weights are one flat dict of fp32 NumPy arrays, so all contenders start from the same numbers.
Images are NCHW and kernels OIHW; each compiler picks its own layout.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import plain

Params = dict[str, Any]

# bf16 rounds by 2^-8. Through smooth layers the gradient's error is a few times that. A ReLU also flips
# that share of its units, which makes the error a few times its square root, whoever does the rounding.
SMOOTH, KINKED = 0.05, 0.15


class Weights(dict[str, Any]):
    """Collects random weights or, without a seed, only their shapes."""

    def __init__(self, seed: int | None) -> None:
        self.rng = None if seed is None else np.random.default_rng(seed)

    def normal(self, name: str, shape: tuple[int, ...], std: float) -> None:
        shape_only = jax.ShapeDtypeStruct(shape, np.float32)
        self[name] = shape_only if self.rng is None else std * self.rng.standard_normal(shape, np.float32)

    def dense(self, name: str, inputs: int, outputs: int) -> None:
        self.normal(f"{name}/weight", (inputs, outputs), 0.02)
        self[f"{name}/bias"] = np.zeros(outputs, np.float32)

    def conv(self, name: str, inputs: int, outputs: int, size: int) -> None:
        self.normal(f"{name}/weight", (outputs, inputs, size, size), (2 / (inputs * size**2)) ** 0.5)

    def norm(self, name: str, width: int, gain: float = 1.0) -> None:
        self[f"{name}/weight"] = np.full(width, gain, np.float32)
        self[f"{name}/bias"] = np.zeros(width, np.float32)


class Workload(NamedTuple):
    loss: Callable[..., Any]  # (kit, params, inputs, labels) -> scalar
    define: Callable[[Weights], None]
    inputs: jax.ShapeDtypeStruct
    labels: jax.ShapeDtypeStruct
    classes: int
    optimizer: str  # "adamw" or "sgd"
    tolerance: float  # For the relative error of the whole gradient, against fp32.

    def written(self, kit: Any = plain) -> Callable[..., Any]:
        return lambda params, inputs, labels: self.loss(kit, params, inputs, labels)

    def reference(self) -> Callable[..., Any]:
        return self.written()

    def initializer(self) -> Callable[[], Params]:
        params = self.params()
        return lambda: jax.device_put(params)

    def params(self, seed: int | None = 0) -> Params:
        self.define(weights := Weights(seed))
        return dict(weights)

    def batch(self) -> tuple[np.ndarray, ...]:
        rng = np.random.default_rng(1)
        return tuple(
            rng.integers(0, self.classes, x.shape, np.int32)
            if x.dtype == np.int32
            else rng.standard_normal(x.shape, np.float32)
            for x in (self.inputs, self.labels)
        )

    def shapes(self) -> tuple[Any, ...]:
        return self.params(seed=None), self.inputs, self.labels


def _pair(params: Params, name: str) -> tuple[Any, Any]:
    return params[f"{name}/weight"], params[f"{name}/bias"]


def gpt(depth: int, width: int, heads: int, vocabulary: int, batch: int, length: int) -> Workload:
    blocks = [f"block{i}" for i in range(depth)]

    def loss(kit: Any, params: Params, tokens: Any, targets: Any) -> Any:
        def norm_and_dense(x: Any, name: str) -> Any:
            return kit.dense(kit.layer_norm(x, *_pair(params, f"{name}/norm")), *_pair(params, f"{name}/in"))

        x = kit.embed(params["tokens"], params["positions"], tokens)
        for block in blocks:
            with kit.scope(f"{block}/attention"):
                h = kit.causal_attention(norm_and_dense(x, f"{block}/attention"), heads)
                x = x + kit.dense(h, *_pair(params, f"{block}/attention/out"))
            with kit.scope(f"{block}/mlp"):
                h = kit.gelu(norm_and_dense(x, f"{block}/mlp"))
                x = x + kit.dense(h, *_pair(params, f"{block}/mlp/out"))
        with kit.scope("head"):
            return kit.head_loss(kit.layer_norm(x, *_pair(params, "norm")), params["tokens"], targets)

    def define(weights: Weights) -> None:
        weights.normal("tokens", (vocabulary, width), 0.02)
        weights.normal("positions", (length, width), 0.01)
        weights.norm("norm", width)
        for block in blocks:
            for part, spread, gathered in (("attention", 3, 1), ("mlp", 4, 4)):
                weights.norm(f"{block}/{part}/norm", width)
                weights.dense(f"{block}/{part}/in", width, spread * width)
                weights.dense(f"{block}/{part}/out", gathered * width, width)

    tokens = jax.ShapeDtypeStruct((batch, length), np.int32)
    return Workload(loss, define, tokens, tokens, vocabulary, "adamw", SMOOTH)


def _images(batch: int, size: int, *label_shape: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    images = jax.ShapeDtypeStruct((batch, 3, size, size), np.float32)
    return images, jax.ShapeDtypeStruct((batch, *label_shape), np.int32)


def resnet(stages: tuple[int, ...], width: int, batch: int, size: int, classes: int = 1000) -> Workload:
    """Version 1.5, with the stride on the 3x3 convolution. Norms use the batch's statistics."""
    blocks = [
        (f"stage{stage}/block{i}", width << stage, 2 if stage and not i else 1, i == 0)
        for stage, count in enumerate(stages)
        for i in range(count)
    ]

    def loss(kit: Any, params: Params, x: Any, labels: Any) -> Any:
        def unit(x: Any, name: str, stride: int = 1) -> Any:
            x = kit.conv(x, params[f"{name}/conv/weight"], stride)
            return kit.batch_norm(x, *_pair(params, f"{name}/norm"))

        with kit.scope("stem"):
            x = kit.max_pool(kit.relu(unit(x, "stem", 2)))
        for name, _, stride, projects in blocks:
            with kit.scope(name):
                h = kit.relu(unit(kit.relu(unit(x, f"{name}/a")), f"{name}/b", stride))
                x = kit.relu(unit(h, f"{name}/c") + (unit(x, f"{name}/skip", stride) if projects else x))
        with kit.scope("head"):
            return kit.cross_entropy(kit.dense(kit.mean_pool(x), *_pair(params, "head")), labels, 0.0)

    def define(weights: Weights) -> None:
        inputs = width

        def unit(name: str, inputs: int, outputs: int, size: int, gain: float = 1.0) -> None:
            weights.conv(f"{name}/conv", inputs, outputs, size)
            weights.norm(f"{name}/norm", outputs, gain)

        unit("stem", 3, width, 7)
        for name, middle, _, projects in blocks:
            unit(f"{name}/a", inputs, middle, 1)
            unit(f"{name}/b", middle, middle, 3)
            # At full gain an untrained ResNet is chaotic, and no two precisions agree on its gradient.
            unit(f"{name}/c", middle, 4 * middle, 1, gain=0.05)
            if projects:
                unit(f"{name}/skip", inputs, 4 * middle, 1)
            inputs = 4 * middle
        weights.dense("head", inputs, classes)

    return Workload(loss, define, *_images(batch, size), classes, "sgd", KINKED)


def unet(widths: tuple[int, ...], batch: int, size: int, classes: int = 8) -> Workload:
    top = len(widths) - 1

    def loss(kit: Any, params: Params, x: Any, labels: Any) -> Any:
        def block(x: Any, name: str, stride: int = 1) -> Any:
            for unit, step in ((f"{name}/a", stride), (f"{name}/b", 1)):
                with kit.scope(unit):
                    x = kit.conv(x, params[f"{unit}/conv/weight"], step)
                    x = kit.instance_norm(x, *_pair(params, f"{unit}/norm"))
                    x = kit.prelu(x, params[f"{unit}/slope"])
            return x

        skips = []
        for level in range(top + 1):
            skips.append(x := block(x, f"down{level}", 2 if level else 1))
        for level in reversed(range(top)):
            with kit.scope(f"up{level}/grow"):
                x = kit.concatenate(kit.conv_transpose(x, params[f"grow{level}/weight"]), skips[level])
            x = block(x, f"up{level}")
        with kit.scope("head"):
            return kit.cross_entropy(kit.conv(x, params["head/weight"], 1), labels, 0.1)

    def define(weights: Weights) -> None:
        def block(name: str, inputs: int, outputs: int) -> None:
            for unit, fan_in in ((f"{name}/a", inputs), (f"{name}/b", outputs)):
                weights.conv(f"{unit}/conv", fan_in, outputs, 3)
                weights.norm(f"{unit}/norm", outputs)
                weights[f"{unit}/slope"] = np.full(outputs, 0.25, np.float32)

        for level, width in enumerate(widths):
            block(f"down{level}", widths[level - 1] if level else 3, width)
            if level < top:
                weights.normal(f"grow{level}/weight", (widths[level + 1], width, 2, 2), width**-0.5)
                block(f"up{level}", 2 * width, width)
        weights.conv("head", widths[0], classes, 1)

    return Workload(loss, define, *_images(batch, size, size, size), classes, "sgd", KINKED)


WORKLOADS = {
    "gpt2": gpt(depth=12, width=768, heads=12, vocabulary=50257, batch=16, length=1024),
    "resnet50": resnet((3, 4, 6, 3), width=64, batch=256, size=224),
    "unet": unet((64, 128, 256, 512), batch=32, size=256),
    "wide-gpt": gpt(depth=4, width=4096, heads=32, vocabulary=50257, batch=8, length=1024),
}
TINY = {
    "gpt2": gpt(depth=1, width=32, heads=2, vocabulary=1031, batch=2, length=16),
    "resnet50": resnet((1,), width=8, batch=8, size=16, classes=10),
    "unet": unet((8, 16), batch=2, size=8),
    "wide-gpt": gpt(depth=1, width=64, heads=2, vocabulary=1031, batch=2, length=16),
}
