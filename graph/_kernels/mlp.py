"""Two matmuls with an elementwise function between them, which runs in the epilogues of our own matmul.

The first matmul, or the two of a gate, leaves the hidden value and what its derivative needs. The second
matmul's gradient leaves those of the pre-activations and of the biases. The other matmuls are XLA's,
unless the rows come in groups, or `weight_gradient.py` can skip some.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array, lax

from .._device import Device
from . import hopper
from .attention.plan import arranged
from .handover import product_and_rounded, received, rounded
from .kernel import Call, Kernel
from .mlp_plan import SUMS, Mlp, Part, extras_of, matrices, to_operands
from .platforms import Exported
from .products import ALIGNED, PRODUCTS, Epilogue, product
from .ragged import grouped, summed_by_group
from .shortening import shortened
from .stacks import can_weave, is_woven, members, stacked
from .terms import BOOL, FLOAT, INT, Term, apply, constant, pulled_back, slope
from .weight_gradient import skips_rows, weight_gradient

_NAME = "matmul_epilogue"
# Below these, the hidden value stays in the cache, or the tiles do not fill the GPU.
FEWEST_ROWS = 2048
FEWEST_HIDDEN = 2**22
# Each mask and each gradient takes shared memory from the main loop.
_MOST_EXTRAS = 6

_COTANGENT = PRODUCTS[0]  # Of the hidden value.
_RELU = apply("select_n", apply("le", SUMS[0], constant(0)), SUMS[0], constant(0))


def _values(epilogue: Epilogue, known: Mapping[Term, Array]) -> dict[Term, Array]:
    read = frozenset().union(*(term.variables for term in (*epilogue.stored, *epilogue.summed)))
    return {name: x for name, x in known.items() if name in read}


def _kept(mlp: Mlp) -> list[Term]:
    """What the backward pass needs beside the hidden value, as terms of SUMS."""
    if mlp.function == _RELU:  # The hidden value has its argument's sign.
        return []
    sums = SUMS[: len(mlp.weights)]
    return [slope(mlp.function, name) for name in sums] if mlp.keeps_slopes else [*sums]


@functools.cache
def _forward_epilogue(mlp: Mlp, *, keeps: bool) -> Epilogue:
    return Epilogue(
        tuple(mlp.of_products(shortened(term)) for term in (mlp.function, *(_kept(mlp) if keeps else ())))
    )


def _sum_gradients(mlp: Mlp) -> list[Term]:
    sums = SUMS[: len(mlp.weights)]
    if mlp.keeps_slopes and _kept(mlp):
        return [apply("mul", _COTANGENT, kept) for kept in sums]
    return [shortened(pulled_back(mlp.function, name, _COTANGENT)) for name in sums]


def _extra_gradient(mlp: Mlp, name: Term) -> Term:
    """For each hidden element."""
    paths = ((mlp.function, _COTANGENT), *zip(mlp.biases, _sum_gradients(mlp), strict=True))
    terms = (pulled_back(term, name, cotangent) for term, cotangent in paths if name in term.variables)
    return functools.reduce(functools.partial(apply, "add"), terms, constant(0))


def _times(x: Array, weight: Array, sizes: Array | None, *, transposed: bool, wide: bool = False) -> Array:
    if sizes is not None:
        return grouped(x, weight, sizes, transposed=transposed, wide=wide)
    dimensions = ((x.ndim - 1,), (int(transposed),)), ((), ())
    return lax.dot_general(x, weight, dimensions, preferred_element_type=FLOAT if wide else x.dtype)


def _of_weight(
    x: Array, of_product: Array, *, cotangent: Array, sizes: Array | None, transposed: bool
) -> Array:
    """The whole MLP's `cotangent` only shows which rows may be skipped."""
    lhs, rhs = (of_product, x) if transposed else (x, of_product)
    return weight_gradient(lhs, rhs, cotangent) if sizes is None else summed_by_group(lhs, rhs, sizes)


def _group_sizes(mlp: Mlp, operands: Sequence[Array]) -> Array | None:
    return operands[-1].astype(INT) if mlp.ragged else None


def _forward(mlp: Mlp, *operands: Array, keeps: bool = True) -> list[Array]:
    x, second, *weights = matrices(mlp, operands)
    epilogue, sizes = _forward_epilogue(mlp, keeps=keeps), _group_sizes(mlp, operands)
    values = _values(epilogue, extras_of(mlp, operands))
    axis = 1 - mlp.transposed[0]
    stack = [stacked(weights, axis, woven=can_weave(weights[0], axis))] if keeps and mlp.stacks else []
    handed, masters = ([operands[i] for i in positions] for positions in mlp.side_operands)
    if stack and handed:
        stack, second = [received(handed[0], *stack)], received(handed[1], second)
    if stack and masters:
        transposed = mlp.transposed[0], mlp.next_transposed
        made = product_and_rounded(x, stack[0], epilogue, values, masters, transposed)
        (hidden, *kept), given = made[:-2], made[-2:]
    else:
        hidden, *kept = product(
            x, stack or weights, epilogue, values, transposed=mlp.transposed[0], sizes=sizes
        )
        given = rounded(masters, x.dtype, transposed=mlp.next_transposed) if masters else []
    result = _times(hidden, second, sizes, transposed=mlp.transposed[1], wide=mlp.wide)
    residuals = [hidden, *kept, *stack, *[second] * bool(handed)] if keeps else []
    return [arranged(result, *mlp.result, mlp.sizes), *given, *residuals]


def _backward(
    mlp: Mlp,
    wanted: Sequence[bool],
    operands: Sequence[Array],
    residuals: Sequence[Array],
    cotangents: Sequence[Array],
) -> list[Array]:
    x, second, *weights = matrices(mlp, operands)
    (hidden, *kept), sizes = residuals, _group_sizes(mlp, operands)
    second = second if mlp.handed is None else kept.pop()
    stack = kept.pop() if mlp.stacks else None
    cotangent = arranged(cotangents[0].astype(x.dtype), *mlp.result[::-1], mlp.sizes)
    extras = extras_of(mlp, operands)
    learned = [name for name, part in mlp.extras if wanted[part.position]]

    # The kernel sums only over the rows, so XLA sums the gradient of a vector along them.
    by_row = [name for name in learned if math.prod(extras[name].shape[:-1]) > 1]
    others = [name for name in learned if name not in by_row]
    of = functools.partial(_extra_gradient, mlp)
    stored, weaves = (*_sum_gradients(mlp), *map(of, by_row)), stack is not None and is_woven(stack)
    epilogue = Epilogue(stored, tuple(map(of, others)), stacks=mlp.stacks, weaves=weaves)
    values = _values(epilogue, extras | dict(zip(SUMS, kept or [hidden], strict=False)))
    found = product(cotangent, [second], epilogue, values, transposed=not mlp.transposed[1], sizes=sizes)

    of_extras = dict(zip((*by_row, *others), found[len(weights) - mlp.stacks :], strict=True))
    of_weight = functools.partial(_of_weight, cotangent=cotangent, sizes=sizes)
    of_matrices = [(mlp.second, of_weight(hidden, cotangent, transposed=mlp.transposed[1]))]
    if stack is not None:
        of_matrices += _through_stack(mlp, wanted, x, stack, found[0], cotangent)
        return to_operands(mlp, wanted, operands, of_matrices, of_extras)
    for of_sum, weight, *parts in zip(found, weights, mlp.inputs, mlp.weights, strict=False):
        if wanted[parts[0].position]:
            of_matrices.append((parts[0], _times(of_sum, weight, sizes, transposed=not mlp.transposed[0])))
        if wanted[parts[1].position]:
            of_matrices.append((parts[1], of_weight(x, of_sum, transposed=mlp.transposed[0])))
    return to_operands(mlp, wanted, operands, of_matrices, of_extras)


def _through_stack(
    mlp: Mlp, wanted: Sequence[bool], x: Array, stack: Array, of_sums: Array, cotangent: Array
) -> list[tuple[Part, Array]]:
    """The gradients of the input and of both weights, from that of the sums, which is stacked as they are."""
    transposed = mlp.transposed[0]
    summed = tuple(range(x.ndim - 1, of_sums.ndim)), tuple(range(1 - transposed, stack.ndim - transposed))
    of_x = lax.dot_general(of_sums, stack, (summed, ((), ())), preferred_element_type=x.dtype)
    found = [(mlp.inputs[0], of_x)]
    if any(wanted[part.position] for part in mlp.weights):
        of_stack = _of_weight(x, of_sums, cotangent=cotangent, sizes=None, transposed=transposed)
        found += zip(mlp.weights, members(of_stack, 1 - transposed), strict=True)
    return found


def _mode(call: Call) -> str:
    mlp = call.settings
    has_bias = any(bias.variables for bias in mlp.biases)
    has_mask = any(name.dtype == BOOL for name, _ in mlp.extras)
    work = ["bias"] * has_bias + ["activation"] + ["gate"] * (len(mlp.weights) > 1) + ["mask"] * has_mask
    listed = " and ".join(filter(None, [", ".join(work[:-1]), work[-1]]))
    return f"with its {listed} inside the matmuls{_skipping(call)}"


def _skipping(call: Call) -> str:
    mlp = call.settings
    count, (inner, columns, outer) = math.prod(mlp.hidden[:-1]), mlp.widths
    shapes = {"first": (inner, columns * (1 + mlp.stacks)), "second": (columns, outer)}
    layers = [name for name, shape in shapes.items() if skips_rows(count, shape, call.results[0])]
    if mlp.ragged or not layers:
        return ""
    whose = "the weights' gradients" if len(layers) > 1 else f"the {layers[0]} layer's weight gradient"
    return f", skipping rows with no cotangent in {whose}"


def _refuses(call: Call, device: Device) -> str | None:
    mlp = call.settings
    learned = (_extra_gradient(mlp, name) for name, _ in mlp.extras if name.dtype == FLOAT)
    terms = (*_forward_epilogue(mlp, keeps=True).stored, *_sum_gradients(mlp), *learned)
    if refusal := hopper.refusal(_NAME, device, *terms):
        return refusal
    count, (inner, columns, outer) = math.prod(mlp.hidden[:-1]), mlp.widths
    if any(size % ALIGNED for size in mlp.widths):
        return f"its widths of {inner}, {columns} and {outer} are not all multiples of {ALIGNED}"
    if not mlp.ragged and (count < FEWEST_ROWS or count * columns < FEWEST_HIDDEN):
        return f"a hidden value of {count} x {columns} is too small to gain from the {_NAME} kernel"
    if len(mlp.extras) > _MOST_EXTRAS:
        return f"its activation reads {len(mlp.extras)} arrays, and the {_NAME} kernel takes {_MOST_EXTRAS}"
    return None


def _results_only(mlp: Mlp, *operands: Any) -> list[Array]:
    return _forward(mlp, *operands, keeps=False)


EPILOGUES = Kernel(
    _NAME,
    _mode,
    _forward,
    _backward,
    _refuses,
    lambda: hopper.runs_here(),
    results_only=_results_only,
    exported=Exported.NEVER,
    aside=lambda mlp: {i for positions in mlp.side_operands for i in positions},
)
