"""Ways in which half precision breaks a correct function, and look-alikes that must stay in half.

Each function takes a weight `w` of 24 x 24 and 48 rows `x`. A hazard must stay close to fp32, in its result
and its gradient, while some product still runs in half.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from mixed import TOLERANCE, compiled, distance, normal, products, with_gradient

import amp

W, X = normal(0, 24, 24, scale=0.2), normal(1, 48, 24)
REAL_ROWS = (np.arange(48) < 40)[:, None]
BOTH, RANGE, DIGITS = ("float16", "bfloat16"), ("float16",), ("bfloat16",)
HAZARDS = []


pytestmark = pytest.mark.usefixtures("true_fp32")


def hazard(dtypes):
    def register(fn):
        HAZARDS.extend(pytest.param(fn, dtype, id=f"{fn.__name__}-{dtype}") for dtype in dtypes)
        return fn

    return register


def unit_rows(h):
    return h / jnp.sqrt(jnp.sum(h**2, -1, keepdims=True) + 1e-12)


def many(x, copies):
    return jnp.tile(x, (copies, 1))


# Constants that half cannot hold.


@hazard(BOTH)
def rows_masked_with_the_lowest_float(w, x):
    h = x @ w
    penalty = ~(REAL_ROWS & REAL_ROWS.T) * jnp.finfo(jnp.float32).min
    return jax.nn.softmax(h @ x.T / 5 + penalty) @ h


@hazard(RANGE)
def a_fill_value_chosen_in_a_branch(w, x):
    filled = lax.cond(x[0, 0] < 9, lambda h: h, lambda h: h, x @ w)
    filled = lax.cond(x[0, 0] > 9, lambda h: h, lambda h: jnp.where(REAL_ROWS, h, -1e9), filled)
    return (filled @ w) * REAL_ROWS


@hazard(RANGE)
def an_epsilon_under_padding(w, x):
    return unit_rows((x * REAL_ROWS) @ w) * REAL_ROWS


@hazard(RANGE)
def small_factors_in_a_row(w, x):
    return ((x @ w) * 1e-3 / 1e4 @ w) * 1e7


@hazard(RANGE)
def a_large_factor_before_an_activation(w, x):
    return unit_rows(jax.nn.silu((x @ w + 6) * 2e4) @ w)


# Values that outgrow float16.


@hazard(RANGE)
def squares_in_a_norm(w, x):
    h = (30 * x) @ (30 * w)
    return 100 * h / jnp.sqrt(jnp.einsum("nd,nd->n", h, h))[:, None]


@hazard(RANGE)
def a_growing_residual_stream(w, x):
    stream = 0
    for shift in range(8):
        stream += (60 * jnp.abs(jnp.roll(x, shift, 1))) @ (60 * jnp.abs(w))
    return 100 * unit_rows(stream)


@hazard(RANGE)
def the_cube_inside_gelu(w, x):
    return jax.nn.gelu(jnp.abs(x) @ (90 * jnp.abs(w)))


@hazard(RANGE)
def scores_that_are_scaled_after_the_product(w, x):
    h = 70 * (x @ w)
    return jax.nn.softmax(h @ h.T / 1e5) * 1000  # Keeps the gradient above float16's floor.


@hazard(RANGE)
def an_unshifted_exponential(w, x):
    return jnp.log(jnp.exp(4 * (x @ w)) @ jnp.abs(w))


@hazard(RANGE)
def a_long_sum_before_a_layer(w, x):
    return 10 * unit_rows(jnp.sum(9 * jnp.abs(many(x, 400)), 0) @ w) @ w


@hazard(RANGE)
def group_means_by_one_hot(w, x):
    members = jax.nn.one_hot((many(x, 400)[:, 0] > 0).astype(int), 2)
    return 10 * (members.T @ jnp.square(4 * many(x, 400) @ w) / members.sum(0)[:, None]) @ w


# Digits that matter.


@hazard(BOTH)
def the_log_of_a_confident_probability(w, x):
    return jnp.log(1 - jax.nn.sigmoid(3 * x @ w))


@hazard(RANGE)
def a_probability_picked_by_an_inner_product(w, x):
    return jnp.log(jax.vmap(jnp.vdot)(jax.nn.softmax(6 * x @ w), jax.nn.one_hot(x.argmax(1), 24)))


@hazard(DIGITS)
def variance_in_one_pass(w, x):
    h = x @ w + 15
    return jnp.mean(h**2, 1) - jnp.mean(h, 1) ** 2


@hazard(DIGITS)
def covariance_in_one_pass(w, x):
    h = x @ w + 15
    return h.T @ h / len(h) - jnp.outer(h.mean(0), h.mean(0))


@hazard(DIGITS)
def local_variance_by_convolution(w, x):
    image, window = (x @ w / 10 + 2)[None, None], np.full((1, 1, 3, 3), 1 / 9, np.float32)
    return lax.conv(image**2, window, (1, 1), "VALID") - lax.conv(image, window, (1, 1), "VALID") ** 2


@hazard(DIGITS)
def distances_between_rows(w, x):
    h = x @ w
    lengths = jnp.sum(h * h, 1)
    return jnp.exp(-(lengths[:, None] + lengths - 2 * h @ h.T) / 4)


@hazard(DIGITS)
def a_running_total_by_a_triangular_matrix(w, x):
    return jnp.diff(jnp.tri(48) @ (x @ w + 20), axis=0) - 20


@hazard(DIGITS)
def ranking_after_an_offset(w, x):
    scores = (x @ w) / 100 + (9 + jnp.arange(24) / 1000) + 0.1 * (jnp.arange(24) == 5)
    return jnp.take_along_axis(x @ w, lax.top_k(scores + 50, 1)[1], 1)


@hazard(DIGITS)
def structural_similarity(w, x):
    bell = np.exp(-((np.arange(7) - 3.0) ** 2) / 4)
    window = (np.outer(bell, bell) / bell.sum() ** 2).astype(np.float32)[None, None]

    def blur(image):
        return lax.conv(image[None, None], window, (1, 1), "VALID")

    a, b = 0.7 + (x @ w) / 50, 0.7 + x / 50
    variances = blur(a * a + b * b) - blur(a) ** 2 - blur(b) ** 2
    return (2 * (blur(a * b) - blur(a) * blur(b)) + 9e-4) / (variances + 9e-4)


# Products of two activations.


@hazard(RANGE)
def linear_attention_over_many_keys(w, x):
    keys, values = jnp.square(many(x, 40) @ (4 * w)), jnp.square(many(x, 40) @ (4 * w.T))
    return (keys[:48] @ (keys.T @ values)) / (keys[:48] @ keys.sum(0))[:, None]


@hazard(RANGE)
def keys_divided_by_a_running_decay(w, x):
    h, decay = x @ w, jnp.cumprod(jax.nn.sigmoid(x @ w.T + 1), 0)
    return jnp.tril((h * decay) @ (h / decay).T) @ h


@hazard(DIGITS)
def a_gram_matrix_in_an_unrolled_solver(w, x):
    keys = unit_rows(x @ w + 3)
    matrix = keys.T @ keys + jnp.eye(24) / 20
    inverse = matrix / jnp.sum(matrix**2)
    return lax.scan(lambda z, _: (2 * z - z @ matrix @ z, None), inverse, length=30)[0]


@hazard(DIGITS)
def a_distance_from_orthogonality(w, x):
    basis = np.linalg.qr(W)[0] + (x[:24] @ w) / 1000
    return basis.T @ basis - jnp.eye(24)


# Positions, angles and coordinates.


@hazard(BOTH)
def lengths_between_points_picked_by_one_hot(w, x):
    points = jax.nn.one_hot(jnp.argsort(x[:, 0]), 48) @ (300 + x @ w)
    return jnp.linalg.norm(jnp.diff(points, axis=0), axis=1)


@hazard(BOTH)
def rotary_angles(w, x):
    return x @ w * jnp.cos(jnp.einsum("t,f->tf", jnp.arange(5000.0, 5048.0), 0.7 ** jnp.arange(24)))


@hazard(DIGITS)
def fourier_features(w, x):
    return jnp.exp(1j * (x @ normal(2, 24, 24, scale=20))).imag @ w


@hazard(DIGITS)
def positions_looked_up_by_one_hot(w, x):
    order = jnp.argsort(x[:, 0])
    return (x @ w) * (jax.nn.one_hot(order, 48) @ (order + 3000).astype(jnp.float32) - 3024)[:, None]


@hazard(DIGITS)
def an_expected_position(w, x):
    return jax.nn.softmax(x @ w @ w) @ (jnp.arange(24.0) + 3000) - 3012


@hazard(DIGITS)
def sampling_at_computed_pixels(w, x):
    where = 500 + x @ normal(3, 24, 1, scale=20)
    return jax.scipy.ndimage.map_coordinates((x @ w).ravel(), [where], order=1)


@hazard(DIGITS)
def sampling_with_tent_weights(w, x):
    where = 500 + x @ normal(3, 24, 1, scale=20)
    return jax.nn.relu(1 - jnp.abs(where - jnp.arange(48.0 * 24))) @ (x @ w).ravel()


@hazard(DIGITS)
def interpolation_in_a_table(w, x):
    where = 500 + x @ normal(3, 24, 1, scale=20)
    return jnp.interp(where, jnp.arange(48.0 * 24), x.ravel()) * (x @ w)


# Long sums, forward and backward.


@hazard(BOTH)
def the_gradient_of_a_popular_table_row(w, x):
    return jnp.sum(jax.nn.softplus(w[(many(x, 150)[:, 0] > 0).astype(int)] @ W))


@hazard(RANGE)
def the_gradient_of_a_bias(w, x):
    return 50 * jnp.sum((many(x, 100) @ W + w[0]) @ jnp.abs(W))


@hazard(DIGITS)
def a_state_with_small_increments(w, x):
    return lax.scan(lambda total, row: (total + jnp.exp(row @ w) / 100, None), x[0], many(x, 40))[0]


@hazard(DIGITS)
def a_slowly_decaying_linear_state(w, x):
    decay = np.float32(0.998) * np.eye(24, dtype=np.float32)
    return lax.scan(lambda h, row: (h @ decay + jnp.abs(row @ w), None), x[0], many(x, 20))[0]


@hazard(RANGE)
def the_norm_of_a_small_input_gradient(w, x):
    slope = jax.grad(lambda x: jnp.sum(jnp.tanh(x @ w) @ W) / 4000)(x)
    return jnp.linalg.norm(slope, axis=1) * 1000


# Ops that accept only their own dtype.


@hazard(DIGITS)
def a_transform_and_a_factorisation(w, x):
    h = jnp.fft.irfft(jnp.fft.rfft(x @ w) * jnp.fft.rfft(x[0]))
    return jnp.linalg.cholesky(h.T @ h + 100 * jnp.eye(24))


@hazard(DIGITS)
def noise_in_the_dtype_of_an_activation(w, x):
    h = x @ w
    return h * (jax.random.uniform(jax.random.key(4), h.shape, h.dtype) > 0.5)


@hazard(DIGITS)
def a_rule_and_a_branch_with_fp32_constants_in_a_loop(w, x):
    fade = jax.custom_vjp(lambda h: h)
    fade.defvjp(lambda h: (h, None), lambda _, g: (g * jnp.linspace(0, 1, 24),))

    def step(h, go):
        return lax.cond(go, lambda: fade(h @ w), lambda: jnp.ones_like(h)) + h / 2, None

    return lax.scan(step, x, jnp.array([True, False, True]))[0]


def run(fn):
    return compiled(with_gradient(fn))(W, X)


@pytest.mark.parametrize(("fn", "dtype"), HAZARDS)
def test_the_default_level_survives(fn, dtype):
    mixed = amp.autocast(fn, dtype=dtype)
    assert dtype in products(mixed, W, X)
    assert distance(run(mixed), run(fn)) < TOLERANCE[dtype]


def test_loss_scaling_rescues_a_gradient_that_underflows():
    def loss(w, x):
        return 1e-5 * jnp.mean(jnp.square(x @ w))

    mixed, wanted = amp.autocast(loss, dtype="float16"), jax.grad(loss)(W, X)
    scaler = amp.loss_scaled(optax.sgd(1.0)).init(W)
    assert distance(compiled(jax.grad(mixed))(W, X), wanted) > 0.1
    assert distance(compiled(amp.value_and_grad(mixed, scaler))(W, X)[1], wanted) < TOLERANCE["float16"]


def test_a_gradient_that_a_rule_makes_in_the_forward_pass_is_not_flushed():
    def forward(w, h, count):
        logits = h @ w
        return jnp.sum(jax.nn.logsumexp(logits, -1)) / count, h.T @ (jax.nn.softmax(logits) / count)

    fused = jax.custom_vjp(lambda *args: forward(*args)[0])
    fused.defvjp(forward, lambda gradient, g: (g * gradient, None, None))

    def loss(w, x, count):
        return fused(w, jnp.tanh(x @ W), count)

    args, scaler = (W, X, np.array(1e6, np.float32)), amp.loss_scaled(optax.sgd(1.0)).init(W)
    step = amp.value_and_grad(amp.autocast(loss, dtype="float16"), scaler)
    assert products(step, *args).count("float32") == 1
    assert distance(compiled(step)(*args)[1], jax.grad(loss)(*args)) < TOLERANCE["float16"]


def long_rnn(activation):
    return lambda w, x: lax.scan(lambda h, row: (activation(h @ w + row @ w), h), x[0] * 0, many(x, 4))[1]


def deep(layer):
    def fn(w, x):
        for _ in range(40):
            x = layer(x @ w)
        return x

    return fn


def streaming_attention(w, x):
    scores = (x @ w) @ x.T
    weights = jnp.exp((scores - scores.max(1, keepdims=True)) / 5)
    return weights @ (x @ w) / weights.sum(1, keepdims=True)


LAYERS = {
    "a recurrent net": long_rnn(jnp.tanh),
    "a recurrent net with relu": long_rnn(jax.nn.relu),
    "a recurrent net with gelu": long_rnn(jax.nn.gelu),
    "a zero initial state": lambda w, x: jnp.tanh(jnp.zeros_like(x) @ w + x) @ w,
    "byte images": lambda w, x: x.astype(jnp.uint8) / 255 @ w,
    "a deep stack of gelus": deep(jax.nn.gelu),
    "a deep stack of scaled layers": deep(lambda h: 0.5 * h),
    "elu": deep(jax.nn.elu),
    "squared relu": lambda w, x: jnp.square(jax.nn.relu(x @ w)) @ w,
    "a learned temperature": lambda w, x: jax.nn.softmax(jnp.exp(w[0, 0]) * unit_rows(x @ w) @ x.T),
    "a sampled latent": lambda w, x: (x @ w + jnp.exp(x @ w.T / 2) * x) @ w,
    "a norm after a large factor": lambda w, x: jax.nn.standardize(1e5 * x) @ w,
    "a wide clip": lambda w, x: jnp.clip(x @ w, -1e9, 1e9) @ w,
    "a mean over many rows": lambda w, x: jnp.mean(many(x, 1000) @ w, 0) @ w,
    "attention over many keys": lambda w, x: jax.nn.softmax(x @ many(x @ w, 1000).T) @ many(x, 1000) @ w,
    "streaming attention": streaming_attention,
    "the gradient of a plain sum": jax.grad(lambda w, x: jnp.sum(jnp.tanh(x @ w) @ w)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_ordinary_layer_stays_in_half(name):
    assert set(products(amp.autocast(LAYERS[name], dtype="float16", fuse=False), W, X)) == {"float16"}
