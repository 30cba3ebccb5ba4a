import json

import jax
import numpy as np
import pytest
from stock_models import product_dtypes

import amp
from examples import gpt2

TINY = gpt2.Config(n_layer=1, n_head=2, n_embd=16, n_positions=8, vocab_size=12)
RNG = np.random.default_rng(0)
WEIGHTS = {n: RNG.normal(0, 0.4, shape).astype(np.float32) for n, shape in gpt2.weight_shapes(TINY).items()}
TOKENS = RNG.integers(TINY.vocab_size, size=2 * TINY.n_positions + 1)


def reference_loss(context, target):
    """One prediction in float64, a head at a time. It sees no later token, so it needs no mask."""

    def linear(name, x):
        return x @ WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    def softmax(x):
        return np.exp(x) / np.exp(x).sum()

    h = WEIGHTS["wte.weight"][context].astype(np.float64) + WEIGHTS["wpe.weight"][: len(context)]
    q, k, v = (np.hsplit(part, 2) for part in np.hsplit(linear("h.0.attn.c_attn", norm("h.0.ln_1", h)), 3))
    heads = [softmax(k[i] @ q[i][-1] / np.sqrt(8)) @ v[i] for i in range(2)]
    h = h[-1] + linear("h.0.attn.c_proj", np.concatenate(heads))
    x = linear("h.0.mlp.c_fc", norm("h.0.ln_2", h))
    h += linear("h.0.mlp.c_proj", x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))))
    return -np.log(softmax(WEIGHTS["wte.weight"] @ norm("ln_f", h))[target])


@pytest.fixture
def folder(tmp_path):
    """A checkpoint as transformers saves one, with a token for each letter, and a text."""
    safetensors = pytest.importorskip("safetensors.numpy", reason="needs the models extra")
    pytest.importorskip("tokenizers", reason="needs the models extra")
    letters = "abcdefghijkl"
    model = {"type": "BPE", "vocab": {letter: i for i, letter in enumerate(letters)}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    (tmp_path / "config.json").write_text(json.dumps(TINY._asdict()))
    safetensors.save_file({f"transformer.{n}": w for n, w in WEIGHTS.items()}, tmp_path / "model.safetensors")
    (tmp_path / "text.txt").write_text("".join(letters[token] for token in TOKENS))
    return tmp_path


def run(folder):
    return gpt2.main(["--model", str(folder), "--text", str(folder / "text.txt")])


def change(results, name):
    return abs(results[name] / results["fp32"] - 1)


def test_perplexity_of_a_checkpoint_in_a_folder(folder, capsys):
    results = run(folder)
    losses = [reference_loss(TOKENS[(i - 1) // 8 * 8 : i], TOKENS[i]) for i in range(1, len(TOKENS))]
    assert results["fp32"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)
    assert 0 < change(results, "fp16") < 0.005
    assert 0 < change(results, "bf16") < 0.02
    assert f"on 16 tokens\n{'fp32':20}{results['fp32']:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"n_layer": 2}, "has no h.1.ln_1.weight"), ({"activation_function": "relu"}, "only 'gelu_new'")],
)
def test_a_checkpoint_that_does_not_fit_is_refused(folder, settings, message):
    (folder / "config.json").write_text(json.dumps(TINY._asdict() | settings))
    with pytest.raises(SystemExit, match=message):
        run(folder)


def test_a_missing_file_is_named(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(SystemExit, match=r"has no tokenizer\.json"):
        run(folder)


def test_example_needs_no_weights_and_runs_every_matmul_in_half():
    fn, (weights, tokens) = gpt2.example()
    assert all(isinstance(weight, jax.ShapeDtypeStruct) for weight in weights.values())
    assert sum(weight.size for weight in weights.values()) == 124_439_808
    assert product_dtypes(amp.autocast(fn, fuse=False), weights, tokens) == [{"bfloat16"}] * (12 * 6 + 1)


@pytest.mark.download
def test_the_published_checkpoint_keeps_its_perplexity():
    results = gpt2.main([])
    assert 10 < results["fp32"] < 100
    assert 0 < change(results, "fp16") < 0.005
    assert 0 < change(results, "bf16") < 0.02
