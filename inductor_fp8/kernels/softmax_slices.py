"""The device function of softmax, log-softmax and their gradients, over the middle dim of [outer, reduced, inner].

A tile is [OUTER, REDUCED, INNER]. A program holds STEPS of them along the slice, a *span*, so that a length that is no
power of two wastes few lanes. The phases are:

    whole      the slice fits in a span, and is read once
    peers      each of PIECES programs holds a span of the slice, and they exchange summaries. It is read once
    looped     one program reads the slice twice, the second time from its end, which is still in the L2
    either     whole or looped, for a length that is only known when the kernel runs
    summarise  each of PIECES programs leaves a summary of its piece in `partials`,
    finish     and a second launch combines them and reads the piece again

A `job` is (the slices' indices from `_locate`, the tensors that the callbacks take).
"""

import triton
import triton.language as tl

from .intrinsics import take_turn
from .peers import post, wait_for
from .softmax_math import accumulate, combine, empty_summary, only_where, result_of, summarise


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
        outer, inner = tile // across * OUTER + tl.arange(0, OUTER), tile % across * INNER + tl.arange(0, INNER)
        if OUTER > 1:  # after the contiguous dim, Triton deals threads along the first dims, and the outer is furthest
            outer, inner = outer[None, None, :], inner[:, None, None]
        else:
            outer, inner = outer[:, None, None], inner[None, None, :]
        is_slice = tl.full((1, 1, 1), True, tl.int1)
        if OUTER > 1:
            is_slice &= outer < sizes[0]
        if INNER > 1:
            is_slice &= inner < sizes[2]
    return outer, lanes[None, :, None], inner, is_slice, sizes[1]


@triton.jit
def _read(
    job: tl.tuple, load: tl.constexpr, start: tl.tensor, STEPS: tl.constexpr, FULL: tl.constexpr, POLICY: tl.constexpr
) -> tl.tuple:
    """The span from `start`, whose first FULL tiles lie within the slice and so need no mask."""
    outer, lanes, inner, is_slice, length = job[0]
    tiles: tl.tuple = ()
    for step in tl.static_range(STEPS):
        reduced = start + lanes + step * lanes.shape[1]  # the constant last, so that it folds into the load
        if step < FULL:
            tiles += (load(outer, reduced, inner, is_slice, job[1], POLICY),)
        else:
            operands = load(outer, reduced, inner, is_slice & (reduced < length), job[1], POLICY)
            # The program id is 0. A thread has only seven predicates: to reuse the load's, ptxas would wait for it.
            tiles += (only_where(reduced < length + tl.program_id(1), operands),)
    return tiles


@triton.jit
def _write(
    job: tl.tuple,
    store: tl.constexpr,
    start: tl.tensor,
    tiles: tl.tuple,
    summary: tl.tuple,
    MATH: tl.tuple,
    FULL: tl.constexpr,
    POLICY: tl.constexpr,
    first: tl.tensor = None,
) -> None:
    """Positions before `first` are left out."""
    outer, lanes, inner, is_slice, length = job[0]
    for step in tl.static_range(len(tiles)):
        reduced = start + tl.arange(0, lanes.shape[1])[None, :, None] + step * lanes.shape[1]
        mask = is_slice if step < FULL else is_slice & (reduced < length)
        if first is not None:  # the program id is 0, as in `_read`, and its factor keeps the stores wide
            mask &= lanes >= (first - start).to(tl.int32) + 8 * tl.program_id(1) - step * lanes.shape[1]
        store(result_of(tiles[step], summary, MATH), outer, reduced, inner, mask, job[1], POLICY)


@triton.jit
def _in_one_read(
    job: tl.tuple, store: tl.constexpr, load: tl.constexpr, MATH: tl.tuple, STEPS: tl.constexpr, FULL: tl.constexpr
) -> None:
    start = tl.zeros((), job[0][0].dtype)
    tiles = _read(job, load, start, STEPS, FULL, "")
    _write(job, store, start, tiles, summarise(tiles, MATH), MATH, FULL, "")


@triton.jit
def _own_partials(partials: tl.tensor, piece: tl.tensor, PIECES: tl.constexpr, INNER: tl.constexpr) -> tl.tuple:
    """Where a piece's peaks and totals go. `partials` is [2, PIECES, INNER]."""
    peaks = partials + piece * INNER + tl.arange(0, INNER)[None, None, :]
    return peaks, peaks + PIECES * INNER


@triton.jit
def _combine_partials(words: tl.tuple, exists: tl.tensor, MATH: tl.tuple, COMPUTE: tl.constexpr) -> tl.tuple:
    peaks = tl.where(exists, words[0].to(COMPUTE, bitcast=True), float("-inf"))
    peak, total = combine(peaks, tl.where(exists, words[1].to(COMPUTE, bitcast=True), 0), MATH)
    if peak.shape[2] == 1:  # scalars have no layout
        peak, total = tl.max(peak), tl.sum(total)
    return peak, total


@triton.jit
def _post_span(
    job: tl.tuple,
    load: tl.constexpr,
    partials: tl.tensor,
    piece: tl.tensor,
    MATH: tl.tuple,
    STEPS: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """The last span overlaps the one before it, so that no load needs a mask."""
    _, lanes, inner, _, length = job[0]
    REDUCED: tl.constexpr = lanes.shape[1]
    start = tl.minimum(piece * STEPS * REDUCED, length - STEPS * REDUCED)
    tiles = _read(job, load, start, STEPS, STEPS, "")
    own: tl.tuple = ()
    for step in tl.static_range(STEPS):
        own += (only_where(lanes >= (piece * STEPS * REDUCED - start).to(tl.int32) - step * REDUCED, tiles[step]),)
    post(_own_partials(partials, piece, PIECES, inner.shape[2]), summarise(own, MATH))
    return start, own


@triton.jit
def _with_peers(
    job: tl.tuple,
    store: tl.constexpr,
    load: tl.constexpr,
    sharing: tl.tuple,
    MATH: tl.tuple,
    COMPUTE: tl.constexpr,
    STEPS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    partials, piece, everyone, exists = sharing
    start, tiles = _post_span(job, load, partials, piece, MATH, STEPS, PIECES)
    first = piece * STEPS * job[0][1].shape[1]
    words, arrived = wait_for(everyone, exists)
    if arrived:
        _write(job, store, start, tiles, _combine_partials(words, exists, MATH, COMPUTE), MATH, STEPS, "", first)
    else:
        while not arrived:
            for count in range(1, PIECES):
                _post_span(job, load, partials, (piece + count) % PIECES, MATH, STEPS, PIECES)
            words, arrived = wait_for(everyone, exists)
        summary = _combine_partials(words, exists, MATH, COMPUTE)
        for step in range(STEPS):  # read again, so that the tiles need no registers meanwhile
            later = start + step * job[0][1].shape[1]
            _write(job, store, later, _read(job, load, later, 1, 1, ""), summary, MATH, 1, "", first)


@triton.jit
def _in_two_reads(
    job: tl.tuple,
    store: tl.constexpr,
    load: tl.constexpr,
    sharing: tl.tuple,
    MATH: tl.tuple,
    COMPUTE: tl.constexpr,
    STEPS: tl.constexpr,
    PIECES: tl.constexpr,
    PHASE: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    outer, lanes, inner, _, length = job[0]
    SPAN: tl.constexpr = STEPS * lanes.shape[1]
    piece, full_spans = sharing[1], length // SPAN
    each = tl.cdiv(tl.cdiv(length, SPAN), PIECES)
    first, last = piece * each, tl.minimum((piece + 1) * each, full_spans)
    tail = piece * 0 + full_spans * SPAN
    has_tail = (tail < length) & (full_spans // each == piece)
    if PHASE == "finish":
        words = tl.load(sharing[2][0], sharing[3]), tl.load(sharing[2][1], sharing[3])
        summary = _combine_partials(words, sharing[3], MATH, COMPUTE)
    else:
        running = empty_summary(tl.zeros((outer + lanes + inner).shape, COMPUTE))
        for span in range(first, last):
            running = accumulate(running, _read(job, load, span * SPAN, STEPS, STEPS, ""), MATH)
        if has_tail:
            running = accumulate(running, _read(job, load, tail, STEPS, 0, ""), MATH)
        summary = combine(running[0], running[1], MATH)
    if PHASE == "summarise":
        post(_own_partials(sharing[0], piece, PIECES, inner.shape[2]), summary)
    else:
        # Neither what is read again nor what is written should push the rest of the slice out of the L2. But
        # unaligned columns share sectors with a neighbouring program, for which those must stay.
        POLICY: tl.constexpr = "" if PHASE == "finish" and UNIT == 1 and inner.shape[2] > 16 else "evict_first"
        if has_tail:
            _write(job, store, tail, _read(job, load, tail, STEPS, 0, POLICY), summary, MATH, 0, POLICY)
        for done in range(last - first):
            start = (last - 1 - done) * SPAN
            tiles = _read(job, load, start, STEPS, STEPS, POLICY)
            _write(job, store, start, tiles, summary, MATH, STEPS, POLICY)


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
    UNIT: tl.constexpr,
    OVERLAPS: tl.constexpr,
    PHASE: tl.constexpr,
    OUTER: tl.constexpr,
    REDUCED: tl.constexpr,
    INNER: tl.constexpr,
    STEPS: tl.constexpr,
    PIECES: tl.constexpr,
    IS_ACROSS: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """`load(outer, reduced, inner, mask, tensors, eviction_policy)` gives a tile's operands, and
    `store(result, outer, reduced, inner, mask, tensors, eviction_policy)` takes its result. UNIT is the widest vector
    that they can move, and OVERLAPS says that the launch is a programmatic dependent one. ROOM is at least PIECES."""
    take_turn(OVERLAPS)
    # The second launch runs backwards, and so starts on what the first left in the L2.
    program = tl.num_programs(0) - 1 - tl.program_id(0) if PHASE == "finish" else tl.program_id(0)
    if PHASE == "summarise" or PHASE == "finish":  # neighbouring columns share sectors, and so run together
        tiles = tl.num_programs(0) // PIECES
        tile, piece = (program % tiles).to(INDEX), (program // tiles).to(INDEX)
    else:
        tile, piece = (program // PIECES).to(INDEX), (program % PIECES).to(INDEX)
    job = (_locate(tile, sizes, (OUTER, REDUCED, INNER), IS_ACROSS), tensors)
    # (partials, this program's piece, where all pieces' summaries are, which of those exist)
    if PIECES > 1:
        # The summaries are read in vectors like a tile's, or Triton would move the tiles to their layout. The program
        # id is 0, and hides any wider alignment.
        partials += tile.to(tl.int64) * (2 * PIECES * INNER) + tl.program_id(1) * UNIT
        pieces = tl.arange(0, ROOM)[None, :, None]
        sharing: tl.tuple = (partials, piece, _own_partials(partials, pieces, PIECES, INNER), pieces < PIECES)
    else:
        sharing = (piece, piece)  # only the piece is used
    if PHASE == "whole":
        _in_one_read(job, store, load, MATH, STEPS, STEPS - 1)
    elif PHASE == "peers":
        _with_peers(job, store, load, sharing, MATH, COMPUTE, STEPS, PIECES)
    elif PHASE == "either" and sizes[1] <= STEPS * REDUCED:
        _in_one_read(job, store, load, MATH, STEPS, 0)
    else:
        _in_two_reads(job, store, load, sharing, MATH, COMPUTE, STEPS, PIECES, PHASE, UNIT)
