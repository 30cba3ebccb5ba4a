"""What the kernels of an MLP are told about it, and the way between its operands and their matrices."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._varied import gradients
from .attention.plan import Grouping, arranged
from .products import PRODUCTS
from .terms import FLOAT, Term, apply, substituted, variable

# Each product plus its bias. In the backward epilogue, whatever was kept in its place.
SUMS = (variable("sum 0", FLOAT), variable("sum 1", FLOAT))


class Part(NamedTuple):
    """An operand or a slice of one, and the layout in which the matmuls take it."""

    position: int
    given: Grouping
    wanted: Grouping
    starts: tuple[int, ...] = ()
    # If the operand is the key of a dropout, `dropout(x, key)`. The part is then its mask.
    dropout: Callable[..., Array] | None = None


class Mlp(NamedTuple):
    """`function(*(input @ weight + bias)) @ second`. With groups, their sizes are the last operand."""

    sizes: tuple[int, ...]  # Of the logical axes.
    inputs: tuple[Part, ...]  # Equal, but each has a gradient of its own.
    weights: tuple[Part, ...]
    second: Part
    transposed: tuple[bool, bool]  # Whether the weights, and the second, are [out, in].
    biases: tuple[Term, ...]
    function: Term  # Of SUMS.
    extras: tuple[tuple[Term, Part], ...]  # The other variables of both.
    result: tuple[Grouping, Grouping]  # As the second matmul leaves it, and as the model wants it.
    wide: bool  # The result is fp32.
    ragged: bool
    # The function's derivatives are kept and not its arguments, so no variable in it may need a gradient.
    keeps_slopes: bool
    # In training, a gate's weights are stacked, so that the backward pass takes two matmuls for them and not
    # four. The first input then gets the gradient of both.
    stacks: bool = False
    # See `handover.py`. The position of the first of two operands: its stack and its second weight, rounded.
    handed: int | None = None
    # And of three: the next gate's fp32 weights, which it rounds. That stack and second follow its result.
    next_masters: int | None = None
    next_transposed: bool = False

    @property
    def side_operands(self) -> tuple[range, range]:
        """The positions of what it is handed, and of the next gate's weights."""
        handed = range(0) if self.handed is None else range(self.handed, self.handed + 2)
        masters = range(0) if self.next_masters is None else range(self.next_masters, self.next_masters + 3)
        return handed, masters

    def shape(self, grouping: Grouping) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[axis] for axis in group) for group in grouping)

    @property
    def hidden(self) -> tuple[int, ...]:
        """The hidden value's shape."""
        return *self.shape(self.inputs[0].wanted)[:-1], self.shape(self.second.wanted)[self.transposed[1] - 2]

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the input, the hidden value and the result."""
        return self.shape(self.inputs[0].wanted)[-1], self.hidden[-1], self.shape(self.result[0])[-1]

    def of_products(self, term: Term) -> Term:
        """A term of SUMS, with each written out as its product plus its bias."""
        sums = zip(SUMS, PRODUCTS, self.biases, strict=False)
        return substituted(term, {name: apply("add", product, bias) for name, product, bias in sums})


def _read(mlp: Mlp, part: Part, operands: Sequence[Array]) -> Array:
    x, shape = operands[part.position], mlp.shape(part.given)
    if part.dropout is not None:
        x = part.dropout(jnp.ones(shape, FLOAT), x) != 0
    if part.starts:
        x = lax.slice(x, part.starts, np.add(part.starts, shape).tolist())
    result: Array = arranged(x, part.given, part.wanted, mlp.sizes)
    return result


def _extra(mlp: Mlp, name: Term, part: Part, operands: Sequence[Array]) -> Array:
    """It varies along all the rows or along none."""
    widened = [
        x.astype(name.dtype) if i == part.position and not part.dropout else x for i, x in enumerate(operands)
    ]
    x = _read(mlp, part, widened)
    return jnp.broadcast_to(x, (*mlp.hidden[:-1], x.shape[-1])) if math.prod(x.shape[:-1]) > 1 else x


def matrices(mlp: Mlp, operands: Sequence[Array]) -> list[Array]:
    """The input, the second weight, and then the first ones."""
    return [_read(mlp, part, operands) for part in (mlp.inputs[0], mlp.second, *mlp.weights)]


def extras_of(mlp: Mlp, operands: Sequence[Array]) -> dict[Term, Array]:
    return {name: _extra(mlp, name, part, operands) for name, part in mlp.extras}


def to_operands(
    mlp: Mlp,
    wanted: Sequence[bool],
    operands: Sequence[Array],
    of_matrices: Sequence[tuple[Part, Array]],
    of_extras: Mapping[Term, Array],
) -> list[Array]:
    """The wanted gradients. An extra's has been summed over the rows already, unless it varies along them."""
    of_matrices = [(part, gradient) for part, gradient in of_matrices if wanted[part.position]]

    def read(*given: Array) -> tuple[list[Array], list[Array]]:
        vectors = [_extra(mlp, name, dict(mlp.extras)[name], given) for name in of_extras]
        return [_read(mlp, part, given) for part, _ in of_matrices], vectors

    extras = extras_of(mlp, operands)
    summed = [
        (gradient if extras[name].shape[-1] > 1 else gradient.sum(-1, FLOAT)).reshape(extras[name].shape)
        for name, gradient in of_extras.items()
    ]
    return gradients(read, operands, wanted, ([gradient for _, gradient in of_matrices], summed))
