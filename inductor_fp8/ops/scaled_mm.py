"""`scaled_mm`: the product of two FP8 matrices, with scales and bias applied in fp32."""

import torch
from torch import Tensor

from ..device import gpu_of
from ..formats import FLOAT_DTYPES
from ..layout import PER_ROW, Block, as_matrix, is_empty, is_row_scaled, map_blocks, scale_kind
from .checks import check_dtype, check_fp8, check_product, check_scale
from .gradients import differentiate
from .library import Function, define


def reference(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    block_a: Block = PER_ROW,
    block_b: Block = PER_ROW,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    left, right = as_matrix(a).float(), b.float()
    with torch.autocast(a.device.type, enabled=False):
        if is_row_scaled(scale_a, block_a) and is_row_scaled(scale_b, block_b):
            product = (left @ right.T) * scale_a.reshape(scale_a.numel(), 1) * scale_b.flatten()
        else:
            product = map_blocks(torch.mul, left, scale_a, block_a) @ map_blocks(torch.mul, right, scale_b, block_b).T
    if bias is not None:
        product = product + bias.float()
    return product.to(out_dtype).reshape(*a.shape[:-1], b.shape[0])


def _check(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    block_a: Block,
    block_b: Block,
    out_dtype: torch.dtype,
) -> None:
    check_fp8("a", a)
    check_product("a", a, "b", b, bias)
    check_scale("scale_a", scale_a, a, "block_a", block_a)
    check_scale("scale_b", scale_b, b, "block_b", block_b)
    check_dtype("out_dtype", out_dtype, FLOAT_DTYPES)


def has_kernel(a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor, block_a: Block, block_b: Block) -> bool:
    """Whether a GEMM kernel computes this product. If not, the reference does."""
    has_kinds = (scale_a is None or scale_kind(scale_a, block_a)) and scale_kind(scale_b, block_b)
    return gpu_of(a.device) is not None and bool(has_kinds) and not is_empty(a) and not is_empty(b)


def prepare(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    block_a: Block,
    block_b: Block,
    out_dtype: torch.dtype,
) -> Function:
    if not has_kernel(a, b, scale_a, scale_b, block_a, block_b):
        return reference
    from ..kernels.gemm import prepare_gemm

    return prepare_gemm(a, b, scale_a, scale_b, bias, block_a, block_b, out_dtype)


def bias_gradient(grad: Tensor) -> Tensor:
    return as_matrix(grad).sum(0, dtype=torch.float32)


operator = define(
    "scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, int[] block_a=[1, -1],"
    " int[] block_b=[1, -1], ScalarType out_dtype=bfloat16) -> Tensor",
    check=_check,
    prepare=prepare,
    fake=lambda a, b, *args: a.new_empty((*a.shape[:-1], b.shape[0]), dtype=args[-1]),
)
differentiate(operator, bias=bias_gradient)
