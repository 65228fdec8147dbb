"""The device function of softmax, log-softmax and their gradients, over the middle dim of [outer, reduced, inner].

A tile is [OUTER, REDUCED, INNER]. A program holds STEPS of them along the slice, a *span*, so that a length that is no
power of two wastes few lanes. The phases are:

    whole      the slice fits in a span, and is read once
    looped     one program reads the slice twice, the second time from its end, which is still in the L2
    peers      each program holds one tile of the slice, and they exchange summaries. It is read once
    summarise  each of PIECES programs leaves a summary of its piece in `partials`,
    finish     and a second launch combines them and reads the piece again
"""

import triton
import triton.language as tl

from .peers import post, wait_for
from .softmax_math import accumulate, combine, empty_summary, merge, only_where, result_of, summarise


@triton.jit
def _locate(tile: tl.tensor, sizes: tl.tuple, TILE: tl.tuple, IS_ACROSS: tl.constexpr) -> tl.tuple:
    """The indices of the `tile`-th group of slices, and which of them exist."""
    OUTER: tl.constexpr = TILE[0]
    INNER: tl.constexpr = TILE[2]
    lanes = tl.arange(0, TILE[1])
    if IS_ACROSS:
        # Told that no values are neighbours, Triton deals threads across rows, and reducing takes few shuffles.
        lanes = tl.multiple_of(tl.max_contiguous(lanes, 1), 1)
        outer = (tile * INNER + tl.arange(0, INNER)[None, None, :]) * OUTER + tl.arange(0, OUTER)[:, None, None]
        inner, is_slice = tl.zeros((1, 1, 1), tile.dtype), outer < sizes[0]
    else:
        across = (sizes[2] + INNER - 1) // INNER
        outer = tile // across * OUTER + tl.arange(0, OUTER)[:, None, None]
        inner = tile % across * INNER + tl.arange(0, INNER)[None, None, :]
        is_slice = tl.full((1, 1, 1), True, tl.int1)
        if OUTER > 1:
            is_slice &= outer < sizes[0]
        if INNER > 1:
            is_slice &= inner < sizes[2]
    return outer, lanes[None, :, None], inner, is_slice, sizes[1]


@triton.jit
def _read(
    where: tl.tuple,
    tensors: tl.tuple,
    load: tl.constexpr,
    start: tl.tensor,
    STEPS: tl.constexpr,
    FULL: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tuple:
    """The span from `start`, whose first FULL tiles lie within the slice."""
    outer, lanes, inner, is_slice, length = where
    tiles = ()
    for step in tl.static_range(STEPS):
        reduced = start + step * lanes.shape[1] + lanes
        if step < FULL:
            tiles += (load(outer, reduced, inner, is_slice, tensors, POLICY),)
        else:
            operands = load(outer, reduced, inner, is_slice & (reduced < length), tensors, POLICY)
            # The program id is 0. A thread has only seven predicates: to reuse the load's, ptxas would wait for it.
            tiles += (only_where(reduced < length + tl.program_id(1), operands),)
    return tiles


@triton.jit
def _write(
    where: tl.tuple,
    tensors: tl.tuple,
    store: tl.constexpr,
    start: tl.tensor,
    tiles: tl.tuple,
    summary: tl.tuple,
    FULL: tl.constexpr,
    MATH: tl.tuple,
) -> None:
    outer, lanes, inner, is_slice, length = where
    for step in tl.static_range(len(tiles)):
        reduced = start + step * lanes.shape[1] + tl.arange(0, lanes.shape[1])[None, :, None]
        mask = is_slice if step < FULL else is_slice & (reduced < length)
        store(result_of(tiles[step], summary, MATH), outer, reduced, inner, mask, tensors)


@triton.jit
def _in_one_read(
    where: tl.tuple,
    tensors: tl.tuple,
    load: tl.constexpr,
    store: tl.constexpr,
    start: tl.tensor,
    STEPS: tl.constexpr,
    FULL: tl.constexpr,
    MATH: tl.tuple,
) -> None:
    tiles = _read(where, tensors, load, start, STEPS, FULL, "")
    _write(where, tensors, store, start, tiles, summarise(tiles, MATH), FULL, MATH)


@triton.jit
def _pairs(partials: tl.tensor, pieces: tl.tensor, INNER: tl.constexpr) -> tl.tensor:
    return partials + (pieces * INNER + tl.arange(0, INNER)[None, None, :])[:, :, :, None] * 2 + tl.arange(0, 2)


@triton.jit
def _combine_partials(
    partials: tl.tensor, PIECES: tl.constexpr, REDUCED: tl.constexpr, INNER: tl.constexpr, MATH: tl.tuple
) -> tl.tuple:
    """They are read in the shape of a tile. Otherwise Triton would move the tiles to their layout."""
    running = empty_summary(tl.zeros((1, REDUCED, INNER), partials.dtype.element_ty))
    for first in tl.static_range(0, PIECES, REDUCED):
        pieces = first + tl.arange(0, REDUCED)[None, :, None]
        peaks = partials + pieces * INNER + tl.arange(0, INNER)[None, None, :]
        more = tl.load(peaks, pieces < PIECES, float("-inf")), tl.load(peaks + PIECES * INNER, pieces < PIECES, 0.0)
        running = merge(running, more, MATH)
    return combine(running[0], running[1], MATH)


@triton.jit
def softmax_slices(
    sizes: tl.tuple,
    tensors: tl.tuple,
    store: tl.constexpr,
    load: tl.constexpr,
    partials: tl.tensor,
    MATH: tl.tuple,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    PHASE: tl.constexpr,
    OUTER: tl.constexpr,
    REDUCED: tl.constexpr,
    INNER: tl.constexpr,
    STEPS: tl.constexpr,
    WARPS: tl.constexpr,
    PIECES: tl.constexpr,
    ROOM: tl.constexpr,
    UNIT: tl.constexpr,
    STAGES: tl.constexpr,
    POLICY: tl.constexpr,
    IS_ACROSS: tl.constexpr,
) -> None:
    """`load(outer, reduced, inner, mask, tensors, eviction_policy)` gives a tile's operands, and
    `store(result, outer, reduced, inner, mask, tensors)` takes its result."""
    SPAN: tl.constexpr = STEPS * REDUCED
    # The second launch runs backwards, and so starts on what the first left in the L2.
    program = tl.num_programs(0) - 1 - tl.program_id(0) if PHASE == "finish" else tl.program_id(0)
    tile, piece = (program // PIECES).to(INDEX), (program % PIECES).to(INDEX)
    where = _locate(tile, sizes, (OUTER, REDUCED, INNER), IS_ACROSS)
    if PIECES > 1:
        partials += tile.to(tl.int64) * (2 * PIECES * INNER)
        pieces = tl.arange(0, ROOM)[None, :, None]
    if PHASE == "whole":
        if STAGES == 1:
            _in_one_read(where, tensors, load, store, piece, STEPS, STEPS - 1, MATH)
        else:
            count = (sizes[0] + OUTER - 1) // OUTER * ((sizes[2] + INNER - 1) // INNER)
            for later in tl.range(tile, count, tl.num_programs(0), num_stages=STAGES):
                there = _locate(piece + later, sizes, (OUTER, REDUCED, INNER), IS_ACROSS)
                _in_one_read(there, tensors, load, store, piece, STEPS, STEPS - 1, MATH)
    elif PHASE == "peers":
        tiles = _read(where, tensors, load, piece * SPAN, STEPS, 0, "")
        peak, total = summarise(tiles, MATH)
        post(_pairs(partials, piece, INNER), tl.join(peak, total))
        boxes = _pairs(partials, tl.minimum(pieces, PIECES - 1), INNER)
        pairs, arrived = wait_for(boxes)
        while not arrived:
            pairs, arrived = wait_for(boxes)
        peaks, totals = tl.split(pairs.to(COMPUTE, bitcast=True))
        summary = combine(peaks, tl.where(pieces < PIECES, totals, 0), MATH)
        _write(where, tensors, store, piece * SPAN, tiles, summary, 0, MATH)
    elif PHASE == "either" and sizes[1] <= SPAN:
        _in_one_read(where, tensors, load, store, piece, STEPS, 0, MATH)
    else:
        spans, full_spans = (sizes[1] + SPAN - 1) // SPAN, sizes[1] // SPAN
        each = (spans + PIECES - 1) // PIECES
        first, last = piece * each, tl.minimum((piece + 1) * each, full_spans)
        has_tail, tail = (full_spans < spans) & (full_spans // each == piece), piece * 0 + full_spans * SPAN
        FIRST: tl.constexpr = "evict_last" if POLICY == 1 else ""
        SECOND: tl.constexpr = "evict_first" if POLICY > 0 else ""
        if PHASE == "finish":
            # The program id is 0. It keeps these loads from being wider than those of the tiles.
            summary = _combine_partials(partials + tl.program_id(1) * UNIT, PIECES, REDUCED, INNER, MATH)
        else:
            running = empty_summary(tl.zeros((OUTER, REDUCED, INNER), COMPUTE))
            for span in tl.range(first, last, num_stages=STAGES):
                running = accumulate(running, _read(where, tensors, load, span * SPAN, STEPS, STEPS, FIRST), MATH)
            if has_tail:
                running = accumulate(running, _read(where, tensors, load, tail, STEPS, 0, FIRST), MATH)
            summary = combine(running[0], running[1], MATH)
        if PHASE == "summarise":
            own = partials + piece * INNER + tl.arange(0, INNER)[None, None, :]
            tl.store(own, summary[0])
            tl.store(own + PIECES * INNER, summary[1])
        else:
            if has_tail:
                _write(
                    where, tensors, store, tail, _read(where, tensors, load, tail, STEPS, 0, SECOND), summary, 0, MATH
                )
            for done in tl.range(last - first, num_stages=STAGES):
                start = (last - 1 - done) * SPAN
                tiles = _read(where, tensors, load, start, STEPS, STEPS, SECOND)
                _write(where, tensors, store, start, tiles, summary, STEPS, MATH)
