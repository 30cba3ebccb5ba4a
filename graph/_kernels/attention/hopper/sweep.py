"""What the forward and the backward kernels share: holding some rows, and streaming blocks past them.

A thread block holds a few rows of the scores, with their part of some operands (the queries, say), and visits
the blocks of columns in its itinerary. The copy engine brings each block's part of the other operands (the
keys and values) into a ring of slots in shared memory, a few steps ahead.

There is no warpgroup just for copies. Several thread blocks fit on a multiprocessor instead, so that one
multiplies while another exponentiates, starts or ends.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...._compat import INTERPRETS_REGISTER_OPERANDS
from ...mosaic.registers import Ref, RefUnion, column_sums, cut_off, in_place, kernel_call, mg, pl, when
from ...terms import FLOAT
from ..joint import Part

# Operands are cut into panels of this many features: the 128 bytes that the matrix units read as one row.
PANEL = 64
# Enough thread blocks to fill the GPU several times.
_WAVES = 1024
# A multiprocessor's shared memory. A thread block's buffers take whole pages, and the driver one more.
_SHARED_BYTES, _PAGE = 228 * 1024, 1024
# Where a result goes: into a new array, or a part of one that is new or holds other results already.
Target = jax.ShapeDtypeStruct | Part


class Tiling(NamedTuple):
    rows: int  # For each warpgroup.
    columns: int
    stages: int  # Slots in the ring.
    warpgroups: int = 1

    @property
    def held(self) -> int:
        return self.rows * self.warpgroups


class Place(NamedTuple):
    """Where a step is in the scores."""

    batch: Array
    head: Array  # Of the queries.
    row: Array  # The first one.
    column: Array


class Strip(NamedTuple):
    """Some lines of a [batch or 1, heads or 1, lines, queries] array, which are copied in for each step."""

    array: Array
    lines: int
    by_key: int = 0  # How many keys a line stands for, if the lines follow the keys.


class Block(NamedTuple):
    place: Place
    is_open: bool
    held: list[list[Ref]]  # The panels of each operand.
    streamed: list[list[Ref]]
    strips: dict[Any, Ref]


class Sweep(NamedTuple):
    """What a kernel's body works with, in one warpgroup."""

    place: Place
    held: list[list[Ref]]
    direct: dict[Any, Ref]  # In global memory, as are the side results.
    side_results: list[Ref]
    visit: Callable[..., Any]  # `visit(step, carry, unless=None)` folds `step(block, carry)` over the blocks.
    store: Callable[[Sequence[Sequence[Array]]], None]  # Takes the panels of each result.
    operand: Callable[[Array], Any]  # Makes a tile the left operand of a product.


class Job(NamedTuple):
    """The operands are [batch, length, heads, size]. Each result has the size of, and reuses, a held one."""

    name: str
    tiling: Tiling
    transposed: bool  # The rows are keys.
    held: Sequence[Array | Part]
    streamed: Sequence[Array | Part]
    results: Sequence[Target]  # Any parts among them are of one array.
    side_results: Sequence[jax.ShapeDtypeStruct] = ()  # Small arrays, which the body writes itself.
    direct: Mapping[Any, Array] = {}  # And those that it reads.
    summed: bool = False  # Each result is also summed along its length, as it leaves.
    strips: Mapping[Any, Strip] = {}
    itinerary: Any = None  # See `blocks.itinerary`.
    exact_math: bool = False
    reduction_bytes: int = 0  # Of shared memory, for sums across warps.
    interpret: Any = None


def panels(size: int) -> int:
    return -(-size // PANEL)


def own(ref: Ref, batch: Array, head: Array) -> Ref:
    """One head's part of an array that may be shared by the examples or the heads."""
    return ref.at[batch if ref.shape[0] > 1 else 0, head if ref.shape[1] > 1 else 0]


def accumulators(body: Callable[..., Any], *shapes: tuple[int, ...]) -> Any:
    """`body(*refs)` with accumulators that start at zero."""
    return pl.run_scoped(body, *(mg.ACC(shape, FLOAT) for shape in shapes))


def multiply_across(accumulator: Ref, rows: Sequence[Any], columns: Sequence[Ref]) -> None:
    """Start the product of two operands over their features."""
    for left, right in zip(rows, columns, strict=True):
        mg.wgmma(accumulator, left, right.transpose((1, 0)))


def resident_blocks(job: Job) -> int:
    """How many of its thread blocks a multiprocessor's shared memory holds at once."""
    tiling = job.tiling
    lengths = ((job.held, tiling.held), (job.streamed, tiling.stages * tiling.columns))
    buffers = [n * panels(x.shape[3]) * PANEL * x.dtype.itemsize for xs, n in lengths for x in xs]
    buffers += [math.prod(x.shape) * x.dtype.itemsize for x in _scratch(job).strips]
    pages = sum(-(-size // _PAGE) for size in (*buffers, job.reduction_bytes))
    barriers = tiling.warpgroups + 2 * tiling.stages
    return _SHARED_BYTES // ((pages + 1) * _PAGE + 8 * barriers)


def launch(job: Job, body: Callable[[Sweep], None]) -> list[Array]:
    """The results, a part's being its whole array; the side results; and any [batch, 1, heads, size] sums."""
    held, streamed = ([x.array if isinstance(x, Part) else x for x in xs] for xs in (job.held, job.streamed))
    strips = [strip.array for strip in job.strips.values()]
    inputs = (held, streamed, [job.itinerary], strips, job.direct.values())
    joint = [x.array for x in job.results if isinstance(x, Part)][:1]
    summed = [x.shape for x in job.results] if job.summed else []
    shares = [
        jax.ShapeDtypeStruct((batch, _tiles(job) * job.tiling.warpgroups, heads, panels(size) * PANEL), FLOAT)
        for batch, _, heads, size in summed
    ]
    types = [*joint, *(x for x in job.results if not isinstance(x, Part)), *job.side_results, *shares]
    count, unsummed = len(job.results), len(job.results) + len(job.side_results)

    def each_result(outputs: Sequence[Any]) -> list[Any]:
        rest = iter(outputs[len(joint) :])
        return [*(outputs[0] if isinstance(x, Part) else next(rest) for x in job.results), *rest]

    def kernel(*refs: Ref, **scratch: Any) -> None:
        rest = iter(refs)
        given, outputs = [[next(rest) for _ in group] for group in inputs], each_result(list(rest))
        memory = _Memory._make([*given, outputs[:count], outputs[count:unsummed], outputs[unsummed:]])
        body(_sweep(job, memory, _Scratch(**scratch)))

    def run(*begun: Ref) -> list[Array]:
        call = _kernel(job, kernel, types[len(begun) :])
        return list(call(*(x for group in inputs for x in group), *begun))

    is_new = all(isinstance(x, jax.ShapeDtypeStruct) for x in joint)
    made = each_result(run() if is_new else in_place(run, *joint))
    sums = (
        x.sum(1, keepdims=True)[..., : shape[3]] for x, shape in zip(made[unsummed:], summed, strict=True)
    )
    return [*made[:unsummed], *sums]


def _tiles(job: Job) -> int:
    """How many thread blocks share the rows of one head."""
    return -(-job.held[0].shape[1] // job.tiling.held)


def _kernel(job: Job, body: Callable[..., None], types: Sequence[Any]) -> Any:
    tiling, (batch, _, heads, _) = job.tiling, job.held[0].shape
    return kernel_call(
        body,
        out_type=types,
        scratch_types=_scratch(job)._asdict(),
        grid=(batch * heads * _tiles(job),),
        grid_names=("block",),
        num_threads=tiling.warpgroups,
        thread_name="warpgroup",
        kernel_name=job.name,
        interpret=job.interpret,
        compiler_params=mg.CompilerParams(
            approx_math=not job.exact_math,
            unsafe_no_auto_barriers=True,  # A slot is refilled only once its `emptied` barrier says so.
            reduction_scratch_bytes=job.reduction_bytes,
            lowering_semantics=mg.LoweringSemantics.Lane,
        ),
    )


class _Memory(NamedTuple):
    """A job's arrays, in global memory."""

    held: list[Ref]
    streamed: list[Ref]
    itineraries: list[Ref]
    strips: list[Ref]
    direct: list[Ref]
    results: list[Ref]
    side_results: list[Ref]
    sums: list[Ref]  # Each warpgroup's share.


class _Scratch(NamedTuple):
    """A thread block's shared memory."""

    held: Any
    streamed: Any
    strips: Any
    arrived: Any  # A barrier for each warpgroup's held operands.
    filled: Any  # A barrier for each slot, which the copy engine arrives on,
    emptied: Any  # and one that its readers arrive on.
    operand: Any  # Only for an interpreter that cannot multiply registers.


def _scratch(job: Job) -> _Scratch:
    tiling = job.tiling

    def buffers(x: Array | Part, count: int, length: int) -> list[Any]:
        # The matrix units want tiles of 8 rows, but Mosaic copies into tiles only from a length that they
        # divide. One panel's tiles lie in memory just as its rows do, so copies use a view without tiles.
        swizzle, shape = mg.SwizzleTransform(2 * PANEL), (count, length, PANEL)
        tiled = mg.SMEM(shape, x.dtype, transforms=(mg.TilingTransform((8, PANEL)), swizzle))
        views = RefUnion(mg.SMEM(shape, x.dtype, transforms=(swizzle,)), tiled)
        return [tiled if job.interpret else views] * panels(x.shape[3])  # The interpreter has no layouts.

    queries = tiling.columns if job.transposed else tiling.held
    held = [buffers(x, tiling.warpgroups, tiling.rows) for x in job.held]
    streamed = [buffers(x, tiling.stages, tiling.columns) for x in job.streamed]
    strips = [mg.SMEM((tiling.stages, s.lines, queries), s.array.dtype) for s in job.strips.values()]
    return _Scratch(
        held,
        streamed,
        strips,
        mg.Barrier(num_arrivals=sum(map(len, held)), num_barriers=tiling.warpgroups),
        mg.Barrier(num_arrivals=sum(map(len, streamed)) + len(strips), num_barriers=tiling.stages),
        mg.Barrier(num_arrivals=tiling.warpgroups, num_barriers=tiling.stages),
        [mg.SMEM((tiling.warpgroups, tiling.rows, tiling.columns), job.held[0].dtype)]
        * bool(job.interpret and not INTERPRETS_REGISTER_OPERANDS),
    )


def _share(job: Job) -> tuple[Array, Array, Array]:
    """The example, head and row of blocks of this thread block.

    Under a causal mask the last queries and the first keys have the most to do, so they start first. Only a
    few heads are in hand at a time, so that what they stream stays in the cache.
    """
    (batch, _, heads, _), rows = job.held[0].shape, _tiles(job)
    most = max(1, _WAVES // rows)
    span = next(n for n in range(most, 0, -1) if batch * heads % n == 0)
    group, rest = _divmod(lax.axis_index("block"), span * rows)
    row, member = _divmod(rest, span)
    return *_divmod(group * span + member, heads), row if job.transposed else rows - 1 - row


def _divmod(x: Array, n: int) -> tuple[Array, Array]:
    """Unlike Python's, it spends nothing on negative numbers."""
    quotient = lax.div(x.astype("uint32"), jnp.uint32(n)).astype(x.dtype)
    return quotient, x - quotient * n


def _sweep(job: Job, memory: _Memory, scratch: _Scratch) -> Sweep:
    tiling, (batch, head, row_block) = job.tiling, _share(job)
    warpgroup = lax.axis_index("warpgroup") if tiling.warpgroups > 1 else 0
    first_row = row_block * tiling.held
    row = first_row + warpgroup * tiling.rows
    # A key head visits each block once for each of the query heads that share it.
    fewer, more = sorted((job.held[0].shape[2], job.streamed[0].shape[2]))
    repeats = more // fewer if job.transposed else 1
    itinerary = own(memory.itineraries[0], batch, head).at[row_block]
    open_steps, steps = itinerary[0] * repeats, itinerary[1] * repeats

    def views(buffers: Sequence[Any], index: Any, *, tiled: bool) -> list[Ref]:
        return [(buffer if job.interpret else buffer[tiled]).at[index] for buffer in buffers]

    def copies(
        x: Any, ref: Ref, start: Array, head: Array, buffers: Sequence[Any], index: Any
    ) -> list[tuple[Ref, Ref]]:
        """Beyond the array's ends, the copy engine reads zeros and writes nothing."""
        if isinstance(x, Part):
            head = x.start + head + (_divmod(head, x.run)[0] * (x.step - x.run) if x.run < x.heads else 0)
        zero = 0 * start  # Pallas would refuse a constant slice that overhangs.
        return [
            (ref.at[batch, pl.ds(start, view.shape[0]), head, pl.ds(zero + i * PANEL, PANEL)], view)
            for i, view in enumerate(views(buffers, index, tiled=False))
        ]

    def place_of(step: Array) -> Place:
        entry, member = _divmod(step, repeats)
        return Place(batch, head * repeats + member, row, itinerary[2 + entry] * tiling.columns)

    def fill(step: Array) -> None:
        place, (_, slot) = place_of(step), _divmod(step, tiling.stages)
        streamed_head = place.head if job.transposed else _divmod(head, more // fewer)[0]
        for x, ref, buffers in zip(job.streamed, memory.streamed, scratch.streamed, strict=True):
            for source, target in copies(x, ref, place.column, streamed_head, buffers, slot):
                mg.copy_gmem_to_smem(source, target, scratch.filled.at[slot])
        query, key = (place.column, first_row) if job.transposed else (first_row, place.column)
        for strip, ref, buffer in zip(job.strips.values(), memory.strips, scratch.strips, strict=True):
            line = _divmod(key, strip.by_key)[0] if strip.by_key else 0
            source = own(ref, batch, place.head).at[pl.ds(line, strip.lines), pl.ds(query, buffer.shape[2])]
            mg.copy_gmem_to_smem(source, buffer.at[slot], scratch.filled.at[slot])

    def release(slot: Array) -> None:
        if job.strips:  # Ordinary loads read these, and must be ordered before the copy engine's writes.
            mg.commit_smem()
        mg.barrier_arrive(scratch.emptied.at[slot])

    def refill(done: Array) -> None:
        mg.barrier_wait(scratch.emptied.at[_divmod(done, tiling.stages)[1]])
        fill(done + tiling.stages)

    def advance(work: Callable[[Block, Any], Any], is_open: bool, step: Array, carry: Any) -> Any:
        place, (_, slot) = place_of(step), _divmod(step, tiling.stages)
        mg.barrier_wait(scratch.filled.at[slot])
        streamed = [views(buffers, slot, tiled=True) for buffers in scratch.streamed]
        strips = {name: buffer.at[slot] for name, buffer in zip(job.strips, scratch.strips, strict=True)}
        # This adds zero. Without it the compiler keeps each address of a held operand in two registers.
        again = [views(buffers, warpgroup + (step >> 30), tiled=True) for buffers in scratch.held]
        carry = work(Block(place, is_open, again, streamed, strips), carry)
        has_successor = step + tiling.stages < steps
        when(has_successor)(lambda: release(slot))
        when(has_successor & (warpgroup == 0))(lambda: refill(step))
        return carry

    def visit(work: Callable[[Block, Any], Any], carry: Any, unless: Array | None = None) -> Any:
        middle, end = open_steps, steps
        if unless is not None:  # The first copies have started, and must land before the thread block ends.
            assert tiling.warpgroups == 1  # Two that disagreed would wait for each other.
            pl.loop(0, jnp.where(unless, ahead, 0))(lambda slot: mg.barrier_wait(scratch.filled.at[slot]))
            middle, end = jnp.where(unless, 0, middle), jnp.where(unless, 0, end)
        carry = lax.fori_loop(jnp.int32(0), middle, functools.partial(advance, work, True), carry)
        return lax.fori_loop(middle, end, functools.partial(advance, work, False), carry)

    def store(results: Sequence[Sequence[Array]]) -> None:
        # The held operands are no longer needed, so the results leave through their buffers.
        spare = iter([buffer for buffers in scratch.held for buffer in buffers])
        staged = [[next(spare) for _ in result] for result in results]
        if job.summed and (length := job.held[0].shape[1]) % tiling.held:
            results = [[cut_off(panel, 0, length - row, 0) for panel in result] for result in results]
        for result, buffers, ref in zip(results, staged, memory.results, strict=True):
            for panel, view in zip(result, views(buffers, warpgroup, tiled=True), strict=True):
                view[...] = panel.astype(ref.dtype)
        mg.commit_smem()
        for x, buffers, ref in zip(job.results, staged, memory.results, strict=True):
            for target, source in copies(x, ref, row, head, buffers, warpgroup):
                mg.copy_smem_to_gmem(source, target)
        for buffers, ref in zip(staged, memory.sums, strict=False):
            share = ref.at[batch, row_block * tiling.warpgroups + warpgroup, head]
            for i, view in enumerate(views(buffers, warpgroup, tiled=True)):
                share[pl.ds(i * PANEL, PANEL)] = column_sums(view)
        mg.wait_smem_to_gmem(0, wait_read_only=not job.interpret)

    def operand(tile: Array) -> Any:
        for buffer in scratch.operand:
            buffer[warpgroup] = tile
            mg.commit_smem()
            return buffer.at[warpgroup]
        return tile

    for x, ref, buffers in zip(job.held, memory.held, scratch.held, strict=True):
        for source, target in copies(x, ref, row, head, buffers, warpgroup):
            mg.copy_gmem_to_smem(source, target, scratch.arrived.at[warpgroup])
    ahead = jnp.minimum(steps, jnp.where(warpgroup == 0, tiling.stages, 0))
    pl.loop(0, ahead)(fill)
    mg.barrier_wait(scratch.arrived.at[warpgroup])
    held = [views(buffers, warpgroup, tiled=True) for buffers in scratch.held]
    direct = dict(zip(job.direct, memory.direct, strict=True))
    return Sweep(
        Place(batch, head, row, jnp.int32(0)), held, direct, memory.side_results, visit, store, operand
    )
