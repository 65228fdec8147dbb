"""Registration with `torch.library`, the same for every operator.

An operator written in Python can easily cost more host time than its kernel runs. So its arguments are checked, and
its launch is planned, only once for each combination of sizes, strides, dtypes, devices and alignments.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

NAMESPACE = "inductor_fp8"
_library = torch.library.Library(NAMESPACE, "DEF")

Function = Callable[..., Any]

_MOST_PREPARED = 8192
_prepared: dict[tuple[Any, ...], Function] = {}
_eager: dict[Any, Function] = {}


def forget_prepared_calls() -> None:
    _prepared.clear()


def _signature(args: Any) -> tuple[Any, ...]:
    return tuple(
        [
            (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)
            if isinstance(x, Tensor)
            else x
            if type(x) is not list
            else _signature(x)
            if x and type(x[0]) is not int
            else tuple(x)
            for x in args
        ]
    )


def _keep_dynamo_out(function: Function) -> None:
    """Or it would compile an operator's insides after a graph break. `torch.compiler.disable` imports Dynamo, and
    costs several microseconds a call."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))


def _defaults(operator: Any) -> tuple[Any, ...]:
    """One for each argument. The schema knows a dtype only by its number."""
    dtypes = {6: torch.float32, 15: torch.bfloat16, 24: torch.float8_e4m3fn}
    return tuple(
        dtypes.get(argument.default_value) if "ScalarType" in str(argument.real_type) else argument.default_value
        for argument in operator._schema.arguments
    )


def with_all_arguments(operator: Any, function: Function) -> Function:
    """The dispatcher drops trailing arguments that equal their defaults. Fill them in again."""
    defaults = _defaults(operator)
    return lambda *args: function(*args, *defaults[len(args) :])


def prepared_on_first_call(prepare: Function) -> Function:
    """For a step of an operator whose arguments only exist once the step before it has run."""
    call = None

    def run(*args: Any) -> Any:
        nonlocal call
        call = call or prepare(*args)
        return call(*args)

    return run


def define(schema: str, *, check: Function, prepare: Function, fake: Function) -> Any:
    """Register an operator for every device, and return it.

    The three functions take all of the operator's arguments. `prepare` returns the function that computes the result,
    for these and all like arguments, and so must keep none of the tensors.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(getattr(torch.ops, NAMESPACE), name).default
    defaults = _defaults(operator)

    def run(*args: Any) -> Any:
        args += defaults[len(args) :]
        key = (name, _signature(args))
        if (call := _prepared.get(key)) is None:
            check(*args)
            if len(_prepared) >= _MOST_PREPARED:
                forget_prepared_calls()
            call = _prepared[key] = prepare(*args)
        return call(*args)

    def run_fake(*args: Any) -> Any:
        check(*args)
        return fake(*args)

    _keep_dynamo_out(run)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", with_all_arguments(operator, run_fake), lib=_library)
    _eager[operator] = run
    return operator


def define_composite(schema: str, function: Function) -> Any:
    """Register an operator that is only a sequence of others, and is traced as those."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _keep_dynamo_out(function)
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def register_autograd(operator: Any, save: Function, backward: Function, transformed: Function) -> None:
    """`torch.library.register_autograd`, without its second trip through the dispatcher when nothing else is due.

    That knows neither forward mode, where it would drop a tangent, nor `torch.func`. Those get `transformed`.
    """
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)
    for device in ("CPU", "CUDA"):
        _add_shortcut(operator, device, with_all_arguments(operator, transformed))


def register_autocast(operator: Any, change_arguments: Function, device: str = "cuda") -> None:
    """`torch.library.register_autocast` can only cast the inputs, which takes a pass over them."""

    def under_autocast(*args: Any) -> Any:
        with torch.autocast(device, enabled=False):
            return operator(*change_arguments(*args))

    _keep_dynamo_out(under_autocast)
    _library.impl(operator, with_all_arguments(operator, under_autocast), f"Autocast{device.upper()}")


def _is_transformed(args: Any) -> bool:
    tensors = [x for x in args if isinstance(x, Tensor)]
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        return True
    return (
        torch._C._are_functorch_transforms_active() and torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
    )


def _add_shortcut(operator: Any, device: str, transformed: Function) -> None:
    key = f"Autograd{device}"
    run, general = _eager[operator], torch.library.get_kernel(operator, key)
    plain = torch.DispatchKeySet(getattr(torch.DispatchKey, device)).add(getattr(torch.DispatchKey, key)).raw_repr()

    def shortcut(keys: Any, *args: Any) -> Any:
        is_plain = keys.raw_repr() == plain and forward_ad._current_level < 0
        if is_plain and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return run(*args)
        return transformed(*args) if _is_transformed(args) else general.call_boxed(keys, *args)

    _keep_dynamo_out(shortcut)
    _library.impl(operator, shortcut, key, with_keyset=True)
