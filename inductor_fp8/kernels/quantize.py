"""The eager quantize and dequantize kernels. Compiled graphs use the references instead, which fuse."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import cap_for_kernel
from ..layout import (
    PER_TENSOR,
    Block,
    block_counts,
    ceil_div,
    common_unit,
    flat_tile,
    is_single,
    matrix_shape,
    row_layout,
    scale_shape,
)
from .amax import prepare_scales
from .indexing import offset_of
from .intrinsics import cast_to_fp8, divide_exactly, take_turn
from .launch import allocator, launch_in_turn
from .quantize_math import encode, largest_magnitude, scale_for
from .quantize_plan import block_extent, is_faster_flat, plan_elementwise, plan_one_pass


@triton.jit(do_not_specialize=["M", "count"])
def _quantize_blocks(
    x: tl.tensor,
    q: tl.tensor,
    scale: tl.tensor,
    M: tl.tensor,
    k_units: tl.tensor,
    row_sizes: tl.tuple,
    row_strides: tl.tuple,
    k_stride: tl.tensor,
    UNIT: tl.constexpr,
    block_rows: tl.tensor,
    block_col_units: tl.tensor,
    across: tl.tensor,
    count: tl.tensor,
    CAP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    take_turn(OVERLAPS)
    K, block_cols = k_units * UNIT, block_col_units * UNIT
    # In the type of `count`: a 64-bit division is slow, and is only needed past 2^31 blocks.
    blocks = tl.program_id(0).to(count.dtype) * BLOCKS + tl.arange(0, BLOCKS)
    inner_rows, inner_cols = tl.arange(0, ROWS)[None, :, None], tl.arange(0, COLS)[None, None, :]
    rows = (blocks // across).to(tl.int64)[:, None, None] * block_rows + inner_rows
    cols = (blocks % across).to(tl.int64)[:, None, None] * block_cols + inner_cols
    mask = (inner_rows < block_rows) & (rows < M) & (inner_cols < block_cols) & (cols < K)
    values = tl.load(x + offset_of(rows, row_sizes, row_strides) * UNIT + cols * k_stride, mask, other=0.0)
    scales = scale_for(tl.max(largest_magnitude(values, 2), 1, keep_dims=True), CAP, DTYPE)
    tl.store(scale + blocks[:, None, None], scales, blocks[:, None, None] < count)
    tl.store(q + rows * K + cols, encode(values, scales, CAP, DTYPE), mask)


@triton.jit
def _block_index(position: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return position * 0 if STEP == -1 else position // STEP


@triton.jit
def _scaled(values: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Divided by the scales on the way to FP8, and multiplied by them on the way back."""
    return cast_to_fp8(divide_exactly(values, scales), DTYPE) if DTYPE.is_fp8() else values * scales


@triton.jit(do_not_specialize=["M"])
def _apply_scales(
    source: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    M: tl.tensor,
    k_units: tl.tensor,
    row_sizes: tl.tuple,
    row_strides: tl.tuple,
    k_stride: tl.tensor,
    UNIT: tl.constexpr,
    scale_row_sizes: tl.tuple,
    scale_row_strides: tl.tuple,
    scale_col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    take_turn(OVERLAPS)
    K = k_units * UNIT
    across = tl.cdiv(K, RUNS * RUN)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    starts = ((tl.program_id(0) % across).to(tl.int64) * RUNS + tl.arange(0, RUNS)[None, :, None]) * RUN
    cols = starts + tl.arange(0, RUN)[None, None, :]
    offsets = offset_of(_block_index(rows, BLOCK_ROWS), scale_row_sizes, scale_row_strides)
    offsets += _block_index(starts, BLOCK_COLS) * scale_col_stride
    scales = tl.load(scale + offsets, (rows < M) & (starts < K), other=1.0)
    mask = (rows < M) & (cols < K)
    values = tl.load(source + offset_of(rows, row_sizes, row_strides) * UNIT + cols * k_stride, mask).to(tl.float32)
    tl.store(target + rows * K + cols, _scaled(values, scales, target.dtype.element_ty), mask)


@triton.jit
def _apply_to_run(tensors: tl.tuple, sizes: tl.tuple, BLOCK: tl.tuple, first: tl.tensor, mask: tl.tensor) -> None:
    source, scale, target = tensors
    K, inverse, across = sizes
    lanes = tl.arange(0, mask.shape[0])
    values = tl.load(source + first + lanes, mask).to(tl.float32)
    if BLOCK[0] == -1:
        scales = tl.load(scale)
    else:
        # Counted from the start of a row of blocks, a position is small enough to be divided by a multiplication.
        down = first // K // BLOCK[0]
        positions = (first - down * BLOCK[0] * K).to(tl.uint32) + lanes.to(tl.uint32)
        rows = tl.umulhi(positions, inverse.to(tl.uint32))
        offsets = rows // BLOCK[0] * across + _block_index(positions - rows * K, BLOCK[1])
        scales = tl.load(scale + down * across + offsets.to(tl.int32), mask)
    tl.store(target + first + lanes, _scaled(values, scales, target.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["count", "K", "inverse", "across"])
def _apply_scales_flat(
    source: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    count: tl.tensor,
    K: tl.tensor,
    inverse: tl.tensor,
    across: tl.tensor,
    BLOCK: tl.tuple,
    TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """For contiguous tensors, in whole vectors whatever K is. `inverse` is 2^32 / K, rounded up."""
    take_turn(OVERLAPS)
    first, tensors = tl.program_id(0).to(count.dtype) * TILE, (source, scale, target)
    if count - first >= TILE:
        _apply_to_run(tensors, (K, inverse, across), BLOCK, first, tl.full((TILE,), True, tl.int1))
    else:
        _apply_to_run(tensors, (K, inverse, across), BLOCK, first, tl.arange(0, TILE) < count - first)


def _matrix_arguments(x: Tensor, *other_sizes: int) -> tuple[Any, ...]:
    """M, K and the strides of `x`, and then the unit that K, the row strides and `other_sizes` are to be given in."""
    (m, k), (row_sizes, row_strides) = matrix_shape(x.shape), row_layout(x)
    unit = common_unit(k, *row_strides, *other_sizes) if k < 2**31 else 1  # or the kernel's K would overflow
    return m, k // unit, row_sizes, tuple(stride // unit for stride in row_strides), x.stride(-1), unit


def prepare_apply_scales(source: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Dequantizes an FP8 `source`, or quantizes with a given scale to an FP8 `dtype`."""
    shape, device, (m, k) = source.shape, source.device, matrix_shape(source.shape)
    block = PER_TENSOR if is_single(scale) else block
    if source.is_contiguous() and scale.is_contiguous() and is_faster_flat(k, block, dtype.itemsize == 1):
        sizes = m * k, k, ceil_div(1 << 32, k), block_counts(shape, block)[1]
        arguments: tuple[Any, ...] = (*sizes, tuple(map(tl.constexpr, block)), flat_tile(m * k))
        launch = launch_in_turn(_apply_scales_flat, ceil_div(m * k, flat_tile(m * k)), arguments, device)
    else:
        scale_layout = ((), (0,), 0) if is_single(scale) else (*row_layout(scale), scale.stride(-1))
        config = plan_elementwise(m, k, block)
        programs = ceil_div(m, config.rows) * ceil_div(k, config.runs * config.run)
        arguments = (*_matrix_arguments(source), *scale_layout, *block, *config)
        launch = launch_in_turn(_apply_scales, programs, arguments, device)
    new_target = allocator(shape, dtype, device)

    def apply(source: Tensor, scale: Tensor, *_: object) -> Tensor:
        target = new_target()
        launch(source, scale, target)
        return target

    return apply


def prepare_quantize(
    x: Tensor, block: Block, dtype: torch.dtype, scale: Tensor | None, amax_cap: float | None
) -> Callable[..., tuple[Tensor, Tensor]]:
    if scale is not None:
        apply = prepare_apply_scales(x, scale, block, dtype)
        return lambda x, block, dtype, scale, _: (apply(x, scale), scale.clone(memory_format=torch.contiguous_format))

    shape, device, (m, k) = x.shape, x.device, matrix_shape(x.shape)
    scales, (down, across) = scale_shape(shape, block), block_counts(shape, block)
    recipe = (cap_for_kernel(amax_cap), tl.float8e5 if dtype == torch.float8_e5m2 else tl.float8e4nv)
    if config := plan_one_pass(m, k, block):
        rows, cols = block_extent(m, k, block)
        *matrix, unit = _matrix_arguments(x, cols)
        arguments = (*matrix, unit, rows, cols // unit, across, down * across, *recipe, *config[:3])
        launch = launch_in_turn(
            _quantize_blocks, ceil_div(down * across, config.blocks), arguments, device, config.warps
        )
    else:
        fill_scales = prepare_scales(x, block, *recipe)
        apply = prepare_apply_scales(x, torch.empty(scales, device="meta"), block, dtype)
    new_q, new_scale = allocator(shape, dtype, device), allocator(scales, torch.float32, device)

    def quantize(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        scale = new_scale()
        if config is None:
            fill_scales(x, scale)
            return apply(x, scale), scale
        q = new_q()
        launch(x, q, scale)
        return q, scale

    return quantize
