"""Pointwise operators with a rounding that Inductor's own do not promise. They exist only inside compiled graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import lowering
from torch._inductor.virtualized import ops

from inductor_fp8 import ptx
from inductor_fp8.device import gpu_of
from inductor_fp8.formats import FP8_DTYPES

from .epilogue import reads_only_gemms

_library = torch.library.Library("inductor_fp8_lowerings", "DEF")


def define_internal(schema: str, meaning: Callable[..., Tensor], lower: Callable[..., Any], *tags: torch.Tag) -> Any:
    name = _library.define(schema, tags=tags)
    _library.impl(name, meaning, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.inductor_fp8_lowerings, name).default
    lowering.register_lowering(operator, type_promotion_kind=None)(lower)
    return operator


def define_pointwise(schema: str, meaning: Callable[..., Tensor], lower: Callable[..., Any]) -> Any:
    return define_internal(schema, meaning, lower, torch.Tag.pointwise)


def run_ptx(code: str, *values: Any) -> Any:
    return ops.inline_asm_elementwise(*values, asm=code, constraints="=f" + ",f" * len(values), dtype=torch.float32)


def lower_round_to(x: Any, dtype: torch.dtype) -> Any:
    if dtype in FP8_DTYPES:
        return _lower_round_to_fp8(x, dtype)

    def round_value(value: Any) -> Any:
        narrow = ops.to_dtype(value, dtype, use_compute_types=False)
        if x.get_device().type == "cpu":
            # The C++ backend cancels a conversion against the one before it, but cannot see through the bits.
            narrow = ops.to_dtype_bitcast(ops.to_dtype_bitcast(narrow, torch.int16, dtype), dtype, torch.int16)
        return ops.to_dtype(narrow, torch.float32)

    if reads_only_gemms(x.get_read_names()):
        x.realize()  # in the GEMM's epilogue, once, and not in each of the quantizer's two passes
    return lowering.make_pointwise(round_value, override_return_dtype=torch.float32)(x)


def _lower_round_to_fp8(x: Any, dtype: torch.dtype) -> Any:
    code = ptx.ROUND_TO_E5M2 if dtype == torch.float8_e5m2 else ptx.ROUND_TO_E4M3
    return lowering.make_pointwise(lambda value: run_ptx(code, value))(x)


def _lower_divide(x: Any, divisor: Any) -> Any:
    if x.get_device().type == "cpu":
        return lowering.make_pointwise(ops.truediv)(*lowering.broadcast_tensors(x, divisor))
    reciprocal = lowering.make_pointwise(lambda value: run_ptx(ptx.EXACT_RECIPROCAL, value))(divisor)
    if x.get_numel() != divisor.get_numel():
        divisor.realize()  # once for each scale, and not once for each element
        reciprocal.realize()
    quotient = lowering.make_pointwise(lambda *values: run_ptx(ptx.EXACT_QUOTIENT, *values))
    return quotient(*lowering.broadcast_tensors(x, divisor, reciprocal))


_round_to = define_pointwise(
    "round_to(Tensor x, ScalarType dtype) -> Tensor", lambda x, dtype: x.to(dtype).float(), lower_round_to
)

divide_exactly = define_pointwise("divide_exactly(Tensor x, Tensor divisor) -> Tensor", torch.div, _lower_divide)
"""Correctly rounded, in fp32, on the CPU and on NVIDIA GPUs."""


def round_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The fp32 values that `x` would have once stored as `dtype`. Inductor skips that rounding inside a kernel."""
    return x if dtype == torch.float32 else _round_to(x, dtype)


def cast_on_gpu(values: Tensor, dtype: torch.dtype) -> Tensor:
    """To FP8, with no clamp, since the GPU's conversion saturates."""
    gpu = gpu_of(values.device)
    return (values if gpu and gpu.capability >= (9, 0) else round_to(values, dtype)).to(dtype)
