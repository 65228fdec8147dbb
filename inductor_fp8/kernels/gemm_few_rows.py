"""The Hopper GEMM for few rows, which is bound by reading the weights once.

It computes the transposed product, because a tensor-core instruction needs 64 rows but only 8 columns. A program
with 64 weight rows of its own would leave most multiprocessors idle on a small layer, so it may take 64 / SLICES rows
and stack SLICES slices of K to fill the instruction. Only the diagonal blocks of that product are wanted, but the
tensor cores have time to spare, and unlike a split over programs this needs no workspace and no second launch.

It also serves 16-bit inputs: only the left operand can come from registers, where the weights are widened.
"""

import triton
import triton.language as tl

from .gemm_common import (
    find_layer,
    group_scales,
    in_bounds,
    load_by_column,
    load_by_row,
    own_span,
    pick,
    rows_of_share,
    scale_and_round,
    tile_position,
)
from .intrinsics import let_next_kernel_start, prefetch_run_to_l2, wait_for_previous_kernel, widen_fp8
from .quantize_math import encode, largest_magnitude, scale_for


@triton.jit
def _stack(first: tl.tensor, ROWS: tl.constexpr, SLICES: tl.constexpr, APART: tl.constexpr) -> tl.tuple:
    """ROWS rows, once for each slice: their numbers, and where their slices start."""
    if APART:
        rows, slices = tl.arange(0, ROWS)[None, :], tl.arange(0, SLICES)[:, None]
    else:
        rows, slices = tl.arange(0, SLICES * ROWS) % ROWS, tl.arange(0, SLICES * ROWS) // ROWS
    return first + rows, slices * 128


@triton.jit
def _load(pointers: tl.tensor, exists: tl.tensor, k: tl.tensor, K: tl.tensor, HAS_TAIL: tl.constexpr) -> tl.tensor:
    """With one warp to a scheduler, every instruction of the loop counts, and a mask takes several for each load."""
    return tl.load(pointers, exists & (k < K) if HAS_TAIL else exists, other=0.0)


@triton.jit
def _load_slices(operand: tl.tuple, stack: tl.tuple, step: tl.tuple, HAS_TAIL: tl.constexpr) -> tl.tensor:
    rows, starts, exists = stack
    k, K = step
    within = starts.expand_dims(-1) + tl.arange(0, 128)
    pointers = operand[0] + rows.expand_dims(-1).to(tl.int64) * operand[1] + within
    return _load(pointers + k, exists.expand_dims(-1), within, K - k, HAS_TAIL)


@triton.jit
def _load_group_scales(
    scale: tl.tuple, layer: tl.tensor, stack: tl.tuple, step: tl.tuple, HAS_TAIL: tl.constexpr
) -> tl.tensor:
    rows, starts, exists = stack
    k, K = step
    pointers = group_scales(scale, layer, rows, starts) + tl.cast(k >> 7, tl.int64) * scale[2]
    return _load(pointers, exists, starts, K - k, HAS_TAIL)


@triton.jit
def _times_input_scales(
    partial: tl.tensor, scale: tl.tuple, stack: tl.tuple, step: tl.tuple, HAS_TAIL: tl.constexpr
) -> tl.tensor:
    """Each thread loads one scale, or else Triton leaves them all to four threads. Neighbouring lanes load copies of
    the same one, since a warp's load takes a turn of the L1 for each cache line that it touches."""
    HEIGHT: tl.constexpr = partial.shape[0]
    WIDTH: tl.constexpr = partial.shape[1]
    COPIES: tl.constexpr = max(1, 2 * HEIGHT // WIDTH)
    rows, starts, exists = stack
    copies = (rows[:, None] + tl.zeros((1, COPIES), tl.int32), starts[:, None], exists[:, None])
    scales = tl.trans(_load_group_scales(scale, 0, copies, step, HAS_TAIL))
    return (partial.reshape(HEIGHT // COPIES, COPIES, WIDTH) * scales[None, :, :]).reshape(HEIGHT, WIDTH)


@triton.jit
def _prefetch_weights(
    b: tl.tuple, place: tl.tuple, span: tl.tuple, PARTS: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr
) -> None:
    """Each row's first BYTES in `span`. Unlike a load, this is harmless while the previous kernel may still write."""
    layer, first, width = place
    rows, starts = first + tl.arange(0, 256) % ROWS, span[0] + tl.arange(0, 256) // ROWS * (BYTES * ROWS // 256)
    size = tl.where(rows < width, tl.minimum(span[1] - starts, BYTES * ROWS // 256), 0)
    for part in tl.static_range(PARTS):
        prefetch_run_to_l2(pick(b[0], layer + part) + rows.to(tl.int64) * b[1] + starts, size)


@triton.jit
def _own_row_scales(a: tl.tuple, rows: tl.tensor, sizes: tl.tuple, cap: tl.tensor) -> tl.tensor:
    STEP: tl.constexpr = 16384 // rows.shape[0]
    amax = tl.zeros((rows.shape[0], 1), tl.int32)
    for start in range(0, sizes[2], STEP):
        k = start + tl.arange(0, STEP)[None, :]
        mask = (rows < sizes[0])[:, None] & (k < sizes[2])
        amax = tl.maximum(amax, largest_magnitude(tl.load(a[0] + rows.to(tl.int64)[:, None] * a[1] + k, mask, 0.0), 1))
    return scale_for(amax, cap, tl.float8e4nv)


@triton.jit
def _sum_of_slices(total: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    if len(total.shape) == 3:
        total = tl.sum(total, 0)
    elif SLICES > 1:
        BLOCK_N: tl.constexpr = total.shape[0] // SLICES
        BLOCK_M: tl.constexpr = total.shape[1] // SLICES
        b_slice, a_slice = tl.arange(0, SLICES * BLOCK_N) // BLOCK_N, tl.arange(0, SLICES * BLOCK_M) // BLOCK_M
        diagonal = tl.where(b_slice[:, None] == a_slice[None, :], total, 0.0)
        total = tl.sum(tl.sum(diagonal.reshape(SLICES, BLOCK_N, SLICES, BLOCK_M), 2), 0)
    return tl.trans(total)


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
    APART: tl.constexpr,
    HAS_TAIL: tl.constexpr,
    PREFETCH: tl.constexpr,
    IS_SPLIT: tl.constexpr,
) -> None:
    M, N, K = sizes[0], sizes[1], sizes[2]
    PARTS: tl.constexpr = len(b[0]) // len(sizes[3])
    A_SCALE: tl.constexpr = scaling[0][0]
    tiles_down, tiles_across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    if BLOCK_M > 64:
        down, across = tile_position(tl.program_id(0), tiles_down, tiles_across, 16)
    else:
        down, across = tl.program_id(0) % tiles_down, tl.program_id(0) // tiles_down
    layer, first_weight, width = find_layer(sizes, across * BLOCK_N)
    start, end = own_span(K, SLICES * 128, IS_SPLIT)
    if PREFETCH > 0:
        _prefetch_weights(b, (layer, first_weight, width), (start, end), PARTS, BLOCK_N, PREFETCH)
    wait_for_previous_kernel()
    let_next_kernel_start()
    if tl.program_id(0) >= tiles_down * tiles_across:
        return

    rows, cols = down * BLOCK_M + tl.arange(0, BLOCK_M), across * BLOCK_N + tl.arange(0, BLOCK_N)
    a_rows, a_starts = _stack(down * BLOCK_M, BLOCK_M, SLICES, APART)
    b_rows, b_starts = _stack(first_weight, BLOCK_N, SLICES, APART)
    if BLOCK_M > 64:  # sixteen masks would be computed anew in each step, so the rows past the end repeat the first
        a_stack = a_rows % M, a_starts, tl.full(a_rows.shape, True, tl.int1)
    else:
        a_stack = a_rows, a_starts, a_rows < M
    # Past the end, the tile before is read again. Copies of one row would queue for the same line of the L2.
    b_rows = tl.minimum(tl.where(b_rows < width, b_rows, tl.maximum(b_rows - BLOCK_N, 0)), width - 1)
    b_stack = b_rows, b_starts, tl.full(b_rows.shape, True, tl.int1)
    by_column: tl.tuple = ()
    totals: tl.tuple = ()
    for part in tl.static_range(PARTS):
        by_column += (load_by_column(scaling, layer + part, first_weight + tl.arange(0, BLOCK_N), width),)
        totals += (tl.zeros((SLICES, BLOCK_N, BLOCK_M) if APART else (SLICES * BLOCK_N, SLICES * BLOCK_M), tl.float32),)
    if A_SCALE == "own row":
        scale_a = _own_row_scales(a, rows, sizes, scaling[0][1]).reshape(BLOCK_M)
        divisor = tl.broadcast_to(scale_a[None, :], (SLICES, BLOCK_M)).reshape(SLICES * BLOCK_M, 1)
    else:
        scale_a = load_by_row(scaling[0], 0, rows, M, 1)

    tl.assume(end > start)  # or ptxas, seeing totals that may skip the loop, waits for each product before the next
    for k in tl.range(start, end, SLICES * 128, num_stages=STAGES):
        inputs = _load_slices(a, a_stack, (k, K), HAS_TAIL)
        if A_SCALE == "own group":
            divisor = scale_for(largest_magnitude(inputs, 1), scaling[0][1], tl.float8e4nv)
        if A_SCALE == "own group" or A_SCALE == "own row":
            inputs = encode(inputs, divisor, scaling[0][1], tl.float8e4nv)
        inputs = inputs.permute(0, 2, 1) if APART else tl.trans(inputs)
        sums: tl.tuple = ()
        for part in tl.static_range(PARTS):
            weights = _load_slices((pick(b[0], layer + part), b[1]), b_stack, (k, K), HAS_TAIL)
            if A_SCALE == "none":
                weights = widen_fp8(weights, inputs.dtype, 4 if APART else 2)
            if A_SCALE == "group" or A_SCALE == "own group" or scaling[1][0] == "group":
                partial = tl.dot(weights, inputs, max_num_imprecise_acc=128)
                if A_SCALE == "group":
                    partial = _times_input_scales(partial, scaling[0], a_stack, (k, K), HAS_TAIL)
                elif A_SCALE == "own group":
                    partial *= tl.trans(divisor)
                if scaling[1][0] == "group":
                    partial *= _load_group_scales(scaling[1], layer + part, b_stack, (k, K), HAS_TAIL).expand_dims(-1)
                sums += (totals[part] + partial,)
            else:
                sums += (tl.dot(weights, inputs, totals[part], max_num_imprecise_acc=128),)
        totals = sums

    values: tl.tuple = ()
    for part in tl.static_range(PARTS):
        values += (scale_and_round(_sum_of_slices(totals[part], SLICES), scale_a, by_column[part], DTYPE),)
    rows, cols = rows[:, None], cols[None, :]
    store(values, rows_of_share(rows, M, IS_SPLIT), cols, in_bounds(rows, cols, sizes), output)
