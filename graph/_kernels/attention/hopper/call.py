"""What the kernels are told about one call, and the part of their jobs that follows from its plan."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from ...terms import Term
from ..blocks import classify, itinerary, open_score
from ..joint import Part
from ..plan import Plan
from ..residuals import WORD, drawn_masks, weight_of
from .sweep import Block, Job, Strip, resident_blocks
from .tiles import is_mask, needs_exact_math, packed, stored


class Call(NamedTuple):
    """The arrays are one device's, in the kernels' layout."""

    plan: Plan
    query: Array | Part
    key: Array | Part
    value: Array | Part
    values: Mapping[Term, Array]  # Of the extras.
    interpret: Any = None

    def score(self, block: Block) -> Term:
        return open_score(self.plan) if block.is_open else self.plan.score


def completed(job: Job, call: Call, *, draws: Sequence[Term] = (), drawn: Sequence[Array] = ()) -> Job:
    """The job with its itinerary, and with what its terms read. It makes the `draws`, or is given them."""
    terms = (call.plan.score, weight_of(call.plan), *draws)
    values = {name: x for name, x in call.values.items() if any(name in term.variables for term in terms)}
    masks = {name: packed(x) for name, x in values.items() if is_mask(x)}
    masks.update(zip(drawn_masks(call.plan).values(), drawn, strict=False))
    words = (job.tiling.held if job.transposed else job.tiling.columns) // WORD
    others = {name: stored(x, transposed=job.transposed) for name, x in values.items() if name not in masks}
    job = job._replace(
        itinerary=_itinerary(job, call) if job.itinerary is None else job.itinerary,
        strips={**job.strips, **{name: Strip(x, words, WORD) for name, x in masks.items()}},
        direct={**job.direct, **others},
        exact_math=needs_exact_math(*terms),
        interpret=call.interpret,
    )
    # The widest heads leave room for two masks. More take the place of the ring's spare slots.
    return job if resident_blocks(job) else job._replace(tiling=job.tiling._replace(stages=1))


def _itinerary(job: Job, call: Call) -> Array:
    lengths, block = (call.query.shape[1], call.key.shape[1]), (job.tiling.held, job.tiling.columns)
    skipped, is_open = classify(call.plan, call.values, lengths, block[::-1] if job.transposed else block)
    if job.transposed:  # One itinerary serves all the heads that share a key head.
        batch, heads, *counts = skipped.mT.shape
        grouped = (batch, min(heads, call.key.shape[2]), -1, *counts)
        skipped, is_open = (x.mT.reshape(grouped).all(2) for x in (skipped, is_open))
    if job.streamed[0].shape[1] % job.tiling.columns:  # The last block has columns to cut off.
        is_open = is_open.at[..., -1].set(False)
    return itinerary(skipped, is_open, backwards=job.transposed)
