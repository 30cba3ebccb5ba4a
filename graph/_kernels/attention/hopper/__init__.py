"""Flash attention in Pallas Mosaic GPU, on one Hopper GPU. Import it late, as Pallas takes a second."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from ...terms import Term
from ..joint import Part
from . import backward
from .backward import key_gradients, query_gradient
from .call import Call
from .forward import forward
from .sweep import Tiling, panels

__all__ = ["Call", "attend", "by_score", "pull_back"]


class Tilings(NamedTuple):
    result: Tiling
    of_query: Tiling
    of_key: Tiling
    of_value: Tiling | None = None  # If the registers cannot hold the sums of both.


# By the panels in a head. Small tiles let several thread blocks share a multiprocessor, which measured faster
# than large ones. Four fit with up to 128 registers a thread and three with 168, so a few more can cost a
# fifth of the speed. A wide head fills the shared memory with one block, which gets two warpgroups if they
# fit.
_NARROW = Tilings(Tiling(64, 64, 2), Tiling(64, 64, 3), Tiling(64, 64, 3))
_MEDIUM = Tilings(Tiling(64, 64, 2), Tiling(64, 64, 2), Tiling(64, 64, 2))
_WIDE = Tilings(Tiling(64, 64, 2, 2), Tiling(64, 64, 2), Tiling(64, 64, 2), Tiling(64, 64, 2, 2))
_TILINGS = {1: _NARROW, 2: _MEDIUM, 3: _WIDE, 4: _WIDE}


def _tilings(call: Call) -> Tilings:
    return _TILINGS[panels(call.query.shape[3])]


def attend(call: Call) -> list[Array]:
    """The result, the statistics of its rows, and each mask that was drawn."""
    return forward(call, _tilings(call).result)


def pull_back(
    call: Call, exact_delta: bool, cotangent: Array, out: Array, statistics: Array, *drawn: Array
) -> list[Array]:
    """The gradients of the query, key and value, the statistics with each row's delta, and any sums.

    The parts of a joint all get the same array, which is the joint's gradient.
    """
    tilings, data = _tilings(call), (call.query, call.key, call.value)
    found: dict[int, Array] = {}
    # The later kernels take one mark of the first for a whole block of idle queries.
    assert all(x.columns == tilings.of_query.held for x in (tilings.of_key, tilings.of_value) if x)

    def targets(*which: int) -> dict[int, Any]:
        """Each kernel goes on with the array that the last one began."""
        begun = [x for i, x in found.items() if isinstance(data[i], Part)]
        return {i: _like(data[i], *begun[-1:]) for i in which}

    (found[0], lines, *sums), marks_idle = query_gradient(
        call, tilings.of_query, targets(0)[0], out, cotangent, statistics, drawn, exact_delta
    )
    rest = (
        [(tilings.of_key, [1]), (tilings.of_value, [2])] if tilings.of_value else [(tilings.of_key, [1, 2])]
    )
    for tiling, which in rest:
        wanted = map(targets(*which).get, (1, 2))
        results = key_gradients(call, tiling, cotangent, lines, marks_idle, drawn, *wanted)
        found.update(zip(which, results, strict=False))
        sums += results[len(which) :]
    last = [x for i, x in found.items() if isinstance(data[i], Part)][-1:]
    return [*(last[0] if isinstance(x, Part) else found[i] for i, x in enumerate(data)), lines, *sums]


def _like(x: Array | Part, begun: Array | None = None) -> Any:
    if isinstance(x, Part):
        return x._replace(array=_like(x.array) if begun is None else begun)
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def by_score(call: Call, names: Sequence[Term], cotangent: Array, lines: Array, *drawn: Array) -> list[Array]:
    """What each score adds to the gradients of some extras."""
    return backward.by_score(call, _tilings(call).of_query, names, cotangent, lines, drawn)
