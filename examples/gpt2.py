"""The perplexity of a pretrained GPT-2, written in plain fp32 JAX, in fp32, fp16 and bf16.

pip install '.[models]'
python examples/gpt2.py                                   # openai-community/gpt2, about 550 MB
python examples/gpt2.py --model FOLDER --text book.txt --tokens 8192
ampgraph dump examples/gpt2.py:example                    # needs no download
"""

import argparse
import functools
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import amp

Weights = dict[str, Any]  # Under the checkpoint's own names.
FILES = ("config.json", "tokenizer.json", "model.safetensors")
# Settings of config.json that change the architecture, and the only value of each that `logits` implements.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
    "n_inner": None,
}
POLICIES = {
    "fp16": amp.Policy(dtype="float16"),
    "bf16": amp.Policy(dtype="bfloat16"),
}


class Config(NamedTuple):
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    n_positions: int = 1024
    vocab_size: int = 50257
    layer_norm_epsilon: float = 1e-5


def logits(weights: Weights, tokens: Array, config: Config) -> Array:
    """The scores of the token after each of `tokens`. There is no cast here."""

    def linear(name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: Array) -> Array:
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + config.layer_norm_epsilon)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attention(name: str, x: Array) -> Array:
        q, k, v = linear(f"{name}.c_attn", x).reshape(len(x), 3, config.n_head, -1).swapaxes(0, 1)
        scores = jnp.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[-1])
        shares = jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), scores, -jnp.inf))
        return linear(f"{name}.c_proj", jnp.einsum("hqk,khd->qhd", shares, v).reshape(x.shape))

    h = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for block in (f"h.{i}" for i in range(config.n_layer)):
        h += attention(f"{block}.attn", norm(f"{block}.ln_1", h))
        h += linear(f"{block}.mlp.c_proj", jax.nn.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", h))))
    return norm("ln_f", h) @ weights["wte.weight"].T


def token_losses(weights: Weights, tokens: Array, config: Config) -> Array:
    """The negative log-likelihood of each token but the first."""
    log_probabilities = jax.nn.log_softmax(logits(weights, tokens[:-1], config))
    return -jnp.take_along_axis(log_probabilities, tokens[1:, None], axis=1)[:, 0]


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    d = config.n_embd
    block = {
        "ln_1": (d,),
        "attn.c_attn": (d, 3 * d),
        "attn.c_proj": (d, d),
        "ln_2": (d,),
        "mlp.c_fc": (d, 4 * d),
        "mlp.c_proj": (4 * d, d),
    }
    layers = {f"h.{i}.{name}": shape for i in range(config.n_layer) for name, shape in block.items()}
    shapes = {"wte.weight": (config.vocab_size, d), "wpe.weight": (config.n_positions, d)}
    for name, shape in {**layers, "ln_f": (d,)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes


def example() -> tuple[Callable[..., Array], tuple[Any, ...]]:
    """A function and its arguments, for `ampgraph dump`."""
    config = Config()
    weights = {
        name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in weight_shapes(config).items()
    }
    tokens = jax.ShapeDtypeStruct((config.n_positions + 1,), jnp.int32)
    return functools.partial(token_losses, config=config), (weights, tokens)


def fetch(model: str) -> list[Path]:
    """The paths of `FILES`, in a folder or from the hub."""
    if Path(model).is_dir():
        if missing := [name for name in FILES if not Path(model, name).is_file()]:
            sys.exit(f"{model} has no {', '.join(missing)}. A model folder holds {', '.join(FILES)}.")
        return [Path(model, name) for name in FILES]
    from huggingface_hub import hf_hub_download

    try:
        return [Path(hf_hub_download(model, name)) for name in FILES]
    except (OSError, ValueError) as error:
        sys.exit(f"{model} is not a folder, and the Hugging Face hub did not supply it: {error}")


def load(model: str) -> tuple[Weights, Config, Any]:
    """The fp32 weights, the configuration and the tokenizer."""
    from safetensors import safe_open
    from tokenizers import Tokenizer

    config_file, tokenizer_file, weights_file = fetch(model)
    settings = json.loads(config_file.read_text(encoding="utf-8"))
    for name, value in ASSUMED.items():
        if settings.get(name, value) != value:
            sys.exit(f"{model} has {name}={settings[name]!r}. This example implements only {value!r}.")
    config = Config(**{name: settings[name] for name in Config._fields if name in settings})

    weights = {}
    with safe_open(weights_file, framework="numpy") as file:
        stored = {name.removeprefix("transformer."): name for name in file.keys()}  # noqa: SIM118
        for name, shape in weight_shapes(config).items():
            if name not in stored or tuple(file.get_slice(stored[name]).get_shape()) != shape:
                sys.exit(f"{weights_file} has no {name} of shape {shape}, which its config.json calls for.")
            weights[name] = jnp.asarray(file.get_tensor(stored[name]), jnp.float32)
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    # From tokenizers 1.0 on, only a compiled tokenizer encodes.
    return weights, config, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def perplexity(
    losses_of: Callable[..., Array], weights: Weights, tokens: Sequence[int], config: Config
) -> float:
    """Over windows of the model's context length, so that every token but the first is predicted once."""
    run = jax.jit(functools.partial(losses_of, config=config))
    starts = range(0, len(tokens) - 1, config.n_positions)
    windows = (np.asarray(tokens[start : start + config.n_positions + 1]) for start in starts)
    return math.exp(sum(float(run(weights, window).sum()) for window in windows) / (len(tokens) - 1))


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: from Python's language reference)")
    parser.add_argument("--tokens", type=int, default=1024, help="how many to score (default: 1024)")
    parser.add_argument("--level", choices=("O1", "O2"), default="O1")
    options = parser.parse_args(argv)
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        text = (
            options.text.read_text(encoding="utf-8") if options.text else topics["objects"] + topics["types"]
        )
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")

    try:
        weights, config, tokenizer = load(options.model)
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Install the models extra: pip install '.[models]'")
    tokens = tokenizer.encode(text).ids[: options.tokens + 1]
    if len(tokens) < 2:
        parser.error("the text must have at least two tokens")

    print(f"Perplexity of {options.model} on {len(tokens) - 1} tokens")
    with jax.default_matmul_precision("highest"):  # A GPU's default for fp32 is TF32.
        results = {"fp32": perplexity(token_losses, weights, tokens, config)}
    print(f"{'fp32':20}{results['fp32']:.4f}")
    for name, policy in POLICIES.items():
        mixed = amp.autocast(token_losses, policy=policy, level=options.level)
        results[name] = perplexity(mixed, weights, tokens, config)
        print(f"{name:20}{results[name]:.4f}  {results[name] / results['fp32'] - 1:+.2%}")
    return results


if __name__ == "__main__":
    main()
