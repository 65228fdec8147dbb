"""Chooses how a compiled graph quantizes what no GEMM has taken: in a norm, in Inductor's kernels, or by a call."""

from collections.abc import Callable
from typing import Any

from torch._inductor import config as inductor_config
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from inductor_fp8.device import gpu_of
from inductor_fp8.layout import PER_ROW, PER_TENSOR, Block, has_partial_blocks

from . import decompositions, norm_groups
from .nodes import arguments, before_views, is_pointwise_or_view, value


def _is_slow_in_inductor(source: Any, block: Block) -> bool:
    """It pads partial blocks value by value. Odd or long rows and whole tensors only pay if their producer fuses."""
    x = value(source)
    source = before_views(source)
    if has_partial_blocks(x.shape, block):
        return True
    if free_symbols(x) or is_pointwise_or_view(source) or x.numel() < 1 << 18:
        return False
    is_awkward_row = x.shape[-1] % 8 != 0 or x.shape[-1] > norm_groups.LONGEST_ROW
    return tuple(block) == PER_TENSOR or (tuple(block) == PER_ROW and is_awkward_row)


def quantizer_for(node: Node) -> Callable[..., Any] | None:
    """None where the operator's own kernels are faster than Inductor's. A C++ wrapper cannot call it."""
    source, block, _, given_scale, _ = arguments(node)
    x = value(source)
    is_in_cpp = V.aot_compilation is True or inductor_config.cpp_wrapper
    if gpu_of(x.device) and given_scale is None and _is_slow_in_inductor(source, block) and not is_in_cpp:
        return None
    return norm_groups.quantize_in_norm if norm_groups.follows_norm(node) else decompositions.quantize_in_steps
