"""Which matmuls of FP8 weights get the kernel for a few rows, and what it takes along."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forms.float8_weights import OTHER_NORMS, RMS_NORMS, case
from hopper import ON_GPU, autocast, fused_nodes, rows, stand_ins_expected
from jax import lax
from mixed import TOLERANCE, compiled, distance, normal
from small_decoder import Decoder

import amp
from amp.graph._kernels import thin

pytestmark = stand_ins_expected
KIND = "float8-weights"


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr(thin, "most_devices", lambda _: 1)


def served(fn, **options):
    return amp.inference(
        fn, dtype="float8", float8_min_size=128, device=None if ON_GPU else "H100", **options
    )


def for_cuda(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def has_norm(norm, **options):
    fn, *args = case(norm=norm)
    (node,) = fused_nodes(autocast(fn, **options), KIND, *args)
    return node.fused.call.settings.rms is not None


@pytest.mark.parametrize("name", RMS_NORMS | OTHER_NORMS)
def test_only_an_rms_norm_is_taken_along(name):
    assert has_norm((RMS_NORMS | OTHER_NORMS)[name]) == (name in RMS_NORMS)


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"unfused": ["layer-norm"]}, {"deny": ["rsqrt"]}])
def test_a_norm_stays_outside_in_fp16_or_if_the_user_says_so(options):
    assert not has_norm(RMS_NORMS["an RMS norm"], **options)


def test_rows_of_any_size_are_normalised():
    fn, w, stored = case(norm=RMS_NORMS["an RMS norm"])
    w["x"] = w["x"] * np.float32([[0], [1e-12], [1], [1e15]])
    got, wanted = (np.asarray(compiled(f)(w, stored)) for f in (autocast(fn), fn))
    assert not got[0].any() and max(map(distance, got[1:], wanted[1:])) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("layers", "loop"), [("listed", None), ("stacked", "while"), ("scanned", None), ("scanned", "fori")]
)
def test_a_decoder_reads_its_weights_where_they_lie(layers, loop):
    model = Decoder(layers=layers, width=128)
    fn = model.looped(loop) if loop else model.step
    serve, unfused = served(fn), served(fn, unfused=[KIND])
    args = serve.cast(*model.arguments())
    made, details = zip(*rows(serve, KIND, *args), strict=True)
    assert made == (True,) * (4 if layers == "scanned" else 8)
    assert "with the norm before it" in details[0]
    assert ["fetching the next" in detail for detail in details] == [*made[1:], False]
    assert distance(compiled(serve)(*args), compiled(unfused)(*args)) < TOLERANCE["bfloat16"]
    assert not re.search(r"stablehlo\.(\w*slice|transpose|convert).*f8E4M3", for_cuda(serve, *args))


@pytest.mark.parametrize("options", [{"reverse": True}, {"unroll": 2}])
def test_a_scan_gives_each_trip_its_own_weight(options):
    def fn(stack, shifts, x):
        return lax.scan(lambda x, own: (jnp.tanh(x @ own[0] + own[1]), x), x, (stack, shifts), **options)

    given = normal(0, 5, 128, 128, scale=0.08), normal(1, 5, 128), normal(2, 4, 128)
    serve = served(fn)
    stack, *rest = args = serve.cast(*given)
    assert fused_nodes(serve, KIND, *args)
    wanted = fn(stack["rounded"].astype(jnp.float32) * stack["channel_scale"], *given[1:])
    assert distance(compiled(serve)(stack, *rest), wanted) < TOLERANCE["bfloat16"]


def test_weights_of_one_input_share_launches():
    def fn(weights, x):
        return jnp.tanh(sum(jnp.tanh(x @ weight) for weight in weights)) @ normal(0, 128, 8)

    serve = served(fn)
    args = serve.cast([normal(i, 128, 128, scale=0.1) for i in range(6)], normal(9, 4, 128))
    assert [len(node.outputs) for node in fused_nodes(serve, KIND, *args)] == [4, 2]
    assert distance(compiled(serve)(*args), compiled(served(fn, fuse=False))(*args)) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("mapped", "examples", "launches"), [("x", 3, 1), ("x", 17, 0), ("gain", 3, 0), ("stored", 3, 0)]
)
def test_under_vmap_it_runs_while_the_rows_are_few_and_share_a_weight(mapped, examples, launches):
    fn, w, stored = case(norm=RMS_NORMS["an RMS norm"])
    given = w | {"stored": stored}
    stack = np.stack([np.roll(given[mapped], i, 0) for i in range(examples)])

    def over_examples(fn):
        return jax.vmap(lambda one: fn(own := given | {mapped: one}, own["stored"]))

    ours = over_examples(jax.jit(autocast(fn)))
    assert distance(compiled(ours)(stack), over_examples(fn)(stack)) < TOLERANCE["bfloat16"]
    assert for_cuda(ours, stack).count("custom_call @mosaic_gpu") == launches


def test_an_export_holds_plain_ops():
    model = Decoder(layers="scanned", width=128)
    serve = served(model.step)
    exported = jax.export.export(jax.jit(serve), platforms=["cuda", "cpu"])(
        *(args := serve.cast(*model.arguments()))
    )
    assert "mosaic" not in exported.mlir_module()
    assert distance(exported.call(*args), compiled(serve)(*args)) < TOLERANCE["bfloat16"]


def test_on_several_devices_the_matmuls_stay_as_they_are(monkeypatch):
    monkeypatch.setattr(thin, "most_devices", lambda _: 2)
    fn, *args = case()
    ((made, detail),) = rows(autocast(fn), KIND, *args)
    assert not made and "several devices" in detail
