"""The eager launch of the GEMM kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device import Gpu, gpu_of
from ..layout import aligned_copy, as_matrix, is_single
from . import gemm_plan
from .gemm_few_rows import few_rows_gemm
from .gemm_plan import Config, FewRows, Hopper, Portable, Problem
from .gemm_portable import portable_gemm
from .launch import Launch, allocator
from .trust import tuned_kernels_work


@triton.jit
def _store(values: tl.tensor, rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, output: tl.tuple) -> None:
    tl.store(output[0] + (rows.to(tl.int64) * output[1] + cols), values, mask)


@triton.jit
def _prefetch_nothing(rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, output: tl.tuple) -> None:
    pass


def _gemm(
    a: tl.core.base_value,
    b: tl.core.base_value,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    a_row_stride: tl.tensor,
    a_k_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_k_stride: tl.tensor,
    scale_a_stride: tl.tensor,
    scale_b_stride: tl.tensor,
    bias_stride: tl.tensor,
    KERNEL: tl.constexpr,
    USES_TMA: tl.constexpr,
    config: tl.tuple,
) -> None:
    scaling = ((scale_a, scale_a_stride), (scale_b, scale_b_stride))
    KERNEL(
        a if USES_TMA else (a, a_row_stride, a_k_stride),
        b if USES_TMA else (b, b_row_stride, b_k_stride),
        (M, N, K),
        scaling if bias is None else (scaling[0], scaling[1], (bias, bias_stride)),
        (out, N),
        _store,
        _prefetch_nothing,
        out.dtype.element_ty,
        *config,
    )


# The row count changes from call to call, and no access is wider for knowing its divisors.
_triton_gemm = triton.jit(_gemm, do_not_specialize=["M"])


@functools.cache
def _gluon_parts() -> tuple[Any, Any, Any]:
    """Imported only for a Hopper plan, since Gluon is experimental and may not import at all."""
    from triton.experimental import gluon

    from .descriptors import describe_on_host
    from .gemm_hopper import hopper_gemm

    return gluon.jit(_gemm, do_not_specialize=["M"]), hopper_gemm, describe_on_host


def _is_aligned(x: Tensor) -> bool:
    row_stride, k_stride = x.stride()
    return gemm_plan.has_aligned_rows(x.shape[1], row_stride, k_stride, x.data_ptr())


def _vector_stride(x: Tensor | None) -> int:
    return 0 if x is None or is_single(x) else x.reshape(-1).stride(0)


def _launch_for(config: Config, problem: Problem, strides: tuple[int, ...], device: torch.device, gpu: Gpu) -> Launch:
    programs = config.programs(problem.m, problem.n)
    if isinstance(config, Hopper):
        entry, kernel, _ = _gluon_parts()
        programs = min(programs, gpu.multiprocessors)
    else:
        entry, kernel = _triton_gemm, few_rows_gemm if isinstance(config, FewRows) else portable_gemm
    arguments = (*problem[:3], *strides, kernel, isinstance(config, Hopper), tuple(map(tl.constexpr, config)))
    return Launch(
        entry, programs, arguments, device, num_warps=config.warps, launch_pdl=not isinstance(config, Portable)
    )


def prepare_gemm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Callable[..., Tensor]:
    """`scaled_mm` for operands that are not empty, with scales per row or per tensor."""
    device, shape, gpu = a.device, (*a.shape[:-1], b.shape[0]), gpu_of(a.device)
    assert gpu is not None
    a = as_matrix(a)
    aligning = gemm_plan.is_worth_aligning(len(a), len(b), b.shape[1], gpu)
    copy_a, copy_b = (aligning and not _is_aligned(x) for x in (a, b))
    a, b = aligned_copy(a) if copy_a else a, aligned_copy(b) if copy_b else b
    is_aligned = _is_aligned(a) and _is_aligned(b) and tuned_kernels_work(device)
    problem = Problem(len(a), len(b), b.shape[1], a.dtype, b.dtype, out_dtype, is_aligned)
    config = gemm_plan.plan(problem, gpu)
    strides = (*a.stride(), *b.stride(), *map(_vector_stride, (scale_a, scale_b, bias)))
    launch = _launch_for(config, problem, strides, device, gpu)
    describe = _gluon_parts()[2] if isinstance(config, Hopper) else None
    new_out = allocator(shape, out_dtype, device)

    def multiply(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, *_: object) -> Tensor:
        out = new_out()
        a, b = aligned_copy(as_matrix(a)) if copy_a else as_matrix(a), aligned_copy(b) if copy_b else b
        if describe:
            a, b = describe(a, [128, 128]), describe(b, [config.block_n, 128])
        elif not gpu.has_fp8:
            a, b = a.view(torch.uint8), b.view(torch.uint8)
        launch(a, b, scale_a.reshape(-1) if scale_a.dim() > 2 else scale_a, scale_b, bias, out)
        return out

    return multiply
