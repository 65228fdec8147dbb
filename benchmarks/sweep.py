"""Drawn cases of every operator, from tiny to ten times the usual size, each beside its equally accurate peers."""

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Iterator

import torch

from . import conversion, gemm, ranking, schemes, softmax
from .case import Case, Function

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
_NOT_COMPARED = ("ours exported", "ours dynamic", "ours by takeover", "ours, row weights", "row scales", "bf16")
_FEWEST_BYTES, _MOST_BYTES = 3e4, 2e9


class _Draws(random.Random):
    def size(self, low: float, high: float, step: int = 1) -> int:
        """Log-uniform."""
        return step * max(1, round(low * (high / low) ** self.random() / step))

    def matrix(self, bytes_each: float) -> tuple[int, int]:
        """Two in three have a width that is a multiple of 16."""
        elements = self.size(_FEWEST_BYTES, _MOST_BYTES) / bytes_each
        width = self.size(32, min(elements, 65536), self.choice((1, 16, 128)))
        return math.ceil(elements / width), width

    def product(self, most_rows: int = 65536, k_steps: tuple[int, ...] = (16, 128, 128), step: int = 16) -> gemm.Size:
        m, n, k = self.size(1, most_rows), self.size(64, 32768, step), self.size(128, 32768, self.choice(k_steps))
        return (m, n, k) if m * n * k < 4e12 and (m + n) * k + m * n < 5e8 else self.product(most_rows, k_steps, step)


def _quantize(draws: _Draws) -> Case:
    return conversion.quantize_case(draws.matrix(3), draws.choice([(1, -1), (1, -1), (1, 128), (128, 128), (-1, -1)]))


def _dequantize(draws: _Draws) -> Case:
    return conversion.dequantize_case(draws.matrix(3), draws.choice([(1, -1), (1, 128), (128, 128), (-1, -1)]))


def _packed(which: int, draws: _Draws) -> Case:
    dtype, row_dim = draws.choice((BF16, FP16, FP32)), draws.choice((None, None, 32, 256, 1024))
    rows, width = draws.matrix(10 * (dtype.itemsize + 1))  # FBGEMM takes seconds on the largest
    shape = (rows * width,) if row_dim and draws.random() < 0.5 else (rows, max(width + -width % 4, row_dim or 0))
    return list(ranking.packed_cases(shape, row_dim, dtype))[which]


def _reorder(draws: _Draws) -> Case:
    sizes = draws.size(2, 4096), draws.size(1, 300), draws.size(2, 500), draws.size(2, 200)
    if math.prod(sizes) > 1e8 or math.prod(sizes[:3]) > 5e6:
        return _reorder(draws)
    kind = draws.choice(("", "", "broadcast", "one long table"))
    return ranking.reorder_case(*sizes, draws.choice((torch.int32, torch.int64, BF16)), kind)


def _softmax(make_case: Callable[..., Case], draws: _Draws) -> Case:
    problems = softmax.drawn_problems(draws.getrandbits(32), 2, _FEWEST_BYTES, _MOST_BYTES / 2)
    return make_case(*draws.choice(problems))


OPERATORS: dict[str, tuple[int, Callable[[_Draws], Case]]] = {
    "scaled_mm": (48, lambda draws: next(gemm.plain([draws.product()]))),
    "with an epilogue": (10, lambda draws: gemm.epilogue_case(draws.product(), draws.choice(list(gemm.EPILOGUES)))),
    "block scales": (10, lambda draws: schemes.block_case_beside_torch(draws.product(k_steps=(512,), step=128))),
    "linear": (14, lambda draws: schemes.linear_case(draws.product())),
    "weight-only": (12, lambda draws: next(schemes.weight_only([draws.product(4096)]))),
    "quantize": (18, _quantize),
    "dequantize": (12, _dequantize),
    "bias_add": (10, lambda draws: ranking.bias_case(draws.matrix(4), draws.choice((0, 1, 1)))),
    "pack": (10, functools.partial(_packed, 0)),
    "unpack": (10, functools.partial(_packed, 1)),
    "reorder": (18, _reorder),
    "softmax": (22, functools.partial(_softmax, softmax.forward_case)),
    "log_softmax": (6, functools.partial(_softmax, functools.partial(softmax.forward_case, is_log=True))),
    "softmax gradient": (8, functools.partial(_softmax, softmax.backward_case)),
}
"""How many cases each gets, and how to draw one."""


def _compared(case: Case) -> dict[str, Function]:
    candidates = case.make_candidates()
    return {name: x for name, x in candidates.items() if name not in _NOT_COMPARED and not name.endswith(" fast")}


def cases(seed: int) -> Iterator[Case]:
    for operator, (count, draw_case) in OPERATORS.items():
        draws = _Draws(f"{operator} {seed}")
        for _ in range(count):
            case = draw_case(draws)
            name = f"{operator}: {case.name.removeprefix(operator.split()[-1]).strip()}"
            yield dataclasses.replace(
                case, name=name, make_candidates=functools.partial(_compared, case), has_limit=False
            )
