"""How the Hopper GEMM's results leave: through shared memory, in slabs of 64 rows, to the storer's warp group.

An `outbox` is (slabs, barriers "filled", barriers "emptied"). `storing` is (output, store, prefetch, PARTS, QUANTIZES,
SHARES).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .gemm_common import in_bounds
from .gemm_hopper_ring import make_barriers, reinterpret
from .gemm_hopper_schedule import for_each_tile


@gluon.jit
def make_outbox(DTYPE: gl.constexpr, BLOCK_N: gl.constexpr, SLOTS: gl.constexpr) -> gl.tuple:
    slabs = gl.allocate_shared_memory(DTYPE, [2 * SLOTS, 64, BLOCK_N], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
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
def _piece_layout(rows: int, block_n: int, quantizes: bool) -> gl.BlockedLayout:
    """A thread stores 16 bytes. To find a row's largest value takes a shuffle for each doubling of its threads."""
    if quantizes:
        return gl.BlockedLayout([1, 16], [rows // 4, 128 // rows], [4, 1], [1, 0])
    return gl.BlockedLayout([1, 8], [256 // block_n, block_n // 8], [4, 1], [1, 0])


@gluon.jit
def _store_slab(
    slabs: gl.shared_memory_descriptor,
    slot: gl.tensor,
    row: gl.tensor,
    col: gl.tensor,
    sizes: gl.tuple,
    storing: gl.tuple,
    ROWS: gl.constexpr,
) -> None:
    """ROWS rows at a time, in a real loop: an unrolled epilogue would push the multipliers out of the code cache."""
    store: gl.constexpr = storing[1]
    BLOCK_N: gl.constexpr = slabs.shape[2]
    WIDE: gl.constexpr = _piece_layout(ROWS, BLOCK_N, storing[4])
    cols = (col // BLOCK_N * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(0, WIDE)))[None, :]  # shows its alignment
    pieces = reinterpret(slabs, slabs.dtype, [slabs.shape[0] * 64 // ROWS, ROWS, BLOCK_N], slabs.layout)
    for piece in range(64 // ROWS):
        rows = (row + ROWS * piece + gl.arange(0, ROWS, gl.SliceLayout(1, WIDE)))[:, None]
        values: gl.tuple = ()
        for part in gl.static_range(storing[3]):
            values += (pieces.index((slot + 2 * part) * (64 // ROWS) + piece).load(WIDE),)
        store(values, rows, cols, in_bounds(rows, cols, sizes), storing[0])


@gluon.jit
def store_own_slab(
    outbox: gl.tuple, storing: gl.tuple, sizes: gl.tuple, band: gl.tuple, MULTIPLIER: gl.constexpr
) -> None:
    """A multiplier stores what it has just handed over. `band` is (its first row, first column, how many are done)."""
    row, col, bands_done = band
    slot, _ = _slot(outbox, bands_done - 1, MULTIPLIER, storing[3])
    _store_slab(outbox[0], slot, row + 64 * MULTIPLIER, col, sizes, storing, 32)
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
    BLOCK_N: gl.constexpr = slabs.shape[2]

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
        _store_slab(slabs, slot, row + 64 * slab, col, sizes, storing, PIECE // BLOCK_N)
        mbarrier.arrive(emptied.index(slot))
    return counters


@gluon.jit
def storer(outbox: gl.tuple, storing: gl.tuple, PIECE: gl.constexpr, sizes: gl.tuple, SCHEDULE: gl.tuple) -> None:
    """It takes PIECE elements at a time."""
    for_each_tile(_store_tile, (outbox, storing, PIECE), sizes, *SCHEDULE)
