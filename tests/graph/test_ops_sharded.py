"""Ops on explicitly sharded arrays need no `out_sharding`, and give what they give on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sharded
from jax import P
from jax.sharding import AxisType, NamedSharding
from mixed import compiled, distance, normal

from amp.graph import ops

D, M = "data", "model"
TEXT, IMAGE, MATRIX, VECTOR, HEADS = (4, 6, 8), (4, 8, 4, 4), (8, 8), (8,), (4, 6, 2, 8)
IDS = np.arange(24, dtype=np.int32).reshape(4, 6) % 8


def embed(table, rows):
    return ops.embedding(IDS + (0 * rows[..., 0]).astype(np.int32), table)


# The op, the sharding of its result, and the shape and sharding of each operand.
CASES = {
    "columns": (ops.linear, P(D, None, M), (TEXT, P(D)), (MATRIX, P(None, M)), (VECTOR, P(M))),
    "rows": (ops.linear, P(D), (TEXT, P(D, None, M)), (MATRIX, P(M)), (VECTOR, P())),
    "gathered": (ops.linear, P((D, M)), (TEXT, P((D, M))), (MATRIX, P(None, D)), (VECTOR, P(D))),
    "broadcast matmul": (ops.matmul, P(D, M), ((4, 1, 6, 8), P(D)), ((2, 8, 8), P(M, None, D))),
    "vector matmul": (ops.matmul, P(D), (TEXT, P(D, None, M)), (VECTOR, P(M))),
    "embedding": (embed, P(D, None, M), (MATRIX, P(D, M)), (TEXT, P(D))),
    "conv": (functools.partial(ops.conv2d, groups=2), P(D, M), (IMAGE, P(D, M)), ((8, 4, 3, 3), P(M))),
    "transposed conv": (
        functools.partial(ops.conv2d_transpose, groups=2),
        # On every mesh axis, or XLA before JAX 0.12 gets a grouped convolution's gradient wrong.
        *(P((D, M)), (IMAGE, P((D, M))), ((8, 4, 3, 3), P(D)), (VECTOR, P(D))),
    ),
    "layer norm": (ops.layer_norm, P(D, None, M), (TEXT, P(D, None, M)), (VECTOR, P(D)), (VECTOR, P(M))),
    "group norm": (lambda x, w: ops.group_norm(x, 2, w), P(D, M), (IMAGE, P(D, M)), (VECTOR, P(D))),
    "prelu": (ops.prelu, P(D), (IMAGE, P(D)), (VECTOR, P(D))),
    "attention": (ops.attention, P(D, None, M), (HEADS, P(D, None, M)), *[((4, 6, 1, 8), P(D))] * 2),
}


@pytest.mark.parametrize("case", CASES)
def test_values_gradients_and_shardings(case):
    op, wanted, *operands = CASES[case]
    mesh = sharded.mesh_of("tensor", AxisType.Explicit)
    whole = [normal(seed, *shape) for seed, (shape, _) in enumerate(operands)]

    @compiled
    def both(operands):
        result, pullback = jax.vjp(op, *operands)
        return result, pullback(jnp.cos(result))

    with sharded.on_the_cpu():
        reference = both(whole)
        split = jax.device_put(whole, [NamedSharding(mesh, spec) for _, spec in operands])
        with jax.set_mesh(mesh):
            result, gradients = both(split)
    assert distance((result, gradients), reference) < 1e-5
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, wanted), result.ndim)
    for gradient, operand in zip(gradients, split, strict=True):
        assert gradient.sharding.is_equivalent_to(operand.sharding, operand.ndim)
