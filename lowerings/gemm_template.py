"""The GEMM kernels as Inductor templates.

The generated module imports the kernel's device function and hands it two callbacks. Inductor fills `store` with the
fused epilogue, and `prefetch` gets the addresses that the epilogue will load.
"""

import textwrap
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.codegen.common import ArgName, TMADescriptorArg
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.codegen.triton import texpr
from torch._inductor.select_algorithm import PartialRender, SymbolicGridFn, TritonTemplateKernel
from torch._inductor.utils import Placeholder, triton_type
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from inductor_fp8.device import Gpu
from inductor_fp8.fingerprint import source_fingerprint
from inductor_fp8.kernels import gemm_plan
from inductor_fp8.kernels.gemm_plan import Config, FewRows, Hopper, Portable

from . import compat
from .epilogue import EpilogueOverrides, GemmBuffer, HopperBuffer, is_heavy

Variants = Sequence[tuple[int | None, Config]]

_FAMILIES = {FewRows: "few_rows", Hopper: "hopper", Portable: "portable"}
_INPUTS = ("A", "B", "SCALE_A", "SCALE_B", "BIAS")

_SOURCE = """
# inductor_fp8 {fingerprint}
from inductor_fp8.kernels.gemm_{family} import {family}_gemm
from inductor_fp8.kernels.intrinsics import prefetch_to_l2, tanh_without_branches
{imports}
{definition}
{body}


@triton.jit
def {name}_store(result, rows, cols, mask, output):
    {arguments} = output
    rows, cols = rows.to({index_type}), cols.to({index_type})
    value = result.to(tl.float32)
    {store}


@triton.jit
def {name}_prefetch(rows, cols, mask, output):
    {arguments} = output
    rows, cols = rows.to({index_type}), cols.to({index_type})
    {prefetch}
"""


class _GemmKernel(TritonTemplateKernel):
    """The parts that are the same for all three kernels."""

    overrides = EpilogueOverrides  # type: ignore[assignment]
    imports = ""

    def __init__(self, buffer: ir.Buffer, inputs: Sequence[Any], variants: Variants, gpu: Gpu) -> None:
        m, n = buffer.get_size()
        config = variants[-1][1]
        programs = sympy.Max(*(config.programs(m if most is None else most, n) for most, config in variants))
        if isinstance(config, Hopper):
            programs = sympy.Min(programs, gpu.multiprocessors)
        super().__init__(
            kernel_name=str(Placeholder.KERNEL_NAME),
            input_nodes=tuple(inputs),
            output_node=buffer,
            defines="",
            num_stages=1,
            num_warps=config.warps,
            grid_fn=SymbolicGridFn(lambda meta: (programs, 1, 1)),
            meta={},
            call_sizes=(),
            triton_meta={"launch_pdl": not isinstance(config, Portable)},
        )
        self._variants = variants
        fused: list[Any] = list(V.graph.scheduler.name_to_fused_node[buffer.get_operation_name()].get_nodes())
        self._epilogue = fused[1:]
        # Inductor would only look at the result's size, and not at the storage behind the views that are read.
        self._index_dtype = SIMDKernelFeatures(fused, m * n).select_index_dtype()
        self._prefetches: list[str] = []

    def get_index_dtype_as_torch_dtype(self) -> torch.dtype:
        return self._index_dtype

    def load(self, name: str, index: sympy.Expr) -> Any:
        positions = {symbol.name for symbol in index.free_symbols - V.graph.sizevars.free_symbols()}
        if positions in ({"xindex"}, {"rows", "cols"}):
            self._prefetches.append(f"prefetch_to_l2({self.args.input(name)} + ({self._print(index)}), mask)")
        return super().load(name, index)

    def _print(self, size: sympy.Expr) -> str:
        return texpr(self.rename_indexing(size))

    def _operand(self, name: str, config: Any) -> str:
        return f"({name}, {', '.join(map(self._print, self.named_input_nodes[name].get_stride()))})"

    def _sizes(self) -> list[str]:
        return [self._print(size) for size in (*self.output_node.get_size(), self.input_nodes[0].get_size()[1])]

    def _call(self, config: Any) -> str:
        vectors = [
            f"({name}, {0 if node.get_size()[0] == 1 else self._print(node.get_stride()[0])})"
            for name, node in zip(_INPUTS[2:], self.input_nodes[2:], strict=False)
        ]
        arguments = (
            *(self._operand(name, config) for name in "AB"),
            f"({', '.join(self._sizes())})",
            f"({', '.join(vectors)})",
            f"({self.gen_argdefs()})",
            f"{self.kernel_name}_store",
            f"{self.kernel_name}_prefetch",
            triton_type(self.output_node.get_dtype()),
            *(f"{field.upper()}={value}" for field, value in config._asdict().items()),
        )
        return f"{_FAMILIES[type(config)]}_gemm({', '.join(arguments)})"

    def _body(self) -> str:
        *bounded, (_, last) = self._variants
        rows = self._sizes()[0]
        branches = "el".join(f"if {rows} <= {most}:\n    {self._call(config)}\n" for most, config in bounded)
        return f"{branches}else:\n    {self._call(last)}" if bounded else self._call(last)

    def _prefetch_body(self) -> str:
        xindex = f"xindex = rows * {self._sizes()[1]} + cols"
        return "\n    ".join([xindex, *dict.fromkeys(self._prefetches)])

    def render_gemm(self) -> PartialRender:
        definition = self.def_kernel(*_INPUTS[: len(self.input_nodes)])
        shape: Any = ("value.shape[0]", "value.shape[1]")
        store = self.store_output(["rows", "cols"], "value", "mask", val_shape=shape)
        source = _SOURCE.format(
            fingerprint=source_fingerprint(),
            family=_FAMILIES[type(self._variants[0][1])],
            imports=self.imports,
            definition=definition,
            body=textwrap.indent(self._body(), "    "),
            name=self.kernel_name,
            arguments=self.gen_argdefs(),
            index_type=self.index_dtype,
            store=store,
            prefetch=self._register_hook("<PREFETCH>", self._prefetch_body),
        )
        # Inductor asks the L2 to keep whatever a template's epilogue loads. It is the operands that are read again.
        write_store = self.render_hooks[store]
        self.render_hooks[store] = lambda: write_store().replace("'evict_last'", "'evict_first'")
        return PartialRender(source, self.render_hooks)


class _HopperKernel(_GemmKernel):
    """Adds what Inductor does not know: Gluon, and TMA descriptors as a template's arguments."""

    imports = "from inductor_fp8.lowerings.gluon_bridge import describe_on_device, gluon"

    def __init__(self, buffer: ir.Buffer, inputs: Sequence[Any], variants: Variants, gpu: Gpu) -> None:
        super().__init__(buffer, inputs, variants, gpu)
        has_heavy_epilogue = is_heavy(self._epilogue)
        self._variants = [
            (most, gemm_plan.hopper_config(config[0], config[1], buffer.get_dtype(), has_heavy_epilogue))
            for most, config in variants
        ]
        # Descriptors from the host save 1.5 to 3 us, but only the Python wrapper's own call can build them, and only
        # for an operand that has rows.
        self._has_host_descriptors = not (
            V.graph.cpp_wrapper
            or V.graph.fx_wrapper
            or inductor_config.triton.autotune_at_compile_time
            or inductor_config.benchmark_fusion
            or inductor_config.benchmark_kernel
            or free_unbacked_symbols([*buffer.get_size(), *inputs[0].get_size()])
        )
        self.triton_meta = {"launch_pdl": self._has_host_descriptors}  # those on the device are written too early
        self._descriptors: dict[str, tuple[Any, list[int]]] = {}
        self._tensor_arguments = self.args.python_argdefs
        self.args.python_argdefs = self._all_arguments  # type: ignore[method-assign]

    def _all_arguments(self) -> Any:
        definitions, call, signature, types = self._tensor_arguments()
        for name, (node, box) in self._descriptors.items():
            definitions.append(ArgName(name))
            call.append(f"describe_on_host({node.codegen_reference()}, {box})")
            signature.append(TMADescriptorArg(name, "stable", box, node.get_dtype()))  # type: ignore[arg-type]
            types.append(node.get_dtype())
        return definitions, call, signature, types

    def _sizes(self) -> list[str]:
        return [size if size.isdigit() else f"tl.cast({size}, tl.int32)" for size in super()._sizes()]

    def _operand(self, name: str, config: Any) -> str:
        node, rows = self.named_input_nodes[name], 128 if name == "A" else config.block_n
        if self._has_host_descriptors:
            self._descriptors[f"{name}_by_{rows}"] = node, [rows, 128]
            return f"{name}_by_{rows}"
        m, n, k = self._sizes()
        return (
            f"describe_on_device({name}, {m if name == 'A' else n}, {k}, {self._print(node.get_stride()[0])}, {rows})"
        )

    def jit_lines(self) -> str:
        return super().jit_lines().replace("@triton.jit", "@gluon.jit")

    def call_kernel(self, *args: Any, **kwargs: Any) -> None:
        if self._descriptors:
            V.graph.wrapper_code.add_import_once("from inductor_fp8.kernels.descriptors import describe_on_host")
        elif V.graph.cpp_wrapper:
            compat.allocate_scratch_for_every_program(V.graph.wrapper_code)
        super().call_kernel(*args, **kwargs)


def emit_gemm(a: Any, b: Any, vectors: Sequence[Any], dtype: torch.dtype, variants: Variants, gpu: Gpu) -> Any:
    """Add a GEMM to the graph. `vectors` are the two scales, and then the bias if there is one."""
    inputs = (a, b, *vectors)
    is_hopper = isinstance(variants[0][1], Hopper)

    def make_kernel(buffer: ir.Buffer, hint_override: int | None = None) -> tuple[Any, Any]:
        kernel = (_HopperKernel if is_hopper else _GemmKernel)(buffer, inputs, variants, gpu)
        return kernel, kernel.render_gemm

    layout = ir.FixedLayout(a.get_device(), dtype, [a.get_size()[0], b.get_size()[0]])
    return ir.TensorBox.create((HopperBuffer if is_hopper else GemmBuffer)(layout, inputs, make_kernel))
