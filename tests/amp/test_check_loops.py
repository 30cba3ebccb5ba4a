"""`check` counts the trips of while loops. `allow` forces the rounding, whatever the rules would say."""

import json
import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from faulty import normal, weight
from jax import lax
from jax.experimental.ode import odeint

import amp

PARAMS = {"loop": weight(0, 32, 32, gain=0.6), "head": weight(1, 32, 8)}
X = normal(2, 8, 32)
FORCED = {"dtype": "bfloat16", "allow": ["dot_general"]}
MOST = 60


pytestmark = pytest.mark.usefixtures("true_fp32")


def iterate(step, start, most=MOST, tolerance=1e-5):
    """The fixed point of `step`, and the trips that it took."""

    def unsettled(state):
        z, trips = state
        return (jnp.abs(step(z) - z).max() > tolerance) & (trips < most)

    return lax.while_loop(unsettled, lambda state: (step(state[0]), state[1] + 1), (start, 0))  # The solver.


def settle(w, x, **options):
    return iterate(lambda z: jnp.tanh(z @ w + x), x, **options)


def layer(params, x):
    return settle(params["loop"], x)[0] @ params["head"]


def assert_cured(report, fn, *args):
    cured = amp.check(fn, *args, policy=report.policy, **report.fix)
    assert cured.ok and cured.loops and {loop.status for loop in cured.loops} == {"ok"}


def test_a_loop_that_no_longer_converges_fails_though_its_result_is_close():
    report = amp.check(layer, PARAMS, X, **FORCED)
    (loop,), trips = report.loops, int(settle(PARAMS["loop"], X)[1])
    assert not report.ok and all(found.error < found.limit for found in report.comparisons)
    assert (loop.fp32, loop.mixed, loop.status) == (trips, MOST, "differs")
    assert "The solver." in linecache.getline(loop.file, loop.line)
    assert f"test_check_loops.py:{loop.line} takes {MOST} trips, against {trips} in fp32" in report.verdict
    assert {(found.weight, found.problem) for found in report.culprits} == {("params/loop", "convergence")}
    assert report.fix == {"deny": ["param:loop"]}
    assert 'allow=["dot_general"] puts a culprit in half' in str(report)
    document = json.loads(report.to_json())
    assert (document["version"], document["loops"]) == (1, [vars(loop)])
    assert_cured(report, layer, PARAMS, X)


def test_a_sort_is_no_choice_that_excuses_a_loop():
    def solve(w, x):
        return iterate(lambda z: jnp.sort((z @ w + x).reshape(-1, 2)).reshape(x.shape), x)[0]

    assert [loop.status for loop in amp.check(solve, PARAMS["loop"], X, **FORCED).loops] == ["differs"]


def nested(w, x):
    return lax.while_loop(lambda s: s[1] < 2, lambda s: (settle(w, s[0])[0], s[1] + 1), (x, 0))[0]


def sharded(w, x):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data"), "check_vma": False}
    return jax.shard_map(lambda w, x: settle(w, x)[0], mesh=mesh, **specs)(w, x)


PLACES = {
    "while": nested,
    "scan": lambda w, x: lax.scan(lambda h, _: (settle(w, h)[0], None), x, length=2)[0],
    "cond": lambda w, x: lax.cond(x[0, 0] < 1e9, lambda: settle(w, x)[0], lambda: x),
    "checkpoint": jax.checkpoint(lambda w, x: settle(w, x)[0]),
    "vmap": lambda w, x: jax.vmap(lambda rows: settle(w, rows)[0])(x.reshape(2, 4, 32)),
    "shard_map": sharded,
    "beside a gradient": lambda w, x: lax.stop_gradient(settle(lax.stop_gradient(w), x)[0]) @ w,
}


@pytest.mark.parametrize("place", PLACES)
def test_a_loop_is_counted_wherever_it_is(place):
    report = amp.check(PLACES[place], PARAMS["loop"], X, **FORCED)
    (loop,) = (loop for loop in report.loops if loop.status != "ok")
    assert not report.ok and loop.mixed > 2 * loop.fp32 > 0
    assert "The solver." in linecache.getline(loop.file, loop.line)


def test_a_slow_element_under_vmap_does_not_hide_the_others():
    def fn(w, x):
        return jax.vmap(lambda t: settle(w, x, tolerance=t)[0])(jnp.array([-1, 1e-5]))

    (loop,) = amp.check(fn, PARAMS["loop"], X, **FORCED).loops
    assert (loop.status, loop.fp32, loop.mixed) == ("differs", MOST + settle(PARAMS["loop"], X)[1], 2 * MOST)


def test_a_loop_that_ends_too_soon_fails():
    def fn(w, x):  # Rounding swallows steps that are small beside the offset.
        return iterate(lambda z: 0.5 * z @ w + 100 + x / 100, x, tolerance=1e-3)[0]

    report = amp.check(fn, np.eye(32, dtype="f"), X, **FORCED)
    assert not report.ok and report.loops[0].mixed < 0.7 * report.loops[0].fp32


def test_a_loop_that_would_never_end_is_cut_off():
    def fn(w, x):
        return settle(w, x, most=2**31 - 1)[0]

    report = amp.check(fn, PARAMS["loop"], X, **FORCED)
    assert not report.ok and report.loops[0].status == "endless" and "at least" in report.verdict


def test_a_loose_tolerance_passes_in_half():
    report = amp.check(lambda w, x: settle(w, x, tolerance=0.05)[0], PARAMS["loop"], X, **FORCED)
    assert report.ok and report.loops[0].fp32 > 2 and "Loops:" in str(report)


def test_the_fix_takes_back_the_users_own_allow():
    report = amp.check(layer, PARAMS, X, allow=["param:loop"])
    assert report.fix == {"deny": ["param:loop"], "allow": []}


def test_calibrate_cures_the_loop_and_keeps_the_rest_in_half():
    with pytest.warns(UserWarning, match="Only the forward pass"):
        policy = amp.calibrate(layer, [(PARAMS, X)], **FORCED)
    assert policy.deny == ("param:loop",) and "trips" in policy.reasons["param:loop"]


def test_odeint_is_counted_forward_and_backward():
    def flow(w, x):
        return odeint(lambda y, t, w: jnp.tanh(y @ w), x, jnp.array([0.0, 1.0]), w, rtol=1e-6, atol=1e-6)[1]

    report = amp.check(flow, PARAMS["loop"], X, **FORCED)
    assert [(loop.rule, loop.status) for loop in report.loops] == [(None, "differs"), ("backward", "differs")]
    assert all("odeint(" in linecache.getline(loop.file, loop.line) for loop in report.loops)
    assert_cured(report, flow, PARAMS["loop"], X)


def implicit(tolerance):
    """A function without products, whose backward rule solves with some."""

    def backward(w, g):
        return jnp.zeros_like(w), iterate(lambda u: u @ w + g, g, tolerance=tolerance(g))[0]

    solved = jax.custom_vjp(lambda w, x: x + w[0])
    solved.defvjp(lambda w, x: (x + w[0], w), backward)
    return lambda x, w: jnp.sum(jnp.sin(solved(w, x)))


def test_a_loop_that_only_a_backward_rule_holds_is_cured():
    fn = implicit(lambda g: 1e-5 * jnp.abs(g).max())
    report = amp.check(fn, X, PARAMS["loop"], **FORCED)
    assert not report.ok and "in a backward rule" in report.verdict
    assert report.fix == {"deny": ["param:w"]}
    assert_cured(report, fn, X, PARAMS["loop"])


def test_what_the_loss_scale_does_to_a_loop_is_not_blamed_on_rounding():
    options = {"dtype": "float16", "deny": ["param:w"], "loss_scale": 1024}
    report = amp.check(implicit(lambda g: 1e-2), X, PARAMS["loop"], **options)
    assert report.ok and any("Make its tolerance relative" in note for note in report.notes)


def greedy(logits, key):
    return jnp.argmax(logits)


def drawn(logits, key):
    return jnp.sum(jnp.cumsum(jax.nn.softmax(1e4 * logits)) < jax.random.uniform(key))


@pytest.mark.parametrize("choose", [greedy, drawn])
@pytest.mark.parametrize("returns_state", [False, True])
def test_other_tokens_are_not_taken_for_a_failure_to_converge(choose, returns_state):
    def generate(head, table):
        def step(state):
            _, token, length = state
            logits = (table[token][None] @ head)[0]
            return state[0] + logits, choose(logits, jax.random.key(length)), length + 1

        total, *_ = lax.while_loop(lambda s: (s[1] != 0) & (s[2] < 20), step, (jnp.zeros(8), 1, 0))
        return total if returns_state else table @ head

    # Token 1 leads token 0, which ends the text, by less than bfloat16 can tell.
    head = np.zeros((16, 8), "f")
    head[0, :2] = 1, 1.001
    if choose is drawn:
        head[0, :2] = 0.9985, 1.003
    report = amp.check(generate, head, np.ones((8, 16), "f"), **FORCED)
    (loop,) = report.loops
    assert (loop.status, loop.fp32) == ("sampled", 20) and loop.mixed < 10
    assert report.ok != returns_state and not report.culprits and not report.fix
    assert ("check one step" in report.verdict) == returns_state


def test_a_choice_inside_a_solver_does_not_excuse_it():
    def fn(w, x):
        def step(state):
            z = jnp.tanh(state[0] @ w + x)
            return z, jnp.abs(z - state[0]).max(), jnp.argmax(z), state[3] + 1

        return lax.while_loop(lambda s: (s[1] > 1e-5) & (s[3] < MOST), step, (x, 1.0, 0, 0))[0]

    assert amp.check(fn, PARAMS["loop"], X, **FORCED).loops[0].status == "differs"
