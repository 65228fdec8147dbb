"""Spreads cases over processes, which compile side by side and then take the GPU in turn."""

import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from . import timing
from .suites import SUITES

Row = dict[str, Any]


@torch.no_grad()
def _work(suites: list[str], worker: int, workers: int, all_compiled: Any, gpu: Any) -> list[Row]:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    cases = list(enumerate((suite, case) for suite in suites for case in SUITES[suite].cases()))
    # A model takes as long to compile as many operators, so it gets a process to itself if there are enough.
    models = [entry for entry in cases if entry[1][0].startswith("models")][: max(0, workers - 3)]
    others = [entry for entry in cases if entry not in models]
    mine = [models[worker]] if worker < len(models) else others[worker - len(models) :: workers - len(models)]
    ready, rows = [], []
    try:
        for order, (suite, case) in mine:
            ready.append((order, suite, case, case.make_candidates()))
            timing.compile_all(case, ready[-1][-1])
            torch.cuda.empty_cache()
    finally:
        all_compiled.wait()
    with gpu:
        for order, suite, case, candidates in ready:
            row = {"order": order, "suite": suite, "case": case.name}
            try:
                times = timing.measure(case, timing.check(case, candidates)) | timing.limits(case)
                rows += [row | {"candidate": name, "microseconds": round(time, 2)} for name, time in times.items()]
            except Exception:
                rows.append(row | {"failure": traceback.format_exc()})
            torch.cuda.empty_cache()
    return rows


def run(suites: list[str], workers: int) -> list[Row]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that importing leaves CUDA uninitialised, and forking works
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._inductor.compile_fx", __name__])
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        shared = manager.Barrier(workers), manager.Lock()
        jobs = [pool.submit(_work, suites, worker, workers, *shared) for worker in range(workers)]
        return sorted((row for job in jobs for row in job.result()), key=lambda row: row.pop("order"))
