"""Chooses the softmax kernel's phase and tile. Pure functions of the sizes, fitted to an H100."""

from typing import NamedTuple

import torch

from ..device import Gpu
from ..layout import ceil_div, power_of_two

LENGTH_CLASSES = (64, 1024, 16384)
"""With a dynamic length, one compiled graph serves each of the ranges between these."""


class Problem(NamedTuple):
    outers: int
    length: int
    inners: int
    itemsize: int
    """The widest that is read or written."""
    operands: int
    unit: int
    """How many neighbours can be moved as one vector."""

    @property
    def weight(self) -> int:
        """The registers that one position takes."""
        return self.operands * max(1, self.itemsize // 4)

    @property
    def vector(self) -> int:
        """A thread's share of a tile: 16 bytes, or four values where it must load them in parts."""
        return min(16 // self.itemsize, max(4, self.unit))


class Arguments(NamedTuple):
    """The last ones of `softmax_slices`."""

    unit: int
    overlaps: bool
    phase: str
    outer: int
    reduced: int
    inner: int
    steps: int
    warps: int
    pieces: int
    is_across: bool
    writes: str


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
    writes: str = "evict_first"

    def tiles(self, outers: int, inners: int) -> int:
        if self.is_across:
            return ceil_div(outers, self.outer * self.inner)
        return ceil_div(outers, self.outer) * ceil_div(inners, self.inner)

    def programs(self, outers: int, inners: int) -> int:
        return self.tiles(outers, inners) * self.pieces

    def partial_words(self, outers: int, inners: int) -> int:
        return self.programs(outers, inners) * self.inner * 2

    def launches(self, unit: int, gpu: Gpu) -> list[Arguments]:
        phases = ("summarise", "finish") if self.phase == "split" else (self.phase,)
        return [Arguments(unit, gpu.can_overlap_launches, phase, *self[1:]) for phase in phases]


def word_dtype(dtype: torch.dtype) -> torch.dtype:
    """Holds the bits of a partial peak or total, for a result of `dtype`."""
    return torch.int64 if dtype == torch.float64 else torch.int32


def _at_most(limit: int) -> int:
    """The largest power of two, and at least 1."""
    return power_of_two(max(1, limit) + 1) // 2


def _whole(problem: Problem, reduced: int, inner: int, share: int, fewest_warps: int) -> Config:
    """Each thread gets `share` values of a tile, which takes several outer indices if one does not fill it."""
    warps = max(fewest_warps, reduced * inner // (32 * share))
    outer = min(max(1, 32 * warps * share // (reduced * inner)), power_of_two(problem.outers))
    return Config("whole", outer, reduced, inner, ceil_div(problem.length, reduced), warps)


def _plan_rows(problem: Problem) -> Config | None:
    padded, is_aligned = power_of_two(problem.length), problem.unit >= 4
    if padded * problem.weight > (32768 if is_aligned or problem.itemsize > 2 else 16384):
        return None
    if padded <= 128 and not is_aligned and problem.itemsize < 8:
        lanes = 32 if padded <= 16 else 16 if padded <= 64 else 8
        return Config("whole", lanes, padded, max(1, 1024 // problem.weight // (lanes * padded)), 1, 1, is_across=True)
    # Two programs fit on a multiprocessor, so that one loads while the other stores. An exact exp needs more room.
    held = (64 if padded > 8192 and problem.itemsize == 2 and problem.operands == 1 else 32) // problem.weight
    reduced = max(padded * problem.vector // held, min(padded, 32))
    share = min(16, max(problem.vector, _at_most(held // ceil_div(problem.length, reduced))))
    return _whole(problem, reduced, 1, problem.vector if padded > 512 else share, 1 if padded > 512 else 4)


def _width(problem: Problem, aligned: int, unaligned: int) -> int:
    """From bytes. Unaligned rows share a sector at each end with another program, and so want to be longer."""
    is_aligned = problem.unit * problem.itemsize >= 16
    return min(power_of_two(problem.inners), (aligned if is_aligned else unaligned) // problem.itemsize)


def _plan_columns(problem: Problem) -> Config | None:
    # Few threads along the slice, since each reduces every one of its columns with the others.
    padded = power_of_two(problem.length)
    filling_a_sector = 32 // problem.itemsize // power_of_two(problem.inners)
    reduced = min(padded, max(1 if problem.length * max(2, problem.weight) <= 48 else padded // 16, filling_a_sector))
    share = min(problem.vector, _at_most(64 // problem.weight // ceil_div(problem.length, reduced)))
    inner = min(power_of_two(problem.inners), (128 if reduced == 1 else 256) * share // reduced)
    if inner < _width(problem, 32, 128):
        return None
    inner = inner if reduced == 1 else min(inner, _width(problem, 256, 512))
    return _whole(problem, reduced, inner, share, 4 if reduced == 1 else 1)


def _streaming(problem: Problem, phase: str, warps: int, inner: int) -> Config:
    """A config with one outer index to a program, and 32 registers of data to a thread."""
    share = problem.vector if inner == 1 else min(4, problem.vector)
    return Config(phase, 1, 32 * warps * share // inner, inner, 32 // problem.weight // share, warps)


def _plan_peers(problem: Problem, gpu: Gpu) -> Config | None:
    for warps in (4, 8):
        config = _streaming(problem, "peers", warps, _width(problem, 128, 256))
        pieces = ceil_div(problem.length, config.reduced * config.steps)
        # They must all run at once. Each reads everyone's summaries, which must stay a small part of its work.
        if 1 < pieces <= min(config.reduced, 16 * warps, gpu.multiprocessors):
            return config._replace(pieces=pieces)
    return None


def _plan_two_reads(problem: Problem, gpu: Gpu) -> Config:
    # Few and large programs, so that the slices in flight fit in the L2.
    warps = 16 if problem.length * problem.itemsize * problem.operands <= 65536 or problem.inners > 1 else 32
    looped = _streaming(problem, "looped", warps, _width(problem, 64, 128))
    if looped.tiles(problem.outers, problem.inners) >= gpu.multiprocessors // 2:
        return looped
    config = _streaming(problem, "split", 8, _width(problem, 64, 128))
    spans = ceil_div(problem.length, config.reduced * config.steps)
    wanted = min(spans, config.reduced, ceil_div(8 * gpu.multiprocessors, config.tiles(problem.outers, problem.inners)))
    pieces = ceil_div(spans, ceil_div(spans, wanted))
    return config._replace(pieces=pieces) if pieces > 1 else looped


def _plan_whole(problem: Problem) -> Config | None:
    return _plan_rows(problem) if problem.inners == 1 else _plan_columns(problem)


def plan(problem: Problem, gpu: Gpu) -> Config:
    return _plan_whole(problem) or _plan_peers(problem, gpu) or _plan_two_reads(problem, gpu)


def plan_dynamic(problem: Problem, gpu: Gpu) -> Config:
    """A config that is right for every length, and fast near this one."""
    whole = _plan_whole(problem._replace(length=power_of_two(problem.length)))
    return whole._replace(phase="either") if whole else _plan_two_reads(problem, gpu)
