"""The kernel behind all four reorder operators.

The output is cut into runs of RUN elements, and a run that spans several segments is counted once for each. Segment s
then starts at the number `start // RUN + s`, which only grows, so a search finds a number's segment. Every
program gets the same count of numbers, and so the same work however skewed the segments are, with no table built first.

In a batch of short segments the search would take longer than the copy. Further programs then take the segments as they
come, up to a length, and the searching ones are left with only the few that are longer.
"""

import triton
import triton.language as tl

from .indexing import offset_of
from .intrinsics import let_next_kernel_start, prefetch_to_l2, wait_for_previous_kernel

WAY_BITS = 5  # a warp's lanes

_WAY_BITS, _WAYS = tl.constexpr(WAY_BITS), tl.constexpr(1 << WAY_BITS)
_IN_FLIGHT = tl.constexpr(4)  # a thread's loads from a short segment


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
def _describe(
    parts: tl.tensor,
    batch: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    layout: tl.tuple,
    source_layout: tl.tuple,
    segment: tl.tensor,
    IS_BROADCAST: tl.constexpr,
) -> tl.tuple:
    """In words: each segment's start in the output, its start and length in the source, and its end in the output.

    Segment `tables * requests` is the rest of the output, which gets zeros.
    """
    batch_layout, _, requests, table_stride, rows, row_words = layout
    slots_layout, tables, source_rows = source_layout
    last, words = tables * requests, rows * row_words
    start = tl.where(segment > last, words, tl.where(segment == 0, 0, _start_of(batch, target, layout, segment)))
    end = tl.where(segment >= last, words, _start_of(batch, target, layout, segment + 1))
    table, request = segment // requests, segment % requests
    first_ad = _look_up(batch, batch_layout, request, table_stride).to(segment.dtype)
    next_ad = _look_up(batch, batch_layout, request + 1, table_stride).to(segment.dtype)
    if IS_BROADCAST:
        slot, slots = tables * request + table, 1
    else:
        slots = next_ad - first_ad
        slot = tables * first_ad + table * slots
    begin = _look_up(source, slots_layout, slot, source_rows).to(segment.dtype) * row_words
    finish = _look_up(source, slots_layout, slot + slots, source_rows).to(segment.dtype) * row_words
    if parts is not None:
        begin = tl.maximum(begin, tl.load(parts + 2 * request).to(segment.dtype))
        finish = tl.minimum(finish, tl.load(parts + 2 * request + 2).to(segment.dtype))
    length = tl.where(segment >= last, 0, tl.maximum(finish - begin, 0))
    if parts is not None:
        begin += tl.load(parts + 2 * request + 1)
    return start, begin, length, end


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
    """By shuffles, if the program is one warp."""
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


@triton.jit
def _copy_short(
    source: tl.tuple,
    out: tl.tensor,
    segments: tl.tuple,
    lanes: tl.tensor,
    IS_BROADCAST: tl.constexpr,
    LANES: tl.constexpr,
    longest: tl.tensor,
) -> None:
    """A thread stays with one segment, which LANES of them share."""
    start, begin, length, end = segments
    span = tl.where(end - start <= longest, tl.maximum(end - start, 0), 0).to(tl.int32)
    length = tl.minimum(length, span).to(tl.int32)
    period = tl.maximum(length, 1).to(tl.uint32)
    phase, hop = lanes.to(tl.uint32) % period, LANES % period
    for first in range(0, tl.max(span, 0), LANES * _IN_FLIGHT):
        loaded: tl.tuple = ()
        for turn in tl.static_range(_IN_FLIGHT):
            word = first + LANES * turn + lanes
            exists = (word < span) & (length > 0) if IS_BROADCAST else word < length
            if IS_BROADCAST:  # as in `_reduce_lanes`
                word, phase = phase.to(tl.int32), tl.minimum(phase + hop, phase + hop - period)
            loaded += (tl.load(source[0] + offset_of(begin + word, source[1], source[2]), exists, other=0),)
        for turn in tl.static_range(_IN_FLIGHT):
            word = first + LANES * turn + lanes
            tl.store(out + start + word, loaded[turn], word < span)


@triton.jit(
    do_not_specialize=[
        "tables",
        "requests",
        "table_stride",
        "source_rows",
        "rows",
        "steps",
        "numbers",
        "longest",
        "batch_size",
        "source_size",
        "target_size",
    ]
)
def reorder_segments(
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
    longest: tl.tensor,
    IS_BROADCAST: tl.constexpr,
    WORD: tl.constexpr,
    INDEX: tl.constexpr,
    OVERLAPS: tl.constexpr,
    RUN: tl.constexpr,
    COLS: tl.constexpr,
    LANES: tl.constexpr,
    THREADS: tl.constexpr,
    MINGLES: tl.constexpr,
) -> None:
    """Unless LANES is 0, that many threads copy each segment of up to `longest` words.

    The searching programs come first. They mostly wait for loads, so in a grid of several waves MINGLES deals them
    among the first three quarters of it.
    """
    tables, requests, table_stride = tl.cast(tables, INDEX), tl.cast(requests, INDEX), tl.cast(table_stride, INDEX)
    rows, source_rows, steps = tl.cast(rows, INDEX), tl.cast(source_rows, INDEX), tl.cast(steps, tl.int32)
    row_words = tl.cast(row_words, INDEX)
    values, out = values.to(tl.pointer_type(WORD)), out.to(tl.pointer_type(WORD))
    number, last, words = tl.program_id(0).to(INDEX) * numbers, tables * requests, rows * row_words
    layout = ((batch_size, batch_stride), (target_size, target_stride), requests, table_stride, rows, row_words)
    source_layout = ((source_size, source_stride), tables, source_rows)

    if OVERLAPS:
        wait_for_previous_kernel()
        if LANES > 0:
            let_next_kernel_start()
    if LANES > 0:
        searchers = tl.num_programs(0) - tl.cdiv(last + 1, THREADS // LANES).to(tl.int32)
        spacing = tl.maximum(tl.num_programs(0) // 4 * 3 // searchers, 1) if MINGLES else 1
        searchers_before = tl.minimum(tl.cdiv(tl.program_id(0), spacing), searchers)
        number = searchers_before.to(INDEX) * numbers
        if (searchers_before == searchers) | (searchers_before * spacing != tl.program_id(0)):
            threads = tl.arange(0, THREADS)
            own = (tl.program_id(0) - searchers_before).to(INDEX) * (THREADS // LANES) + threads // LANES
            short = _describe(parts, batch, source, target, layout, source_layout, own, IS_BROADCAST)
            _copy_short((values, value_sizes, value_strides), out, short, threads % LANES, IS_BROADCAST, LANES, longest)
            return
    elif target is not None:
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
    segment = base + tl.arange(0, _WAYS)
    start, begin, length, end = _describe(parts, batch, source, target, layout, source_layout, segment, IS_BROADCAST)
    if LANES > 0:  # noqa: SIM102
        if tl.max(end - start, 0) <= longest:
            return

    # Those numbers cover one stretch of the output.
    low = _position_of(number, segment, start, words, RUN)
    high = tl.minimum(_position_of(number + numbers, segment, start, words, RUN), low + numbers * RUN)
    if LANES > 0:
        is_long = end - start > longest
        low = tl.maximum(low, tl.min(tl.where(is_long, start, words), 0))
        high = tl.minimum(high, tl.max(tl.where(is_long, end, 0), 0))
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
    if OVERLAPS and LANES == 0:  # no sooner, or the next kernel's programs crowd onto those that finish first
        let_next_kernel_start()
    found = _take((start, begin, length, end), tl.arange(0, 2 * _WAYS) % _WAYS)
    edges = tl.where(tl.arange(0, 2 * _WAYS) < _WAYS, found[0], found[3])[:, None]
    position = edges // VECTOR * VECTOR + tl.arange(0, VECTOR)[None, :]
    mask = (position >= tl.maximum(found[0], low)[:, None]) & (position < tl.minimum(found[3], high)[:, None])
    mask &= edges % VECTOR != 0
    _copy((values, value_sizes, value_strides), out, found, edges // VECTOR * VECTOR, mask, IS_BROADCAST, VECTOR)
