"""The GEMM kernels as Inductor templates."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.codegen.common import ArgName, TMADescriptorArg
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from inductor_fp8.device import Gpu
from inductor_fp8.kernels import gemm_plan
from inductor_fp8.kernels.gemm_plan import Config, FewRows, Hopper, Portable

from . import compat
from .epilogue import GemmResult, HopperResult, is_heavy
from .template import CallbackKernel, emit

Variants = Sequence[tuple[int | None, Config]]

_FAMILIES = {FewRows: "few_rows", Hopper: "hopper", Portable: "portable"}


class _GemmKernel(CallbackKernel):
    """The parts that are the same for all three kernels."""

    def __init__(self, result: ir.Buffer, inputs: Mapping[str, Any], variants: Variants, gpu: Gpu) -> None:
        (m, n), config = result.get_size(), variants[-1][1]
        programs = sympy.Max(*(config.programs(m if most is None else most, n) for most, config in variants))
        if isinstance(config, Hopper):
            programs = sympy.Min(programs, gpu.multiprocessors)
        super().__init__(result, inputs, programs, config.warps, overlaps=not isinstance(config, Portable))
        self._variants, self._family = variants, _FAMILIES[type(config)]
        self.imports = f"from inductor_fp8.kernels.gemm_{self._family} import {self._family}_gemm"
        self.imports += "\nfrom inductor_fp8.kernels.intrinsics import prefetch_to_l2"
        self._prefetches: list[str] = []

    def load(self, name: str, index: sympy.Expr) -> Any:
        if self.positions_in(index) in ({"xindex"}, {"rows", "cols"}):
            self._prefetches.append(f"prefetch_to_l2({self.args.input(name)} + ({self.print(index)}), mask)")
        return super().load(name, index)

    def callbacks_source(self) -> str:
        """`prefetch` gets the addresses that the epilogue will load."""
        xindex = self.flat_index_source()
        lines = self._register_hook("<PREFETCH>", lambda: "\n    ".join([xindex, *dict.fromkeys(self._prefetches)]))
        return super().callbacks_source() + self.callback_source("prefetch", lines)

    def _operand(self, name: str, config: Any) -> str:
        return f"({name}, {self.print(*self.inputs[name].get_stride())})"

    def _sizes(self) -> list[str]:
        return [self.print(size) for size in (*self.output_node.get_size(), self.inputs["A"].get_size()[1])]

    def _call(self, config: Any) -> str:
        vectors = [
            f"({name}, {0 if node.get_size()[0] == 1 else self.print(node.get_stride()[0])})"
            for name, node in list(self.inputs.items())[2:]
        ]
        arguments = (
            *(self._operand(name, config) for name in "AB"),
            f"({', '.join(self._sizes())})",
            f"({', '.join(vectors)})",
            self.output_arguments(),
            f"{self.kernel_name}_prefetch",
            triton_type(self.output_node.get_dtype()),
            *(f"{field.upper()}={value}" for field, value in config._asdict().items()),
        )
        return f"{self._family}_gemm({', '.join(arguments)})"

    def body_source(self) -> str:
        *bounded, (_, last) = self._variants
        rows = self._sizes()[0]
        branches = "el".join(f"if {rows} <= {most}:\n    {self._call(config)}\n" for most, config in bounded)
        return f"{branches}else:\n    {self._call(last)}" if bounded else self._call(last)


class _HopperKernel(_GemmKernel):
    """Adds what Inductor does not know: Gluon, and TMA descriptors as a template's arguments."""

    def __init__(self, result: ir.Buffer, inputs: Mapping[str, Any], variants: Variants, gpu: Gpu) -> None:
        super().__init__(result, inputs, variants, gpu)
        self.imports += "\nfrom inductor_fp8.lowerings.gluon_bridge import describe_on_device, gluon"
        storing = result.get_dtype(), is_heavy(self.epilogue)
        self._variants = [(most, gemm_plan.hopper_config(config[0], config[1], *storing)) for most, config in variants]
        # Descriptors from the host save 1.5 to 3 us, but only the Python wrapper's own call can build them, and only
        # for an operand that has rows.
        self._has_host_descriptors = not (
            V.graph.cpp_wrapper
            or V.graph.fx_wrapper
            or inductor_config.triton.autotune_at_compile_time
            or inductor_config.benchmark_fusion
            or inductor_config.benchmark_kernel
            or free_unbacked_symbols([*result.get_size(), *inputs["A"].get_size()])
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
        node, rows = self.inputs[name], 128 if name == "A" else config.block_n
        if self._has_host_descriptors:
            self._descriptors[f"{name}_by_{rows}"] = node, [rows, 128]
            return f"{name}_by_{rows}"
        m, n, k = self._sizes()
        return f"describe_on_device({name}, {m if name == 'A' else n}, {k}, {self.print(node.get_stride()[0])}, {rows})"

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
    inputs = dict(zip(("A", "B", "SCALE_A", "SCALE_B", "BIAS"), (a, b, *vectors), strict=False))
    kernel, kind = (_HopperKernel, HopperResult) if isinstance(variants[0][1], Hopper) else (_GemmKernel, GemmResult)
    size = a.get_size()[0], b.get_size()[0]
    return emit(lambda result: kernel(result, inputs, variants, gpu), inputs, size, dtype, kind)
