"""Softmax cases. "ours compiled" is torch's own operator, compiled with the plugin."""

import functools
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import inductor_fp8 as fp8
from inductor_fp8.ops.softmax import gradient

from .case import Case, Function, compiled, every_interface, exported

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
Problem = tuple[tuple[int, ...], int, torch.dtype]

LISTED: list[Problem] = [
    ((32768, 1024), 1, BF16),
    ((8192, 8192), 1, BF16),
    ((4096, 32768), 1, BF16),
    ((1024, 128256), 1, BF16),
    ((8, 128256), 1, FP32),
    ((1, 1 << 24), 1, BF16),
    ((8192, 4096), 0, BF16),
    ((65536, 64), 0, BF16),
    ((32, 1024, 1024), 1, BF16),
    ((16, 21, 512, 512), 1, BF16),
    ((4096, 2048, 3), 1, BF16),
]


def drawn_problems(seed: int, count: int, fewest_bytes: float = 32e6, most_bytes: float = 256e6) -> list[Problem]:
    """Two to four dims that split a log-uniform size at random. In every other shape, those over 32 are rounded to
    multiples of 16, as in most models."""
    generator, problems = random.Random(seed), []
    for index in range(count):
        dtype, rank = generator.choice((BF16, FP16, FP32)), generator.randint(2, 4)
        elements = fewest_bytes * (most_bytes / fewest_bytes) ** generator.random() / (2 * dtype.itemsize)
        shares = [generator.uniform(0.1, 1) for _ in range(rank)]
        sizes = [max(2, math.ceil(elements ** (share / sum(shares)))) for share in shares]
        shape = tuple(size + -size % 16 if index % 2 and size > 32 else size for size in sizes)
        problems.append((shape, generator.randrange(rank), dtype))
    return problems


def _name(shape: tuple[int, ...], dim: int, dtype: torch.dtype) -> str:
    return f"{'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}, dim {dim}"


def _random(shape: tuple[int, ...], dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _exact(x: Tensor, dim: int) -> Tensor:
    terms = (x.float() - x.amax(dim, True)).exp()
    return terms / terms.sum(dim, True)


def _beside_torch(stock: Function) -> dict[str, Function]:
    return {"ours compiled": compiled(stock), "torch eager": stock, "torch compiled": compiled(stock, takeover=False)}


def forward_case(shape: tuple[int, ...], dim: int, dtype: torch.dtype, is_log: bool = False, **options: Any) -> Case:
    name = "log_softmax" if is_log else "softmax"
    ours, stock = (functools.partial(getattr(library, name), dim=dim) for library in (fp8, torch))
    return Case(
        f"{name} {_name(shape, dim, dtype)}",
        lambda: (_random(shape, dtype),),
        lambda: {"ours eager": ours, "ours exported": exported(ours)} | _beside_torch(stock),
        lambda x: (_exact(x, dim).log() if is_log else _exact(x, dim)).to(dtype),
        0.002,
        2 * math.prod(shape) * dtype.itemsize,
        **options,
    )


def forward(problems: list[Problem]) -> Iterator[Case]:
    yield from (forward_case(*problem) for problem in problems)


def backward_case(shape: tuple[int, ...], dim: int, dtype: torch.dtype) -> Case:
    def stock(grad: Tensor, y: Tensor) -> Tensor:
        return torch._softmax_backward_data(grad, y, dim, dtype)

    def candidates() -> dict[str, Function]:
        ours = every_interface(lambda grad, y: gradient(grad, y, dim, False, dtype))
        return ours | {"torch eager": stock, "torch compiled": compiled(stock, takeover=False)}

    return Case(
        f"gradient {_name(shape, dim, dtype)}",
        lambda: (_random(shape, dtype), fp8.softmax(_random(shape, dtype), dim)),
        candidates,
        lambda grad, y: y.float() * (grad - (grad.float() * y).sum(dim, True)),
        0.01,
        3 * math.prod(shape) * dtype.itemsize,
    )


def backward() -> Iterator[Case]:
    yield from (backward_case(*problem) for problem in LISTED if math.prod(problem[0]) >= 1 << 24)


def _in_context(
    name: str, make_inputs: Function, function: Function, moved_bytes: int, is_training: bool = False
) -> Case:
    """In training, the first input's gradient is computed too, from the last input."""

    def step(forward: Function, x: Tensor, *rest: Tensor) -> Tensor:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(forward(x, *rest[:-1]), x, rest[-1])[0]

    def wrap(forward: Function) -> Function:
        return functools.partial(step, forward) if is_training else forward

    def candidates() -> dict[str, Function]:
        return {name: wrap(forward) for name, forward in _beside_torch(function).items()}

    return Case(name, make_inputs, candidates, wrap(function), 0.02, moved_bytes)


def in_context() -> Iterator[Case]:
    scores, mask, pixels, logits = (4, 16, 512, 2048), (4, 1, 512, 2048), (16, 21, 256, 256), (2048, 50257)

    def attend(x: Tensor, mask: Tensor) -> Tensor:
        return (x * 0.125 + mask).softmax(-1)

    def channels_last() -> tuple[Tensor]:
        return (_random(pixels).contiguous(memory_format=torch.channels_last),)

    def with_labels() -> tuple[Tensor, ...]:
        return _random(logits), torch.randint(logits[1], logits[:1], device="cuda"), _random(())

    count = math.prod(scores)
    yield _in_context(
        "scale and mask, 4x16x512x2048", lambda: (_random(scores), _random(mask)), attend, 4 * count + count // 8
    )
    yield _in_context(
        "the same, training",
        lambda: (_random(scores), _random(mask), _random(scores)),
        attend,
        10 * count + count // 8,
        True,
    )
    yield _in_context(
        "FP8 logits, 1024x128256",
        lambda: fp8.quantize(_random((1024, 128256))),
        lambda q, scale: (q.float() * scale).softmax(-1).bfloat16(),
        3 * 1024 * 128256,
    )
    yield _in_context(
        "channels-last 16x21x256x256, dim 1", channels_last, lambda x: x.softmax(1), 4 * math.prod(pixels)
    )
    yield _in_context(
        "16x21x256x256, dim 1, training",
        lambda: (_random(pixels), _random(pixels)),
        lambda x: x.softmax(1),
        10 * math.prod(pixels),
        True,
    )
    yield _in_context(
        "log_softmax 2048x50257", lambda: (_random(logits),), lambda x: x.log_softmax(-1), 4 * math.prod(logits)
    )
    yield _in_context("cross-entropy 2048x50257, training", with_labels, F.cross_entropy, 6 * math.prod(logits), True)


def launch_cost() -> list[Case]:
    return [forward_case((16, 256), 1, BF16, host_calls=200)]
