"""A GEMM problem, each kernel's launch config, and how a tile's stages are fitted into shared memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..device import Gpu
from ..layout import ceil_div

_SHARED_MEMORY = 224 * 1024  # of 227 KB; barriers and the scales' change of layout take the rest


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    a_dtype: torch.dtype
    b_dtype: torch.dtype
    out_dtype: torch.dtype
    is_aligned: bool
    """Both operands satisfy `has_aligned_rows`, and the tuned kernels are trusted."""
    a_scale: str = "row"
    """One of the kinds in `gemm_common`."""
    b_group_rows: int = 0
    """How many rows of the weight share a scale, if it has one for each 128 of K."""
    parts: int = 1
    """2 for a pair of weights."""
    quantizes: bool = False
    """The result is quantized in groups, so that a tile must be 128 wide."""
    is_static: bool = True
    """The sizes are known when the kernel is chosen."""
    has_aligned_scales: bool = False
    """The input's group scales lie in rows of whole, aligned 16 bytes."""

    @property
    def is_grouped(self) -> bool:
        return self.a_scale.endswith("group") or self.b_group_rows > 0

    @property
    def is_weight_only(self) -> bool:
        return self.a_scale == "none"


class FewRows(NamedTuple):
    block_m: int
    block_n: int
    slices: int
    stages: int
    apart: bool = False
    """Each warp multiplies a slice of its own, which wastes no product."""
    has_tail: bool = True
    """K may be no multiple of a step."""
    prefetch: int = 0
    """The bytes of each weight row to ask for while the previous kernel runs."""
    splits: int = 1

    @property
    def warps(self) -> int:
        return self.slices if self.apart else self.block_n * self.slices // 16

    def programs(self, m: int, n: int) -> int:
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n)

    def steps(self, k: int) -> int:
        """Of the longest split."""
        return ceil_div(k, 128 * self.slices * self.splits)


class Hopper(NamedTuple):
    bands: int
    block_n: int
    stages: int
    slots: int
    registers: int
    quantizes: bool
    shares: bool = False
    """The multipliers store each tile's last band, since the storer alone would take longer than they do."""
    splits: int = 1
    wide_scales: bool = False
    """The input's group scales are copied four at a time."""

    @property
    def warps(self) -> int:
        return 4  # the storer's; the other roles add their own

    def programs(self, m: int, n: int) -> int:
        """How many could have work in each split. The launch caps all splits' at one per multiprocessor."""
        return ceil_div(m, 128) * ceil_div(n, self.block_n)

    def steps(self, k: int) -> int:
        return ceil_div(k, 128 * self.splits)


class Portable(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    a_exponent_bits: int
    """0 where the hardware multiplies FP8. Otherwise the operand arrives as bytes and is decoded."""
    b_exponent_bits: int

    @property
    def splits(self) -> int:
        return 1

    @property
    def warps(self) -> int:
        return 4

    def programs(self, m: int, n: int) -> int:
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n)


Config = FewRows | Hopper | Portable
Variants = Sequence[tuple[int | None, Config]]

HOPPER_TILES = [(2, 128), (1, 128), (1, 64)]
# With its slices, a product must be 16 to 128 columns wide: Triton gives a narrower one to the slow tensor-core path.
FEW_ROWS_TILES = [(m, n) for m in (8, 16, 32, 64) for n in (8, 16, 32, 64, 128) if 16 <= m * max(1, 64 // n) <= 128]
WEIGHT_ONLY_TILES = [*((m, n) for m in (8, 16, 32) for n in (16, 32)), (64, 32), (64, 64), (128, 64)]
"""For the few-rows kernel too."""
PORTABLE_TILES = [(16, 64, 128), (64, 64, 64), (64, 128, 64)]


def kernel_constants(config: Config) -> dict[str, int]:
    """The kernel's last arguments. It reads the number of splits from its grid, so that one binary serves any."""
    constants = {field.upper(): value for field, value in config._asdict().items()}
    if "SPLITS" in constants:
        constants["IS_SPLIT"] = constants.pop("SPLITS") > 1
    return constants


def hopper_config(
    bands: int,
    block_n: int,
    problem: Problem,
    has_heavy_epilogue: bool = False,
    calls_functions: bool = False,
    splits: int = 1,
) -> Hopper:
    is_heavy = has_heavy_epilogue or problem.quantizes or problem.parts == 2
    itemsize, is_weight_only = 4 if splits > 1 else problem.out_dtype.itemsize, problem.is_weight_only
    stage = (128 * (2 if is_weight_only else bands) + block_n * problem.parts) * 128
    room = _SHARED_MEMORY - 8192 * bands * (problem.a_scale == "group")
    slot = 128 * block_n * itemsize
    # A slow storer needs room for a whole tile, or the multipliers wait for it. That costs a stage.
    slots = max(problem.parts, bands if is_heavy and itemsize == 2 and not is_weight_only else 1)
    stages = min(8, (room - slots * slot) // stage)
    slots = max(slots, min(bands, (room - stages * stage) // slot))
    registers = 200 if is_weight_only else 208 if bands * problem.parts == 1 else 216 if is_heavy else 224
    shares = bands == slots == 2 and calls_functions and problem.quantizes and problem.k <= 1024
    wide_scales = problem.has_aligned_scales and splits == 1  # a split may start at any scale
    return Hopper(bands, block_n, stages, slots, registers, problem.quantizes, shares, splits, wide_scales)


def input_box_rows(problem: Problem) -> int:
    """How many rows of the input the Hopper kernel's TMA copies at once. A whole band cannot slide in fewer rows."""
    return 128 if problem.is_weight_only or (problem.is_static and problem.m >= 128) else 64


def rows_read(config: FewRows, problem: Problem) -> int:
    """For each slice of a step, in rows of 128 bytes."""
    return config.block_m * problem.a_dtype.itemsize + config.block_n * problem.parts


def few_rows_config(block_m: int, block_n: int, problem: Problem, gpu: Gpu, splits: int = 1) -> FewRows:
    config = FewRows(block_m, block_n, max(1, 64 // block_n), stages=0, splits=splits)
    programs = config.programs(problem.m, problem.n) * splits
    scales = max(block_m, 2 * block_n) * (problem.a_scale == "group") + block_n * problem.parts * problem.is_grouped
    fitting = _SHARED_MEMORY // (config.slices * (128 * rows_read(config, problem) + 4 * scales))
    # Leave room for the programs that share a multiprocessor, or else for one of the next kernel.
    shared = fitting // max(2, ceil_div(programs, gpu.multiprocessors))
    stages = 8 if shared >= 8 else 6 if shared >= 6 or programs <= gpu.multiprocessors else 4
    stages = 5 if stages == 4 and shared == 5 and problem.is_grouped else stages
    stages = min(fitting, 4 if problem.k <= 4 * config.slices * 128 * splits else stages)
    return config._replace(stages=stages, has_tail=problem.k % (128 * config.slices) != 0)


def weight_only_config(block_m: int, block_n: int, problem: Problem, gpu: Gpu, splits: int = 1) -> FewRows:
    if block_m > 32:
        config = few_rows_config(block_m, block_n, problem, gpu, splits)
        return config._replace(stages=min(5, config.stages) if block_m == 64 else 3)
    waves = ceil_div(ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n) * splits, gpu.multiprocessors)
    slices = 2 if waves > 2 and problem.is_static else 4  # the configs of one launch must agree in their warps
    stages = 4 if (waves == 1 or slices == 2) and block_m < 32 else 3
    return FewRows(block_m, block_n, slices, stages, True, problem.k % (128 * slices) != 0, splits=splits)


def portable_config(tile: tuple[int, int, int], problem: Problem, gpu: Gpu) -> Portable:
    bits = (
        0 if gpu.has_fp8 or dtype.itemsize > 1 else 5 if dtype == torch.float8_e5m2 else 4
        for dtype in (problem.a_dtype, problem.b_dtype)
    )
    block_m, block_n, block_k = tile
    # Decoded operands pass through registers, which leaves too few for a wide tile.
    block_n = (
        128 if problem.quantizes else block_n if gpu.has_fp8 and problem.a_dtype.itemsize < 4 else min(block_n, 64)
    )
    return Portable(block_m, block_n, 32 if problem.a_dtype.itemsize == 4 else block_k, *bits)
