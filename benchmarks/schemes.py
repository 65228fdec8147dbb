"""GEMM cases with group and block scales, and with only the weight in FP8. Sizes are M x N x K."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import inductor_fp8 as fp8
from inductor_fp8.ops import quantize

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


def block_case_beside_torch(size: Size) -> Case:
    """torch wants M a multiple of 4, and its scales transposed."""
    size = (size[0] + -size[0] % 4, *size[1:])

    def inputs() -> tuple[Any, ...]:
        x, weight = _floats(size)
        a, scale_a = fp8.quantize(x, GROUP)
        return x, weight, (a, scale_a), fp8.quantize(weight, BLOCK), scale_a.T.contiguous().T

    def stock(x: Tensor, weight: Tensor, a: Any, b: Any, scale_a: Tensor) -> Tensor:
        return torch._scaled_mm(a[0], b[0].T, scale_a, b[1].T, out_dtype=BF16)

    ours = functools.partial(_product, 2, 3, block_a=GROUP, block_b=BLOCK)
    return gemm_case("", size, inputs, lambda: every_interface(ours) | {"_scaled_mm": stock}, _in_floats, 0.04)


def linear_case(size: Size) -> Case:
    def stock(x: Tensor, _: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
        q, scale = quantize.reference(x)
        return torch._scaled_mm(q, weight.T, scale, weight_scale.T, out_dtype=BF16)

    def candidates() -> dict[str, Function]:
        ours = every_interface(lambda x, _, weight, scale: fp8.linear(x, weight, scale))
        return ours | {"stock compiled": compiled(stock, takeover=False)}

    return gemm_case("", size, functools.partial(_weight_inputs, size), candidates, _in_floats, 0.04)


def _weight_inputs(size: Size) -> tuple[Tensor, ...]:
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
        yield gemm_case("", size, functools.partial(_weight_inputs, size), _weight_only_candidates, _in_floats, 0.005)
