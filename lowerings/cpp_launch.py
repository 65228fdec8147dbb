"""Gives torch 2.11's C++ wrapper what its Python one has: TMA descriptors from the host, and overlapped launches."""

from typing import Any

import torch
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.cpp_wrapper_gpu import DeferredTritonCallWrapper
from torch._inductor.virtualized import V

IS_SUPPORTED = torch.__version__.startswith("2.11.")

_DESCRIBE = """
static inline StableTMADescriptor describe_on_host(
    void* base, uint64_t offset, uint64_t rows, uint64_t k, uint64_t row_stride, uint32_t box_rows, uint32_t itemsize) {
  StableTMADescriptor result = {{}, {box_rows, 128 / itemsize}, {rows, k}, {row_stride, 1}};
  if (rows > 0) {
    void* first = static_cast<char*>(base) + offset * itemsize;
    initTMADescriptor(&result.m, first, itemsize, 2, result.block_shape, result.global_shape, result.strides);
  }
  return result;
}
"""
# It hides the wrapper's own function of this name, for one kernel.
_OVERLAPPED_LAUNCH = """
auto launchKernel = [](CUfunction kernel, uint32_t x, uint32_t y, uint32_t z, uint32_t warps, uint32_t shared,
                       void** arguments, cudaStream_t stream) {
  CUlaunchAttribute overlap = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config = {x, y, z, 32 * warps, 1, 1, shared, stream, &overlap, 1};
  CUDA_DRIVER_CHECK(cuLaunchKernelEx(&config, kernel, arguments, nullptr));
};
"""


def _examples(wrapper: Any) -> dict[str, str]:
    """While it compiles, the wrapper runs each kernel once from Python. This maps an argument to its source there."""
    if not hasattr(wrapper, "fp8_examples"):
        wrapper.fp8_examples, stock = {}, wrapper.generate_example_arg_value

        def example_of(argument: Any, *rest: Any, **options: Any) -> str:
            if str(argument) not in wrapper.fp8_examples:
                return stock(argument, *rest, **options)
            name = f"descriptor_{[*wrapper.fp8_examples].index(argument)}"
            wrapper.kernel_autotune_calls.writeline("from inductor_fp8.kernels.descriptors import describe_on_host")
            wrapper.kernel_autotune_calls.writeline(f"{name} = {wrapper.fp8_examples[argument]}")
            return name

        wrapper.generate_example_arg_value = example_of
        wrapper.write_tma_descriptor_helpers_once()
        wrapper.header.splice(_DESCRIBE)
    return wrapper.fp8_examples


def describe(node: Any, box: list[int]) -> str:
    """A C++ expression for the descriptor of a matrix."""
    layout, sizes = node.get_layout(), V.graph.sizevars
    numbers = ", ".join(cexpr(sizes.simplify(size)) for size in (layout.offset, *layout.size, layout.stride[0]))
    expression = f"describe_on_host({node.get_name()}.data_ptr(), {numbers}, {box[0]}, {layout.dtype.itemsize})"
    size, stride = sizes.optimization_hints(layout.size), sizes.optimization_hints(layout.stride)
    example = f"generate_example_value({size}, {stride}, '{layout.device}', {layout.dtype}, 0)"
    _examples(V.graph.wrapper_code)[expression] = f"describe_on_host({example}, {box})"
    return expression


def install() -> None:
    deferred: Any = DeferredTritonCallWrapper
    generate = deferred.generate_launch_kernel

    def generate_launch(self: Any, prefix: Any, wrapper: Any, kernel: str, params: Any) -> None:
        source = self.kernel_name_to_body.get(self.kernel_name, "")
        if params["triton_meta"].get("launch_pdl") and ("inductor_fp8" in source or "griddepcontrol" in source):
            prefix.splice(_OVERLAPPED_LAUNCH)
        generate(self, prefix, wrapper, kernel, params)

    if IS_SUPPORTED:
        deferred.generate_launch_kernel = generate_launch
