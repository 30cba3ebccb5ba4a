import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from mixed import normal

from amp.graph import ops
from amp.graph._kernels import thin
from forms import Table


def case(product=jnp.matmul, shape=(128, 256), rows=4, pick=lambda w: w, norm=lambda x, gain: x * gain):
    """`pick` gets the weight while it is in FP8."""

    def fn(w, stored):
        y = product(norm(w["x"], w["gain"]), pick(stored).astype(jnp.float32))
        return jnp.tanh(y).reshape(rows, -1)[:, :8] @ w["head"]

    w = {"x": normal(0, rows, 128), "gain": 1 + normal(1, 128, scale=0.2), "head": normal(2, 8, 8, scale=0.3)}
    return fn, w, normal(3, *shape, scale=0.1).astype(jnp.float8_e4m3fn)


def mean_square(x):
    return jnp.mean(x * x, -1, keepdims=True)


def scanned():
    def fn(x, stack):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w.astype(jnp.float32)), None), x, stack)[0]

    return fn, normal(0, 4, 128), normal(1, 2, 128, 128).astype(jnp.float8_e4m3fn)


RMS_NORMS = {
    "an RMS norm": lambda x, gain: x * lax.rsqrt(mean_square(x) + 1e-6) * gain,
    "with joined factors": lambda x, gain: (x - 0) * (lax.rsqrt(jnp.square(x).mean(1)[:, None] + 0.5) * gain),
    "divided": lambda x, gain: (1 + gain) * (x / jnp.sqrt((x**2).sum(-1, keepdims=True) / 128 + 1e-6)),
    "with no gain": lambda x, _: 8 * x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-6),
    "our RMS norm": ops.rms_norm,
}
OTHER_NORMS = {
    "a layer norm": lambda x, gain: jax.nn.standardize(x) * gain,
    "a norm with a bias": lambda x, gain: x * lax.rsqrt(mean_square(x)) + gain,
    "a gain for each row": lambda x, gain: x * lax.rsqrt(mean_square(x)) * gain[:4, None],
    "a norm of the columns": lambda x, gain: x * lax.rsqrt(jnp.mean(x * x, 0)) * gain,
    "another's statistics": lambda x, gain: jnp.sin(x) * lax.rsqrt(mean_square(x)),
    "a squared input": lambda x, gain: x * x * lax.rsqrt(mean_square(x)),
    "a gain inside the sum": lambda x, gain: x * lax.rsqrt(mean_square(x * gain)),
}
STACK = (3, 128, 256)
TABLE = Table(
    {
        **{name: case(norm=norm) for name, norm in (RMS_NORMS | OTHER_NORMS).items()},
        "matmul": case(),
        "ours": case(ops.linear),
        "out by in": case(lambda x, w: x @ w.T, (256, 128)),
        "weight first": case(lambda x, w: (w @ x.T).T, (256, 128)),
        "by head": case(lambda x, w: jnp.einsum("td,dhk->thk", x, w), (128, 4, 64)),
        "from heads": case(lambda x, w: jnp.einsum("tkh,hkd->td", x.reshape(4, 32, 4), w), (4, 32, 256)),
        "reshaped": case(lambda x, w: x @ w.reshape(128, 256), (128, 4, 64)),
        "a fixed layer": case(shape=STACK, pick=lambda w: w[2]),
        "an unstacked layer": case(shape=STACK, pick=lambda w: jnp.unstack(w)[1]),
        "a computed layer": case(shape=STACK, pick=lambda w: w[jnp.argmax(np.arange(9))]),
    },
    {
        "many rows": (case(rows=thin.MOST_ROWS + 1), None),
        "unaligned": (case(shape=(128, 192)), "multiples of 128"),
        "some columns": (case(pick=lambda w: w[:, :128]), "would be copied"),
        "summed in the middle": (case(lambda x, w: jnp.einsum("td,hdk->thk", x, w), (2, 128, 64)), "copied"),
        "computed": (case(pick=lambda w: -w), "would be copied"),
        "sliced by a scan": (scanned(), "would be copied"),
        "fp32": (case(lambda x, w: jnp.matmul(x, w, precision="highest")), "its own precision"),
    },
    {"dtype": "bfloat16"},
    ((thin, "most_devices", lambda _: 1),),  # The tests' process has four devices.
)
