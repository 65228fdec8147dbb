"""Turns a device function with a `store` callback into an Inductor template.

The generated module imports the function, so eager and compiled run one source. Inductor fills `store` with the fused
epilogue, and `prefetch` gets the addresses that the epilogue will load.
"""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.codegen.triton import texpr
from torch._inductor.select_algorithm import PartialRender, SymbolicGridFn, TritonTemplateKernel
from torch._inductor.utils import Placeholder, triton_type
from torch._inductor.virtualized import V

from inductor_fp8.fingerprint import source_fingerprint

from .epilogue import EpilogueOverrides, TemplateResult
from .sizes import in_integers

_SOURCE = """
# inductor_fp8 {fingerprint}
from inductor_fp8.kernels.intrinsics import prefetch_to_l2, tanh_without_branches
{imports}
{definition}
{body}


@triton.jit
def {name}_store(result, rows, cols, mask, output):
    {arguments} = output
    rows, cols = {rows}.to({index_type}), cols.to({index_type})
    value = result.to({value_type})
    {store}


@triton.jit
def {name}_prefetch(rows, cols, mask, output):
    {arguments} = output
    rows, cols = rows.to({index_type}), cols.to({index_type})
    {prefetch}
"""


class CallbackKernel(TritonTemplateKernel):
    """Writes a matrix of more than one element: Inductor drops the mask of a store to a constant address.

    A subclass gives `imports`, and a `body` that calls its device function.
    """

    overrides = EpilogueOverrides  # type: ignore[assignment]
    imports: str

    def __init__(
        self, result: ir.Buffer, inputs: Mapping[str, Any], programs: sympy.Expr, warps: int, overlaps: bool = False
    ) -> None:
        """`overlaps` asks for programmatic dependent launch."""
        is_float = result.get_dtype().is_floating_point
        super().__init__(
            kernel_name=str(Placeholder.KERNEL_NAME),
            input_nodes=tuple(inputs.values()),
            output_node=result,
            defines="",
            num_stages=1,
            num_warps=warps,
            grid_fn=SymbolicGridFn(lambda meta: (in_integers(programs), 1, 1)),
            meta={"ACC_TYPE": triton_type(torch.float32 if is_float else result.get_dtype())},
            call_sizes=(),
            triton_meta={"launch_pdl": overlaps},
        )
        fused: list[Any] = list(V.graph.scheduler.name_to_fused_node[result.get_operation_name()].get_nodes())
        self.inputs, self.epilogue = inputs, fused[1:]
        # Inductor would only look at the result's size, and not at the storage behind the views that are read.
        self._index_dtype = SIMDKernelFeatures(fused, result.get_numel()).select_index_dtype()
        self._prefetches: list[str] = []

    def body_source(self) -> str:
        raise NotImplementedError

    def print(self, *sizes: Any) -> str:
        return ", ".join(texpr(self.rename_indexing(in_integers(size))) for size in sizes)

    def output_arguments(self) -> str:
        """The device function's `output` and `store`."""
        return f"({self.gen_argdefs()}), {self.kernel_name}_store"

    def get_index_dtype_as_torch_dtype(self) -> torch.dtype:
        return self._index_dtype

    def load(self, name: str, index: sympy.Expr) -> Any:
        positions = {symbol.name for symbol in index.free_symbols - V.graph.sizevars.free_symbols()}
        if positions in ({"xindex"}, {"rows", "cols"}):
            self._prefetches.append(f"prefetch_to_l2({self.args.input(name)} + ({self.print(index)}), mask)")
        return super().load(name, index)

    def render_source(self) -> PartialRender:
        definition = self.def_kernel(*self.inputs)
        shape: Any = ("value.shape[0]", "value.shape[1]")
        store = self.store_output(["rows", "cols"], "value", "mask", val_shape=shape)
        xindex = f"xindex = rows * ({self.print(self.output_node.get_size()[1])}) + cols"
        # An input may be a view of a buffer as another dtype, and Inductor passes the buffer.
        casts = [
            f"{name} = {name}.to(tl.pointer_type({triton_type(node.get_dtype())}))\n"
            for name, node in self.inputs.items()
            if node.get_dtype() != V.graph.get_dtype(node.get_name())
        ]
        source = _SOURCE.format(
            fingerprint=source_fingerprint(),
            imports=self.imports,
            definition=definition,
            body=textwrap.indent("".join(casts) + self.body_source(), "    "),
            name=self.kernel_name,
            arguments=self.gen_argdefs(),
            # Told that there is one row, Triton does not need its length to be a multiple of the vector width.
            rows="(rows * 0)" if self.output_node.get_size()[0] == 1 else "rows",
            index_type=self.index_dtype,
            value_type=self.meta["ACC_TYPE"],
            store=store,
            prefetch=self._register_hook(
                "<PREFETCH>", lambda: "\n    ".join([xindex, *dict.fromkeys(self._prefetches)])
            ),
        )
        # Inductor asks the L2 to keep whatever a template's epilogue loads, but a residual is read only once.
        write_store = self.render_hooks[store]
        self.render_hooks[store] = lambda: write_store().replace("'evict_last'", "'evict_first'")
        return PartialRender(source, self.render_hooks)


def emit(
    make_kernel: Callable[[ir.Buffer], CallbackKernel],
    inputs: Mapping[str, Any],
    size: Sequence[sympy.Expr],
    dtype: torch.dtype,
    kind: type[TemplateResult] = TemplateResult,
) -> Any:
    """Add a kernel to the graph, and return its contiguous result."""

    def make_renderer(result: ir.Buffer, hint_override: int | None = None) -> tuple[Any, Any]:
        kernel = make_kernel(result)
        return kernel, kernel.render_source

    nodes, renderer = list(inputs.values()), cast(Any, make_renderer)
    return ir.TensorBox.create(
        kind(ir.FixedLayout(nodes[0].get_device(), dtype, [*map(in_integers, size)]), nodes, renderer)
    )


def in_memory(x: Any, size: Sequence[sympy.Expr] | None = None) -> Any:
    """`x`, seen as `size`, as a buffer with settled strides: contiguous, if they were still free."""
    x = ir.ExternKernel.realize_input(x if size is None else lowering.view(x, size))
    if isinstance(x.get_layout(), ir.FlexibleLayout):
        ir.as_storage_and_layout(x, freeze=True, want_contiguous=True)
    return x


def call_eager(operator: Any, *arguments: Any) -> Any:
    return lowering.fallback_handler(operator, add_to_fallback_set=False)(*arguments)
