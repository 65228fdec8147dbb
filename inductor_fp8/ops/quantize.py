"""`quantize`: floats to FP8, with one scale per block."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..device import gpu_of
from ..formats import FP8_DTYPES, MIN_AMAX, largest
from ..layout import PER_ROW, Block, as_matrix, block_amax, map_blocks, scale_shape
from .checks import check_dtype, check_floats, check_recipe
from .gradients import differentiate
from .library import Function, define


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.clamp(-largest(dtype), largest(dtype)).to(dtype)


def reference(
    x: Tensor,
    block: Block = PER_ROW,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale: Tensor | None = None,
    amax_cap: float | None = None,
    *,
    divide: Callable[[Tensor, Tensor], Tensor] = torch.div,
    cast: Callable[[Tensor, torch.dtype], Tensor] = _cast,
) -> tuple[Tensor, Tensor]:
    """`divide` and `cast` must round correctly, which a compiler's own may not."""
    matrix = as_matrix(x).float()
    if scale is None:
        amax = block_amax(matrix, block).clamp(max=amax_cap or torch.inf).clamp(min=MIN_AMAX)
        # By a tensor: on a GPU, torch divides by a Python number by multiplying with its reciprocal.
        scale = divide(amax, torch.full_like(amax, largest(dtype))).reshape(scale_shape(x.shape, block))
    else:
        scale = scale.clone(memory_format=torch.contiguous_format)
    q = map_blocks(lambda values, scales: cast(divide(values, scales), dtype), matrix, scale, block)
    return q.reshape(x.shape).contiguous(), scale


def _check(x: Tensor, block: Block, dtype: torch.dtype, scale: Tensor | None, amax_cap: float | None) -> None:
    check_floats("x", x)
    check_dtype("dtype", dtype, FP8_DTYPES)
    check_recipe(x, block, scale, amax_cap)


def prepare(x: Tensor, block: Block, dtype: torch.dtype, scale: Tensor | None, amax_cap: float | None) -> Function:
    gpu = gpu_of(x.device)
    if gpu is None or not gpu.has_fp8 or x.numel() == 0:
        return reference
    from ..kernels.quantize import prepare_quantize

    return prepare_quantize(x, block, dtype, scale, amax_cap)


def _fake(
    x: Tensor, block: Block, dtype: torch.dtype, scale: Tensor | None, amax_cap: float | None
) -> tuple[Tensor, Tensor]:
    shape = scale_shape(x.shape, block) if scale is None else scale.shape
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(shape, dtype=torch.float32)


operator = define(
    "quantize(Tensor x, int[] block=[1, -1], ScalarType dtype=float8_e4m3fn, Tensor? scale=None, float? amax_cap=None)"
    " -> (Tensor, Tensor)",
    check=_check,
    prepare=prepare,
    fake=_fake,
)
differentiate(operator)
