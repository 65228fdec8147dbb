"""The GEMM kernels as Inductor templates."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.codegen.common import ArgName, TMADescriptorArg
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from inductor_fp8 import notes
from inductor_fp8.device import Gpu
from inductor_fp8.formats import cap_for_kernel
from inductor_fp8.kernels import gemm_config
from inductor_fp8.kernels.gemm_config import FewRows, Hopper, Portable, Problem, Variants
from inductor_fp8.layout import ceil_div

from . import compat, cpp_launch, prologue
from .epilogue import FewRowsResult, GemmResult, HopperResult, SharesResult, calls_functions, is_heavy
from .gemm_launch import Gemm, Scale
from .nodes import has_tag
from .sizes import in_integers
from .template import CallbackKernel, emit

PRODUCT = "product_"
"""With a layer's number: the name by which a chain loads that layer's product."""

_FAMILIES = {FewRows: "few_rows", Hopper: "hopper", Portable: "portable"}
_IMPORTS = """
from inductor_fp8.kernels.gemm_{0} import {0}_gemm
from inductor_fp8.kernels.intrinsics import prefetch_to_l2, round_to
from inductor_fp8.kernels.quantize_math import quantize_groups"""


class Job(NamedTuple):
    gemm: Gemm
    """With matrices and vectors that are in memory."""
    columns: Sequence[tuple[sympy.Expr, sympy.Expr]]
    chain: Any
    """The result of the steps, [M, N], if they or a quantizer follow."""
    problem: Problem
    variants: Variants
    gpu: Gpu
    names: Sequence[str]

    @property
    def splits(self) -> int:
        return self.variants[-1][1].splits

    @property
    def size(self) -> tuple[sympy.Expr, sympy.Expr]:
        return self.gemm.x.get_size()[0], sum(self.columns[-1])

    @property
    def product_dtype(self) -> torch.dtype:
        return self.gemm.dtype if self.splits == 1 else torch.float32

    def inputs(self) -> dict[str, Any]:
        named = {"A": self.gemm.x, "SCALE_A": self.gemm.scale.values}
        for number, (weight, scale, bias) in enumerate(self.gemm.layers):
            named |= {f"B{number}": weight, f"SCALE_B{number}": scale.values, f"BIAS{number}": bias}
        others = prologue.buffers_read(self.chain).values() if self.chain else ()
        named |= {f"OPERAND{number}": buffer for number, buffer in enumerate(others)}
        return {name: node for name, node in named.items() if node is not None}


def _as_tuple(*parts: Any) -> str:
    return f"({', '.join(map(str, parts))},)"


class _GemmKernel(CallbackKernel):
    """The parts that are the same for all three kernels."""

    def __init__(self, result: ir.Buffer, inputs: Mapping[str, Any], job: Job) -> None:
        (m, n), config = map(in_integers, job.size), job.variants[-1][1]
        programs = sympy.Max(*(config.programs(m if most is None else most, n) for most, config in job.variants))
        if isinstance(config, Hopper):
            programs = sympy.Min(programs, job.gpu.multiprocessors // job.splits)
        super().__init__(result, inputs, programs, config.warps, not isinstance(config, Portable), job.splits)
        self._job, self._variants, self._family = job, job.variants, _FAMILIES[type(config)]
        self.imports = _IMPORTS.format(self._family)
        self._prefetches: list[str] = []
        notes.add(notes.Note(job.names, self._family.replace("_", " "), self._fused_work()))

    def _fused_work(self) -> list[str]:
        gemm = self._job.gemm
        origins = sorted(origin for node in self.epilogue for origin in node.node.get_origins())
        calls = [call for call in (*gemm.steps, *origins) if has_tag(call, torch.Tag.pointwise)]
        names = [call.target.overloadpacket.__name__ for call in calls]
        names = [name for name in names if name not in ("convert_element_type", "round_to")]
        return ["quantize input"] * gemm.scale.kind.startswith("own") + names + ["quantize"] * bool(gemm.quantizer)

    def load(self, name: str, index: sympy.Expr) -> Any:
        if name.startswith(PRODUCT):
            value = f"result[{name.removeprefix(PRODUCT)}].to(tl.float32)"
            return self.cse.generate(self.loads, value, dtype=torch.float32, shape=self.template_out_shape)
        if self.positions_in(index) in ({"xindex"}, {"rows", "cols"}):
            self._prefetches.append(f"prefetch_to_l2({self.args.input(name)} + ({self.print(index)}), mask)")
        return super().load(name, index)

    def _chain_source(self) -> str:
        lines, (value,) = prologue.inline(self, [self._job.chain])
        value = f"round_to({value}.to(tl.float32), {triton_type(self._job.chain.get_dtype())})"
        if quantizer := self._job.gemm.quantizer:
            value = value if self.index_sizes()[1] % 128 == 0 else f"tl.where(mask, {value}, 0)"
            pointer = self.args.input(self.inputs["SCALE_OUT"].get_name())
            scales = f"{pointer} + rows * ({self.print(ceil_div(self.index_sizes()[1], 128))})"
            recipe = f"{cap_for_kernel(quantizer.cap)}, {triton_type(quantizer.dtype)}"
            value = f"quantize_groups({value}, cols, mask, {scales}, {recipe})"
        body = textwrap.indent(f"{lines}return {value}".replace("'evict_last'", "'evict_first'"), "    ").strip()
        return self.callback_source("chain", body, "result")

    def callbacks_source(self) -> str:
        """`prefetch` gets the addresses that the epilogue will load."""
        xindex = self.flat_index_source()
        lines = self._register_hook("<PREFETCH>", lambda: "\n    ".join([xindex, *dict.fromkeys(self._prefetches)]))
        chain, value = "", "result[0]"
        if self._job.chain:
            chain, value = self._chain_source(), f"{self.kernel_name}_chain(result, rows, cols, mask, output)"
        return chain + self.store_source(value=value) + self.callback_source("prefetch", lines)

    def _operands(self, config: Any) -> tuple[str, str]:
        weights = _as_tuple(*self._for_each_layer("B"))
        return tuple(  # type: ignore[return-value]
            _as_tuple(pointers, self.print(*self.inputs[name].get_stride()))
            for name, pointers in (("A", "A"), ("B0", weights))
        )

    def _for_each_layer(self, name: str) -> list[str]:
        return [f"{name}{number}" for number in range(len(self._job.gemm.layers))]

    def _size(self, size: sympy.Expr) -> str:
        return self.print(size)

    def _scaling(self, scale: Scale, names: Sequence[str]) -> str:
        if scale.values is None:
            return _as_tuple(repr(scale.kind), *[cap_for_kernel(scale.cap)] * scale.kind.startswith("own"))
        strides = scale.values.get_stride()
        if scale.kind == "group":
            return _as_tuple("'group'", self.print(*strides), scale.rows, _as_tuple(*names))
        return _as_tuple("'row'", 0 if scale.values.get_numel() == 1 else self.print(*strides), _as_tuple(*names))

    def _call(self, config: Any) -> str:
        gemm = self._job.gemm
        _, scale, bias = gemm.layers[0]
        columns = _as_tuple(*(_as_tuple(*map(self._size, column)) for column in self._job.columns))
        arguments = (
            *self._operands(config),
            _as_tuple(*map(self._size, (*self._job.size, gemm.x.get_size()[1])), columns),
            _as_tuple(
                self._scaling(gemm.scale, ["SCALE_A"]),
                self._scaling(scale, self._for_each_layer("SCALE_B")),
                self._scaling(Scale("none" if bias is None else "row", bias), self._for_each_layer("BIAS")),
            ),
            self.output_arguments(),
            f"{self.kernel_name}_prefetch",
            triton_type(self._job.product_dtype),
            *(f"{name}={value}" for name, value in gemm_config.kernel_constants(config).items()),
        )
        return f"{self._family}_gemm({', '.join(arguments)})"

    def body_source(self) -> str:
        *bounded, (_, last) = self._variants
        rows = self._size(self._job.size[0])
        branches = "el".join(f"if {rows} <= {most}:\n    {self._call(config)}\n" for most, config in bounded)
        return f"{branches}else:\n    {self._call(last)}" if bounded else self._call(last)


class _HopperKernel(_GemmKernel):
    """Adds what Inductor does not know: Gluon, and TMA descriptors as a template's arguments."""

    def __init__(self, result: ir.Buffer, inputs: Mapping[str, Any], job: Job) -> None:
        super().__init__(result, inputs, job)
        self.imports += "\nfrom inductor_fp8.lowerings.gluon_bridge import describe_on_device, gluon"
        bodies = [*(node._body for node in self.epilogue), *([prologue.trace(job.chain)] if job.chain else [])]
        storing = job.problem, is_heavy(self.epilogue), calls_functions(bodies), job.splits
        self._variants = [
            (most, gemm_config.hopper_config(config[0], config[1], *storing)) for most, config in job.variants
        ]
        # Descriptors from the host save 1.5 to 3 us, but only the wrapper's own call can build them.
        if V.graph.cpp_wrapper:
            can_describe = cpp_launch.IS_SUPPORTED and inductor_config.triton.autotune_at_compile_time
        else:  # Python's fails on an operand with no rows
            has_rows = not free_unbacked_symbols([*result.get_size(), *inputs["A"].get_size()])
            can_describe = has_rows and not V.graph.fx_wrapper and not inductor_config.triton.autotune_at_compile_time
        is_timed_apart = inductor_config.benchmark_fusion or inductor_config.benchmark_kernel
        self._has_host_descriptors = bool(can_describe) and not is_timed_apart
        self.triton_meta = {"launch_pdl": self._has_host_descriptors}  # those on the device are written too early
        self._descriptors: dict[str, tuple[Any, list[int]]] = {}
        self._tensor_arguments = self.args.python_argdefs
        self.args.python_argdefs = self._all_arguments  # type: ignore[method-assign]

    def _all_arguments(self) -> Any:
        definitions, call, signature, types = self._tensor_arguments()
        for name, (node, box) in self._descriptors.items():
            definitions.append(ArgName(name))
            in_cpp = V.graph.cpp_wrapper
            call.append(
                cpp_launch.describe(node, box) if in_cpp else f"describe_on_host({node.codegen_reference()}, {box})"
            )
            signature.append(TMADescriptorArg(name, "stable", box, node.get_dtype()))  # type: ignore[arg-type]
            types.append(node.get_dtype())
        return definitions, call, signature, types

    def _size(self, size: sympy.Expr) -> str:
        printed = self.print(size)
        return printed if printed.isdigit() else f"tl.cast({printed}, tl.int32)"

    def _describe(self, name: str, rows: int) -> str:
        node = self.inputs[name]
        if self._has_host_descriptors:
            self._descriptors[f"{name}_by_{rows}"] = node, [rows, 128]
            return f"{name}_by_{rows}"
        shape = ", ".join(map(self._size, node.get_size()))
        return f"describe_on_device({name}, {shape}, {self.print(node.get_stride()[0])}, {rows})"

    def _operands(self, config: Any) -> tuple[str, str]:
        weights = _as_tuple(*(self._describe(name, config.block_n) for name in self._for_each_layer("B")))
        return self._describe("A", gemm_config.input_box_rows(self._job.problem)), _as_tuple(weights)

    def jit_lines(self) -> str:
        return super().jit_lines().replace("@triton.jit", "@gluon.jit")

    def call_kernel(self, *args: Any, **kwargs: Any) -> None:
        if self._descriptors and not V.graph.cpp_wrapper:
            V.graph.wrapper_code.add_import_once("from inductor_fp8.kernels.descriptors import describe_on_host")
        elif V.graph.cpp_wrapper and not self._descriptors:
            compat.allocate_scratch_for_every_program(V.graph.wrapper_code)
        super().call_kernel(*args, **kwargs)


def emit_gemm(job: Job, scales: Any = None) -> Any:
    """Add a GEMM to the graph. Its quantizer writes `scales`. With splits of K, the result is their shares."""
    inputs, quantizer = job.inputs() | ({} if scales is None else {"SCALE_OUT": scales}), job.gemm.quantizer
    kind = {FewRows: FewRowsResult, Hopper: HopperResult, Portable: GemmResult}[type(job.variants[0][1])]
    kernel = _HopperKernel if kind is HopperResult else _GemmKernel
    result_type, size = kind if job.splits == 1 else SharesResult, (job.splits * job.size[0], job.size[1])
    dtype = quantizer.dtype if quantizer else job.chain.get_dtype() if job.chain else job.product_dtype
    written, inlined = ([x] * (x is not None) for x in (scales, job.chain))
    return emit(lambda result: kernel(result, inputs, job), inputs, size, dtype, result_type, inlined, written)
