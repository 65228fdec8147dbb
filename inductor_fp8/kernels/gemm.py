"""The eager launch of the GEMM kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device import Gpu, gpu_of
from ..formats import cap_for_kernel
from ..layout import PER_ROW, Block, aligned_copy, as_matrix, common_unit, is_single, scale_kind
from . import gemm_plan
from .gemm_config import Config, FewRows, Hopper, Portable, Problem, input_box_rows, kernel_constants
from .gemm_few_rows import few_rows_gemm
from .gemm_portable import portable_gemm
from .gemm_shares import prepare_add_up
from .launch import Launch, allocator
from .trust import tuned_kernels_work


@triton.jit
def _store(values: tl.tuple, rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, output: tl.tuple) -> None:
    tl.store(output[0] + (rows.to(tl.int64) * output[1] + cols), values[0], mask)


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
    n_units: tl.tensor,
    K: tl.tensor,
    a_row_stride: tl.tensor,
    a_k_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_k_stride: tl.tensor,
    scale_a_layout: tl.tuple,
    scale_b_layout: tl.tuple,
    bias_layout: tl.tuple,
    N_UNIT: tl.constexpr,
    KERNEL: tl.constexpr,
    USES_TMA: tl.constexpr,
    config: tl.tuple,
) -> None:
    N = n_units * N_UNIT
    KERNEL(
        a if USES_TMA else (a, a_row_stride, a_k_stride),
        ((b,),) if USES_TMA else ((b,), b_row_stride, b_k_stride),
        (M, N, K, ((0, N),)),
        (scale_a_layout + ((scale_a,),), scale_b_layout + ((scale_b,),), bias_layout + ((bias,),)),
        (out, N),
        _store,
        _prefetch_nothing,
        out.dtype.element_ty,
        *config,
    )


# The row count changes from call to call, and no access is wider for knowing its divisors.
_triton_gemm = triton.jit(_gemm, do_not_specialize=["M", "n_units"])


@functools.cache
def _gluon_parts() -> tuple[Any, Any, Any]:
    """Imported only for a Hopper plan, since Gluon is experimental and may not import at all."""
    from triton.experimental import gluon

    from .descriptors import describe_on_host
    from .gemm_hopper import hopper_gemm

    return gluon.jit(_gemm, do_not_specialize=["M", "n_units"]), hopper_gemm, describe_on_host


def _is_aligned(x: Tensor, unit: int = 16) -> bool:
    row_stride, k_stride = x.stride()
    return gemm_plan.has_aligned_rows(x.shape[1], row_stride, k_stride, x.data_ptr(), unit)


def _layout(scale: Tensor | None, block: Block) -> tuple[Any, ...]:
    """One of `scaling` in `gemm_common`, without its pointers."""
    if scale is None:
        return (tl.constexpr("none"),)
    if scale_kind(scale, block) == "row":
        return tl.constexpr("row"), 0 if is_single(scale) else scale.reshape(-1).stride(0)
    return tl.constexpr("group"), *as_matrix(scale).stride(), tl.constexpr(block[0])


def _launch_for(config: Config, problem: Problem, strides: tuple[Any, ...], device: torch.device, gpu: Gpu) -> Launch:
    programs = config.programs(problem.m, problem.n)
    if isinstance(config, Hopper):
        entry, kernel, _ = _gluon_parts()
        programs = min(programs, gpu.multiprocessors // config.splits)
    else:
        entry, kernel = _triton_gemm, few_rows_gemm if isinstance(config, FewRows) else portable_gemm
    unit = common_unit(problem.n) if problem.n < 2**31 else 1  # or the kernel's N would overflow
    constants = (unit, kernel, isinstance(config, Hopper), tuple(map(tl.constexpr, kernel_constants(config).values())))
    arguments = (problem.m, problem.n // unit, problem.k, *strides, *constants)
    overlaps = not isinstance(config, Portable)
    return Launch(entry, programs, arguments, device, config.splits, num_warps=config.warps, launch_pdl=overlaps)


def _problem(a: Tensor, b: Tensor, a_scale: str, scale_b: Tensor, block_b: Block, out_dtype: torch.dtype) -> Problem:
    is_aligned = _is_aligned(a) and _is_aligned(b) and tuned_kernels_work(a.device)
    group_rows = block_b[0] if scale_kind(scale_b, block_b) == "group" else 0
    return Problem(len(a), len(b), b.shape[1], a.dtype, b.dtype, out_dtype, is_aligned, a_scale, group_rows)


def quantizes_inside(x: Tensor, b: Tensor, scale_b: Tensor, kind: str, block_b: Block, gpu: Gpu) -> bool:
    """Whether `prepare_gemm` should get the floats `x`, and compute their scales of this kind itself."""
    return gemm_plan.should_quantize_inside(_problem(as_matrix(x), b, f"own {kind}", scale_b, block_b, x.dtype), gpu)


def prepare_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor,
    bias: Tensor | None,
    block_a: Block,
    block_b: Block,
    out_dtype: torch.dtype,
    recipe: tuple[str, float | None] | None = None,
) -> Callable[..., Tensor]:
    """`scaled_mm` for operands that are not empty, with scales that have a kind.

    Without `scale_a`, `a` holds floats, and is quantized if there is a `recipe`: a kind of scale and a cap.
    """
    device, shape, gpu = a.device, (*a.shape[:-1], b.shape[0]), gpu_of(a.device)
    assert gpu is not None
    a = as_matrix(a)
    aligning = gemm_plan.is_worth_aligning(len(a), len(b), b.shape[1], gpu)
    copy_a, copy_b = (aligning and not _is_aligned(x) for x in (a, b))
    a, b = aligned_copy(a) if copy_a else a, aligned_copy(b) if copy_b else b
    a_layout = (
        (tl.constexpr(f"own {recipe[0]}"), tl.constexpr(cap_for_kernel(recipe[1])))
        if recipe
        else _layout(scale_a, block_a)
    )
    problem = _problem(a, b, a_layout[0].value, scale_b, block_b, out_dtype)
    if scale_a is not None and problem.a_scale == "group":
        problem = problem._replace(has_aligned_scales=_is_aligned(as_matrix(scale_a), 4))
    config = gemm_plan.plan(problem, gpu)
    strides = (*a.stride(), *b.stride(), a_layout, _layout(scale_b, block_b), _layout(bias, PER_ROW))
    launch = _launch_for(config, problem, strides, device, gpu)
    describe = _gluon_parts()[2] if isinstance(config, Hopper) else None
    box_rows = input_box_rows(problem)
    new_out, add_up = allocator(shape, out_dtype, device), None
    if config.splits > 1:
        new_shares = allocator((config.splits, *shape), torch.float32, device)
        add_up = prepare_add_up(problem.m * problem.n, config.splits, device)

    def multiply(a: Tensor, b: Tensor, scale_a: Any, scale_b: Tensor, bias: Tensor | None, *_: object) -> Tensor:
        out = new_out()
        a, b = aligned_copy(as_matrix(a)) if copy_a else as_matrix(a), aligned_copy(b) if copy_b else b
        if describe:
            a, b = describe(a, [box_rows, 128]), describe(b, [config.block_n, 128])
        elif not gpu.has_fp8:
            a, b = a if scale_a is None else a.view(torch.uint8), b.view(torch.uint8)
        # Triton's tuples cannot hold None, so an absent vector is another that is not read.
        scale_a = scale_b if scale_a is None else as_matrix(scale_a) if scale_a.dim() > 2 else scale_a
        launch(a, b, scale_a, scale_b, scale_b if bias is None else bias, written := new_shares() if add_up else out)
        if add_up:
            add_up(written, out)
        return out

    return multiply
