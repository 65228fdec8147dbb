"""The scales of blocks that are too large to stay on chip: their pieces' largest magnitudes, and then the scales."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import (
    PER_ROW,
    PER_TENSOR,
    Block,
    as_matrix,
    block_amax,
    block_counts,
    ceil_div,
    common_unit,
    fold,
    row_layout,
)
from .indexing import offset_of
from .intrinsics import take_turn
from .launch import allocator, launch_in_turn
from .quantize_math import largest_magnitude, scale_for

_PIECE = 8192


@triton.jit(do_not_specialize=["length", "pieces"])
def _amax_of_pieces(
    x: tl.tensor,
    amaxes: tl.tensor,
    length: tl.tensor,
    pieces: tl.tensor,
    row_sizes: tl.tuple,
    row_strides: tl.tuple,
    stride: tl.tensor,
    UNIT: tl.constexpr,
    PIECE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """The last piece of a row is the only one with a mask, which makes every load a scalar one."""
    take_turn(OVERLAPS)
    row, first = tl.program_id(0) // pieces, (tl.program_id(0) % pieces).to(tl.int64) * PIECE
    start = x + offset_of(row, row_sizes, row_strides) * UNIT + first * stride
    if length - first >= PIECE:
        amax = largest_magnitude(tl.load(start + tl.arange(0, PIECE).to(tl.int64) * stride), 0, False)
    else:
        within = tl.arange(0, PIECE).to(tl.int64)
        amax = largest_magnitude(tl.load(start + within * stride, within < length - first, 0.0), 0, False)
    tl.store(amaxes + tl.program_id(0), amax.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["count", "pieces"])
def _scales_from_amaxes(
    amaxes: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    pieces: tl.tensor,
    CAP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    take_turn(OVERLAPS)
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    amax = tl.zeros((BLOCKS, 1), tl.int32)
    for first in range(0, pieces, 2048 // BLOCKS):
        piece = first + tl.arange(0, 2048 // BLOCKS)[None, :]
        values = tl.load(amaxes + blocks * pieces + piece, (blocks < count) & (piece < pieces), 0.0)
        amax = tl.maximum(amax, largest_magnitude(values, 1))
    tl.store(scale + blocks, scale_for(amax, CAP, DTYPE), blocks < count)


def _as_rows(x: Tensor, block: Block) -> Tensor | None:
    """A view with one block in each row, if there is one."""
    sizes, strides = fold(x.shape, x.stride())
    if tuple(block) == PER_TENSOR and len(sizes) == 1:
        return x.as_strided(sizes, strides)
    return x if tuple(block) == PER_ROW else None


def prepare_scales(x: Tensor, block: Block, cap: float, dtype: Any) -> Callable[[Tensor, Tensor], None]:
    """The function takes `x`, and the scale to fill."""
    device, (down, across), pieces = x.device, block_counts(x.shape, block), 1
    if (rows := _as_rows(x, block)) is not None:
        length, (sizes, strides) = rows.shape[-1], row_layout(rows)
        pieces, unit = ceil_div(length, _PIECE), common_unit(*strides)
        layout = sizes, tuple(step // unit for step in strides), rows.stride(-1), unit
        reduce = launch_in_turn(_amax_of_pieces, down * pieces, (length, pieces, *layout, _PIECE), device, 8)
        new_amaxes = allocator((down, pieces), torch.float32, device)
    has_rows = rows is not None  # the view itself would keep `x` alive
    blocks = 1 if pieces > 64 else 32
    arguments = (down * across, pieces, cap, dtype, blocks)
    finish = launch_in_turn(_scales_from_amaxes, ceil_div(down * across, blocks), arguments, device, 8)

    def fill(x: Tensor, scale: Tensor) -> None:
        if has_rows:
            reduce(x, amaxes := new_amaxes())
        else:
            amaxes = block_amax(as_matrix(x), block).contiguous()
        finish(amaxes, scale)

    return fill
