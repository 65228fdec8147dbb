"""Lets a GEMM start, and fetch its first weights, while Inductor's kernel for its input is still running."""

import os
from typing import Any

from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.virtualized import V

from inductor_fp8.device import gpu_of

from .epilogue import GemmResult

_CALL = 'tl.inline_asm_elementwise("griddepcontrol.{}; // $0", "=r", [], tl.int32, is_pure=False, pack=1)'


def _feeds_a_gemm(features: Any) -> bool:
    users = (user.node for node in features.scheduler_nodes() for result in node.get_outputs() for user in result.users)
    return any(isinstance(getattr(user, "node", None), GemmResult) for user in users)


def install() -> None:
    scheduling: Any = TritonScheduling
    create = scheduling.create_kernel_choices

    def create_kernels(self: Any, features: Any, *args: Any, **kwargs: Any) -> Any:
        kernels, gpu = create(self, features, *args, **kwargs), gpu_of(V.graph.get_current_device_or_throw())
        mode = os.environ.get("OVERLAP", "1")
        if gpu and gpu.is_hopper and mode == "2" and any(isinstance(x, GemmResult) for x in V.graph.buffers):
            for kernel in kernels:
                kernel.body.writeline(_CALL.format("wait"))
                kernel.body.writeline(_CALL.format("launch_dependents"))
                kernel.triton_meta_common = lambda f=kernel.triton_meta_common: f() | {"launch_pdl": True}
        elif gpu and gpu.is_hopper and mode == "1" and _feeds_a_gemm(features):
            for kernel in kernels:
                kernel.body.writeline(_CALL.format("launch_dependents"))
        return kernels

    scheduling.create_kernel_choices = create_kernels
