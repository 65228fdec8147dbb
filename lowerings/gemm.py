"""The lowering of `scaled_mm` to the GEMM templates."""

from typing import Any

import sympy
import torch
from torch._inductor import lowering
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V

from inductor_fp8.device import gpu_of
from inductor_fp8.kernels import gemm_plan
from inductor_fp8.kernels.gemm_plan import FEW_ROWS, MOST_TUNED_SIZE, Problem
from inductor_fp8.layout import PER_ROW, PER_TENSOR, Block
from inductor_fp8.ops import scaled_mm
from inductor_fp8.ops.library import with_all_arguments

from . import sizes
from .gemm_template import Variants, emit_gemm
from .template import call_eager, in_memory


def _is_aligned(x: Any) -> bool:
    """`gemm_plan.has_aligned_rows`, for sizes that may be symbolic."""
    (_, k), (row_stride, k_stride) = x.get_size(), x.get_stride()
    return (
        x.get_name() not in V.graph.unaligned_buffers
        and k_stride == 1
        and sizes.holds(sympy.Ge(row_stride, k))
        and all(sizes.is_multiple(size, 16) for size in (k, row_stride, x.get_layout().offset))
    )


def _lower(
    a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, block_a: Block, block_b: Block, out_dtype: torch.dtype
) -> Any:
    from inductor_fp8.kernels.trust import tuned_kernels_work  # imports Triton

    device = a.get_device()
    gpu = gpu_of(device)
    is_row_scaled = all(
        tuple(block) in (PER_ROW, PER_TENSOR) or scale.get_numel() == 1
        for scale, block in ((scale_a, block_a), (scale_b, block_b))
    )
    if gpu is None or not gpu.has_fp8 or not is_row_scaled or 0 in (a.get_numel(), b.get_numel()):
        return call_eager(scaled_mm.operator, a, b, scale_a, scale_b, bias, block_a, block_b, out_dtype)

    leading = a.get_size()[:-1]
    a, b = (in_memory(x, [sympy_product(x.get_size()[:-1]), x.get_size()[-1]]) for x in (a, b))
    (m, k), n = a.get_size(), b.get_size()[0]
    is_aligned = _is_aligned(a) and _is_aligned(b) and tuned_kernels_work(device)
    sizes.is_multiple(n, 16)  # once known, it lets the stores be wide
    problem = Problem(sizes.hint(m), sizes.hint(n), sizes.hint(k), a.get_dtype(), b.get_dtype(), out_dtype, is_aligned)
    variants: Variants
    if sympy.sympify(m).is_number:
        variants = [(None, gemm_plan.plan(problem, gpu))]
    else:
        variants = gemm_plan.plan_dynamic(problem, gpu)
        for limit in (FEW_ROWS, MOST_TUNED_SIZE):
            sizes.holds(sympy.Le(m, limit))  # so that the other side gets its own graph
    vectors = [in_memory(x, [x.get_numel()]) for x in (scale_a, scale_b, bias) if x is not None]
    return lowering.view(emit_gemm(a, b, vectors, out_dtype, variants, gpu), [*leading, n])


def install() -> None:
    register = lowering.register_lowering(scaled_mm.operator, type_promotion_kind=None)
    register(with_all_arguments(scaled_mm.operator, _lower))
