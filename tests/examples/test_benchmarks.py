import importlib
import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import dense_extras, fused_nodes

import amp
from amp.graph._compat import MOSAIC_LACKS
from amp.graph._kernels import lookup, projections

FOLDER = Path(__file__).parents[2] / "examples" / "benchmarks"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    # The script sets these where they are unset, and they must not outlive the test.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.1")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "default")
    return importlib.import_module("run")


@pytest.fixture
def rows(run, tmp_path):
    def measured(workload, *options, status=0):
        assert run.main([workload, "--tiny", "--json", str(tmp_path / "out.json"), *options]) == status
        return {row["contender"]: row for row in json.loads((tmp_path / "out.json").read_text())[workload]}

    return measured


@pytest.fixture
def cudnn_anywhere(run, monkeypatch):
    """The peers' code for cuDNN, on XLA's attention."""
    attention = jax.nn.dot_product_attention

    def on_xla(*args, implementation=None, **options):
        return attention(*args, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", on_xla)
    monkeypatch.setattr(run.contenders, "has_cudnn", lambda: True)


def random_params(workload):
    """Large enough for attention to matter, and nothing to compile."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), workload.shapes()[0])


def test_a_scaled_contender_is_checked_and_timed(rows):
    found = rows("unet", "--only", "unet:ops-O1-fp16", "gpt2:O2", "--rounds", "3")
    assert list(found) == ["fp32", "ops-O1-fp16"]
    assert 0 < found["ops-O1-fp16"]["gradient error"] < 0.05
    for row in found.values():
        fastest, middle, slowest = sorted(row["turns"])
        assert fastest > 0 and (row["ms"], row["spread"]) == (middle, (slowest - fastest) / 2)


def test_dropout_is_checked_against_an_untimed_reference_and_profiled(rows, capsys):
    found = rows("bert", "--only", "O2", "--untimed-fp32", "--kernels")
    assert found["fp32"]["ms"] is None and found["fp32"]["failure"] is None
    assert 0 < found["O2"]["gradient error"] < 0.02  # So the masks are the same.
    times = [kernel["ms"] for kernel in found["O2"]["kernels"]]
    assert times == sorted(times, reverse=True) and times[0] > 0
    assert any("block0" in kernel["origin"] for kernel in found["O2"]["kernels"])
    assert "ms in kernels" in capsys.readouterr().out


def test_wrong_and_broken_contenders_are_reported_and_the_rest_timed(run, rows, monkeypatch, capsys):
    def steeper(workload):  # The right loss, with twice its gradient.
        return lambda *args: 2 * (loss := workload.written()(*args)) - jax.lax.stop_gradient(loss)

    monkeypatch.setitem(run.contenders.TRAINING, "O1", run.contenders.Contender(steeper))
    monkeypatch.setitem(run.contenders.TRAINING, "O2", run.contenders.Contender(lambda workload: 1 / 0))
    found = rows("gpt2", "--only", "O1", "O2", status=1)
    assert found["O1"]["ms"] is None and found["O1"]["gradient error"] == pytest.approx(1, abs=0.01)
    assert found["O2"]["ms"] is None and "ZeroDivisionError" in found["O2"]["failure"]
    assert found["fp32"]["ms"] > 0
    assert "failed check" in capsys.readouterr().out


def test_decoding_is_checked_and_timed(rows, cudnn_anywhere):
    found = rows("decode-loop", "--only", "inference", "flax-cudnn", "--untimed-fp32")
    assert all(row["ms"] > 0 for row in found.values())
    assert all(0 < found[label]["logit error"] < 0.02 for label in ("inference", "flax-cudnn"))


def test_pytorch_has_the_gradient_of_the_textbook_model(rows):
    pytest.importorskip("torch")
    row = rows("gpt2", "--only", "torch")["torch"]
    assert row["ms"] > 0 and 0 < row["gradient error"] < 0.02


def test_decoding_chooses_what_the_whole_model_predicts(run):
    workload = run.catalogue.load("decode-call", tiny=True)
    params, (_, caches, text, _) = random_params(workload), workload.shapes()
    caches = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), caches)
    text = np.full(text.shape, -1, np.int32)
    text[:, :2] = prompt = [[5, 6], [7, 8]]
    advance = jax.jit(workload.written())
    for position in range(workload.capacity):
        caches, text, _ = advance(params, caches, text, position)
    text = np.asarray(text)
    logits, _ = jax.jit(workload.trained.model.apply)({"params": params}, text, np.ones_like(text))
    np.testing.assert_array_equal(text[:, :2], prompt)
    np.testing.assert_array_equal(text[:, 2:], np.argmax(np.asarray(logits), -1)[:, 1:-1])


def test_the_scanned_llama_is_the_unrolled_one(run):
    workload = run.catalogue.load("llama-scan", tiny=True)
    params = random_params(workload)
    layers = {f"block{i}": jax.tree.map(lambda x, i=i: x[i], params["blocks"]) for i in range(2)}
    unrolled = jax.jit(workload.written(scanned=False))(params | layers, *workload.batch())
    np.testing.assert_allclose(jax.jit(workload.written())(params, *workload.batch()), unrolled, rtol=1e-5)


@pytest.mark.parametrize("name", ["moe", "vit"])
def test_the_peers_shortcuts_for_cudnn_keep_the_loss(run, cudnn_anywhere, name):
    workload = run.catalogue.load(name, tiny=True)
    args = random_params(workload), *workload.batch()
    plain, short = (jax.jit(workload.written(cudnn=cudnn))(*args) for cudnn in (False, True))
    np.testing.assert_allclose(short, plain, rtol=1e-5)


@pytest.mark.parametrize("name", ["gemma", "convnext"])
def test_the_bf16_peer_has_no_product_in_fp32(run, name):
    workload = run.catalogue.load(name, tiny=True)
    equations = jax.make_jaxpr(run.contenders.flax_bf16(workload))(*workload.shapes()).eqns
    products = [e for e in equations if e.primitive.name in ("dot_general", "conv_general_dilated")]
    assert {x.aval.dtype for e in products for x in e.invars} == {jnp.dtype("bfloat16")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["gpt3"], "unknown workload"),
        (["--only", "vit:jmp"], "unknown contender"),
        (["--rounds", "0"], "at least"),
    ],
)
def test_bad_options_are_refused(run, capsys, options, message):
    with pytest.raises(SystemExit):
        run.main(["--tiny", *options])
    assert message in capsys.readouterr().err


# As in the released checkpoints, with BERT's head and without its pooler.
@pytest.mark.parametrize(
    ("target", "count"),
    [("llama", 1_235_814_400), ("bert", 109_514_298), ("vit", 86_567_656), ("convnext", 28_589_128)],
)
def test_the_targets_are_the_published_models_as_shapes(run, target, count):
    _, args = getattr(importlib.import_module("targets"), target)()
    assert all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(args))
    assert sum(math.prod(x.shape) for x in jax.tree.leaves(args[0])) == count


HEAD = {"cross-entropy": 1, "centring": 1, "lookup": 1}


@pytest.mark.parametrize(
    ("target", "kinds"),
    [
        ("gpt2", {"attention": 12, "mlp": 12, "layer-norm": 25, "padding": 1, **HEAD}),
        ("resnet50", {"variance": 53, "norm": 53, "pooling": 1, "stem": 1, "cross-entropy": 1}),
        ("unet", {"variance": 14, "norm": 14, "upsampling": 3}),
        ("llama", {"attention": 16, "mlp": 16, "layer-norm": 33, **HEAD}),
        (
            "moe",
            {
                "attention": 4,
                "mlp": 4,
                "ragged_dot": 4,
                "permutation": 8,
                "layer-norm": 9,
                **HEAD,
            },
        ),
        ("vit", {"attention": 12, "mlp": 12, "layer-norm": 24, "patches": 1, "cross-entropy": 1}),
        ("convnext", {"depthwise": 18, "mlp": 18, "layer-norm": 22, "patches": 1, "cross-entropy": 1}),
    ],
)
def test_the_rewrites_fire_on_the_full_sizes(run, monkeypatch, target, kinds):
    for kernel in (lookup, projections):  # Without a GPU, the tests have four devices.
        monkeypatch.setattr(kernel, "most_devices", lambda _: 1)
    fn, args = getattr(importlib.import_module("targets"), target)()
    report = amp.autocast(fn, level="O2", device="H100").report(*args)
    found = [kind for kind, made, _ in report.fusions if made]
    if target in ("llama", "moe") and "concatenate" in MOSAIC_LACKS:  # Attention cannot take the rotation.
        kinds = kinds | {"projections": kinds["attention"]}
    assert {kind: found.count(kind) for kind in found} == kinds
    assert report.half_flops_share > 0.999


@pytest.mark.parametrize("target", ["gemma", "bert"])
def test_masks_caps_and_dropout_need_no_dense_operand(run, target):
    fn, args = getattr(importlib.import_module("targets"), target)()
    nodes = fused_nodes(amp.autocast(fn, level="O2", device="H100"), "attention", *args)
    assert [dense_extras(node.fused.call.settings) for node in nodes] == [[]] * {"gemma": 4, "bert": 12}[
        target
    ]


def test_attention_alone_is_timed_beside_its_peers(run, capsys):
    assert importlib.import_module("attention").main(["gemma", "--tiny"]) == 0
    assert capsys.readouterr().out.count("±") == 3
