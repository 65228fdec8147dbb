"""Chooses the softmax kernel's phase and tile. Pure functions of the sizes, fitted to an H100."""

import math
from typing import NamedTuple

import torch

from ..device import Gpu
from ..layout import ceil_div, power_of_two

LENGTH_CLASSES = (64, 1024, 16384)
"""With a dynamic length, one compiled graph serves each of the ranges between these."""

_FEW_ELEMENTS = 1 << 17  # the GPU has a thread for each, and the time is that of one thread's work
_ONE_WAVE = 3 << 20  # elements: up to here, threads that hold fewer end sooner, and their loads and stores overlap


class Problem(NamedTuple):
    outers: int
    length: int
    inners: int
    itemsize: int
    """The widest that is read or written."""
    operands: int
    unit: int
    """How many neighbours can be moved as one vector."""
    is_static: bool = True
    """Otherwise the sizes are an example's, and may grow."""

    @property
    def weight(self) -> int:
        """The registers that one position takes."""
        return self.operands * max(1, self.itemsize // 4)

    @property
    def elements(self) -> int:
        return self.outers * self.length * self.inners

    def has_at_most(self, elements: int) -> bool:
        return self.is_static and self.elements <= elements

    @property
    def is_aligned(self) -> bool:
        return self.unit * self.itemsize >= 16

    @property
    def vector(self) -> int:
        """A thread's share of a tile: 16 bytes, or four values where it must load them in parts."""
        return min(16 // self.itemsize, max(4, self.unit))

    def thin_share(self, most: int) -> int:
        """Of a small problem's tile, but enough for loads of four bytes."""
        return max(_at_most(most), min(self.unit, 4 // self.itemsize))


class Arguments(NamedTuple):
    """The last ones of `softmax_slices`."""

    unit: int
    overlaps: bool
    phase: str
    outer: int
    reduced: int
    inner: int
    steps: int
    pieces: int
    is_across: bool
    room: int


class Config(NamedTuple):
    phase: str
    """One of the kernel's, or "split" for the two launches that summarise and finish."""
    outer: int
    reduced: int
    inner: int
    steps: int
    warps: int
    pieces: int = 1
    is_across: bool = False

    def tiles(self, outers: int, inners: int) -> int:
        if self.is_across:
            return ceil_div(outers, self.outer * self.inner)
        return ceil_div(outers, self.outer) * ceil_div(inners, self.inner)

    def programs(self, outers: int, inners: int) -> int:
        return self.tiles(outers, inners) * self.pieces

    def partial_words(self, outers: int, inners: int) -> int:
        return self.programs(outers, inners) * self.inner * 2

    def launches(self, problem: Problem, gpu: Gpu) -> list[Arguments]:
        moved = problem.elements * problem.itemsize * (problem.operands + 1)
        overlaps = gpu.should_overlap(self.programs(problem.outers, problem.inners), moved)
        phases = ("summarise", "finish") if self.phase == "split" else (self.phase,)
        room = max(power_of_two(self.pieces), self.reduced if self.inner > 1 else 32 * self.warps)
        shape = (self.outer, self.reduced, self.inner, self.steps, self.pieces, self.is_across, room)
        return [Arguments(problem.unit, overlaps, phase, *shape) for phase in phases]


def word_dtype(dtype: torch.dtype) -> torch.dtype:
    """Holds the bits of a partial peak or total, for a result of `dtype`."""
    return torch.int64 if dtype == torch.float64 else torch.int32


def _at_most(limit: int) -> int:
    """The largest power of two, and at least 1."""
    return power_of_two(max(1, limit) + 1) // 2


def _width_without_waste(inners: int, widest: int, narrowest: int) -> int:
    """The widest tile that leaves few lanes idle at the end of a row."""
    inner = min(power_of_two(inners), widest)
    while inner > narrowest and -inners % inner > inners // 8:
        inner //= 2
    return inner


def _whole(problem: Problem, reduced: int, inner: int, share: int, fewest_warps: int) -> Config:
    """Each thread gets `share` values of a tile, which takes several outer indices if one does not fill it."""
    warps = max(fewest_warps, reduced * inner // (32 * share))
    outer = min(max(1, 32 * warps * share // (reduced * inner)), power_of_two(problem.outers))
    return Config("whole", outer, reduced, inner, ceil_div(problem.length, reduced), warps)


def _plan_rows(problem: Problem) -> Config | None:
    padded, is_aligned = power_of_two(problem.length), problem.unit >= 4
    if padded * problem.weight > (32768 if is_aligned or problem.itemsize > 2 else 16384):
        return None
    if padded <= 128 and problem.elements <= _FEW_ELEMENTS:
        return _whole(problem, padded, 1, 2, 4)
    is_small = problem.has_at_most(_ONE_WAVE)
    if padded <= (32 if is_small else 128) and not is_aligned and problem.itemsize < 8:
        lanes, values = 32 if padded <= 16 else 16 if padded <= 64 else 8, 512 if is_small else 1024
        return Config(
            "whole", lanes, padded, max(1, values // problem.weight // (lanes * padded)), 1, 1, is_across=True
        )
    # Two programs fit on a multiprocessor, so that one loads while the other stores. An exact exp needs more room.
    held = (64 if padded > 8192 and problem.itemsize == 2 and problem.operands == 1 else 32) // problem.weight
    reduced = max(padded * problem.vector // held, min(padded, 32))
    steps = ceil_div(problem.length, reduced)
    share = problem.thin_share(8 // steps) if is_small else min(16, max(problem.vector, _at_most(held // steps)))
    return _whole(problem, reduced, 1, problem.vector if padded > 512 else share, 1 if padded > 512 else 4)


def _plan_small_columns(problem: Problem) -> Config | None:
    """The time is that of one thread's work, so each gets only a few values, and narrow tiles reach the whole GPU."""
    padded, has_few_columns = power_of_two(problem.length), problem.outers * problem.inners <= 1024
    reduced = padded // (4 if has_few_columns or padded <= 64 else 8)
    if padded < 16 or not problem.has_at_most((4 if problem.is_aligned else 8) * _FEW_ELEMENTS):
        return None
    inner = min(power_of_two(problem.inners), max(8 if has_few_columns else 16, 128 // reduced))
    return _whole(problem, reduced, inner, 1, 4) if reduced * inner <= 1024 else None


def _plan_columns(problem: Problem) -> Config | None:
    if problem.itemsize == 2 and problem.unit <= 2 and 16 < problem.length <= 64 and problem.inners > 64:
        # A narrow load takes a whole register, so a thread that held its own column would leave few loads in flight.
        return _whole(problem, 4 * problem.unit, 128, 2 * problem.unit, 1)
    # Few threads along the slice, since each reduces every one of its columns with the others.
    padded, inners = power_of_two(problem.length), power_of_two(problem.inners)
    sector = 32 // problem.itemsize
    is_short = problem.length * max(2, problem.weight) <= 48
    run = 32 if problem.unit == 1 else sector  # contiguous values that a warp reads at a time
    reduced = min(padded, max(1 if is_short else padded // 16, run // inners))
    share = min(problem.vector, _at_most(64 // problem.weight // ceil_div(problem.length, reduced)))
    if reduced == 1:
        if problem.has_at_most(4 * _ONE_WAVE):
            share = min(share, problem.thin_share(12 // problem.length), 2 if problem.has_at_most(_ONE_WAVE) else 4)
        share = 1 if problem.elements <= _FEW_ELEMENTS else share
        return _whole(problem, 1, _width_without_waste(problem.inners, 128 * share, 128), share, 4)
    if reduced * inners <= 32:  # many tiny slices
        share = max(share, _at_most(16 // problem.weight // ceil_div(problem.length, reduced)))
        return _whole(problem, reduced, inners, 2 if problem.has_at_most(_FEW_ELEMENTS) else share, 2)
    # Unaligned rows share a sector at each end with another program, and so want to be longer.
    narrowest, widest = (sector, 64) if problem.is_aligned else (4 * sector, 128)
    for warps in (8, 16) if problem.unit == 8 else (16, 8) if problem.is_aligned else (16,):
        inner = min(inners, widest, 32 * warps * share // reduced)
        if inner == inners or (inner >= narrowest and (warps == 8 or problem.length <= 1024)):
            return _whole(problem, reduced, inner, share, 1)
    return None


def _streaming(problem: Problem, phase: str, warps: int, share: int, held: int = 32) -> Config:
    """A config with one outer index to a program, and `held` registers of data to a thread."""
    inner = min(power_of_two(problem.inners), (64 if problem.is_aligned else 128) // problem.itemsize)
    return Config(phase, 1, 32 * warps * share // inner, inner, held // problem.weight // share, warps)


def _plan_peers(problem: Problem, gpu: Gpu) -> Config | None:
    if problem.inners <= 8:
        share, sizes = problem.vector, [(4, 32), (8, 32)]
        if problem.elements <= 1 << 21:  # too few of the larger programs to fill the GPU
            sizes.insert(0, (4, max(16, problem.weight * share)))
    else:
        share, sizes = min(4, problem.vector), [(8, 32), (8, 64)][:: -1 if problem.is_aligned else 1]
    for warps, held in sizes:
        config = _streaming(problem, "peers", warps, share, held)
        pieces = ceil_div(problem.length, config.reduced * config.steps)
        # They must all run at once. Each reads everyone's summaries, which must stay a small part of its work.
        if 1 < pieces <= min(config.reduced, 16 * warps, gpu.multiprocessors):
            return config._replace(pieces=pieces)
    return None


def _split_tile(problem: Problem, gpu: Gpu) -> tuple[Config, int]:
    """With the most pieces that it may have: every program of the second launch reads all of their summaries."""
    column_bytes = problem.length * problem.itemsize
    if problem.is_aligned or problem.inners <= 16:
        config = _streaming(problem, "split", 8, problem.vector)
        return config, max(config.reduced, min(4 * config.reduced, math.isqrt(column_bytes // 64)))
    # Narrow loads need many more threads to keep DRAM busy.
    if problem.unit * problem.itemsize == 2 and problem.inners >= 1024:  # wide tiles share fewer sectors
        config = Config("split", 1, 4, 128, 8, 16)
        return config, ceil_div(4 * gpu.multiprocessors, config.tiles(problem.outers, problem.inners))
    warps, share = 4 if problem.itemsize == 2 else 8, min(2, problem.unit)
    inner = _width_without_waste(problem.inners, 16 * warps, 32)
    config = Config("split", 1, 32 * warps * share // inner, inner, 32 // problem.itemsize // problem.operands, warps)
    filling = 3 * gpu.multiprocessors // 2 // config.tiles(problem.outers, problem.inners)
    return config, max(1, min(16384 // inner, max(math.isqrt(column_bytes // 16), min(64, filling))))


def _plan_two_reads(problem: Problem, gpu: Gpu) -> Config:
    # Few and large programs, so that the slices in flight fit in the L2.
    warps = 16 if problem.length * problem.itemsize * problem.operands <= 65536 or problem.inners > 1 else 32
    looped = _streaming(problem, "looped", warps, problem.vector)
    if looped.tiles(problem.outers, problem.inners) >= gpu.multiprocessors * 3 // 4:
        return looped
    config, most = _split_tile(problem, gpu)
    spans = ceil_div(problem.length, config.reduced * config.steps)
    tiles, wave = config.tiles(problem.outers, problem.inners), 2 * gpu.multiprocessors
    programs = min(tiles * min(spans, most), 4 * wave)
    wanted = max(1, (programs // wave * wave or programs) // tiles)  # a few programs more would take a wave more
    pieces = ceil_div(spans, ceil_div(spans, wanted))
    return config._replace(pieces=pieces) if pieces > 1 else looped


def _plan_whole(problem: Problem) -> Config | None:
    return _plan_rows(problem) if problem.inners == 1 else _plan_small_columns(problem) or _plan_columns(problem)


def plan(problem: Problem, gpu: Gpu) -> Config:
    two_reads = _plan_two_reads(problem, gpu)
    # Peers hold narrow columns at a low occupancy, which is slower than a second read from the L2.
    stays_in_l2 = problem.inners > 8 and problem.is_aligned and problem.length * problem.operands <= 4096
    peers = None if stays_in_l2 and two_reads.phase == "looped" else _plan_peers(problem, gpu)
    return _plan_whole(problem) or peers or two_reads


def plan_dynamic(problem: Problem, gpu: Gpu) -> Config:
    """A config that is right for every length, and fast near this one."""
    whole = _plan_whole(problem._replace(length=power_of_two(problem.length)))
    return whole._replace(phase="either") if whole else _plan_two_reads(problem, gpu)
