"""Our attention kernel itself: on a Hopper GPU, and without one lowered for CUDA and in the interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import fused_nodes, stand_ins_expected
from joint_forms import JOINTS, joint_attention
from mixed import TOLERANCE, distance, normal, with_gradient
from random_attention import LOWEST, Form, random_form

import amp
from amp._passes.precision import bandwidth
from amp.graph import _compat
from amp.graph._device import default_device
from amp.graph._kernels.attention import flash
from amp.graph._kernels.attention import learned as of_extras
from amp.graph._kernels.attention.hopper import backward, sweep

ON_HOPPER = default_device().capability == (9, 0)
pytestmark = [pytest.mark.kernels, stand_ins_expected]
on_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")

# Between them, these take every path in the kernels.
FORMS = {
    "rows that see nothing": Form(150, 150, group=2, masks=("causal", "left padding"), weight="dropout"),
    "no mask": Form(70, 270, size=40, value_size=16, dtype="float16"),
    "wide heads": Form(130, 130, size=192, value_size=128, score="cap", masks=("window",), sink=True),
    "dense operands": Form(
        64, 100, batch=2, score="bias", masks=("dense",), fill="added", weight="head mask"
    ),
    "empty rows": Form(200, 200, score="alibi", masks=("chunks", "right padding"), fill="argument"),
    "full shared memory": Form(64, 130, size=256, value_size=256, masks=("dense",), weight="dropout"),
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(flash, "plain_ops_are_faster", lambda plan: False)
    monkeypatch.setattr(bandwidth, "LARGE_ARRAY", 2**40)


def by_flash(fn, *args, **options):
    mixed = amp.autocast(fn, device="H100", **options)
    details = [detail for kind, _, detail in mixed.report(*args).fusions if kind == "attention"]
    assert details and all(detail.startswith("the flash kernel") for detail in details), details
    return mixed


def in_fp32(fn, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(fn)(*jax.device_put(args, jax.devices("cpu")[0]))


def assert_agrees(form):
    args = form.arguments()
    got = jax.jit(with_gradient(by_flash(form, *args, dtype=form.dtype)))(*args)
    assert distance(got, in_fp32(with_gradient(form), *args)) < TOLERANCE[form.dtype], form


@each_form
def test_it_lowers_for_cuda(form):
    args = form.arguments()
    traced = jax.jit(with_gradient(by_flash(form, *args, dtype=form.dtype))).trace(*args)
    calls = traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu")
    assert calls == 3 + (form.size > 128) + (form.score == "bias")


@each_form
def test_it_agrees_with_fp32(form, kernel_runs):
    assert_agrees(form)


def test_a_learned_factor_needs_no_mask(kernel_runs):
    def fn(w):
        q, k, v, factor = w
        return (jax.nn.softmax(q @ k.mT / 4) * factor) @ v

    w = (*normal(0, 3, 1, 2, 64, 16), 1 + normal(1, 1, 2, 1, 64, scale=0.1))
    got = jax.jit(with_gradient(by_flash(fn, w, dtype="float16")))(w)
    assert distance(got, in_fp32(with_gradient(fn), w)) < TOLERANCE["float16"]


def under_masks(w, masks):
    s = jnp.einsum("bqhd,bkhd->bhqk", w["q"], w["k"]) / 16
    s = jnp.where(functools.reduce(jnp.logical_and, masks), s, LOWEST)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(s), w["v"])


def test_more_masks_than_fit_beside_the_widest_heads(kernel_runs):
    learned, _ = Form(64, 200, size=256, value_size=256).arguments()
    masks = [normal(i, 1, 1, 64, 200) > -1 for i in range(3)]
    got = jax.jit(with_gradient(by_flash(under_masks, learned, masks)))(learned, masks)
    assert distance(got, in_fp32(with_gradient(under_masks), learned, masks)) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("size", "masks", "resident", "looks_for_idle_blocks"),
    [
        (64, 0, 3, True),
        (64, 1, 3, False),
        (128, 0, 2, False),
        (256, 1, 1, True),
        (256, 2, 1, False),
        (256, 5, 1, True),
    ],
)
def test_shared_memory_is_not_spent_at_the_cost_of_a_thread_block(
    monkeypatch, size, masks, resident, looks_for_idle_blocks
):
    jobs = {}

    def launch(job, body):
        jobs[job.name] = job
        return sweep.launch(job, body)

    monkeypatch.setattr(backward, "launch", launch)
    args = (
        Form(64, 64, size=size, value_size=size).arguments()[0],
        [np.ones(64, bool), *np.ones((masks, 64, 64), bool)],
    )
    jax.jit(with_gradient(by_flash(under_masks, *args))).trace(*args).lower(lowering_platforms=("cuda",))
    job = jobs["flash_query_gradient"]
    assert (sweep.resident_blocks(job), job.reduction_bytes > 0) == (resident, looks_for_idle_blocks)


@on_hopper
@pytest.mark.parametrize("seed", range(64))
def test_a_sweep_agrees_with_fp32(seed):
    assert_agrees(random_form(seed))


def assert_reads_in_place(name, *sizes, **options):
    fn, args = joint_attention(name, *sizes)
    mixed = by_flash(fn, *args, **options)
    assert fused_nodes(mixed, "attention", *args)[0].fused.call.settings.joint
    got = jax.jit(with_gradient(mixed))(*args)
    assert distance(got, in_fp32(with_gradient(fn), *args)) < TOLERANCE[options.get("dtype", "bfloat16")]


@pytest.mark.parametrize(
    ("name", "size"), [("split", 40), ("each group in turn", 8), ("keys and values, by head", 136)]
)
def test_it_reads_and_writes_a_joint_array(kernel_runs, name, size):
    assert_reads_in_place(name, 1, 20, 2, size)


@pytest.mark.parametrize(("name", "size", "in_place"), [("by head", 64, 1), ("split", 256, 2)])
def test_the_gradient_of_a_joint_array_is_written_in_place(name, size, in_place):
    fn, args = joint_attention(name, 2, 70, 2, size)
    traced = jax.jit(with_gradient(by_flash(fn, *args))).trace(*args)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    assert sum("@mosaic_gpu" in x and "output_operand_alias<" in x for x in lines) == in_place


@on_hopper
@pytest.mark.parametrize(("i", "name"), list(enumerate(JOINTS)))
def test_every_joint_array_agrees_with_fp32(i, name):
    size, dtype = (64, 40, 128, 256)[i % 4], ("bfloat16", "float16")[i % 2]
    assert_reads_in_place(name, 3, 197, 3, size, dtype=dtype, level="O2")


@pytest.mark.parametrize("score", ["bias", "temperature"])
def test_learned_extras_in_several_chunks(kernel_runs, monkeypatch, score):
    monkeypatch.setattr(of_extras, "_SCORES_A_CHUNK", 1)
    assert_agrees(Form(140, 70, group=2, score=score, masks=("window",), weight="dropout", sink=True))


def test_dropout_draws_the_bits_of_the_original(kernel_runs):
    """With equal scores and one-hot values, the result is the mask."""
    form = Form(70, 64, batch=2, weight="dropout")
    learned, data = form.arguments()
    learned |= {
        "q": 0 * learned["q"],
        "v": np.broadcast_to(np.eye(64, dtype="f")[:, None], learned["v"].shape),
    }
    kept = jax.jit(by_flash(form, learned, data))(learned, data) > 0
    assert np.array_equal(kept.swapaxes(1, 2), jax.random.bernoulli(data["key"], 0.8, (2, 1, 70, 64)))


def test_hidden_blocks_are_not_read(kernel_runs):
    """A product with a weight of zero would still spread NaN."""
    form = Form(256, 256, masks=("documents",))
    learned, data = form.arguments()
    data["of query"] = data["of key"] = (np.arange(256) >= 128).astype(np.int32)[None]
    spoiled = learned | {name: learned[name].copy() for name in "qkv"}
    for name in "qkv":
        spoiled[name][:, 128:] = np.nan
    both = jax.jit(with_gradient(by_flash(form, learned, data, level="O2")))
    (out, grads), (clean_out, clean_grads) = both(spoiled, data), both(learned, data)
    for got, wanted in ((out, clean_out), *((grads[name], clean_grads[name]) for name in "qkv")):
        assert np.array_equal(got[:, :128], wanted[:, :128])


def pulled_back(fn, learned, data, cotangent):
    return jax.vjp(lambda w: fn(w, data), learned)[1](cotangent)[0]


@pytest.mark.parametrize(
    "form",
    [
        Form(280, 280, group=2, masks=("causal", "right padding"), score="temperature", sink=True),
        Form(200, 70, size=192, masks=("right padding",), weight="dropout", dtype="float16"),
    ],
    ids=["narrow", "wide"],
)
def test_blocks_of_queries_with_no_cotangent_add_nothing(kernel_runs, form):
    """One block keeps a single element, and in another each row's delta alone would vanish."""
    learned, data = form.arguments()
    learned["v"][..., 1] = 0
    cotangent = np.zeros((1, form.queries, form.group, form.value_size), np.float32)
    cotangent[0, 127, -1, 63], cotangent[0, 192:196, 0, 1] = 4, 1
    mixed = by_flash(form, learned, data, dtype=form.dtype)
    got = jax.jit(functools.partial(pulled_back, mixed))(learned, data, cotangent)
    wanted = in_fp32(functools.partial(pulled_back, form), learned, data, cotangent)
    assert distance(got, wanted) < TOLERANCE[form.dtype]


def test_a_result_that_is_not_finite_spoils_the_gradient_even_with_no_cotangent(kernel_runs):
    form = Form(128, 128, masks=("right padding",))
    learned, data = form.arguments()
    learned["q"][0, 100, 0, 5] = np.nan
    cotangent = normal(0, 1, 128, 1, 64) * (np.arange(128) < 64)[:, None, None]
    got = jax.jit(functools.partial(pulled_back, by_flash(form, learned, data)))(learned, data, cotangent)
    assert np.isnan(got["q"][0, 100]).all() and np.isnan(got["k"][0, 0]).all()


def test_a_slope_on_the_keys_positions(kernel_runs):
    """Nearly all of each row's share in its gradient cancels."""

    def attend(slope, w):
        s = jnp.einsum("bqhd,bkhd->bhqk", w["q"], w["k"]) / 8 + slope * jnp.arange(1000, 1128)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(s), w["v"])

    args = np.float32(0.05), Form(64, 128).arguments()[0]
    got = jax.jit(with_gradient(by_flash(attend, *args)))(*args)
    assert distance(got, in_fp32(with_gradient(attend), *args)) < TOLERANCE["bfloat16"]


def test_a_mask_that_needs_exact_functions(kernel_runs):
    def attend(w, _):
        i, j = jnp.arange(64.0)[:, None], jnp.arange(64.0)
        s = jnp.einsum("bqhd,bkhd->bhqk", w["q"], w["k"]) / 8 + jnp.sin(i * j)
        s = jnp.where(jnp.log(1 + jnp.abs(i - j)) < np.log(7.00001), s, -1e9)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(s), w["v"])

    args = Form(64, 64).arguments()
    got = jax.jit(with_gradient(by_flash(attend, *args, dtype="float16")))(*args)
    assert distance(got, in_fp32(with_gradient(attend), *args)) < TOLERANCE["float16"]


def test_a_fill_that_the_scores_choose(kernel_runs):
    def attend(w, _):
        s = jnp.einsum("bqhd,bkhd->bhqk", w["q"], w["k"])
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(s > 99, s, LOWEST)), w["v"])

    args = Form(64, 64).arguments()
    got = jax.jit(with_gradient(by_flash(attend, *args)))(*args)
    assert distance(got, in_fp32(with_gradient(attend), *args)) < TOLERANCE["bfloat16"]


def every_op(w, x):
    """The ops that a function of the scores can be made of."""
    s = jnp.einsum("bqhd,bkhd->bhqk", w["q"], w["k"]) / 8
    i, j, real = jnp.arange(s.shape[2])[:, None], jnp.arange(s.shape[3]), x["real"][:, None, None]
    t = 1 + jnp.square(s)
    smooth = jnp.exp(-t) + jnp.exp2(-t) + jnp.log(t) + jnp.log1p(t) + jax.lax.rsqrt(t) + t**-2
    smooth += t if "sqrt" in _compat.MOSAIC_LACKS else jnp.sqrt(t)
    kinked = jnp.sign(i - j) * jax.lax.clamp(-9.0, s, 9.0) + jnp.minimum(jnp.maximum(s, -9), 9) + s**3 / 50
    whole = ((i ^ j) & 3) + ((i + j) >> 5) + ((i | j) << 1) % 5 + jnp.clip(i - j, -2, 2) + (i - j) // 50
    keep = ((i != j) ^ ~(real > 0)) | (i - j).astype(bool) & jnp.isfinite(s) & ((i < j) == (real > 0))
    chosen = jax.lax.select_n(jnp.broadcast_to((i + j) % 3, s.shape), s, -s, jax.lax.erf(s))
    scores = (smooth + kinked + chosen + whole) / 4
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(keep, scores, -1e9)), w["v"])


def test_every_op_of_a_term():
    args = Form(64, 64).arguments()
    both = jax.jit(with_gradient(by_flash(every_op, *args, dtype="float16")))
    assert "mosaic_gpu" in both.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert distance(both(*args), in_fp32(with_gradient(every_op), *args)) < TOLERANCE["float16"]


@pytest.mark.parametrize(
    "setting",
    [
        functools.partial(jax.enable_x64, True),
        functools.partial(jax.numpy_rank_promotion, "raise"),
        functools.partial(jax.numpy_dtype_promotion, "strict"),
    ],
)
def test_it_lowers_under_other_settings(setting):
    def attend(x, real):
        return jax.nn.dot_product_attention(x, x, x, mask=real, is_causal=True, scale=np.float32(0.1))

    args = normal(0, 1, 70, 1, 64), np.ones((1, 1, 1, 70), bool)
    with setting():
        traced = jax.jit(with_gradient(by_flash(attend, *args))).trace(*args)
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@on_hopper
def test_the_gradient_repeats():
    form = Form(
        2000, 2000, batch=4, key_heads=2, group=4, masks=("causal", "right padding"), weight="dropout"
    )
    args = jax.device_put(form.arguments())
    both = jax.jit(with_gradient(by_flash(form, *args)))
    first = jax.device_get(both(*args))
    assert all(distance(both(*args), first) == 0 for _ in range(4))


@on_hopper
def test_more_examples_than_a_grid_has_rows():
    form = Form(8, 8, batch=70_000, size=8, value_size=8, masks=("right padding",))
    assert_agrees(form)


@on_hopper
@pytest.mark.parametrize(
    "way",
    [
        lambda fn: lambda w, x: jax.vmap(lambda q: fn(w | {"q": q}, x))(jnp.stack([w["q"], -w["q"]])),
        lambda fn: lambda w, x: jax.vmap(lambda k: fn(w, x | {"key": k}))(jax.random.split(x["key"])),
        lambda fn: (
            lambda w, x: jax.lax.map(jax.checkpoint(lambda s: fn(w | {"q": s * w["q"]}, x)), jnp.ones(2))
        ),
    ],
    ids=["vmap", "vmap over keys", "a checkpoint in a loop"],
)
def test_under_a_transformation(way):
    form = Form(150, 150, batch=2, group=2, masks=("causal", "right padding"), weight="dropout")
    args = form.arguments()
    got = jax.jit(with_gradient(way(by_flash(form, *args))))(*args)
    assert distance(got, in_fp32(with_gradient(way(form)), *args)) < TOLERANCE["bfloat16"]


@on_hopper
def test_memory_is_linear_in_the_length():
    def temporaries(length):
        form = Form(length, length, key_heads=2, score="cap", masks=("causal", "documents"), fill="added")
        data = dict.fromkeys(("of query", "of key"), jax.ShapeDtypeStruct((1, length), np.int32))
        learned = dict.fromkeys("qkv", jax.ShapeDtypeStruct((1, length, 2, 64), np.float32))
        gradient = jax.grad(lambda *args: (by_flash(form, learned, data)(*args) ** 2).sum())
        return jax.jit(gradient).lower(learned, data).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(32_768) < 5 * temporaries(8192)
