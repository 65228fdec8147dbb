"""The Hopper GEMM's ring of stages in shared memory, and the loader warp that fills it.

A `ring` is (stages of the input, stages of the weights, barriers "loaded", barriers "consumed", the input's group
scales). A `turn` is (2 * stage + phase, the place of this step's group scales): few registers, and no division.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .gemm_common import find_layer, group_scales, pick
from .gemm_hopper_schedule import for_each_tile

# All three have new names in Triton 3.9.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(
    a: gl.base_value,
    b: gl.base_value,
    scale_a: gl.tuple,
    BANDS: gl.constexpr,
    PARTS: gl.constexpr,
    STAGES: gl.constexpr,
) -> gl.tuple:
    a_stages = gl.allocate_shared_memory(a.dtype, [BANDS * STAGES, 128, 128], a.layout)
    b_stages = gl.allocate_shared_memory(b.dtype, [PARTS * STAGES, b.block_type.shape[0], 128], b.layout)
    ring: gl.tuple = (a_stages, b_stages, make_barriers(STAGES, 1), make_barriers(STAGES, 2))
    if scale_a[0] == "group":
        layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        ring += (gl.allocate_shared_memory(gl.float32, [2 * BANDS * STAGES, 4, 64], layout),)
    return ring


@gluon.jit
def next_turn(ring: gl.tuple, turn: gl.tuple) -> gl.tuple:
    STAGES: gl.constexpr = ring[2].shape[0]
    stage, place = turn
    if len(ring) == 5:
        place = gl.where(place == 4 * STAGES - 1, 0, place + 1)
    return gl.where(stage >= 2 * STAGES - 2, (stage & 1) ^ 1, stage + 2), place


@gluon.jit
def first_turn(ring: gl.tuple, turn: gl.tuple) -> gl.tuple:
    """Of a tile, whose group scales start a new set of four."""
    stage, place = turn
    if len(ring) == 5:
        place = gl.where(place > 4 * ring[2].shape[0] - 4, 0, place + 3 & -4)
    return stage, place


@gluon.jit
def read_group_scales(ring: gl.tuple, turn: gl.tuple, SLAB: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Those of the tile's SLAB-th 64 rows."""
    steps = reinterpret(ring[4], gl.float32, [4 * ring[4].shape[0], 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return steps.index(4 * SLAB * ring[2].shape[0] + turn[1]).load(LAYOUT)


@gluon.jit
def _copy_group_scales(
    scale: gl.tuple, ring: gl.tuple, sizes: gl.tuple, row: gl.tensor, k: gl.tensor, turn: gl.tuple, BANDS: gl.constexpr
) -> None:
    """Four steps' at once, since a row's share a sector, and requests to the L2 are what the kernel is short of."""
    LANES: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [1, 1], [0, 1])
    starts = (k + 128 * gl.arange(0, 4, gl.SliceLayout(1, LANES)))[:, None]
    for slab in range(2 * BANDS + gl.program_id(1)):  # the id is 0. Unrolled, the addresses would spill
        rows = (row + 64 * slab + gl.arange(0, 64, gl.SliceLayout(0, LANES)))[None, :]
        target = ring[4].index(slab * ring[2].shape[0] + (turn[1] >> 2))
        _async_load(target, group_scales(scale, 0, rows, starts), (rows < sizes[0]) & (starts < sizes[2]))
    async_copy.mbarrier_arrive(ring[2].index(turn[0] >> 1))


@gluon.jit
def _load_tile(
    a: gl.base_value,
    b: gl.tuple,
    scale_a: gl.tuple,
    ring: gl.tuple,
    sizes: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    turn: gl.tuple,
    bands_done: gl.tensor,
    is_last: gl.tensor,
    BANDS: gl.constexpr,
) -> gl.tuple:
    a_stages, b_stages, loaded, consumed = ring[0], ring[1], ring[2], ring[3]
    STAGES: gl.constexpr = loaded.shape[0]
    PARTS: gl.constexpr = b_stages.shape[0] // STAGES
    layer, first_weight, _ = find_layer(sizes, col)
    turn = first_turn(ring, turn)
    for k in range(0, sizes[2], 128):
        stage = turn[0] >> 1
        mbarrier.wait(consumed.index(stage), (turn[0] & 1) ^ 1)
        for part in gl.static_range(PARTS):
            _tma_load(
                pick(b, layer + part), [first_weight, k], loaded.index(stage), b_stages.index(part * STAGES + stage)
            )
        for band in gl.static_range(BANDS):
            _tma_load(a, [row + 128 * band, k], loaded.index(stage), a_stages.index(band * STAGES + stage))
        if len(ring) == 5 and turn[1] & 3 == 0:
            _copy_group_scales(scale_a, ring, sizes, row, k, turn, BANDS)
        # Last, since this is the arrival that lets the phase end.
        mbarrier.expect(loaded.index(stage), (128 * BANDS + PARTS * b_stages.shape[1]) * 128)
        turn = next_turn(ring, turn)
    return turn


@gluon.jit
def loader(arguments: gl.tuple, sizes: gl.tuple, BANDS: gl.constexpr) -> None:
    """`arguments` are the first ones of `_load_tile`."""
    for_each_tile(_load_tile, arguments, sizes, BANDS, arguments[3][1].shape[1])
