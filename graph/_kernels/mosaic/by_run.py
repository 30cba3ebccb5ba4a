"""A head that stores exp(logit - peak), with a peak for each run of classes, in place of its products.

It is for fp16, which lacks the range for `exponentials.py`. But for the label's run, a run's gradient is the
stored run times one number. The gradient's matmuls apply those numbers as they read, so no pass over the
logits is needed.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..logits import RUN, Logits
from ..products import PRODUCTS
from .registers import padded

# The pass that is saved takes the same time for any width, while the matmuls get a sixth slower.
WIDEST = 768
# What a run's peak is stored as. At the top of fp16's range, it leaves a class far below it as many digits as
# its gradient can have under any loss scale.
TOP = np.float32(2**15)


def suit(logits: Logits, x: Any, columns: int) -> bool:
    is_plain = logits.term == PRODUCTS[0] and not logits.total
    return bool(is_plain and x.dtype == jnp.float16 and x.shape[1] <= WIDEST and columns % RUN == 0)


def gradient(
    logits: Logits,
    labels: Array,
    count: Array | None,
    peak: Array,
    log_total: Array,
    stored: Array,
    offsets: Array,
    of_log_sum: Array,
    of_picked: Array,
) -> tuple[Array, Array]:
    """Of the products: a [runs, rows] array of scales, and what they multiply."""
    runs, rows = len(offsets), jnp.arange(len(stored))
    even, odd = jnp.split(offsets, [-(-runs // 2)])
    peaks = jnp.stack([even, padded(odd, even.shape)], 1).reshape(-1, len(rows))[:runs]
    counts = rows < (len(rows) if count is None else count)
    scales = jnp.where(counts, of_log_sum * jnp.exp(peaks - peak - log_total) / TOP, 0)

    # The label's run gets its gradient here, in fp32, and a scale of 1. A row with no label names no run.
    run = jnp.where(counts & (labels >= 0) & (labels < logits.classes), labels // RUN, runs)
    places = rows[:, None], run[:, None] * RUN + jnp.arange(RUN)
    own = stored.at[places].get(mode="clip") * scales.at[run, rows].get(mode="clip")[:, None]
    own += jnp.where(places[1] == labels[:, None], of_picked[:, None], 0)
    # If XLA fused the reading with the writing, it would copy the logits first.
    own = lax.optimization_barrier(own.astype(stored.dtype))
    scales = jnp.where(jnp.arange(runs)[:, None] == run, 1, scales)
    return scales, stored.at[places].set(own, mode="drop", unique_indices=True)
