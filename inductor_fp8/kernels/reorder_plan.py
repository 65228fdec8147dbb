"""Plans and prepares the launch of the reorder kernel."""

import math
from collections.abc import Callable
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from ..device import Gpu
from ..formats import FLOAT_DTYPES, INTEGER_DTYPES
from ..layout import ceil_div, common_unit, fold, power_of_two
from ..reordering import Offsets, Reordering
from .indexing import index_dtype
from .launch import Call, Estimates, allocator
from .reorder import WAY_BITS, reorder_segments

_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
_WAYS = 1 << WAY_BITS
_MANY_PROGRAMS = 48  # for a multiprocessor, which holds up to 16 at once


class Short(NamedTuple):
    """Each segment of up to `longest` words is copied by `lanes` threads, with no search."""

    lanes: int
    longest: int
    run: int = 0
    """In place of the usual one, for the programs that search."""


def plan_short(words: int, segments: int, is_wide_broadcast: bool = False) -> Short | None:
    """Where the search's latency outweighs its wide stores: in a small batch, or a broadcast of 8-byte words."""
    each = ceil_div(words, max(1, segments))
    mean = power_of_two(each)
    if is_wide_broadcast and words >= 1 << 18 and 48 < each <= 4096:  # so fast that the searchers must be few
        lanes = min(128, power_of_two(ceil_div(each, 12)))
        return Short(lanes, 4 * mean, min(4096, max(512, power_of_two(words // 25_000))))
    if mean > 2048 or words > 3 << 19 or segments > 1 << 15:
        return None
    # Every thread looks its segment up, so a larger batch gives each more words.
    words_each = 4 if words < 1 << 19 else 8
    return Short(min(128, max(1, mean // words_each)), 4 * mean)


def _widest_word(values: Tensor, address: int) -> int:
    """In bytes. Rows start anywhere, so a word may not span two."""
    if values.dim() == 1 or values.stride(1) != 1:
        return values.itemsize
    return math.gcd(8, address, common_unit(values.shape[1], values.stride(0)) * values.itemsize)


def plan_runs(word_bytes: int, mean_segment_bytes: int) -> tuple[int, int]:
    """(words in a run, words copied at a time). Short segments fill a program's numbers by themselves."""
    return (1024 if word_bytes >= 4 and mean_segment_bytes < 1024 else 512) // word_bytes, 2048 // word_bytes


def plan_numbers(count: int, segments: int, is_broadcast: bool, gpu: Gpu) -> int:
    """For each program. It copies them one after another, so a small batch is spread over more programs."""
    # Short segments and broadcasts, which read little, need more to pay for the search.
    most = 15 if count > 8 * segments and not is_broadcast else _WAYS - 1
    return min(most, max(3, ceil_div(count, 10 * gpu.multiprocessors)))


def plan_call(values: Tensor, offsets: Offsets, plan: Reordering, gpu: Gpu, address: int, estimates: Estimates) -> Call:
    word, source_rows = _widest_word(values, address), values.shape[0]
    merged = word // values.itemsize
    row_words = math.prod(values.shape[1:]) // merged
    sizes, strides = fold((source_rows, row_words), (values.stride(0) // merged, values.stride(-1)))
    segments, words = plan.tables * plan.requests, plan.rows * row_words
    typical_words, typical_segments = estimates.typical(words), estimates.typical(segments)
    run, cols = plan_runs(word, typical_words * word // max(1, typical_segments))
    if short := plan_short(typical_words, typical_segments, plan.is_broadcast and word == 8):
        # Narrower searchers need fewer registers, so that more of the other programs fit beside them.
        run, cols = (short.run, cols // 2) if short.run else (run, cols)
    indices = (
        words,
        segments * _WAYS,
        source_rows * row_words,
        (plan.tables + 2) * (plan.table_stride + plan.requests),
    )
    most_segments = estimates.most(segments)
    steps = 0 if most_segments < _WAYS else ceil_div(min(35, most_segments.bit_length()), WAY_BITS)
    count = words // run + segments + 1
    numbers = plan_numbers(estimates.typical(count), typical_segments, plan.is_broadcast, gpu)
    # One warp: its search needs no barrier, and its loop no change of layout through shared memory.
    warps, lanes, longest, short_programs = 1, 0, 0, 0
    if short:
        warps, numbers, (lanes, longest, _) = 4, _WAYS - 1, short  # few programs, since most now end at once
        short_programs = ceil_div(segments + 1, 32 * warps // lanes)
    programs = ceil_div(count, numbers) + short_programs
    mingles = lanes > 0 and estimates.typical(programs) > _MANY_PROGRAMS * gpu.multiprocessors
    arguments = (
        *(size for table in offsets for size in ((1, 1) if table is None else (table.shape[0], table.stride(0)))),
        *(sizes[1:], strides, row_words, plan.tables, plan.requests, plan.table_stride, source_rows, plan.rows),
        *(steps, numbers, longest),
        *(plan.is_broadcast, _WORDS[word], index_dtype(2 * max(map(estimates.most, indices)))),
        *(gpu.can_overlap_launches, run, cols * warps, lanes, 32 * warps, mingles),
    )
    return Call(reorder_segments, programs, arguments, warps, gpu.can_overlap_launches)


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
