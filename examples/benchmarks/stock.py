"""The Flax models as workloads: their sizes, their losses and their random batches."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import decoders
import encoders
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, ShapeDtypeStruct, lax
from timing import UNTUNED
from workloads import KINKED, SMOOTH, Params

IGNORED = -100
SMOOTHING = 0.1
Batch = tuple[np.ndarray, ...]


def _redrawn(params: Params, key: Array) -> Params:
    """Weights with a deviation of 0.02, as the papers and the PyTorch models have. Biases and gains stay.

    They are cut from one draw, because a draw for each takes minutes to compile.
    """
    flat = flatten_dict(params)
    weights = {path: x for path, x in flat.items() if x.ndim > 1 and path[-1] not in ("bias", "scale")}
    ends = list(itertools.accumulate(x.size for x in weights.values()))
    noise = lax.optimization_barrier(0.02 * jax.random.normal(key, ends[-1:]))
    for (path, x), end in zip(weights.items(), ends, strict=True):
        flat[path] = noise[end - x.size : end].reshape(x.shape)
    return unflatten_dict(flat)


@dataclasses.dataclass(frozen=True, eq=False)
class Stock:
    """It offers what `workloads.Workload` does, so that contenders need not tell the two apart."""

    model: nn.Module
    loss: Callable[..., Array]  # (model, params, *batch) -> scalar
    inputs: tuple[ShapeDtypeStruct, ...]  # The model's own arguments.
    extras: tuple[ShapeDtypeStruct, ...]  # The rest of a batch.
    batch: Callable[[], Batch]
    tolerance: float = SMOOTH
    optimizer: str = "adamw"

    def variant(self, **changes: Any) -> nn.Module:
        return self.model.clone(config=dataclasses.replace(self.model.config, **changes))

    def written(self, **changes: Any) -> Callable[..., Array]:
        return functools.partial(self.loss, self.variant(**changes))

    def reference(self) -> Callable[..., Array]:
        """Blocks are recomputed, as Llama's fp32 activations would not fit in 80 GB."""
        return self.written(remat=True)

    @functools.cached_property
    def _init(self) -> Any:
        def init(seed: Array) -> Params:
            key, inputs = jax.random.key(seed), (jnp.zeros(x.shape, x.dtype) for x in self.inputs)
            return _redrawn(self.model.init(key, *inputs)["params"], key)

        return jax.jit(init).trace(0)

    @functools.cached_property
    def _compiled_init(self) -> Callable[[], Params]:
        return functools.partial(self._init.lower().compile(UNTUNED), 0)

    def initializer(self) -> Callable[[], Params]:
        return self._compiled_init

    def shapes(self) -> tuple[Any, ...]:
        params = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), self._init.out_info)
        return params, *self.inputs, *self.extras


def _masked_mean(losses: Array, counted: Array) -> Array:
    return (losses * counted).sum() / counted.sum()


def _padded_text(rng: np.random.Generator, shape: tuple[int, int], vocabulary: int) -> Batch:
    """Tokens and their mask. Each row is between three quarters full and full."""
    batch, length = shape
    real = np.arange(length) < rng.integers(3 * length // 4, length, (batch, 1), endpoint=True)
    return rng.integers(1, vocabulary, shape, np.int32) * real, real.astype(np.int32)


def next_token(config: decoders.Config, batch: int, length: int, tolerance: float = SMOOTH) -> Stock:
    def loss(model: nn.Module, params: Params, tokens: Array, real: Array) -> Array:
        logits, _ = model.apply({"params": params}, tokens, real)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        return _masked_mean(losses, real[:, 1:])

    def draw() -> Batch:
        return _padded_text(np.random.default_rng(1), (batch, length), config.vocabulary)

    text = ShapeDtypeStruct((batch, length), np.int32)
    return Stock(decoders.Decoder(config), loss, (text, text), (), draw, tolerance)


def masked_tokens(config: encoders.Config, batch: int, length: int) -> Stock:
    def loss(
        model: nn.Module, params: Params, tokens: Array, real: Array, labels: Array, key: Array
    ) -> Array:
        logits = model.apply({"params": params}, tokens, real, rngs={"dropout": key})
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, config.classes))
        return _masked_mean(losses, labels != IGNORED)

    def draw() -> Batch:
        rng = np.random.default_rng(1)
        tokens, real = _padded_text(rng, (batch, length), config.classes)
        hidden = (rng.random(tokens.shape) < 0.15) & (real > 0)
        mask_token, key = config.classes - 1, rng.integers(0, 2**32, 2, np.uint32)
        return np.where(hidden, mask_token, tokens), real, np.where(hidden, tokens, IGNORED), key

    text = ShapeDtypeStruct((batch, length), np.int32)
    return Stock(encoders.Bert(config), loss, (text, text), (text, ShapeDtypeStruct((2,), np.uint32)), draw)


def classification(model: nn.Module, batch: int, size: int) -> Stock:
    classes = model.config.classes
    images = ShapeDtypeStruct((batch, size, size, 3), np.float32)

    def loss(model: nn.Module, params: Params, images: Array, labels: Array) -> Array:
        targets = optax.smooth_labels(jax.nn.one_hot(labels, classes), SMOOTHING)
        return optax.softmax_cross_entropy(model.apply({"params": params}, images), targets).mean()

    def draw() -> Batch:
        rng = np.random.default_rng(1)
        return rng.standard_normal(images.shape, np.float32), rng.integers(0, classes, batch, np.int32)

    return Stock(model, loss, (images,), (ShapeDtypeStruct((batch,), np.int32),), draw)


@dataclasses.dataclass(frozen=True)
class Decoding:
    """Greedy decoding of the last `tokens` positions of a cache, in one loop or with a call for each."""

    trained: Stock
    batch: int
    capacity: int
    tokens: int
    looped: bool

    def written(self, **changes: Any) -> Callable[..., Any]:
        """(params, caches, text, position) -> (caches, text, logits). It chooses the negative tokens."""
        model = self.trained.variant(**changes)

        def advance(params: Params, caches: Any, text: Array, position: Array) -> tuple[Any, Array, Array]:
            real = jnp.ones((self.batch, self.capacity), jnp.int32)
            logits, caches = model.apply({"params": params}, text[:, position, None], real, caches, position)
            given, logits = text[:, position + 1], logits[:, 0]
            return (
                caches,
                text.at[:, position + 1].set(jnp.where(given < 0, logits.argmax(-1), given)),
                logits,
            )

        def generate(params: Params, caches: Any, text: Array, start: Array) -> tuple[Any, Array, Array]:
            carry = caches, text, jnp.zeros((self.batch, model.config.vocabulary))
            return lax.fori_loop(0, self.tokens, lambda i, c: advance(params, c[0], c[1], start + i), carry)

        return generate if self.looped else advance

    def shapes(self) -> tuple[Any, ...]:
        config = self.trained.model.config
        keys = ShapeDtypeStruct((self.batch, config.kv_heads, self.capacity, config.head_size), np.float32)
        text = ShapeDtypeStruct((self.batch, self.capacity + 1), np.int32)
        return self.trained.shapes()[0], [(keys, keys)] * config.depth, text, ShapeDtypeStruct((), np.int32)


_LLAMA = decoders.Config(
    depth=16, width=2048, heads=32, kv_heads=8, head_size=64, hidden=8192, vocabulary=128_256, rotary_base=5e5
)
_GEMMA = decoders.Config(
    depth=4, width=2304, heads=8, kv_heads=4, head_size=256, hidden=9216, vocabulary=256_000, gemma=True
)
_MOE = decoders.Config(
    depth=4, width=1024, heads=16, kv_heads=4, head_size=64, hidden=1024, vocabulary=32_000, experts=16
)
_BERT = encoders.Config(depth=12, width=768, heads=12, classes=30_522, dropout=0.1)
_VIT = encoders.Config(depth=12, width=768, heads=12, classes=1000)
_CONVNEXT = encoders.ConvConfig(depths=(3, 3, 9, 3), widths=(96, 192, 384, 768), classes=1000)

WORKLOADS: dict[str, Any] = {
    # Sixteen gated layers amplify rounding: in bf16 its gradient is off by 4 to 5%, under PyTorch too.
    "llama": next_token(_LLAMA, batch=4, length=2048, tolerance=2 * SMOOTH),
    "llama-scan": next_token(dataclasses.replace(_LLAMA, scanned=True), 4, 2048, tolerance=2 * SMOOTH),
    "gemma": next_token(_GEMMA, batch=2, length=4096),
    # Rounding flips a router's closest choices, as it flips a ReLU.
    "moe": next_token(_MOE, batch=4, length=2048, tolerance=KINKED),
    "bert": masked_tokens(_BERT, batch=64, length=512),
    "vit": classification(encoders.Vit(_VIT), batch=256, size=224),
    "convnext": classification(encoders.ConvNext(_CONVNEXT), batch=128, size=224),
}

_SMALL = decoders.Config(depth=1, width=32, heads=4, kv_heads=2, head_size=16, hidden=64, vocabulary=1031)
_NARROW = encoders.ConvConfig(depths=(1, 1, 1, 1), widths=(16, 16, 16, 32), classes=10)
TINY: dict[str, Any] = {
    "llama": next_token(_SMALL, batch=2, length=16),
    "llama-scan": next_token(dataclasses.replace(_SMALL, depth=2, scanned=True), batch=2, length=16),
    "gemma": next_token(dataclasses.replace(_SMALL, gemma=True, window=4), batch=2, length=16),
    "moe": next_token(dataclasses.replace(_SMALL, experts=4), batch=4, length=32, tolerance=KINKED),
    "bert": masked_tokens(encoders.Config(1, 32, 2, classes=1031, dropout=0.1), batch=4, length=16),
    "vit": classification(encoders.Vit(encoders.Config(1, 32, 2, classes=10, patch=4)), batch=4, size=8),
    "convnext": classification(encoders.ConvNext(_NARROW), batch=4, size=32),
}

for _name, _looped in (("decode-loop", True), ("decode-call", False)):
    WORKLOADS[_name] = Decoding(WORKLOADS["llama"], batch=16, capacity=2048, tokens=64, looped=_looped)
    TINY[_name] = Decoding(TINY["llama"], batch=2, capacity=16, tokens=3, looped=_looped)
