"""Turns a device function with a `store` callback into an Inductor template.

The generated module imports the function, so eager and compiled run one source. Inductor fills `store` with the fused
epilogue.
"""

import re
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
from inductor_fp8.formats import FLOAT_DTYPES

from .epilogue import EpilogueOverrides, TemplateResult
from .sizes import in_integers, is_multiple

_SOURCE = """
# inductor_fp8 {fingerprint}
from inductor_fp8.kernels.intrinsics import tanh_without_branches
{imports}
{definition}
{body}
{callbacks}
"""
_CALLBACK = """

@triton.jit
def {name}({parameters}):
    {arguments} = output
    {indices} = {converted}
    {body}
"""


class CallbackKernel(TritonTemplateKernel):
    """Writes more than one element: Inductor drops the mask of a store to a constant address.

    A subclass gives `imports`, and a `body_source` that calls its device function.
    """

    overrides = EpilogueOverrides  # type: ignore[assignment]
    imports: str
    indices: tuple[str, ...] = ("rows", "cols")

    def __init__(
        self,
        result: ir.Buffer,
        inputs: Mapping[str, Any],
        programs: sympy.Expr,
        warps: int,
        overlaps: bool = False,
        copies: int = 1,
    ) -> None:
        """`overlaps` asks for programmatic dependent launch, and `copies` is the grid's second dim."""
        dtype = result.get_dtype()
        super().__init__(
            kernel_name=str(Placeholder.KERNEL_NAME),
            input_nodes=tuple(inputs.values()),
            output_node=result,
            defines="",
            num_stages=1,
            num_warps=warps,
            grid_fn=SymbolicGridFn(lambda meta: (in_integers(programs), copies, 1)),
            meta={"ACC_TYPE": triton_type(torch.float32 if dtype in FLOAT_DTYPES else dtype)},
            call_sizes=(),
            triton_meta={"launch_pdl": overlaps},
        )
        fused: list[Any] = list(V.graph.scheduler.name_to_fused_node[result.get_operation_name()].get_nodes())
        self.inputs, self.epilogue = inputs, fused[1:]
        # Inductor would only look at the result's size, and not at the storage behind the views that are read.
        self._index_dtype = SIMDKernelFeatures(fused, self.largest_index()).select_index_dtype()

    def index_sizes(self) -> Sequence[sympy.Expr]:
        return self.output_node.get_size()

    def largest_index(self) -> sympy.Expr:
        return self.output_node.get_numel()

    def body_source(self) -> str:
        raise NotImplementedError

    def print(self, *sizes: Any) -> str:
        on_host = V.graph.sizevars.lookup_precomputed_size  # for a size that an interpolation scaled by a float
        exact = (on_host(size) if size.has(sympy.Float) else size for size in map(in_integers, sizes))
        return ", ".join(texpr(self.rename_indexing(size)) for size in exact)

    def output_arguments(self) -> str:
        """The device function's `output` and `store`."""
        return f"({self.gen_argdefs()},), {self.kernel_name}_store"

    def get_index_dtype_as_torch_dtype(self) -> torch.dtype:
        return self._index_dtype

    def positions_in(self, index: sympy.Expr) -> set[str]:
        """The names of the symbols that are not sizes."""
        return {symbol.name for symbol in index.free_symbols - V.graph.sizevars.free_symbols()}

    def shape_of(self, tile: str) -> Any:
        return tuple(f"{tile}.shape[{dim}]" for dim in range(len(self.indices)))

    def flat_index_source(self) -> str:
        strides = ir.FlexibleLayout.contiguous_strides(self.index_sizes())
        terms = (f"{name} * ({self.print(stride)})" for name, stride in zip(self.indices, strides, strict=True))
        return f"xindex = {' + '.join(terms)}"

    def callback_source(self, name: str, body: str, before: str = "", after: str = "") -> str:
        """A function of the indices, `mask` and `output`, with further parameters `before` and `after` those."""
        # Told that an index is 0, Triton does not need its stride to be a multiple of the vector width.
        converted = (
            f"({index}{' * 0' * (size == 1)}).to({self.index_dtype})"
            for index, size in zip(self.indices, self.index_sizes(), strict=True)
        )
        return _CALLBACK.format(
            name=f"{self.kernel_name}_{name}",
            parameters=", ".join(filter(None, (before, *self.indices, "mask", "output", after))),
            arguments=f"({self.gen_argdefs()},)",
            indices=", ".join(self.indices),
            converted=", ".join(converted),
            body=body,
        )

    def callbacks_source(self) -> str:
        return self.store_source()

    def store_source(self, policy: str = "", value: str = "result") -> str:
        """`policy` declares a last parameter POLICY, the stores' eviction policy. `value` is what is stored."""
        store = self.store_output(list(self.indices), "value", "mask", val_shape=self.shape_of("value"))
        # Inductor asks the L2 to keep whatever a template's epilogue loads, but a residual is read only once.
        write_store = self.render_hooks[store]
        ending = ", mask, eviction_policy=POLICY)" if policy else ", mask)"
        self.render_hooks[store] = lambda: re.sub(
            r"(?m)(tl\.store\(.*), mask\)$", rf"\1{ending}", write_store().replace("'evict_last'", "'evict_first'")
        )
        return self.callback_source(
            "store", f"value = {value}.to({self.meta['ACC_TYPE']})\n    {store}", "result", policy
        )

    def render_source(self) -> PartialRender:
        definition, callbacks = self.def_kernel(*self.inputs), self.callbacks_source()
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
            callbacks=callbacks,
        )
        return PartialRender(source, self.render_hooks)


def emit(
    make_kernel: Callable[[ir.Buffer], CallbackKernel],
    inputs: Mapping[str, Any],
    size: Sequence[sympy.Expr],
    dtype: torch.dtype,
    kind: type[TemplateResult] = TemplateResult,
    inlined: Sequence[Any] = (),
    also_written: Sequence[Any] = (),
) -> Any:
    """Add a kernel to the graph, and return its contiguous result. `inlined` are operands that it computes itself."""

    def make_renderer(result: ir.Buffer, hint_override: int | None = None) -> tuple[Any, Any]:
        kernel = make_kernel(result)
        return kernel, kernel.render_source

    nodes, renderer = list(inputs.values()), cast(Any, make_renderer)
    layout = ir.FixedLayout([*inlined, *nodes][0].get_device(), dtype, [*map(in_integers, size)])
    result = kind(layout, nodes, renderer, mutated_inputs=also_written or None)
    # So that the graph keeps, and passes in, the sizes and scalars that only they use.
    result.subgraph_inps = [symbol for x in inlined for symbol in sorted(x.get_free_symbol_uses(), key=str)]
    return ir.TensorBox.create(result)


def _lies_unaligned(buffer: Any) -> bool:
    """Inductor computes the parts of a concatenation in place, and their layouts do not show where."""
    if not isinstance(layout := getattr(buffer, "layout", None), ir.NonOwningLayout):
        return False
    start = layout.view.get_layout().offset * layout.dtype.itemsize
    return not is_multiple(start, 16) or _lies_unaligned(V.graph.try_get_buffer(layout.view.get_name()))


def in_memory(x: Any, size: Sequence[sympy.Expr] | None = None) -> Any:
    """`x`, seen as `size`, as a buffer with settled strides: contiguous, if they were still free."""
    x = ir.ExternKernel.realize_input(x if size is None else lowering.view(x, size))
    if isinstance(x.get_layout(), ir.FlexibleLayout):
        ir.as_storage_and_layout(x, freeze=True, want_contiguous=True)
    if _lies_unaligned(V.graph.try_get_buffer(x.get_name())):
        V.graph.unaligned_buffers.add(x.get_name())
    return x


def call_eager(operator: Any, *arguments: Any) -> Any:
    return lowering.fallback_handler(operator, add_to_fallback_set=False)(*arguments)
