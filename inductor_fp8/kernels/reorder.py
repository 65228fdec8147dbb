"""The kernel behind all four reorder operators.

The output is cut into runs of RUN elements, and a run that spans several segments is counted once for each. Segment s
then starts at the number `start // RUN + s`, which only grows, so a search finds a number's segment. Every
program gets the same count of numbers, and so the same work however skewed the segments are, with no table built first.
"""

import math
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from ..device import Gpu
from ..formats import FLOAT_DTYPES, INTEGER_DTYPES
from ..layout import ceil_div, common_unit, fold
from ..reordering import Offsets, Reordering
from .indexing import index_dtype, offset_of
from .intrinsics import let_next_kernel_start, prefetch_to_l2, wait_for_previous_kernel
from .launch import Call, Estimates, allocator

_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
_WAY_BITS, _WAYS = tl.constexpr(5), tl.constexpr(32)  # a warp's lanes


@triton.jit
def _look_up(table: tl.tensor, layout: tl.tuple, slot: tl.tensor, most: tl.tensor) -> tl.tensor:
    """`table[slot]`, or `slot` if there is no table. Both are clamped, since they come from data."""
    if table is not None:
        slot = tl.load(table + tl.minimum(tl.maximum(slot, 0), layout[0] - 1).to(tl.int64) * layout[1])
    return tl.minimum(tl.maximum(slot, 0), most)


@triton.jit
def _first_slot(batch: tl.tensor, layout: tl.tuple, segment: tl.tensor) -> tl.tensor:
    """Of the output."""
    batch_layout, _, requests, table_stride, _, _ = layout
    first_ad = _look_up(batch, batch_layout, segment % requests, table_stride).to(segment.dtype)
    return segment // requests * table_stride + first_ad


@triton.jit
def _start_of(batch: tl.tensor, target: tl.tensor, layout: tl.tuple, segment: tl.tensor) -> tl.tensor:
    """In words of the output."""
    _, target_layout, _, _, rows, row_words = layout
    return _look_up(target, target_layout, _first_slot(batch, layout, segment), rows).to(segment.dtype) * row_words


@triton.jit
def _position_of(
    number: tl.tensor, segments: tl.tensor, starts: tl.tensor, words: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    """Where `number` starts in the output, given that it belongs to one of `segments`."""
    is_reached = starts // RUN + segments <= number
    run = number - tl.max(tl.where(is_reached, segments, 0), 0)
    return tl.maximum(tl.max(tl.where(is_reached, starts, 0), 0), tl.minimum(run, tl.cdiv(words, RUN)) * RUN)


@triton.jit
def _take(fields: tl.tuple, lanes: tl.tensor) -> tl.tuple:
    """By shuffles, within the program's one warp."""
    return [tl.gather(field, lanes, 0) for field in fields]


@triton.jit
def _reduce_lanes(lanes: tl.tensor, period: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`lanes % period`, for unsigned lanes under VECTOR, with no division: a subtraction too many wraps around."""
    period = tl.minimum(period, VECTOR)
    for bit in tl.static_range(3, -1, -1):
        if 1 << bit < VECTOR:
            lanes = tl.minimum(lanes, lanes - (period << bit))
    return lanes


@triton.jit
def _copy(
    source: tl.tuple,
    out: tl.tensor,
    segments: tl.tuple,
    vectors: tl.tensor,
    mask: tl.tensor,
    IS_BROADCAST: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Fill the output's `vectors`, which are [vectors, 1]. Words that the source lacks are zeros."""
    start, begin, length = segments[0][:, None], segments[1][:, None], segments[2][:, None]
    lanes, within = tl.arange(0, VECTOR)[None, :], vectors - start
    if IS_BROADCAST:
        UNSIGNED: tl.constexpr = tl.uint32 if within.dtype == tl.int32 else tl.uint64
        period = tl.maximum(length, 1).to(UNSIGNED)
        # One division for each vector. It may start up to VECTOR words before its segment.
        phase = (within.to(UNSIGNED) + tl.where(within < 0, period * tl.where(period < VECTOR, VECTOR, 1), 0)) % period
        word = phase + _reduce_lanes(lanes.to(UNSIGNED), period, VECTOR)
        word, exists = tl.minimum(word, word - period).to(within.dtype), length > 0
    else:
        word, exists = within + lanes, lanes < length - within
    if IS_BROADCAST or len(source[1]) > 0:
        pointers = source[0] + offset_of(begin + word, source[1], source[2])
    else:  # one address for each vector
        pointers = source[0] + (begin + within).to(tl.int64) * source[2][0] + lanes.to(tl.int64) * source[2][0]
    tl.store(out + vectors + lanes, tl.load(pointers, mask & exists, other=0), mask)


@triton.jit(
    do_not_specialize=[
        "tables",
        "requests",
        "table_stride",
        "source_rows",
        "rows",
        "steps",
        "numbers",
        "batch_size",
        "source_size",
        "target_size",
    ]
)
def _reorder(
    values: tl.tensor,
    parts: tl.tensor,
    batch: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    out: tl.tensor,
    batch_size: tl.tensor,
    batch_stride: tl.tensor,
    source_size: tl.tensor,
    source_stride: tl.tensor,
    target_size: tl.tensor,
    target_stride: tl.tensor,
    value_sizes: tl.tuple,
    value_strides: tl.tuple,
    row_words: tl.tensor,
    tables: tl.tensor,
    requests: tl.tensor,
    table_stride: tl.tensor,
    source_rows: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    numbers: tl.tensor,
    IS_BROADCAST: tl.constexpr,
    WORD: tl.constexpr,
    INDEX: tl.constexpr,
    OVERLAPS: tl.constexpr,
    RUN: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    tables, requests, table_stride = tl.cast(tables, INDEX), tl.cast(requests, INDEX), tl.cast(table_stride, INDEX)
    rows, source_rows, steps = tl.cast(rows, INDEX), tl.cast(source_rows, INDEX), tl.cast(steps, tl.int32)
    row_words = tl.cast(row_words, INDEX)
    batch_layout, source_layout, target_layout = (
        (batch_size, batch_stride),
        (source_size, source_stride),
        (target_size, target_stride),
    )
    number = tl.program_id(0).to(INDEX) * numbers
    # Segment `tables * requests` is the rest of the output, which gets zeros.
    last = tables * requests
    layout = (batch_layout, target_layout, requests, table_stride, rows, row_words)

    if OVERLAPS:
        wait_for_previous_kernel()
    if target is not None:
        # Together the programs fetch every segment's offset at once, so that the search finds them in the L2.
        share = tl.program_id(0).to(INDEX) * tl.cdiv(last, tl.num_programs(0)) + tl.arange(0, _WAYS)
        wanted = _first_slot(batch, layout, share)
        prefetch_to_l2(target + wanted.to(tl.int64) * target_stride, (share < last) & (wanted < target_size))

    # Each step of a search waits for two loads, so it is wide and not binary.
    base = last * 0
    for step in range(steps):
        later = base + ((tl.arange(0, _WAYS).to(INDEX) + 1) << _WAY_BITS * (steps - 1 - step))
        is_reached = (later <= last) & (_start_of(batch, target, layout, later) // RUN + later <= number)
        base = tl.max(tl.where(is_reached, later, base), 0)

    # Each lane looks up one of the segments from there on, which are all that this program's numbers can belong to.
    segment, words = base + tl.arange(0, _WAYS), rows * row_words
    start = tl.where(segment > last, words, tl.where(segment == 0, 0, _start_of(batch, target, layout, segment)))
    end = tl.where(segment >= last, words, _start_of(batch, target, layout, segment + 1))
    table, request = segment // requests, segment % requests
    first_ad = _look_up(batch, batch_layout, request, table_stride).to(INDEX)
    next_ad = _look_up(batch, batch_layout, request + 1, table_stride).to(INDEX)
    if IS_BROADCAST:
        slot, slots = tables * request + table, 1
    else:
        slots = next_ad - first_ad
        slot = tables * first_ad + table * slots
    begin = _look_up(source, source_layout, slot, source_rows).to(INDEX) * row_words
    finish = _look_up(source, source_layout, slot + slots, source_rows).to(INDEX) * row_words
    if parts is not None:
        begin = tl.maximum(begin, tl.load(parts + 2 * request).to(INDEX))
        finish = tl.minimum(finish, tl.load(parts + 2 * request + 2).to(INDEX))
    length = tl.where(segment >= last, 0, tl.maximum(finish - begin, 0))
    if parts is not None:
        begin += tl.load(parts + 2 * request + 1)

    # Those numbers cover one stretch of the output.
    low = _position_of(number, segment, start, words, RUN)
    high = tl.minimum(_position_of(number + numbers, segment, start, words, RUN), low + numbers * RUN)
    values, out = values.to(tl.pointer_type(WORD)), out.to(tl.pointer_type(WORD))
    # The source may start anywhere, but the output is stored in whole vectors, and only a segment's ends word by word.
    VECTOR: tl.constexpr = 128 // WORD.primitive_bitwidth
    for line in range(low // (8 * VECTOR), tl.cdiv(high, 8 * VECTOR), COLS // (8 * VECTOR)):
        vectors = (8 * line + tl.arange(0, COLS // VECTOR)) * VECTOR
        lane = tl.zeros(vectors.shape, tl.int32)
        for bit in tl.static_range(_WAY_BITS - 1, -1, -1):
            lane += tl.where(tl.gather(start, lane + (1 << bit), 0) <= vectors, 1 << bit, 0)
        found = _take((start, begin, length, end), lane)
        mask = (vectors >= tl.maximum(found[0], low)) & (vectors + VECTOR <= tl.minimum(found[3], high))
        _copy((values, value_sizes, value_strides), out, found, vectors[:, None], mask[:, None], IS_BROADCAST, VECTOR)
    if OVERLAPS:  # no sooner, or the next kernel's programs crowd onto the multiprocessors that finish first
        let_next_kernel_start()
    found = _take((start, begin, length, end), tl.arange(0, 2 * _WAYS) % _WAYS)
    edges = tl.where(tl.arange(0, 2 * _WAYS) < _WAYS, found[0], found[3])[:, None]
    position = edges // VECTOR * VECTOR + tl.arange(0, VECTOR)[None, :]
    mask = (position >= tl.maximum(found[0], low)[:, None]) & (position < tl.minimum(found[3], high)[:, None])
    mask &= edges % VECTOR != 0
    _copy((values, value_sizes, value_strides), out, found, edges // VECTOR * VECTOR, mask, IS_BROADCAST, VECTOR)


def _widest_word(values: Tensor, address: int) -> int:
    """In bytes. Rows start anywhere, so a word may not span two."""
    if values.dim() == 1 or values.stride(1) != 1:
        return values.itemsize
    return math.gcd(8, address, common_unit(values.shape[1], values.stride(0)) * values.itemsize)


def plan_runs(word_bytes: int, mean_segment_bytes: int) -> tuple[int, int]:
    """(words in a run, words copied at a time). Short segments fill a program's numbers by themselves."""
    return (1024 if word_bytes >= 4 and mean_segment_bytes < 1024 else 512) // word_bytes, 2048 // word_bytes


def plan_numbers(count: int, segments: int, gpu: Gpu) -> int:
    """For each program. It copies them one after another, so a small batch is spread over more programs."""
    most = 15 if count > 8 * segments else _WAYS.value - 1  # short segments need more to pay for the search
    return min(most, max(3, ceil_div(count, 10 * gpu.multiprocessors)))


def plan_call(values: Tensor, offsets: Offsets, plan: Reordering, gpu: Gpu, address: int, estimates: Estimates) -> Call:
    word, source_rows = _widest_word(values, address), values.shape[0]
    merged = word // values.itemsize
    row_words = math.prod(values.shape[1:]) // merged
    sizes, strides = fold((source_rows, row_words), (values.stride(0) // merged, values.stride(-1)))
    segments, words = plan.tables * plan.requests, plan.rows * row_words
    run, cols = plan_runs(word, estimates.typical(words) * word // max(1, estimates.typical(segments)))
    indices = (
        words,
        segments * _WAYS.value,
        source_rows * row_words,
        (plan.tables + 2) * (plan.table_stride + plan.requests),
    )
    most_segments = estimates.most(segments)
    steps = 0 if most_segments < _WAYS.value else ceil_div(min(35, most_segments.bit_length()), _WAY_BITS.value)
    count = words // run + segments + 1
    numbers = plan_numbers(estimates.typical(count), estimates.typical(segments), gpu)
    arguments = (
        *(size for table in offsets for size in ((1, 1) if table is None else (table.shape[0], table.stride(0)))),
        *(sizes[1:], strides, row_words, plan.tables, plan.requests, plan.table_stride, source_rows, plan.rows),
        *(steps, numbers),
        *(plan.is_broadcast, _WORDS[word], index_dtype(2 * max(map(estimates.most, indices)))),
        *(gpu.can_overlap_launches, run, cols),
    )
    programs = ceil_div(count, numbers)
    # One warp: its search needs no barrier, and its loop no change of layout through shared memory.
    return Call(_reorder, programs, arguments, 1, gpu.can_overlap_launches)


def prepare_reorder(values: Tensor, offsets: Offsets, plan: Reordering, gpu: Gpu) -> Callable[..., Tensor]:
    """The function takes `values` and `offsets`, and then a `parts.locate_parts` table if they lie in pieces."""
    device, dtype, shape = offsets.batch.device, values.dtype, (plan.rows, *values.shape[1:])
    launch = plan_call(values, offsets, plan, gpu, values.data_ptr(), Estimates()).on(device)
    bits, is_exotic = INTEGER_DTYPES[values.itemsize], dtype not in (*FLOAT_DTYPES, *INTEGER_DTYPES.values())
    new_out = allocator(shape, dtype, device)

    def reorder(values: Tensor, offsets: Offsets, parts: Tensor | None = None) -> Tensor:
        out = new_out()
        # Triton knows fewer dtypes than torch, and fewer still on older GPUs.
        launch(values.view(bits) if is_exotic else values, parts, *offsets, out.view(bits) if is_exotic else out)
        return out

    return reorder
