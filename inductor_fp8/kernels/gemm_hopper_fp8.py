"""How the Hopper GEMM's multipliers compute a tile from an FP8 input.

Each has 64 rows of every band. While one adds its partial product to its fp32 total, the other has the tensor cores. A
multiplier has up to two totals: for two bands of the input, or for the two weights of a pair.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from .gemm_common import load_by_column, load_by_row, own_span, scale_and_round
from .gemm_hopper_outbox import hand_over, store_own_slab
from .gemm_hopper_ring import next_turn
from .gemm_hopper_scales import block_scales, read_block_scale, read_scales, wait_for_scales
from .gemm_hopper_schedule import slid_row, slid_weights
from .intrinsics import hide_constant

# ptxas keeps tensor-core results above register 23. With fewer registers than this, three accumulators no longer fit
# there, and it spills.
_ROOM_FOR_THREE = gl.constexpr(224 if triton.__version__.startswith("3.6.") else 232)


@gluon.jit
def _start_product(
    ring: gl.tuple, turn: gl.tensor, BAND: gl.constexpr, PART: gl.constexpr, MULTIPLIER: gl.constexpr, into: gl.tensor
) -> gl.base_value:
    """Start overwriting `into` with one stage's product. The tensor cores never sum more than that 128 of K."""
    STAGES: gl.constexpr = ring[2].shape[0]
    a = ring[0].index(BAND * STAGES + (turn >> 1)).slice(64 * MULTIPLIER, 64)
    b = ring[1].index(PART * STAGES + (turn >> 1)).permute((1, 0))
    return warpgroup_mma(a, b, into, use_acc=False, is_async=True)


@gluon.jit
def _step_scales(
    shelf: gl.tuple,
    place: gl.tensor,
    scale_b: gl.tuple,
    weights: gl.tuple,
    k: gl.tensor,
    SLAB: gl.constexpr,
    PART: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tensor:
    """What one step's product is multiplied by. ptxas waits for a read of the shelf in the middle of the next product,
    and for a global load after it. But a global load cannot be held for a step."""
    factor = 1.0
    if scale_b[0] == "group":
        factor = (
            read_block_scale(shelf, place, MMA) if len(shelf) > 3 else gl.load(block_scales(scale_b, weights, k, PART))
        )
    if len(shelf) > 0:
        factor = read_scales(shelf, place, SLAB, MMA) * factor
    return factor


@gluon.jit
def _sum_reading_ahead(
    ring: gl.tuple,
    shelf: gl.tuple,
    scale_b: gl.tuple,
    MULTIPLIER: gl.constexpr,
    span: gl.tuple,
    counters: gl.tuple,
    zeros: gl.tensor,
) -> gl.tuple:
    """With one product a step, barriers and reads between two products would leave the tensor cores idle. So those of
    the steps before and after are dealt with while a product runs."""
    loaded, consumed = ring[2], ring[3]
    MMA: gl.constexpr = zeros.type.layout
    start, end = span
    turn, place = counters
    total, partial = zeros, zeros
    previous = turn * 0  # not `turn`: Triton would see no change in the loop, and release the same stage for ever
    mbarrier.wait(loaded.index(turn >> 1), turn & 1)
    wait_for_scales(shelf, place)
    factor = _step_scales(shelf, place, scale_b, (), start, MULTIPLIER, 0, MMA)
    for k in range(start, hide_constant(end), 128):
        started = _start_product(ring, turn, 0, 0, MULTIPLIER, partial)
        mbarrier.arrive(consumed.index(previous >> 1), pred=k > start)
        previous, turn, place = turn, next_turn(turn, loaded.shape[0]), place + 1
        next_factor = factor
        if k + 128 < end:
            wait_for_scales(shelf, place)
            next_factor = _step_scales(shelf, place, scale_b, (), k + 128, MULTIPLIER, 0, MMA)
        # Outside the branch, or the barrier that Triton puts after an arrival would move in front of the next product.
        mbarrier.wait(loaded.index(turn >> 1), turn & 1, pred=k + 128 < end)
        partial = warpgroup_mma_wait(0, (started,))
        total += partial * factor
        factor = next_factor
    mbarrier.arrive(consumed.index(previous >> 1))
    return total, turn, place


@gluon.constexpr_function
def _column_pairs_layout(block_n: int) -> gl.SliceLayout:
    """Two values for each accumulator column, in the threads that hold that column."""
    registers = [[0, 0, 1], [0, 1, 0], [8, 0, 0], *([0, 8 << bit, 0] for bit in range(block_n.bit_length() - 4))]
    lanes = [[0, 2, 0], [0, 4, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    return gl.SliceLayout(
        0, gl.DistributedLinearLayout(registers, lanes, [[16, 0, 0], [32, 0, 0]], [], [64, block_n, 2])
    )


@gluon.jit
def _spread_columns(by_column: gl.tuple, MMA: gl.constexpr) -> gl.tuple:
    scale_b, bias = gl.split(gl.convert_layout(gl.join(*by_column), _column_pairs_layout(by_column[0].shape[0])))
    COLUMNS: gl.constexpr = gl.SliceLayout(0, MMA)
    return gl.convert_layout(scale_b, COLUMNS, assert_trivial=True), gl.convert_layout(
        bias, COLUMNS, assert_trivial=True
    )


@gluon.jit
def multiply_fp8_tile(
    ring: gl.tuple,
    shelf: gl.tuple,
    scaling: gl.tuple,
    outbox: gl.tuple,
    storing: gl.tuple,
    MULTIPLIER: gl.constexpr,
    REGISTERS: gl.constexpr,
    sizes: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    counters: gl.tuple,
    bands_done: gl.tensor,
    is_last: gl.tensor,
    BANDS: gl.constexpr,
) -> gl.tuple:
    loaded, consumed = ring[2], ring[3]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    # The second total's band and weight. Both are 0 if there is none.
    BAND: gl.constexpr = BANDS - 1
    PART: gl.constexpr = ring[1].shape[0] // loaded.shape[0] - 1
    MMA: gl.constexpr = gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, BLOCK_N, 32])
    partial = gl.zeros((64, BLOCK_N), gl.float32, MMA)
    SHARES: gl.constexpr = storing[5]
    weights = slid_weights(col, sizes)
    start, end = own_span(sizes[2], 128, sizes[4])
    turn, place = counters

    # The first stage goes straight into the totals, unless it has scales of its own.
    STARTS_IN_TOTALS: gl.constexpr = scaling[0][0] != "group" and scaling[1][0] != "group"
    first, second = partial, partial
    if STARTS_IN_TOTALS:
        mbarrier.wait(loaded.index(turn >> 1), turn & 1)
        started = _start_product(ring, turn, 0, 0, MULTIPLIER, partial)
        if BAND + PART:
            also_started = _start_product(ring, turn, BAND, PART, MULTIPLIER, partial)
    # The columns' scales are spread one to a thread until the tile is done: the accumulators leave no room for more.
    own_row, rows = row + 64 * MULTIPLIER, gl.arange(0, 64, gl.SliceLayout(1, MMA))
    cols = weights[1] + gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [4], [0]))
    first_rows = load_by_row(scaling[0], 0, slid_row(own_row, sizes) + rows, sizes[0], 1)
    first_cols = load_by_column(scaling, weights[0], cols, weights[2])
    second_rows = load_by_row(scaling[0], 0, slid_row(own_row + 128, sizes) + rows, sizes[0], 1) if BAND else first_rows
    second_cols = load_by_column(scaling, weights[0] + 1, cols, weights[2]) if PART else first_cols
    if STARTS_IN_TOTALS:
        if BAND + PART:
            first, second = warpgroup_mma_wait(0, (started, also_started))
            if REGISTERS < _ROOM_FOR_THREE:
                second += 0.0  # moves it to ordinary registers
        else:
            first = warpgroup_mma_wait(0, (started,))
        mbarrier.arrive(consumed.index(turn >> 1))
        turn = next_turn(turn, loaded.shape[0])

    if len(shelf) > 3:
        first, turn, place = _sum_reading_ahead(ring, shelf, scaling[1], MULTIPLIER, (start, end), counters, partial)
    else:
        for k in range(start + 128 * STARTS_IN_TOTALS, hide_constant(end), 128):
            mbarrier.wait(loaded.index(turn >> 1), turn & 1)
            if len(shelf) > 0:
                wait_for_scales(shelf, place)
            # Before the products, which leave shared memory little time for other reads.
            factor = _step_scales(shelf, place, scaling[1], weights, k, MULTIPLIER, 0, MMA)
            if BAND + PART:
                second_factor = _step_scales(shelf, place, scaling[1], weights, k, 2 * BAND + MULTIPLIER, PART, MMA)
            partial = warpgroup_mma_wait(0, (_start_product(ring, turn, 0, 0, MULTIPLIER, partial),))
            if BAND + PART:
                first += partial * factor
                partial = warpgroup_mma_wait(0, (_start_product(ring, turn, BAND, PART, MULTIPLIER, partial),))
            mbarrier.arrive(consumed.index(turn >> 1))
            if BAND + PART:
                second += partial * second_factor
            else:
                first += partial * factor
            turn, place = next_turn(turn, loaded.shape[0]), place + 1

    by_column = _spread_columns(first_cols, MMA)
    first_slab = scale_and_round(first, first_rows, by_column, outbox[0].dtype)
    if PART:
        by_column = _spread_columns(second_cols, MMA)
    if BAND + PART:
        second_slab = scale_and_round(second, second_rows, by_column, outbox[0].dtype)
    hand_over((first_slab, second_slab) if PART else (first_slab,), outbox, bands_done, MULTIPLIER)
    if BAND:
        hand_over((second_slab,), outbox, bands_done + 1, MULTIPLIER)
    if SHARES:
        store_own_slab(outbox, storing, sizes, (row + 128 * BAND, col, bands_done + BANDS), MULTIPLIER)
    return turn, place + 3 & -4
