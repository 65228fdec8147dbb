"""`linear`: floats in, floats out, with an FP8 weight."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..device import gpu_of
from ..formats import FLOAT_DTYPES
from ..layout import COMPUTED_KINDS, PER_ROW, PER_TENSOR, Block
from . import dequantize, quantize, scaled_mm
from .checks import check_floats, check_product, check_recipe, check_scale
from .gradients import differentiate
from .library import Function, define, prepared_on_first_call, register_autocast


def reference(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    weight_block: Block = PER_ROW,
    input_block: Block = PER_ROW,
    input_scale: Tensor | None = None,
    amax_cap: float | None = None,
    weight_only: bool = False,
    *,
    quantize: Callable[..., tuple[Tensor, Tensor]] = quantize.reference,
    multiply: Callable[..., Tensor] = scaled_mm.reference,
) -> Tensor:
    """The two steps are arguments, so that the eager and the compiled operator are this same composition."""
    if weight_only:
        one = x.new_ones((1, 1), dtype=torch.float32)
        return scaled_mm.reference(x, weight, one, weight_scale, bias, PER_TENSOR, weight_block, x.dtype)
    q, scale = quantize(x, input_block, torch.float8_e4m3fn, input_scale, amax_cap)
    return multiply(q, weight, scale, weight_scale, bias, input_block, weight_block, x.dtype)


def _check(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    weight_block: Block,
    input_block: Block,
    input_scale: Tensor | None,
    amax_cap: float | None,
    weight_only: bool,
) -> None:
    check_floats("x", x)
    check_product("x", x, "weight", weight, bias)
    check_scale("weight_scale", weight_scale, weight, "weight_block", weight_block)
    check_recipe(x, input_block, input_scale, amax_cap, prefix="input_")
    if weight_only and (input_scale is not None or amax_cap is not None):
        raise ValueError("`input_scale` and `amax_cap` quantize `x`, which `input_block=None` turns off. Drop them.")


def _prepare(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    weight_block: Block,
    input_block: Block,
    input_scale: Tensor | None,
    amax_cap: float | None,
    weight_only: bool,
) -> Function:
    gpu, kind = gpu_of(x.device), None if input_scale is not None else COMPUTED_KINDS.get(tuple(input_block))
    if gpu and scaled_mm.has_kernel(x, weight, None, weight_scale, input_block, weight_block):
        from ..kernels.gemm import prepare_gemm, quantizes_inside

        recipe = None if weight_only or kind is None else (kind, amax_cap)
        if weight_only or (kind and quantizes_inside(x, weight, weight_scale, kind, weight_block, gpu)):
            multiply = prepare_gemm(x, weight, None, weight_scale, bias, input_block, weight_block, x.dtype, recipe)
            return lambda x, weight, weight_scale, bias, *_: multiply(x, weight, None, weight_scale, bias)
    first, second = prepared_on_first_call(quantize.prepare), prepared_on_first_call(scaled_mm.prepare)
    return functools.partial(reference, quantize=first, multiply=second)


def _input_gradient(grad: Tensor, weight: Tensor, weight_scale: Tensor, weight_block: Block) -> Tensor:
    """Straight through the quantizer."""
    return grad @ dequantize.operator(weight, weight_scale, weight_block, grad.dtype)


def _straight_through(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, block: Block, *rest: Any
) -> Tensor:
    """The operator's value, with the derivatives of a float layer."""
    value = operator(x.detach(), weight, scale, None if bias is None else bias.detach(), block, *rest)
    change = (x - x.detach()) @ dequantize.operator(weight, scale, block, x.dtype).T
    return value + (change if bias is None else change + (bias - bias.detach()).to(x.dtype))


def _in_autocast_dtype(device: str, x: Tensor, *rest: Any) -> tuple[Any, ...]:
    return x.to(torch.get_autocast_dtype(device)) if x.dtype in FLOAT_DTYPES else x, *rest


operator = define(
    "linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias=None, int[] weight_block=[1, -1],"
    " int[] input_block=[1, -1], Tensor? input_scale=None, float? amax_cap=None, bool weight_only=False) -> Tensor",
    check=_check,
    prepare=_prepare,
    fake=lambda x, weight, *args: x.new_empty((*x.shape[:-1], weight.shape[0])),
)
differentiate(operator, _straight_through, x=_input_gradient, bias=scaled_mm.bias_gradient)
for _device in ("cpu", "cuda"):
    register_autocast(operator, functools.partial(_in_autocast_dtype, _device), _device)
