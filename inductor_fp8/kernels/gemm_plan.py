"""Chooses a GEMM kernel and its tiles. Pure functions: no GPU is needed, and nothing is timed at run time.

The costs are in microseconds, fitted to an H100.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..device import Gpu
from ..layout import ceil_div

FEW_ROWS = 64
"""With a dynamic row count, one graph serves up to this many rows, and another the rest."""

MOST_TUNED_SIZE = 2**31 - 512  # TMA coordinates are 32-bit

LAUNCH = 2.2
"""What a kernel that only quantizes a few rows adds."""

_PREFETCHED = 16_000_000  # bytes: a third of the L2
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

    @property
    def is_grouped(self) -> bool:
        return self.a_scale.endswith("group") or self.b_group_rows > 0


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

    @property
    def warps(self) -> int:
        return self.slices if self.apart else self.block_n * self.slices // 16

    def programs(self, m: int, n: int) -> int:
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n)


class Hopper(NamedTuple):
    bands: int
    block_n: int
    stages: int
    slots: int
    registers: int
    quantizes: bool
    shares: bool = False
    """The multipliers store each tile's last band, since the storer alone would take longer than they do."""

    @property
    def warps(self) -> int:
        return 4  # the storer's; the other roles add their own

    def programs(self, m: int, n: int) -> int:
        """How many could have work. The launch caps it at one per multiprocessor."""
        return ceil_div(m, 128) * ceil_div(n, self.block_n)


class Portable(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    a_exponent_bits: int
    """0 where the hardware multiplies FP8. Otherwise the operand arrives as bytes and is decoded."""
    b_exponent_bits: int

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
WEIGHT_ONLY_TILES = [*((m, n) for m in (8, 16, 32) for n in (16, 32)), (64, 32), (128, 64), (256, 128)]
"""For the few-rows kernel too, which is the only tuned one for 16-bit inputs."""
PORTABLE_TILES = [(16, 64, 128), (64, 64, 64), (64, 128, 64)]


def has_aligned_rows(k: int, row_stride: int, k_stride: int, address: int) -> bool:
    """TMA and asynchronous copies move 16 contiguous bytes at a time."""
    return k_stride == 1 and row_stride >= k and k % 16 == 0 and row_stride % 16 == 0 and address % 16 == 0


def is_worth_aligning(m: int, n: int, k: int, gpu: Gpu) -> bool:
    """Whether copying the operands to aligned rows costs less than the portable kernel's bytewise loads."""
    return gpu.is_hopper and max(m, 64) * n * k >= 1 << 25


def hopper_config(
    bands: int, block_n: int, problem: Problem, has_heavy_epilogue: bool = False, calls_functions: bool = False
) -> Hopper:
    is_heavy, itemsize = has_heavy_epilogue or problem.quantizes or problem.parts == 2, problem.out_dtype.itemsize
    stage = (128 * bands + block_n * problem.parts) * 128
    room = _SHARED_MEMORY - 8192 * bands * (problem.a_scale == "group")
    slot = 128 * block_n * itemsize
    # A slow storer needs room for a whole tile, or the multipliers wait for it. That costs a stage.
    slots = max(problem.parts, bands if is_heavy and itemsize == 2 else 1)
    stages = min(8, (room - slots * slot) // stage)
    slots = max(slots, min(bands, (room - stages * stage) // slot))
    registers = 208 if bands * problem.parts == 1 else 216 if is_heavy else 224
    shares = bands == slots == 2 and calls_functions and problem.quantizes and problem.k <= 1024
    return Hopper(bands, block_n, stages, slots, registers, problem.quantizes, shares)


def _rows_read(config: FewRows, problem: Problem) -> int:
    """For each slice of a step, in rows of 128 bytes."""
    return config.block_m * problem.a_dtype.itemsize + config.block_n * problem.parts


def few_rows_config(block_m: int, block_n: int, problem: Problem, gpu: Gpu) -> FewRows:
    config = FewRows(block_m, block_n, max(1, 64 // block_n), stages=0)
    programs = config.programs(problem.m, problem.n)
    fitting = _SHARED_MEMORY // (config.slices * _rows_read(config, problem) * (128 + 4 * problem.is_grouped))
    # Leave room for the programs that share a multiprocessor, or else for one of the next kernel.
    shared = fitting // max(2, ceil_div(programs, gpu.multiprocessors))
    stages = 8 if shared >= 8 else 6 if shared >= 6 or programs <= gpu.multiprocessors else 4
    stages = 5 if stages == 4 and shared == 5 and problem.is_grouped else stages
    stages = min(fitting, 4 if problem.k <= 4 * config.slices * 128 else stages)
    return config._replace(stages=stages, has_tail=problem.k % (128 * config.slices) != 0)


def weight_only_config(block_m: int, block_n: int, problem: Problem, gpu: Gpu, is_dynamic: bool = False) -> FewRows:
    if block_m > 32:
        config = few_rows_config(block_m, block_n, problem, gpu)
        return config._replace(stages=min(5, config.stages) if block_m == 64 else 3)
    waves = ceil_div(ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n), gpu.multiprocessors)
    slices = 2 if waves > 2 and not is_dynamic else 4
    stages = 4 if (waves == 1 or slices == 2) and block_m < 32 else 3
    return FewRows(block_m, block_n, slices, stages, apart=True, has_tail=problem.k % (128 * slices) != 0)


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


def _straddling(k: int) -> tuple[float, bool]:
    """The share of a row's 128-byte pieces that span two cache lines, and whether some also split a 32-byte sector."""
    return 1 - math.gcd(k, 128) / 128, k % 32 != 0


def _with_dram(cost: float, problem: Problem) -> float:
    """A soft maximum of `cost` and the time to read the operands once."""
    reading = (problem.m + problem.n * problem.parts) * problem.k / 2.8e6 * (1.2 if problem.k % 64 else 1)
    return (cost**4 + reading**4) ** 0.25


def is_one_crowded_wave(m: int, n: int, gpu: Gpu) -> bool:
    """Whether tiles of 128 x 128 all run at once, over most of the GPU. The L2 is then what is short."""
    return gpu.multiprocessors // 2 < ceil_div(m, 128) * ceil_div(n, 128) <= gpu.multiprocessors


def _hopper_cost(config: Hopper, problem: Problem, gpu: Gpu) -> float:
    bands = config.programs(problem.m, problem.n)
    bands_each = ceil_div(bands, gpu.multiprocessors)
    lines, sectors = _straddling(problem.k)
    # Loading 128 bytes of one row. It is mostly the L2 that is short, so it is faster while multiprocessors idle.
    busy = min(1, bands / gpu.multiprocessors / min(config.bands, bands_each))
    is_ragged = problem.m % 128 != 0  # TMA fills the rows past M more slowly than it loads real ones
    row = 0.0015 * (1 + 0.4 * lines + 0.34 * sectors) * (0.68 + 0.32 * busy) * (1 + 0.25 * is_ragged)
    width = config.block_n * problem.parts
    one_band = max(0.05 + 0.06 * is_ragged + 0.002 * width, (128 + width) * row)
    if config.bands == 1:
        step = bands_each * one_band
    else:  # a lone band has fewer stages here to hide the latency
        pairs = bands_each // 2 if problem.m > 128 else 0
        # Unless the L2 is what is short: this schedule gives neighbouring programs the same weights.
        is_crowded = is_one_crowded_wave(problem.m, problem.n, gpu) and problem.m > 512 and not sectors
        step = pairs * max(0.725, 384 * row) + (bands_each - 2 * pairs) * one_band * (0.97 if is_crowded else 1.2)
    return 2.9 + _with_dram(ceil_div(problem.k, 128) * step, problem)


def _few_rows_cost(config: FewRows, problem: Problem, gpu: Gpu) -> float:
    programs = config.programs(problem.m, problem.n)
    lines, sectors = _straddling(problem.k)
    steps = ceil_div(problem.k, 128 * config.slices) * config.slices
    rows = ceil_div(programs, gpu.multiprocessors) * _rows_read(config, problem)
    row = 0.0016 * (1 + 0.23 * lines + 0.28 * sectors)
    # The widest products keep the tensor cores busy for long enough to show. So does sharing weights over a long K,
    # where the programs drift apart and each fetches them from DRAM.
    is_wide, drifts = config.block_m * config.slices > 64, config.block_m < problem.m and problem.k > 8192
    fetching_scales = 0.08 * steps / config.slices * problem.is_grouped
    loading = rows * steps * row * (1 + 0.03 * is_wide + 0.1 * drifts)
    return 2.0 + _with_dram(loading + fetching_scales, problem) + 1e-3 * programs


def _plan_hopper(problem: Problem, gpu: Gpu) -> Hopper:
    tiles = (
        tile for tile in HOPPER_TILES if tile[0] * problem.parts <= 2 and (tile[1] == 128 or not problem.quantizes)
    )
    configs = (hopper_config(*tile, problem) for tile in tiles)
    return min(configs, key=lambda config: (config.stages < 3, _hopper_cost(config, problem, gpu)))


def _plan_weight_only(problem: Problem, gpu: Gpu, is_dynamic: bool) -> FewRows:
    *small, medium, large, largest = (weight_only_config(*tile, problem, gpu, is_dynamic) for tile in WEIGHT_ONLY_TILES)
    if problem.m <= 32:
        return min(small, key=lambda config: _few_rows_cost(config, problem, gpu))
    fills_gpu = largest.programs(problem.m, problem.n) >= gpu.multiprocessors * 3 // 4 and problem.m > 128
    has_one_total = problem.parts == 1 and not problem.is_grouped
    return medium if problem.m <= FEW_ROWS else largest if fills_gpu and has_one_total else large


def _plan_few_rows(problem: Problem, gpu: Gpu, is_dynamic: bool = False) -> FewRows:
    """The configs for a dynamic row count agree in their warps."""
    if problem.a_scale == "none":
        return _plan_weight_only(problem, gpu, is_dynamic)
    configs = (
        few_rows_config(m, n, problem, gpu)
        for m, n in FEW_ROWS_TILES
        if (n == 128 if problem.quantizes else n <= 64 or not is_dynamic)
        # A thread's registers must hold each total, and a partial product that is scaled.
        and m * max(1, 64 // n) * (problem.parts + problem.is_grouped) <= 256
    )
    return min(configs, key=lambda config: _few_rows_cost(config, problem, gpu))


def _can_tune(problem: Problem, gpu: Gpu) -> bool:
    return gpu.is_hopper and problem.is_aligned and max(problem[:3]) <= MOST_TUNED_SIZE and problem.a_dtype.itemsize < 4


def _suits_hopper(problem: Problem) -> bool:
    return problem.a_dtype.itemsize == 1 and problem.b_group_rows % 128 == 0


@functools.lru_cache(4096)
def _plan_with_cost(problem: Problem, gpu: Gpu) -> tuple[Config, float]:
    few_rows = _plan_few_rows(problem, gpu)
    cost = _few_rows_cost(few_rows, problem, gpu)
    if problem.m <= FEW_ROWS or not _suits_hopper(problem):
        return few_rows, cost
    hopper = _plan_hopper(problem, gpu)
    hopper_cost = _hopper_cost(hopper, problem, gpu)
    # With more rows the few-rows kernel also runs short of L2 bandwidth, which its cost leaves out.
    return (few_rows, 1.12 * cost) if 1.12 * cost < hopper_cost else (hopper, hopper_cost)


def plan(problem: Problem, gpu: Gpu) -> Config:
    if not _can_tune(problem, gpu):
        return portable_config(PORTABLE_TILES[0 if problem.m <= 32 else 1 if problem.m <= 512 else 2], problem, gpu)
    # Comparing the tiles takes longer than a small GEMM runs, so row counts that fill the same tiles share a plan.
    step = 8 if problem.m <= FEW_ROWS else 16 if problem.m <= 1024 else 128
    typical_rows = problem.m // step * step + step // 2 * (problem.m % step != 0)
    return _plan_with_cost(problem._replace(m=typical_rows), gpu)[0]


def cost(problem: Problem, gpu: Gpu) -> float:
    """Of a tuned kernel."""
    return _plan_with_cost(problem, gpu)[1]


def with_prefetch(config: FewRows, problem: Problem) -> FewRows:
    """For a launch that starts during a small kernel, which leaves DRAM idle. After another GEMM this only loses."""
    each, unit = min(problem.k + 511, _PREFETCHED // (problem.n * problem.parts)), 128 if config.block_n >= 32 else 512
    return config._replace(prefetch=each // unit * unit if problem.m <= FEW_ROWS else 0)


def should_quantize_inside(problem: Problem, gpu: Gpu) -> bool:
    """For a scale that is "own": whether each program quantizing the whole input costs less than another launch."""
    if not _can_tune(problem, gpu) or problem.m > FEW_ROWS:
        return False
    config = _plan_few_rows(problem, gpu)
    waves = ceil_div(config.programs(problem.m, problem.n), gpu.multiprocessors)
    return problem.k <= 2048 and waves * config.block_m * problem.k <= 32768


def should_quantize_result(problem: Problem, gpu: Gpu) -> bool:
    """Whether tiles that are 128 wide cost less than a second kernel, which writes and reads the floats."""
    if problem.a_scale == "none":  # whose tiles are narrower
        return False
    second_kernel = LAUNCH + problem.m * problem.n * 2 * problem.out_dtype.itemsize / 2.8e6
    return cost(problem, gpu) < cost(problem._replace(quantizes=False), gpu) + second_kernel


def plan_dynamic(problem: Problem, gpu: Gpu) -> Variants:
    """For all row counts on the same side of `FEW_ROWS` as `problem.m`: (most rows, config), the last for any number.

    The configs belong to one kernel and agree in their warps, so one launch can choose among them.
    """
    if not _can_tune(problem, gpu) or (problem.m > FEW_ROWS and not _suits_hopper(problem)):
        return [(None, plan(problem._replace(m=16 if problem.m <= FEW_ROWS else 1024), gpu))]
    if problem.m <= FEW_ROWS:
        by_rows = {_plan_few_rows(problem._replace(m=rows), gpu, is_dynamic=True): rows for rows in (16, 32, FEW_ROWS)}
        *smaller, last = by_rows
        return [*((by_rows[config], config) for config in smaller), (None, last)]
    narrow, large = hopper_config(1, 64, problem), _plan_hopper(problem._replace(m=1 << 16), gpu)
    one_wave = 0 if problem.quantizes else gpu.multiprocessors // ceil_div(problem.n, 64) * 128
    return [(one_wave, narrow), (None, large)] if one_wave and narrow != large else [(None, large)]
