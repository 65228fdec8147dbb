"""The Hopper GEMM's ring of stages in shared memory, and the loader warp that fills it.

A `ring` is (stages of the input, stages of the weights, barriers "loaded", barriers "consumed"). A `turn` at it is
2 * stage + phase: one register, and no division.

A stage holds 128 of K of a whole tile. Two bands of a 16-bit input would leave room for too few such stages, so each of
those takes a stage of its own, with the weights in the first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .gemm_common import own_span, pick
from .gemm_hopper_schedule import for_each_tile, slid_row, slid_weights

# Both have new names in Triton 3.9.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(
    a: gl.base_value, b: gl.tuple, BANDS: gl.constexpr, PARTS: gl.constexpr, STAGES: gl.constexpr
) -> gl.tuple:
    a_stages = gl.allocate_shared_memory(a.dtype, [(BANDS if a.dtype.is_fp8() else 1) * STAGES, 128, 128], a.layout)
    b_stages = gl.allocate_shared_memory(b[0].dtype, [PARTS * STAGES, b[0].block_type.shape[0], 128], b[0].layout)
    return a_stages, b_stages, make_barriers(STAGES, 1), make_barriers(STAGES, 2)


@gluon.jit
def next_turn(turn: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    return gl.where(turn >= 2 * STAGES - 2, (turn & 1) ^ 1, turn + 2)


@gluon.jit
def _load_tile(
    a: gl.base_value,
    b: gl.tuple,
    ring: gl.tuple,
    sizes: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    counters: gl.tuple,
    bands_done: gl.tensor,
    is_last: gl.tensor,
    BANDS: gl.constexpr,
) -> gl.tuple:
    a_stages, b_stages, loaded, consumed = ring
    STAGES: gl.constexpr = loaded.shape[0]
    PARTS: gl.constexpr = b_stages.shape[0] // STAGES
    TOGETHER: gl.constexpr = BANDS if a.dtype.is_fp8() else 1
    INPUT_BYTES: gl.constexpr = TOGETHER * 128 * 128 * a.dtype.primitive_bitwidth // 8
    BOX: gl.constexpr = a.block_type.shape[0]
    boxes = reinterpret(a_stages, a.dtype, [a_stages.shape[0] * 128 // BOX, BOX, 128], a.layout)
    layer, first_weight, _, _ = slid_weights(col, sizes)
    start, end = own_span(sizes[2], 128, sizes[4])
    turn = counters[0]
    for k in range(start, end, 128):
        for first_band in gl.static_range(0, BANDS, TOGETHER):
            stage = turn >> 1
            mbarrier.wait(consumed.index(stage), (turn & 1) ^ 1)
            mbarrier.expect(loaded.index(stage), INPUT_BYTES + (first_band == 0) * PARTS * b_stages.shape[1] * 128)
            for part in gl.static_range(PARTS if first_band == 0 else 0):
                target = b_stages.index(part * STAGES + stage)
                _tma_load(pick(b, layer + part), [first_weight, k], loaded.index(stage), target)
            for within in gl.static_range(0, 128 * TOGETHER, BOX):
                target = boxes.index((within // 128 * STAGES + stage) * (128 // BOX) + within % 128 // BOX)
                _tma_load(a, [slid_row(row + 128 * first_band + within, sizes), k], loaded.index(stage), target)
            turn = next_turn(turn, STAGES)
    return turn, counters[1]


@gluon.jit
def loader(a: gl.base_value, b: gl.tuple, ring: gl.tuple, sizes: gl.tuple, SCHEDULE: gl.tuple) -> None:
    for_each_tile(_load_tile, (a, b, ring), sizes, *SCHEDULE)
