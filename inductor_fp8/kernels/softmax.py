"""The eager launch of the softmax kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device import Gpu
from ..layout import common_unit, fold, memory_order
from . import softmax_plan
from .indexing import index_dtype, offset_of
from .launch import Launch, allocator
from .peers import make_mailboxes
from .softmax_slices import softmax_slices


@triton.jit
def _offsets(outer: tl.tensor, reduced: tl.tensor, inner: tl.tensor, layout: tl.tuple, UNITS: tl.tuple) -> tl.tensor:
    outer_sizes, outer_strides, stride, inner_sizes, inner_strides = layout
    start = offset_of(outer, outer_sizes, outer_strides) * UNITS[0] + offset_of(inner, inner_sizes, inner_strides)
    return start + (reduced * stride * UNITS[1]).to(tl.int64)


@triton.jit
def _load(
    outer: tl.tensor, reduced: tl.tensor, inner: tl.tensor, mask: tl.tensor, tensors: tl.tuple, POLICY: tl.constexpr
) -> tl.tuple:
    sources, layouts, out = tensors[0], tensors[1], tensors[2]
    COMPUTE: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    first = tl.load(sources[0] + _offsets(outer, reduced, inner, layouts[0], tensors[3]), mask, eviction_policy=POLICY)
    if len(sources) == 1:  # torch's `dtype` argument rounds the input
        operands: tl.tuple = (first.to(out.dtype.element_ty).to(COMPUTE),)
    else:
        offsets = _offsets(outer, reduced, inner, layouts[1], tensors[3])
        operands = (first.to(COMPUTE), tl.load(sources[1] + offsets, mask, eviction_policy=POLICY).to(COMPUTE))
    return operands


@triton.jit
def _store(
    result: tl.tensor,
    outer: tl.tensor,
    reduced: tl.tensor,
    inner: tl.tensor,
    mask: tl.tensor,
    tensors: tl.tuple,
    POLICY: tl.constexpr,
) -> None:
    offsets = _offsets(outer, reduced, inner, tensors[1][-1], tensors[3])
    tl.store(tensors[2] + offsets, result, mask, eviction_policy=POLICY)


@triton.jit(do_not_specialize=["outers"])
def _softmax(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    outers: tl.tensor,
    length: tl.tensor,
    inners: tl.tensor,
    layouts: tl.tuple,
    UNITS: tl.tuple,
    MATH: tl.tuple,
    INDEX: tl.constexpr,
    config: tl.tuple,
) -> None:
    """UNITS are those of the outer strides, the reduced stride, `length` and `inners`."""
    softmax_slices(
        (outers, tl.cast(length, INDEX) * UNITS[2], tl.cast(inners, INDEX) * UNITS[3]),
        ((first,) if second is None else (first, second), layouts, out, UNITS),
        _store,
        _load,
        partials,
        MATH,
        tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32,
        INDEX,
        *config,
    )


def _constants(*values: Any) -> tuple[Any, ...]:
    return tuple(map(tl.constexpr, values))


class _Strides(NamedTuple):
    """How one tensor is walked as [outer, reduced, inner]. The sizes are those that `offset_of` takes."""

    outer_sizes: tuple[int, ...]
    outer: tuple[int, ...]
    reduced: int
    inner_sizes: tuple[int, ...]
    inner: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor, dim: int) -> "_Strides":
        outer_sizes, outer = fold(x.shape[:dim], x.stride()[:dim])
        inner_sizes, inner = fold(x.shape[dim + 1 :], x.stride()[dim + 1 :])
        return cls(outer_sizes[1:], outer, x.stride(dim) * (x.shape[dim] > 1), inner_sizes[1:], inner)

    def in_units(self, outer_unit: int, reduced_unit: int) -> tuple[Any, ...]:
        outer = tuple(step // outer_unit for step in self.outer)
        return tuple(self._replace(outer=outer, reduced=self.reduced // reduced_unit))


def prepare_softmax(
    sources: Sequence[Tensor], dim: int, dtype: torch.dtype, is_log: bool, gpu: Gpu
) -> Callable[..., Tensor]:
    """`sources` is `(x,)`, or `(grad, y)` for the gradient. The result is laid out like the last of them."""
    out, device = torch.empty_like(sources[-1], device="meta"), sources[0].device
    order = memory_order(out.stride())
    at = order.index(dim)
    tensors = [x.permute(order) for x in (*sources, out)]
    shape = tensors[0].shape
    outers, length, inners = shape[:at].numel(), shape[at], shape[at + 1 :].numel()

    strided = [_Strides.of(x, at) for x in tensors]
    outer_strides, strides = [step for each in strided for step in each.outer], [each.reduced for each in strided]
    unit = common_unit(*outer_strides, *((length,) if inners == 1 else (inners, *strides)))
    along, across = (unit, 1) if inners == 1 else (1, unit)
    layouts = tuple(each.in_units(unit, across) for each in strided)
    itemsize = max(dtype.itemsize, *(x.itemsize for x in sources))
    problem = softmax_plan.Problem(outers, length, inners, itemsize, len(sources), unit)
    config = softmax_plan.plan(problem, gpu)
    index = index_dtype(max(outers, inners, (length + config.reduced * config.steps) * max(1, *strides)))
    arguments = (
        *(outers, length // along, inners // across, layouts),
        *(_constants(unit, across, along, across), _constants(is_log, dtype.itemsize > 2), index),
    )
    launches = [
        Launch(
            _softmax,
            config.programs(outers, inners),
            (*arguments, _constants(*step)),
            device,
            num_warps=config.warps,
            launch_pdl=step.overlaps,
        )
        for step in config.launches(problem, gpu)
    ]
    new_out = allocator(out.shape, dtype, device, out.stride())
    words = config.partial_words(outers, inners), softmax_plan.word_dtype(dtype), device
    new_partials = (
        functools.partial(make_mailboxes, *words) if config.phase == "peers" else allocator(words[:1], *words[1:])
    )

    def run(first: Tensor, second: Tensor | None = None) -> Tensor:
        out, partials = new_out(), new_partials() if config.pieces > 1 else None
        for launch in launches:
            launch(first, second, out, partials)
        return out

    return run
