"""Seconds for a model's first compiled call, from empty caches, each in a fresh process."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
import torch

import inductor_fp8 as fp8

from . import models


@torch.no_grad()
def _seconds(name: str, is_converted: bool) -> float:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        architecture, make_inputs = models.TUNED[name]
        model, inputs = models.build(architecture, *[fp8.convert] * is_converted), make_inputs()
        compiled, start = torch.compile(model), time.perf_counter()
        try:
            compiled(*inputs)
        except Exception as error:  # Inductor's own cannot be pickled
            raise RuntimeError(f"{name}: {error}") from None
        torch.cuda.synchronize()
        return time.perf_counter() - start


def main() -> None:
    with ProcessPoolExecutor(2 * len(models.TUNED), multiprocessing.get_context("spawn")) as pool:
        jobs = {name: [pool.submit(_seconds, name, ours) for ours in (True, False)] for name in models.TUNED}
        times = {name: [job.result() for job in pair] for name, pair in jobs.items()}
    table = pd.DataFrame.from_dict(times, orient="index", columns=["ours", "bf16"])
    print(table.assign(ratio=table.ours / table.bf16).to_markdown(floatfmt=".2f"))


if __name__ == "__main__":
    main()
