"""Random programs around each kind of fusion: their layouts, masks, extra readers and special values.

A maker takes a `random.Random` and gives a function, its differentiated argument and its other argument.
"""

import jax
import jax.numpy as jnp
import numpy as np
from attention_forms import LOWEST, by_hand, by_logsumexp, by_reciprocal
from jax import lax
from mixed import normal

from amp.graph import ops

SPECIAL = (np.nan, np.inf, -np.inf, -0.0)


def shuffled(rng, letters):
    return "".join(rng.sample(letters, len(letters)))


def array(rng, letters, sizes, scale=1.0):
    return normal(rng.randrange(2**31), *(sizes[letter] for letter in letters), scale=scale)


def spoiled(rng, x, special=SPECIAL, chance=0.3):
    """Perhaps with one special value."""
    if rng.random() < chance:
        x[tuple(map(rng.randrange, x.shape))] = rng.choice(special)
    return x


def spread(x, letters, onto, sizes):
    """`x` as an operand for an array whose axes are `onto`, by a broadcast that may transpose it."""
    if x.dtype == np.float32:  # JAX cannot differentiate such a broadcast.
        in_order = "".join(sorted(letters, key=onto.index))
        x, letters = jnp.einsum(f"{letters}->{in_order}", x), in_order
    shape = [sizes[letter] if letter in letters else 1 for letter in onto]
    return lax.broadcast_in_dim(x, shape, tuple(map(onto.index, letters)))


def reader(rng, chance=0.15):
    """What else is returned of an intermediate value."""
    readers = [lambda x: x, lambda x: jnp.square(x).mean(), lambda x: lax.stop_gradient(x)[..., 0]]
    return rng.choice(readers) if rng.random() < chance else lambda x: None


def score_edit(rng, sizes, onto):
    """A function of the scores, a float operand and a mask; and those two."""
    letters = shuffled(rng, rng.choice(["k", "bk", "qk", "bqk", "hqk", "bhqk", "q", "bq"]))
    bias, keep = array(rng, letters, sizes), array(rng, letters, sizes) > rng.choice([-1, 0, 1.5])
    fill = rng.choice([-1e4, -1e9, -1e9, LOWEST, -np.inf])
    shift, width = rng.choice([0, 0, 0, 1, -1]), rng.choice([99, 99, 3])

    def by_position(_):
        i, j = (spread(jnp.arange(sizes[letter]), letter, onto, sizes) for letter in "qk")
        return (i + shift >= j) & (i - j < width)

    def placed(x):
        return spread(x, letters, onto, sizes)

    stored = np.tri(sizes["q"], sizes["k"], shift, dtype=bool)
    order = rng.choice(["qk", "kq"] if sizes["q"] == sizes["k"] else ["qk"])
    masks = [placed, by_position, lambda _: spread(stored, order, onto, sizes), lambda _: placed(keep)]
    mask = rng.choice([*masks, lambda given: placed(given) & by_position(given)])
    edits = [
        lambda s, _, m: jnp.where(mask(m), s, fill),
        lambda s, _, m: jnp.where(~mask(m), fill, s),
        lambda s, _, m: s + jnp.where(mask(m), 0, fill),
        lambda s, b, _: s + placed(b),
        lambda s, b, _: s - placed(jnp.tanh(b)),
        lambda s, *_: s * 1.5,
        lambda s, *_: 3 * jnp.tanh(s / 3),
        lambda s, _, m: s * mask(m) - 1e9 * (1 - mask(m)),
    ]
    return rng.choices(edits, [3, 2, 2, 1, 1, 1, 1, 1])[0], bias, keep


def weighing(rng, softmax):
    """A function of scores, with the keys last, and of a mask for the keys."""
    seed, order = rng.randrange(99), rng.random()

    def dropout(s, _):
        axes = np.random.default_rng(seed).permutation(s.ndim)
        shape = [s.shape[d] if d or order < 0.7 else 1 for d in axes]
        return softmax(s) * jax.random.bernoulli(jax.random.key(seed), 0.8, shape).transpose(np.argsort(axes))

    ways = [
        lambda s, _: softmax(s),
        dropout,
        # A row that another mask empties would be zero and not NaN: see the limits in docs/fusion.md.
        lambda s, keep: jax.nn.softmax(jnp.maximum(s, -1e30), where=keep),
        lambda s, keep: softmax(s) * keep,
        lambda s, _: softmax(jnp.concatenate([jnp.ones((*s.shape[:-1], 1)), s], -1))[..., 1:],
    ]
    return rng.choices(ways, [3, 2, 1, 1, 1])[0]


def attention(rng):
    length = rng.choice([8, 9, 12])
    heads, queries = rng.choice([1, 2]), rng.choice([length, length, 10])
    sizes = {"b": 2, "h": heads, "g": 2, "d": 8, "k": length, "q": queries}
    group = rng.choice(["", "g"])
    q, k, v, scores, out = (
        shuffled(rng, s) for s in (f"bh{group}qd", "bhkd", "bhkd", f"bh{group}qk", f"bh{group}qd")
    )
    drawn = [score_edit(rng, sizes, scores) for _ in range(rng.randint(1, 3))]
    edits, biases, masks = zip(*drawn, strict=True)
    softmax = rng.choice([jax.nn.softmax, jax.nn.softmax, ops.softmax, by_hand, by_reciprocal, by_logsumexp])
    extra, axis, weigh = reader(rng, 0.1), scores.index("k"), weighing(rng, softmax)
    keep = array(rng, "k", sizes) > rng.choice([-1, 0, 9])

    def fn(floats, masks):
        s = jnp.einsum(f"{q},{k}->{scores}", *floats[:2]) / 3
        for edit, bias, mask in zip(edits, floats[3], masks[1:], strict=True):
            s = edit(s, bias, mask)
        weights = weigh(s.swapaxes(axis, -1), masks[0]).swapaxes(axis, -1)
        return jnp.einsum(f"{scores},{v}->{out}", weights, floats[2]), extra(weights)

    biases = [spoiled(rng, bias, (*SPECIAL, -1e9, 5e3, 1e4)) for bias in biases]
    # A key that is not finite gets through a boolean mask: see the limits in docs/fusion.md.
    query, value = (spoiled(rng, array(rng, letters, sizes), (np.nan, -0.0), 0.15) for letters in (q, v))
    return fn, (query, array(rng, k, sizes), value, biases), (keep, *masks)


def labelled(rng, rearranged):
    """A head and a loss. `rearranged` puts something between them that only `pick` can deal with."""
    sizes = {"b": rng.choice([1, 3]), "t": 8, "d": 16, "c": rng.choice([5, 12, 33])}
    x, w, classes = shuffled(rng, "btd"), shuffled(rng, "dc"), sizes["c"]
    out = shuffled(rng, "btc")
    axis, mode = out.index("c"), rng.choice([None, "clip", "fill", "promise_in_bounds"])

    def take(z, y):
        return jnp.take_along_axis(z, jnp.expand_dims(y, axis), axis, mode=mode).squeeze(axis)

    def index(z, y):
        rows = list(jnp.ogrid[: y.shape[0], : y.shape[1]])
        fill = 7.0 if mode == "fill" else None
        return z.at[(*rows[:axis], y, *rows[axis:])].get(mode=mode, fill_value=fill)

    pick = rng.choice([take, index])
    losses = [
        lambda z, y: -pick(jax.nn.log_softmax(z, axis), y),
        lambda z, y: jax.nn.logsumexp(z, axis) - pick(z, y),
        lambda z, y: ops.softmax_cross_entropy(z, y, axis, ignore_index=2),
        lambda z, y: ops.softmax_cross_entropy(z, jax.nn.one_hot(y, classes, axis=axis), axis),
    ]
    loss, extra = rng.choice(losses[:2] if rearranged else losses), reader(rng, 0.3)
    offset, drops_bad, weighs = rng.random() < 0.3, rng.random() < 0.5, rng.random() < 0.3
    function = rng.choice([lambda z: z, lambda z: z * 0.5, lambda z: 4 * jnp.tanh(z / 4)])
    rows, first = out.replace("c", ""), rng.choice([0, 1])

    def fn(floats, labels):
        z = jnp.einsum(f"{x},{w}->{out}", *floats[:2]) + spread(floats[2], "c", out, sizes)
        z = z + jnp.expand_dims(floats[3], axis) if offset else z
        z = lax.slice_in_dim(function(z), 0, 8 - first, axis=out.index("t"))
        labels = lax.slice_in_dim(labels, first, 8, axis=rows.index("t"))
        each = loss(jnp.flip(z, axis) if rearranged else z, labels)
        each = each * (labels % 3) if weighs else each
        return jnp.where((labels >= 0) & (labels < classes), each, 0) if drops_bad else each, extra(z)

    labels = np.random.default_rng(rng.randrange(99)).integers(classes, size=[sizes[n] for n in rows])
    dtype = rng.choice([np.int32, np.int8, np.uint8])
    labels = spoiled(rng, labels, (-1, -100, classes, 100), 0.7).astype(dtype)
    bias = spoiled(rng, array(rng, "c", sizes), (*SPECIAL, -np.inf, -1e9))
    floats = spoiled(rng, array(rng, x, sizes)), spoiled(rng, array(rng, w, sizes, 0.3), chance=0.15), bias
    return fn, (*floats, spoiled(rng, array(rng, rows, sizes), (*SPECIAL, -1e12))), labels


def product(rng, sizes):
    batch = rng.choice(["", "b"])
    lhs, rhs, out = (shuffled(rng, batch + letters) for letters in ("mk", "kn", "mn"))
    operands = array(rng, lhs, sizes), array(rng, rhs, sizes, sizes["k"] ** -0.5)
    return lambda a, b: jnp.einsum(f"{lhs},{rhs}->{out}", a, b), operands, out


def padding(rng):
    sizes = dict(zip(shuffled(rng, "mkn"), (515, 64, rng.choice([64, 513])), strict=True), b=2)
    multiply, (a, b), _ = product(rng, sizes)
    after, extra = rng.choice([jnp.tanh, lambda y: y[1:-1]]), reader(rng, 0.5)

    def fn(floats, _):
        y = multiply(*floats)
        return after(y), extra(y)

    return fn, (spoiled(rng, a), spoiled(rng, b)), None


def float8(rng):
    """It has no special values, as one of them spoils a whole product."""
    sizes = {"b": 2, "m": 32, "k": 48, "n": 64}
    multiply, operands, out = product(rng, sizes)
    extra = reader(rng)

    def fn(floats, _):
        y = multiply(*floats[:2])
        return jnp.einsum(f"{out},nk->{out.replace('n', '')}k", jnp.tanh(y), floats[2]), extra(jnp.tanh(y))

    return fn, (*operands, array(rng, "nk", sizes, 0.1)), None


def normalised(rng):
    sizes = {"r": rng.choice([64, 70, 1100]), "s": rng.choice([1, 3]), "c": 3}
    letters, over = shuffled(rng, "rsc"), rng.choice(["r", "rs", "sr"])
    axes, count = tuple(map(letters.index, over)), np.prod([sizes[n] for n in over])
    square = rng.choice([jnp.square, lambda d: d * d, lambda d: d**2])
    affine = [jnp.multiply, jnp.add, lambda y, p: y / (1 + p * p), lambda y, p: p * y]
    steps = rng.choices(affine, k=rng.randint(1, 3))
    extras, by_inverse = [reader(rng, 0.3) for _ in range(5)], rng.random() < 0.5

    def fn(floats, _):
        x, parameters = floats
        total = x.sum(axes, keepdims=True)
        mean = total * np.float32(1 / count) if by_inverse else total / int(count)
        centred = x - mean
        variance = square(centred).mean(axes, keepdims=True)
        y = scaled = centred * lax.rsqrt(variance + 1e-5)
        for step, parameter in zip(steps, parameters, strict=False):
            y = step(y, spread(parameter, "c", letters, sizes))
        seen = total, mean, centred, variance, scaled
        return jnp.tanh(y), [extra(value) for extra, value in zip(extras, seen, strict=True)]

    x = spoiled(rng, rng.choice([0, 30]) + array(rng, letters, sizes), (*SPECIAL, 1e3))
    return fn, (x, spoiled(rng, 1 + normal(rng.randrange(99), 3, 3, scale=0.2), (-0.0, 0.0, -2.0))), None


def pooling(rng):
    window, strides = ([rng.randint(1, most) for most in (2, 3, 2)] for _ in range(2))
    pads = rng.choice(["SAME", "VALID", [(rng.randint(0, 2), rng.randint(0, 2)) for _ in range(3)]])
    extra = reader(rng)

    def fn(x, keep):
        masked = jnp.where(keep, x, -np.inf)
        return lax.reduce_window(masked, -np.inf, lax.max, window, strides, pads), extra(x)

    x, keep = normal(rng.randrange(99), 2, 5, 7, 6)
    return fn, spoiled(rng, rng.choice([np.round, np.asarray])(x), SPECIAL[1:]), keep > rng.choice([-9, 0])


def lookup(rng):
    shape = [rng.randint(1, 2) for _ in range(rng.randint(1, 3))]
    mode = rng.choice([{}, {"mode": "clip"}, {"mode": "fill", "fill_value": 1}])

    def fn(table, ids):
        return jnp.tanh(table.at[ids].get(**mode)), jnp.tanh(table)

    ids = np.random.default_rng(rng.randrange(99)).choice([-70, -1, 0, 3, 3, 59, 60], shape)
    return fn, spoiled(rng, normal(rng.randrange(99), 60, 7)), ids


MAKERS = {
    "attention": attention,
    "float8": float8,
    "cross-entropy": lambda rng: labelled(rng, rearranged=False),
    "lookup": lookup,
    "padding": padding,
    "pick": lambda rng: labelled(rng, rearranged=True),
    "variance": normalised,
    "norm": normalised,
    "pooling": pooling,
}
