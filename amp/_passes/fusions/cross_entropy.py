"""The cross-entropy of a product's result, as one node that reads the logits as the product left them.

It takes one pass forward and one elementwise pass backward, both over rows of the padded length.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...graph._ir import CAST, FLOAT32, Decision, Node, Value, dtypes_of
from ...graph._kernels.variance import integer_cross_entropy, peak_and_total, pick
from ...graph._kernels.wide import with_result_sharding
from ...graph._op import OpCall
from ...graph._recompute import recomputing
from ..matching.axes import Axis, Mismatch, axes_of, finest, fresh
from ..matching.constants import Constants
from ..matching.edits import Changes, Outcome
from ..matching.softmax import Meaning, follow
from .padding import padded_columns, plain_half_dot
from .pick import Gather, as_gathered, chosen_classes, one_per_row

_MOST_NODES = 64


def fused_cross_entropy(product: Node, constants: Constants) -> tuple[Changes, list[Outcome]] | None:
    if plain_half_dot(product) is None:
        return None
    if product.outputs[0].shape[-1:] < (2,):
        return None
    logits, *addends = _with_addends(product.outputs[0], constants)
    found = _loss_nodes(logits, constants)
    if found is None:
        return None
    anchor, replaced, options = found
    nodes, fusions = padded_columns(product)
    inputs = (nodes[0].outputs[0], anchor.inputs[1], *filter(None, addends))
    outputs = tuple(node.outputs[0] for node in (anchor, *replaced))
    attrs = {"classes": logits.shape[-1], "shapes": tuple(value.shape for value in outputs), **options}
    if logits.aval.sharding.mesh.explicit_axes:
        attrs["out_sharding"] = tuple(value.aval.sharding for value in outputs)
    present = (True, True, *map(bool, addends))
    call = OpCall("softmax_cross_entropy", _recomputed_loss, 1, present, tuple(attrs.items()), None)
    decision = Decision(dtypes_of(inputs), dtypes_of(outputs), "it widens the logits as it reads them")
    loss = Node(call.name, inputs, outputs, attrs, anchor.origin, call=call, decision=decision)
    changes: Changes = {product: nodes, anchor: (loss,), **dict.fromkeys(replaced, ())}
    return changes, [
        *fusions,
        Outcome("cross-entropy", anchor.origin, True, "no fp32 copy of half logits is stored"),
    ]


def _with_addends(logits: Value, constants: Constants) -> tuple[Value, Value | None, Value | None]:
    """The logits after widening and adding, then the bias for each class and the offset for each row."""
    bias = offset = None
    while len(readers := constants.readers[logits]) == 1:
        (node,), (*rows, classes) = readers, logits.shape
        other = node.inputs[-1] if node.inputs[0] is logits else node.inputs[0]
        adds = node.op == "add" or (node.op == "bias_add" and node.attrs["axis"] == len(rows))
        if adds and bias is None and other.shape in ((classes,), (*(1 for _ in rows), classes)):
            bias = other
        elif node.op == "add" and offset is None and other.shape == (*rows, 1):
            offset = other
        elif node.op != CAST or node.outputs[0].dtype != FLOAT32:
            break
        logits = node.outputs[0]
    return logits, bias, offset


def _loss_nodes(logits: Value, constants: Constants) -> tuple[Node, list[Node], dict[str, Any]] | None:
    """The node that takes the labels, the logsumexp beside it if there is one, and how to compute them."""
    layout = tuple(map(fresh, logits.shape))
    meanings = {logits: Meaning("scores", layout)}
    takers, sums = [], []
    for node in _downstream(logits, meanings, constants):
        given = meanings.get(node.inputs[0])
        if (
            node.op in ("gather", "softmax_cross_entropy")
            and given
            and given.kind in ("scores", "log weights")
        ):
            takers.append((node, given))
            continue
        try:
            follow([node], meanings, constants)
        except Mismatch:
            continue  # It goes on reading what it read.
        if node.outputs[0] in meanings and meanings[node.outputs[0]].kind == "log sum":
            sums.append((node, meanings[node.outputs[0]]))

    rows, classes = axes_of(layout[:-1]), axes_of(layout[-1:])

    def is_plain(meaning: Meaning, axes: tuple[Axis, ...]) -> bool:
        over_classes = meaning.kind == "scores" or set(finest(meaning.keys)) == set(classes)
        return over_classes and not meaning.steps and axes_of(meaning.layout) == axes

    if len(takers) != 1 or not is_plain(takers[0][1], rows + classes):
        return None
    ((taker, meaning),) = takers
    operand, raw = taker.inputs[0], meaning.kind == "scores" and not meaning.shifted
    if operand.shape[-1] != logits.shape[-1] or taker.outputs[0].dtype != FLOAT32:
        return None
    if taker.op == "softmax_cross_entropy":
        plain = raw and taker.attrs.get("axis") == len(operand.shape) - 1 and not taker.inputs[1].castable
        return (taker, [], {"gather": None, "ignore_index": taker.attrs["ignore_index"]}) if plain else None

    gather = one_per_row(taker, constants)
    if gather is None or gather.axis != len(operand.shape) - 1:
        return None
    if meaning.kind == "log weights":
        return taker, [], {"gather": gather}
    # The fused node takes the gather's place, so nothing may read the logsumexp before it.
    place = constants.positions[taker]
    for node, total in sums:
        in_time = all(constants.positions[reader] > place for reader in constants.readers[node.outputs[0]])
        if raw and in_time and is_plain(total, rows) and dtypes_of(node.outputs) == (FLOAT32,):
            return taker, [node], {"gather": gather}
    return None


def _downstream(logits: Value, meanings: dict[Value, Meaning], constants: Constants) -> Iterator[Node]:
    """In order, the readers of the values that the caller has given a meaning so far."""
    pending = set(constants.readers[logits][:_MOST_NODES])
    for _ in range(_MOST_NODES):
        if not pending:
            return
        pending.remove(node := min(pending, key=constants.positions.__getitem__))
        if node.outputs:
            yield node
        pending.update(r for v in node.outputs if v in meanings for r in constants.readers[v][:_MOST_NODES])


def _recomputed_loss(*operands: Array | None, out_sharding: Any = None, **attrs: Any) -> Any:
    # The passes share no work that XLA could merge, and a barrier can only add a copy of the logits.
    loss = recomputing(functools.partial(_loss, **attrs), barrier=False)
    return with_result_sharding(loss, out_sharding and list(out_sharding))(*operands)


def _loss(
    padded: Array,
    labels: Array,
    bias: Array | None,
    offset: Array | None,
    *,
    classes: int,
    shapes: tuple[tuple[int, ...], ...],
    gather: Gather | None,
    ignore_index: int | None = None,
) -> list[Array]:
    logits, rows, width = padded.astype(jnp.float32), padded.shape[:-1], padded.shape[-1]
    if bias is not None:
        bias = jnp.pad(bias.ravel().astype(jnp.float32), (0, width - classes))
        logits += lax.broadcast_to_rank(bias, logits.ndim)
    if width > classes:
        logits = jnp.where(lax.broadcasted_iota(np.int32, logits.shape, len(rows)) < classes, logits, -np.inf)
    if gather is None:
        return [integer_cross_entropy(logits, labels.reshape(rows), classes, ignore_index).reshape(shapes[0])]
    chosen = chosen_classes(labels, gather).reshape(rows)
    (peak, total), picked = peak_and_total(logits), pick(logits, chosen)
    if len(shapes) == 1:
        return [as_gathered(picked - peak - jnp.log(total), labels, gather).reshape(shapes[0])]
    if offset is not None:  # It cancels in the other forms.
        picked, peak = picked + offset[..., 0], peak + offset[..., 0]
    return [
        as_gathered(picked, labels, gather).reshape(shapes[0]),
        (peak + jnp.log(total)).reshape(shapes[1]),
    ]
