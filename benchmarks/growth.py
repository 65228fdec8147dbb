"""Each eager operator's time and peak memory, as its input grows tenfold twice."""

from collections.abc import Callable

import pandas as pd
import torch

from . import conversion, gemm, ranking, schemes, softmax, timing
from .case import Case

BF16, ROWS, WIDTH = torch.bfloat16, (2500, 25000, 250000), 4096

OPERATORS: dict[str, Callable[[int], Case]] = {
    "scaled_mm": lambda rows: next(gemm.plain([(rows, WIDTH, WIDTH)])),
    "linear": lambda rows: schemes.linear_case((rows, WIDTH, WIDTH)),
    "quantize, one scale": lambda rows: conversion.quantize_case((rows, WIDTH), (-1, -1)),
    "dequantize": lambda rows: conversion.dequantize_case((rows, WIDTH), (1, -1)),
    "bias_add": lambda rows: ranking.bias_case((rows, WIDTH), 1),
    "pack, one row": lambda rows: next(ranking.packed_cases((rows * WIDTH,), None, BF16)),
    "unpack, one row": lambda rows: list(ranking.packed_cases((rows * WIDTH,), 256, BF16))[1],
    "reorder": lambda rows: ranking.reorder_case(rows // 10, 20, 10, 100, BF16, ""),
    "softmax, dim 0": lambda rows: softmax.forward_case((rows, WIDTH), 0, BF16),
}


def _cost(case: Case) -> str:
    run, inputs = case.make_candidates()["ours eager"], case.make_inputs()
    run(*inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(*inputs)
    peak = torch.cuda.max_memory_allocated() - before
    return f"{timing.measure(case, {'ours': run})['ours']:.0f} us, {peak / 1e6:.0f} MB"


def main() -> None:
    costs = {name: {f"{rows} rows": _cost(make(rows)) for rows in ROWS} for name, make in OPERATORS.items()}
    print(pd.DataFrame(costs).T.to_markdown())


if __name__ == "__main__":
    main()
