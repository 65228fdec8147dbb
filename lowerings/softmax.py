"""The lowering of the softmax operators to a template, into which pointwise work fuses on both sides."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor, sympy_product
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_fp8 import config
from inductor_fp8.device import Gpu, gpu_of
from inductor_fp8.kernels import softmax_plan
from inductor_fp8.layout import common_unit, is_empty, memory_order, power_of_two
from inductor_fp8.ops import softmax
from inductor_fp8.ops.library import with_all_arguments

from . import decompositions, prologue, sizes
from .arithmetic import define_internal, round_to
from .softmax_template import Job, emit_softmax

MOST_READ_ACROSS = 256
"""Slices up to this long can be read along another dim than their own, from the L1, and so be transposed for free."""

_FEWEST_ELEMENTS = 1 << 16


def _order_of_dims(x: Any, dim: int, whole: Sequence[prologue.Read]) -> list[int]:
    """That of the first tensor that is read whole for `x`, unless the graph expects another that costs nothing."""
    expected = memory_order([*map(sizes.hint, convert_shape_to_inductor(V.graph.current_node.meta["val"].stride()))])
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
        fewest = min(gpu.multiprocessors // 2, plan.tiles(problem.outers, problem.inners))
        sizes.holds(sympy.Ge(plan.tiles(outers, inners), fewest))
    return plan


def _as_slices(x: Any, groups: Sequence[Sequence[int]]) -> Any:
    """`x` with each group of its dims merged into one. Unlike a view, this is sure not to store `x`."""
    size, load = x.get_size(), x.make_loader()

    def load_merged(merged: Sequence[sympy.Expr]) -> Any:
        index = {}
        for position, dims in zip(merged, groups, strict=True):
            for count, dim in enumerate(dims):
                step = sympy_product(size[later] for later in dims[count + 1 :])
                index[dim] = ModularIndexing(position, step, size[dim]) if count else FloorDiv(position, step)
        return load([index[dim] for dim in range(len(size))])

    shape = [sympy.sympify(sympy_product(size[dim] for dim in dims)) for dims in groups]
    return ir.Pointwise.create(device=x.get_device(), dtype=x.get_dtype(), inner_fn=load_merged, ranges=shape)


def _lower(sources: Sequence[Any], dim: int, is_log: bool, dtype: torch.dtype) -> Any:
    size, gpu = sources[0].get_size(), gpu_of(sources[0].get_device())
    assert gpu is not None
    dim %= len(size)
    sources, reads_of_each = zip(*map(prologue.pin, sources), strict=True)
    reads = [read for own in reversed(reads_of_each) for read in own]  # a gradient is laid out like y
    whole = [read for read in reads if sum(map(bool, read.strides)) == sum(extent != 1 for extent in size)]
    order = _order_of_dims(sources[-1], dim, whole)
    at = order.index(dim)
    operands = [_as_slices(x, (order[:at], [dim], order[at + 1 :])) for x in sources]

    shape = operands[0].get_size()
    outers, length, inners = map(sizes.hint, shape)
    itemsize = max([dtype.itemsize, *(read.buffer.get_dtype().itemsize for read in whole)])
    unit = _unit(shape[1] if shape[2] == 1 else shape[2])
    problem = softmax_plan.Problem(outers, length, inners, itemsize, len(sources), unit, sizes.are_static(*shape))
    job = Job(operands, is_log, dtype, _plan(problem, shape, gpu))
    buffers = {read.buffer.get_name(): read.buffer for read in reads}
    result = emit_softmax(job, list(buffers.values()), job.config.launches(problem, gpu))
    return lowering.permute(lowering.view(result, [size[dim] for dim in order]), [*map(order.index, range(len(size)))])


def is_left_to_inductor(x: Tensor, dim: int) -> bool:
    """Whether Inductor's own reductions are as fast as the template. Those fuse with more."""
    if gpu_of(x.device) is None or is_empty(x) or x.dim() == 0:
        return True
    length = x.shape[dim]
    if not isinstance(length, int):
        return False
    if length == 1 or config.takeover_everywhere:
        return length == 1
    is_row = statically_known_true(x.stride(dim) == 1)
    is_short_row = is_row and 16 <= length <= 1024 and length == power_of_two(length)
    is_small = isinstance(x.numel(), int) and x.numel() < _FEWEST_ELEMENTS
    # Inductor makes several kernels of a very short slice, and loops over a long one or splits it.
    is_one_pass = 8 <= length <= (1024 if is_row else 128)
    return is_short_row or (is_small and is_one_pass)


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
