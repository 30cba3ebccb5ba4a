import faulty
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expect import explained
from faulty import normal, rms_norm, weight

import amp

pytestmark = pytest.mark.usefixtures("true_fp32")


def error_of(fn, policy, args):
    """The worse of the output's and the first argument's gradient's, measured without amp.check."""

    def both(f, first, *rest):
        out, pull = jax.vjp(lambda first: f(first, *rest), first)
        return out, jnp.concatenate([g.ravel() for g in jax.tree.leaves(pull(normal(9, *out.shape)))])

    strict = jax.jit(both, static_argnums=0, compiler_options={"xla_allow_excess_precision": False})
    pairs = zip(strict(amp.autocast(fn, policy=policy), *args), strict(fn, *args), strict=True)
    return np.max([np.linalg.norm(np.subtract(got, want)) / np.linalg.norm(want) for got, want in pairs])


def large_gradient():
    head = weight(2, 16, 16)
    return lambda w, x: rms_norm(x @ w) @ head, (weight(0, 16, 16, gain=2e-3), normal(1, 24, 16, scale=2e-3))


@pytest.mark.parametrize(
    ("make", "exceptions"),
    [
        (faulty.large_result, {"wide": ["param:down"]}),
        (faulty.shared_offset, {"deny": ["param:keys"]}),
        (faulty.large_convolution, {"deny": ["param:wide"]}),
        (faulty.large_values, {"deny": ["param:v", "product:4"]}),
        (large_gradient, {"deny": ["param:w"]}),
    ],
)
def test_only_the_guilty_ops_get_an_exception(make, exceptions):
    fn, args = make()
    policy = amp.calibrate(fn, [args], dtype="float16")
    assert policy == amp.Policy(dtype="float16", **exceptions)
    assert all(".py:" in policy.reasons[selector] for selector in (*policy.wide, *policy.deny))
    assert error_of(fn, policy, args) < 4e-3


def test_every_batch_counts_and_the_policy_serves_another_size(tmp_path, capsys, caplog):
    fn, (params, x) = faulty.large_result()
    decorated = amp.autocast(fn, dtype="float16", deny=["param:head"])
    with jax.log_compiles():
        policy = amp.calibrate(decorated, ((params, x * gain) for gain in (1e-2, 1, 1e-1)), progress=True)
    assert caplog.text.count("Compiling jit(program)") == 2
    assert "3/3" in capsys.readouterr().err
    policy.save(tmp_path / "policy.toml")
    policy = amp.Policy.load(tmp_path / "policy.toml")
    assert (policy.dtype, policy.deny, policy.wide) == ("float16", ("param:head",), ("param:down",))
    assert error_of(fn, policy, (params, normal(7, 5, 16))) < 4e-3


@pytest.mark.parametrize(("headroom", "wide"), [(1, ()), (None, ("param:down",))])
def test_headroom_cures_what_does_not_overflow_yet(headroom, wide):
    fn, args = faulty.large_result(gain=400)
    assert amp.calibrate(fn, [args], dtype="float16", headroom=headroom) == amp.Policy(dtype="f16", wide=wide)


def test_a_stored_sum_and_a_users_allow_are_cured_too():
    def fn(ws, x):
        with jax.named_scope("stream"):
            h = x @ ws[0] + x @ ws[1]
        return rms_norm(h) @ ws[2] + 1e-4 * jnp.exp(x[:, :1] / 40)

    args = (
        [np.full((16, 16), 5, "f"), np.full((16, 16), 6, "f"), weight(0, 16, 8)],
        normal(1, 8, 16, mean=500),
    )
    policy = amp.calibrate(fn, [args], dtype="float16", level="O2", allow=["exp"], headroom=1)
    assert (policy.deny, policy.allow, policy.wide) == (("add", "exp"), (), ())


def test_a_tight_tolerance_spends_the_cheapest_ops_first():
    def fn(params, x):
        return jnp.tanh(jnp.tanh(x @ params["large"]) @ params["small"]) @ params["last"]

    params = {"large": weight(0, 256, 16), "small": weight(1, 16, 16), "last": weight(2, 16, 8)}
    args = (params, normal(3, 32, 256))
    loose = error_of(fn, amp.Policy(), args)
    policy = amp.calibrate(fn, [args], tolerance=0.98 * loose)
    assert policy != amp.Policy()
    assert error_of(fn, policy, args) < loose
    assert amp.autocast(fn, policy=policy).report(*args).half_flops_share > 0.9


def test_it_says_when_nothing_stays_in_half():
    with pytest.warns(UserWarning, match="only with every matmul and convolution in fp32"):
        policy = amp.calibrate(lambda w, x: x @ w, [(weight(0, 16, 8), normal(1, 8, 16))], tolerance=1e-6)
    assert policy.deny == ("param:w",)


def test_it_says_when_the_tolerance_cannot_be_met():
    def fn(w, x):  # Its own half sum is raised to fp32 under any policy, and so differs.
        return jnp.exp((x @ w).astype(jnp.bfloat16)).astype(jnp.float32) * 1

    with explained(ValueError, "The tolerance cannot be met", "amp.calibrate(", "raise `tolerance`"):
        amp.calibrate(fn, [(weight(0, 16, 8), normal(1, 8, 16))], tolerance=1e-6)


@pytest.mark.parametrize(
    ("error", "batches", "cause", "fix"),
    [
        (ValueError, [], "no batches", "argument tuples"),
        (TypeError, [np.ones(3)], "Batch 0 is a ndarray", "argument tuples"),
        (ValueError, [(np.ones(3, "f"),), (-np.ones(3, "f"),)], "In batch 1, output is not finite", "check"),
    ],
)
def test_errors(error, batches, cause, fix):
    with explained(error, cause, "amp.calibrate(", fix):
        amp.calibrate(jnp.sqrt, batches)


def test_error_that_no_op_is_to_blame_for_is_left_alone_unless_a_tolerance_is_given():
    def fn(ws, x):
        return sum(jnp.tanh((x + 12) @ w - 12 * w.sum(0)) for w in ws)

    args = ([weight(i, 16, 8) for i in range(10)], normal(20, 16, 16))
    assert 4e-3 < error_of(fn, amp.Policy(dtype="float16"), args) < 2e-2
    assert amp.calibrate(fn, [args], dtype="float16") == amp.Policy(dtype="float16")
    assert not amp.check(fn, *args, dtype="float16", tolerance=4e-3).ok
