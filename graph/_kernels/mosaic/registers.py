"""Tiles in the registers of a warpgroup, laid out as the matrix units leave them, and terms on those."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._compat import mosaic_gpu, mosaic_load, taking_refs
from .. import hopper
from ..terms import BOOL, FLOAT, INT, Term, apply, constant, evaluate, fold, parts

pl, mg, RefUnion = mosaic_gpu()
Ref = Any
# The same, with types, for use as a decorator.
each_of: Callable[[Any, Any], Callable[[Callable[[Array], Any]], None]] = pl.loop

# Operands are cut into panels of this many features: the 128 bytes that the matrix units read as one row.
PANEL = 64
MATRIX = mg.Layout.WGMMA
# The layouts of a vector with an element for each row, and for each column.
VECTORS = (MATRIX.reduce(1), MATRIX.reduce(0))


def either(
    condition: Array, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`lax.cond`, which converts its boolean. For each such conversion, Mosaic's lowering starts `ptxas`."""
    return lax.switch(lax.select(condition, np.int32(1), np.int32(0)), (if_false, if_true), *operands)


def when(condition: Array | bool) -> Callable[[Callable[[], Any]], None]:
    """`pl.when`, by way of `either`."""
    if isinstance(condition, bool):
        return lambda act: act() if condition else None
    return lambda act: either(condition, act, lambda: None)


def panel_width(dtype: Any) -> int:
    """A panel of fp32 has half as many columns."""
    return 2 * PANEL // int(np.dtype(dtype).itemsize)


def tiled_buffers(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory as the matrix units read it. It may be narrower than a panel."""
    width = min(shape[-1], panel_width(dtype))
    transforms = mg.TilingTransform((8, width)), mg.SwizzleTransform(width * np.dtype(dtype).itemsize)
    return mg.SMEM(shape, dtype, transforms=transforms)


def panel_buffers(count: int, rows: int, dtype: Any) -> Any:
    """So many panels of shared memory, for `view`.

    The matrix units want tiles of 8 rows, but Mosaic copies into tiles only from a length that they divide.
    One panel's tiles lie in memory just as its rows do, so copies use a view without tiles.
    """
    tiled = tiled_buffers(shape := (count, rows, panel_width(dtype)), dtype)
    plain = mg.SMEM(shape, dtype, transforms=(mg.SwizzleTransform(2 * PANEL),))
    return tiled if hopper.INTERPRET else RefUnion(plain, tiled)  # The interpreter has no layouts.


def view(buffers: Any, index: Any, *, tiled: bool) -> Ref:
    return (buffers if hopper.INTERPRET else buffers[tiled]).at[index]


def kernel_call(body: Callable[..., None], **options: Any) -> Callable[..., Any]:
    """`mg.kernel`, with a barrier on its results.

    Where a loop both reads a result and stacks it for the backward pass, XLA would run the kernel twice.
    """
    call = taking_refs(mg.kernel(body, **options))
    return lambda *operands: lax.optimization_barrier(call(*operands))


def in_place(run: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
    """Arrays as a kernel that is given their refs leaves them, and then that kernel's outputs."""

    def update(*given: Array) -> list[Array]:
        outputs = run(*(refs := list(map(jax.new_ref, given))))
        return [*map(jax.freeze, refs), *outputs]

    # In a loop, XLA would fuse the call with a slice of a larger buffer, and forget that its operand and its
    # result are one. The kernel would then read memory that nothing wrote.
    return list(lax.optimization_barrier(jax.jit(update)(*map(lax.optimization_barrier, arrays))))


def padded(x: Array, shape: Sequence[int]) -> Array:
    return jnp.pad(x, [(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)])


def aligned(x: Array, *multiples: int) -> Array:
    """With its last axes padded to multiples of these."""
    ones = [1] * (x.ndim - len(multiples))
    return padded(x, [size + -size % n for size, n in zip(x.shape, (*ones, *multiples), strict=True)])


def divided(x: Array, n: int) -> tuple[Array, Array]:
    """Unlike Python's `divmod`, it spends nothing on negative numbers."""
    quotient = lax.div(x.astype("uint32"), jnp.uint32(n)).astype(x.dtype)
    return quotient, x - quotient * n


def load(ref: Ref, axis: int) -> Array:
    """A vector with an element for each row (axis 0) or column."""
    vector: Array = mosaic_load(ref, VECTORS[axis])
    return vector


def spread(vector: Array, axis: int, shape: tuple[int, ...]) -> Array:
    matrix: Array = mg.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), MATRIX)
    return matrix


def iota(shape: tuple[int, ...], axis: int, dtype: Any = INT) -> Array:
    matrix: Array = mg.broadcasted_iota(dtype, shape, axis, layout=MATRIX)
    return matrix


def cut_off(x: Array, axis: int, length: Array, fill: float) -> Array:
    """With `fill` from `length` on. Few tiles lie at an edge, and the others skip the work."""

    def cut() -> Array:
        return jnp.where(iota(x.shape, axis) < length, x, np.float32(fill))

    result: Array = either(length < x.shape[axis], cut, lambda: x)
    return result


def exp(x: Array) -> Array:
    return jnp.exp2(x * np.float32(np.log2(np.e)))


def column_sums(panel: Ref) -> Array:
    """In fp32. Read transposed, each column lies within one warp, so no warp waits for another."""
    transposed: Array = mosaic_load(panel.transpose((1, 0)), mg.Layout.WGMMA_TRANSPOSED, optimized=True)
    return transposed.astype(FLOAT).sum(1)


def evaluated(
    terms: Sequence[Term], values: Mapping[Term, Array], shape: tuple[int, int], *, exact: bool
) -> list[Array]:
    """On a tile. Unless they must be `exact`, they are good to about five digits, which is more than half."""
    known = dict(values)

    def visit(part: Term, *args: Array) -> Array:
        """It remembers each part, so that the terms share what they have in common."""
        known[part] = evaluate(part, dict(zip(part.args, args, strict=True)))
        return known[part]

    tiles = [fold(lowerable(term if exact else _cheaper(term)), visit, known) for term in terms]
    return [x if jnp.shape(x) else mg.layout_cast(jnp.full(shape, x), MATRIX) for x in tiles]


def needs_exact_math(*terms: Term) -> bool:
    """The GPU's fast sine is poor far from zero."""
    return any(part.op in ("sin", "cos") for part in parts(*terms))


# erf(x) is within 3e-6 of the tanh of an odd polynomial with these coefficients.
_ERF = (1.128358168, 1.029329291e-01, -4.968214414e-04, -4.151391886e-04, 3.224422943e-05)


@functools.cache
def _cheaper(term: Term) -> Term:
    """Without the ops that take a division or a branch."""

    def visit(part: Term, *args: Term) -> Term:
        if part.op == "logistic":
            total = apply("add", apply("exp2", apply("mul", args[0], constant(-np.log2(np.e)))), constant(1))
            return apply("square", apply("rsqrt", total))
        if part.op == "erf":
            (x,), scale = args, 1.0
            if x.op == "mul" and x.args[1].number is not None and 0.1 < abs(x.args[1].number) < 10:
                x, scale = x.args[0], x.args[1].number  # As in GELU. The coefficients take it over.
            *others, polynomial = (constant(c * scale ** (2 * i + 1)) for i, c in enumerate(_ERF))
            for coefficient in reversed(others):
                polynomial = apply("add", apply("mul", polynomial, apply("square", x)), coefficient)
            return apply("tanh", apply("mul", polynomial, x))
        return apply(part.op, *args, dtype=part.dtype, power=part.detail) if args else part

    return fold(term, visit, {})


def _near_zero(x: Term, elsewhere: Term, square: float, cube: float) -> Term:
    """A series with these coefficients for a small x, whose digits a sum with 1 would lose."""
    series = constant(cube)
    for coefficient in (square, 1, 0):
        series = apply("add", apply("mul", series, x), constant(coefficient))
    return apply("select_n", apply("lt", apply("abs", x), constant(2**-5)), elsewhere, series)


@functools.cache
def lowerable(term: Term) -> Term:
    """Without the ops that Mosaic GPU lacks."""

    def visit(part: Term, *args: Term) -> Term:
        if not args:
            return part
        x = args[0]
        if part.op == "stop_gradient":
            return x
        if part.op == "log1p":
            return _near_zero(x, apply("log", apply("add", x, constant(1))), -1 / 2, 1 / 3)
        if part.op == "expm1":
            return _near_zero(x, apply("sub", apply("exp", x), constant(1)), 1 / 2, 1 / 6)
        if part.op == "is_finite":
            return apply("lt", apply("abs", x), constant(np.inf))
        if part.op == "integer_pow" and part.detail < 2:
            power = functools.reduce(
                functools.partial(apply, "mul"), [x] * abs(part.detail), constant(1, x.dtype)
            )
            return apply("div", constant(1), power) if part.detail < 0 else power
        if part.op == "convert_element_type" and x.dtype == BOOL:
            return apply("select_n", x, constant(0, part.dtype), constant(1, part.dtype))
        if part.op == "convert_element_type" and part.dtype == BOOL:
            return apply("ne", x, constant(0, x.dtype))
        if part.op == "select_n" and x.dtype != BOOL:
            later = ((apply("ge", x, constant(i, x.dtype)), case) for i, case in enumerate(args[2:], 1))
            return functools.reduce(
                lambda rest, pair: apply("select_n", pair[0], rest, pair[1]), later, args[1]
            )
        if part.op == "mul" and x.op == "select_n" and not any(a.variables for a in (*x.args[1:], args[1])):
            # A mask of ones that is scaled: one op for each score, and not two.
            return apply("select_n", x.args[0], *(apply("mul", case, args[1]) for case in x.args[1:]))
        return apply(part.op, *args, dtype=part.dtype, power=part.detail)

    return fold(term, visit, {})
