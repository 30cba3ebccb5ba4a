"""A half matmul, any bias, a log-softmax or logsumexp over the classes, and the pick of one label a row."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...graph._ir import FLOAT32, Node, Value, dtypes_of
from ...graph._kernels.cross_entropy import HEAD, Head
from ...graph._kernels.matmul import padding_text
from ..matching.axes import Axis, axes_of, finest, fresh
from ..matching.labels import one_per_row
from ..matching.pattern import Context, Fusion, Match, Mismatch
from ..matching.softmax import Meaning, Part, follow, normalised_scores
from ..matching.views import MOST_READERS, is_conversion, is_view, nearby, source
from ..precision.centring import adds_shared_part
from ..traits import is_product
from .padding import as_matmul

_OUR_OP = "softmax_cross_entropy"
_DENSE = "its labels weigh every class, as one-hot or smoothed ones do, and the kernel takes integers"


class _Softmax(NamedTuple):
    meanings: dict[Value, Meaning]
    nodes: list[Node]
    # The readers of its values that are no part of it, each with the meaning of what it reads.
    exits: list[tuple[Node, Meaning]]


def _find(node: Node, context: Context) -> Sequence[Node] | None:
    """The node that takes the labels, the one that stands for the softmax, its rest, and the matmul."""
    if node.op == _OUR_OP:
        return node, *_matmul_of(source(node.inputs[0], context.index), context)
    logits = normalised_scores(node, context)
    if logits is None or not logits.is_static or not logits.size:
        return None
    softmax = _softmax_of(logits, context)
    takers = (taker for taker, _ in _takers(softmax, context))
    return next(((taker, node, *softmax.nodes, *_matmul_of(logits, context)) for taker in takers), None)


def _matmul_of(logits: Value, context: Context) -> Sequence[Node]:
    try:
        return _head_of(logits, context)[:1]
    except Mismatch:
        return ()


def _softmax_of(logits: Value, context: Context) -> _Softmax:
    found = _Softmax({logits: Meaning(Part.SCORES, tuple(map(fresh, logits.shape)))}, [], [])
    index = context.index
    pending = set(index.readers[logits][:MOST_READERS])
    while pending and len(found.nodes) + len(found.exits) < MOST_READERS:
        pending.remove(node := min(pending, key=index.positions.__getitem__))
        try:
            follow([node], found.meanings, context)
        except Mismatch:
            found.exits.append((node, next(found.meanings[v] for v in node.inputs if v in found.meanings)))
        else:
            found.nodes.append(node)
            known = (value for value in node.outputs if value in found.meanings)
            pending.update(reader for value in known for reader in index.readers[value][:MOST_READERS])
    return found


def _takers(softmax: _Softmax, context: Context) -> Iterator[tuple[Node, str | None]]:
    """The nodes that apply labels to the softmax, each with what keeps it from the kernel."""
    has_log = any(m.part in (Part.LOG_TOTAL, Part.LOG_SUM) for m in softmax.meanings.values())
    for node, meaning in softmax.exits:
        after = (node, *(near for v in node.outputs[:1] for near in nearby(v, 3, context.index)))
        if meaning.part is Part.SCORES and has_log:
            # Beside a logsumexp. Further on, the logits are used for something else.
            candidates, obstacle = after[:1], None
        elif meaning.part is Part.LOG_WEIGHTS:
            candidates, obstacle = after, f"{node.op} lies between its softmax and its labels"
        elif meaning.part is Part.WEIGHTS and any(near.op == "log" for near in after):
            candidates, obstacle = after, "it takes the logarithm of probabilities, and not a log-softmax"
        else:
            continue
        derived = {*softmax.meanings, *(value for near in after for value in near.outputs)}
        for taker in candidates:
            if one_per_row(taker, context):
                yield taker, None if taker is node and meaning.part is not Part.WEIGHTS else obstacle
            elif _weighs_classes(taker, meaning, derived, context):
                yield taker, _DENSE


def _weighs_classes(node: Node, meaning: Meaning, derived: set[Value], context: Context) -> bool:
    """Whether it gives each class a weight that is not `derived` from the softmax, as an entropy's is."""
    if node.op not in ("mul", "select_n", "dot_general") or derived.issuperset(node.inputs):
        return False
    if len({value.size for value in node.inputs}) > 1:
        return False
    if is_product(node) or (node.op == "mul" and meaning.part is not Part.SCORES):
        return True
    # Unless it is summed, this is only a mask or a scale.
    return any(near.op == "reduce_sum" for near in nearby(node.outputs[0], 2, context.index))


def _match(found: Sequence[Node], context: Context) -> Match:
    taker = found[0]
    if taker.op == _OUR_OP and taker.inputs[1].castable:
        raise Mismatch(_DENSE)
    logits = (
        source(taker.inputs[0], context.index)
        if taker.op == _OUR_OP
        else normalised_scores(found[1], context)
    )
    assert logits is not None
    if not (logits.is_static and logits.size):
        raise Mismatch("its sizes are symbolic or zero")
    softmax = _softmax_of(logits, context)
    if taker.op != _OUR_OP and (obstacle := dict(_takers(softmax, context))[taker]):
        raise Mismatch(obstacle)
    product, bias, offset = _head_of(logits, context)
    matmul = as_matmul(product, padded="padding" not in context.policy.unfused)
    losses = _losses(taker, logits, softmax, context)

    shapes, gather = tuple(value.shape for value in losses), one_per_row(taker, context)
    sharding = product.outputs[0].aval.sharding
    spec = sharding.spec if sharding.mesh.explicit_axes else None
    head = Head(matmul, bool(bias), bool(offset), shapes, gather, taker.attrs.get("ignore_index"), spec)
    padding = padding_text(matmul, product.inputs)
    return Match(
        (*product.inputs, taker.inputs[1], *filter(None, (bias, offset))),
        (*product.outputs, *losses),  # Others may read the logits too, as for an accuracy.
        head,
        (("padding", f"the {HEAD.name} kernel, {padding}"),) if padding else (),
        costly=[node for node in softmax.nodes if normalised_scores(node, context)],
        intermediates="its log-probabilities or its softmax's sums",
    )


def _head_of(logits: Value, context: Context) -> tuple[Node, Value | None, Value | None]:
    """The matmul that makes the logits, then the bias for each class and centring's offset for each row."""
    bias = offset = None
    *rows, classes = shape = logits.shape or (1,)
    while (node := context.index.producers.get(logits)) is not None and not is_product(node):
        if is_conversion(node):
            logits = node.inputs[0]
            continue
        adds = node.op == "add" or (node.op == "bias_add" and node.attrs["axis"] == len(rows))
        logits, *others = sorted(node.inputs, key=lambda value: value.shape != shape) or [logits]
        addend = others[0].shape if adds and logits.shape == shape else None
        if bias is None and addend in ((classes,), (*(1 for _ in rows), classes)):
            bias = others[0]
        elif offset is None and adds_shared_part(node) and addend == (*rows, 1):
            # The kernel lets it cancel. A model's own offset may be a mask, which drowns the logits instead.
            offset = others[0]
        else:
            verb = "rearranges the matmul's result" if is_view(node) else "makes its logits"
            raise Mismatch(f"{node.op} {verb}, and the kernel takes a matmul with at most a bias after it")
    if node is None:
        raise Mismatch("its logits come from outside its function, loop or checkpoint, and not from a matmul")
    return node, bias, offset


def _losses(taker: Node, logits: Value, softmax: _Softmax, context: Context) -> tuple[Value, ...]:
    """The taker's result and, if that is a bare logit, the logsumexp that it is set against."""
    layout = softmax.meanings[logits].layout
    rows, classes = axes_of(layout[:-1]), axes_of(layout[-1:])

    def is_plain(meaning: Meaning, axes: tuple[Axis, ...]) -> bool:
        over_classes = meaning.part is Part.SCORES or set(finest(meaning.keys)) == set(classes)
        return over_classes and not meaning.steps and axes_of(meaning.layout) == axes

    operand, gather = taker.inputs[0], one_per_row(taker, context)
    meaning, axis = softmax.meanings.get(operand), gather.axis if gather else taker.attrs["axis"]
    is_last = classes and axis == len(operand.shape) - 1 and operand.shape[-1] == logits.shape[-1]
    if not (meaning and is_last and is_plain(meaning, rows + classes)):
        raise Mismatch("its softmax and its labels do not both run over the matmul's last axis")
    if gather is None or meaning.part is Part.LOG_WEIGHTS:
        return taker.outputs
    for node in softmax.nodes if not meaning.shifted else ():
        total = softmax.meanings.get(node.outputs[0])
        if (
            total
            and total.part is Part.LOG_SUM
            and is_plain(total, rows)
            and dtypes_of(node.outputs) == (FLOAT32,)
        ):
            return (*taker.outputs, *node.outputs)
    raise Mismatch("its label's logit is not set against the logsumexp of the same logits")


FUSION = Fusion(_find, _match, (HEAD,), op=_OUR_OP)
