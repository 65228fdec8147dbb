"""The input's group scales on their way to the Hopper GEMM's multipliers, and the warp that fetches them.

They come in *sets* for four steps of K, since a row's then share a sector, and requests to the L2 are what the kernel
is short of. A `shelf` is (room for four sets, barriers "loaded", barriers "consumed"). A `place` counts steps, and each
tile starts a new set.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .gemm_common import group_scales, own_span
from .gemm_hopper_ring import make_barriers, reinterpret
from .gemm_hopper_schedule import for_each_tile, slid_row

_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # Triton 3.9's name


@gluon.jit
def make_shelf(BANDS: gl.constexpr) -> gl.tuple:
    sets = gl.allocate_shared_memory(gl.float32, [8 * BANDS, 4, 64], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    return sets, make_barriers(4, 32), make_barriers(4, 2)


@gluon.jit
def wait_for_scales(shelf: gl.tuple, place: gl.tensor) -> None:
    """At the start of a set, which is also when the one before it is given back."""
    if place & 3 == 0:
        mbarrier.arrive(shelf[2].index((place >> 2) + 3 & 3))
        mbarrier.wait(shelf[1].index(place >> 2 & 3), place >> 4 & 1)


@gluon.jit
def read_scales(shelf: gl.tuple, place: gl.tensor, SLAB: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Those of the tile's SLAB-th 64 rows."""
    steps = reinterpret(shelf[0], gl.float32, [4 * shelf[0].shape[0], 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return steps.index(16 * SLAB + (place & 15)).load(LAYOUT)


@gluon.jit
def _fetch_tile(
    scale: gl.tuple,
    shelf: gl.tuple,
    sizes: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    counters: gl.tuple,
    bands_done: gl.tensor,
    is_last: gl.tensor,
    BANDS: gl.constexpr,
) -> gl.tuple:
    sets, loaded, consumed = shelf
    LANES: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [1, 1], [0, 1])
    count = counters[0]
    start, end = own_span(sizes[2], 128, sizes[4])
    for k in range(start, end, 512):
        # The multipliers begin by giving back a set that never was, so the last slot is a phase ahead.
        mbarrier.wait(consumed.index(count & 3), ((count + 1) >> 2 & 1) ^ 1)
        starts = (k + 128 * gl.arange(0, 4, gl.SliceLayout(1, LANES)))[:, None]
        for slab in range(2 * BANDS + gl.program_id(2)):  # the id is 0. Unrolled, the addresses would spill
            first_row = slid_row(row + 128 * (slab >> 1), sizes) + 64 * (slab & 1)
            rows = (first_row + gl.arange(0, 64, gl.SliceLayout(0, LANES)))[None, :]
            mask = (rows < sizes[0]) & (starts < end)
            _async_load(sets.index(4 * slab + (count & 3)), group_scales(scale, 0, rows, starts), mask)
        async_copy.mbarrier_arrive(loaded.index(count & 3), increment_count=False)
        count += 1
    return count, counters[1]


@gluon.jit
def fetcher(scale: gl.tuple, shelf: gl.tuple, sizes: gl.tuple, SCHEDULE: gl.tuple) -> None:
    if scale[0] == "group":
        for_each_tile(_fetch_tile, (scale, shelf), sizes, *SCHEDULE)
