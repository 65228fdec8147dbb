"""Which tiles each program of the persistent Hopper GEMM computes, in what order.

The output is cut into bands of 128 rows. A tile is BANDS bands high. With two, an odd last band and the tiles of a
last wave that would leave half of the GPU idle are computed one band at a time.

TMA fills the rows past an operand's end far more slowly than it loads real ones. So a box at the edge, which is what
TMA copies at once, *slides* back over its neighbour, and only what is its own is stored.

Here `sizes` has three more entries: IS_SPLIT; a tile's width if it may slide sideways, or else 0; and the height of the
input's boxes.
"""

import triton
import triton.language as tl

from .gemm_common import find_layer, tile_position


@triton.jit
def slid_row(first: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    """The first row that is multiplied, for the box that starts at row `first`."""
    return tl.maximum(tl.minimum(first & -sizes[6], sizes[0] - sizes[6]), 0) + (first & sizes[6] - 1)


@triton.jit
def slid_weights(col: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """`find_layer` for a tile's first column that is multiplied, and how far back that is. Stores stay aligned."""
    layer, first, width = find_layer(sizes, col)
    back = 0 if sizes[5] == 0 else tl.minimum(tl.maximum(first + sizes[5] - width, 0), first) // 16 * 16
    return layer, first - back, width, back


@triton.jit
def _whole_tile_origin(
    tile: tl.tensor, down: tl.tensor, across: tl.tensor, k: tl.tensor, BANDS: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    # A large output with a short K waits for DRAM, which takes whole rows faster. The weights must then stay in the L2.
    is_bound_by_stores = (k <= 2048) & (across * tl.cdiv(k, 128) <= 1024) & (down * across >= 512)
    row, col = tile_position(tile, down, across, tl.where(is_bound_by_stores, 1, 16 // BANDS))
    return row * (128 * BANDS), col * BLOCK_N


@triton.jit
def for_each_tile(
    work: tl.constexpr, arguments: tl.tuple, sizes: tl.tuple, BANDS: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Call `counters = work(*arguments, sizes, row, col, counters, bands_done, is_last, bands)` for each own tile.

    The two counters start at 0. Returns the first row and column of the last band, and the number of bands done.
    """
    me, programs = tl.program_id(0), tl.num_programs(0)
    bands, across = tl.cdiv(sizes[0], 128), tl.cdiv(sizes[1], BLOCK_N)
    down = bands // BANDS
    whole, odd = down * across, bands % BANDS * across

    # Split the last wave's tiles unless that would take exactly as long. Otherwise the idle programs take the odd band.
    last_wave = whole % programs
    halves = 2 * last_wave + odd
    is_split = (BANDS == 2) & ((halves <= programs) | (halves > 2 * programs))
    split, busy = tl.where(is_split, last_wave, 0), tl.where(is_split, 0, last_wave)
    whole -= split
    singles, step = tl.where(me >= busy, 2 * split + odd, 0), programs - busy
    first_single = tl.maximum(me - busy, 0)

    row, col, counters, bands_done = me * 0, me * 0, (me * 0, me * 0), me * 0
    for tile in range(me, whole, programs):
        row, col = _whole_tile_origin(tile, down, across, sizes[2], BANDS, BLOCK_N)
        is_last = (tile + programs >= whole) & (first_single >= singles)
        counters = work(*arguments, sizes, row, col, counters, bands_done, is_last, BANDS)
        row += 128 * (BANDS - 1)
        bands_done += BANDS
    if BANDS == 2:
        for single in range(first_single, singles, step):
            if single < 2 * split:
                row, col = _whole_tile_origin(whole + single // 2, down, across, sizes[2], BANDS, BLOCK_N)
                row += single % 2 * 128
            else:
                row, col = me * 0 + down * 256, (single - 2 * split) * BLOCK_N
            counters = work(*arguments, sizes, row, col, counters, bands_done, single + step >= singles, 1)
            bands_done += 1
    return row, col, bands_done
