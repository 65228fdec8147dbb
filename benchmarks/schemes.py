"""GEMM cases with group and block scales, and with only the weight in FP8. Sizes are M x N x K."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import inductor_fp8 as fp8

from .case import Case, Function, compiled, every_interface
from .gemm import BF16, Size, gemm_case

GROUP, BLOCK = (1, 128), (128, 128)


def _floats(size: Size) -> tuple[Tensor, Tensor]:
    m, n, k = size
    return torch.randn(m, k, device="cuda", dtype=BF16), torch.randn(n, k, device="cuda", dtype=BF16) / k**0.5


def _block_inputs(size: Size) -> tuple[Any, ...]:
    x, weight = _floats(size)
    return x, weight, fp8.quantize(x), fp8.quantize(weight), fp8.quantize(x, GROUP), fp8.quantize(weight, BLOCK)


def _product(a_at: int, b_at: int, *inputs: Any, **blocks: Any) -> Tensor:
    (a, scale_a), (b, scale_b) = inputs[a_at], inputs[b_at]
    return fp8.scaled_mm(a, b, scale_a, scale_b, **blocks)


def _block_candidates() -> dict[str, Function]:
    return every_interface(functools.partial(_product, 4, 5, block_a=GROUP, block_b=BLOCK)) | {
        "ours, row weights": compiled(functools.partial(_product, 4, 3, block_a=GROUP)),
        "row scales": compiled(functools.partial(_product, 2, 3)),
    }


def _in_floats(x: Tensor, weight: Tensor, *quantized: Any) -> Tensor:
    return F.linear(x, weight)


def blocks(sizes: list[Size]) -> Iterator[Case]:
    for size in sizes:
        yield gemm_case("", size, functools.partial(_block_inputs, size), _block_candidates, _in_floats, 0.04)


def weight_only_inputs(size: Size) -> tuple[Tensor, ...]:
    x, weight = _floats(size)
    q, scale = fp8.quantize(weight)
    return x, fp8.dequantize(q, scale), q, scale


def _weight_only_candidates() -> dict[str, Function]:
    def written_out(x: Tensor, _: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return x @ (weight.float() * scale).to(x.dtype).T

    return every_interface(lambda x, _, weight, scale: fp8.linear(x, weight, scale, input_block=None)) | {
        "ours by takeover": compiled(written_out),
        "stock compiled": compiled(written_out, takeover=False),
        "bf16": _in_floats,
    }


def weight_only(sizes: list[Size]) -> Iterator[Case]:
    for size in sizes:
        yield gemm_case(
            "", size, functools.partial(weight_only_inputs, size), _weight_only_candidates, _in_floats, 0.005
        )
