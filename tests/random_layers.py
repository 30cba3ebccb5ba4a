"""Random layers: MLPs, experts, norms and convolutions. `random_fusions.py` says what a maker is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from forms.layer_norm import by_deviation, by_moments, rms
from jax import lax
from mixed import normal
from random_fusions import array, reader, shuffled, spoiled, spread

# They have no kink, at which a rounding would decide a whole term of the gradient.
ACTIVATIONS = [
    jax.nn.gelu,
    jax.nn.silu,
    jnp.tanh,
    jax.nn.sigmoid,
    lambda h: jax.nn.gelu(h, approximate=False),
]


def mlp(rng):
    """The rows are `ab` and the hidden features `hi`. A gate has two weights, or `n` or `h` holds both."""
    sizes = {"a": rng.choice([1, 2, 4]), "b": 12, "d": 16, "h": rng.choice([1, 4]), "i": 16, "o": 16, "n": 2}
    gate = rng.choice([None, "separate", "stacked", "joined"])
    features = "hin" if gate == "stacked" else "hi"
    joint = sizes | {"h": sizes["h"] * (1 + (gate == "joined"))}
    x, up, first, middle, down, out = (
        shuffled(rng, letters) for letters in ("abd", f"d{features}", f"ab{features}", "abhi", "hio", "abo")
    )
    bias, scale = shuffled(rng, features), rng.choice(["", "a", "ab", "ba", "h", "ih"])
    has_bias, is_scaled, is_flat = (rng.random() < 0.5 for _ in range(3))
    activation, extra, hidden = rng.choice(ACTIVATIONS), reader(rng, 0.1), first.replace("n", "")
    masked = shuffled(rng, rng.choice(["abhi", "bi", "a", "ahi"]))

    def fn(w, keep):
        sums = [jnp.einsum(f"{x},{up}->{first}", w["x"], w[name]) for name in ("gate", "up")]
        if has_bias:
            sums[0] += spread(w["bias"], bias, first, joint)
        if gate == "stacked":
            sums = [lax.index_in_dim(sums[0], i, first.index("n"), keepdims=False) for i in (1, 0)]
        elif gate == "joined":
            sums = jnp.split(sums[0], 2, first.index("h"))
        h = jnp.einsum(f"{hidden}->{middle}", activation(sums[0]) * (sums[1] if gate else 1))
        if is_scaled:
            h *= spread(w["scale"], scale, middle, sizes)
        h = jnp.where(spread(keep, masked, middle, sizes), h, 0)
        if is_flat:
            rows = jnp.einsum(f"{middle}->baih", h).reshape(sizes["a"] * sizes["b"], -1)
            return rows @ jnp.einsum(f"{down}->iho", w["down"]).reshape(-1, sizes["o"]), extra(h)
        return jnp.einsum(f"{middle},{down}->{out}", h, w["down"]), extra(h)

    w = {name: array(rng, up, joint, 0.25) for name in ("gate", "up")} | {
        "x": array(rng, x, sizes),
        "down": array(rng, down, sizes, 0.2),
        "bias": array(rng, bias, joint),
        "scale": np.asarray(1 + array(rng, scale, sizes, 0.2)),
    }
    return fn, w, array(rng, masked, sizes) > rng.choice([-9, -1])


def ragged_dot(rng):
    sizes = {
        "m": rng.randint(20, 40),
        "k": rng.randint(16, 24),
        "n": rng.randint(16, 24),
        "g": rng.randint(1, 5),
    }
    lhs, rhs = shuffled(rng, "mk"), shuffled(rng, "gkn")
    summed = (lhs.index("k"),), (rhs.index("k"),)
    numbers = lax.RaggedDotDimensionNumbers((summed, ((), ())), (lhs.index("m"),), (rhs.index("g"),))
    ends = sorted(rng.choice([0, sizes["m"], rng.randint(1, sizes["m"])]) for _ in range(sizes["g"] - 1))

    def fn(floats, groups):
        return jnp.tanh(lax.ragged_dot_general(*floats, groups, numbers))

    groups = np.diff([0, *ends, max([*ends, sizes["m"] - rng.choice([0, 3])])]).astype(np.int32)
    return fn, (array(rng, lhs, sizes), array(rng, rhs, sizes, 0.2)), groups


def permutation(rng):
    rows, copies, inversions = rng.randint(2, 9), rng.randint(1, 3), rng.randint(0, 2)
    of_copy = rng.choice([lambda j: j // copies, lambda j: j % rows, lambda j: (j + 1) // copies])
    gathers, extra = rng.random() < 0.5, reader(rng)

    def fn(floats, keys):
        order = jnp.argsort(keys)
        for _ in range(inversions):
            order = jnp.argsort(order)
        at = floats[0].at[of_copy(order)]
        return at.get(mode="fill", fill_value=0) if gathers else at.add(floats[1]), extra(floats[0])

    floats = [spoiled(rng, normal(rng.randrange(99), count, 16)) for count in (rows, rows * copies)]
    return fn, floats, np.array([rng.randrange(4) for _ in range(rows * copies)], np.int32)


def layer_norm(rng):
    sizes = {"a": rng.choice([1, 3]), "b": rng.randint(16, 24), "d": rng.choice([64, 72, 96])}
    norm, extras = rng.choice([by_moments, by_deviation, rms]), [reader(rng), reader(rng)]
    factor, has_bias, readers = rng.choice(["", "d", "ab"]), rng.random() < 0.5, rng.randint(1, 3)

    def fn(w, keep):
        branch = w["x"] @ w["first"] + (w["shift"] if has_bias else 0)
        total = w["x"] + jnp.where(keep, branch * spread(w["factor"], factor, "abd", sizes), 0)
        y = norm(total, w["scale"], w["bias"])
        return [y @ weight for weight in w["after"][:readers]], extras[0](total), extras[1](y)

    first, *after = normal(rng.randrange(99), 4, sizes["d"], sizes["d"], scale=0.1)
    w = {name: array(rng, "d", sizes) for name in ("shift", "scale", "bias")}
    w |= {"x": spoiled(rng, array(rng, "abd", sizes)), "first": first, "after": after}
    w["factor"] = np.asarray(array(rng, factor, sizes))
    return fn, w, array(rng, "abd", sizes) > rng.choice([-9, -1])


def convolution(kind, rng):
    """Of one of four kinds, with the axes of each array in any order."""
    window = [rng.randint(3, 5), rng.randint(3, 5)]
    pads, strides, spreads = [(rng.randint(-1, 2), rng.randint(0, 2)) for _ in window], window, None
    channels, groups = rng.randint(1, 4), 1
    if kind == "depthwise":
        strides, channels, groups = (1, 1), 16, 16
    elif kind == "stem":
        strides = rng.randint(1, 3), rng.randint(2, window[1] - 1)
    elif kind == "upsampling":
        strides, spreads, channels, pads = (1, 1), window, 16, [(n - 1, n - 1) for n in window]
    images = {"N": 2, "H": rng.randint(6, 11), "W": rng.randint(6, 11), "C": channels}
    weights = {"H": window[0], "W": window[1], "I": channels // groups, "O": 16}
    orders = shuffled(rng, "NHWC"), shuffled(rng, "HWIO"), shuffled(rng, "NHWC")
    # The spatial axes of the settings are in the order that the weight has them.
    step = 1 if orders[1].index("H") < orders[1].index("W") else -1

    def fn(floats, _):
        settings = (x and x[::step] for x in (strides, pads, spreads))
        return jnp.tanh(lax.conv_general_dilated(*floats, *settings, None, orders, groups))

    return fn, (array(rng, orders[0], images), array(rng, orders[1], weights, 0.2)), None


def projections(rng, chance=0.3):
    """A weight may be computed from an earlier member's result, and a member may be read again."""
    sizes = {"a": 2, "b": 64, "d": 256, "h": 2, "k": 64}
    layouts = [shuffled(rng, "dhk") for _ in range(rng.randint(3, 4))]
    is_chained, extra = rng.random() < 0.2, reader(rng, 0.3)

    def fn(w, _):
        parts = []
        for layout, weight in zip(layouts, w["weights"], strict=True):
            weight = weight + parts[0].mean() if is_chained and parts else weight
            out = "ab" + layout.replace("d", "")
            parts.append(jnp.einsum(f"{out}->abhk", jnp.einsum(f"abd,{layout}->{out}", w["x"], weight)))
        return jnp.einsum("abhk,ko->abho", sum(map(jnp.tanh, parts)), w["out"]), extra(parts[-1])

    weights = [spoiled(rng, array(rng, layout, sizes, 0.05), chance=chance / 3) for layout in layouts]
    return fn, {"x": array(rng, "abd", sizes), "weights": weights, "out": normal(1, 64, 8, scale=0.1)}, None


def float8_mlp(rng):
    sizes = {"a": 2, "b": 64, "d": 128, "h": 2, "i": 64, "o": 128}
    x, up, down = (shuffled(rng, letters) for letters in ("abd", "dhi", "hio"))
    activation, has_gate, has_bias = rng.choice(ACTIVATIONS), rng.random() < 0.5, rng.random() < 0.5

    def fn(w, _):
        first, second = (jnp.einsum(f"{x},{up}->abhi", w["x"], w[name]) for name in ("gate", "up"))
        hidden = activation(first + w["bias"] if has_bias else first) * (second if has_gate else 1)
        return jnp.einsum(f"abhi,{down}->abo", hidden, w["down"]) @ w["head"]

    layouts = {"gate": up, "up": up, "down": down, "bias": "hi", "head": "oa"}
    return fn, {"x": array(rng, x, sizes)} | {n: array(rng, y, sizes, 0.1) for n, y in layouts.items()}, None


def float8_weights(rng):
    """Weights of any layout, whole or from a stack, on the input or on its norm."""
    sizes = {"a": rng.choice([1, 3]), "b": rng.choice([1, 5]), "d": 128, "h": 2, "k": 64, "l": 3}
    x = rng.choice(["abd", shuffled(rng, "abd")])
    layouts = [rng.choice(["dhk", "hkd", shuffled(rng, "dhk")]) for _ in range(rng.randint(1, 5))]
    layers = [rng.choice([None, 2, "traced"]) for _ in layouts]
    has_norm, extra = rng.random() < 0.5, reader(rng, 0.3)

    def fn(w, given):
        h, parts = w["x"], []
        if has_norm:
            gain = w["gain"].reshape([sizes[axis] if axis == "d" else 1 for axis in x])
            h = h * lax.rsqrt(jnp.mean(h * h, x.index("d"), keepdims=True) + 1e-6) * gain
        for layout, layer, stack in zip(layouts, layers, given["stacks"], strict=True):
            weight = stack if layer is None else stack[given["layer"] if layer == "traced" else layer]
            parts.append(jnp.einsum(f"{x},{layout}->abhk", h, weight.astype(jnp.float32)))
        return jnp.einsum("abhk,ko->abho", sum(map(jnp.tanh, parts)), w["out"]), extra(h)

    stacks = [
        array(rng, "l" * (layer is not None) + layout, sizes, 0.1).astype(jnp.float8_e4m3fn)
        for layout, layer in zip(layouts, layers, strict=True)
    ]
    w = {
        "x": array(rng, x, sizes),
        "gain": 1 + array(rng, "d", sizes, 0.2),
        "out": normal(1, 64, 8, scale=0.1),
    }
    return fn, w, {"stacks": stacks, "layer": np.int32(rng.randint(-4, 4))}


MAKERS = {
    "float8-weights": float8_weights,
    "projections": projections,
    "float8-projections": lambda rng: projections(rng, chance=0),
    "float8-mlp": float8_mlp,
    "mlp": mlp,
    "ragged_dot": ragged_dot,
    "permutation": permutation,
    "layer-norm": layer_norm,
    **{kind: functools.partial(convolution, kind) for kind in ("depthwise", "patches", "stem", "upsampling")},
}
