"""Matmuls that do more than cuBLAS's: our kernels on each Hopper GPU, and plain JAX on other platforms.

The left operand is [*rows, inner]. Its row axes are merged only on the device, as merging a split axis any
earlier would gather it. With `sizes`, there is one row axis, cut into groups as `lax.ragged_dot` does it.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .hopper import on_hopper
from .split import Axes
from .stacks import is_woven, members, stacked
from .terms import FLOAT, Term, evaluate, variable
from .wide import wide_product

# In an epilogue, the fp32 products with the first and the second weight.
PRODUCTS = (variable("product 0", FLOAT), variable("product 1", FLOAT))
# The copy engine moves rows of whole 16-byte words, so `inner` and `columns` are multiples of this.
ALIGNED = 8
# Up to this inner size, a gate's two warpgroups take turns to multiply.
SHORT = 3072


class Epilogue(NamedTuple):
    """What becomes of the products while they are in registers."""

    stored: tuple[Term, ...] = PRODUCTS[:1]  # Each is a result, in the operands' dtype.
    summed: tuple[Term, ...] = ()  # Each is a result too, summed over the rows in fp32.
    wide: bool = False  # The stored results are fp32. Only for terms of the products alone, and no sums.
    stacks: bool = False  # The first two stored results are one: see `stacks.py`.
    weaves: bool = False  # And that stack is woven.

    def dtype(self, lhs: Array) -> Any:
        return FLOAT if self.wide else lhs.dtype


def is_stack(weights: Sequence[Array], sizes: Array | None) -> bool:
    return sizes is None and weights[0].ndim > 2


def product(
    lhs: Array,
    weights: Sequence[Array],
    epilogue: Epilogue,
    values: Mapping[Term, Array],
    *,
    transposed: bool = False,
    sizes: Array | None = None,
) -> list[Array]:
    """The epilogue of `lhs @ weight` for one or two weights: [*rows, columns] and then [columns] arrays.

    Args:
        weights: [inner, columns], or [columns, inner] if `transposed`. With `sizes`, the groups come first.
            Without, two may be given as one stack, plain or woven.
        values: Of the epilogue's other variables. Each has the results' rank, and is a number, a vector
            along the columns, a vector along all the rows, or whole. A whole one is half or boolean.
        sizes: How many rows each group has. The products of the rows that are left over are zero.
    """
    return list(_called(epilogue, tuple(values), transposed, lhs, [*weights], [*values.values()], sizes))


# Under `jit`, equal calls share one kernel, which takes most of a second to compile.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _called(
    epilogue: Epilogue,
    names: tuple[Term, ...],
    transposed: bool,
    lhs: Array,
    weights: Sequence[Array],
    values: Sequence[Array],
    sizes: Array | None,
) -> Any:
    count, grouped = len(weights), [] if sizes is None else [sizes]

    def unpacked(fn: Any) -> Any:
        def run(lhs: Array, *rest: Array) -> Any:
            given = dict(zip(names, rest[count:], strict=False))
            return fn(lhs, rest[:count], epilogue, given, transposed, *rest[count + len(names) :])

        return run

    def native(*arguments: Any) -> Any:
        from .mosaic import epilogue

        return epilogue.product(*arguments)

    rows = _rows(lhs, sizes)
    columns = None if epilogue.weaves or is_woven(weights[0]) else "columns"
    result = (*rows, columns)
    weight = (*[None] * (weights[0].ndim - 2), *((columns, None) if transposed else (None, columns)))
    read = [tuple(a if n > 1 else None for a, n in zip(result, x.shape, strict=True)) for x in values]
    operands = [(*rows, None), *[weight] * count, *read, *[(None,)] * len(grouped)]
    results: list[Axes] = [result] * len(epilogue.stored) + [(columns,)] * len(epilogue.summed)
    results[:2] = [(*rows, None, columns)] if epilogue.stacks else results[:2]
    run = on_hopper(unpacked(native), unpacked(_product), operands, results)
    return run(lhs, *weights, *values, *grouped)


def _rows(lhs: Array, sizes: Array | None) -> Axes:
    return tuple(f"rows{axis}" for axis in range(lhs.ndim - 1)) if sizes is None else (None,)


def _product(
    lhs: Array,
    weights: Sequence[Array],
    epilogue: Epilogue,
    values: Mapping[Term, Array],
    transposed: bool,
    sizes: Array | None = None,
) -> list[Array]:
    dot, groups = (jnp.matmul, ()) if sizes is None else (lax.ragged_dot, (sizes,))
    weights = members(weights[0], 1 - transposed) if is_stack(weights, sizes) else weights
    products = [wide_product(dot, lhs, x.mT if transposed else x, *groups) for x in weights]
    known = {name: x.astype(name.dtype) for name, x in values.items()} | dict(
        zip(PRODUCTS, products, strict=False)
    )

    def whole(term: Term) -> Array:
        return jnp.broadcast_to(evaluate(term, known), products[0].shape)

    stored = [whole(term).astype(epilogue.dtype(lhs)) for term in epilogue.stored]
    stored[:2] = [stacked(stored[:2], lhs.ndim - 1, woven=epilogue.weaves)] if epilogue.stacks else stored[:2]
    return stored + [whole(term).sum(range(lhs.ndim - 1)) for term in epilogue.summed]


@jax.jit
def group_sums(lhs: Array, rhs: Array, sizes: Array) -> Array:
    """`lhs.T @ rhs` over each group's rows, which is the gradient of its weight: [groups, inner, columns]."""

    def native(lhs: Array, rhs: Array, sizes: Array) -> list[Array]:
        from .mosaic import epilogue

        return [epilogue.group_sums(lhs, rhs, sizes)]

    def plain(lhs: Array, rhs: Array, sizes: Array) -> list[Array]:
        dimensions = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())
        sums = lax.ragged_dot_general(lhs.astype(FLOAT), rhs.astype(FLOAT), sizes, dimensions)
        return [sums.astype(lhs.dtype)]

    operands = [(None, "inner"), (None, "columns"), (None,)]
    result: Array = on_hopper(native, plain, operands, [(None, "inner", "columns")])(lhs, rhs, sizes)[0]
    return result
