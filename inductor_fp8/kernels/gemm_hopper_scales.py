"""Group and block scales on their way to the Hopper GEMM's multipliers, and the warp that fetches them.

They come in *sets* for four steps of K, which are 16 bytes of a row. Where the input's are aligned they are one copy,
the only kind that bypasses the L1. Taking a line of the L1 for each row slows the multipliers by 4%.

A `shelf` has room for four sets: (the input's, barriers "loaded", barriers "consumed"). If the multipliers read a step
ahead, it has the weight's too, as a fourth entry. A `place` counts steps, and each tile starts a new set.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .gemm_common import group_scales, own_span
from .gemm_hopper_ring import make_barriers, reinterpret
from .gemm_hopper_schedule import for_each_tile, slid_row, slid_weights
from .intrinsics import hide_constant

_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # Triton 3.9's name
_CAN_GATHER = gl.constexpr(hasattr(gl.shared_memory_descriptor, "gather"))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def make_shelf(BANDS: gl.constexpr, READS_AHEAD: gl.constexpr) -> gl.tuple:
    sets = gl.allocate_shared_memory(gl.float32, [8 * BANDS, 64, 4], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    shelf = sets, make_barriers(4, 32), make_barriers(4, 2)  # with an annotation, Triton would evaluate this twice
    weights = (gl.allocate_shared_memory(gl.float32, [4, 4], _FLAT),) if READS_AHEAD else ()
    return shelf + weights


@gluon.jit
def wait_for_scales(shelf: gl.tuple, place: gl.tensor) -> None:
    """At the start of a set, which is also when the one before it is given back."""
    if place & 3 == 0:
        mbarrier.arrive(shelf[2].index((place >> 2) + 3 & 3))
        mbarrier.wait(shelf[1].index(place >> 2 & 3), place >> 4 & 1)


@gluon.jit
def _word(sets: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return reinterpret(sets, gl.float32, [sets.numel, 1], _FLAT).index(index)


@gluon.jit
def read_scales(shelf: gl.tuple, place: gl.tensor, SLAB: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Those of the tile's SLAB-th 64 rows, as a column."""
    first = 1024 * SLAB + 64 * (place & 12) + (place & 3)
    if _CAN_GATHER:
        words = reinterpret(shelf[0], gl.float32, [shelf[0].numel], _FLAT)
        scales = words.gather(first + 4 * gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), 0)[:, None]
    else:  # a slice cannot start at a variable, but a view can
        scales = reinterpret(_word(shelf[0], first), gl.float32, [64, 4], shelf[0].layout).slice(0, 1, 1).load(LAYOUT)
    return scales


@gluon.jit
def read_block_scale(shelf: gl.tuple, place: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return _word(shelf[3], place & 15).load(gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def block_scales(scale_b: gl.tuple, weights: gl.tuple, k: gl.tensor, PART: gl.constexpr) -> gl.tensor:
    """Pointers, for the tile's `slid_weights`. A tile lies in one block of each weight."""
    layer, first, width, _ = weights
    return group_scales(scale_b, layer + PART, gl.minimum(first, width - 1), k)


@gluon.jit
def _fetch_tile(
    scaling: gl.tuple,
    shelf: gl.tuple,
    IS_WIDE: gl.constexpr,
    sizes: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    counters: gl.tuple,
    bands_done: gl.tensor,
    is_last: gl.tensor,
    BANDS: gl.constexpr,
) -> gl.tuple:
    sets, loaded, consumed = shelf[0], shelf[1], shelf[2]
    EACH: gl.constexpr = 4 if IS_WIDE else 1
    LANES: gl.constexpr = gl.BlockedLayout([1, EACH], [8 * EACH, 4 // EACH], [1, 1], [1, 0])
    count, steps = counters[0], gl.arange(0, 4, gl.SliceLayout(0, LANES))[None, :]
    start, end = own_span(sizes[2], 128, sizes[4])
    for k in range(start, end, 512):
        # The multipliers begin by giving back a set that never was, so the last slot is a phase ahead.
        mbarrier.wait(consumed.index(count & 3), ((count + 1) >> 2 & 1) ^ 1)
        if len(shelf) > 3 and scaling[1][0] == "group":
            ks = k + 128 * gl.arange(0, 4, gl.BlockedLayout([1], [32], [1], [0]))
            _async_load(shelf[3].index(count & 3), block_scales(scaling[1], slid_weights(col, sizes), ks, 0), ks < end)
        for slab in range(hide_constant(2 * BANDS)):
            rows = (slid_row(row + 64 * slab, sizes) + gl.arange(0, 64, gl.SliceLayout(1, LANES)))[:, None]
            target = sets.index(4 * slab + (count & 3))
            if IS_WIDE:
                pointers = gl.multiple_of(group_scales(scaling[0], 0, rows, k) + steps, [16, 16])
                _async_load(target, pointers, rows < sizes[0], ".cg")
            else:
                starts = k + 128 * steps
                _async_load(target, group_scales(scaling[0], 0, rows, starts), (rows < sizes[0]) & (starts < end))
        async_copy.mbarrier_arrive(loaded.index(count & 3), increment_count=False)
        count += 1
    return count, counters[1]


@gluon.jit
def fetcher(scaling: gl.tuple, shelf: gl.tuple, IS_WIDE: gl.constexpr, sizes: gl.tuple, SCHEDULE: gl.tuple) -> None:
    if len(shelf) > 0:
        for_each_tile(_fetch_tile, (scaling, shelf, IS_WIDE), sizes, *SCHEDULE)
