"""Group and block scales on their way to the Hopper GEMM's multipliers, and the warp that fetches them.

They come in *sets* for four steps of K, which are 16 bytes of a row. Where the input's are aligned they are one copy,
the only kind that bypasses the L1. Taking a line of the L1 for each row slows the multipliers by 4%.

A `shelf` has room for four sets: (the input's, the weights', barriers "loaded", barriers "consumed"). A `place` counts
steps, and each tile starts a new set.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .gemm_common import group_scales, own_span
from .gemm_hopper_ring import make_barriers, reinterpret
from .gemm_hopper_schedule import for_each_tile, slid_row, slid_weights

_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # Triton 3.9's name
_CAN_GATHER = gl.constexpr(hasattr(gl.shared_memory_descriptor, "gather"))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def make_shelf(scaling: gl.tuple, BANDS: gl.constexpr) -> gl.tuple:
    ROWS: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    inputs = gl.allocate_shared_memory(gl.float32, [8 * BANDS, 64, 4], ROWS) if scaling[0][0] == "group" else ()
    weights = gl.allocate_shared_memory(gl.float32, [8, 4], _FLAT) if scaling[1][0] == "group" else ()
    return inputs, weights, make_barriers(4, 32), make_barriers(4, 2)


@gluon.jit
def wait_for_scales(shelf: gl.tuple, place: gl.tensor) -> None:
    """At the start of a set, which is also when the one before it is given back."""
    if place & 3 == 0:
        mbarrier.arrive(shelf[3].index((place >> 2) + 3 & 3))
        mbarrier.wait(shelf[2].index(place >> 2 & 3), place >> 4 & 1)


@gluon.jit
def _word(sets: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return reinterpret(sets, gl.float32, [sets.numel, 1], _FLAT).index(index)


@gluon.jit
def _read_column(sets: gl.shared_memory_descriptor, first: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    if _CAN_GATHER:
        words = reinterpret(sets, gl.float32, [sets.numel], _FLAT)
        scales = words.gather(first + 4 * gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), 0)[:, None]
    else:  # a slice cannot start at a variable, but a view can
        scales = reinterpret(_word(sets, first), gl.float32, [64, 4], sets.layout).slice(0, 1, 1).load(LAYOUT)
    return scales


@gluon.jit
def read_scales(
    shelf: gl.tuple, place: gl.tensor, scaling: gl.tuple, SLAB: gl.constexpr, PART: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """What one step's product of the tile's SLAB-th 64 rows and its PART-th weight is multiplied by."""
    factor = 1.0
    if scaling[1][0] == "group":
        factor = _word(shelf[1], 16 * PART + (place & 15)).load(gl.SliceLayout(1, LAYOUT))[:, None]
    if scaling[0][0] == "group":
        factor = _read_column(shelf[0], 1024 * SLAB + 64 * (place & 12) + (place & 3), LAYOUT) * factor
    return factor


@gluon.jit
def _fetch_input_scales(
    scale: gl.tuple,
    target: gl.shared_memory_descriptor,
    sizes: gl.tuple,
    row: gl.tensor,
    span: gl.tuple,
    IS_WIDE: gl.constexpr,
) -> None:
    """For the slab that starts at `row`. `span` is where the set starts in K, and where K ends."""
    EACH: gl.constexpr = 4 if IS_WIDE else 1
    LANES: gl.constexpr = gl.BlockedLayout([1, EACH], [8 * EACH, 4 // EACH], [1, 1], [1, 0])
    steps = gl.arange(0, 4, gl.SliceLayout(0, LANES))[None, :]
    rows = (slid_row(row, sizes) + gl.arange(0, 64, gl.SliceLayout(1, LANES)))[:, None]
    if IS_WIDE:
        pointers = gl.multiple_of(group_scales(scale, 0, rows, span[0]) + steps, [16, 16])
        _async_load(target, pointers, rows < sizes[0], ".cg")
    else:
        starts = span[0] + 128 * steps
        _async_load(target, group_scales(scale, 0, rows, starts), (rows < sizes[0]) & (starts < span[1]))


@gluon.jit
def _fetch_tile(
    scaling: gl.tuple,
    shelf: gl.tuple,
    PARTS: gl.constexpr,
    IS_WIDE: gl.constexpr,
    sizes: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    counters: gl.tuple,
    bands_done: gl.tensor,
    is_last: gl.tensor,
    BANDS: gl.constexpr,
) -> gl.tuple:
    inputs, weights, loaded, consumed = shelf
    count = counters[0]
    start, end = own_span(sizes[2], 128, sizes[4])
    for k in range(start, end, 512):
        # The multipliers begin by giving back a set that never was, so the last slot is a phase ahead.
        mbarrier.wait(consumed.index(count & 3), ((count + 1) >> 2 & 1) ^ 1)
        if scaling[1][0] == "group":  # a tile lies in one block of each weight
            layer, first, width, _ = slid_weights(col, sizes)
            starts = k + 128 * gl.arange(0, 4, gl.BlockedLayout([1], [32], [1], [0]))
            for part in gl.static_range(PARTS):
                pointers = group_scales(scaling[1], layer + part, gl.minimum(first, width - 1), starts)
                _async_load(weights.index(4 * part + (count & 3)), pointers, starts < end)
        if scaling[0][0] == "group":
            for slab in range(2 * BANDS + gl.program_id(2)):  # the id is 0. Unrolled, the addresses would spill
                target = inputs.index(4 * slab + (count & 3))
                _fetch_input_scales(scaling[0], target, sizes, row + 64 * slab, (k, end), IS_WIDE)
        async_copy.mbarrier_arrive(loaded.index(count & 3), increment_count=False)
        count += 1
    return count, counters[1]


@gluon.jit
def fetcher(
    scaling: gl.tuple, shelf: gl.tuple, PARTS: gl.constexpr, IS_WIDE: gl.constexpr, sizes: gl.tuple, SCHEDULE: gl.tuple
) -> None:
    if len(shelf) > 0:
        for_each_tile(_fetch_tile, (scaling, shelf, PARTS, IS_WIDE), sizes, *SCHEDULE)
