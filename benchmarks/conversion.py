"""Quantize and dequantize cases, in bf16."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import inductor_fp8 as fp8
from inductor_fp8.ops import dequantize, quantize

from .case import Case, Function, compiled, every_interface, has_peer

Pair = tuple[int, int]

_CASES = [
    ((8192, 4096), (1, -1)),
    ((65536, 768), (1, -1)),
    ((4096, 14336), (1, -1)),
    ((20011, 1000), (1, -1)),
    ((8192, 4096), (1, 128)),
    ((8192, 4096), (128, 128)),
    ((8192, 8192), (-1, -1)),
]


def _floats(shape: Pair) -> tuple[Tensor]:
    return (torch.randn(shape, device="cuda", dtype=torch.bfloat16).relu(),)


def _candidates(ours: Function, plain: Function, **peers: Function) -> dict[str, Function]:
    return {**every_interface(ours), "torch compiled": compiled(plain), **peers}


def quantize_case(shape: Pair, block: Pair, host_calls: int = 0) -> Case:
    plain = functools.partial(quantize.reference, block=block)

    def candidates() -> dict[str, Function]:
        # FBGEMM's kernel faults on rows that are not aligned.
        has_fbgemm = block == (1, -1) and shape[1] % 16 == 0 and has_peer("fbgemm_gpu.experimental.gen_ai")
        peers = {"FBGEMM": torch.ops.fbgemm.quantize_fp8_per_row} if has_fbgemm else {}
        return _candidates(functools.partial(fp8.quantize, block=block), plain, **peers)

    moved = shape[0] * shape[1] * (5 if block == (-1, -1) else 3)  # one scale for more than the L2 needs two reads
    name = f"quantize {shape[0]}x{shape[1]}, block {block}"
    return Case(name, lambda: _floats(shape), candidates, lambda x: plain(x)[0], 0.03, moved, host_calls=host_calls)


def dequantize_case(shape: Pair, block: Pair, host_calls: int = 0) -> Case:
    plain = functools.partial(dequantize.reference, block=block)
    return Case(
        f"dequantize {shape[0]}x{shape[1]}, block {block}",
        lambda: fp8.quantize(*_floats(shape), block),
        lambda: _candidates(functools.partial(fp8.dequantize, block=block), plain),
        plain,
        0,
        shape[0] * shape[1] * 3,
        host_calls=host_calls,
    )


def throughput() -> Iterator[Case]:
    for make_case in (quantize_case, dequantize_case):
        yield from (make_case(*case) for case in _CASES)


def launch_cost() -> Iterator[Case]:
    yield from (make_case((16, 256), (1, -1), host_calls=200) for make_case in (quantize_case, dequantize_case))
