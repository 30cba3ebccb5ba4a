"""Finding the JAX loops and `vmap`s around a layer. A trace does not say what encloses it; the stack does."""

import itertools
import os
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import jax

_JAX = os.path.join(os.path.dirname(jax.__file__), "")
_LOOPS = frozenset({"associative_scan", "fori_loop", "map", "scan", "while_loop"})
_VMAP = "vmap_f"


class Repeat(NamedTuple):
    """A call of a JAX function that applies `body` to many values."""

    name: str
    call: FrameType
    body: FrameType

    @property
    def is_loop(self) -> bool:
        return self.name in _LOOPS


def repeats(frames: Iterable[FrameType]) -> Iterator[Repeat]:
    """The repeats among `frames`, which come innermost first, from the outermost in."""
    runs = [(key, list(run)) for key, run in itertools.groupby(reversed(list(frames)), _is_jax)]
    for (in_jax, run), (_, inside) in itertools.pairwise(runs):
        names = [frame.f_code.co_name for frame in run] if in_jax else []
        loop = next((name for name in names if name in _LOOPS), None)
        if loop or _VMAP in names:
            yield Repeat(loop or "vmap", run[0], inside[0])


def _is_jax(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_JAX)


def notes_on(frame: FrameType) -> dict[Any, Any]:
    """Notes that end with the call. Holding the frame instead would leak its tracers."""
    notes: dict[Any, Any] = frame.f_locals.setdefault("<ampgraph notes>", {})
    return notes
