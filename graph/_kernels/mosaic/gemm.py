"""A matmul whose tiles are handed to an epilogue while they are in registers.

The kernel is persistent: each multiprocessor runs one thread block, which goes through its share of the
tiles. So the copies for one tile overlap the end of the tile before. `block.py` is what a thread block
runs, with its main loop in `ring.py` and its way out in `staging.py`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import hopper
from ..terms import BOOL, FLOAT, INT, Term
from . import ring
from .block import Block, Memory, run
from .job import Job, Tile
from .registers import (
    PANEL,
    Ref,
    in_place,
    kernel_call,
    mg,
    padded,
    panel_buffers,
)
from .ring import PAIR

_SHARED_BYTES = 226 * 1024
_MOST_SLOTS = 8
# With nothing to multiply, a thread block is one warpgroup, and so many share a multiprocessor.
_LIGHT_BLOCKS = 4
# The fields of `Memory` before its results are read, and those after them are written.
_INPUTS = Memory._fields.index("results")


def launch(job: Job, epilogue: Callable[[Tile], None]) -> list[Array]:
    """The results, the [columns] sums, the [tiles across, rows] lines, and what it rounds on the side.

    Only spans are written.
    """
    tiling, (rows, columns), dtype = job.tiling, job.shape, job.results[0].dtype
    # Tiles overhang the result. The copy engine minds that, but ordinary loads and stores do not.
    room = (rows + -rows % 8 + tiling.height, columns + -columns % tiling.columns)
    whole = {
        name: x.astype(dtype) for name, x in job.values.items() if min(x.shape) > 1 or name == job.overwritten
    }
    small = {name: _small(x, name, room) for name, x in job.values.items() if name not in whole}
    across, spans = room[1] // tiling.columns, len(job.spans.table)
    stack = job.results[0].update(shape=(rows, 2 * columns) if job.weaves else (rows, 2, columns))
    memory = Memory(
        job.spans,
        [factor.array for factor in job.factors],
        list(small.values()),
        list(whole.values()),
        [padded(x, (across, room[0])) for x in job.read_lines],
        list(job.direct),
        None if job.marks is None else padded(job.marks, (across, -(-room[0] // PANEL))),
        job.busy,
        list(job.rounding.masters) if job.rounding else [],
        [stack, *job.results[2:]] if job.stacks else [*job.results],
        [jax.ShapeDtypeStruct((spans * tiling.height // PANEL, room[1]), FLOAT) for _ in job.summed],
        [jax.ShapeDtypeStruct((across, room[0]), line) for line in job.lines],
        job.rounding.results(dtype) if job.rounding else [],
    )
    reused = None if job.overwritten is None else list(whole).index(job.overwritten)
    results, sums, lines, rounded = _call(job, memory, [*small, *whole], reused, epilogue)
    written = (jnp.arange(spans).repeat(tiling.height // PANEL) < job.spans.used)[:, None]
    return [
        *results,
        *(jnp.where(written, x, 0).sum(0)[:columns] for x in sums),
        *(x[: -(-columns // tiling.columns), :rows] for x in lines),
        *rounded,
    ]


def _small(x: Array, name: Term, room: tuple[int, int]) -> Array:
    sizes = [size if n > 1 else 1 for n, size in zip(x.shape, room, strict=True)]
    return padded(x.astype(INT if name.dtype == BOOL else name.dtype), sizes)


def _call(
    job: Job, memory: Memory, names: list[Term], reused: int | None, epilogue: Callable[[Tile], None]
) -> Any:
    tiling, multiplies = job.tiling, bool(job.factors)
    count = max(tiling.buffers, job.staged, len(memory.whole))
    buffers = count * (1 + multiplies)
    scratch = {
        "buffers": panel_buffers(buffers, PANEL, job.results[0].dtype),
        "loaded": mg.Barrier(num_arrivals=max(1, len(memory.whole)), num_barriers=buffers),
    }
    slots = (_SHARED_BYTES - buffers * 2 * PANEL**2) // ring.slot_bytes(tiling, len(job.factors[1:]))
    slots = min(slots, _MOST_SLOTS)
    if multiplies:
        scratch["slots"] = ring.ring_types(tiling, slots, job.factors[0], job.factors[1:])
    paired = tiling.paired
    across = -(-job.shape[1] // tiling.columns)
    blocks = hopper.multiprocessors() * (1 if multiplies else _LIGHT_BLOCKS) // (1 + paired)
    blocks = min(blocks, len(job.spans.table) * across)
    inputs, structure = jax.tree.flatten(memory[:_INPUTS])
    outputs = [*memory.results[reused is not None :], *memory.sums, *memory.lines, *memory.rounded]

    def kernel(*refs: Ref, buffers: Any, loaded: Ref, **rest: Any) -> None:
        given, made = jax.tree.unflatten(structure, refs[: len(inputs)]), iter(refs[len(inputs) :])
        results = [] if reused is None else [given[3][reused]]
        results += [next(made) for _ in memory.results[len(results) :]]
        if job.stacks:
            results[:1] = [results[0] if job.weaves else results[0].at[:, i] for i in (0, 1)]
        own = Memory._make([*given, results, *([next(made) for _ in part] for part in memory[_INPUTS + 1 :])])
        loop = None
        if multiplies:
            pairs = zip(job.factors, own.factors, strict=True)
            left, *right = (f._replace(array=x.at[f.part] if f.part else x) for f, x in pairs)
            loop = ring.Loop(tiling, slots, rest["slots"], left, right, own.busy)
        run(Block(job, own, names, loop, buffers, count, loaded, blocks, across), epilogue)

    call = kernel_call(
        kernel,
        out_type=outputs,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        cluster=(2,) * paired,
        cluster_names=(PAIR,) * paired,
        num_threads=3 if multiplies else 1,
        thread_name="warpgroup",
        kernel_name=job.name,
        interpret=hopper.INTERPRET,
        compiler_params=mg.CompilerParams(
            approx_math=not job.exact_math,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            lowering_semantics=mg.LoweringSemantics.Lane,
        ),
    )
    if reused is None:
        made = list(call(*inputs))
    else:
        at = len(jax.tree.leaves(memory[:3])) + reused
        made = in_place(lambda ref: call(*inputs[:at], ref, *inputs[at + 1 :]), inputs[at])
    return jax.tree.unflatten(jax.tree.structure(memory[_INPUTS:]), made)
