"""The Hopper GEMM for few rows, which is bound by reading the weights once.

It computes the transposed product, because a tensor-core instruction needs 64 rows but only 8 columns. A program
with 64 weight rows of its own would leave most multiprocessors idle on a small layer, so it may take 64 / SLICES rows
and stack SLICES slices of K to fill the instruction. Only the diagonal blocks of that product are wanted, but the
tensor cores have time to spare, and this split of K needs no workspace, no atomics and no second launch.
"""

import triton
import triton.language as tl

from .gemm_common import in_bounds, load_scaling, scale_and_round
from .intrinsics import let_next_kernel_start, wait_for_previous_kernel


@triton.jit
def _stacked_slices(
    operand: tl.tuple, first: tl.tensor, size: tl.tensor, ROWS: tl.constexpr, SLICES: tl.constexpr
) -> tl.tuple:
    """Pointers to ROWS rows, once for each slice, with each element's k and whether its row exists."""
    stacked = tl.arange(0, SLICES * ROWS)[:, None]
    rows = first + stacked % ROWS
    k = stacked // ROWS * 128 + tl.arange(0, 128)[None, :]
    return operand[0] + rows.to(tl.int64) * operand[1] + k, k, rows < size


@triton.jit
def few_rows_gemm(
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
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    M, N, K = sizes
    tiles_down = tl.cdiv(M, BLOCK_M)
    first_row, first_col = tl.program_id(0) % tiles_down * BLOCK_M, tl.program_id(0) // tiles_down * BLOCK_N
    wait_for_previous_kernel()
    let_next_kernel_start()
    if first_col >= N:
        return

    rows, cols = first_row + tl.arange(0, BLOCK_M), first_col + tl.arange(0, BLOCK_N)
    scale_a, scale_b, bias = load_scaling(scaling, rows, cols, sizes)
    a_pointers, a_k, a_exists = _stacked_slices(a, first_row, M, BLOCK_M, SLICES)
    b_pointers, b_k, b_exists = _stacked_slices(b, first_col, N, BLOCK_N, SLICES)
    total = tl.zeros((SLICES * BLOCK_N, SLICES * BLOCK_M), tl.float32)
    for k in tl.range(0, K, SLICES * 128, num_stages=STAGES):
        weights = tl.load(b_pointers + k, b_exists & (b_k < K - k), other=0.0)
        inputs = tl.load(a_pointers + k, a_exists & (a_k < K - k), other=0.0)
        total = tl.dot(weights, tl.trans(inputs), total, max_num_imprecise_acc=128)

    if SLICES > 1:
        b_slice, a_slice = tl.arange(0, SLICES * BLOCK_N) // BLOCK_N, tl.arange(0, SLICES * BLOCK_M) // BLOCK_M
        diagonal = tl.where(b_slice[:, None] == a_slice[None, :], total, 0.0)
        total = tl.sum(tl.sum(diagonal.reshape(SLICES, BLOCK_N, SLICES, BLOCK_M), 2), 0)
    values = scale_and_round(tl.trans(total), scale_a, scale_b, bias, DTYPE)
    store(values, rows[:, None], cols[None, :], in_bounds(rows[:, None], cols[None, :], sizes), output)
