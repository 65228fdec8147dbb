"""`bias_add`: a vector added along one dim, in fp32."""

import torch
from torch import Tensor

from ..device import gpu_of
from .checks import check_device, check_floats
from .gradients import differentiate
from .library import Function, define


def _along(bias: Tensor, x: Tensor, dim: int) -> Tensor:
    return bias.view(bias.shape[0], *[1] * (x.dim() - 1 - dim % x.dim())).expand(x.shape)


def reference(x: Tensor, bias: Tensor, dim: int) -> Tensor:
    return torch.ops.aten.copy(torch.empty_like(x), x.float() + _along(bias.float(), x, dim))


def _check(x: Tensor, bias: Tensor, dim: int) -> None:
    check_floats("x", x)
    check_floats("bias", bias)
    check_device("bias", bias, x.device)
    if not -x.dim() <= dim < x.dim():
        raise IndexError(f"`dim` must be between {-x.dim()} and {x.dim() - 1}, but is {dim}.")
    if bias.dim() != 1 or bias.shape[0] != x.shape[dim]:
        raise ValueError(
            f"`bias` must have shape ({x.shape[dim]},), like dim {dim} of `x`, but has {tuple(bias.shape)}."
        )


def _prepare(x: Tensor, bias: Tensor, dim: int) -> Function:
    if gpu_of(x.device) is None or x.numel() == 0:
        return reference
    from ..kernels.bias_add import prepare_bias_add

    return prepare_bias_add(x, _along(bias, x, dim))


def _bias_gradient(grad: Tensor, dim: int) -> Tensor:
    return grad.movedim(dim, 0)[..., None].sum(list(range(1, grad.dim() + 1)), dtype=torch.float32)


def _composite(x: Tensor, bias: Tensor, dim: int) -> Tensor:
    return (x.float() + _along(bias.float(), x, dim)).to(x.dtype)


operator = define(
    "bias_add(Tensor x, Tensor bias, int dim=-1) -> Tensor",
    check=_check,
    prepare=_prepare,
    fake=lambda x, bias, dim: torch.empty_like(x),
)
differentiate(operator, _composite, x=lambda grad: grad, bias=_bias_gradient)
