"""The ops in NumPy float64, with derivatives worked out by hand.

Each function returns its result and a pullback, which maps the result's cotangent to one gradient per
float argument. Images are NCHW, and paddings are ((top, bottom), (left, right)).
"""

import itertools
import math

import numpy as np

NO_PADS = ((0, 0), (0, 0))


def _sum_to(g, shape):
    g = g.sum(tuple(range(g.ndim - len(shape))))
    return g.sum(tuple(a for a, n in enumerate(shape) if n == 1), keepdims=True)


def _lay(p, x, axes):
    return p.reshape([n if a in axes else 1 for a, n in enumerate(x.shape)])


def _others(x, axes):
    return tuple(a for a in range(x.ndim) if a not in axes)


def channels_last(reference):
    def run(x, *rest):
        y, pullback = reference(np.moveaxis(x, -1, 1), *rest)

        def moved(g):
            dx, *others = pullback(np.moveaxis(g, -1, 1))
            return np.moveaxis(dx, 1, -1), *others

        return np.moveaxis(y, 1, -1), moved

    return run


def biased(reference, axis):
    """`reference`, with a bias as one more argument."""

    def run(*args):
        y, pullback = reference(*args[:-1])
        axes = [axis % y.ndim]
        return y + _lay(args[-1], y, axes), lambda g: (*pullback(g), g.sum(_others(y, axes)))

    return run


def identity(x):
    return x, lambda g: (g,)


def matmul(a, b):
    return a @ b, lambda g: (_sum_to(g @ b.mT, a.shape), _sum_to(a.mT @ g, b.shape))


def embedding(table, ids):
    def pullback(g):
        total = np.zeros_like(table)
        np.add.at(total, ids, g)
        return (total,)

    return table[ids], pullback


def dot(x, y):
    return (x * y).sum(-1), lambda g: (g[..., None] * y, g[..., None] * x)


def cross(x, y, axis):
    return np.cross(x, y, axis=axis), lambda g: (np.cross(y, g, axis=axis), np.cross(g, x, axis=axis))


def _taps(size, kernel, stride, pads, dilation=(1, 1)):
    """The output size of a sliding window, and each (output pixel, kernel cell, input pixel) it joins."""
    counts, joined = [], []
    for n, k, s, (before, after), d in zip(size, kernel, stride, pads, dilation, strict=True):
        counts.append((n + before + after - d * (k - 1) - 1) // s + 1)
        reach = [(o, u, o * s + u * d - before) for o in range(counts[-1]) for u in range(k)]
        joined.append([tap for tap in reach if 0 <= tap[2] < n])
    pairs = itertools.product(*joined)
    return counts, [[(..., *cell) for cell in zip(*pair, strict=True)] for pair in pairs]


def _blocks(w, groups):
    """The slices of a dense [rows, columns * groups] weight that a grouped one fills."""
    rows, columns = w.shape[0] // groups, w.shape[1]
    return [np.s_[g * rows : (g + 1) * rows, g * columns : (g + 1) * columns] for g in range(groups)]


def _convolve(x, w, groups, size, taps, transposed):
    dense = np.zeros((w.shape[0], w.shape[1] * groups, *w.shape[2:]))
    for block in _blocks(w, groups):
        dense[block] = w[block[0]]
    in_by_out = dense if transposed else dense.swapaxes(0, 1)
    y = np.zeros((len(x), in_by_out.shape[1], *size))
    for target, cell, source in taps:
        y[target] += x[source] @ in_by_out[cell]

    def pullback(g):
        dx, dw = np.zeros_like(x), np.zeros_like(in_by_out)
        for target, cell, source in taps:
            dx[source] += g[target] @ in_by_out[cell].T
            dw[cell] += x[source].T @ g[target]
        dw = dw if transposed else dw.swapaxes(0, 1)
        return dx, np.concatenate([dw[block] for block in _blocks(w, groups)])

    return y, pullback


def conv2d(x, w, stride=(1, 1), pads=NO_PADS, dilation=(1, 1), groups=1):
    size, taps = _taps(x.shape[2:], w.shape[2:], stride, pads, dilation)
    return _convolve(x, w, groups, size, taps, transposed=False)


def conv2d_transpose(x, w, size, stride=(1, 1), crop=(0, 0), dilation=(1, 1), groups=1):
    """Input row i and kernel row u add into row i * stride + u * dilation - crop of a result of `size`."""
    taps = []
    for i, j, u, v in np.ndindex(*x.shape[2:], *w.shape[2:]):
        row, column = i * stride[0] + u * dilation[0] - crop[0], j * stride[1] + v * dilation[1] - crop[1]
        if 0 <= row < size[0] and 0 <= column < size[1]:
            taps.append(((..., row, column), (..., u, v), (..., i, j)))
    return _convolve(x, w, groups, size, taps, transposed=True)


def max_pool2d(x, kernel, stride, pads=NO_PADS):
    size, taps = _taps(x.shape[2:], kernel, stride, pads)
    y = np.full((*x.shape[:2], *size), -np.inf)
    for target, _, source in taps:
        y[target] = np.maximum(y[target], x[source])

    def pullback(g):
        dx = np.zeros_like(x)
        for target, _, source in taps:
            dx[source] += g[target] * (x[source] == y[target])
        return (dx,)

    return y, pullback


def avg_pool2d(x, kernel, stride, pads=NO_PADS, exclusive=True):
    channels = x.shape[1]
    total, pullback = conv2d(x, np.ones((channels, 1, *kernel)), stride, pads, groups=channels)
    inside, _ = conv2d(np.ones_like(x[:1, :1]), np.ones((1, 1, *kernel)), stride, pads)
    count = inside if exclusive else math.prod(kernel)
    return total / count, lambda g: pullback(g / count)[:1]


def interpolate(x, size, mode, align_corners=False, factor=None):
    def weights(old, new):
        step, target, source = 1 / factor if factor else old / new, np.arange(new)[:, None], np.arange(old)
        if mode == "nearest":
            return 1.0 * (np.floor(target * step + 1e-9) == source)
        centre = target * (old - 1) / (new - 1) if align_corners else (target + 0.5) * step - 0.5
        return np.maximum(1 - abs(centre.clip(0, old - 1) - source), 0)

    rows, columns = map(weights, x.shape[2:], size)
    return rows @ x @ columns.T, lambda g: (rows.T @ g @ columns,)


def standardise(x, axes, eps=1e-5, centre=True):
    centred = x - centre * x.mean(axes, keepdims=True)
    spread = np.sqrt((centred**2).mean(axes, keepdims=True) + eps)
    y = centred / spread

    def pullback(g):
        return ((g - centre * g.mean(axes, keepdims=True) - y * (g * y).mean(axes, keepdims=True)) / spread,)

    return y, pullback


def standardise_groups(x, groups):
    y, pullback = standardise(x.reshape(len(x), groups, -1), 2)
    return y.reshape(x.shape), lambda g: (pullback(g.reshape(y.shape))[0].reshape(x.shape),)


def standardise_by(x, mean, variance, eps=1e-5):
    spread = np.sqrt(_lay(variance, x, [1]) + eps)
    return (x - _lay(mean, x, [1])) / spread, lambda g: (g / spread,)


def affine(reference, axes):
    """`reference` of one argument, then a weight and perhaps a bias along `axes`."""

    def run(x, w, b=None):
        y, inner = reference(x)
        scale, rest = _lay(w, y, axes), _others(y, axes)

        def pullback(g):
            return (*inner(g * scale), (g * y).sum(rest), *([] if b is None else [g.sum(rest)]))

        return y * scale + (0 if b is None else _lay(b, y, axes)), pullback

    return run


def _pointwise(y, slope):
    return y, lambda g: (g * slope,)


def leaky_relu(x, slope):
    return _pointwise(np.where(x > 0, x, slope * x), np.where(x > 0, 1, slope))


def prelu(x, w):
    slope = _lay(w, x, [1] if w.size > 1 else [])
    y, inner = leaky_relu(x, slope)
    return y, lambda g: (*inner(g), _sum_to(g * np.minimum(x, 0), slope.shape).reshape(w.shape))


def elu(x, alpha):
    return _pointwise(np.where(x > 0, x, alpha * np.expm1(x)), np.where(x > 0, 1, alpha * np.exp(x)))


def gelu(x):
    below = (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    return _pointwise(x * below, below + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi))


def gelu_tanh(x):
    c, k = math.sqrt(2 / math.pi), 0.044715
    t = np.tanh(c * (x + k * x**3))
    return _pointwise(x * (1 + t) / 2, (1 + t) / 2 + x * (1 - t**2) * c * (1 + 3 * k * x**2) / 2)


def sigmoid(x):
    s = 1 / (1 + np.exp(-x))
    return _pointwise(s, s * (1 - s))


def silu(x):
    s, _ = sigmoid(x)
    return _pointwise(x * s, s + x * s * (1 - s))


def tanh(x):
    return _pointwise(np.tanh(x), 1 / np.cosh(x) ** 2)


def softplus(x):
    return _pointwise(np.log1p(np.exp(x)), sigmoid(x)[0])


def dropout(x, keep, rate):
    return _pointwise(x * keep / (1 - rate), keep / (1 - rate))


def softmax(x, axis=-1):
    p = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    return p, lambda g: (p * (g - (g * p).sum(axis, keepdims=True)),)


def log_softmax(x, axis=-1):
    p, _ = softmax(x, axis)
    return np.log(p), lambda g: (g - p * g.sum(axis, keepdims=True),)


def cross_entropy(logits, weights, axis=-1):
    log_p, inner = log_softmax(logits, axis)

    def pullback(g):
        g = np.expand_dims(g, axis)
        return *inner(-g * weights), -g * log_p

    return -(weights * log_p).sum(axis), pullback


def class_cross_entropy(logits, classes, axis=-1):
    """A class that does not exist has no weight, which is what ignoring it means."""
    weights = np.moveaxis(classes[..., None] == np.arange(logits.shape[axis]), -1, axis)
    loss, pullback = cross_entropy(logits, 1.0 * weights, axis)
    return loss, lambda g: pullback(g)[:1]


def label_smooth(label, prior=None, epsilon=0.1):
    y = (1 - epsilon) * label + epsilon * (1 / label.shape[-1] if prior is None else prior)
    return y, lambda g: ((1 - epsilon) * g, *([] if prior is None else [np.zeros_like(prior)]))


def attention(query, key, value, bias=None, visible=True, scale=None):
    group, scale = query.shape[2] // key.shape[2], scale or query.shape[3] ** -0.5
    q, k, v = (x.swapaxes(1, 2) for x in (query, key.repeat(group, 2), value.repeat(group, 2)))
    scores = scale * q @ k.mT + (0 if bias is None else bias)
    p, inner = softmax(np.where(visible, scores, -np.inf))

    def pullback(g):
        g = g.swapaxes(1, 2)
        (ds,) = inner(g @ v.mT)
        dq, dk, dv = (x.swapaxes(1, 2) for x in (scale * ds @ k, scale * ds.mT @ q, p.mT @ g))
        dk, dv = (x.reshape(*key.shape[:3], group, -1).sum(3) for x in (dk, dv))
        return dq, dk, dv, *([] if bias is None else [_sum_to(ds, bias.shape)])

    return (p @ v).swapaxes(1, 2), pullback
