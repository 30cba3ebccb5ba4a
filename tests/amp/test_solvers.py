"""A loop that runs to a tolerance keeps its precision, and other loops stay in half."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import optax
import pytest
from jax import lax
from jax.experimental.ode import odeint
from mixed import TOLERANCE, compiled, distance, normal, products

import amp

PARAMS = {name: normal(i, 16, 16, scale=0.15) for i, name in enumerate(("before", "inside", "after"))}
X = normal(3, 8, 16)


pytestmark = pytest.mark.usefixtures("true_fp32")


def settle(step, start, unsettled=lambda new, old: jnp.abs(new - old).max() > 1e-5):
    def advance(state):
        new = step(state[0])
        return new, unsettled(new, state[0]), state[2] + 1

    z, _, trips = lax.while_loop(lambda state: state[1] & (state[2] < 300), advance, (start, True, 0))
    return z, trips


def cell(w, x, z):
    return jnp.tanh(z @ w + x)


@jax.custom_vjp
def equilibrium(w, x):
    return settle(lambda z: cell(w, x, z), x)


def _equilibrium_forward(w, x):
    z, trips = equilibrium(w, x)
    return (z, trips), (w, x, z)


def _equilibrium_backward(kept, cotangents):
    """An adjoint solve that does not settle gives NaN."""
    _, pullback = jax.vjp(cell, *kept)
    adjoint, trips = settle(lambda u: cotangents[0] + pullback(u)[2], cotangents[0])
    return pullback(jnp.where(trips < 40, adjoint, jnp.nan))[:2]


equilibrium.defvjp(_equilibrium_forward, _equilibrium_backward)


def masked_scan(w, x):
    """A differentiable loop of fixed length, which stops by keeping its state."""

    def advance(z, _):
        new = cell(w, x, z)
        moves = jnp.linalg.norm(new - z) > 1e-4
        return jnp.where(moves, new, z), moves

    z, moves = lax.scan(advance, x, length=60)
    return z, moves.sum()


def with_odeint(w, x):
    return odeint(lambda z, _, w: cell(w, 0, z), x, jnp.arange(2.0), w, rtol=1e-6, atol=1e-6, mxstep=30)[1], 0


def with_diffrax(adjoint, controller=None):
    def solve(w, x):
        term = diffrax.ODETerm(lambda _, z, w: cell(w, 0, z))
        steps = controller or diffrax.PIDController(rtol=1e-6, atol=1e-6)
        options = {"stepsize_controller": steps, "adjoint": adjoint, "max_steps": 64}
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.25, x, w, **options)
        return solution.ys[0], solution.stats["num_steps"]

    return solve


def with_cg(w, x):
    return jax.scipy.sparse.linalg.cg(lambda v: v + v @ w @ w.T, x, tol=1e-6)[0], 0


def with_lineax(w, x):
    shape, tag = jax.eval_shape(lambda: x), lineax.positive_semidefinite_tag
    operator = lineax.FunctionLinearOperator(lambda v: v + v @ w @ w.T, shape, tag)
    solution = lineax.linear_solve(operator, x, lineax.CG(1e-5, 1e-5))
    return solution.value, solution.stats["num_steps"]


SOLVERS = {
    "equilibrium": equilibrium,
    "masked scan": masked_scan,
    "odeint": with_odeint,
    "diffrax": with_diffrax(diffrax.RecursiveCheckpointAdjoint()),
    "diffrax backwards": with_diffrax(diffrax.BacksolveAdjoint()),
    "cg": with_cg,
    "lineax": with_lineax,
}


def network(solve):
    def loss(params, x):
        z, trips = solve(params["inside"], jnp.tanh(x @ params["before"]))
        return jnp.sum(jnp.square(z @ params["after"])), trips

    return loss


@pytest.mark.parametrize(("name", "level"), [*((name, "O1") for name in SOLVERS), ("equilibrium", "O2")])
def test_a_solver_takes_the_steps_of_fp32_and_gives_its_gradient(name, level):
    plain = network(SOLVERS[name])
    mixed = amp.autocast(plain, level=level)
    (got, trips), (wanted, needed) = (compiled(jax.grad(f, has_aux=True))(PARAMS, X) for f in (mixed, plain))
    assert trips <= 1.1 * needed
    assert distance(got, wanted) < TOLERANCE["bfloat16"]
    assert products(mixed, PARAMS, X)[-1] == "bfloat16"  # The layer after it.


TESTS = {
    "a relative norm": lambda new, old: jnp.linalg.norm(new - old) > 1e-5 * jnp.linalg.norm(new),
    "allclose": lambda new, old: ~jnp.allclose(new, old, atol=1e-5),
    "a count of rows": lambda new, old: (jnp.abs(new - old).sum(1) > 1e-4).sum() > 0,
    "inside a branch": lambda new, old: lax.cond(
        jnp.abs(new - old).max() > 1e-5, lambda: True, lambda: False
    ),
    "a median": lambda new, old: jnp.median(jnp.abs(new - old)) > 1e-5,
    "a running total": lambda new, old: jnp.abs(jnp.cumsum(new - old, 1)).max() > 1e-5,
    "any change": lambda new, old: (new != old).any(),
}


@pytest.mark.parametrize("name", TESTS)
def test_a_tolerance_is_found_however_it_is_spelled(name):
    mixed = amp.autocast(jax.vmap(lambda x: settle(lambda z: cell(PARAMS["inside"], x, z), x, TESTS[name])))
    assert set(products(mixed, X[None])) == {"float32"}
    assert "a loop runs it to a tolerance" in str(mixed.report(X[None]))


KEEPS = {
    "where": lambda done, z, step: jnp.where(done, z, step()),
    "cond": lambda done, z, step: lax.cond(done, lambda: z, step),
    "arithmetic": lambda done, z, step: z + (1 - done.astype(z.dtype)) * (step() - z),
}


@pytest.mark.parametrize("keep", KEEPS)
@pytest.mark.parametrize("name", ["a relative norm", "allclose", "a count of rows", "a median"])
def test_a_scan_that_stops_early_stays_fp32(name, keep):
    def solve(w, x):
        def advance(state, _):
            z, done = state
            new = KEEPS[keep](done, z, lambda: cell(w, x, z))
            return (new, done | ~TESTS[name](new, z)), None

        return lax.scan(advance, (x, jnp.array(False)), length=60)[0][0]

    assert set(products(amp.autocast(solve), PARAMS["inside"], X)) == {"float32"}


def carried_error(w, x):
    def advance(state, _):
        z, error = state
        new, moves = cell(w, x, z), error > 1e-5 * jnp.linalg.norm(z)
        return (jnp.where(moves, new, z), jnp.where(moves, jnp.linalg.norm(new - z), error)), None

    return lax.scan(advance, (x, jnp.inf), length=60)[0]


def adapted_step(w, x):
    def advance(state, _):
        z, step = state
        first = cell(w, 0, z)
        second = cell(w, 0, z + step * first)
        error = step * jnp.linalg.norm(second - first)
        return (z + step * (first + second) / 2, step * (1e-6 / error) ** 0.5), None

    return lax.scan(advance, (x, 0.1), length=60)[0]


def sorted_pairs(w, x):
    return settle(lambda z: jnp.sort((z @ w + x).reshape(-1, 2)).reshape(x.shape), x)


@pytest.mark.parametrize("solve", [carried_error, adapted_step, sorted_pairs])
def test_other_loops_that_measure_an_error_stay_fp32(solve):
    assert set(products(amp.autocast(solve), PARAMS["inside"], X)) == {"float32"}


def test_a_layer_before_the_loop_is_rounded():
    assert products(amp.autocast(network(equilibrium)), PARAMS, X) == ["bfloat16", "float32", "bfloat16"]


def test_allow_rounds_a_solver_anyway():
    mixed = amp.autocast(network(equilibrium), allow=["param:inside"])
    assert set(products(mixed, PARAMS, X)) == {"bfloat16"}


def generation(pick):
    def generate(w, x):
        def advance(state):
            h, _, step = state
            h = cell(w, x, h)
            return h, pick(jax.random.fold_in(jax.random.key(0), step), h @ w), step + 1

        start = (x, jnp.ones(len(x), int), 0)
        return lax.while_loop(lambda state: (state[1] != 0).any() & (state[2] < 9), advance, start)[0]

    return generate


def nucleus(key, logits):
    ranked = -jnp.sort(-logits)
    least = jnp.where(jnp.cumsum(jax.nn.softmax(ranked), -1) < 0.9, ranked, jnp.inf).min(-1, keepdims=True)
    return jax.random.categorical(key, jnp.where(logits >= least, logits, -jnp.inf))


def inverse_transform(key, logits):
    return (jnp.cumsum(jax.nn.softmax(logits), -1) < jax.random.uniform(key, (len(logits), 1))).sum(-1)


def until_a_time(w, x):
    return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 0.1, s[1] + cell(w, 0, s[1]) / 10), (0.0, x))


def until_it_diverges(w, x):
    def goes_on(state):
        return jnp.isfinite(state[0]).all() & (state[1] < 9)

    return lax.while_loop(goes_on, lambda state: (cell(w, x, state[0]), state[1] + 1), (x, 0))


def scanned(step):
    return lambda w, x: lax.scan(
        lambda state, _: (step(w, *state), None), (x, jnp.zeros((4, *x.shape))), length=4
    )


def block(w, h):
    return h + jnp.tanh(h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6) @ w)


def rollout(w, x):
    def advance(state, _):
        position, done = state
        position = jnp.where(done[:, None], position, block(w, position))
        return (position, done | (jnp.abs(position[:, 0]) > 2.4)), None

    return lax.scan(advance, (x, jnp.zeros(len(x), bool)), length=9)


def training(optimizer):
    def loss(w, x):
        return jnp.mean(jnp.square(block(w, w[x.argmax(1)]) @ w.T - x))

    def train(w, x):
        def step(state, _):
            w, kept, best, least = state
            value, gradient = jax.value_and_grad(loss)(w, x)
            updates, kept = optimizer.update(gradient, kept, w)
            return (w + updates, kept, jnp.where(value < least, w, best), jnp.minimum(value, least)), None

        return lax.scan(step, (w, optimizer.init(w), w, jnp.inf), length=4)

    return train


@pytest.mark.parametrize("optimizer", [optax.adamw, optax.lamb, optax.adafactor])
def test_a_training_loop_stays_in_half(optimizer):
    assert set(products(amp.autocast(training(optimizer(1e-3))), PARAMS["inside"], X)) == {"bfloat16"}


OTHER_LOOPS = {
    "norms beside a larger carry": scanned(lambda w, h, cache: (block(w, h), cache.at[0].set(h))),
    "a gate that skips a block": scanned(lambda w, h, c: (jnp.where(h @ w[:, :1] > 0, block(w, h), h), c)),
    "a rollout that freezes what has ended": rollout,
    "jax.random.choice": generation(
        lambda key, logits: jax.vmap(lambda p: jax.random.choice(key, 16, p=p))(jax.nn.softmax(logits))
    ),
    "greedy generation": generation(lambda _, logits: logits.argmax(-1)),
    "nucleus sampling": generation(nucleus),
    "sampling by a running total": generation(inverse_transform),
    "fixed steps until a time": until_a_time,
    "fixed steps in diffrax": with_diffrax(diffrax.RecursiveCheckpointAdjoint(), diffrax.ConstantStepSize()),
    "a guard against NaN": until_it_diverges,
    "a fixed count": lambda w, x: lax.fori_loop(0, 9, lambda _, z: cell(w, x, z), x),
}


@pytest.mark.parametrize("name", OTHER_LOOPS)
def test_a_loop_without_a_tolerance_stays_in_half(name):
    mixed, w = amp.autocast(OTHER_LOOPS[name]), PARAMS["inside"]
    assert "bfloat16" in products(mixed, w, X) and "runs it to a tolerance" not in str(mixed.report(w, X))
