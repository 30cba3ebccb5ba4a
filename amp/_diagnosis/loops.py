"""Whether each while loop takes as many trips as in fp32.

A solver that rounding keeps from its tolerance may still end near the right result, many times later.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .._passes.traits import is_product, is_selection
from ..graph._index import Index
from ..graph._ir import Graph, Node, is_inexact
from ..graph._wiring import carries
from ..lists import family_of
from ..lists._lists import COMPARISONS, RANDOM_NUMBERS, SEARCH_ROUTINES
from .blame import Fault
from .dataflow import ancestors, sources
from .derivatives import RuleKind
from .programs import Programs, Readings
from .sites import Site
from .stats import Trips, distance, trips_of

# A count may change by this part of itself, or by this many trips, as a tolerance is met sooner or later.
_MARGIN = 0.1
_FEW_TRIPS = 2

Status = Literal["ok", "differs", "endless", "sampled"]


@dataclass(frozen=True)
class Loop:
    """The trips of one while loop, over all the times that it ran."""

    file: str | None
    line: int | None
    rule: RuleKind | None
    fp32: int
    mixed: int
    status: Status

    @property
    def failed(self) -> bool:
        return self.status in ("differs", "endless")


class Counted(NamedTuple):
    node: Node
    graph: Graph  # The traced graph, or the rule that holds the loop.
    loop: Loop


def compare_trips(programs: Programs, fp32: Readings, mixed: Readings) -> list[Counted]:
    """For each loop that ran in both."""
    counted = []
    for node, graph, rule in programs.loops():
        slot, source = ("trips", node.origin), node.origin.source
        if slot not in fp32 or slot not in mixed:
            continue
        wanted, got = trips_of(fp32[slot]), trips_of(mixed[slot])
        counts = _unequal(wanted, got)
        status: Status = "ok"
        if got.cut_off and not wanted.cut_off:
            status = "endless"
        elif counts:
            status = "sampled" if _steering_choices(Index(graph), node) else "differs"
        (file, line), (before, after) = source or (None, None), counts or (wanted.total, got.total)
        counted.append(Counted(node, graph, Loop(file, line, rule, before, after, status)))
    return counted


def _unequal(wanted: Trips, got: Trips) -> tuple[int, int] | None:
    """Both counts, if they clearly differ. Under `vmap`, one slow element can hide what the others take."""
    # An inner loop is not at fault for running more often.
    more_often = got.runs / wanted.runs
    for before, after, few in (
        (wanted.total, got.total, _FEW_TRIPS),
        (wanted.of_elements, got.of_elements, _FEW_TRIPS * wanted.elements),
    ):
        if clearly_differ(before, after / more_often, few):
            return before, after
    return None


def clearly_differ(before: float, after: float, few: int = _FEW_TRIPS) -> bool:
    return abs(after - before) > max(_MARGIN * before, few)


def _steering_choices(index: Index, loop: Node) -> set[Node]:
    """The choices, such as tokens, that steer a loop. A near tie may go either way and change all the rest.

    They are carried to the next trip's products, or else are all that the loop's test sees of any product.
    """
    inside = {node for body in loop.bodies for node in body.walk()}
    choices = {node for node in inside if _is_choice(index, node, inside)}
    read = sources(index, (value for node in inside if is_product(node) for value in node.inputs))
    tokens = (made for made, carried in carries(loop) if not is_inexact(made) and carried in read)
    fed_back = choices & ancestors(index, tokens, lambda node: not any(map(is_inexact, node.inputs)))
    if loop.op != "while":
        return fed_back
    tested = ancestors(index, loop.bodies[0].outputs, lambda node: node not in choices)
    return fed_back or (set() if any(map(is_product, tested)) else choices & tested)


def _is_choice(index: Index, node: Node, inside: set[Node]) -> bool:
    """A selection, or a comparison with a number that is drawn on each trip."""
    if not any(map(is_inexact, node.inputs)):
        return False
    if is_selection(node):
        return True
    if family_of(node.op) is not COMPARISONS:
        return False
    makers = (ancestors(index, [value]) & inside for value in node.inputs)
    return not SEARCH_ROUTINES.isdisjoint(node.origin.within) or any(
        any(family_of(maker.op) is RANDOM_NUMBERS for maker in nodes) and not any(map(is_product, nodes))
        for nodes in makers
    )


def other_choice(programs: Programs, fp32: Readings, mixed: Readings) -> Node | None:
    """A choice that steers a loop and that went another way in the mixed run."""
    index = Index(programs.graph)
    for loop in programs.graph.walk():
        choices = _steering_choices(index, loop) if loop.op in ("while", "scan") else set()
        for choice in sorted(choices, key=index.positions.__getitem__):
            wanted, got = (readings.get(("side", choice.origin)) for readings in (fp32, mixed))
            if (
                wanted
                and got
                and ((wanted.size, wanted.nonzero) != (got.size, got.nonzero) or distance(wanted, got))
            ):
                return choice
    return None


def loop_faults(counted: Sequence[Counted], sites: Sequence[Site]) -> Iterator[Fault]:
    """The sites that each failed loop's test depends on: those inside it, which round anew on every trip.

    A loop that rounds nothing itself was handed other values, perhaps by another loop that failed.
    """
    failed = [found for found in counted if found.loop.failed]
    tested = [ancestors(Index(found.graph), found.node.bodies[0].outputs) for found in failed]
    inside = [{node for body in found.node.bodies for node in body.walk()} for found in failed]
    everything = {site.node for site in sites}
    for suspects in (
        [within & read or within for within, read in zip(inside, tested, strict=True)],
        tested,
        [everything] * len(failed),
    ):
        blamed = {
            site.node: found.loop
            for site in sites
            for found, nodes in zip(failed, suspects, strict=True)
            if site.node in nodes
        }
        for node, loop in blamed.items():
            detail = f"its rounding reaches the test of a loop, which takes {trips_text(loop)}"
            yield Fault(node, "convergence", detail, "deny")
        if blamed:
            return


def trips_text(loop: Loop) -> str:
    least = "at least " * (loop.status == "endless")
    return f"{least}{loop.mixed} trip{'s' * (loop.mixed != 1)}, against {loop.fp32} in fp32"
