"""What holds for every fusion, over the spellings and near misses in `fusion_forms.py`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusion_forms import TABLES, head, integer_loss
from hopper import autocast, fused_nodes, rows, stand_ins_expected
from mixed import TOLERANCE, compiled, distance, normal, with_gradient

import amp
from amp._passes import rewrite
from amp.graph import _compat
from amp.graph._device import device_named
from amp.lists._lists import FUSIONS

pytestmark = stand_ins_expected
# Up to eight FP8 roundings of 3% to 5% each lie on the way to a gradient.
TOLERANCES = {**TOLERANCE, "float8": 0.05 * 8**0.5}


@pytest.fixture(autouse=True)
def small_sizes(request, monkeypatch):
    kind = getattr(request.node, "callspec", None) and request.node.callspec.params.get("kind")
    for threshold in TABLES[kind].small if kind else ():
        monkeypatch.setattr(*threshold)


def first_spelling(kind):
    return next(iter(TABLES[kind].spellings.values()))


def mixed_for(kind, fn, **options):
    return autocast(fn, **TABLES[kind].options, **options)


def assert_agrees(transform, mixed, plain, *args, slack=1):
    got, wanted = compiled(lambda *given: (transform(mixed)(*given), transform(plain)(*given)))(*args)
    assert distance(got, wanted) < slack * TOLERANCES[mixed.policy.dtype]


def test_every_kind_has_a_table():
    assert tuple(TABLES) == FUSIONS


@pytest.mark.parametrize(("kind", "name"), [(k, name) for k in TABLES for name in TABLES[k].spellings])
def test_a_spelling_is_fused_and_agrees(kind, name):
    fn, *args = TABLES[kind].spellings[name]
    mixed = mixed_for(kind, fn)
    (node,) = fused_nodes(mixed, kind, *args)
    made, detail = rows(mixed, kind, *args)[0]
    assert made and f"the {node.fused.kernel.name} kernel, " in detail
    assert_agrees(with_gradient, mixed, fn, *args)


@pytest.mark.parametrize(("kind", "name"), [(k, name) for k in TABLES for name in TABLES[k].near_misses])
def test_a_near_miss_is_left_alone_with_its_reason(kind, name):
    (fn, *args), phrase = TABLES[kind].near_misses[name]
    mixed = mixed_for(kind, fn)
    assert not fused_nodes(mixed, kind, *args)
    found = rows(mixed, kind, *args)
    if phrase is None:
        assert not found
    else:
        assert not any(made for made, _ in found) and phrase in found[0][1]


@pytest.mark.parametrize("kind", TABLES)
def test_a_rewritten_graph_is_not_rewritten_again(kind):
    fn, *args = first_spelling(kind)
    mixed = mixed_for(kind, fn, device="H100")
    graph = mixed.graph(*args)
    assert str(rewrite(graph, mixed.policy, device_named("H100")).after) == str(graph)


@pytest.mark.parametrize("kind", TABLES)
def test_the_user_can_switch_it_off_or_deny_it(kind):
    fn, *args = first_spelling(kind)
    (node,) = fused_nodes(mixed_for(kind, fn), kind, *args)
    last = next(part.op for part in reversed(node.fused.matched) if part.primitive)
    for mixed, phrase in (
        (mixed_for(kind, fn, unfused=[kind]), f"unfused={kind!r}"),
        (mixed_for(kind, fn, deny=[kind]), f"deny={kind!r}"),
        (mixed_for(kind, fn, deny=[node.op]), f"deny={node.op!r}"),
        (mixed_for(kind, fn, deny=[last]), f"deny={last!r}"),
        (mixed_for(kind, amp.full_precision()(fn)), "full_precision"),
    ):
        assert not fused_nodes(mixed, kind, *args)
        made, detail = rows(mixed, kind, *args)[0]
        assert not made and phrase in detail
    assert bool(rows(mixed_for(kind, fn, fuse=False), kind, *args)) == (kind == "float8")


@pytest.mark.parametrize("kind", TABLES)
def test_a_function_with_its_own_derivative_is_left_alone(kind):
    fn, *args = first_spelling(kind)
    ruled = jax.custom_jvp(fn)
    ruled.defjvp(lambda primals, tangents: jax.jvp(fn, primals, tangents))
    made, detail = rows(mixed_for(kind, ruled), kind, *args)[0]
    assert not made and "custom derivative" in detail


def loss(fn):
    return lambda *args: sum(jnp.sum(jnp.sin(x)) for x in jax.tree.leaves(fn(*args)))


def forward_mode(fn):
    return lambda w, *rest: jax.jvp(lambda w: fn(w, *rest), (w,), (jax.tree.map(jnp.cos, w),))


def second_order(fn):
    return jax.grad(lambda *args: sum(jnp.sum(g**2) for g in jax.tree.leaves(jax.grad(loss(fn))(*args))))


def vmapped(fn):
    def run(w, *rest):
        stacked = jax.tree.map(lambda x: jnp.stack([x, -x], 1), w)
        return jax.vmap(lambda w: with_gradient(fn)(w, *rest), 1)(stacked)

    return run


def in_a_loop(fn):
    def looped(w, *rest):
        return jax.lax.map(lambda _: jax.checkpoint(fn)(w, *rest), jnp.arange(2))

    return with_gradient(looped)


@pytest.mark.parametrize("transform", [forward_mode, second_order, vmapped, in_a_loop])
@pytest.mark.parametrize("kind", TABLES)
def test_a_fusion_keeps_every_transformation(kind, transform):
    """The reference has the same roundings, which a second derivative would magnify."""
    fn, *args = first_spelling(kind)
    assert_agrees(transform, mixed_for(kind, fn), mixed_for(kind, fn, unfused=[kind]), *args, slack=2)


@pytest.mark.parametrize("kind", ["attention", "cross-entropy", "mlp", "layer-norm"])
def test_a_second_derivative_passes_through_a_scan(kind):
    """Before JAX 0.12 a scan drops a `custom_jvp`'s rule, so the reference has no casts either."""

    def scanned(fn):
        return second_order(lambda w, *rest: jax.lax.map(lambda s: fn(scaled(w, s), *rest), jnp.ones(2)))

    def scaled(w, factor):
        return jax.tree.map(lambda x: x * factor, w)

    fn, *args = first_spelling(kind)
    mixed = autocast(fn, **TABLES[kind].options | {"dtype": "bfloat16"})  # Its squares would overflow fp16.
    assert_agrees(scanned, mixed, fn, *args)


@pytest.mark.parametrize("kind", ["attention", "mlp", "ragged_dot", "layer-norm", "depthwise"])
def test_no_kernel_of_ours_runs_on_an_untested_jax(kind, monkeypatch):
    monkeypatch.setattr(_compat, "MOSAIC_VERSIONS", ("0.1.0", "0.2.0"))
    fn, *args = first_spelling(kind)
    made, detail = rows(mixed_for(kind, fn, device="H100"), kind, *args)[0]
    assert "is tested with JAX" in detail and made == detail.startswith("the cuDNN kernel")


def test_a_fusion_does_not_swallow_a_part_in_full_precision():
    def guarded(logits, labels):
        picked = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
        return amp.full_precision()(jax.nn.logsumexp)(logits, -1) - picked

    def norm(x, scale):
        centred = x - x.mean(0)
        with amp.full_precision():
            scaled = centred * scale
        return scaled + scale

    for kind, (fn, *args) in {
        "cross-entropy": head(guarded),
        "norm": (norm, normal(0, 128, 8), normal(1, 8)),
    }.items():
        ((made, detail),) = rows(autocast(fn), kind, *args)
        assert not made and "full_precision" in detail


def test_a_refused_fusion_leaves_the_program_that_was_never_fused():
    fn, *args = TABLES["attention"].spellings["causal by tril"]

    def kept(mixed):
        pullback = jax.eval_shape(lambda w: jax.vjp(lambda w: mixed(w, args[1]), w)[1], args[0])
        return sorted((x.shape, str(x.dtype)) for x in jax.tree.leaves(pullback))

    refused, unfused = autocast(fn, device="cpu"), autocast(fn, fuse=False)
    assert kept(refused) == kept(unfused)
    np.testing.assert_array_equal(compiled(refused)(*args), compiled(unfused)(*args))


def test_effects_keep_their_order_when_a_fusion_waits_for_an_operand():
    def noisy(logits, labels):
        jax.debug.callback(lambda _: said.append("logits"), logits, ordered=True)
        jax.debug.callback(lambda _: said.append("labels"), labels, ordered=True)
        return integer_loss(logits, labels // 2)

    said, (fn, *args) = [], head(noisy)
    assert fused_nodes(autocast(fn), "cross-entropy", *args)
    compiled(autocast(fn))(*args)
    jax.effects_barrier()
    assert said == ["logits", "labels"]


@pytest.mark.parametrize("selector", ["attention", "cross-entropy", "softmax_cross_entropy"])
def test_allowing_a_pattern_rounds_only_its_products(selector):
    fn, *args = first_spelling("attention" if selector == "attention" else "cross-entropy")
    plain, allowed = (compiled(autocast(fn, allow=allow))(*args) for allow in ([], [selector]))
    np.testing.assert_array_equal(allowed, plain)


def test_a_kind_selects_the_heads_matmul_and_the_op_only_the_loss():
    fn, *args = head(integer_loss)
    shares = (
        autocast(fn, deny=[name]).report(*args).half_flops_share
        for name in ("cross-entropy", "softmax_cross_entropy")
    )
    assert tuple(shares) == (0, 1)


def test_a_kind_that_selects_nothing_warns():
    with pytest.warns(UserWarning, match="'norm' matches nothing"):
        autocast(jnp.matmul, deny=["norm"])(*normal(0, 2, 8, 8))


def test_two_heads_that_label_each_other_cannot_both_wait():
    def fn(w, x):
        a, b = x @ w[0], x @ w[1]
        by_a, by_b = a.argmax(-1), b.argmax(-1)
        return integer_loss(a, by_b) + integer_loss(b, by_a)

    args = normal(0, 2, 16, 16), normal(1, 8, 16)
    mixed = autocast(fn, dtype="float16")
    assert [made for made, _ in rows(mixed, "cross-entropy", *args)] == [True, False]
    assert_agrees(with_gradient, mixed, fn, *args)


def test_a_pools_second_derivative_follows_the_winner_of_a_tie():
    """JAX's own pool picks other winners for it than for the first, so the reference is a gather."""

    def gathered(x):
        padded = jnp.pad(x, ((0, 0), (1, 1), (0, 1)), constant_values=-np.inf)
        taps = jnp.stack([padded[:, i : i + 9 : 2, j : j + 7 : 2] for i in range(3) for j in range(3)])
        return jnp.take_along_axis(taps, taps.argmax(0, keepdims=True), 0)[0]

    fn, x = TABLES["pooling"].spellings["3 x 3"]
    assert_agrees(with_gradient, autocast(fn, dtype="float16"), gathered, x)
    assert_agrees(second_order, autocast(fn, dtype="float16"), gathered, x)


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((1, 3, 3), (1, 1, 1), "SAME"),
        ((1, 2, 3), (1, 3, 2), "VALID"),
        ((1, 4, 4), (1, 3, 1), [(0, 0), (3, 1), (0, 2)]),
        ((2, 2, 3), (1, 2, 2), "SAME"),
        ((1, 2, 2), (1, 13, 11), "VALID"),
    ],
)
def test_a_pools_gradient_is_jaxs_for_any_window_and_stride(window, strides, padding):
    def fn(x):
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, strides, padding)

    x = np.round(2 * normal(0, 3, 17, 14))
    assert fused_nodes(autocast(fn), "pooling", x)
    got, wanted = compiled(lambda x: [with_gradient(f)(x) for f in (autocast(fn), fn)])(x)
    assert distance(got, wanted) < 1e-6


@pytest.mark.parametrize("kind", ["lookup"])
@pytest.mark.parametrize("examples", [3, 30], ids=["few", "too many for the kernel"])
def test_examples_under_vmap_share_one_gradient_of_a_table(kind, examples):
    def fn(table, ids):
        return jnp.sin(table[ids]).sum() + jnp.tanh(table).sum()

    def gradient(fn):
        return jax.grad(lambda table, ids: jax.vmap(jax.jit(fn), (None, 1))(table, ids).sum())

    args = normal(0, 40, 8), np.random.default_rng(0).integers(-3, 42, (4, examples))
    assert fused_nodes(autocast(fn), kind, args[0], args[1][:, 0])
    assert f"{examples}x40x8" not in jax.jit(gradient(autocast(fn))).lower(*args).as_text()
    assert_agrees(gradient, autocast(fn, dtype="float16"), fn, *args)
