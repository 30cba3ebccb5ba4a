import functools

import jax
import numpy as np
import pytest

import amp
from examples import t5

TINY = t5.Config(1, 1, num_heads=2, d_model=16, d_kv=8, d_ff=32, vocab_size=24)
OVERFLOWING = [f"encoder.block.{block}.layer.1.DenseReluDense.wo.weight" for block in (6, 7)]


def test_a_tiny_t5_with_a_large_feed_forward_is_cured():
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.2, shape).astype("f") for name, shape in t5.weight_shapes(TINY).items()}
    for part, gain in (("wi_1", 3e3), ("wo", 3e3)):
        weights[f"encoder.block.0.layer.1.DenseReluDense.{part}.weight"] *= gain
    prompts, answers = rng.integers(1, 24, (2, 2, 8))
    prompts[0, 5:] = t5.PAD
    model = functools.partial(t5.logits, config=TINY)
    policy = amp.calibrate(model, [(weights, prompts, answers)], dtype="float16")
    assert "param:encoder.block.0.layer.1.DenseReluDense.wo.weight" in (*policy.wide, *policy.deny)
    got, wanted = (jax.jit(f)(weights, prompts, answers) for f in (amp.autocast(model, policy=policy), model))
    np.testing.assert_allclose(got, wanted, atol=5e-3)


def test_position_buckets():
    both_ways, causal = (t5.position_buckets(200, t5.Config(), causal=causal) for causal in (False, True))
    assert both_ways[0, [0, 1, 7, 8, 11, 12, 16, 199]].tolist() == [0, 17, 23, 24, 24, 25, 26, 31]
    assert causal[[0, 1, 15, 16, 18, 19, 199], 0].tolist() == [0, 1, 15, 16, 16, 17, 31]


@pytest.mark.download
def test_the_logits_are_those_of_transformers():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    weights, config, tokenizer = t5.load()
    prompts, answers = t5.encode(tokenizer, t5.CALIBRATION)
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(t5.MODEL).eval()
    with torch.no_grad():
        ids, labels = (torch.tensor(tokens).long() for tokens in (prompts, answers))
        wanted = theirs(input_ids=ids, attention_mask=ids != t5.PAD, labels=labels).logits.numpy()
    with jax.default_matmul_precision("highest"):
        got = jax.jit(functools.partial(t5.logits, config=config))(weights, prompts, answers)
    np.testing.assert_allclose(got, wanted, atol=1e-3)


@pytest.mark.download
def test_flan_t5_is_found_and_cured():
    outcome = t5.main([])
    assert [culprit.weight for culprit in outcome.report.culprits] == [f"weights/{w}" for w in OVERFLOWING]
    assert {f"param:{name}" for name in OVERFLOWING} <= set(outcome.policy.wide)
    assert outcome.finite and outcome.half_share >= 0.95 and outcome.agreement >= 0.99
