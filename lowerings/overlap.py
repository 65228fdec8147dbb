"""Programmatic dependent launch for Inductor's small kernels, if they compute one of our operators or are in a graph
with a tuned GEMM.

Such a kernel then starts while the one before it ends, and lets the next GEMM fetch its first weights while it runs.
"""

import re
from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.virtualized import V

from inductor_fp8.device import gpu_of
from inductor_fp8.ops.library import NAMESPACE

from . import sizes
from .epilogue import FewRowsResult, HopperResult, SharesResult

_TUNED_GEMM = FewRowsResult | HopperResult | SharesResult
_MOST_ELEMENTS = 1 << 21  # an overlapped launch starts its programs more slowly. A reduction gains up to half as far
_FIRST_LINES = "".join(
    f'    tl.inline_asm_elementwise("griddepcontrol.{action}; // $0", "=r", [], tl.int32, is_pure=False, pack=1)\n'
    for action in ("wait", "launch_dependents")
)


def _overlapped(source: str) -> str:
    """With both changes or with neither: launched so, a kernel that did not wait would read too early."""
    launched, launches = re.subn("'launch_pdl': False", "'launch_pdl': True", source)
    waiting, waits = re.subn(r"@triton\.jit\ndef \S+\(.*\):\n", lambda match: match[0] + _FIRST_LINES, launched)
    return waiting if launches == waits == 1 else source


def _overlapping(write: Callable[..., str]) -> Callable[..., str]:
    return lambda *args, **kwargs: _overlapped(write(*args, **kwargs))


def _is_ours(features: Any) -> bool:
    origins = (origin for node in features.scheduler_nodes() for origin in node.node.get_origins())
    return any(getattr(origin.meta.get("original_aten"), "namespace", "") == NAMESPACE for origin in origins)


def install() -> None:
    scheduling: Any = TritonScheduling
    create = scheduling.create_kernel_choices

    def create_kernels(self: Any, features: Any, *args: Any, **kwargs: Any) -> Any:
        kernels, device = create(self, features, *args, **kwargs), V.graph.get_current_device_or_throw()
        has_gemm = any(isinstance(x, _TUNED_GEMM) and x.get_device() == device for x in V.graph.buffers)
        can_overlap = has_gemm or ((gpu := gpu_of(device)) and gpu.can_overlap_launches and _is_ours(features))
        elements = features.numel * features.reduction_numel
        if can_overlap and sizes.hint(elements) <= _MOST_ELEMENTS // (2 if features.is_reduction() else 1):
            for kernel in kernels:
                if not kernel.cooperative_reduction:
                    kernel.codegen_kernel = _overlapping(kernel.codegen_kernel)
        return kernels

    scheduling.create_kernel_choices = create_kernels
