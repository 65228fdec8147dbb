"""Runs the Triton kernels and Inductor's templates on CPU tensors, as if the CPU were an H100 without Gluon.

TRITON_INTERPRET must be set before Triton is imported.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from . import offline, ptx

_TORCH_DTYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}


def _convert(data, source, target, rounding=None):
    """As the GPU converts: to nearest even, and saturating for FP8. The interpreter's own does neither."""
    dtype = _TORCH_DTYPES[target]
    values = torch.frombuffer(bytearray(data.tobytes()), dtype=_TORCH_DTYPES[source]).float()
    if dtype.itemsize == 1:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype).view(torch.uint8).numpy().view(f"u{dtype.itemsize}").reshape(data.shape)


def _inline_asm(asm, constraints, args, dtype, is_pure, pack, **unused):
    args = [
        tl.core.to_tensor(x, _semantic=interpreter.interpreter_semantic) if not hasattr(x, "handle") else x
        for x in args
    ]
    result = ptx.evaluate(getattr(asm, "value", asm), np.broadcast_arrays(*(x.handle.data for x in args)))
    is_block = any(x.type.is_block() for x in args)
    return tl.tensor(
        interpreter.TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype
    )


def _patch_interpreter():
    interpreter._convert_float = _convert
    patch_tensor, patch_core = interpreter._patch_lang_tensor, interpreter._patch_lang_core

    def patch_tensor_index(tensor, scope):  # NumPy 2.4 no longer converts a one-element array to an int
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_inline_asm(language, scope):
        patch_core(language, scope)
        scope.set_attr(language, "inline_asm_elementwise", _inline_asm)

    interpreter._patch_lang_tensor, interpreter._patch_lang_core = patch_tensor_index, patch_inline_asm
    dot = interpreter.InterpreterBuilder.create_dot  # which would multiply the bits of bf16

    def widen(x):
        if x.dtype != tl.bfloat16:
            return x
        return interpreter.TensorHandle(_convert(x.data, x.dtype, tl.float32).view(np.float32), tl.float32)

    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    # The interpreter's own gives a scalar comparison's result the dtype of its operands, which is no mask.
    interpreter.InterpreterBuilder.create_splat = lambda self, block, x: interpreter.TensorHandle(
        np.full(block.shape, x.data.flat[0]), x.dtype.scalar
    )
    interpreter.InterpreterBuilder.create_fma = lambda self, a, b, c: interpreter.TensorHandle(
        (a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar
    )


def _reduce_in_pairs(self, tensors):
    """The interpreter's own calls the combining function once for each element."""
    axis = self.axis or 0
    arrays = [x.handle.data.ravel() if self.axis is None else x.handle.data for x in tensors]
    while arrays[0].shape[axis] > 1:
        halves = (x.take(range(first, x.shape[axis], 2), axis) for first in (0, 1) for x in arrays)
        combined = self.combine_fn.fn(
            *(self.to_tensor(half, x.dtype) for half, x in zip(halves, tensors * 2, strict=True))
        )
        arrays = [x.handle.data for x in (combined if isinstance(combined, tuple) else (combined,))]
    arrays = [x if self.keep_dims else x.squeeze(axis) for x in arrays]
    return [self.to_tensor(array, x.dtype) for array, x in zip(arrays, tensors, strict=True)]


def _speed_up_interpreter():
    """It would patch the whole language again for every call of a device function."""
    patch, restore, patched = interpreter._patch_lang, interpreter._LangPatchScope.restore, set()

    def patch_once(function):
        if function.__module__ in patched:
            return interpreter._LangPatchScope()
        patched.add(function.__module__)
        return patch(function)

    interpreter._patch_lang = patch_once
    interpreter._LangPatchScope.restore = lambda scope: patched.clear() or restore(scope)
    interpreter.ReduceOps.generic_reduce = _reduce_in_pairs


def _patch_inductor():
    from torch._functorch import config as functorch_config
    from torch._inductor import config, graph
    from torch._inductor.runtime import triton_helpers

    config.cpu_backend, config.compile_threads = "triton", 1
    config.fx_graph_cache = functorch_config.enable_autograd_cache = False
    graph.should_assume_input_aligned = lambda x: x.storage_offset() * x.itemsize % 16 == 0  # as on a GPU
    triton_helpers.set_driver_to_cpu = lambda: None

    def lifted(function):
        def apply(x):
            return tl.tensor(
                interpreter.TensorHandle(function(torch.from_numpy(x.handle.data.copy())).numpy(), x.handle.dtype),
                x.type,
            )

        return apply

    for name in ("erf", "exp", "exp2", "rsqrt", "tanh"):
        setattr(triton_helpers.libdevice, name, lifted(getattr(torch, name)))


def install():
    assert triton.knobs.runtime.interpret
    offline.install_driver()
    _patch_interpreter()
    _speed_up_interpreter()
    _patch_inductor()

    from inductor_fp8 import device
    from inductor_fp8.kernels import gemm_cost, peers, trust

    device._query = lambda where: device.Gpu((9, 0), 132) if where.type == "cpu" else None
    trust._TESTED_VERSIONS = ("", "")
    gemm_cost.hopper_cost = lambda *args: math.inf
    peers._PATIENCE = tl.constexpr(2)  # programs run one after another here, so all but the last give up
