"""Tiles for the pack and unpack kernels. Pure functions of the sizes."""

import math
from typing import NamedTuple

from ..layout import ceil_div, power_of_two

TILE = 2048
ON_CHIP = 16384
PIECE = 8192
MOST_PIECES = 256
"""Of one bucket. A program reads all of their maxima."""

SCAN_CHUNK = 256
"""Buckets whose pad words are added up together. Longer rows need a launch beforehand for the chunks' sums."""
SCAN_CHUNKS = 4
"""For each program of that launch."""


class Tile(NamedTuple):
    """A program takes `cols` codes of each of `buckets` buckets."""

    buckets: int
    cols: int

    @property
    def warps(self) -> int:
        return max(1, self.buckets * self.cols // 1024)

    def programs(self, buckets: int, size: int) -> int:
        return ceil_div(buckets, self.buckets) * ceil_div(size, self.cols)


def plan_pack(size: int) -> Tile:
    cols = power_of_two(size) if size <= ON_CHIP else PIECE
    return Tile(max(1, TILE // cols), cols)


def plan_unpack(size: int) -> Tile:
    # A width that divides the bucket wastes no lanes, as long as it still spans whole cache lines.
    cols = math.gcd(size, 1024) if size % 128 == 0 else min(power_of_two(size), 256)
    return Tile(TILE // cols, cols)
