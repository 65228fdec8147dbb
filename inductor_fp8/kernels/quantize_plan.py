"""Tiles for the quantize and dequantize kernels. Pure functions of the sizes."""

import math
from typing import NamedTuple

from ..layout import PER_TENSOR, WHOLE, Block, flat_tile, power_of_two

_ON_CHIP = 32768  # 32 fp32 registers for each of 1024 threads


class OnePass(NamedTuple):
    """A program holds `blocks` whole blocks, padded to `rows` x `cols`, so that it reads them only once."""

    blocks: int
    rows: int
    cols: int
    warps: int


class Elementwise(NamedTuple):
    """A program takes `rows` x (`runs` * `run`) elements. Each run lies under one scale."""

    rows: int
    runs: int
    run: int


def _tile(elements: int) -> int:
    """For four warps. A large tensor needs many loads in flight for each thread, and a small one many threads."""
    return 4096 if elements >= 1 << 20 else 1024


def block_extent(m: int, k: int, block: Block) -> tuple[int, int]:
    rows, cols = (size if step == WHOLE else min(step, size) for size, step in zip((m, k), block, strict=True))
    return rows, cols


def plan_one_pass(m: int, k: int, block: Block) -> OnePass | None:
    """None for blocks that do not fit on chip, or are too tall and narrow to be read in whole sectors."""
    rows, cols = map(power_of_two, block_extent(m, k, block))
    if rows * cols > _ON_CHIP or (rows > 1 and cols < min(k, 16)):
        return None
    tile = _tile(m * k)
    return OnePass(max(1, tile // (rows * cols)), rows, cols, min(32, 4 * max(1, rows * cols // tile)))


def plan_elementwise(m: int, k: int, block: Block) -> Elementwise:
    # A width that divides K wastes no lanes, as long as it still spans whole cache lines.
    width = math.gcd(k, 1024) if k % 128 == 0 else min(power_of_two(k), 256)
    run = width if block[1] == WHOLE else math.gcd(block[1], width)
    return Elementwise(_tile(m * k) // width, width // run, run)


def is_faster_flat(k: int, block: Block, divides: bool) -> bool:
    """Whether to ignore the rows of a contiguous tensor, which would break up its vectors. Each element then looks up
    a scale of its own, which is too slow to divide by."""
    is_exact = (
        k > 2 and block[0] > 0 and block[1] < 1 << 31 and (block[0] * k + flat_tile(1 << 32)) * k < 1 << 32
    )  # the kernel's division
    return tuple(block) == PER_TENSOR or (k % 4 != 0 and is_exact and not divides)
