"""The Hopper GEMM for many rows: persistent and warp-specialised, in Gluon.

Four roles walk the same tiles, coupled only by barriers in shared memory:

    one loader warp      copies 128 of K at a time into a ring of stages, by TMA
    two multipliers      each a warp group with 64 rows of every band. While one adds its partial product to its fp32
                         total, the other has the tensor cores. They scale and round, and leave slabs in the outbox
    one storer           a warp group that takes the slabs through `store`, epilogue included, while the next tile is
                         multiplied. It has its own registers, so no epilogue can make the accumulators spill
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .gemm_common import in_bounds, load_scaling, load_vector, scale_and_round
from .gemm_hopper_schedule import for_each_tile
from .intrinsics import let_next_kernel_start, wait_for_previous_kernel

# ptxas keeps tensor-core results above register 23. With fewer registers than this, three accumulators no longer fit
# there, and it spills.
_ROOM_FOR_THREE = gl.constexpr(224 if triton.__version__.startswith("3.6.") else 232)

# Both have new names in Triton 3.9.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _next_turn(turn: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    """A turn at the ring is 2 * stage + phase: one register, and no division."""
    return gl.where(turn >= 2 * STAGES - 2, (turn & 1) ^ 1, turn + 2)


@gluon.jit
def _outbox_slot(outbox: gl.tuple, band: gl.tensor, multiplier: gl.tensor) -> gl.tuple:
    """Where a multiplier leaves its slab of the program's `band`-th band, and the phase of that slot's barriers."""
    SLOTS: gl.constexpr = outbox[0].shape[0] // 2
    return band % SLOTS * 2 + multiplier, band // SLOTS & 1


@gluon.jit
def _load_tile(
    arguments: gl.tuple,
    sizes: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    turn: gl.tensor,
    bands_done: gl.tensor,
    is_last: gl.tensor,
    BANDS: gl.constexpr,
) -> gl.tensor:
    a, b, ring = arguments
    a_stages, b_stages, loaded, consumed = ring
    STAGES: gl.constexpr = b_stages.shape[0]
    for k in range(0, sizes[2], 128):
        stage = turn >> 1
        mbarrier.wait(consumed.index(stage), (turn & 1) ^ 1)
        mbarrier.expect(loaded.index(stage), (128 * BANDS + b_stages.shape[1]) * 128)
        _tma_load(b, [col, k], loaded.index(stage), b_stages.index(stage))
        for band in gl.static_range(BANDS):
            _tma_load(a, [row + 128 * band, k], loaded.index(stage), a_stages.index(band * STAGES + stage))
        turn = _next_turn(turn, STAGES)
    return turn


@gluon.jit
def _start_product(
    ring: gl.tuple, turn: gl.tensor, BAND: gl.constexpr, MULTIPLIER: gl.constexpr, registers: gl.tensor
) -> gl.base_value:
    """Start overwriting `registers` with one stage's product. The tensor cores never sum more than that 128 of K."""
    stage = turn >> 1
    a = ring[0].index(BAND * ring[1].shape[0] + stage).slice(64 * MULTIPLIER, 64)
    return warpgroup_mma(a, ring[1].index(stage).permute((1, 0)), registers, use_acc=False, is_async=True)


@gluon.constexpr_function
def _column_pairs_layout(block_n: int) -> gl.SliceLayout:
    """Two values for each accumulator column, in the threads that hold that column."""
    registers = [[0, 0, 1], [0, 1, 0], [8, 0, 0], *([0, 8 << bit, 0] for bit in range(block_n.bit_length() - 4))]
    lanes = [[0, 2, 0], [0, 4, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    return gl.SliceLayout(
        0, gl.DistributedLinearLayout(registers, lanes, [[16, 0, 0], [32, 0, 0]], [], [64, block_n, 2])
    )


@gluon.jit
def _hand_over(slab: gl.tensor, outbox: gl.tuple, band: gl.tensor, MULTIPLIER: gl.constexpr) -> None:
    slabs, filled, emptied = outbox
    slot, phase = _outbox_slot(outbox, band, MULTIPLIER)
    mbarrier.wait(emptied.index(slot), phase ^ 1)
    slabs.index(slot).store(slab)
    mbarrier.arrive(filled.index(slot))


@gluon.jit
def _multiply_tile(
    arguments: gl.tuple,
    sizes: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    turn: gl.tensor,
    bands_done: gl.tensor,
    is_last: gl.tensor,
    BANDS: gl.constexpr,
) -> gl.tensor:
    ring, scaling, outbox = arguments[0], arguments[1], arguments[2]
    MULTIPLIER: gl.constexpr = arguments[3]
    REGISTERS: gl.constexpr = arguments[4]
    loaded, consumed = ring[2], ring[3]
    STAGES: gl.constexpr = ring[1].shape[0]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, BLOCK_N, 32])
    partial = gl.zeros((64, BLOCK_N), gl.float32, MMA)

    # The first stage goes straight into the totals, and hides the loads of the scales. Those are spread one to a
    # thread until the tile is done, since the accumulators leave no room for more.
    mbarrier.wait(loaded.index(turn >> 1), turn & 1)
    first_upper = _start_product(ring, turn, 0, MULTIPLIER, partial)
    if BANDS == 2:
        first_lower = _start_product(ring, turn, 1, MULTIPLIER, partial)
    rows = row + 64 * MULTIPLIER + gl.arange(0, 64, gl.SliceLayout(1, MMA))
    cols = col + gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [4], [0]))
    upper_scale, scale_b, bias = load_scaling(scaling, rows, cols, sizes)
    if BANDS == 2:
        lower_scale = load_vector(scaling[0], rows + 128, sizes[0])
        upper, lower = warpgroup_mma_wait(0, (first_upper, first_lower))
        if REGISTERS < _ROOM_FOR_THREE:
            lower += 0.0  # moves it to ordinary registers
    else:
        upper = warpgroup_mma_wait(0, (first_upper,))
    mbarrier.arrive(consumed.index(turn >> 1))
    turn = _next_turn(turn, STAGES)

    # The program id is 0, and hides a constant K: a loop that is seen to turn once is flattened, and then ptxas spills.
    for _ in range(128, sizes[2] + gl.program_id(1), 128):
        mbarrier.wait(loaded.index(turn >> 1), turn & 1)
        partial = warpgroup_mma_wait(0, (_start_product(ring, turn, 0, MULTIPLIER, partial),))
        if BANDS == 2:
            upper += partial
            partial = warpgroup_mma_wait(0, (_start_product(ring, turn, 1, MULTIPLIER, partial),))
        mbarrier.arrive(consumed.index(turn >> 1))
        if BANDS == 2:
            lower += partial
        else:
            upper += partial
        turn = _next_turn(turn, STAGES)

    scale_b, bias = gl.split(gl.convert_layout(gl.join(scale_b, bias), _column_pairs_layout(BLOCK_N)))
    scale_b = gl.convert_layout(scale_b, gl.SliceLayout(0, MMA), assert_trivial=True)
    bias = gl.convert_layout(bias, gl.SliceLayout(0, MMA), assert_trivial=True)
    upper_slab = scale_and_round(upper, upper_scale, scale_b, bias, outbox[0].dtype)
    if BANDS == 2:
        lower_slab = scale_and_round(lower, lower_scale, scale_b, bias, outbox[0].dtype)
    _hand_over(upper_slab, outbox, bands_done, MULTIPLIER)
    if BANDS == 2:
        _hand_over(lower_slab, outbox, bands_done + 1, MULTIPLIER)
    return turn


@gluon.jit
def _store_slab(
    slab: gl.shared_memory_descriptor,
    row: gl.tensor,
    col: gl.tensor,
    sizes: gl.tuple,
    output: gl.tuple,
    store: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    """ROWS rows at a time, in a real loop: an unrolled epilogue would push the multipliers out of the code cache."""
    BLOCK_N: gl.constexpr = slab.shape[1]
    WIDE: gl.constexpr = gl.BlockedLayout([1, 8], [256 // BLOCK_N, BLOCK_N // 8], [4, 1], [1, 0])
    cols = (col + gl.arange(0, BLOCK_N, gl.SliceLayout(0, WIDE)))[None, :]
    pieces = _reinterpret(slab, slab.dtype, [64 // ROWS, ROWS, BLOCK_N], slab.layout)
    for piece in range(64 // ROWS):
        rows = (row + ROWS * piece + gl.arange(0, ROWS, gl.SliceLayout(1, WIDE)))[:, None]
        store(pieces.index(piece).load(WIDE), rows, cols, in_bounds(rows, cols, sizes), output)


@gluon.jit
def _store_tile(
    arguments: gl.tuple,
    sizes: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    turn: gl.tensor,
    bands_done: gl.tensor,
    is_last: gl.tensor,
    BANDS: gl.constexpr,
) -> gl.tensor:
    outbox, output = arguments[0], arguments[1]
    store: gl.constexpr = arguments[2]
    prefetch: gl.constexpr = arguments[3]
    PIECE: gl.constexpr = arguments[4]
    slabs, filled, emptied = outbox
    BLOCK_N: gl.constexpr = slabs.shape[2]

    # Not before the first slab is there: during a long K loop the operands would push these lines out again.
    slot, phase = _outbox_slot(outbox, bands_done, 0)
    mbarrier.wait(filled.index(slot), phase)
    SECTORS: gl.constexpr = gl.BlockedLayout([1, 1], [1024 // BLOCK_N, BLOCK_N // 32], [4, 1], [1, 0])
    rows = (row + gl.arange(0, 128 * BANDS, gl.SliceLayout(1, SECTORS)))[:, None]
    cols = (col + 32 * gl.arange(0, BLOCK_N // 32, gl.SliceLayout(0, SECTORS)))[None, :]
    prefetch(rows, cols, in_bounds(rows, cols, sizes), output)

    for slab in range(2 * (BANDS - is_last.to(gl.int32))):
        slot, phase = _outbox_slot(outbox, bands_done + slab // 2, slab % 2)
        mbarrier.wait(filled.index(slot), phase)
        _store_slab(slabs.index(slot), row + 64 * slab, col, sizes, output, store, PIECE // BLOCK_N)
        mbarrier.arrive(emptied.index(slot))
    return turn


@gluon.jit
def _loader(a: gl.base_value, b: gl.base_value, ring: gl.tuple, sizes: gl.tuple, BANDS: gl.constexpr) -> None:
    for_each_tile(_load_tile, (a, b, ring), sizes, BANDS, ring[1].shape[1])


@gluon.jit
def _multiplier(
    arguments: gl.tuple, output: gl.tuple, store: gl.constexpr, sizes: gl.tuple, BANDS: gl.constexpr
) -> None:
    outbox = arguments[2]
    row, col, bands_done = for_each_tile(_multiply_tile, arguments, sizes, BANDS, outbox[0].shape[2])
    if bands_done > 0:
        # Nothing is left to multiply, so store the last band here, beside the storer.
        slot, _ = _outbox_slot(outbox, bands_done - 1, arguments[3])
        _store_slab(outbox[0].index(slot), row + 64 * arguments[3], col, sizes, output, store, 32)


@gluon.jit
def _storer(arguments: gl.tuple, sizes: gl.tuple, BANDS: gl.constexpr) -> None:
    for_each_tile(_store_tile, arguments, sizes, BANDS, arguments[0][0].shape[2])


@gluon.jit
def hopper_gemm(
    a: gl.base_value,
    b: gl.base_value,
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
) -> None:
    a_stages = gl.allocate_shared_memory(a.dtype, [BANDS * STAGES, 128, 128], a.layout)
    b_stages = gl.allocate_shared_memory(b.dtype, [STAGES, BLOCK_N, 128], b.layout)
    slabs = gl.allocate_shared_memory(DTYPE, [2 * SLOTS, 64, BLOCK_N], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    ring = (a_stages, b_stages, _barriers(STAGES, 1), _barriers(STAGES, 2))
    outbox = (slabs, _barriers(2 * SLOTS, 1), _barriers(2 * SLOTS, 1))
    fence_async_shared()
    wait_for_previous_kernel()
    let_next_kernel_start()
    # The storer gets what is left of 512 registers a lane: 40, enough for 16 elements a thread, or more for 32.
    PIECE: gl.constexpr = 128 * (16 if REGISTERS >= 224 else 32)
    gl.warp_specialize(
        [
            (_storer, ((outbox, output, store, prefetch, PIECE), sizes, BANDS)),
            (_multiplier, ((ring, scaling, outbox, 0, REGISTERS), output, store, sizes, BANDS)),
            (_multiplier, ((ring, scaling, outbox, 1, REGISTERS), output, store, sizes, BANDS)),
            (_loader, (a, b, ring, sizes, BANDS)),
        ],
        [4, 4, 1],
        [REGISTERS, REGISTERS, 24],
    )
