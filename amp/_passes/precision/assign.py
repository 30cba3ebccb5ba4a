"""Give every node a decision. Types do not change yet: `insert_casts` carries the decisions out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...graph._import import select
from ...graph._ir import Decision, Graph, Node, Rule, Value, dtypes_of, is_inexact, rewritten_rule
from ...lists import Policy
from .overrides import Wish, Wishes, find_wishes
from .provenance import Past, find_pasts
from .rules import Facts, as_traced, decide
from .uses import Use, find_uses, is_product

# Half values pass in and out of these as they are: a checkpoint then saves half, and relu stays exact.
_OPEN_TO_HALF = frozenset({"remat2", "custom_jvp_call"})


def assign(graph: Graph, policy: Policy, wishes: Wishes) -> Graph:
    facts = _facts(graph, policy, wishes, None, dict.fromkeys(graph.outputs, Use.OUTPUT))
    return _assign(graph, dtypes_of(graph.inputs), facts)[0]


def _facts(
    graph: Graph,
    policy: Policy,
    wishes: Wishes,
    of_inputs: Mapping[Value, Past] | None,
    of_outputs: Mapping[Value, Use],
) -> Facts:
    readers: dict[Value, list[Node | None]] = defaultdict(list)
    for node in graph.walk():
        for value in node.inputs:
            readers[value].append(node)
    for body in (graph, *(body for node in graph.walk() for body in node.bodies)):
        for value in body.outputs:
            readers[value].append(None)
    pasts = find_pasts(graph, of_inputs)
    return Facts(policy, wishes, pasts, find_uses(graph, pasts, of_outputs), readers)


def _assign(graph: Graph, input_dtypes: Sequence[Any], facts: Facts) -> tuple[Graph, tuple[Any, ...]]:
    """The graph with decisions, and the dtypes in which its outputs then arrive."""
    dtypes: dict[Value, Any] = dict(zip(graph.inputs, input_dtypes, strict=True))

    def have(values: Sequence[Value]) -> tuple[Any, ...]:
        return tuple(dtypes.get(value, value.dtype) for value in values)

    nodes = []
    for node in graph.nodes:
        if node.decision is None and node.bodies:
            node = _assign_bodies(node, have(node.inputs), facts)
        elif node.decision is None:
            node = replace(node, decision=decide(node, have(node.inputs), facts))
        if node.decision is not None:
            dtypes.update(zip(node.outputs, node.decision.results, strict=True))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes)), have(graph.outputs)


def _assign_bodies(node: Node, have: tuple[Any, ...], facts: Facts) -> Node:
    wish = facts.wishes.get(node.origin)
    if node.op in _OPEN_TO_HALF and (wish is None or wish.kind != "keep"):
        body, results = _assign(node.bodies[0], have, facts)
        bodies: tuple[Graph, ...] = (body,)
        decision = Decision(have, results, "its body decides")
    else:
        bodies = tuple(_assign(body, dtypes_of(body.inputs), facts)[0] for body in node.bodies)
        decision = as_traced(node, "its operands, carries and results keep their traced dtypes")
    rule = None if node.rule is None else _assign_rule(node, node.rule, decision, facts)
    return replace(node, bodies=bodies, rule=rule, decision=decision)


def _assign_rule(node: Node, rule: Rule, decision: Decision, facts: Facts) -> Rule:
    """Treat a custom derivative as the code around its node is treated."""
    policy, is_jvp = facts.policy, node.op == "custom_jvp_call"
    pasts = [facts.pasts[value]._replace(view_of=None) for value in node.inputs]
    uses = [facts.uses[value] for value in node.outputs]
    inexact = [is_inexact(value) for value in node.outputs]
    # A selector may name a product of the body in a way that its twin in the rule does not answer to.
    found = (facts.wishes.get(inner.origin) for inner in node.bodies[0].walk() if is_product(inner))
    wish = min(filter(None, found), key=lambda wish: wish.kind != "deny", default=None)

    def rewrite(graphs: tuple[Graph, ...], varied: tuple[bool, ...]) -> tuple[Graph, ...]:
        first, *backward = graphs
        if is_jvp:
            tangents = [Past(past.weights, tangent=True) for past in select(pasts, varied)]
            dtypes = (*decision.operands, *select(decision.operands, varied))
            return (
                _assign_part(first, dtypes, pasts + tangents, uses + select(uses, inexact), policy, wish),
            )
        return (
            _assign_part(first, decision.operands, pasts, uses, policy, wish),
            *(_assign_part(graph, dtypes_of(graph.inputs), [], [], policy, wish) for graph in backward),
        )

    seen = tuple((past.weights, past.size, past.form) for past in pasts)
    return rewritten_rule(rule, rewrite, (policy, node.origin.scope, tuple(uses), wish, seen))


def _assign_part(
    graph: Graph, dtypes: Sequence[Any], pasts: list[Past], uses: list[Use], policy: Policy, wish: Wish | None
) -> Graph:
    of_inputs: dict[Value, Past] = dict(zip(graph.inputs, pasts, strict=False))
    # The outputs that `uses` leaves out are residuals and cotangents, on their way to other products.
    of_outputs: defaultdict[Value, Use] = defaultdict(lambda: Use.NONE)
    for i, value in enumerate(graph.outputs):
        of_outputs[value] |= uses[i] if i < len(uses) else Use.PRODUCT
    wishes, _ = find_wishes(graph, policy, find_pasts(graph, of_inputs), numbered=False)
    if wish is not None:
        wishes = {node.origin: wish for node in graph.walk() if is_product(node)} | wishes
    return _assign(graph, dtypes, _facts(graph, policy, wishes, of_inputs, of_outputs))[0]
