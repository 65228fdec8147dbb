"""Tiles for the pack and unpack kernels. Pure functions of the sizes."""

import math
from typing import NamedTuple

from ..layout import ceil_div, power_of_two

TILE = 2048
ON_CHIP = 16384
PIECE = 8192
MOST_PIECES = 256
"""Of one bucket. A program reads all of their maxima, one for each of its threads."""

SCAN_CHUNK = 256
"""Buckets whose pad words are added up together. Longer rows need a launch beforehand for the chunks' sums."""
SCAN_CHUNKS = 4
"""For each program of that launch."""


class Tile(NamedTuple):
    """A program takes `cols` codes of each of `buckets` buckets."""

    buckets: int
    cols: int
    warps: int

    def programs(self, buckets: int, size: int) -> int:
        return ceil_div(buckets, self.buckets) * ceil_div(size, self.cols)


def plan_pack(size: int) -> Tile:
    cols = power_of_two(size) if size <= ON_CHIP else PIECE
    return Tile(max(1, TILE // cols), cols, max(TILE, cols) // 1024)


def plan_unpack(size: int, has_aligned_rows: bool) -> Tile:
    # Scalar stores need registers, and a change of layout that is cheapest within one warp.
    elements = TILE if has_aligned_rows else TILE // 4
    # A width that divides the bucket wastes no lanes, as long as it still spans whole cache lines.
    cols = math.gcd(size, elements // 2) if size % 128 == 0 else min(power_of_two(size), 256)
    return Tile(elements // cols, cols, elements // 512)
