"""How the Hopper GEMM's results leave: through shared memory, in slabs, to the storer's warp group.

A slab is one multiplier's half of a band: 64 of its rows or, with a 16-bit input, 64 of its columns.
An `outbox` is (slabs, barriers "filled", barriers "emptied"). `storing` is (output, store, prefetch, PARTS, QUANTIZES,
SHARES).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .gemm_common import in_bounds, rows_of_share
from .gemm_hopper_ring import make_barriers, reinterpret
from .gemm_hopper_schedule import for_each_tile, slid_row, slid_weights


@gluon.jit
def make_outbox(DTYPE: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, SLOTS: gl.constexpr) -> gl.tuple:
    slabs = gl.allocate_shared_memory(DTYPE, [2 * SLOTS, HEIGHT, WIDTH], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    return slabs, make_barriers(2 * SLOTS, 1), make_barriers(2 * SLOTS, 1)


@gluon.jit
def _slot(outbox: gl.tuple, band: gl.tensor, multiplier: gl.tensor, PARTS: gl.constexpr) -> gl.tuple:
    """Where a multiplier leaves its slab of the program's `band`-th band, and the phase of that slot's barriers. The
    second slab of a pair is two slots on, and shares the first's barriers."""
    SLOTS: gl.constexpr = outbox[0].shape[0] // 2 // PARTS
    return band % SLOTS * 2 + multiplier, band // SLOTS & 1


@gluon.jit
def hand_over(parts: gl.tuple, outbox: gl.tuple, band: gl.tensor, MULTIPLIER: gl.constexpr) -> None:
    slabs, filled, emptied = outbox
    slot, phase = _slot(outbox, band, MULTIPLIER, len(parts))
    mbarrier.wait(emptied.index(slot), phase ^ 1)
    for part in gl.static_range(len(parts)):
        slabs.index(slot + 2 * part).store(parts[part])
    mbarrier.arrive(filled.index(slot))


@gluon.constexpr_function
def _piece_layout(rows: int, width: int, bits: int, quantizes: bool) -> gl.BlockedLayout:
    """A thread stores 16 bytes. To find a row's largest value takes a shuffle for each doubling of its threads."""
    if quantizes:
        return gl.BlockedLayout([1, 16], [rows // 4, 128 // rows], [4, 1], [1, 0])
    each = 128 // bits
    return gl.BlockedLayout([1, each], [32 * each // width, width // each], [4, 1], [1, 0])


@gluon.jit
def _store_slab(
    slabs: gl.shared_memory_descriptor,
    slot: gl.tensor,
    place: gl.tuple,
    sizes: gl.tuple,
    storing: gl.tuple,
    ROWS: gl.constexpr,
) -> None:
    """ROWS rows at a time, in a real loop: an unrolled epilogue would push the multipliers out of the code cache."""
    store: gl.constexpr = storing[1]
    HEIGHT: gl.constexpr = slabs.shape[1]
    WIDTH: gl.constexpr = slabs.shape[2]
    WIDE: gl.constexpr = _piece_layout(ROWS, WIDTH, slabs.dtype.primitive_bitwidth, storing[4])
    band, col, multiplier = place
    own_row = band + (128 - HEIGHT) * multiplier
    first_row = slid_row(own_row, sizes)
    first_col = col - slid_weights(col, sizes)[3] + (HEIGHT - 64) * multiplier
    cols = (first_col // 16 * 16 + gl.arange(0, WIDTH, gl.SliceLayout(0, WIDE)))[None, :]  # shows its alignment
    pieces = reinterpret(slabs, slabs.dtype, [slabs.shape[0] * HEIGHT // ROWS, ROWS, WIDTH], slabs.layout)
    for piece in range(HEIGHT // ROWS):
        rows = (first_row + ROWS * piece + gl.arange(0, ROWS, gl.SliceLayout(1, WIDE)))[:, None]
        values: gl.tuple = ()
        for part in gl.static_range(storing[3]):
            values += (pieces.index((slot + 2 * part) * (HEIGHT // ROWS) + piece).load(WIDE),)
        is_own = in_bounds(rows, cols, sizes) & (rows >= own_row & -sizes[6]) & (cols >= col // 16 * 16)
        store(values, rows_of_share(rows, sizes[0], sizes[4]), cols, is_own, storing[0])


@gluon.jit
def store_own_slab(
    outbox: gl.tuple, storing: gl.tuple, sizes: gl.tuple, band: gl.tuple, MULTIPLIER: gl.constexpr
) -> None:
    """A multiplier stores what it has just handed over. `band` is (its first row, first column, how many are done)."""
    row, col, bands_done = band
    slot, _ = _slot(outbox, bands_done - 1, MULTIPLIER, storing[3])
    _store_slab(outbox[0], slot, (row, col, MULTIPLIER), sizes, storing, outbox[0].shape[1] // 2)
    SHARES: gl.constexpr = storing[5]
    if SHARES:  # in place of the storer
        mbarrier.arrive(outbox[2].index(slot))


@gluon.jit
def _store_tile(
    outbox: gl.tuple,
    storing: gl.tuple,
    PIECE: gl.constexpr,
    sizes: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    counters: gl.tuple,
    bands_done: gl.tensor,
    is_last: gl.tensor,
    BANDS: gl.constexpr,
) -> gl.tuple:
    prefetch: gl.constexpr = storing[2]
    PARTS: gl.constexpr = storing[3]
    SHARES: gl.constexpr = storing[5]
    slabs, filled, emptied = outbox
    BLOCK_N: gl.constexpr = slabs.shape[1] * slabs.shape[2] // 64

    if SHARES and BANDS == 1:
        return counters
    # Not before the first slab is there: during a long K loop the operands would push these lines out again.
    slot, phase = _slot(outbox, bands_done, 0, PARTS)
    mbarrier.wait(filled.index(slot), phase)
    SECTORS: gl.constexpr = gl.BlockedLayout([1, 1], [1024 // BLOCK_N, BLOCK_N // 32], [4, 1], [1, 0])
    rows = (row + gl.arange(0, 128 * BANDS, gl.SliceLayout(1, SECTORS)))[:, None]
    cols = (col + 32 * gl.arange(0, BLOCK_N // 32, gl.SliceLayout(0, SECTORS)))[None, :]
    prefetch(rows, cols, in_bounds(rows, cols, sizes), storing[0])

    for slab in range(2 if SHARES else 2 * (BANDS - is_last.to(gl.int32))):
        slot, phase = _slot(outbox, bands_done + slab // 2, slab % 2, PARTS)
        mbarrier.wait(filled.index(slot), phase)
        _store_slab(slabs, slot, (row + slab // 2 * 128, col, slab % 2), sizes, storing, PIECE // slabs.shape[2])
        mbarrier.arrive(emptied.index(slot))
    return counters


@gluon.jit
def storer(outbox: gl.tuple, storing: gl.tuple, PIECE: gl.constexpr, sizes: gl.tuple, SCHEDULE: gl.tuple) -> None:
    """It takes PIECE elements at a time."""
    for_each_tile(_store_tile, (outbox, storing, PIECE), sizes, *SCHEDULE)
