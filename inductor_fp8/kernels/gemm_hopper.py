"""The Hopper GEMM for many rows: persistent and warp-specialised, in Gluon.

Five roles walk the same tiles, coupled only by barriers in shared memory:

    one loader warp      copies 128 of K at a time into a ring of stages, by TMA
    one fetcher warp     copies the scales, if the input has them for groups
    two multipliers      each a warp group with half of every band. They take turns at the tensor cores, scale and
                         round, and leave slabs in the outbox
    one storer           a warp group that takes the slabs through `store`, epilogue included, while the next tile is
                         multiplied. It has its own registers, so no epilogue can make the accumulators spill
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from .gemm_hopper_fp8 import multiply_fp8_tile
from .gemm_hopper_outbox import make_outbox, store_own_slab, storer
from .gemm_hopper_ring import loader, make_ring
from .gemm_hopper_scales import fetcher, make_shelf
from .gemm_hopper_schedule import for_each_tile
from .gemm_hopper_weight_only import multiply_16_bit_tile
from .intrinsics import let_next_kernel_start, wait_for_previous_kernel


@gluon.jit
def _multiplier(
    parts: gl.tuple, MULTIPLIER: gl.constexpr, REGISTERS: gl.constexpr, sizes: gl.tuple, SCHEDULE: gl.tuple
) -> None:
    """`parts` are the first arguments of the function that multiplies a tile."""
    SHARES: gl.constexpr = parts[4][5]
    multiply_tile: gl.constexpr = multiply_fp8_tile if parts[0][0].dtype.is_fp8() else multiply_16_bit_tile
    last = for_each_tile(
        multiply_tile, (parts[0], parts[1], parts[2], parts[3], parts[4], MULTIPLIER, REGISTERS), sizes, *SCHEDULE
    )
    # Nothing is left to multiply, so the last band is stored here, beside the storer.
    if not SHARES and last[2] > 0:
        store_own_slab(parts[3], parts[4], sizes, last, MULTIPLIER)


@gluon.jit
def _run_roles(
    parts: gl.tuple,
    a: gl.base_value,
    b: gl.tuple,
    sizes: gl.tuple,
    REGISTERS: gl.constexpr,
    WIDE_SCALES: gl.constexpr,
    SCHEDULE: gl.tuple,
) -> None:
    # The storer gets what is left of 512 registers a lane: 40, enough for 16 elements a thread, or more for 32.
    PARTS: gl.constexpr = parts[4][3]
    PIECE: gl.constexpr = 128 * (16 if REGISTERS >= 224 or PARTS == 2 else 32)
    gl.warp_specialize(
        [
            (storer, (parts[3], parts[4], PIECE, sizes, SCHEDULE)),
            (_multiplier, (parts, 0, REGISTERS, sizes, SCHEDULE)),
            (_multiplier, (parts, 1, REGISTERS, sizes, SCHEDULE)),
            (loader, (a, b, parts[0], sizes, SCHEDULE)),
            (fetcher, (parts[2], parts[1], WIDE_SCALES, sizes, SCHEDULE)),
        ],
        [4, 4, 1, 1],
        [REGISTERS, REGISTERS, 24, 24],
    )


@gluon.jit
def hopper_gemm(
    a: gl.base_value,
    b: gl.tuple,
    sizes: gl.tuple,
    scaling: gl.tuple,
    output: gl.tuple,
    store: gl.constexpr,
    prefetch: gl.constexpr,
    DTYPE: gl.constexpr,
    BANDS: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    SLOTS: gl.constexpr,
    REGISTERS: gl.constexpr,
    QUANTIZES: gl.constexpr,
    SHARES: gl.constexpr,
    WIDE_SCALES: gl.constexpr,
    IS_SPLIT: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = len(b[0]) // len(sizes[3])
    # A tile must lie in one block of the weight's scales, or be one group of the result's.
    SLIDING_WIDTH: gl.constexpr = 0 if scaling[1][0] == "group" or QUANTIZES else BLOCK_N
    BOX_ROWS: gl.constexpr = a.block_type.shape[0]
    ring = make_ring(a, b[0], BANDS, PARTS, STAGES)
    outbox = make_outbox(DTYPE, 64, BLOCK_N, SLOTS) if a.dtype.is_fp8() else make_outbox(DTYPE, 128, 64, SLOTS)
    # Reading ahead holds a stage for longer, and the fetcher only keeps up with it if its copies are wide.
    READS_AHEAD: gl.constexpr = WIDE_SCALES and BANDS * PARTS == 1 and STAGES >= 5
    shelf = make_shelf(BANDS, READS_AHEAD) if scaling[0][0] == "group" else ()
    fence_async_shared()
    wait_for_previous_kernel()
    let_next_kernel_start()
    _run_roles(
        (ring, shelf, scaling, outbox, (output, store, prefetch, PARTS, QUANTIZES, SHARES)),
        a,
        b[0],
        (sizes[0], sizes[1], sizes[2], sizes[3], IS_SPLIT, SLIDING_WIDTH, BOX_ROWS),
        REGISTERS,
        WIDE_SCALES,
        (BANDS, BLOCK_N),
    )
