"""Registration with `torch.library`, the same for every operator."""

import sys
from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "inductor_fp8"
_library = torch.library.Library(NAMESPACE, "DEF")

Function = Callable[..., Any]


def _untraced(function: Function) -> Function:
    """Keep Dynamo out of an operator that runs after a graph break, without importing Dynamo to say so."""
    disabled = None

    def run(*args: Any) -> Any:
        nonlocal disabled
        if disabled is None:
            if "torch._dynamo" not in sys.modules:
                return function(*args)
            disabled = torch.compiler.disable(function)
        return disabled(*args)

    return run


def with_all_arguments(reference: Function, function: Function) -> Function:
    """The dispatcher drops trailing arguments that equal their defaults. Fill them in again from `reference`'s."""
    count, defaults = reference.__code__.co_argcount, reference.__defaults__ or ()
    return lambda *args: function(*args, *defaults[len(defaults) + len(args) - count :])


def define(schema: str, *, reference: Function, check: Function, compute: Function, fake: Function) -> Any:
    """Register an operator for every device, and return it. `check` runs before `compute` and before `fake`."""

    def checked(function: Function) -> Function:
        def run(*args: Any) -> Any:
            check(*args)
            return function(*args)

        return with_all_arguments(reference, run)

    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, _untraced(checked(compute)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", checked(fake), lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default
