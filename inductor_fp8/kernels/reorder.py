"""The kernel behind all four reorder operators.

The output is cut into runs of RUN elements, and a run that spans several segments is counted once for each. Segment s
then starts at the number `start // RUN + s`, which only grows, so a binary search finds a number's segment. Every
program gets the same count of numbers, and so the same work however skewed the segments are, with no table built first.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import FLOAT_DTYPES, INTEGER_DTYPES
from ..layout import ceil_div, fold, power_of_two
from ..reordering import Offsets, Reordering
from .indexing import offset_of
from .launch import Launch

_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
TUNE = {}


@triton.jit
def _look_up(table: tl.tensor, layout: tl.tuple, slot: tl.tensor, most: tl.tensor) -> tl.tensor:
    """`table[slot]`, or `slot` if there is no table. Both are clamped, since they come from data."""
    if table is not None:
        slot = tl.load(table + tl.minimum(tl.maximum(slot, 0), layout[0] - 1).to(tl.int64) * layout[1])
    return tl.minimum(tl.maximum(slot, 0), most)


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
    segment, start = tl.zeros((RUNS,), INDEX), tl.zeros((RUNS,), INDEX)
    for step in range(steps):
        later = tl.minimum(segment + (tl.cast(1, INDEX) << steps - 1 - step), last)
        first_ad = _look_up(batch, batch_layout, later % requests, table_stride).to(INDEX)
        later_start = (
            _look_up(target, target_layout, later // requests * table_stride + first_ad, rows).to(INDEX) * row_words
        )
        is_reached = later_start // RUN + later <= numbers
        segment, start = tl.where(is_reached, later, segment), tl.where(is_reached, later_start, start)

    table, request = segment // requests, segment % requests
    first_ad = _look_up(batch, batch_layout, request, table_stride).to(INDEX)
    next_ad = _look_up(batch, batch_layout, request + 1, table_stride).to(INDEX)
    end_slot = tl.where(request + 1 == requests, (table + 1) * table_stride, table * table_stride + next_ad)
    end = tl.where(segment == last, rows, _look_up(target, target_layout, end_slot, rows)).to(INDEX) * row_words
    if IS_BROADCAST:
        slot, slots = tables * request + table, 1
    else:
        slots = next_ad - first_ad
        slot = tables * first_ad + table * slots
    begin = _look_up(source, source_layout, slot, source_rows).to(INDEX) * row_words
    length = _look_up(source, source_layout, slot + slots, source_rows).to(INDEX) * row_words - begin
    length = tl.where(segment == last, 0, tl.maximum(length, 0))

    first = (numbers - segment) * RUN
    values, out = values.to(tl.pointer_type(WORD)), out.to(tl.pointer_type(WORD))
    for offset in tl.range(0, RUN, COLS):
        position = first[:, None] + offset + tl.arange(0, COLS)[None, :]
        within = position - start[:, None]
        is_inside = (within >= 0) & (position < end[:, None])
        if IS_BROADCAST:
            unsigned: tl.constexpr = tl.uint32 if INDEX == tl.int32 else tl.uint64
            within = (within.to(unsigned) % tl.maximum(length, 1).to(unsigned)[:, None]).to(INDEX)
        pointers = values + offset_of(begin[:, None] + within, value_sizes, value_strides)
        tl.store(out + position, tl.load(pointers, is_inside & (within < length[:, None]), other=0), is_inside)


def _widest_word(values: Tensor) -> int:
    """In bytes. Rows start anywhere, so a word may not span two."""
    if values.dim() == 1 or values.stride(1) != 1:
        return values.itemsize
    return math.gcd(8, values.data_ptr(), values.shape[1] * values.itemsize, values.stride(0) * values.itemsize)


def plan_runs(words: int, segments: int, word_bytes: int) -> tuple[int, int, int]:
    """(runs for a program, words in a run, words of each run at a time)."""
    if TUNE:
        return TUNE["f"](words, segments, word_bytes)
    tile = min(4096, 16384 // word_bytes)
    # Long runs need fewer searches, but each segment wastes one.
    run = min(max(power_of_two(max(1, words // segments // 16)), 8), 512)
    cols = min(run, 256)
    return tile // cols, run, cols


def prepare_reorder(values: Tensor, offsets: Offsets, plan: Reordering) -> Callable[[Tensor, Offsets], Tensor]:
    device, dtype, shape = values.device, values.dtype, (plan.rows, *values.shape[1:])
    word = _widest_word(values)
    row_words, merged = math.prod(shape[1:]) * values.itemsize // word, word // values.itemsize
    sizes, strides = fold((len(values), row_words), (values.stride(0) // merged, values.stride(-1)))
    segments, words = plan.tables * plan.requests, plan.rows * row_words
    runs, run, cols = plan_runs(words, segments, word)
    largest = max(words, len(values) * row_words, (plan.tables + 2) * max(plan.table_stride, plan.requests))
    arguments = (
        *(size for table in offsets for size in ((1, 1) if table is None else (len(table), table.stride(0)))),
        *(sizes[1:], strides, row_words, plan.tables, plan.requests, plan.table_stride, len(values), plan.rows),
        *(segments.bit_length(), plan.is_broadcast, _WORDS[word], tl.int32 if largest < 2**30 else tl.int64),
        *(runs, run, cols),
    )
    launch = Launch(_reorder, ceil_div(words // run + segments + 1, runs), arguments, device, num_warps=4)

    bits, is_exotic = INTEGER_DTYPES[values.itemsize], dtype not in (*FLOAT_DTYPES, *INTEGER_DTYPES.values())

    def reorder(values: Tensor, offsets: Offsets) -> Tensor:
        out = torch.empty(shape, dtype=dtype, device=device)
        # Triton knows fewer dtypes than torch, and fewer still on older GPUs.
        launch(values.view(bits) if is_exotic else values, *offsets, out.view(bits) if is_exotic else out)
        return out

    return reorder
