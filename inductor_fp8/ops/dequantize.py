"""`dequantize`: FP8 and its scales, back to floats."""

import torch
from torch import Tensor

from ..device import gpu_of
from ..formats import FLOAT_DTYPES
from ..layout import PER_ROW, PER_TENSOR, Block, as_matrix, block_sum, is_single, map_blocks
from .checks import check_dtype, check_fp8, check_scale
from .gradients import differentiate
from .library import Function, define


def reference(q: Tensor, scale: Tensor, block: Block = PER_ROW, out_dtype: torch.dtype = torch.bfloat16) -> Tensor:
    values = map_blocks(lambda values, scales: (values * scales).to(out_dtype), as_matrix(q).float(), scale, block)
    return values.reshape(q.shape).contiguous()


def _check(q: Tensor, scale: Tensor, block: Block, out_dtype: torch.dtype) -> None:
    check_fp8("q", q)
    check_scale("scale", scale, q, "block", block)
    check_dtype("out_dtype", out_dtype, FLOAT_DTYPES)


def _prepare(q: Tensor, scale: Tensor, block: Block, out_dtype: torch.dtype) -> Function:
    gpu = gpu_of(q.device)
    if gpu is None or not gpu.has_fp8 or q.numel() == 0:
        return reference
    from ..kernels.quantize import prepare_apply_scales

    return prepare_apply_scales(q, scale, block, out_dtype)


def _scale_gradient(grad: Tensor, q: Tensor, scale: Tensor, block: Block) -> Tensor:
    """`q` has none: autograd would round it to FP8, where most gradients are 0."""
    return block_sum(as_matrix(grad.float() * q.float()), PER_TENSOR if is_single(scale) else block).reshape(
        scale.shape
    )


operator = define(
    "dequantize(Tensor q, Tensor scale, int[] block=[1, -1], ScalarType out_dtype=bfloat16) -> Tensor",
    check=_check,
    prepare=_prepare,
    fake=lambda q, scale, block, out_dtype: q.new_empty(q.shape, dtype=out_dtype),
)
differentiate(operator, reference, scale=_scale_gradient)
