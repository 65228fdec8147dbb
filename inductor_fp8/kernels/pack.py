"""The pack kernel, for both of FBGEMM's packed formats."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device import Gpu
from ..layout import ceil_div, common_unit, matrix_shape, power_of_two, row_layout
from ..packed_format import AMAX_OFFSET, Buckets, Hfp8, extra_skip, raises_tiny_amax
from . import packed_plan
from .indexing import index_dtype, offset_of
from .intrinsics import cast_to_fp8, take_turn
from .launch import Call, Estimates, allocator
from .peers import make_mailboxes, post, wait_for
from .quantize_math import largest_magnitude

_AMAX_OFFSET = tl.constexpr(AMAX_OFFSET)
_MOST_PIECES = tl.constexpr(packed_plan.MOST_PIECES)


@triton.jit
def _load(source: tl.tuple, first: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    """Zeros past each bucket's count. A mask that may end anywhere makes every load a scalar one, so the few values
    after the last whole unit are fetched apart."""
    starts, stride, counts = source[0], source[1], source[2]
    UNIT: tl.constexpr = source[3]
    IS_RAGGED: tl.constexpr = source[4]
    cols, whole = (first + tl.arange(0, COLS))[None, :], (counts // UNIT * UNIT)[:, None]
    values = tl.load(starts[:, None] + cols.to(tl.int64) * stride, cols < whole, other=0.0)
    if IS_RAGGED:
        last_cols = whole + tl.arange(0, UNIT)[None, :]
        last = tl.load(starts[:, None] + last_cols.to(tl.int64) * stride, last_cols < counts[:, None], other=0.0)
        repeated = last[:, None, :].broadcast_to(last.shape[0], COLS // UNIT, UNIT).reshape(last.shape[0], COLS)
        values = tl.where((cols >= whole) & (cols < whole + UNIT), repeated, values)
    return values


@triton.jit
def _amax_of_pieces(
    source: tl.tuple, first: tl.tensor, step: tl.tensor, size: tl.tensor, COLS: tl.constexpr
) -> tl.tensor:
    amax = tl.zeros(source[0].shape, tl.int32)
    for start in range(first * COLS, size, step * COLS):
        amax = tl.maximum(amax, largest_magnitude(_load(source, start, COLS), 1, False))
    return amax


@triton.jit
def _pack_piece(
    source: tl.tuple,
    target: tl.tuple,
    partials: tl.tensor,
    piece: tl.tensor,
    size: tl.tensor,
    least: tl.tensor,
    FORMAT: tl.tuple,
    COLS: tl.constexpr,
    PEERS: tl.constexpr,
    HAS_PARTIALS: tl.constexpr,
) -> None:
    starts, words, exists = target
    cols = piece * COLS + tl.arange(0, COLS)
    values = _load(source, piece * COLS, COLS)
    if HAS_PARTIALS:
        amax = tl.max(tl.load(partials + tl.arange(0, PEERS)), 0, keep_dims=True)
    else:
        amax = largest_magnitude(values, 1, False)
        if PEERS > 1:
            post((partials + piece,), (tl.max(amax, 0),))
            pieces = tl.arange(0, _MOST_PIECES)
            shared, arrived = wait_for((partials + pieces,), pieces < tl.cdiv(size, COLS))
            amax = (
                tl.max(shared[0], 0, keep_dims=True)
                if arrived
                else _amax_of_pieces(source, piece * 0, 1, size, COLS // 8)
            )
    amax = tl.maximum(amax.to(tl.float32, bitcast=True), least, tl.PropagateNan.ALL)
    multiplier = tl.div_rn(FORMAT[0], amax + _AMAX_OFFSET)
    # Nothing finite exceeds the limit by enough to round past it. The minimum is for NaN, which it replaces.
    scaled = tl.minimum(values.to(tl.float32) * (multiplier * FORMAT[1])[:, None], FORMAT[0] * FORMAT[1])
    if tl.min((multiplier == multiplier).to(tl.int32), 0) == 0:  # a NaN multiplier must not reach the padding
        scaled = tl.where(cols[None, :] < source[2][:, None], scaled, 0.0)
    codes = cast_to_fp8(scaled, FORMAT[2]).to(tl.uint8, bitcast=True)
    tl.store(starts[:, None] + cols[None, :], codes, exists[:, None] & (cols < size)[None, :])
    trailer = (starts + size).to(tl.pointer_type(tl.int32))
    tl.store(trailer, multiplier.to(tl.int32, bitcast=True), exists & (piece == 0))
    tl.store(trailer + 1, words, exists & (piece == 0))


@triton.jit(do_not_specialize=["count", "padding", "extra_skip", "raises_tiny_amax", "size_units"])
def _pack(
    x: tl.tensor,
    packed: tl.tensor,
    partials: tl.tensor,
    row_sizes: tl.tuple,
    row_strides: tl.tuple,
    col_stride: tl.tensor,
    count: tl.tensor,
    per_row: tl.tensor,
    size_units: tl.tensor,
    padding: tl.tensor,
    extra_skip: tl.tensor,
    raises_tiny_amax: tl.tensor,
    FORMAT: tl.tuple,
    INDEX: tl.constexpr,
    IS_PADDED: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    SIZE_UNIT: tl.constexpr,
    ROW_UNIT: tl.constexpr,
    BUCKETS: tl.constexpr,
    COLS: tl.constexpr,
    PEERS: tl.constexpr,
    PHASE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A bucket wider than COLS is shared by several programs. PHASE "all" has them exchange their maxima as they go.
    For more than PEERS pieces there are two launches: "amax", with PEERS programs for each bucket, and "encode"."""
    take_turn(OVERLAPS)
    size = tl.cast(size_units, INDEX) * SIZE_UNIT
    pieces = PEERS if PEERS == 1 or PHASE == "amax" else tl.cdiv(size, COLS).to(tl.int32)
    tile, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    buckets = tile.to(INDEX) * BUCKETS + tl.arange(0, BUCKETS)
    rows, remaining = buckets // per_row, per_row - 1 - buckets % per_row
    starts = (
        x + offset_of(rows, row_sizes, row_strides) * ROW_UNIT + (buckets % per_row).to(tl.int64) * size * col_stride
    )
    counts = tl.where(buckets < count, tl.where(remaining == 0, size - padding, size), 0)
    words = tl.where(remaining == 0, padding * IS_PADDED, -remaining - extra_skip).to(tl.int32)
    target = (packed + buckets.to(tl.int64) * (size + 8), words, buckets < count)
    if PEERS > 1:
        partials += tile.to(tl.int64) * PEERS
    piece = piece.to(INDEX)
    if PHASE == "amax":
        tl.store(
            partials + piece,
            tl.max(_amax_of_pieces((starts, col_stride, counts, SIZE_UNIT, IS_RAGGED), piece, PEERS, size, COLS), 0),
        )
    else:
        _pack_piece(
            (starts, col_stride, counts, SIZE_UNIT, IS_RAGGED),
            target,
            partials,
            piece,
            size,
            tl.cast(raises_tiny_amax, tl.float32) * _AMAX_OFFSET,
            FORMAT,
            COLS,
            PEERS,
            PHASE == "encode",
        )


def plan_calls(
    x: Tensor, format: Hfp8, buckets: Buckets, gpu: Gpu, estimates: Estimates
) -> tuple[list[Call], int | None]:
    """The launches, and how many words of `partials` they need."""
    rows, size, has_fixed_size = matrix_shape(x.shape)[0], estimates.typical(buckets.size), type(buckets.size) is int
    size = size if has_fixed_size else max(size, packed_plan.ON_CHIP + 1)  # two launches are right for any
    count, tile = rows * buckets.per_row, packed_plan.plan_pack(size)
    pieces = ceil_div(size, tile.cols)
    peers = min(power_of_two(pieces), packed_plan.MOST_PIECES)
    row_sizes, row_strides = row_layout(x)
    size_unit, row_unit = common_unit(buckets.size) if has_fixed_size else 4, common_unit(*row_strides)
    twin = tl.float8e4nv if format.twin == torch.float8_e4m3fn else tl.float8e5
    arguments = (
        *(row_sizes, tuple(stride // row_unit for stride in row_strides), x.stride(-1)),
        *(count, buckets.per_row, buckets.size // size_unit, buckets.padding),
        *(extra_skip(buckets, rows), raises_tiny_amax(buckets, rows)),
        tuple(map(tl.constexpr, (format.largest, format.factor, twin))),
        *(index_dtype(estimates.most(rows * buckets.row_bytes)), buckets.is_padded),
        *(common_unit(size_unit, buckets.padding) != size_unit, size_unit, row_unit, *tile[:2], peers),
    )
    programs = tile.programs(count, buckets.size)
    is_one_pass = has_fixed_size and pieces <= min(peers, 2 * gpu.multiprocessors)
    phases = {"all": programs} if is_one_pass else {"amax": count * peers, "encode": programs}
    overlaps = peers == 1 and gpu.should_overlap(estimates.typical(programs))  # peers must all find room at once
    calls = [
        Call(_pack, programs, (*arguments, phase, overlaps), tile.warps, overlaps) for phase, programs in phases.items()
    ]
    return calls, count * peers if peers > 1 else None


def prepare_pack(x: Tensor, format: Hfp8, buckets: Buckets, gpu: Gpu) -> Callable[..., Tensor]:
    device, (calls, words) = x.device, plan_calls(x, format, buckets, gpu, Estimates())
    launches = [call.on(device) for call in calls]
    new_packed = allocator((*x.shape[:-1], buckets.row_bytes), torch.uint8, device)

    def pack(x: Tensor, *_: object) -> Tensor:
        packed, partials = new_packed(), words and make_mailboxes(words, torch.int32, device)
        for launch in launches:
            launch(x, packed, partials)
        return packed

    return pack
