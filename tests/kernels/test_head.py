"""A head and its loss: more spellings, several devices, and the Hopper kernels."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cudnn_stand_in import cuda_path_on_the_cpu
from forms.cross_entropy import (
    TABLE,
    by_arange,
    head,
    integer_loss,
    one_hot,
    right,
    shifted,
    small_head,
    taken,
)
from hopper import fused_nodes, rows, stand_ins_expected
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from mixed import TOLERANCE, compiled, distance, normal, with_gradient
from sharded import collectives, mesh_of, on_the_cpu

import amp
from amp.graph import ops
from amp.graph._kernels import flash_head, flash_head_plain, hopper
from amp.graph._kernels.mosaic import head as mosaic_head

pytestmark = [pytest.mark.kernels, stand_ins_expected]
KIND = "cross-entropy"
log_softmax, logsumexp, soft_loss = jax.nn.log_softmax, jax.nn.logsumexp, optax.softmax_cross_entropy
autocast = functools.partial(amp.autocast, device="H100")


@pytest.fixture(autouse=True)
def cpu(request):
    """Only the tests of the kernels themselves are worth compiling them for."""
    with contextlib.nullcontext() if "kernel_runs" in request.fixturenames else on_the_cpu():
        yield


@pytest.fixture
def any_size(monkeypatch):
    for threshold in TABLE.small:
        monkeypatch.setattr(*threshold)


def both_kernels(fn, **options):
    return [autocast(fn, dtype="float16", **device, **options) for device in ({}, {"device": "A100"})]


def head_of(mixed, *args):
    (node,) = fused_nodes(mixed, KIND, *args)
    assert [made for made, _ in rows(mixed, KIND, *args)] == [True]
    return node.fused.kernel.name, node.fused.call.settings


def assert_both_agree(fn, *args, run=slice(None), **options):
    kernels = both_kernels(fn, **options)
    assert [head_of(mixed, *args)[0] for mixed in kernels] == ["flash_head", "fused_head"]
    wanted, *results = compiled(lambda *given: [with_gradient(f)(*given) for f in (fn, *kernels[run])])(*args)
    for got in results:
        assert distance(got, wanted) < TOLERANCE["float16"]


def by_hand(x, y):
    peak = x.max(-1)
    return peak + jnp.log(jnp.exp(x - peak[..., None]).sum(-1)) - taken(x, y)


def shifted_first(x, y):
    x -= lax.stop_gradient(x.max(-1, keepdims=True))
    return jnp.log(jnp.exp(x).sum(-1)) - taken(x, y)


def on_and_off(x, y):
    """As the translation examples for Flax smooth their labels."""
    hot = y[..., None] == jnp.arange(x.shape[-1]).reshape(1, 1, -1)
    targets = lax.select(hot, jnp.full(hot.shape, 0.9), jnp.full(hot.shape, 0.1 / 39)).astype(jnp.float32)
    return ((soft_loss(x, targets) - 0.7) * (y > 9)).sum() / (y > 9).sum()


def focal(x, y):
    p = taken(jax.nn.softmax(x), y)
    return -((1 - p) ** 2) * jnp.log(p)


def ignoring(y):
    return jnp.where(y % 3 > 0, y, -100)


def with_learned(loss):
    """It also takes a number, a vector along the classes and one along the rows."""
    _, weights, labels = small_head(None)
    learned = np.float32(0.7), 1 + normal(4, 40, scale=0.1), 1 + normal(5, *labels.shape, 1, scale=0.1)
    return lambda w, y: loss(w[0] @ w[1], y, *w[2:]), (*weights[:2], *learned), labels


def per_token(product):
    """With the weight as [classes, inner]."""
    _, (x, w, bias), labels = head(None, 1032)

    def fn(w, y):
        return jax.vmap(lambda x, y: integer_loss(jax.vmap(lambda x: product(w[1], x) + w[2])(x), y))(w[0], y)

    return fn, (x, w.T, bias), labels


def built(w, y):
    logits = ops.bias_add(ops.matmul(w[0], w[1]), w[2])
    return ops.softmax_cross_entropy(logits, ops.label_smooth(one_hot(logits, y)))


def time_major(w, y):
    logits = (w[0].reshape(64, -1) @ w[1]).reshape(4, 16, -1).transpose(1, 2, 0)[1:]
    return ops.softmax_cross_entropy(logits, y.T[:-1], axis=1) * (y.T[:-1] > 9)


def contrastive(w, _):
    logits = w[0][0] @ w[0][1].T / 8
    return soft_loss(logits, jax.nn.one_hot(jnp.arange(16), 16))


SPELLINGS = {
    "log_softmax": small_head(lambda x, y: taken(-log_softmax(x), y)),
    "arange": small_head(by_arange),
    "by hand": head(by_hand),
    "shifted by the peak first": head(shifted_first),
    "vmapped": small_head(jax.vmap(jax.vmap(lambda x, y: -log_softmax(x)[y]))),
    "focal": small_head(focal),
    "one-hot, ignored": head(lambda x, y: soft_loss(x, one_hot(x, ignoring(y)))),
    "one-hot logits": head(lambda x, y: logsumexp(x, -1) - (x * one_hot(x, y)).sum(-1)),
    "one-hot, summed whole": small_head(lambda x, y: -jnp.mean(one_hot(x, y) * log_softmax(x))),
    "where": small_head(lambda x, y: jnp.where(jnp.arange(40) != y[..., None], 0, log_softmax(x)).sum(-1)),
    "einsum": small_head(lambda x, y: jnp.einsum("btc,btc->tb", one_hot(x, y), log_softmax(x))),
    "on and off values": small_head(on_and_off),
    "smoothed by hand": head(lambda x, y: taken(p := log_softmax(x), y) + 0.1 * p.mean(-1)),
    "mean logit": head(lambda x, y: integer_loss(x / 2, y) + (x / 2).mean(-1)),
    "two losses": small_head(lambda x, y: soft_loss(x, one_hot(x, y)) + soft_loss(x, 0.1 + one_hot(x, y))),
    "capped": head(lambda x, y: shifted(5 * jnp.tanh(x / 5), y)),
    "sliced after the softmax": small_head(lambda x, y: taken(log_softmax(x)[:, :-1], y[:, 1:])),
    "sliced and flattened": small_head(
        lambda x, y: integer_loss(x[:, :-1].reshape(-1, 40), y[:, 1:].ravel())
    ),
    "sliced twice over": small_head(lambda x, y: shifted(x, y) + logsumexp(x[:, :-1], -1) ** 2),
    "last token": small_head(lambda x, y: integer_loss(x[:, -1], y[:, 0])),
    "padded vocabulary": small_head(lambda x, y: integer_loss(x[..., :35] / 2, y % 35)),
    "masked classes": head(lambda x, y: integer_loss(jnp.where(jnp.arange(1031) < 900, x, -np.inf), y % 900)),
    "in half by hand": small_head(lambda x, y: logsumexp(h := x.astype("f2"), -1).astype("f4") - taken(h, y)),
    "margin": small_head(lambda x, y: integer_loss(x - 0.5 * one_hot(x, y), y)),
    "learned": with_learned(lambda x, y, t, c, r: shifted(x * t / c * r, y) * (y[:, 1:] > 9)),
    "weight first": per_token(jnp.matmul),
    "tied": per_token(lambda w, x: x @ w.T),
    "built": (built, *head(None)[1:]),
    "time first, classes second": (time_major, *small_head(None)[1:]),
    "contrastive": (contrastive, *small_head(None)[1:]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_gets_both_kernels(name, any_size):
    """Until "capped", they differ only in terms that the kernels share, so one kernel runs."""
    at = list(SPELLINGS).index(name)
    run = slice(1, None) if at < list(SPELLINGS).index("capped") else slice(None)
    assert_both_agree(*SPELLINGS[name], run=run, level="O1" if at % 2 else "O2")


@pytest.mark.parametrize(("name", "transposed"), [("weight first", True), ("tied", True), ("capped", False)])
def test_the_weight_is_read_as_it_is_stored(name, transposed):
    fn, *args = SPELLINGS[name]
    assert head_of(autocast(fn), *args)[1].logits.transposed == transposed


def test_centrings_offset_stays_out_of_the_kernel_where_it_cancels():
    counts = [
        len(head_of(autocast(SPELLINGS[n][0]), *SPELLINGS[n][1:])[1].logits.term.variables)
        for n in ("mean logit", "capped")
    ]
    assert counts == [2, 3]


def with_a_batch_of_weights(w, y):
    return integer_loss(jnp.einsum("btd,bcd->btc", w[0], w[0][::-1]) / 8, y % 16)


@pytest.mark.parametrize(
    ("case", "phrase"),
    [
        (small_head(lambda x, y: (shifted(x / 2, y), x.max(-1))), "read elsewhere"),
        (small_head(lambda x, y: (shifted(x, y), 1.0 * x.argmax(-1))), "read elsewhere"),
        (small_head(lambda x, y: integer_loss(x, y) + taken(x, y // 2)), "read elsewhere"),
        (small_head(lambda x, y: integer_loss(jax.nn.leaky_relu(x, 0.999), y)), "compares"),
        ((with_a_batch_of_weights, *small_head(None)[1:]), "one weight matrix"),
    ],
)
def test_the_plain_kernel_takes_what_the_other_cannot(case, phrase, any_size):
    fn, *args = case
    mixed = autocast(fn, dtype="float16")
    ((made, detail),) = rows(mixed, KIND, *args)
    assert made and "the fused_head kernel" in detail and phrase in detail
    assert (
        distance(*compiled(lambda *a: [with_gradient(f)(*a) for f in (mixed, fn)])(*args))
        < TOLERANCE["float16"]
    )


@pytest.mark.parametrize(
    "loss",
    [
        integer_loss,
        by_arange,
        lambda x, y: jnp.take_along_axis(log_softmax(x), y[..., None], -1, mode="clip"),
        lambda x, y: soft_loss(x, optax.smooth_labels(one_hot(x, y), 0.1)),
        lambda x, y: ops.softmax_cross_entropy(x, y, ignore_index=-100),
    ],
)
def test_bad_labels_behave_as_in_the_original(loss, any_size):
    fn, weights, labels = head(lambda x, y: jnp.nan_to_num(loss(x, y), nan=50), 37)
    labels[0, :5] = -1, -100, 37, 45, 2**30  # One is a column of the padding.
    assert_both_agree(fn, weights, labels)


def test_a_loss_scale_reaches_the_half_gradients(any_size):
    fn, *args = small_head(lambda x, y: integer_loss(x, y).mean() * 2.0**-24)
    gradients = (jax.grad(lambda *a, f=f: f(*a) * 2.0**26) for f in (autocast(fn, dtype="float16"), fn))
    assert distance(*(compiled(gradient)(*args) for gradient in gradients)) < TOLERANCE["float16"]


# The Hopper kernels.


def language_model(shape, inner, classes, *, tied=True, cap=0, share=None, smoothing=0, seed=0):
    """`share` of the rows count."""

    def fn(w, y, counted):
        x = (w["x"] @ (w["table"].T if tied else w["table"]) + w["bias"])[:, :-1]
        x, y = cap * jnp.tanh(x / cap) if cap else x, y[:, 1:]
        if smoothing:
            losses = soft_loss(x, optax.smooth_labels(one_hot(x, y), smoothing)) + 1e-3 * right(x, y)
        else:
            losses = integer_loss(x, y)
        return losses if share is None else losses * counted[:, 1:]

    rng, table = np.random.default_rng(seed), (classes, inner) if tied else (inner, classes)
    w = {
        "x": normal(seed, *shape, inner),
        "table": normal(1, *table, scale=2 / inner**0.5),
        "bias": normal(2, classes),
    }
    return fn, w, rng.integers(0, classes, shape, np.int32), rng.random(shape) < (share or 0)


def assert_flash_agrees(fn, *args, dtype="float16", level="O1"):
    mixed = autocast(fn, dtype=dtype, level=level)
    assert head_of(mixed, *args)[0] == "flash_head"
    with jax.default_matmul_precision("highest"):
        wanted = compiled(with_gradient(fn))(*args)
    assert distance(compiled(with_gradient(mixed))(*args), wanted) < TOLERANCE[dtype]


AWKWARD = {
    "plain": language_model((3, 14), 24, 136, tied=False),
    "everything": language_model((3, 30), 72, 139, cap=5, share=0.4, smoothing=0.1),
}


@pytest.mark.parametrize(("name", "calls"), [("plain", 2), ("everything", 4)])
def test_it_lowers_for_cuda(name, calls, any_size):
    fn, *args = AWKWARD[name]
    traced = jax.jit(with_gradient(autocast(fn, device="H100"))).trace(*args)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == calls


def test_a_head_that_skips_rows_pads_its_table_and_not_its_logits(any_size, monkeypatch):
    monkeypatch.setattr(flash_head, "most_devices", lambda _: 1)
    fn, *args = language_model((5, 17), 24, 136, share=0.4)
    traced = jax.jit(with_gradient(autocast(fn))).trace(*args)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "80x192xbf16" in text and "80x136xbf16" not in text


def test_the_kernels_agree_with_fp32(any_size, kernel_runs):
    assert_flash_agrees(*AWKWARD["everything"])


@pytest.mark.skipif(not hopper.runs_here(), reason="needs a Hopper GPU")
@pytest.mark.parametrize(
    ("sizes", "form", "options"),
    [
        (((4, 512), 768, 50257), {}, {"dtype": "bfloat16", "level": "O2"}),
        (((8, 257), 768, 30522), {"share": 0.15, "smoothing": 0.1}, {}),
        (((2, 600), 256, 32000), {"share": 0.9, "cap": 30, "tied": False}, {"dtype": "bfloat16"}),
        (((5, 198), 200, 4099), {"share": 0.002, "tied": False}, {"level": "O2"}),
    ],
)
def test_real_sizes_agree_with_fp32(sizes, form, options, any_size, kernel_runs):
    assert_flash_agrees(*language_model(*sizes, **form), **options)


def test_a_head_where_no_row_counts_gives_zeros(any_size):
    fn, *args = language_model((2, 9), 16, 40, share=0)
    assert not any(map(np.any, jax.tree.leaves(compiled(with_gradient(autocast(fn)))(*args))))


@pytest.mark.parametrize(
    "setting",
    [
        functools.partial(jax.enable_x64, True),
        functools.partial(jax.numpy_rank_promotion, "raise"),
        functools.partial(jax.numpy_dtype_promotion, "strict"),
    ],
)
def test_the_users_settings_reach_neither_kernel(setting, any_size):
    def fn(w, y):
        losses = ops.softmax_cross_entropy((w[0] @ w[1] + w[2][None, None])[:, 1:], y[:, 1:], ignore_index=3)
        return jnp.where(y[:, 1:] > 9, losses, 0)

    with setting():
        assert_both_agree(fn, *head(None, 37)[1:])


# Several devices.


@pytest.mark.parametrize(
    ("table", "part", "kind"),
    [
        (P(), (48, 160), AxisType.Auto),
        (P("model"), (48, 80), AxisType.Auto),
        (P("model"), (48, 80), AxisType.Explicit),
        (P("data"), (96, 80), AxisType.Auto),  # The rows are gathered, as they are smaller than the table.
    ],
)
def test_each_device_takes_its_own_rows_and_classes(table, part, kind, any_size, monkeypatch):
    def noted(logits, x, weight, *rest):
        seen.add((len(x), len(weight)))
        return flash_head_plain.forward(logits, x, weight, *rest)

    def fn(w, y, counted):
        spec = P("data", None, "model" if "model" in table else None)
        x = jnp.einsum("btd,cd->btc", w["x"], w["table"], out_sharding=spec if mesh_now() else None)
        x = 5 * jnp.tanh(x / 5)
        return (soft_loss(x, 0.01 + one_hot(x, y)) + 1e-3 * right(x, y)) * counted

    def mesh_now():
        return jax.sharding.get_abstract_mesh().explicit_axes

    seen, (_, w, *batch), mesh = set(), language_model((6, 16), 24, 160, share=0.6), mesh_of("tensor", kind)
    monkeypatch.setattr(mosaic_head, "forward", noted)
    monkeypatch.setattr(mosaic_head, "backward", flash_head_plain.backward)
    step = jax.value_and_grad(lambda *args: autocast(fn, dtype="float16", device="H100")(*args).sum())
    with on_the_cpu():
        wanted = jax.value_and_grad(lambda *args: fn(*args).sum())(w, *batch)
    specs = {"x": P("data"), "table": table, "bias": P()}, P("data"), P("data")
    args = jax.device_put((w, *batch), jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    with cuda_path_on_the_cpu(), on_the_cpu(), jax.set_mesh(mesh):
        program = compiled(step).lower(*args).compile()
        assert distance(program(*args), wanted) < TOLERANCE["float16"]
    assert seen == {part}
    assert bool(collectives(program.as_text(), "all-gather")) == ("data" in table)
