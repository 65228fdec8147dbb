"""The GEMM for any GPU, any strides and any alignment."""

import triton
import triton.language as tl

from .gemm_common import (
    find_layer,
    group_scales,
    in_bounds,
    load_by_column,
    load_by_row,
    pick,
    scale_and_round,
    tile_position,
)
from .intrinsics import widen_fp8


@triton.jit
def _decode(codes: tl.tensor, EXPONENT_BITS: tl.constexpr) -> tl.tensor:
    """FP8 bytes as fp16, exactly. GPUs before sm_89 have no instruction for it."""
    bits = codes.to(tl.uint16)
    if EXPONENT_BITS == 5:
        values = (bits << 8).to(tl.float16, bitcast=True)
    else:
        magnitude = bits & 0x7F
        # e4m3's exponent bias is 8 less than fp16's, and its only NaN would land on a finite fp16.
        bits = tl.where(magnitude == 0x7F, 0x7E00, (bits & 0x80) << 8 | magnitude << 7).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def _load(
    operand: tl.tuple, rows: tl.tensor, size: tl.tensor, k: tl.tensor, K: tl.tensor, EXPONENT_BITS: tl.constexpr
) -> tl.tensor:
    pointers = operand[0] + rows.to(tl.int64)[:, None] * operand[1] + k.to(tl.int64)[None, :] * operand[2]
    tile = tl.load(pointers, (rows < size)[:, None] & (k < K)[None, :], other=0.0)
    if EXPONENT_BITS != 0:
        tile = _decode(tile, EXPONENT_BITS)
    return tile


@triton.jit
def portable_gemm(
    a: tl.tuple,
    b: tl.tuple,
    sizes: tl.tuple,
    scaling: tl.tuple,
    output: tl.tuple,
    store: tl.constexpr,
    prefetch: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    A_EXPONENT_BITS: tl.constexpr,
    B_EXPONENT_BITS: tl.constexpr,
) -> None:
    M, N, K = sizes[0], sizes[1], sizes[2]
    PARTS: tl.constexpr = len(b[0]) // len(sizes[3])
    tiles_down, tiles_across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    if tl.program_id(0) >= tiles_down * tiles_across:
        return
    down, across = tile_position(tl.program_id(0), tiles_down, tiles_across, 8)
    rows, cols = down * BLOCK_M + tl.arange(0, BLOCK_M), across * BLOCK_N + tl.arange(0, BLOCK_N)
    layer, first_weight, width = find_layer(sizes, across * BLOCK_N)
    weight_rows = first_weight + tl.arange(0, BLOCK_N)
    scale_a = load_by_row(scaling[0], 0, rows, M, 1)
    values: tl.tuple = ()
    for part in tl.static_range(PARTS):
        weights = (pick(b[0], layer + part), b[1], b[2])
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in tl.range(0, K, BLOCK_K, num_stages=3):
            k = start + tl.arange(0, BLOCK_K)
            left = _load(a, rows, M, k, K, A_EXPONENT_BITS)
            right = _load(weights, weight_rows, width, k, K, B_EXPONENT_BITS)
            if scaling[0][0] == "none":
                right = widen_fp8(right, left.dtype)
            # Added outside the dot, with a bound that stops Triton from folding it back in: only Hopper honours it.
            partial = tl.dot(left, tl.trans(right), input_precision="ieee", max_num_imprecise_acc=BLOCK_K)
            if scaling[0][0] == "group":
                partial *= tl.load(group_scales(scaling[0], 0, rows, start), rows < M)[:, None]
            if scaling[1][0] == "group":
                pointers = group_scales(scaling[1], layer + part, weight_rows, start)
                partial *= tl.load(pointers, weight_rows < width, 0.0)[None, :]
            total += partial
        values += (scale_and_round(total, scale_a, load_by_column(scaling, layer + part, weight_rows, width), DTYPE),)
    store(values, rows[:, None], cols[None, :], in_bounds(rows[:, None], cols[None, :], sizes), output)
