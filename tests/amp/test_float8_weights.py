"""Which matmuls of FP8 weights get the kernel for a few rows, and what it takes along."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forms.float8_weights import OTHER_NORMS, RMS_NORMS, case
from hopper import ON_GPU, autocast, fused_nodes, rows, stand_ins_expected
from jax import P, lax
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


def has_norm(norm, count=4, **options):
    fn, *args = case(norm=norm, rows=count)
    (node,) = fused_nodes(autocast(fn, **options), KIND, *args)
    return node.fused.call.settings.rms is not None


@pytest.mark.parametrize("name", RMS_NORMS | OTHER_NORMS)
def test_only_an_rms_norm_is_taken_along(name):
    assert has_norm((RMS_NORMS | OTHER_NORMS)[name]) == (name in RMS_NORMS)


@pytest.mark.parametrize("name", RMS_NORMS)
def test_so_is_the_norm_of_a_single_row(name):
    fn, *args = case(norm=RMS_NORMS[name], rows=1)
    assert has_norm(RMS_NORMS[name], 1)
    assert distance(compiled(autocast(fn))(*args), fn(*args)) < TOLERANCE["bfloat16"]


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


AROUND = {
    "a checkpoint": jax.checkpoint,
    "a branch": lambda layer: lambda x, w: lax.cond(x[0, 0] > 0, layer, lambda x, w: -layer(x, w), x, w),
    "a loop": lambda layer: lambda x, w: lax.fori_loop(0, 2, lambda _, x: jax.checkpoint(layer)(x, w), x),
    "a while loop": lambda layer: (
        lambda x, w: lax.fori_loop(0, 2 + (x[0, 0] > 9), lambda _, x: layer(x, w), x)
    ),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_stack_is_read_where_it_lies_inside_the_bodies_of_a_scans_body(name):
    layer = AROUND[name](lambda x, w: x + jnp.tanh(x @ w[0]) @ w[1])

    def fn(stacks, x):
        return lax.scan(lambda x, w: (layer(x, w), None), x, stacks)[0]

    x, serve = normal(2, 4, 128) + 3, served(fn)
    stacks, _ = serve.cast([normal(i, 3, 128, 128, scale=0.04) for i in range(2)], x)
    made, details = zip(*rows(serve, KIND, stacks, x), strict=True)
    assert all(made) and "fetching the next" in details[0]
    assert not re.search(r"stablehlo\.\w*slice.*f8E4M3", for_cuda(serve, stacks, x))
    wanted = fn([w["rounded"].astype(jnp.float32) * w["channel_scale"] for w in stacks], x)
    assert distance(compiled(serve)(stacks, x) - x, wanted - x) < TOLERANCE["bfloat16"]


def test_the_layers_of_a_stack_share_their_kernels():
    def fn(stack, x):
        for i in range(len(stack)):
            x = jnp.tanh(x @ stack[i])
        return x

    serve = served(fn)
    args = serve.cast(normal(0, 9, 128, 128, scale=0.1), normal(1, 4, 128))
    assert for_cuda(serve, *args).count("custom_call @mosaic_gpu") == 2  # The last has none ahead.


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("split", ["rows", "weights"])
@pytest.mark.parametrize("scanned", [False, True])
def test_it_runs_inside_a_shard_map(split, scanned):
    def model(total):
        def layer(x, w):
            return total(jnp.tanh(x @ w[0]) @ w[1]), None

        return lambda w, x: (lax.scan(layer, x, w) if scanned else layer(x, [each[1] for each in w]))[0]

    whole = served(model(lambda y: y))
    args = whole.cast(
        [normal(0, 2, 128, 256, scale=0.1), normal(1, 2, 256, 128, scale=0.1)], normal(2, 4, 128)
    )
    fn, specs = whole, (P(), P("d"))
    if split == "weights":
        down = {"rounded": P(None, "d"), "channel_scale": P()}
        fn, specs = served(model(lambda y: lax.psum(y, "d"))), ([P(None, None, "d"), down], P())
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("d",))
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=specs[1])
    assert distance(jax.jit(mapped)(*args), compiled(whole)(*args)) < TOLERANCE["bfloat16"]
    assert for_cuda(mapped, *args).count("custom_call @mosaic_gpu") == 2


def test_sums_of_different_lengths_do_not_share_a_launch():
    def fn(w, x):
        return jnp.tanh((x @ w[0]).sum(1) + jnp.tensordot(x, w[1], 2))

    serve = served(fn)
    args = serve.cast(
        [normal(0, 128, 128, scale=0.03), normal(1, 2, 128, 128, scale=0.03)], normal(2, 4, 2, 128)
    )
    assert len(fused_nodes(serve, KIND, *args)) == 2
    assert distance(compiled(serve)(*args), compiled(served(fn, fuse=False))(*args)) < TOLERANCE["bfloat16"]


def test_a_vmap_may_have_no_examples():
    fn, w, stored = case()
    mapped = jax.vmap(jax.jit(lambda x: autocast(fn)(w | {"x": x}, stored)))
    assert "mosaic" not in for_cuda(mapped, np.zeros((0, 4, 128), np.float32))


def test_check_does_not_pass_weights_that_it_has_not_rounded():
    model = Decoder(width=128, depth=1)
    serve, given = served(model.step), model.arguments()
    with pytest.raises(ValueError, match="are not examined"):
        amp.check(serve, *given)
    with pytest.raises(TypeError, match="as they were before `cast`"):
        amp.check(serve, *serve.cast(*given), dtype="bfloat16")
    assert amp.check(serve, *given, dtype="bfloat16").ok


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
