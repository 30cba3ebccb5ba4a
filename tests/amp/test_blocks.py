"""Which blocks flash attention skips or leaves unmasked, against the scores themselves; and when it runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import rows
from mixed import normal
from plans import planned
from random_attention import Form

import amp
from amp.graph._kernels.attention.blocks import classify, itinerary, open_score
from amp.graph._kernels.attention.plan import KEY, QUERY, SCORE, arranged_extras, positions
from amp.graph._kernels.terms import INT, apply, constant, evaluate

LENGTH, BLOCK = 62, 8
AT = np.arange(LENGTH, dtype=INT)[None, None, None]
PAST, DISTANCE = apply("ge", QUERY, KEY), apply("sub", QUERY, KEY)


def masked(*masks, fill=-1e9):
    keep = masks[0] if len(masks) == 1 else apply("and", *masks)
    return apply("select_n", keep, constant(fill), SCORE)


def added(keep, fill):
    return apply("add", SCORE, apply("select_n", keep, constant(fill), constant(0)))


def chunk(x):
    return apply("div", x, constant(24, INT))


def same(a, b):
    return masked(apply("eq", a, b))


# The score, its extras, and how many of the 64 blocks are skipped and open.
CASES = {
    "causal": (lambda: masked(PAST), (), 28, 28),
    "added, and mild": (lambda: added(PAST, -1e4), (), 28, 28),
    "too mild to skip": (lambda: added(PAST, -100), (), 0, 28),
    "window": (lambda: masked(PAST, apply("lt", DISTANCE, constant(17, INT))), (), 43, 7),
    "chunks": (lambda: same(chunk(QUERY), chunk(KEY)), (), 42, 22),
    "right padding": (masked, (AT < 20,), 40, 16),
    "left padding": (masked, (AT >= 20,), 16, 40),
    "rows that see nothing": (lambda real: masked(PAST, real), (AT >= 20,), 20, 10),
    "nothing at all": (masked, (AT < 0,), 0, 0),
    "those rows are zero": (
        lambda real: {"score": masked(PAST, real, fill=-np.inf), "empty_is_zero": True},
        (AT >= 20,),
        43,
        10,
    ),
    "documents": (same, ((AT // 20).mT, AT // 20), 38, 12),
    "numbers that fp32 confuses": (same, ((2**30 + AT // 20).mT, 2**30 + AT // 20), 0, 0),
    "a dense mask": (masked, (AT.mT >= AT,), 28, 28),
    "a bias with NaN": (lambda x: apply("add", SCORE, x), (np.where(AT < 60, 0, np.nan).astype("f"),), 0, 56),
}


@pytest.mark.parametrize(("terms", "extras", "skips", "opens"), CASES.values(), ids=CASES)
def test_blocks(terms, extras, skips, opens):
    plan, operands = planned(terms, *extras, batch=1, heads=1, key_heads=1, queries=LENGTH)

    @jax.jit
    def run(*given):
        values = arranged_extras(plan, given)
        everything = values | positions(LENGTH, LENGTH) | {SCORE: normal(0, 1, 1, LENGTH, LENGTH, scale=10)}
        scores = evaluate(plan.score, everything)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo("f").min))
        unchanged = scores == evaluate(open_score(plan), everything)
        return classify(plan, values, (LENGTH, LENGTH), (BLOCK, BLOCK)), weights, unchanged

    (skipped, is_open), weights, unchanged = jax.device_get(run(*operands))
    assert (skipped.sum(), is_open.sum()) == (skips, opens)
    skipped, is_open = (
        x.repeat(BLOCK, 2).repeat(BLOCK, 3)[..., :LENGTH, :LENGTH] for x in (skipped, is_open)
    )
    assert not weights[skipped].any() and unchanged[is_open].all()


def test_an_itinerary_has_the_open_blocks_first():
    kinds = np.array([[[list("msomo")]]])
    assert itinerary(kinds == "s", kinds == "o", backwards=False).ravel().tolist() == [2, 4, 2, 4, 0, 3, 1]
    assert itinerary(kinds == "s", kinds == "o", backwards=True).ravel().tolist() == [2, 4, 4, 2, 3, 0, 1]


def row(form, device="H100"):
    (found,) = rows(amp.autocast(form, device=device), "attention", *form.arguments())
    return found


def test_an_untested_jax_gets_the_next_kernel(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "1.4.0.dev1")
    made, detail = row(Form(16, 16, masks=("causal",)))
    assert made and detail.startswith("the cuDNN kernel") and "not 1.4.0.dev1" in detail
    made, detail = row(Form(16, 16, weight="dropout"))
    assert not made and "not 1.4.0.dev1" in detail


@pytest.mark.parametrize(
    ("form", "device", "reason"),
    [
        (Form(16, 16, weight="dropout"), "B200", "needs a Hopper GPU"),
        (Form(16, 16, size=320, value_size=320), "H100", "up to 256, not 320"),
        (Form(16, 16, value_size=12), "H100", "up to 256, not 12"),
        (Form(16, 16, value_size=128), "H100", "no room for values of 128"),
    ],
)
def test_a_refusal_gives_its_reason(form, device, reason):
    made, detail = row(form, device)
    assert not made and reason in detail


@pytest.mark.parametrize(
    ("batch", "length", "masks", "start"),
    [
        (1, 4096, ("causal",), "the flash kernel,"),
        (1, 8192, ("causal",), "the cuDNN kernel,"),
        (1, 8192, ("causal", "right padding"), "the flash kernel,"),
        (64, 16, (), "the flash kernel,"),
        (8192, 16, (), "recognised, but the flash kernel is slower"),
    ],
)
def test_the_fastest_way_is_chosen(batch, length, masks, start):
    mixed = amp.autocast(Form(length, length, batch, size=128, value_size=128, masks=masks), device="H100")
    learned = dict.fromkeys("qkv", jax.ShapeDtypeStruct((batch, length, 1, 128), np.float32))
    ((_, detail),) = rows(mixed, "attention", learned, {"real": np.ones((batch, length), np.int32)})
    assert detail.startswith(start)


def test_a_masks_bounds_are_worked_out_at_one_shape_between_barriers():
    """Otherwise XLA's code for a GPU walks every path through them. For a rich mask that takes minutes."""
    terms, extras, *_ = CASES["rows that see nothing"]
    plan, operands = planned(terms, *extras, batch=1, heads=1, key_heads=1, queries=LENGTH)
    values = arranged_extras(plan, operands)
    equations = jax.make_jaxpr(lambda: classify(plan, values, (LENGTH, LENGTH), (BLOCK, BLOCK)))().eqns
    barriers = [i for i, e in enumerate(equations) if e.primitive.name == "optimization_barrier"]
    assert len(barriers) == 4
    for start, end in (barriers[:2], barriers[2:]):
        shapes = {v.aval.shape for e in equations[start : end + 1] for v in e.outvars} - {()}
        assert end - start > 20 and len(shapes) == 1 and len(equations[end].outvars) == 1
