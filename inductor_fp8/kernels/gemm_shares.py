"""The eager kernel that adds up the shares of a GEMM whose K was split. Compiled graphs do so in Inductor's kernels."""

import torch
import triton
import triton.language as tl

from ..layout import ceil_div
from .intrinsics import take_turn
from .launch import Launch, launch_in_turn


@triton.jit
def _add_up(
    shares: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    take_turn(OVERLAPS)
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.load(shares + index, index < count)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(shares + split * count + index, index < count)
    tl.store(out + index, total, index < count)


def prepare_add_up(count: int, splits: int, device: torch.device) -> Launch:
    """It takes the shares, and the result of `count` elements."""
    tile = 512 if count >= 1 << 16 else 128
    return launch_in_turn(_add_up, ceil_div(count, tile), (count, splits, tile), device)
