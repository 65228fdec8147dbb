"""What differs between the versions of torch that we support."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import trace_rules
from torch.fx import GraphModule

from inductor_fp8 import config


def hint_of(size: Any) -> int:
    """The value that a backed size had when it was traced."""
    return size if isinstance(size, int) else int(size.node.hint)


def as_v1_arguments(
    a: Tensor,
    b: Tensor,
    scale_a: list[Tensor],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Tensor],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Any = (),
    use_fast_accum: bool = False,
) -> tuple[Any, ...] | None:
    """The same product as arguments of `_scaled_mm`, if it has plain scales per tensor (recipe 0) or per row (1)."""
    recipes = [*recipe_a, *recipe_b]
    if recipes not in ([0, 0], [1, 1]) or any(swizzle_a) or any(swizzle_b) or contraction_dim:
        return None
    return a, b, scale_a[0], scale_b[0], bias, None, out_dtype, use_fast_accum


_untraced_v2 = torch.compiler.disable(lambda *args, **kwargs: torch._scaled_mm_v2(*args, **kwargs))


def _v1_accepts(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> bool:
    is_per_row = scale_a.shape == (a.shape[0], 1) and scale_b.shape == (1, b.shape[1])
    return is_per_row or scale_a.numel() == scale_b.numel() == 1


def _traced_v2(*args: Any, **kwargs: Any) -> Tensor:
    arguments = None if kwargs or not config.takeover else as_v1_arguments(*args)
    if arguments is not None and _v1_accepts(*arguments[:4]):
        a = arguments[0]
        if config.takeover_everywhere or (a.is_cuda and torch.cuda.get_device_capability(a.device)[0] == 9):
            return torch._scaled_mm(*arguments)
    return _untraced_v2(*args, **kwargs)


def make_scaled_mm_v2_traceable() -> None:
    """Dynamo 2.11 breaks the graph at `F.scaled_mm`. Trace the calls that we can take over as `torch._scaled_mm`."""
    if "torch._scaled_mm_v2" not in trace_rules.torch_c_binding_in_graph_functions:
        torch.compiler.substitute_in_graph(torch._scaled_mm_v2, skip_signature_check=True)(_traced_v2)


def allocate_scratch_for_every_program(cpp_wrapper: Any) -> None:
    """torch 2.11's C++ wrapper gives a grid the scratch memory of one program, and the rest write past its end."""
    if "cpp_scratch" in vars(cpp_wrapper.device_codegen):
        return
    device_code = cpp_wrapper.device_codegen = copy.copy(cpp_wrapper.device_codegen)
    declare = device_code.cpp_scratch

    def declare_for_grid(*args: Any, **kwargs: Any) -> tuple[list[str], str]:
        lines, name = declare(*args, **kwargs)
        return [re.sub(r"(_size\[\] = \{\d+)\};", r"\1L * grid_0 * grid_1 * grid_2};", line) for line in lines], name

    device_code.cpp_scratch = declare_for_grid


def run_before_autograd(graph_pass: Callable[[GraphModule], None]) -> None:
    """On Dynamo's graph. Inductor's own slot for such a pass belongs to the user."""
    from torch._inductor import compile_fx  # this module is also loaded with Dynamo alone

    stock = compile_fx.pre_grad_passes

    def pre_grad_passes(module: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
        if isinstance(module, GraphModule):
            graph_pass(module)
        return stock(module, *args, **kwargs)

    compile_fx.pre_grad_passes = pre_grad_passes  # type: ignore[assignment]
