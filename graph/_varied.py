"""Differentiating a function with respect to some of its operands."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

Function = Callable[..., Any]


def select(items: Sequence[Any], keep: Sequence[bool]) -> list[Any]:
    return [item for item, kept in zip(items, keep, strict=True) if kept]


def of_varied(fn: Function, operands: Sequence[Any], varied: Sequence[bool]) -> Function:
    """`fn` as a function of the varied operands alone."""

    def partial(*given: Any) -> Any:
        rest = iter(given)
        return fn(*(next(rest) if varies else x for x, varies in zip(operands, varied, strict=True)))

    return partial


def gradients(fn: Function, operands: Sequence[Any], wanted: Sequence[bool], cotangent: Any) -> list[Any]:
    """Of the `wanted` operands."""
    return list(jax.vjp(of_varied(fn, operands, wanted), *select(operands, wanted))[1](cotangent))
