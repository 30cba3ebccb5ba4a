"""From faults to a policy, by selectors that outlast a change of batch size or an edit elsewhere."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from .._passes.precision.overrides import Selectable, selects
from .._passes.traits import is_product
from ..graph._ir import Node, Origin
from ..lists import Policy
from ..lists._lists import OP_NAMES
from ..lists._selector import parse
from .blame import Fault, overflows
from .programs import Programs, Readings


def scope_of(node: Node) -> str:
    """Without the scope that `einsum` names after its subscripts."""
    return "/".join(itertools.takewhile(lambda name: "->" not in name, node.origin.scope))


class Names:
    """The selectors of a graph's nodes."""

    def __init__(self, programs: Programs) -> None:
        self._prefixes = programs.subject.prefixes
        self._products = list(filter(is_product, programs.graph.walk()))
        self._selectable = Selectable.of(programs.graph, programs.provenances, {})
        self._rules = programs.rules

    def weight(self, node: Node) -> str | None:
        """The path of the weight that a product reads."""
        return next(self._weights(node), None) if is_product(node) else None

    def selector(self, node: Node, among: Iterable[Origin] = ()) -> str:
        """The most telling selector that takes no product but this node and those `among`."""
        accepted = {node.origin, *among}
        if node.origin in self._rules.products:
            node, *others = self._stand_ins(node)
            accepted.update(product.origin for product in (node, *others))
        for text in self._candidates(node):
            chosen = {
                other.origin for other in self._products if selects(parse(text), other, self._selectable)
            }
            if chosen <= accepted and (node.origin in chosen or not is_product(node)):
                return text
        return f"product:{self._selectable.numbers[node.origin]}" if is_product(node) else node.op

    def selecting(self, node: Node, selectors: Sequence[str]) -> list[str]:
        """Those of `selectors` that take the node."""
        nodes = [node, *self._stand_ins(node)] if node.origin in self._rules.products else [node]
        return [text for text in selectors if any(selects(parse(text), n, self._selectable) for n in nodes)]

    def _stand_ins(self, node: Node) -> list[Node]:
        """A rule's products follow those of the function's body or, if that has none, the call itself."""
        call = self._rules.products[node.origin][1].call
        return list(filter(is_product, call.bodies[0].walk())) or [call]

    def _weights(self, node: Node) -> Iterator[str]:
        """Data is an argument too, but is rarely part of a tree, or the second operand."""
        paths = [
            path
            for value in (node.inputs if node.bodies else node.inputs[1::-1])
            for path in sorted(self._selectable.provenances[value].weights)
        ]
        return iter(sorted(paths, key=lambda path: "/" not in path))

    def _candidates(self, node: Node) -> Iterator[str]:
        weights = list(self._weights(node)) if is_product(node) or node.derivative else []
        for path in weights[:1]:
            argument, _, rest = path.partition("/")
            if argument in self._prefixes and any(char.isalpha() for char in rest):
                yield f"param:{rest}"  # It holds for any function that takes the same tree.
            yield f"param:{path}"
        if scope := scope_of(node):
            yield f"scope:{scope}"
        yield from (f"param:{path}" for path in weights[1:2])
        if not is_product(node) and node.op in OP_NAMES:
            yield node.op


def cured(policy: Policy, faults: Sequence[Fault], names: Names) -> Policy:
    """`policy` with an exception for each fault. Where two share a selector, the first gives the reason."""
    lists = {"deny": list(policy.deny), "wide": list(policy.wide)}
    reasons = dict(policy.reasons)
    for option, selectors in lists.items():
        chosen = [fault for fault in faults if fault.cure == option]
        for fault in chosen:
            selector = names.selector(fault.node, (other.node.origin for other in chosen))
            if selector not in selectors:
                selectors.append(selector)
                source = fault.node.origin.source
                reasons[selector] = fault.detail + (f" ({source})" if source else "")
    denied = set(lists["deny"])
    allow, wide = ([text for text in texts if text not in denied] for texts in (policy.allow, lists["wide"]))
    return replace(policy, deny=lists["deny"], wide=wide, allow=allow, reasons=reasons)  # type: ignore[arg-type]


def within_range(programs: Programs, policy: Policy, fp32: Readings, headroom: float) -> Policy:
    """`policy` with no value near overflow. This rewrites a few times, but compiles and runs nothing."""
    names = Names(programs)
    while faults := list(overflows(programs.trial(policy).sites, fp32, programs.half, headroom)):
        # Other nodes are often half only because a product's result is.
        faults = [fault for fault in faults if is_product(fault.node)] or faults
        better = cured(policy, faults, names)
        if better == policy:
            better = cured(policy, [fault._replace(cure="deny") for fault in faults], names)
        if better == policy:
            break
        policy = better
    return policy
