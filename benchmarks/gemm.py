"""GEMM cases. Sizes are M x N x K."""

import functools
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import inductor_fp8 as fp8

from .case import Case, Function, compiled, every_interface, has_peer

Size = tuple[int, int, int]
BF16 = torch.bfloat16

MANY_ROWS = [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 14336, 4096), (16384, 3072, 768), (65536, 512, 512)]
FEW_ROWS = [(16, 4096, 4096), (16, 1024, 8192), (16, 4096, 14336), (16, 28672, 4096), (64, 4096, 4096)]
EPILOGUES: dict[str, Function] = {
    "gelu": lambda y, other: F.gelu(y),
    "gelu tanh": lambda y, other: F.gelu(y, approximate="tanh"),
    "relu": lambda y, other: y.relu(),
    "residual": lambda y, other: y + other,
}


def drawn_sizes(seed: int, count: int, fewest_rows: int, most_rows: int, k_step: int = 16) -> list[Size]:
    """Log-uniform, with N and K multiples of 16 as `torch._scaled_mm` needs."""
    generator = random.Random(seed)

    def draw(low: int, high: int) -> int:
        return round(low * (high / low) ** generator.random())

    return [
        (draw(fewest_rows, most_rows), 16 * draw(48, 1024), k_step * draw(768 // k_step, 16384 // k_step))
        for _ in range(count)
    ]


def _inputs(size: Size, *, with_other: bool = False, with_floats: bool = False) -> tuple[Any, ...]:
    m, n, k = size
    random_matrix = functools.partial(torch.randn, device="cuda", dtype=BF16)
    x, weight = random_matrix(m, k), random_matrix(n, k) / k**0.5
    (a, scale_a), (b, scale_b) = fp8.quantize(x), fp8.quantize(weight)
    extra = (x, weight) if with_floats else (random_matrix(m, n),) if with_other else (None,)
    return a, b, scale_a, scale_b, random_matrix(n), *extra


def _exact(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor, *extra: Any) -> Tensor:
    return torch.mm(a.to(BF16), b.to(BF16).T, out_dtype=torch.float32) * scale_a * scale_b.T + bias


def _ours(*inputs: Any) -> Tensor:
    return fp8.scaled_mm(*inputs[:5])


def _stock(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor, *extra: Any, fast: bool = False
) -> Tensor:
    return torch._scaled_mm(a, b.T, scale_a, scale_b.T, bias, out_dtype=BF16, use_fast_accum=fast)


def _with_dynamic_rows(function: Function) -> Function:
    optimised = compiled(function)

    def run(a: Tensor, b: Tensor, scale_a: Tensor, *rest: Any) -> Any:
        a, scale_a = a.detach(), scale_a.detach()  # the mark must not reach the other candidates
        for rows in (a, scale_a):
            torch._dynamo.maybe_mark_dynamic(rows, 0)
        return optimised(a, b, scale_a, *rest)

    return run


def _plain_candidates() -> dict[str, Function]:
    candidates = {
        **every_interface(_ours),
        "ours dynamic": _with_dynamic_rows(_ours),
        "bf16": lambda *inputs: F.linear(inputs[5], inputs[6], inputs[4]),
        "_scaled_mm": _stock,
        "_scaled_mm fast": functools.partial(_stock, fast=True),
    }
    if has_peer("fbgemm_gpu.experimental.gen_ai"):
        for name, fast in (("FBGEMM", False), ("FBGEMM fast", True)):
            candidates[name] = lambda *inputs, fast=fast: torch.ops.fbgemm.f8f8bf16_rowwise(*inputs[:5], fast)
    return candidates


def gemm_case(
    name: str, size: Size, make_inputs: Any, make_candidates: Any, expected: Function, tolerance: float
) -> Case:
    m, n, k = size
    label = f"{m}x{n}x{k} {name}".strip()
    return Case(label, make_inputs, make_candidates, expected, tolerance, (m + n) * k + 2 * m * n, 2 * m * n * k)


def plain(sizes: list[Size]) -> Iterator[Case]:
    for size in sizes:  # the tolerance is bf16's, whose operands were never quantized
        yield gemm_case("", size, functools.partial(_inputs, size, with_floats=True), _plain_candidates, _exact, 0.04)


def _then(product: Function, epilogue: Function) -> Function:
    return lambda *inputs: epilogue(product(*inputs), inputs[5])


def _epilogue_candidates(epilogue: Function) -> dict[str, Function]:
    return {
        "ours compiled": compiled(_then(_ours, epilogue)),
        "stock compiled": compiled(_then(_stock, epilogue), takeover=False),
    }


def epilogue_case(size: Size, name: str) -> Case:
    make_inputs = functools.partial(_inputs, size, with_other=name == "residual")
    make_candidates = functools.partial(_epilogue_candidates, EPILOGUES[name])
    return gemm_case(name, size, make_inputs, make_candidates, _then(_exact, EPILOGUES[name]), 0.005)


def epilogues() -> Iterator[Case]:
    yield from (epilogue_case(size, name) for size in MANY_ROWS for name in EPILOGUES)


def _per_tensor_inputs(size: Size) -> tuple[Any, ...]:
    a, b, scale_a, scale_b, *rest = _inputs(size)
    return a, b, scale_a[:1].clone(), scale_b[:1].clone(), *rest


def _takeover_candidates(fast: bool) -> dict[str, Function]:
    stock = functools.partial(_stock, fast=fast)
    return {"ours compiled": compiled(stock), "stock": stock}


def takeovers() -> Iterator[Case]:
    """The narrower rules: where torch accumulates fast, or has per-tensor scales. `plain` covers the rest."""
    short_k = [(m, n, 128 + k % 8192 // 1024 * 128) for m, n, k in drawn_sizes(5, 6, 65, 32768)]
    for size in [*drawn_sizes(4, 4, 1, 64, k_step=128), *short_k]:
        make_candidates = functools.partial(_takeover_candidates, True)
        yield gemm_case("row scales, fast", size, functools.partial(_inputs, size), make_candidates, _exact, 0.02)
    for size in drawn_sizes(6, 5, 1, 32, k_step=128):
        make_candidates = functools.partial(_takeover_candidates, False)
        yield gemm_case(
            "tensor scales", size, functools.partial(_per_tensor_inputs, size), make_candidates, _exact, 0.005
        )


def launch_cost() -> Iterator[Case]:
    for size in [(16, 256, 256), (1024, 1024, 256)]:
        make_inputs = functools.partial(_inputs, size, with_floats=True)
        yield Case(
            f"scaled_mm {'x'.join(map(str, size))}", make_inputs, _host_candidates, _exact, 0.04, 1, host_calls=200
        )


def _host_candidates() -> dict[str, Function]:
    stock = compiled(_stock, takeover=False)
    return {**every_interface(_ours), "torch eager": _stock, "torch compiled": stock}
