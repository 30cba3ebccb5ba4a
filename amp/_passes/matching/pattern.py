"""What a matcher is given, and what it answers."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

from ...graph._index import Index
from ...graph._ir import DType, Graph, Node, Value
from ...graph._kernels.kernel import Kernel
from ...lists import Policy
from ..precision.overrides import Overrides
from ..precision.provenance import Provenances, find_provenances
from ..precision.uses import Uses, find_uses
from .constants import Constants


class Mismatch(Exception):
    """The nodes look like the pattern, but are not it. The message says why, for the report."""


class Context:
    """What is known about the graph that is being searched. Each analysis runs on first use."""

    def __init__(self, graph: Graph, policy: Policy, overrides: Overrides) -> None:
        self.policy, self.overrides = policy, overrides
        self.index = Index(graph)
        self.constants = Constants(self.index)
        # The nodes of the matches that have a kernel so far. A match with a choice of ends stops at these.
        self.taken: set[Node] = set()

    @cached_property
    def provenances(self) -> Provenances:
        return find_provenances(self.index.graph)

    @cached_property
    def uses(self) -> Uses:
        return find_uses(self.index, self.provenances, {})


class Match(NamedTuple):
    """The kernel computes `results` from `operands`. Whatever does so now becomes the body."""

    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    settings: Hashable
    # (kind, detail) of other fusions whose work this one does, for their rows.
    includes: tuple[tuple[str, str], ...] = ()
    # Nodes that, like products, must not also run for a reader outside, and what to call their results.
    costly: Sequence[Node] = ()
    intermediates: str = "its intermediate values"
    # (position, dtype) of operands that the kernel takes in half, though the graph rounds them only later.
    rounded: tuple[tuple[int, DType], ...] = ()
    # Integers and booleans that only the body reads, as they repeat an operand or cannot affect the results.
    spare: tuple[Value, ...] = ()
    # From this size on, it is better to build a mask inside the match than to read it. See `sinking.py`.
    mask_size: int | None = None
    # Other roundings of the value that the first operand is a rounding of. The match alone reads them, and
    # gives that operand the sum of their gradients.
    twins: tuple[Value, ...] = ()
    # Products that the kernel rounds to FP8, if it has others that it does not. See `Kernel.rounds_to`.
    float8: tuple[Node, ...] = ()
    # One with the same results that does more. It is taken instead if it can be, and a kernel accepts it.
    larger: "Match | None" = None


class Fusion(NamedTuple):
    """A pattern, and the kernels that can compute it.

    Args:
        find: Called on every node. If something that looks like the pattern is there, it gives the nodes of
            it; the report points at the first. It also runs before precisions are decided, to resolve a
            selector that names the fusion, so it must work with and without casts.
        match: The roles in what `find` gave. It raises `Mismatch` if that cannot be fused.
        kernels: In order of preference.
        op: The name of the fused node, if that is not the fusion's kind. Either selects the pattern.
        is_wanted: Whether to look for it under a policy.
        takes_symbols: Whether `match` may be given nodes with symbolic sizes, as `jax.export` makes them.
    """

    find: Callable[[Node, Context], Sequence[Node] | None]
    match: Callable[[Sequence[Node], Context], Match]
    kernels: tuple[Kernel, ...]
    op: str = ""
    is_wanted: Callable[[Policy], bool] = lambda policy: policy.fuse
    takes_symbols: bool = False
