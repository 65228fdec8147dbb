"""Has Inductor keep a row in registers while it is quantized. Its own limit is 1024 values, and it reads longer rows
twice."""

from typing import Any

import sympy
from torch._inductor.codegen.triton import FixedTritonConfig, TritonScheduling
from torch._inductor.runtime.hints import ReductionHint

from inductor_fp8.layout import power_of_two

from .arithmetic import divide_exactly
from .norm_groups import LONGEST_ROW, computes_group_scales

_FOR_EACH_WARP = 1024  # with fewer, each warp's own division for the scale starts to show


def _quantizes_whole_rows(features: Any) -> bool:
    length = sympy.sympify(features.reduction_numel)
    if not (length.is_number and 1024 < length <= LONGEST_ROW and features.get_reduction_hint() == ReductionHint.INNER):
        return False
    origins = (origin for node in features.scheduler_nodes() for origin in node.node.get_origins())
    return any(origin.target is divide_exactly for origin in origins)


def _launch_with(kernel: Any, warps: int) -> None:
    """Only once its body is written: told earlier that a program has one row, torch 2.11 fails on loads by row."""
    write = kernel.codegen_kernel

    def write_with_config(*args: Any, **kwargs: Any) -> str:
        kernel.fixed_config = FixedTritonConfig({"XBLOCK": 1, "num_warps": warps})
        return write(*args, **kwargs)

    kernel.codegen_kernel = write_with_config


def install() -> None:
    scheduling: Any = TritonScheduling
    create = scheduling.create_kernel_choices

    def create_kernels(self: Any, features: Any, arguments: Any, options: dict[str, Any]) -> Any:
        is_plain = list(arguments[0]) == ["x", "r0_"] and not options.get("mix_order_reduction")
        is_long = is_plain and _quantizes_whole_rows(features)
        if not is_long and not computes_group_scales(features):
            return create(self, features, arguments, options)
        on_chip = {"override_persistent_reduction": True, "override_cooperative_reduction": False}
        kernels = create(self, features, arguments, options | on_chip)
        for kernel in kernels if is_long else ():
            _launch_with(kernel, power_of_two(int(features.reduction_numel)) // _FOR_EACH_WARP)
        return kernels

    scheduling.create_kernel_choices = create_kernels
