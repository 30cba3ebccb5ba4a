"""Flan-T5 overflows float16. Find where with `amp.check`, and cure it with `amp.calibrate`.

pip install '.[models]'
python examples/t5.py                                     # google/flan-t5-small, about 310 MB
python examples/t5.py --model FOLDER --save t5.toml
ampgraph check examples/t5.py:example --dtype float16
"""

import argparse
import functools
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import amp

Weights = dict[str, Any]  # Under the checkpoint's own names.
MODEL = "google/flan-t5-small"
FILES = ("config.json", "tokenizer.json", "model.safetensors")
# Settings of config.json that change the architecture, and the only value of each that `logits` implements.
ASSUMED = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
PAD = 0  # It also starts the decoder's input.

CALIBRATION = (
    ("Translate to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("What is the boiling point of water?", "Water boils at 100 degrees Celsius."),
    ("Is this review positive? The film was a waste of two hours.", "No, it is negative."),
    ("Summarize: The council voted on Monday to build a new bridge.", "A bridge will be built."),
)
HELD_OUT = (
    ("Translate to French: I would like a cup of coffee.", "Je voudrais une tasse de café, s'il vous plaît."),
    ("Who wrote the play Romeo and Juliet?", "The play was written by William Shakespeare in the 1590s."),
    ("Why is the sky blue?", "Air scatters blue light more strongly than it scatters red light."),
    (
        "Write a sentence about a dog and a ball.",
        "The dog chased the ball across the park and brought it back.",
    ),
    ("A shop has 12 apples and sells 5. How many are left?", "12 minus 5 is 7, so seven apples are left."),
    ("Translate to German: Where is the railway station?", "Entschuldigung, wo ist der nächste Bahnhof?"),
    ("Fix the grammar: She go to school every days.", "She goes to school every day of the week."),
    ("What is the capital of Japan?", "The capital of Japan is Tokyo, on the island of Honshu."),
    ("Give a tip for sleeping well.", "Go to bed at the same time each night and keep the room dark."),
    ("What do bees make?", "Bees make honey and wax from the nectar that they collect."),
    ("Summarize: Heavy rain closed three roads in the north.", "Roads in the north were closed by flooding."),
    ("Is a whale a fish?", "No, a whale is a mammal that breathes air and feeds its young on milk."),
)


class Config(NamedTuple):
    num_layers: int = 8
    num_decoder_layers: int = 8
    num_heads: int = 6
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 1024
    vocab_size: int = 32128
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6


def position_buckets(length: int, config: Config, *, causal: bool) -> np.ndarray:
    """[query, key]: a bucket for each near distance, and wider ones for far distances."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    count = config.relative_attention_num_buckets // (1 if causal else 2)
    distance, exact = np.maximum(-ahead, 0) if causal else np.abs(ahead), count // 2
    far = np.log(np.maximum(distance, 1) / exact) / math.log(config.relative_attention_max_distance / exact)
    far = np.minimum(exact + (far * (count - exact) + 1e-9).astype(int), count - 1)
    return np.where(distance < exact, distance, far) + (0 if causal else count * (ahead > 0))


def logits(weights: Weights, prompts: Array, answers: Array, config: Config) -> Array:
    """The scores of each token of `answers`, given those before it. There is no cast here."""

    def linear(name: str, x: Array) -> Array:
        return jnp.einsum("...i,oi->...o", x, weights[f"{name}.weight"])

    def norm(name: str, x: Array) -> Array:
        scale = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.layer_norm_epsilon)
        return x * scale * weights[f"{name}.weight"]

    def attention(name: str, x: Array, context: Array, keep: Any, bias: Array | None = None) -> Array:
        q, k, v = (
            linear(f"{name}.{part}", source).reshape(*source.shape[:2], config.num_heads, config.d_kv)
            for part, source in (("q", x), ("k", context), ("v", context))
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)  # T5 does not scale them.
        shares = jax.nn.softmax(jnp.where(keep, scores if bias is None else scores + bias, -1e9))
        return linear(f"{name}.o", jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(*x.shape[:2], -1))

    def feed_forward(name: str, x: Array) -> Array:
        return linear(f"{name}.wo", jax.nn.gelu(linear(f"{name}.wi_0", x)) * linear(f"{name}.wi_1", x))

    def stack(name: str, depth: int, tokens: Array, keep: Any, encoded: Array | None = None) -> Array:
        table = weights[f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        bias = table[position_buckets(tokens.shape[1], config, causal=encoded is not None)].transpose(2, 0, 1)
        h = weights["shared.weight"][tokens]
        for block in (f"{name}.block.{i}.layer" for i in range(depth)):
            x = norm(f"{block}.0.layer_norm", h)
            h += attention(f"{block}.0.SelfAttention", x, x, keep, bias)
            last = f"{block}.1"
            if encoded is not None:
                h += attention(f"{last}.EncDecAttention", norm(f"{last}.layer_norm", h), encoded, in_prompt)
                last = f"{block}.2"
            h += feed_forward(f"{last}.DenseReluDense", norm(f"{last}.layer_norm", h))
        return norm(f"{name}.final_layer_norm", h)

    in_prompt = (prompts != PAD)[:, None, None, :]
    encoded = stack("encoder", config.num_layers, prompts, in_prompt)
    before = jnp.pad(answers[:, :-1], ((0, 0), (1, 0)), constant_values=PAD)
    earlier = np.tri(answers.shape[1], dtype=bool)
    return linear("lm_head", stack("decoder", config.num_decoder_layers, before, earlier, encoded))


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    d, inner = config.d_model, config.num_heads * config.d_kv
    attention = {"q": (inner, d), "k": (inner, d), "v": (inner, d), "o": (d, inner)}
    feed_forward = {"wi_0": (config.d_ff, d), "wi_1": (config.d_ff, d), "wo": (d, config.d_ff)}
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("shared", "lm_head"), (config.vocab_size, d))
    for name, depth, kinds in (
        ("encoder", config.num_layers, ("SelfAttention", "DenseReluDense")),
        ("decoder", config.num_decoder_layers, ("SelfAttention", "EncDecAttention", "DenseReluDense")),
    ):
        biases = (config.relative_attention_num_buckets, config.num_heads)
        shapes[f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias"] = biases
        shapes[f"{name}.final_layer_norm"] = (d,)
        for block in range(depth):
            for place, kind in enumerate(kinds):
                layer, parts = (
                    f"{name}.block.{block}.layer.{place}",
                    attention if "Att" in kind else feed_forward,
                )
                shapes[f"{layer}.layer_norm"] = (d,)
                shapes |= {f"{layer}.{kind}.{part}": shape for part, shape in parts.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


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


def load(model: str = MODEL) -> tuple[Weights, Config, Any]:
    """The fp32 weights, the configuration and the tokenizer."""
    from safetensors import safe_open
    from tokenizers import Tokenizer

    config_file, tokenizer_file, weights_file = fetch(model)
    settings = json.loads(config_file.read_text(encoding="utf-8"))
    for name, value in ASSUMED.items():
        if settings.get(name) != value:
            sys.exit(f"{model} has {name}={settings.get(name)!r}. This example implements only {value!r}.")
    config = Config(**{name: settings[name] for name in Config._fields if name in settings})

    weights = {}
    with safe_open(weights_file, framework="numpy") as file:
        stored = set(file.keys())
        for name, shape in weight_shapes(config).items():
            if name not in stored or tuple(file.get_slice(name).get_shape()) != shape:
                sys.exit(f"{weights_file} has no {name} of shape {shape}, which its config.json calls for.")
            weights[name] = jnp.asarray(file.get_tensor(name), jnp.float32)
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    # From tokenizers 1.0 on, only a compiled tokenizer encodes.
    return weights, config, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def encode(tokenizer: Any, pairs: Sequence[tuple[str, str]]) -> tuple[np.ndarray, ...]:
    """The prompts' tokens and the answers', each padded to a multiple of 8."""

    def padded(texts: Sequence[str]) -> np.ndarray:
        rows = [list(tokenizer.encode(text).ids) for text in texts]
        length = math.ceil(max(map(len, rows)) / 8) * 8
        return np.array([row + [PAD] * (length - len(row)) for row in rows], np.int32)

    return tuple(map(padded, zip(*pairs, strict=True)))


def example() -> tuple[Callable[..., Array], tuple[Any, ...]]:
    """A function and its arguments, for `ampgraph check` and `ampgraph calibrate`."""
    weights, config, tokenizer = load()
    return functools.partial(logits, config=config), (weights, *encode(tokenizer, CALIBRATION))


class Outcome(NamedTuple):
    report: Any
    policy: amp.Policy
    half_share: float
    finite: bool
    agreement: float


def main(argv: Sequence[str] | None = None) -> Outcome:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--save", metavar="FILE", help="write the policy here")
    options = parser.parse_args(argv)
    try:
        weights, config, tokenizer = load(options.model)
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Install the models extra: pip install '.[models]'")
    model = functools.partial(logits, config=config)
    batch = (weights, *encode(tokenizer, CALIBRATION))

    report = amp.check(model, *batch, dtype="float16")
    print(report, end="\n\n", flush=True)
    policy = amp.calibrate(model, [batch], dtype="float16")
    print(policy.to_toml())
    if options.save:
        policy.save(options.save)

    prompts, answers = encode(tokenizer, HELD_OUT)
    mixed = amp.autocast(model, policy=policy)
    with jax.default_matmul_precision("highest"):  # A GPU's default for fp32 is TF32.
        wanted = np.asarray(jax.jit(model)(weights, prompts, answers))
    got = np.asarray(jax.jit(mixed)(weights, prompts, answers))
    same = (got.argmax(-1) == wanted.argmax(-1))[answers != PAD]
    share, finite = mixed.report(weights, prompts, answers).half_flops_share, bool(np.isfinite(got).all())
    print(f"{share:.1%} of matmul FLOPs have half operands. On {len(prompts)} other prompts, the logits are")
    print(f"{'finite' if finite else 'NOT finite'}, and {same.sum()} of {same.size} top-1 tokens match fp32.")
    return Outcome(report, policy, share, finite, float(same.mean()))


if __name__ == "__main__":
    main()
