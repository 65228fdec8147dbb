"""The benchmarks, by the name of their table in `docs/performance.md`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from inductor_fp8.ops.library import forget_prepared_calls

from . import conversion, gemm, models, ranking, schemes, softmax, sweep
from .case import Case, Function


class Suite(NamedTuple):
    cases: Callable[[], Iterable[Case]]
    peers: tuple[str, ...]
    """The columns that the table states our speed against. "torch" is the faster of torch's."""
    ours: tuple[str, ...] = ("ours compiled",)
    """The slowest of these columns is our speed."""


_BOTH = ("ours eager", "ours compiled")


def _with_a_new_size(case: Case) -> dict[str, Function]:
    candidates = case.make_candidates()

    def unprepared(*inputs: object) -> object:
        forget_prepared_calls()
        return candidates["ours eager"](*inputs)

    return candidates | {"ours, new size": unprepared}


def _launch_cost() -> list[Case]:
    cases = (case for part in (gemm, conversion, ranking, softmax) for case in part.launch_cost())
    return [dataclasses.replace(case, make_candidates=functools.partial(_with_a_new_size, case)) for case in cases]


SUITES = {
    "many-rows": Suite(lambda: gemm.plain(gemm.MANY_ROWS), ("_scaled_mm", "FBGEMM fast")),
    "epilogues": Suite(gemm.epilogues, ("stock compiled",)),
    "few-rows": Suite(lambda: gemm.plain(gemm.FEW_ROWS), ("_scaled_mm", "FBGEMM")),
    "middle-rows": Suite(
        lambda: gemm.plain(
            [
                (256, 4096, 4096),
                (1024, 4096, 4096),
                *gemm.drawn_sizes(3, 8, 65, 2047),
                *gemm.drawn_sizes(9, 6, 65, 2047, 128),
            ]
        ),
        ("_scaled_mm",),
    ),
    "blocks": Suite(
        lambda: schemes.blocks(
            [
                *gemm.MANY_ROWS,
                *gemm.FEW_ROWS,
                *gemm.drawn_sizes(10, 3, 1, 64, 128),
                *gemm.drawn_sizes(11, 5, 65, 16384, 128),
            ]
        ),
        ("row scales",),
    ),
    "weight-only": Suite(
        lambda: schemes.weight_only(gemm.FEW_ROWS[:4] + gemm.drawn_sizes(12, 6, 1, 16, 128)), ("bf16",)
    ),
    "weight-only-more-rows": Suite(
        lambda: schemes.weight_only([(rows, 4096, 4096) for rows in (32, 64, 256, 4096)]), ("bf16", "stock compiled")
    ),
    "takeover": Suite(gemm.takeovers, ("stock",)),
    "conversion": Suite(conversion.throughput, ("copy",)),
    "packed": Suite(ranking.packed, ("copy", "FBGEMM")),
    "reorder": Suite(ranking.reorders, ("copy", "FBGEMM")),
    "reorder-cpu": Suite(ranking.reorders_on_cpu, ()),
    "bias": Suite(ranking.bias, ("copy",)),
    "softmax": Suite(lambda: softmax.forward(softmax.LISTED), ("copy", "torch"), _BOTH),
    "softmax-drawn": Suite(lambda: softmax.forward(softmax.drawn_problems(8, 30)), ("copy", "torch"), _BOTH),
    "softmax-backward": Suite(softmax.backward, ("copy", "torch"), _BOTH),
    "softmax-in-context": Suite(softmax.in_context, ("copy", "torch")),
    "launch": Suite(_launch_cost, ()),
    "sweep": Suite(lambda: sweep.cases(seed=15), ("the best peer",), _BOTH),
    "models": Suite(lambda: models.cases(models.TUNED), ("bf16", "torchao")),
    "models-untuned": Suite(lambda: models.cases(models.UNTUNED), ("bf16",)),
    "models-packaged": Suite(lambda: models.cases(models.PACKAGED), ("ours compiled",), ("ours packaged",)),
}
