"""The lowering of the softmax operators to a template, into which pointwise work fuses on both sides."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.utils import sympy_product, triton_type
from torch._inductor.virtualized import V

from inductor_fp8 import config
from inductor_fp8.device import Gpu, gpu_of
from inductor_fp8.kernels import softmax_plan
from inductor_fp8.layout import common_unit, is_empty, memory_order, power_of_two
from inductor_fp8.ops import softmax
from inductor_fp8.ops.library import with_all_arguments

from . import compat, decompositions, prologue, sizes
from .arithmetic import define_internal, round_to
from .template import emit, in_memory

MOST_READ_ACROSS = 256
"""Slices up to this long can be read along another dim than their own, from the L1, and so be transposed for free."""

_FEWEST_ELEMENTS = 1 << 16


class _SoftmaxKernel(prologue.PrologueKernel):
    imports = "from inductor_fp8.kernels.softmax_slices import softmax_slices"
    indices = ("outer", "reduced", "inner")

    def __init__(
        self,
        result: ir.Buffer,
        inputs: Mapping[str, Any],
        programs: Any,
        warps: int,
        operands: Sequence[Any],
        math: tuple[bool, bool],
        compute_dtype: torch.dtype,
        launch: softmax_plan.Arguments,
    ) -> None:
        self.operands, self._math, self._launch = operands, math, launch
        self.compute_dtype = compute_dtype
        super().__init__(result, inputs, programs, warps, overlaps=launch.overlaps)
        # Contracted with a prologue's last product, x - peak would not be 0 at the peak, and for a large x far from it.
        self.triton_meta = {"enable_fp_fusion": False, "launch_pdl": launch.overlaps}

    def index_sizes(self) -> Sequence[sympy.Expr]:
        return self.operands[0].get_size()

    def get_index_dtype_as_torch_dtype(self) -> torch.dtype:
        # Constant strides fold into an access only in 64 bits, which can halve the registers. But divisions cost
        # more there, and an epilogue with several dims needs them.
        is_static = all(size.is_number for size in self.index_sizes()[1:])
        is_flat = all(len(node.get_ranges()[0]) <= 1 for node in self.epilogue)
        return (
            torch.int64
            if is_static and is_flat and self._launch.phase in ("whole", "peers")
            else super().get_index_dtype_as_torch_dtype()
        )

    def largest_index(self) -> sympy.Expr:
        return sympy_product(self.index_sizes()) + (1 << 20)  # the last tiles overhang

    def load(self, name: str, index: sympy.Expr) -> Any:
        """Inductor would spread an operand that is constant along a tile's rows over the whole tile. Triton would give
        that load a layout of its own, and move the other operands to it through shared memory."""
        outers, length, inners = self.index_sizes()
        positions = {symbol.name for symbol in index.free_symbols - V.graph.sizevars.free_symbols()}
        if not positions <= {"outer"} | ({"reduced"} if inners != 1 else set()):
            return super().load(name, index)
        mask, along = f"(outer < {self.print(outers)})", "1"
        if "reduced" in positions:
            mask, along = f"({mask} & (reduced < {self.print(length)}))", "reduced.shape[1]"
        with mock.patch.multiple(
            self, template_mask=mask, template_out_shape=("outer.shape[0]", along, "outer.shape[2]")
        ):
            value = super().load(name, index)
        value.shape = self.template_out_shape  # it broadcasts to that
        return value

    def callbacks_source(self) -> str:
        return self.load_source() + (
            "" if self._launch.phase == "summarise" else self.store_source("POLICY: tl.constexpr")
        )

    def body_source(self) -> str:
        if self._launch.phase == "summarise":
            output, partials = f"({self.gen_argdefs()},), None", self.args.output(self.output_node.get_name())
        else:
            output, partials = self.output_arguments(), "PARTIALS" if "PARTIALS" in self.inputs else "None"
        math = f"{self._math}, {triton_type(self.compute_dtype)}, {self.index_dtype}"
        arguments = f"{output}, {self.kernel_name}_load, {partials}, {math}, {', '.join(map(repr, self._launch))}"
        return f"softmax_slices(({self.print(*self.index_sizes())}), {arguments})"


def _order_of_dims(x: Any, dim: int, whole: Sequence[prologue.Read]) -> list[int]:
    """That of the first tensor that is read whole for `x`, unless the graph expects another that costs nothing."""
    expected = memory_order([compat.hint_of(stride) for stride in V.graph.current_node.meta["val"].stride()])
    if not whole:
        return expected
    order, length = memory_order(whole[0].strides), sizes.hint(x.get_size()[dim])
    is_cheap = length <= MOST_READ_ACROSS and whole[0].strides[dim] == 1
    others = [[other for other in dims if other != dim and x.get_size()[other] != 1] for dims in (order, expected)]
    return expected if is_cheap and others[0] == others[1] else order


def _unit(extent: sympy.Expr) -> int:
    if extent.is_number:
        return common_unit(int(extent))
    # Inductor only tells Triton of multiples of 16. A size that is none needs no guard.
    return 8 if sizes.hint(extent) % 16 == 0 and sizes.is_multiple(extent, 16) else 1


def _plan(problem: softmax_plan.Problem, shape: Sequence[sympy.Expr], gpu: Gpu) -> softmax_plan.Config:
    outers, length, inners = shape
    if length.is_number:
        plan = softmax_plan.plan(problem, gpu)
    else:
        plan = softmax_plan.plan_dynamic(problem, gpu)
        for limit in softmax_plan.LENGTH_CLASSES:
            sizes.holds(sympy.Le(length, limit))  # so that the other side gets its own graph
    if plan.phase == "looped":  # which would leave the GPU idle if the slices became few
        sizes.holds(
            sympy.Ge(
                plan.tiles(outers, inners), min(gpu.multiprocessors // 2, plan.tiles(problem.outers, problem.inners))
            )
        )
    return plan


def _lower(sources: Sequence[Any], dim: int, is_log: bool, dtype: torch.dtype) -> Any:
    device, size = sources[0].get_device(), sources[0].get_size()
    gpu, dim = gpu_of(device), dim % len(size)
    assert gpu is not None
    sources, reads_of_each = zip(*map(prologue.pin, sources), strict=True)
    reads = [read for own in reversed(reads_of_each) for read in own]  # a gradient is laid out like y
    whole = [read for read in reads if sum(map(bool, read.strides)) == sum(extent != 1 for extent in size)]
    buffers = {read.buffer.get_name(): read.buffer for read in reads}
    inputs = {f"SOURCE_{index}": buffer for index, buffer in enumerate(buffers.values())}
    order = _order_of_dims(sources[-1], dim, whole)
    ordered, at = [size[dim] for dim in order], order.index(dim)
    shape = [sympy.sympify(sympy_product(part)) for part in (ordered[:at], [size[dim]], ordered[at + 1 :])]
    operands = [lowering.view(lowering.permute(x, order), shape) for x in sources]

    itemsize = max([dtype.itemsize, *(read.buffer.get_dtype().itemsize for read in whole)])
    unit = _unit(shape[1] if shape[2] == 1 else shape[2])
    outers, length, inners = map(sizes.hint, shape)
    problem = softmax_plan.Problem(outers, length, inners, itemsize, len(sources), unit)
    plan = _plan(problem, shape, gpu)
    shared: dict[str, Any] = {
        "programs": plan.programs(shape[0], shape[2]),
        "warps": plan.warps,
        "operands": operands,
        "math": (is_log, dtype.itemsize > 2),
        "compute_dtype": torch.promote_types(dtype, torch.float32),
    }

    def launch(arguments: softmax_plan.Arguments, size: Sequence[Any], dtype: torch.dtype) -> Any:
        given = dict(inputs)
        return emit(
            lambda result: _SoftmaxKernel(result, given, launch=arguments, **shared), given, size, dtype, device=device
        )

    *first, last = plan.launches(problem, gpu)
    words, word_dtype = [sizes.in_integers(plan.partial_words(shape[0], shape[2]))], softmax_plan.word_dtype(dtype)
    if first:
        inputs["PARTIALS"] = in_memory(launch(first[0], words, word_dtype))
    elif plan.phase == "peers":
        from inductor_fp8.kernels.peers import EMPTY  # imports Triton

        inputs["PARTIALS"] = in_memory(lowering.full(words, EMPTY, dtype=word_dtype, device=device))
    return lowering.permute(lowering.view(launch(last, shape, dtype), ordered), [*map(order.index, range(len(size)))])


def is_left_to_inductor(x: Tensor, dim: int) -> bool:
    """Whether Inductor's own reductions are as fast as the template. Those fuse with more."""
    if gpu_of(x.device) is None or is_empty(x) or x.dim() == 0:
        return True
    length = x.shape[dim]
    if not isinstance(length, int):
        return False
    if length == 1 or config.takeover_everywhere:
        return length == 1
    suits_inductor = length == power_of_two(length) or (length >= 256 and length % 8 == 0)
    is_short_row = compat.hint_of(x.stride(dim)) == 1 and 16 <= length <= 1024 and suits_inductor
    return is_short_row or (isinstance(x.numel(), int) and x.numel() < _FEWEST_ELEMENTS)


def _meaning(x: Tensor, dim: int, is_log: bool, dtype: torch.dtype) -> Tensor:
    return softmax.reference(x, dim, torch.promote_types(x.dtype, torch.float32), is_log=is_log).to(dtype)


fused_softmax = define_internal(
    "softmax(Tensor x, int dim, bool is_log, ScalarType dtype) -> Tensor",
    _meaning,
    lambda x, *arguments: _lower([x], *arguments),
)
"""Unlike the public operators, it rounds only its result to `dtype`."""


def _decompose(x: Tensor, dim: int, dtype: torch.dtype | None, *, is_log: bool) -> Tensor:
    dtype = dtype or x.dtype
    if x.dtype != dtype:
        x = x.double() if dtype == torch.float64 else round_to(x.float(), dtype)
    return (_meaning if is_left_to_inductor(x, dim) else fused_softmax)(x, dim, is_log, dtype)


def _decompose_gradient(grad: Tensor, y: Tensor, dim: int, *rest: Any) -> Any:
    return softmax.gradient_reference(grad, y, dim, *rest) if is_left_to_inductor(y, dim) else NotImplemented


def install() -> None:
    for is_log, operator in zip((False, True), softmax.operators, strict=True):
        decompositions.register(operator, with_all_arguments(operator, functools.partial(_decompose, is_log=is_log)))
    lowering.register_lowering(softmax.gradient, type_promotion_kind=None)(
        lambda grad, y, *arguments: _lower([grad, y], *arguments)
    )
    decompositions.register(softmax.gradient, _decompose_gradient)
