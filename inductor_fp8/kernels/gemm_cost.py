"""How long each tuned GEMM kernel takes with a config, in microseconds, fitted to an H100."""

import math

from ..device import Gpu
from ..layout import ceil_div
from .gemm_config import FewRows, Hopper, Problem, rows_read


def straddling(k: int) -> tuple[float, bool]:
    """The share of a row's 128-byte pieces that span two cache lines, and whether some also split a 32-byte sector."""
    return 1 - math.gcd(k, 128) / 128, k % 32 != 0


def _with_dram(cost: float, problem: Problem, passes: int = 1) -> float:
    """A soft maximum of `cost` and the time to read the input once, and the weights in each of the `passes`."""
    reading = (problem.m + passes * problem.n * problem.parts) * problem.k / 2.8e6 * (1.2 if problem.k % 64 else 1)
    return (cost**4 + reading**4) ** 0.25


def _adding_up(config: FewRows | Hopper, problem: Problem) -> float:
    """A second launch, and the shares' way through the L2."""
    if config.splits == 1:
        return 0
    shares = config.splits * problem.m * problem.n / 1e6
    return 2.8 + 2.2 * shares if isinstance(config, Hopper) else 0.9 + 1.8 * shares


def is_one_crowded_wave(m: int, n: int, gpu: Gpu) -> bool:
    """Whether tiles of 128 x 128 all run at once, over most of the GPU. The L2 is then what is short."""
    return gpu.multiprocessors // 2 < ceil_div(m, 128) * ceil_div(n, 128) <= gpu.multiprocessors


def hopper_cost(config: Hopper, problem: Problem, gpu: Gpu) -> float:
    bands = config.programs(problem.m, problem.n)
    bands_each = ceil_div(bands, gpu.multiprocessors // config.splits)
    lines, sectors = straddling(problem.k)
    # Loading 128 bytes of one row. It is mostly the L2 that is short, so it is faster while multiprocessors idle.
    together = min(config.bands, bands_each, ceil_div(problem.m, 128))
    busy = min(1, bands * config.splits / gpu.multiprocessors / together)
    row = 0.0015 * (1 + 0.4 * lines + 0.34 * sectors) * (0.62 + 0.38 * busy)
    if config.block_n == 64 and problem.m < 128 and busy > 0.75:
        row *= 1.2  # the programs drift apart, and so no longer share their requests to the L2
    width = config.block_n * problem.parts
    one_band = max(0.05 + 0.002 * width, (128 + width) * row)
    if problem.is_weight_only:
        step = bands_each * (0.66 if config.bands == 2 and bands_each > 1 else 0.76) * (1 + 0.3 * (config.splits > 1))
    elif config.bands == 1:
        step = bands_each * one_band
    else:  # a lone band has fewer stages here to hide the latency
        pairs = bands_each // 2 if together == 2 else 0
        # Unless the L2 is what is short: this schedule gives neighbouring programs the same weights.
        is_crowded = is_one_crowded_wave(problem.m, problem.n, gpu) and problem.m > 512 and not sectors
        lone = 1.06 if problem.is_grouped else 0.97 if is_crowded and busy > 0.75 else 1.2
        step = pairs * max(0.725, 384 * row) + (bands_each - 2 * pairs) * one_band * lone
    step *= 1 + 0.12 * problem.is_grouped
    # An odd last band is computed after all pairs, when large weights have left the L2.
    is_read_twice = config.bands == 2 and problem.m > 128 and -problem.m % 256 >= 128 and problem.n * problem.k > 3e7
    return 2.9 + _with_dram(config.steps(problem.k) * step, problem, 1 + is_read_twice) + _adding_up(config, problem)


def few_rows_cost(config: FewRows, problem: Problem, gpu: Gpu) -> float:
    programs = config.programs(problem.m, problem.n) * config.splits
    lines, sectors = straddling(problem.k)
    steps = config.steps(problem.k) * config.slices
    waves = ceil_div(programs, gpu.multiprocessors)
    row = 0.0016 * (1 + 0.23 * lines + 0.28 * sectors)
    # The widest products keep the tensor cores busy for long enough to show. So does sharing weights over a long K,
    # where the programs drift apart and each fetches them from DRAM.
    is_wide, drifts = config.block_m * config.slices > 64, 2 * config.block_m < problem.m and problem.k > 8192
    # With the fewest rows, a step's scales are a latency that a multiprocessor's programs wait for together.
    scaling = (
        0.08 / config.slices / waves if problem.m <= 32 else 0.002 * config.block_n + 0.08 * is_wide / config.slices
    )
    step = rows_read(config, problem) * row * (1 + 0.03 * is_wide + 0.1 * drifts) + scaling * problem.is_grouped
    return 2.0 + _with_dram(waves * steps * step, problem) + 1e-3 * programs + _adding_up(config, problem)


WEIGHT_ONLY_STEPS = {
    (8, 16): (0.051, 0.06),
    (16, 16): (0.096, 0.152),
    (16, 32): (0.155, 0.15),
    (32, 32): (0.32, 0.354),
    (64, 32): (0.298, 0.482),
    (64, 64): (0.468, 0.644),
    (128, 64): (0.517, 0.622),
}
"""Past 32 rows: a tile's cost for 128 of K, in a multiprocessor's first program and in each further one."""


def weight_only_cost(config: FewRows, problem: Problem, gpu: Gpu) -> float:
    waves = ceil_div(config.programs(problem.m, problem.n) * config.splits, gpu.multiprocessors)
    (first, further), (lines, sectors) = WEIGHT_ONLY_STEPS[config[:2]], straddling(problem.k)
    steps = config.steps(problem.k) * config.slices * (1 + 0.16 * lines + 0.09 * sectors)
    storing = waves * config.block_m * config.block_n / 14000
    return 2.0 + storing + steps * (first + (waves - 1) * further) + _adding_up(config, problem)


def cost_of(config: FewRows | Hopper, problem: Problem, gpu: Gpu) -> float:
    if isinstance(config, Hopper):
        return hopper_cost(config, problem, gpu)
    if problem.is_weight_only and problem.m > 32:
        return weight_only_cost(config, problem, gpu)
    return few_rows_cost(config, problem, gpu)
