"""The record of the Hopper kernel for a head, whose matmul takes each row's statistics from its accumulators.

It keeps one half copy of the products, or of their exponentials, and the backward pass makes no other.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from .._device import Device
from .._sharding import most_devices
from . import hopper
from .flash_head_call import statistics
from .head import Head, for_each_row, padded, read, results_of, statistics_text, vectors_of
from .kernel import Call, Kernel
from .platforms import Exported
from .products import ALIGNED, PRODUCTS
from .terms import BOOL, FLOAT, INT, parts

NAME = "flash_head"
# Below these, the passes over the logits that it saves take less time than its launches.
FEWEST_LOGITS = 2**24
FEWEST_CLASSES = 4096
# A pass is split among devices as its largest array is. Both must agree, so that must be the logits.
FEWEST_ROWS_A_FEATURE = 1
_MULTIPLE = 64


def _weight_side(head: Head, operands: Sequence[Array]) -> int:
    """A product has the left operand's free axes first."""
    contracted, _ = head.matmul.dimensions
    return int(head.class_axis >= operands[0].ndim - len(contracted[0]))


def _forward(head: Head, *operands: Array) -> list[Array]:
    side, (contracted, _) = _weight_side(head, operands), head.matmul.dimensions
    x = jnp.moveaxis(operands[1 - side], contracted[1 - side][0], -1)
    x = read(x, head.rows, x.shape[-1:])
    classes = head.logits.classes
    # The matmuls that skip rows would pad a copy of the logits. But a padded table cannot be split by class.
    saves_a_copy = bool(head.counted.variables) and most_devices(jax.typeof(operands[side])) == 1
    columns = classes + -classes % (_MULTIPLE if classes % ALIGNED or saves_a_copy else 1)
    weight = jnp.moveaxis(operands[side], contracted[side][0], -1)[:classes]
    weight = jnp.pad(weight, ((0, columns - classes), (0, 0)))

    vectors = vectors_of(head, operands)
    values = {name: padded(v, columns) for name, v in vectors.items() if name in head.logits.term.variables}
    labels = for_each_row(head.label, head, vectors).astype(INT)
    counted = for_each_row(head.counted, head, vectors) if head.counted.variables else None
    found = statistics(head.logits, x, weight, values, labels, counted)
    return results_of(head, found, vectors)


def _refuses(call: Call, device: Device) -> str | None:
    head: Head = call.settings
    if refusal := hopper.refusal(NAME, device, head.logits.term):
        return refusal
    if head.returns_product:
        return f"the {NAME} kernel does not give out its logits, which are read elsewhere"
    side, (contracted, batch) = _weight_side(head, call.operands), head.matmul.dimensions
    weight, classes = call.operands[side], head.logits.classes
    if weight.ndim != 2 or len(contracted[side]) != 1 or batch[side]:
        return f"the {NAME} kernel takes one weight matrix for all the rows"
    rows, inner = math.prod(head.rows.shape), weight.shape[contracted[side][0]]
    if classes < FEWEST_CLASSES or rows * classes < FEWEST_LOGITS:
        return f"the {NAME} kernel gains nothing below {FEWEST_CLASSES:,} classes or {FEWEST_LOGITS:,} logits"
    if rows <= FEWEST_ROWS_A_FEATURE * inner and most_devices(weight) > 1:
        return f"on several devices, the {NAME} kernel needs more rows than the weight has features"
    if inner % ALIGNED:
        return f"the {NAME} kernel needs a width that is a multiple of {ALIGNED}"
    if classes % ALIGNED and weight.sharding.spec[1 - contracted[side][0]]:
        return f"the {NAME} kernel splits only a multiple of {ALIGNED} classes among devices"
    # The backward pass has only the rounded products, and could find one on the other side of the step.
    tests = (part for part in parts(head.logits.term) if part.dtype == BOOL or part.op == "sign")
    if any(PRODUCTS[0] in test.variables for test in tests):
        return f"the {NAME} kernel takes no function of the logits that compares them"
    return None


def _mode(call: Call) -> str:
    head: Head = call.settings
    skips = ", skipping rows that do not count" if head.counted.variables else ""
    return f"which takes {statistics_text(head)} from {FLOAT} sums and keeps one half copy{skips}"


FLASH_HEAD = Kernel(
    NAME, _mode, _forward, refuses=_refuses, runs_here=hopper.runs_here, exported=Exported.NEVER
)
