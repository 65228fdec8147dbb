"""The softmax kernel as an Inductor template."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import sympy_product, triton_type

from inductor_fp8.kernels import softmax_plan

from . import sizes
from .prologue import PrologueKernel
from .template import emit, in_memory


class Job(NamedTuple):
    """What all launches for one softmax share."""

    operands: Sequence[Any]
    """Pinned, and [outer, reduced, inner]."""
    is_log: bool
    dtype: torch.dtype
    config: softmax_plan.Config


class _SoftmaxKernel(PrologueKernel):
    imports = "from inductor_fp8.kernels.softmax_slices import softmax_slices"
    indices = ("outer", "reduced", "inner")

    def __init__(self, result: ir.Buffer, inputs: Mapping[str, Any], job: Job, launch: softmax_plan.Arguments) -> None:
        self.operands, self.compute_dtype = job.operands, torch.promote_types(job.dtype, torch.float32)
        self._math, self._launch = (job.is_log, job.dtype.itemsize > 2), launch
        outers, _, inners = self.index_sizes()
        super().__init__(result, inputs, job.config.programs(outers, inners), job.config.warps, launch.overlaps)
        # Contracted with a prologue's last product, x - peak would not be 0 at the peak, and for a large x far from it.
        self.triton_meta = {"enable_fp_fusion": False, "launch_pdl": launch.overlaps}

    def index_sizes(self) -> Sequence[sympy.Expr]:
        return self.operands[0].get_size()

    def largest_index(self) -> sympy.Expr:
        return sympy_product(self.index_sizes()) + (1 << 20)  # the last tiles overhang

    def get_index_dtype_as_torch_dtype(self) -> torch.dtype:
        # Constant strides fold into an access only in 64 bits, which can halve the registers. But divisions cost
        # more there, and an epilogue with several dims needs them.
        is_static = sizes.are_static(*self.index_sizes()[1:])
        is_flat = all(len(node.get_ranges()[0]) <= 1 for node in self.epilogue)
        if is_static and is_flat and self._launch.phase in ("whole", "peers"):
            return torch.int64
        return super().get_index_dtype_as_torch_dtype()

    def load(self, name: str, index: sympy.Expr) -> Any:
        """Inductor would spread an operand that is constant along a tile's rows over the whole tile. Triton would give
        that load a layout of its own, and move the other operands to it through shared memory."""
        outers, length, inners = self.index_sizes()
        positions = self.positions_in(index)
        if self._load_mask or not positions <= ({"outer"} if inners == 1 else {"outer", "reduced"}):
            return super().load(name, index)
        mask, along = f"(outer < {self.print(outers)})", "1"
        if "reduced" in positions:
            mask, along = f"({mask} & (reduced < {self.print(length)}))", "reduced.shape[1]"
        shape = ("outer.shape[0]", along, "outer.shape[2]")
        with mock.patch.multiple(self, template_mask=mask, template_out_shape=shape):
            value = super().load(name, index)
        value.shape = self.template_out_shape  # it broadcasts to that
        return value

    def callbacks_source(self) -> str:
        if self._launch.phase == "summarise":
            return self.load_source()
        return self.load_source() + self.store_source("POLICY: tl.constexpr")

    def body_source(self) -> str:
        if self._launch.phase == "summarise":
            output, partials = f"({self.gen_argdefs()},), None", self.args.output(self.output_node.get_name())
        else:
            output, partials = self.output_arguments(), "PARTIALS" if "PARTIALS" in self.inputs else "None"
        math = f"{self._math}, {triton_type(self.compute_dtype)}, {self.index_dtype}"
        arguments = f"{output}, {self.kernel_name}_load, {partials}, {math}, {', '.join(map(repr, self._launch))}"
        return f"softmax_slices(({self.print(*self.index_sizes())}), {arguments})"


def emit_softmax(job: Job, buffers: Sequence[Any], launches: Sequence[softmax_plan.Arguments]) -> Any:
    """Add the launches to the graph, and return the contiguous result. `buffers` are what the operands read."""
    inputs = {f"SOURCE_{index}": buffer for index, buffer in enumerate(buffers)}
    shape, device = job.operands[0].get_size(), job.operands[0].get_device()

    def launch(arguments: softmax_plan.Arguments, size: Sequence[Any], dtype: torch.dtype) -> Any:
        given = dict(inputs)
        return emit(
            lambda result: _SoftmaxKernel(result, given, job, arguments), given, size, dtype, inlined=job.operands
        )

    words = [sizes.in_integers(job.config.partial_words(shape[0], shape[2]))]
    word_dtype = softmax_plan.word_dtype(job.dtype)
    if job.config.phase == "split":
        inputs["PARTIALS"] = in_memory(launch(launches[0], words, word_dtype))
    elif job.config.phase == "peers":
        from inductor_fp8.kernels.peers import EMPTY  # imports Triton

        inputs["PARTIALS"] = in_memory(lowering.full(words, EMPTY, dtype=word_dtype, device=device))
    return launch(launches[-1], shape, job.dtype)
