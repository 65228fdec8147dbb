"""`softmax` and `log_softmax` over any dim, and their gradient."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..device import gpu_of
from ..formats import FLOAT_DTYPES
from .checks import check_device, check_dtype
from .gradients import differentiate
from .library import Function, define, register_autocast

aten = torch.ops.aten
DTYPES = (*FLOAT_DTYPES, torch.float64)


def _laid_out_like(like: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    if like.is_contiguous() and values.is_contiguous():
        return values.to(dtype)
    return aten.copy(torch.empty_like(like, dtype=dtype), values)


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def reference(x: Tensor, dim: int, dtype: torch.dtype | None = None, *, is_log: bool) -> Tensor:
    x = x.to(dtype or x.dtype)
    return _laid_out_like(x, (torch.log_softmax if is_log else torch.softmax)(_wide(x), dim), x.dtype)


def _gradient_formula(grad: Tensor, y: Tensor, dim: int, is_log: bool) -> Tensor:
    formula = aten._log_softmax_backward_data if is_log else aten._softmax_backward_data
    return formula(_wide(grad), _wide(y), dim, _wide(y).dtype)


def gradient_reference(grad: Tensor, y: Tensor, dim: int, is_log: bool, dtype: torch.dtype) -> Tensor:
    return _laid_out_like(y, _gradient_formula(grad, y, dim, is_log), dtype)


def _check_dim(x: Tensor, dim: int) -> None:
    rank = max(1, x.dim())
    if not -rank <= dim < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim}) for `dim`."
        )


def _check(x: Tensor, dim: int, dtype: torch.dtype | None) -> None:
    _check_dim(x, dim)
    if (dtype or x.dtype) not in DTYPES:
        raise NotImplementedError(
            f"softmax is not implemented for {dtype or x.dtype}, which `{'dtype' if dtype else 'x'}` is. "
            "Pass `dtype=torch.float32`."
        )


def _check_gradient(grad: Tensor, y: Tensor, dim: int, is_log: bool, dtype: torch.dtype) -> None:
    _check_dim(y, dim)
    check_device("y", y, grad.device)
    for name, given in (("y", y.dtype), ("grad", grad.dtype), ("dtype", dtype)):
        check_dtype(name, given, DTYPES[-1:] if y.dtype == torch.float64 else FLOAT_DTYPES)
    if grad.shape != y.shape:
        raise ValueError(f"`grad` has shape {tuple(grad.shape)}, but `y` has {tuple(y.shape)}.")


def _kernel(sources: tuple[Tensor, ...], dim: int, dtype: torch.dtype, is_log: bool) -> Function | None:
    x = sources[0]
    if (gpu := gpu_of(x.device)) is None or x.numel() <= 1:
        return None
    from ..kernels.softmax import prepare_softmax

    return prepare_softmax(sources, dim % x.dim(), dtype, is_log, gpu)


def _prepare(x: Tensor, dim: int, dtype: torch.dtype | None, *, is_log: bool) -> Function:
    if dtype and x.dtype not in (*FLOAT_DTYPES, dtype):  # the kernel would not round fp64 or an integer as torch does
        return lambda x, *_: operators[is_log](x.to(dtype), dim)
    run = _kernel((x,), dim, dtype or x.dtype, is_log)
    return (lambda x, *_: run(x)) if run else functools.partial(reference, is_log=is_log)


def _prepare_gradient(grad: Tensor, y: Tensor, dim: int, is_log: bool, dtype: torch.dtype) -> Function:
    run = _kernel((grad, y), dim, dtype, is_log)
    return (lambda grad, y, *_: run(grad, y)) if run else gradient_reference


gradient = define(
    "_softmax_gradient(Tensor grad, Tensor y, int dim, bool is_log, ScalarType dtype) -> Tensor",
    check=_check_gradient,
    prepare=_prepare_gradient,
    fake=lambda grad, y, dim, is_log, dtype: torch.empty_like(y, dtype=dtype),
)
differentiate(gradient)


def _define(name: str, is_log: bool) -> Any:
    def x_gradient(grad: Tensor, result: Tensor, dim: int, gradient_dtype: torch.dtype) -> Tensor:
        if torch.is_grad_enabled():  # `create_graph`: torch's formula can be differentiated again
            return _gradient_formula(grad, result, dim, is_log)
        # Like torch, round to the result's dtype before widening to that of `x`.
        dtype = gradient_dtype if result.dtype == torch.float32 and gradient_dtype in FLOAT_DTYPES else result.dtype
        return gradient(grad, result, dim, is_log, dtype)

    def composite(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
        return (torch.log_softmax if is_log else torch.softmax)(x, dim, dtype)

    def in_fp32(x: Tensor, dim: int, dtype: torch.dtype | None) -> tuple[Any, ...]:
        return x, dim, dtype or (torch.float32 if x.dtype in FLOAT_DTYPES else None)

    operator = define(
        f"{name}(Tensor x, int dim, ScalarType? dtype=None) -> Tensor",
        check=_check,
        prepare=functools.partial(_prepare, is_log=is_log),
        fake=lambda x, dim, dtype: torch.empty_like(x, dtype=dtype),
    )
    differentiate(operator, composite, x=x_gradient)
    register_autocast(operator, in_fp32)
    return operator


operators = (_define("softmax", False), _define("log_softmax", True))
"""Indexed by `is_log`."""
