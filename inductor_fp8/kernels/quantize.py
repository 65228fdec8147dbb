"""The eager quantize and dequantize kernels. Compiled graphs use the references instead, which fuse."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import MIN_AMAX, largest
from ..layout import PER_TENSOR, Block, as_matrix, block_amax, block_counts, ceil_div, is_single, scale_shape
from .intrinsics import encode_fp8
from .launch import Launch
from .quantize_plan import block_extent, plan_elementwise, plan_one_pass

_MIN_AMAX = tl.constexpr(MIN_AMAX)


@triton.jit
def _scale_from_amax(amax: tl.tensor, cap: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    bounded = tl.maximum(tl.minimum(amax, cap, tl.PropagateNan.ALL), _MIN_AMAX, tl.PropagateNan.ALL)
    return tl.div_rn(bounded, LARGEST)


@triton.jit(do_not_specialize=["M", "count"])
def _quantize_blocks(
    x: tl.tensor,
    q: tl.tensor,
    scale: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    row_stride: tl.tensor,
    k_stride: tl.tensor,
    block_rows: tl.tensor,
    block_cols: tl.tensor,
    across: tl.tensor,
    count: tl.tensor,
    cap: tl.tensor,
    LARGEST: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    # In the type of `count`: a 64-bit division is slow, and is only needed past 2^31 blocks.
    blocks = tl.program_id(0).to(count.dtype) * BLOCKS + tl.arange(0, BLOCKS)
    inner_rows, inner_cols = tl.arange(0, ROWS)[None, :, None], tl.arange(0, COLS)[None, None, :]
    rows = (blocks // across).to(tl.int64)[:, None, None] * block_rows + inner_rows
    cols = (blocks % across).to(tl.int64)[:, None, None] * block_cols + inner_cols
    mask = (inner_rows < block_rows) & (rows < M) & (inner_cols < block_cols) & (cols < K)
    values = tl.load(x + rows * row_stride + cols * k_stride, mask, other=0.0).to(tl.float32)
    # Compared as integers, NaN is the largest magnitude and so survives the maximum.
    amax = tl.max(tl.max(tl.abs(values).to(tl.int32, bitcast=True), 2), 1).to(tl.float32, bitcast=True)
    scales = _scale_from_amax(amax, cap, LARGEST)
    tl.store(scale + blocks, scales, blocks < count)
    tl.store(q + rows * K + cols, encode_fp8(values, scales[:, None, None], q.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["count"])
def _scales_from_amaxes(
    amax: tl.tensor, scale: tl.tensor, count: tl.tensor, cap: tl.tensor, LARGEST: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    amaxes = tl.load(amax + index, index < count).to(tl.float32)
    tl.store(scale + index, _scale_from_amax(amaxes, cap, LARGEST), index < count)


@triton.jit
def _block_index(position: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return position * 0 if STEP == -1 else position // STEP


@triton.jit(do_not_specialize=["M"])
def _apply_scales(
    source: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    row_stride: tl.tensor,
    k_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Divide by the scales if `target` is FP8, and multiply by them if `source` is."""
    across = tl.cdiv(K, RUNS * RUN)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    starts = ((tl.program_id(0) % across).to(tl.int64) * RUNS + tl.arange(0, RUNS)[None, :, None]) * RUN
    cols = starts + tl.arange(0, RUN)[None, None, :]
    offsets = _block_index(rows, BLOCK_ROWS) * scale_row_stride + _block_index(starts, BLOCK_COLS) * scale_col_stride
    scales = tl.load(scale + offsets, (rows < M) & (starts < K), other=1.0)
    mask = (rows < M) & (cols < K)
    values = tl.load(source + rows * row_stride + cols * k_stride, mask).to(tl.float32)
    DTYPE: tl.constexpr = target.dtype.element_ty
    tl.store(target + rows * K + cols, encode_fp8(values, scales, DTYPE) if DTYPE.is_fp8() else values * scales, mask)


@functools.lru_cache(maxsize=4096)
def _prepare_one_pass(
    shape: tuple[int, int],
    strides: tuple[int, ...],
    block: tuple[int, ...],
    cap: float,
    dtypes: tuple[torch.dtype, torch.dtype],
    device: torch.device,
) -> Launch | None:
    config = plan_one_pass(*shape, block)
    if config is None:
        return None
    down, across = block_counts(shape, block)
    arguments = (
        *shape,
        *strides,
        *block_extent(*shape, block),
        across,
        down * across,
        cap,
        largest(dtypes[1]),
        *config,
    )
    return Launch(_quantize_blocks, ceil_div(down * across, config.blocks), arguments, device, num_warps=config.warps)


@functools.lru_cache(maxsize=4096)
def _prepare_elementwise(
    shape: tuple[int, int],
    strides: tuple[int, ...],
    block: tuple[int, ...],
    dtypes: tuple[torch.dtype, torch.dtype],
    device: torch.device,
) -> Launch:
    config = plan_elementwise(shape[1], block)
    programs = ceil_div(shape[0], config.rows) * ceil_div(shape[1], config.runs * config.run)
    return Launch(_apply_scales, programs, (*shape, *strides, *block, *config), device, num_warps=4)


def _launch_elementwise(source: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    target = torch.empty(source.shape, dtype=dtype, device=source.device)
    source = as_matrix(source)
    scale_strides: tuple[int, ...]
    if is_single(scale):
        block, scale_strides = PER_TENSOR, (0, 0)
    else:
        scale = as_matrix(scale)
        scale_strides = scale.stride()
    strides = (*source.stride(), *scale_strides)
    _prepare_elementwise(source.shape, strides, tuple(block), (source.dtype, dtype), source.device)(
        source, scale, target
    )
    return target


def launch_dequantize(q: Tensor, scale: Tensor, block: Block, out_dtype: torch.dtype) -> Tensor:
    return _launch_elementwise(q, scale, block, out_dtype)


def launch_quantize(
    x: Tensor, block: Block, dtype: torch.dtype, scale: Tensor | None, amax_cap: float | None
) -> tuple[Tensor, Tensor]:
    if scale is not None:
        return _launch_elementwise(x, scale, block, dtype), scale.clone(memory_format=torch.contiguous_format)
    matrix, device, cap = as_matrix(x), x.device, amax_cap or torch.inf
    scale = torch.empty(scale_shape(x.shape, block), dtype=torch.float32, device=device)
    if launch := _prepare_one_pass(matrix.shape, matrix.stride(), tuple(block), cap, (x.dtype, dtype), device):
        q = torch.empty(x.shape, dtype=dtype, device=device)
        launch(matrix, q, scale)
        return q, scale
    count = scale.numel()
    to_scales = Launch(_scales_from_amaxes, ceil_div(count, 128), (count, cap, largest(dtype)), device)
    to_scales(block_amax(matrix, block).contiguous(), scale)
    return _launch_elementwise(x, scale, block, dtype), scale
