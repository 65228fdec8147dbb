"""Checks and times one case's candidates."""

import contextlib
import functools
import math
import statistics
import time
from typing import Any
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_leaves

from .case import Case, Function

_ROTATED_BYTES = 200e6  # four times the L2
_BYTES_A_GRAPH = 1.5e9  # long enough that starting the graph does not count
_MICROSECONDS_A_GRAPH = 10e3  # at most, for a very slow peer
FP8_FLOPS = 1979e12  # an H100 SXM's datasheet figure, dense


def compile_all(case: Case, candidates: dict[str, Function]) -> None:
    """Without launching Inductor's kernels: their first launch autotunes, which needs the GPU to itself."""
    inputs = case.make_inputs()
    for candidate in candidates.values():
        with mock.patch.object(CachingAutotuner, "run"), contextlib.suppress(Exception):  # `check` reports it
            candidate(*inputs)


def check(case: Case, candidates: dict[str, Function]) -> dict[str, Function]:
    """Run each candidate once. A peer that refuses the case is dropped; a wrong result raises."""
    inputs = case.make_inputs()
    expected = case.expected(*inputs).float()
    working = {}
    for name, candidate in candidates.items():
        try:
            result = tree_leaves(candidate(*inputs))[0]
        except RuntimeError as error:
            if name.startswith("ours"):
                raise
            print(f"{case.name}: {name} refused: {str(error).splitlines()[0][:80]}")
            continue
        error_norm = (result.float() - expected).norm() / expected.norm()
        if not error_norm <= case.tolerance:
            raise AssertionError(f"{case.name}: {name} is off by {error_norm:.1e}")
        working[name] = candidate
    return working


def _on_host(candidate: Function, inputs: tuple[Any, ...], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        candidate(*inputs)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls * 1e6


def _capture(candidate: Function, calls: list[tuple[Any, ...]], pool: Any, stream: torch.cuda.Stream) -> Any:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # not torch.cuda.graph, which empties the allocator's cache each time
        graph.capture_begin(pool=pool)
        results = [candidate(*inputs) for inputs in calls]  # all alive at once, so that the outputs rotate too
        graph.capture_end()
    del results
    graph.replay()
    return graph


def _replay(graph: torch.cuda.CUDAGraph, calls: int, rest: float) -> float:
    torch.cuda.synchronize()
    time.sleep(rest)
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    torch.cuda._sleep(500_000)  # hides the graph's launch
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / calls


def measure(case: Case, candidates: dict[str, Function]) -> dict[str, float]:
    """The median microseconds for a call, of each candidate, taking turns."""
    is_heavy = case.flops > 1e10 or case.moved_bytes >= 1 << 30  # the card throttles, so each candidate gets a rest
    if case.host_calls:
        inputs = case.make_inputs()
        timers = {
            name: functools.partial(_on_host, candidate, inputs, case.host_calls)
            for name, candidate in candidates.items()
        }
    else:
        sets = [case.make_inputs() for _ in range(min(32, max(2, int(_ROTATED_BYTES / case.moved_bytes) + 1)))]
        calls = sets * math.ceil(min(64, max(4, _BYTES_A_GRAPH / case.moved_bytes)) / len(sets))
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        timers = {}
        for name, candidate in candidates.items():
            own_calls = calls[: max(1, int(_MICROSECONDS_A_GRAPH / _on_host(candidate, sets[0], 1)))]
            graph = _capture(candidate, own_calls, pool, stream)
            timers[name] = functools.partial(_replay, graph, len(own_calls), 0.005 * is_heavy)
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(5 if is_heavy else 11)]
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def copy_time(moved_bytes: int) -> float:
    """Microseconds for a `clone` that reads and writes this many bytes in all."""
    make = lambda: (torch.randn(max(1, moved_bytes // 8), device="cuda"),)  # noqa: E731
    # In a graph, a very large clone becomes a memcpy that is slower than a kernel.
    copies: dict[str, Function] = {"clone": torch.clone, "kernel": torch.neg}
    return min(measure(Case("copy", make, dict, torch.clone, 0, moved_bytes), copies).values())


def limits(case: Case) -> dict[str, float]:
    """What the hardware allows."""
    if case.host_calls or not case.has_limit:
        return {}
    if not case.flops:
        return {"copy": copy_time(case.moved_bytes)}
    return {"limit": max(case.flops / FP8_FLOPS * 1e6, case.moved_bytes * _time_per_byte())}


@functools.cache
def _time_per_byte() -> float:
    return copy_time(1 << 30) / (1 << 30)
