"""Chooses a GEMM kernel and its tiles. Pure functions: no GPU is needed, and nothing is timed at run time."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..device import Gpu
from ..layout import ceil_div
from . import gemm_cost
from .gemm_config import (
    FEW_ROWS_TILES,
    HOPPER_TILES,
    PORTABLE_TILES,
    WEIGHT_ONLY_TILES,
    Config,
    FewRows,
    Hopper,
    Problem,
    Variants,
    few_rows_config,
    hopper_config,
    portable_config,
    weight_only_config,
)

FEW_ROWS = 64
"""With a dynamic row count, one graph serves up to this many rows, and another the rest."""

MOST_TUNED_SIZE = 2**31 - 512  # TMA coordinates are 32-bit

LAUNCH = 2.2
"""What a kernel that only quantizes a few rows adds."""

_PREFETCHED = 16_000_000  # bytes: a third of the L2
_MOST_SHARED = 8_000_000  # the shares' elements, which must stay in the L2


def has_aligned_rows(k: int, row_stride: int, k_stride: int, address: int, unit: int = 16) -> bool:
    """TMA and asynchronous copies move 16 contiguous bytes at a time, which `unit` elements fill."""
    return k_stride == 1 and row_stride >= k and k % unit == 0 and row_stride % unit == 0 and address % 16 == 0


def is_worth_aligning(m: int, n: int, k: int, gpu: Gpu) -> bool:
    """Whether copying the operands to aligned rows costs less than the portable kernel's bytewise loads."""
    return gpu.is_hopper and max(m, 64) * n * k >= 1 << 25


def _with_splits(make_config: Callable[..., Any], problem: Problem, gpu: Gpu) -> Iterator[Any]:
    """The config for all of K, and those that split it to give work to multiprocessors that would idle."""
    yield (whole := make_config(splits=1))
    is_fused = problem.parts > 1 or problem.quantizes or problem.a_scale.startswith("own")
    most = min(whole.steps(problem.k) // 2, gpu.multiprocessors // 4, _MOST_SHARED // (problem.m * problem.n))
    if problem.is_static and not is_fused and most > 1:
        filling = gpu.multiprocessors // whole.programs(problem.m, problem.n)
        choices = {
            min(most, splits) for splits in (filling, *((2 * filling, 2, 3) if isinstance(whole, Hopper) else ()))
        }
        yield from (make_config(splits=splits) for splits in sorted(choices) if splits > 1)


def _plan_hopper(problem: Problem, gpu: Gpu) -> Hopper:
    must_be_wide = problem.quantizes or problem.is_weight_only
    configs = (
        config
        for bands, block_n in HOPPER_TILES
        if bands * problem.parts <= 2 and (block_n == 128 or not must_be_wide)
        for config in _with_splits(functools.partial(hopper_config, bands, block_n, problem), problem, gpu)
    )
    return min(configs, key=lambda config: (config.stages < 3, gemm_cost.cost_of(config, problem, gpu)))


def _few_rows_tiles(problem: Problem) -> Iterable[tuple[int, int]]:
    """Those that one launch chooses among must agree in their warps."""
    shares_a_launch = not problem.is_static and problem.m <= FEW_ROWS
    if problem.is_weight_only and problem.m <= 32:
        return (tile for tile in WEIGHT_ONLY_TILES if tile[0] <= 32)
    if problem.is_weight_only:
        return (tile for tile in gemm_cost.WEIGHT_ONLY_STEPS if tile[0] == FEW_ROWS or not shares_a_launch)
    return (
        (m, n)
        for m, n in FEW_ROWS_TILES
        if (n == 128 if problem.quantizes else n <= 64 or not shares_a_launch)
        # A thread's registers must hold each total, and a partial product that is scaled.
        and m * max(1, 64 // n) * (problem.parts + problem.is_grouped) <= 256
    )


def _plan_few_rows(problem: Problem, gpu: Gpu) -> FewRows:
    make_config = weight_only_config if problem.is_weight_only else few_rows_config
    configs = (
        config
        for tile in _few_rows_tiles(problem)
        for config in _with_splits(functools.partial(make_config, *tile, problem, gpu), problem, gpu)
    )
    return min(configs, key=lambda config: gemm_cost.cost_of(config, problem, gpu))


def _can_tune(problem: Problem, gpu: Gpu) -> bool:
    return gpu.is_hopper and problem.is_aligned and max(problem[:3]) <= MOST_TUNED_SIZE and problem.a_dtype.itemsize < 4


def _suits_hopper(problem: Problem) -> bool:
    if problem.is_weight_only:
        return not problem.is_grouped and problem.parts == 1
    return problem.a_dtype.itemsize == 1 and problem.b_group_rows % 128 == 0


@functools.lru_cache(4096)
def _plan_with_cost(problem: Problem, gpu: Gpu) -> tuple[Config, float]:
    few_rows = _plan_few_rows(problem, gpu)
    cost = gemm_cost.cost_of(few_rows, problem, gpu)
    if problem.m <= FEW_ROWS or not _suits_hopper(problem):
        return few_rows, cost
    hopper = _plan_hopper(problem, gpu)
    hopper_cost = gemm_cost.cost_of(hopper, problem, gpu)
    if not problem.is_weight_only and not problem.is_grouped:  # with more rows it also runs short of L2 bandwidth
        splits_sectors = gemm_cost.straddling(problem.k)[1]
        cost *= 1 + 0.12 * (problem.m > 128 or splits_sectors or few_rows.block_n == 128) + 0.15 * splits_sectors
    return (few_rows, cost) if cost < hopper_cost else (hopper, hopper_cost)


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
    each = min(problem.k // config.splits + 511, _PREFETCHED // (problem.n * problem.parts * config.splits))
    unit = 128 if config.block_n >= 32 else 512
    return config._replace(prefetch=each // unit * unit if problem.m <= FEW_ROWS else 0)


def should_quantize_inside(problem: Problem, gpu: Gpu) -> bool:
    """For a scale that is "own": whether each program quantizing the whole input costs less than another launch."""
    if not _can_tune(problem, gpu) or problem.m > FEW_ROWS:
        return False
    config = _plan_few_rows(problem, gpu)
    waves = ceil_div(config.programs(problem.m, problem.n), gpu.multiprocessors)
    return problem.k <= 2048 and waves * config.block_m * problem.k <= 32768


def should_pair(problem: Problem) -> bool:
    """The Hopper kernel has no room for two weights beside a 16-bit input, and is worth storing one product for."""
    return problem.m <= FEW_ROWS or not problem.is_weight_only or problem.is_grouped


def should_quantize_result(problem: Problem, gpu: Gpu) -> bool:
    """Whether tiles that are 128 wide cost less than a second kernel, which writes and reads the floats."""
    if problem.is_weight_only:  # whose tiles are narrower
        return False
    second_kernel = LAUNCH + problem.m * problem.n * 2 * problem.out_dtype.itemsize / 2.8e6
    return cost(problem, gpu) < cost(problem._replace(quantizes=False), gpu) + second_kernel


def plan_dynamic(problem: Problem, gpu: Gpu) -> Variants:
    """For all row counts on the same side of `FEW_ROWS` as `problem.m`: (most rows, config), the last for any number.

    The configs belong to one kernel and agree in their warps, so one launch can choose among them.
    """
    problem = problem._replace(is_static=False)
    if not _can_tune(problem, gpu) or (problem.m > FEW_ROWS and not _suits_hopper(problem)):
        return [(None, plan(problem._replace(m=16 if problem.m <= FEW_ROWS else 1024), gpu))]
    if problem.m <= FEW_ROWS:
        by_rows = {_plan_few_rows(problem._replace(m=rows), gpu): rows for rows in (16, 32, FEW_ROWS)}
        *smaller, last = by_rows
        return [*((by_rows[config], config) for config in smaller), (None, last)]
    narrow, large = hopper_config(1, 64, problem), _plan_hopper(problem._replace(m=1 << 16), gpu)
    one_wave = (
        0 if problem.quantizes or problem.is_weight_only else gpu.multiprocessors // ceil_div(problem.n, 64) * 128
    )
    return [(one_wave, narrow), (None, large)] if one_wave and narrow != large else [(None, large)]
