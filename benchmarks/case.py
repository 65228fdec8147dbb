"""What a benchmark is made of."""

import importlib
import logging
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import inductor_fp8 as fp8

Function = Callable[..., Any]
_RUN_KERNEL = CachingAutotuner.run


@dataclass(frozen=True)
class Case:
    name: str
    make_inputs: Callable[[], tuple[Any, ...]]
    make_candidates: Callable[[], dict[str, Function]]
    """Column name -> function of the inputs. Ours are named "ours ..."."""
    expected: Function
    tolerance: float
    """Of the relative error's norm. Every candidate is checked before it is timed."""
    moved_bytes: int
    """The least that must pass through device memory."""
    flops: int = 0
    has_limit: bool = True
    host_calls: int = 0
    """If set, time this many calls with the host's clock, without a CUDA graph."""


def compiled(function: Function, *, takeover: bool = True) -> Function:
    """`torch.compile`, with a Dynamo cache of its own. `takeover=False` gives stock's code for stock's operators."""

    def call(*args: Any) -> Any:
        return function(*args)

    own = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    optimised = torch.compile(own, dynamic=False)

    def run(*args: Any) -> Any:
        fp8.config.takeover = takeover
        return optimised(*args)

    return run


def exported(function: Function, finish: Function = lambda program: program.module(check_guards=False)) -> Function:
    """`torch.export`, for the arguments of the first call."""

    class Wrapper(torch.nn.Module):
        def forward(self, *args: Any) -> Any:
            return function(*args)

    programs: list[Function] = []

    def run(*args: Any) -> Any:
        if not programs:
            module = function if isinstance(function, torch.nn.Module) else Wrapper()
            programs.append(finish(torch.export.export(module, args)))
        return programs[0](*args)

    return run


def packaged(function: Function) -> Function:
    """AOTInductor, loaded so that a CUDA graph can capture it."""

    def finish(program: torch.export.ExportedProgram) -> Function:
        fp8.config.takeover = True
        with mock.patch.object(CachingAutotuner, "run", _RUN_KERNEL):  # packaging runs each kernel
            return torch._inductor.aoti_load_package(
                torch._inductor.aoti_compile_and_package(program), run_single_threaded=True
            )

    return exported(function, finish)


def every_interface(function: Function) -> dict[str, Function]:
    return {"ours eager": function, "ours exported": exported(function), "ours compiled": compiled(function)}


def has_peer(module: str) -> bool:
    logging.disable(logging.WARNING)  # FBGEMM warns at length about its version table
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    finally:
        logging.disable(logging.NOTSET)
    return True
