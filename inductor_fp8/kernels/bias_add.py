"""The eager `bias_add` kernel. It walks the result's memory, so that any dense layout is read in whole vectors."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import ceil_div, flat_tile, fold, memory_order
from .indexing import offset_of
from .intrinsics import take_turn
from .launch import launch_in_turn


@triton.jit
def _add(x: tl.tuple, bias: tl.tuple, out: tl.tensor, index: tl.tensor, mask: tl.tensor) -> None:
    values = tl.load(x[0] + offset_of(index, x[1], x[2]), mask).to(tl.float32)
    tl.store(out + index, values + tl.load(bias[0] + offset_of(index, bias[1], bias[2]), mask).to(tl.float32), mask)


@triton.jit(do_not_specialize=["count"])
def _bias_add(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_sizes: tl.tuple,
    x_strides: tl.tuple,
    bias_sizes: tl.tuple,
    bias_strides: tl.tuple,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    take_turn(OVERLAPS)
    first = tl.program_id(0).to(count.dtype) * BLOCK
    # Unsigned division is cheaper.
    index = (first + tl.arange(0, BLOCK)).to(tl.uint32 if count.dtype == tl.int32 else tl.uint64)
    # A mask that may end anywhere would make every access a scalar one, so only the last program has one.
    if count - first >= BLOCK:
        _add((x, x_sizes, x_strides), (bias, bias_sizes, bias_strides), out, index, tl.full((BLOCK,), True, tl.int1))
    else:
        _add((x, x_sizes, x_strides), (bias, bias_sizes, bias_strides), out, index, tl.arange(0, BLOCK) < count - first)


def prepare_bias_add(x: Tensor, spread_bias: Tensor) -> Callable[..., Tensor]:
    """`spread_bias` is the bias expanded to the shape of `x`."""
    order = memory_order(torch.empty_like(x, device="meta").stride())
    arguments = []
    for operand in (x.permute(order), spread_bias.permute(order)):
        sizes, strides = fold(operand.shape, operand.stride())
        arguments += [sizes[1:], tuple(stride or tl.constexpr(0) for stride in strides)]
    block = flat_tile(x.numel())
    launch = launch_in_turn(_bias_add, ceil_div(x.numel(), block), (*arguments, x.numel(), block), x.device)

    def add(x: Tensor, bias: Tensor, *_: object) -> Tensor:
        out = torch.empty_like(x)
        launch(x, bias, out)
        return out

    return add
