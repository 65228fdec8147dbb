"""A pretend GPU on which kernels and graphs are compiled for real, through ptxas, but never run."""

import ast
import re
import subprocess
import tempfile
import types
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

_capability = (9, 0)


class _Driver:
    def get_current_target(self):
        return GPUTarget("cuda", 10 * _capability[0] + _capability[1], 32)

    def get_current_device(self):
        return _capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device=None):
        return 0

    def get_active_torch_device(self):
        return torch.device("cpu")


def _properties(device=None):
    return types.SimpleNamespace(
        name="pretend",
        gcnArchName="pretend",
        major=_capability[0],
        minor=_capability[1],
        multi_processor_count=132,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        total_memory=80 << 30,
        L2_cache_size=50 << 20,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=232448,
        shared_memory_per_multiprocessor=233472,
    )


def install_driver():
    triton.runtime.driver.set_active(_Driver())


def install():
    import torch.utils._triton

    install_driver()
    torch.cuda.get_device_properties = _properties
    torch.cuda.get_device_capability = lambda device=None: _capability
    torch.cuda.current_device = lambda: 0
    torch.utils._triton.has_triton = lambda *args, **kwargs: True

    import torch._inductor.compile_fx
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers

    from inductor_fp8 import device
    from inductor_fp8.kernels import trust

    CudaInterface.get_device_properties = staticmethod(_properties)
    CudaInterface.current_device = staticmethod(lambda: 0)
    CudaInterface.get_compute_capability = staticmethod(lambda device=None: 10 * _capability[0] + _capability[1])
    triton_helpers.set_driver_to_gpu = lambda: None
    config.use_static_cuda_launcher = config.use_static_triton_launcher = False
    config.compile_threads = 1
    device._query = lambda where: device.Gpu(_capability, 132) if where.type != "cpu" else None
    trust._TESTED_VERSIONS = ("", "")


def set_capability(capability):
    from torch._inductor.runtime.hints import DeviceProperties

    from inductor_fp8.kernels import trust

    global _capability
    _capability = capability
    DeviceProperties.create.cache_clear()
    trust.tuned_kernels_work.cache_clear()


def generate(function, *examples, dynamic_rows=(), **graph_options):
    """The module that Inductor writes for `function`, and the guards that it adds.

    `examples` are meta tensors, which stand for CUDA ones. Those whose positions are in `dynamic_rows` share a dynamic
    first dim.
    """
    from torch._inductor.debug import DebugContext
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_passes.joint_graph import pass_patterns
    from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes)
    if dynamic_rows:
        hint, source = examples[dynamic_rows[0]].shape[0], torch._dynamo.source.ConstantSource("rows")
        rows = shapes.create_symintnode(shapes.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint)
    with mode:
        inputs = [
            torch.empty_strided(
                (rows, *x.shape[1:]) if index in dynamic_rows else x.shape, x.stride(), dtype=x.dtype, device="cuda:0"
            )
            for index, x in enumerate(examples)
        ]
    if dynamic_rows:
        inputs.append(rows)
    flat = lambda *args: torch.utils._pytree.tree_leaves(function(*args[: len(examples)]))  # noqa: E731
    module = make_fx(flat, select_decomp_table(), tracing_mode="symbolic" if dynamic_rows else "fake")(*inputs)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        pass_patterns[1].apply(module.graph)  # the first holds the attention patterns, which need a real GPU to trace
        view_to_reshape(module)
        post_grad_passes(module, True)
        graph = GraphLowering(module, example_inputs=inputs, shape_env=shapes, is_inference=True, **graph_options)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            return graph.codegen()[0].value, [guard.expr for guard in shapes.guards]


def compile_kernels(code):
    """Every Triton kernel that a generated module defines, compiled."""
    from torch._inductor.codecache import PyCodeCache

    tree = ast.parse(code)
    sources = (
        [  # up to torch 2.14 each kernel is a string
            (node.args[0].value, node.args[1].value)
            for node in ast.walk(tree)
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "async_compile.triton"
        ]
        or [
            (node.name, code[: code.index("async_compile.wait(")])
            for node in tree.body
            if isinstance(node, ast.FunctionDef) and any("heuristics" in ast.unparse(d) for d in node.decorator_list)
        ]
    )
    tuners = [getattr(PyCodeCache.load(source), name) for name, source in sources]
    # Inductor's compile workers are forked, and cannot ask the GPU what it is.
    with mock.patch.object(_Driver, "get_current_target", side_effect=AssertionError("a kernel asked the driver")):
        return [tuner._precompile_config(tuner.configs[0]).kernel for tuner in tuners]


def machine_code(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    return re.sub(r" */\*[0-9a-f]{4,}\*/ *", " ", listing)
