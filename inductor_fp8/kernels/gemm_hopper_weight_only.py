"""How the Hopper GEMM's multipliers compute a tile from a 16-bit input.

Only the left operand of a product can come from registers, where the weights are widened. So each multiplier takes 64
of the tile's weight rows, and computes their transposed product with every band. 16-bit products are summed in full
fp32, and so go straight into the totals.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from .gemm_common import load_by_column, own_span
from .gemm_hopper_outbox import hand_over
from .gemm_hopper_ring import next_turn
from .gemm_hopper_schedule import slid_weights
from .intrinsics import hide_constant, widen_fp8

_MMA = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))


@gluon.jit
def _widen(ring: gl.tuple, turn: gl.tensor, MULTIPLIER: gl.constexpr) -> gl.tensor:
    mbarrier.wait(ring[2].index(turn >> 1), turn & 1)
    codes = ring[1].index(turn >> 1).slice(64 * MULTIPLIER, 64).load(gl.DotOperandLayout(0, _MMA, 2))
    return widen_fp8(codes, ring[0].dtype, 2)


@gluon.jit
def _start_product(ring: gl.tuple, turn: gl.tensor, weights: gl.tensor, total: gl.tensor) -> gl.base_value:
    return warpgroup_mma(weights, ring[0].index(turn >> 1).permute((1, 0)), total, is_async=True)


@gluon.jit
def _step(ring: gl.tuple, turn: gl.tensor, totals: gl.tuple, MULTIPLIER: gl.constexpr) -> gl.tuple:
    """128 of K. While this multiplier widens its weights, the other has the tensor cores."""
    loaded, consumed = ring[2], ring[3]
    weights = _widen(ring, turn, MULTIPLIER)
    products: gl.tuple = (_start_product(ring, turn, weights, totals[0]),)
    if len(totals) == 2:
        first_turn, turn = turn, next_turn(turn, loaded.shape[0])
        mbarrier.wait(loaded.index(turn >> 1), turn & 1)
        second = _start_product(ring, turn, weights, totals[1])
        products = warpgroup_mma_wait(1, products), second
        mbarrier.arrive(consumed.index(first_turn >> 1))
    following = next_turn(turn, loaded.shape[0])
    last, _ = warpgroup_mma_wait(0, (products[len(totals) - 1], weights))
    mbarrier.arrive(consumed.index(turn >> 1))
    return following, (products[0], last) if len(totals) == 2 else (last,)


@gluon.jit
def multiply_16_bit_tile(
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
    layer, first_weight, width, _ = slid_weights(col, sizes)
    cols = first_weight + 64 * MULTIPLIER + gl.arange(0, 64, gl.SliceLayout(1, _MMA))
    scale, bias = load_by_column(scaling, layer, cols, width)
    start, end = own_span(sizes[2], 128, sizes[4])
    turn, zeros = counters[0], gl.zeros((64, 128), gl.float32, _MMA)
    totals = (zeros, zeros) if BANDS == 2 else (zeros,)
    for _ in range(start, hide_constant(end), 128):
        turn, totals = _step(ring, turn, totals, MULTIPLIER)
    for band in gl.static_range(BANDS):
        slab = gl.fma(totals[band], scale[:, None], bias[:, None]).to(outbox[0].dtype)
        hand_over((gl.permute(slab, (1, 0)),), outbox, bands_done + band, MULTIPLIER)
    return turn, counters[1]
