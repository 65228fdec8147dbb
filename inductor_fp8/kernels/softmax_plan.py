"""Chooses the softmax kernel's phase and tile. Pure functions of the sizes."""

from typing import NamedTuple

from ..device import Gpu
from ..layout import ceil_div, power_of_two


class Problem(NamedTuple):
    outers: int
    length: int
    inners: int
    itemsize: int
    """The widest that is read or written."""
    operands: int
    unit: int
    """How many neighbours can be moved as one vector."""


class Config(NamedTuple):
    phase: str
    """"whole", "looped", "peers", or "split" for the two launches that summarise and finish."""
    outer: int
    reduced: int
    inner: int
    steps: int
    warps: int
    pieces: int = 1
    stages: int = 1
    policy: int = 2
    is_across: bool = False
    resident: int = 0

    def tiles(self, outers: int, inners: int) -> int:
        if self.is_across:
            return ceil_div(outers, self.outer * self.inner)
        return ceil_div(outers, self.outer) * ceil_div(inners, self.inner)

    def programs(self, outers: int, inners: int, gpu: Gpu) -> int:
        return self.resident * gpu.multiprocessors or self.tiles(outers, inners) * self.pieces

    def partial_words(self, outers: int, inners: int) -> int:
        return self.tiles(outers, inners) * self.pieces * self.inner * 2

    def launches(self, unit: int) -> list[tuple[str | int, ...]]:
        """The last arguments of `softmax_slices`, for each launch."""
        room = max(power_of_two(self.pieces), 16 * self.warps // self.inner)  # a word for each thread
        phases = ("summarise", "finish") if self.phase == "split" else (self.phase,)
        return [(phase, *self[1:7], room, unit, *self[7:-1]) for phase in phases]


def plan(problem: Problem, gpu: Gpu) -> Config:
    inner = min(power_of_two(problem.inners), 16)
    reduced = min(power_of_two(problem.length), 4096 // inner)
    return Config("whole" if reduced >= problem.length else "looped", 1, reduced, inner, 1, 4)


LENGTH_CLASSES = (64, 1024, 16384)
"""With a dynamic length, one compiled graph serves each of the ranges between these."""


def plan_dynamic(problem: Problem, gpu: Gpu) -> Config:
    """A config that is right for every length, and fast near this one."""
    config = plan(problem._replace(length=power_of_two(problem.length)), gpu)
    return config._replace(phase="either", stages=1, resident=0) if config.phase == "whole" else config
