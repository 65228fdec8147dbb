"""The GEMM for any GPU, any strides and any alignment."""

import triton
import triton.language as tl

from .gemm_common import in_bounds, load_scaling, scale_and_round, tile_position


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
    M, N, K = sizes
    tiles_down, tiles_across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    if tl.program_id(0) >= tiles_down * tiles_across:
        return
    down, across = tile_position(tl.program_id(0), tiles_down, tiles_across, 8)
    rows, cols = down * BLOCK_M + tl.arange(0, BLOCK_M), across * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in tl.range(0, K, BLOCK_K, num_stages=3):
        k = start + tl.arange(0, BLOCK_K)
        left, right = _load(a, rows, M, k, K, A_EXPONENT_BITS), _load(b, cols, N, k, K, B_EXPONENT_BITS)
        # Outside the dot, with a bound that stops Triton from folding it back in: only Hopper honours the bound itself.
        total += tl.dot(left, tl.trans(right), max_num_imprecise_acc=BLOCK_K)
    scale_a, scale_b, bias = load_scaling(scaling, rows, cols, sizes)
    values = scale_and_round(total, scale_a, scale_b, bias, DTYPE)
    store(values, rows[:, None], cols[None, :], in_bounds(rows[:, None], cols[None, :], sizes), output)
