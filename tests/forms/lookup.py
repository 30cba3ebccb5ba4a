import jax.numpy as jnp
import numpy as np
from jax import lax
from mixed import normal

from amp._passes.fusions import lookup as fusion
from amp.graph import ops
from amp.graph._kernels import lookup as kernel
from forms import Table

IDS = np.array([[5, 0, 5, 39], [7, 5, 39, 12]], np.int32)
STRAY = np.array([[5, -1, 39, 40], [-41, 5, 99, 0]], np.int32)


def case(fn, ids=IDS, shape=(40, 8)):
    """With another reader of the whole table."""
    return lambda table, ids: (fn(table, ids), jnp.tanh(table).sum(0)), normal(0, *shape), ids


def tied(table, ids):
    return jnp.tanh(table[ids]) @ table.T


def in_a_loop(table, ids):
    return lax.map(lambda row: table[row], ids) @ table.T


SPELLINGS = {
    "indexed": case(lambda table, ids: table[ids]),
    "tied to a head": (tied, normal(0, 40, 8), IDS),
    "ours": case(lambda table, ids: ops.embedding(ids, table)),
    "unsigned": case(lambda table, ids: table[ids], IDS.astype(np.uint8)),
    "out of range": case(lambda table, ids: table[ids], STRAY),
    "clipped": case(lambda table, ids: jnp.take(table, ids, 0, mode="clip"), STRAY),
    "filled": case(lambda table, ids: jnp.take(table, ids, 0, fill_value=2), STRAY),
}
NEAR_MISSES = {
    "most of the rows": (case(lambda table, ids: table[ids], np.tile(IDS, 4)), "32 rows of only 40"),
    "no other reader": ((lambda table, ids: table[ids], normal(0, 40, 8), IDS), "no head shares"),
    "in a loop": ((in_a_loop, normal(0, 40, 8), IDS), "no head shares"),
    "a small table": (case(lambda table, ids: table[ids], shape=(40, 4)), None),
    "columns": (case(lambda table, ids: table[:, ids], shape=(8, 40)), None),
    "parts of rows": (case(lambda table, ids: table[ids, :4]), None),
    "matrices": (case(lambda table, ids: table[ids], shape=(40, 4, 2)), None),
}
# The tests' process has four devices.
SMALL = (fusion, "FEWEST_ELEMENTS", 320), (kernel, "most_devices", lambda _: 1)
TABLE = Table(SPELLINGS, NEAR_MISSES, small=SMALL)
