"""Inputs, and results computed in fp64 without the plugin's help."""

import functools

import torch
from torch._inductor.utils import run_and_get_code

import inductor_fp8 as fp8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

convert = functools.partial(fp8.convert, convert_small=True)


def random_fp8(*shape, dtype=E4M3, device="cpu"):
    return (torch.randn(shape, device=device) * 100).clamp(-448, 448).to(dtype)


def operands(m, n, k, device, a_dtype=E4M3, b_dtype=E4M3, bias_dtype=torch.bfloat16):
    """(a, b, scale_a, scale_b, bias), with scales that differ by row and a product of about the bias's size."""
    scale_a = (torch.rand(m, 1, device=device) + 0.5) / 100
    scale_b = (torch.rand(n, 1, device=device) + 0.5) / 100 / max(k, 1) ** 0.5
    bias = bias_dtype and torch.randn(n, device=device).to(bias_dtype)
    return (
        random_fp8(m, k, dtype=a_dtype, device=device),
        random_fp8(n, k, dtype=b_dtype, device=device),
        scale_a,
        scale_b,
        bias,
    )


def exact_product(a, b, scale_a, scale_b, bias=None):
    product = (a.double() * scale_a) @ (b.double() * scale_b).T
    return product if bias is None else product + bias.double()


def assert_product(result, exact):
    """One rounding, plus the tensor cores' own error over 128 of K. Losing one term in a thousand would fail this."""
    assert result.shape == exact.shape
    spread = exact.square().mean().sqrt().nan_to_num().item() if exact.numel() else 0
    torch.testing.assert_close(result.double(), exact, rtol=0.51 * torch.finfo(result.dtype).eps, atol=4e-3 * spread)


def assert_same_bits(result, expected):
    """Any NaN equals any other."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    result, expected = result.cpu().double(), expected.cpu().double()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result.nan_to_num().signbit(), expected.nan_to_num().signbit())


def relative_error(result, expected):
    return ((result.double() - expected.double()).norm() / expected.double().norm()).item()


def compile_and_run(function, *args, **options):
    """The compiled function's result, and the source that Inductor generated for it."""
    result, sources = run_and_get_code(torch.compile(function, **{"fullgraph": True} | options), *args)
    return result, "\n".join(sources)


def whole_numbers(rows, cols, block, device, dtype=E4M3):
    """(q, scale, their product in fp64). Products of these have one right sum, in whatever order they are added."""
    q = torch.randint(-4, 5, (rows, cols), device=device).to(dtype)
    steps = [size if step == -1 else step for size, step in zip((rows, cols), block, strict=True)]
    scale = 2.0 ** torch.randint(-3, 0, (-(-rows // steps[0]), -(-cols // steps[1])), device=device)
    spread = scale.repeat_interleave(steps[0], 0).repeat_interleave(steps[1], 1)[:rows, :cols]
    return q, scale, q.double() * spread
