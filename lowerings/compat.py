"""What differs between the versions of torch that we support."""

from typing import Any

import torch
from torch import Tensor
from torch._dynamo import trace_rules

from inductor_fp8 import config


def hint_of(size: Any) -> int:
    """The value that a backed size had when it was traced."""
    return size if isinstance(size, int) else int(size.node.hint)


def _scaled_mm_v2_as_v1(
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
) -> Tensor:
    is_on_hopper = a.is_cuda and torch.cuda.get_device_capability(a.device)[0] == 9
    if (
        config.takeover
        and (is_on_hopper or config.takeover_everywhere)
        and recipe_a == recipe_b
        and (recipe_a == [1] or (recipe_a == [0] and scale_a[0].numel() == scale_b[0].numel() == 1))
        and not (any(swizzle_a) or any(swizzle_b) or contraction_dim)
    ):
        return torch._scaled_mm(a, b, scale_a[0], scale_b[0], bias, None, out_dtype, use_fast_accum)
    arguments = (scale_a, recipe_a, swizzle_a, scale_b, recipe_b, swizzle_b, bias, out_dtype, contraction_dim)
    return _untraced_scaled_mm_v2(a, b, *arguments, use_fast_accum)


_untraced_scaled_mm_v2 = torch.compiler.disable(lambda *args: torch._scaled_mm_v2(*args))


def make_scaled_mm_v2_traceable() -> None:
    """Dynamo 2.11 breaks the graph at `F.scaled_mm`. Trace the calls that we can take over as `torch._scaled_mm`."""
    if "torch._scaled_mm_v2" not in trace_rules.torch_c_binding_in_graph_functions:
        torch.compiler.substitute_in_graph(torch._scaled_mm_v2, skip_signature_check=True)(_scaled_mm_v2_as_v1)
