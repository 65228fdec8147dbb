"""The kernel behind all four reorder operators.

The output is cut into runs of RUN elements, and a run that spans several segments is counted once for each. Segment s
then starts at the number `start // RUN + s`, which only grows, so a search finds a number's segment. Every
program gets the same count of numbers, and so the same work however skewed the segments are, with no table built first.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import FLOAT_DTYPES, INTEGER_DTYPES
from ..layout import ceil_div, fold
from ..reordering import Offsets, Reordering
from .indexing import index_dtype, offset_of
from .launch import Launch

_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
_WAY_BITS, _WAYS = tl.constexpr(5), tl.constexpr(32)
_TILES = [(512, (16, 1024, 128)), (4096, (8, 1024, 256)), (math.inf, (1, 8192, 2048))]


@triton.jit
def _look_up(table: tl.tensor, layout: tl.tuple, slot: tl.tensor, most: tl.tensor) -> tl.tensor:
    """`table[slot]`, or `slot` if there is no table. Both are clamped, since they come from data."""
    if table is not None:
        slot = tl.load(table + tl.minimum(tl.maximum(slot, 0), layout[0] - 1).to(tl.int64) * layout[1])
    return tl.minimum(tl.maximum(slot, 0), most)


@triton.jit
def _start_of(batch: tl.tensor, target: tl.tensor, layout: tl.tuple, segment: tl.tensor) -> tl.tensor:
    """In words of the output."""
    batch_layout, target_layout, requests, table_stride, rows, row_words = layout
    first_ad = _look_up(batch, batch_layout, segment % requests, table_stride).to(segment.dtype)
    return (
        _look_up(target, target_layout, segment // requests * table_stride + first_ad, rows).to(segment.dtype)
        * row_words
    )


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
    """Fill the output's `vectors`, which are [vectors, runs, 1]: Triton deals threads out along dim 0 first.

    Words that the source lacks are zeros.
    """
    start, begin, length = segments
    lanes, within = tl.arange(0, VECTOR)[None, None, :], vectors - start
    if IS_BROADCAST:
        # One division for each vector. It may start up to VECTOR words before its segment.
        period = tl.maximum(length, 1)
        phase = within % period
        word = tl.where(phase < 0, phase + period, phase) + lanes % period
        word, exists = tl.where(word >= period, word - period, word), length > 0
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
        "batch_size",
        "source_size",
        "target_size",
    ]
)
def _reorder(
    values: tl.tensor,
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
    IS_BROADCAST: tl.constexpr,
    WORD: tl.constexpr,
    INDEX: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    batch_layout, source_layout, target_layout = (
        (batch_size, batch_stride),
        (source_size, source_stride),
        (target_size, target_stride),
    )
    numbers = tl.program_id(0).to(INDEX) * RUNS + tl.arange(0, RUNS)
    # Segment `tables * requests` is the rest of the output, which gets zeros.
    last = tables.to(INDEX) * requests
    layout = (batch_layout, target_layout, requests, table_stride, rows, row_words)

    # Each step of a search waits for two loads, so it is wide and not binary: first for the program's first number,
    # and then among the RUNS segments after that one, which are all that its other numbers can belong to.
    base = last * 0
    for step in range(steps):
        later = base + ((tl.arange(0, _WAYS).to(INDEX) + 1) << _WAY_BITS * (steps - 1 - step))
        is_reached = (later <= last) & (
            _start_of(batch, target, layout, later) // RUN + later <= tl.program_id(0).to(INDEX) * RUNS
        )
        base = tl.max(tl.where(is_reached, later, base), 0)
    later = base + 1 + tl.arange(0, RUNS)
    is_reached = (later <= last)[None, :] & (
        (_start_of(batch, target, layout, later) // RUN + later)[None, :] <= numbers[:, None]
    )
    segment = tl.max(tl.where(is_reached, later[None, :], base), 1)

    start = tl.where(segment == 0, 0, _start_of(batch, target, layout, segment))
    end = tl.where(segment == last, rows.to(INDEX) * row_words, _start_of(batch, target, layout, segment + 1))
    table, request = segment // requests, segment % requests
    first_ad = _look_up(batch, batch_layout, request, table_stride).to(INDEX)
    next_ad = _look_up(batch, batch_layout, request + 1, table_stride).to(INDEX)
    if IS_BROADCAST:
        slot, slots = tables * request + table, 1
    else:
        slots = next_ad - first_ad
        slot = tables * first_ad + table * slots
    begin = _look_up(source, source_layout, slot, source_rows).to(INDEX) * row_words
    length = _look_up(source, source_layout, slot + slots, source_rows).to(INDEX) * row_words - begin
    length = tl.where(segment == last, 0, tl.maximum(length, 0))

    values, out = values.to(tl.pointer_type(WORD)), out.to(tl.pointer_type(WORD))
    segments = (start[None, :, None], begin[None, :, None], length[None, :, None])
    # The source may start anywhere, but the output is stored in whole vectors, and only a segment's ends word by word.
    VECTOR: tl.constexpr = 128 // WORD.primitive_bitwidth
    first = ((numbers - segment) * RUN)[None, :, None]
    start, end = start[None, :, None], end[None, :, None]
    head, tail = tl.cdiv(start, VECTOR) * VECTOR, end // VECTOR * VECTOR
    # Each run starts at its own first cache line, so that short segments share steps wherever they lie in their runs.
    line, stop = tl.maximum(first, head // (8 * VECTOR) * (8 * VECTOR)), tl.minimum(first + RUN, tail)
    for step in tl.range(tl.cdiv(tl.max(stop - line), COLS)):
        vectors = line + step * COLS + VECTOR * tl.arange(0, COLS // VECTOR)[:, None, None]
        mask = (vectors >= head) & (vectors < stop)
        _copy((values, value_sizes, value_strides), out, segments, vectors, mask, IS_BROADCAST, VECTOR)
    ends = tl.where(tl.arange(0, 2)[:, None, None] == 0, head - VECTOR, tail)
    position = ends + tl.arange(0, VECTOR)[None, None, :]
    mask = (ends >= first) & (ends < first + RUN) & (position >= start) & (position < end)
    _copy((values, value_sizes, value_strides), out, segments, ends, mask, IS_BROADCAST, VECTOR)


def _widest_word(values: Tensor) -> int:
    """In bytes. Rows start anywhere, so a word may not span two."""
    if values.dim() == 1 or values.stride(1) != 1:
        return values.itemsize
    return math.gcd(8, values.data_ptr(), values.shape[1] * values.itemsize, values.stride(0) * values.itemsize)


def plan_runs(words: int, segments: int, word_bytes: int, is_broadcast: bool) -> tuple[int, int, int]:
    """(runs for a program, words in a run, words of each run at a time)."""
    # A search takes as long as several steps of copying, so short segments share one among many runs.
    mean_bytes = words * word_bytes // segments // (2 if is_broadcast else 1)  # a broadcast only writes DRAM
    runs, run_bytes, cols_bytes = next(tile for limit, tile in _TILES if mean_bytes < limit)
    return runs, run_bytes // word_bytes, cols_bytes // word_bytes


def prepare_reorder(values: Tensor, offsets: Offsets, plan: Reordering) -> Callable[[Tensor, Offsets], Tensor]:
    device, dtype, shape = values.device, values.dtype, (plan.rows, *values.shape[1:])
    word = _widest_word(values)
    row_words, merged = math.prod(shape[1:]) * values.itemsize // word, word // values.itemsize
    sizes, strides = fold((len(values), row_words), (values.stride(0) // merged, values.stride(-1)))
    segments, words = plan.tables * plan.requests, plan.rows * row_words
    runs, run, cols = plan_runs(words, segments, word, plan.is_broadcast)
    largest = max(
        words,
        segments * _WAYS.value,
        len(values) * row_words,
        (plan.tables + 2) * max(plan.table_stride, plan.requests),
    )
    arguments = (
        *(size for table in offsets for size in ((1, 1) if table is None else (len(table), table.stride(0)))),
        *(sizes[1:], strides, row_words, plan.tables, plan.requests, plan.table_stride, len(values), plan.rows),
        *(ceil_div(segments.bit_length(), _WAY_BITS.value), plan.is_broadcast, _WORDS[word], index_dtype(2 * largest)),
        *(runs, run, cols),
    )
    # One warp: its search needs no barrier, and its loop no change of layout through shared memory.
    launch = Launch(_reorder, ceil_div(words // run + segments + 1, runs), arguments, device, num_warps=1)

    bits, is_exotic = INTEGER_DTYPES[values.itemsize], dtype not in (*FLOAT_DTYPES, *INTEGER_DTYPES.values())

    def reorder(values: Tensor, offsets: Offsets) -> Tensor:
        out = torch.empty(shape, dtype=dtype, device=device)
        # Triton knows fewer dtypes than torch, and fewer still on older GPUs.
        launch(values.view(bits) if is_exotic else values, *offsets, out.view(bits) if is_exotic else out)
        return out

    return reorder
