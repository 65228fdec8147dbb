"""Autograd registration in which no gradient goes silently missing."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .library import define, register_autograd


def _raise_no_gradient(grad: Tensor, size: list[int], dtype: torch.dtype, what: str) -> Tensor:
    raise RuntimeError(
        f"{what} has no gradient. Detach it. To train a weight, leave its layer out of fp8.convert with `filter`."
    )


# An operator, so that the error comes when backward runs: torch.compile traces backward even if nobody will run it.
_no_gradient = define(
    "_no_gradient(Tensor grad, SymInt[] size, ScalarType dtype, str what) -> Tensor",
    check=lambda *args: None,
    prepare=lambda *args: _raise_no_gradient,
    fake=lambda grad, size, dtype, what: grad.new_empty(size, dtype=dtype),
)


def _is_differentiated(x: Tensor) -> bool:
    return x.requires_grad or forward_ad.unpack_dual(x).tangent is not None


def differentiate(
    operator: Any, composite: Callable[..., Tensor] | None = None, /, **formulas: Callable[..., Tensor]
) -> None:
    """Give each argument named in `formulas` its gradient, and make asking for any other an error.

    A formula takes the output's gradient, followed by whichever of the operator's arguments it names, its `result`,
    or the `gradient_dtype` that is wanted. Only those are kept for backward. `composite` is the operator in terms that
    torch can differentiate in any mode.
    """
    names = [argument.name for argument in operator._schema.arguments]
    needs = {name: list(inspect.signature(formula).parameters)[1:] for name, formula in formulas.items()}

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        arguments = dict(zip(names, inputs, strict=True))
        ctx.wanted = {name: (x.shape, x.dtype) for name, x in arguments.items() if getattr(x, "requires_grad", False)}
        arguments |= {"result": output, "gradient_dtype": None}
        kept = {need: arguments[need] for name in ctx.wanted for need in needs.get(name, ())}
        ctx.tensor_names = [name for name, value in kept.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*(kept.pop(name) for name in ctx.tensor_names))
        ctx.settings = kept

    def backward(ctx: Any, grad: Tensor, *other_grads: Tensor) -> tuple[Tensor | None, ...]:
        kept = ctx.settings | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        grads = {
            name: formulas[name](grad, *(dtype if need == "gradient_dtype" else kept[need] for need in needs[name])).to(
                dtype
            )
            if name in formulas
            else _no_gradient(grad, shape, dtype, f"`{name}` of {operator.name()}")
            for name, (shape, dtype) in ctx.wanted.items()
        }
        return tuple(grads.get(name) for name in names[: len(ctx.needs_input_grad)])

    def transformed(*arguments: Any) -> Tensor:
        for name, x in zip(names, arguments, strict=True):
            if name not in formulas and isinstance(x, Tensor) and _is_differentiated(x):
                _raise_no_gradient(x, [], x.dtype, f"`{name}` of {operator.name()}")
        if composite is None:
            raise RuntimeError(f"{operator.name()} supports neither forward mode nor torch.func. Use fp8.linear.")
        return composite(*arguments)

    register_autograd(operator, save, backward, transformed)
