"""The unpack kernel, for both of FBGEMM's packed formats. Like the GEMMs it is a device function with a `store`
callback, so that Inductor can fuse the consumer into it."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import ceil_div, common_unit, matrix_shape, row_layout
from ..packed_format import Buckets, Hfp8
from . import packed_plan
from .indexing import index_dtype, offset_of
from .intrinsics import divide_exactly, take_turn
from .launch import allocator, launch_in_turn

_CHUNK, _CHUNKS = tl.constexpr(packed_plan.SCAN_CHUNK), tl.constexpr(packed_plan.SCAN_CHUNKS)


@triton.jit
def _as_indices(sizes: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    return tl.cast(sizes[0], INDEX), tl.cast(sizes[1], INDEX), tl.cast(sizes[2], INDEX), tl.cast(sizes[3], INDEX)


@triton.jit
def _address(
    source: tl.tuple, row: tl.tensor, bucket: tl.tensor, size: tl.tensor, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """`source` is (pointer, row sizes, row strides in units of ALIGNMENT, byte stride)."""
    return source[0] + (offset_of(row, source[1], source[2]) * ALIGNMENT + bucket.to(tl.int64) * (size + 8) * source[3])


@triton.jit
def _load_word(pointer: tl.tensor, stride: tl.tensor, mask: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    if ALIGNMENT >= 4:
        word = tl.load(pointer.to(tl.pointer_type(tl.int32)), mask, other=0)
    else:
        word = tl.load(pointer, mask, other=0).to(tl.int32)
        for byte in tl.static_range(1, 4):
            word |= tl.load(pointer + byte * stride, mask, other=0).to(tl.int32) << 8 * byte
    return word


@triton.jit
def _load_pads(
    source: tl.tuple, row: tl.tensor, bucket: tl.tensor, size: tl.tensor, mask: tl.tensor, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    pointer = _address(source, row, bucket, size, ALIGNMENT) + tl.cast(size + 4, tl.int64) * source[3]
    return tl.minimum(tl.maximum(_load_word(pointer, source[3], mask, ALIGNMENT), 0), size).to(tl.int64)


@triton.jit
def _load_irregularity(
    source: tl.tuple, rows: tl.tensor, sizes: tl.tuple, mask: tl.tensor, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """Whether a row's last bucket does not account for all of its padding, as it does in anything packed whole."""
    _, per_row, size, width = sizes
    last = _load_pads(source, rows, rows * 0 + (per_row - 1), size, mask, ALIGNMENT)
    return mask & (last != tl.cast(per_row, tl.int64) * size - width)


@triton.jit
def sum_pads(
    source: tl.tuple,
    sizes: tl.tuple,
    output: tl.tuple,
    store: tl.constexpr,
    INDEX: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """The launch before `unpack` for long rows: the padding in each chunk of buckets, as [rows, chunks]."""
    sizes = _as_indices(sizes, INDEX)
    row_count, per_row, size, _ = sizes
    number, chunks_per_row = (
        tl.program_id(0).to(INDEX) * _CHUNKS + tl.arange(0, _CHUNKS)[:, None],
        tl.cdiv(per_row, _CHUNK),
    )
    rows, chunks = number // chunks_per_row, number % chunks_per_row
    buckets = chunks * _CHUNK + tl.arange(0, _CHUNK)[None, :]
    is_needed = _load_irregularity(source, rows, sizes, rows < row_count, ALIGNMENT) & (buckets < per_row)
    pads = tl.sum(_load_pads(source, rows, buckets, size, is_needed, ALIGNMENT), 1, keep_dims=True)
    store(pads, rows, chunks, rows < row_count, output)


@triton.jit
def _padding_before(
    source: tl.tuple, chunk_sums: tl.tensor, sizes: tl.tuple, first: tl.tensor, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """In the row of the bucket numbered `first`."""
    _, per_row, size, _ = sizes
    row, bucket = first // per_row, first % per_row
    near = bucket // _CHUNK * _CHUNK + tl.arange(0, _CHUNK)
    pads = _load_pads(source, row + near * 0, near, size, near < bucket, ALIGNMENT)
    if chunk_sums is not None:
        for start in range(0, bucket // _CHUNK, _CHUNK):
            chunks = start + tl.arange(0, _CHUNK)
            pads += tl.load(chunk_sums + row * tl.cdiv(per_row, _CHUNK) + chunks, chunks < bucket // _CHUNK, other=0)
    return tl.sum(pads, 0)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _decode(
    starts: tl.tensor, stride: tl.tensor, within: tl.tensor, mask: tl.tensor, multiplier: tl.tensor, FORMAT: tl.tuple
) -> tl.tensor:
    """FORMAT is (mantissa bits, exponent bias, the result's dtype)."""
    codes = tl.load(starts[:, None] + within.to(tl.int64) * stride, mask).to(tl.int8, bitcast=True)
    # Exponent and mantissa, read as the low end of an fp32's, and then scaled by the difference of the biases.
    bits = codes.to(tl.int32) << 23 - FORMAT[0] & (2 ** (30 - FORMAT[0]) - 1 - 2**31)
    values = bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - FORMAT[1])
    return divide_exactly(values, multiplier.to(tl.float32, bitcast=True)[:, None]).to(FORMAT[2])


@triton.jit
def _locate(
    source: tl.tuple, sizes: tl.tuple, numbers: tl.tensor, ALIGNMENT: tl.constexpr, IS_ONE_ROW: tl.constexpr = False
) -> tl.tuple:
    """The row, place in the row, address and multiplier of buckets that are numbered through all rows."""
    row_count, per_row, size, _ = sizes
    rows = (numbers >= per_row).to(numbers.dtype) if IS_ONE_ROW else numbers // per_row
    buckets = numbers - rows * per_row
    starts = _address(source, rows, buckets, size, ALIGNMENT)
    return (
        rows,
        buckets,
        starts,
        _load_word(starts + size.to(tl.int64) * source[3], source[3], rows < row_count, ALIGNMENT),
    )


@triton.jit
def _unpack_with_gaps(
    source: tl.tuple,
    chunk_sums: tl.tensor,
    sizes: tl.tuple,
    output: tl.tuple,
    store: tl.constexpr,
    first: tl.tensor,
    first_col: tl.tensor,
    FORMAT: tl.tuple,
    ALIGNMENT: tl.constexpr,
    BUCKETS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """A tile whose values may land anywhere. It goes a few columns at a time: the registers that scalar stores of a
    whole tile need would be taken from the usual path's occupancy too."""
    STEP: tl.constexpr = COLS // 4
    row_count, per_row, size, width = sizes
    rows, buckets, starts, multiplier = _locate(source, sizes, first + tl.arange(0, BUCKETS), ALIGNMENT)
    exists = rows < row_count
    is_irregular, is_last = (
        _load_irregularity(source, rows, sizes, exists, ALIGNMENT),
        exists & (buckets == per_row - 1),
    )
    pads = _load_pads(source, rows, buckets, size, is_irregular | is_last, ALIGNMENT).to(first.dtype)
    before = tl.cumsum(pads, 0) - pads
    before -= tl.associative_scan(tl.where(buckets == 0, before, 0), 0, _larger)  # starts again in each row
    earlier = _padding_before(source, chunk_sums, sizes, first, ALIGNMENT).to(first.dtype)
    begins = buckets * size - before - tl.where(is_irregular & (rows == first // per_row), earlier, 0)
    counts = tl.where(exists, tl.minimum(size - pads, width - begins), 0)
    for col in tl.range(first_col, tl.minimum(first_col + COLS, size), STEP):
        within = (col + tl.arange(0, STEP))[None, :]
        values = _decode(starts, source[3], within, exists[:, None] & (within < size), multiplier, FORMAT)
        store(values, rows[:, None], begins[:, None] + within, within < counts[:, None], output)
    # A row that holds fewer values than `width` is filled up with zeros.
    ends = tl.where(is_last & (first_col == 0), begins + size - pads, width)
    for gap in tl.range(0, width - tl.min(ends, 0), STEP):
        rest = ends[:, None] + gap + tl.arange(0, STEP)[None, :]
        store(tl.zeros((BUCKETS, STEP), tl.float32).to(FORMAT[2]), rows[:, None], rest, rest < width, output)


@triton.jit
def unpack(
    source: tl.tuple,
    chunk_sums: tl.tensor,
    sizes: tl.tuple,
    output: tl.tuple,
    store: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    EXPONENT_BIAS: tl.constexpr,
    IS_PADDED: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    IS_ONE_ROW: tl.constexpr,
    BUCKETS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """`sizes` is (rows, buckets in a row, codes in a bucket, values in a row). `store` gets every output once."""
    sizes = _as_indices(sizes, INDEX)
    row_count, _, size, width = sizes
    pieces = tl.cdiv(size, COLS).to(tl.int32)
    first, first_col = (tl.program_id(0) // pieces).to(INDEX) * BUCKETS, (tl.program_id(0) % pieces).to(INDEX) * COLS
    rows, buckets, starts, multiplier = _locate(source, sizes, first + tl.arange(0, BUCKETS), ALIGNMENT, IS_ONE_ROW)
    within = (first_col + tl.arange(0, COLS))[None, :]
    cols, mask = buckets[:, None] * size + within, (rows < row_count)[:, None] & (within < size)
    if IS_PADDED:
        is_irregular = _load_irregularity(source, rows, sizes, rows < row_count, ALIGNMENT)
    values = _decode(starts, source[3], within, mask, multiplier, (MANTISSA_BITS, EXPONENT_BIAS, DTYPE))
    if IS_PADDED:
        # A single row is stored in whole vectors whatever its width, but for the tile in which it ends.
        whole = width // 8 * 8 if IS_ONE_ROW else width
        has_gaps = tl.max((is_irregular | (whole != width) & (buckets * size + size > whole)).to(tl.int32), 0) != 0
        mask &= cols < whole
    if IS_PADDED and has_gaps:
        _unpack_with_gaps(
            source,
            chunk_sums,
            sizes,
            output,
            store,
            first,
            first_col,
            (MANTISSA_BITS, EXPONENT_BIAS, DTYPE),
            ALIGNMENT,
            BUCKETS,
            COLS,
        )
    else:
        store(values, rows[:, None], cols, mask, output)


@triton.jit
def _store(values: tl.tensor, rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, output: tl.tuple) -> None:
    tl.store(output[0] + (rows.to(tl.int64) * output[1] + cols), values, mask)


@triton.jit(do_not_specialize=["rows", "width_units"])
def _unpack(
    packed: tl.tensor,
    chunk_sums: tl.tensor,
    out: tl.tensor,
    row_sizes: tl.tuple,
    row_strides: tl.tuple,
    byte_stride: tl.tensor,
    rows: tl.tensor,
    per_row: tl.tensor,
    size_units: tl.tensor,
    width_units: tl.tensor,
    SIZE_UNIT: tl.constexpr,
    WIDTH_UNIT: tl.constexpr,
    constants: tl.tuple,
    OVERLAPS: tl.constexpr,
) -> None:
    """Without `out`, this is the launch that fills `chunk_sums`."""
    take_turn(OVERLAPS)
    source = (packed, row_sizes, row_strides, byte_stride)
    sizes = (rows, per_row, tl.cast(size_units, constants[0]) * SIZE_UNIT, width_units.to(constants[0]) * WIDTH_UNIT)
    if out is None:
        sum_pads(source, sizes, (chunk_sums, tl.cdiv(per_row, _CHUNK)), _store, constants[0], constants[4])
    else:
        unpack(
            source, chunk_sums, sizes, (out, 0 if constants[5] else sizes[3]), _store, out.dtype.element_ty, *constants
        )


def prepare_unpack(packed: Tensor, format: Hfp8, buckets: Buckets, dtype: torch.dtype) -> Callable[..., Tensor]:
    device, shape, rows = packed.device, (*packed.shape[:-1], buckets.values), matrix_shape(packed.shape)[0]
    row_sizes, row_strides = row_layout(packed)
    # A short bucket's size is a constant of the model, and worth compiling in.
    size_unit = buckets.size if buckets.size <= 1024 else common_unit(buckets.size)
    width_unit = common_unit(buckets.values)
    alignment = common_unit(size_unit, packed.data_ptr(), *row_strides) if packed.stride(-1) == 1 else 1
    tile = packed_plan.plan_unpack(buckets.size, rows == 1 or width_unit >= 4)
    constants = (index_dtype(packed.numel()), *format[:2], buckets.is_padded, alignment, rows == 1, *tile[:2])
    arguments = (
        *(row_sizes, tuple(stride // alignment for stride in row_strides), packed.stride(-1)),
        *(rows, buckets.per_row, buckets.size // size_unit, buckets.values // width_unit),
        *(size_unit, width_unit, tuple(map(tl.constexpr, constants))),
    )
    launch = launch_in_turn(
        _unpack, tile.programs(rows * buckets.per_row, buckets.size), arguments, device, warps=tile.warps
    )
    chunks = rows * ceil_div(buckets.per_row, packed_plan.SCAN_CHUNK)
    sum_chunks = launch_in_turn(_unpack, ceil_div(chunks, packed_plan.SCAN_CHUNKS), arguments, device, warps=4)
    new_out = allocator(shape, dtype, device)

    def run(packed: Tensor, *_: object) -> Tensor:
        out, chunk_sums = new_out(), None
        if chunks > rows:
            chunk_sums = torch.empty(chunks, dtype=torch.int64, device=device)
            sum_chunks(packed, chunk_sums, None)
        launch(packed, chunk_sums, out)
        return out

    return run
