"""The pack and reorder kernels inside an AOTInductor package, which must run without the plugin.

Elsewhere these operators are called, and so are planned for each size that they meet.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch._inductor import ir, lowering
from torch._inductor.select_algorithm import PartialRender
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.value_ranges import bound_sympy

from inductor_fp8.device import Gpu, gpu_of
from inductor_fp8.export import REFERENCES
from inductor_fp8.layout import is_empty
from inductor_fp8.ops import pack, reorder, unpack
from inductor_fp8.ops.library import with_all_arguments
from inductor_fp8.packed_format import buckets_for_packing, hfp8

from . import decompositions, nodes, sizes
from .epilogue import OpaqueResult
from .template import CallbackKernel, call_eager, emit, in_memory

_RESULT = "RESULT"


def _expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, SymInt) else sympy.Integer(size)


def _most(size: Any) -> int:
    bound = bound_sympy(_expression(size), V.graph.sizevars.shape_env.var_to_range).upper
    return int(bound) if bound.is_Integer else 1 << 40


def _typical(size: Any) -> int:
    return sizes.hint(_expression(size))


class _Kernel(CallbackKernel):
    """Calls an eager kernel, which does its own storing."""

    def __init__(self, result: ir.Buffer, inputs: Mapping[str, Any], call: Any, tensors: Sequence[str | None]) -> None:
        super().__init__(result, inputs, _expression(call.programs), call.warps, call.overlaps)
        self._call, self._tensors = call, tensors
        self.imports = f"from {call.kernel.fn.__module__} import {call.kernel.fn.__name__}"

    def _source(self, argument: Any) -> str:
        argument = getattr(argument, "value", argument)  # of a constexpr
        if isinstance(argument, tuple):
            return f"({''.join(f'{self._source(part)}, ' for part in argument)})"
        if isinstance(argument, SymInt):
            return self.print(_expression(argument))
        return f"tl.{argument.codegen_name()}" if hasattr(argument, "codegen_name") else repr(argument)

    def callbacks_source(self) -> str:
        return ""

    def render_source(self) -> PartialRender:
        self._result = self.args.output(self.output_node.get_name())
        return super().render_source()

    def body_source(self) -> str:
        tensors = (self._result if name == _RESULT else str(name) for name in self._tensors)
        return f"{self._call.kernel.fn.__name__}({', '.join((*tensors, *map(self._source, self._call.arguments)))})"


def _emit(call: Any, tensors: Sequence[Any], shape: Sequence[Any], dtype: torch.dtype) -> Any:
    """`tensors` are the kernel's first arguments."""
    names = [x if x is None or x is _RESULT else f"INPUT{at}" for at, x in enumerate(tensors)]
    inputs = {name: in_memory(x) for name, x in zip(names, tensors, strict=True) if name not in (None, _RESULT)}
    size = [*map(_expression, shape)]
    return emit(lambda result: _Kernel(result, inputs, call, names), inputs, size, dtype, OpaqueResult)


def _contiguous(x: Any) -> Any:
    x = ir.ExternKernel.require_contiguous(in_memory(x))
    return ir.ExternKernel.copy_input(x) if x.get_name() in V.graph.unaligned_buffers else x


def _examples() -> tuple[Any, ...]:
    """The present node's arguments, with contiguous fake tensors."""
    values = torch.fx.node.map_arg(nodes.arguments(V.graph.current_node), nodes.value)
    return tree_map_only(Tensor, lambda x: x.new_empty(x.shape), values)


def _gpu(x: Tensor) -> Gpu:
    gpu = gpu_of(x.device)
    assert gpu is not None
    return gpu


def _lower_pack(x: Any, *_: Any) -> Any:
    from inductor_fp8.kernels.launch import Estimates  # imports Triton
    from inductor_fp8.kernels.pack import plan_calls
    from inductor_fp8.kernels.peers import EMPTY

    example, forward, *row_dim = _examples()
    buckets, x = buckets_for_packing(example.shape[-1], *row_dim or [None]), _contiguous(x)
    calls, words = plan_calls(example, hfp8(forward), buckets, _gpu(example), Estimates(_typical, _most))
    partials = None
    if len(calls) == 2:
        partials = _emit(calls[0], (x, _RESULT, _RESULT), [words], torch.int32)
    elif words is not None:
        partials = lowering.full([_expression(words)], EMPTY, dtype=torch.int32, device=example.device)
    return _emit(calls[-1], (x, _RESULT, partials), (*example.shape[:-1], buckets.row_bytes), torch.uint8)


def _lower_reorder(*arguments: Any) -> Any:
    from inductor_fp8.kernels.launch import Estimates  # imports Triton
    from inductor_fp8.kernels.reorder_plan import plan_call

    parse, pick = reorder.PARSERS[V.graph.current_node.target]
    example, offsets, plan = parse(*_examples())
    values, tables = tree_map_only(ir.TensorBox, _contiguous, pick(*arguments))
    aligned = _expression(0) == values.get_layout().offset
    call = plan_call(
        example, offsets, plan, _gpu(example), 0 if aligned else example.itemsize, Estimates(_typical, _most)
    )
    return _emit(call, (values, None, *tables, _RESULT), (plan.rows, *example.shape[1:]), example.dtype)


def _lower(operator: Any, lower: Callable[..., Any], *arguments: Any) -> Any:
    return lower(*arguments) if _is_packaging() else call_eager(operator, *arguments)


def _is_packaging() -> bool:
    return V.aot_compilation is True


def _decompose(operator: Any, otherwise: Callable[..., Any], *arguments: Any) -> Any:
    """To the reference, where there is no kernel to package."""
    if not _is_packaging():
        return otherwise(*arguments)
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    gpu, arguments = gpu_of(tensors[0].device), with_all_arguments(operator, lambda *x: x)(*arguments)
    if operator is reorder.indices_in_parts:
        return reorder.indices(arguments[0], torch.cat(arguments[1]), *arguments[2:])
    if operator is unpack.padded and arguments[3] is None:
        return operator(*arguments[:3], unpack.stored_width(arguments[0], arguments[2]), arguments[4])
    has_kernel = gpu and gpu.has_fp8 and not any(map(is_empty, tensors))
    return otherwise(*arguments) if has_kernel else REFERENCES[operator](*arguments)


def install() -> None:
    lowerings = dict.fromkeys((pack.rowwise, pack.padded), _lower_pack) | dict.fromkeys(reorder.PARSERS, _lower_reorder)
    for operator, lower in lowerings.items():
        lowering.register_lowering(operator, type_promotion_kind=None)(functools.partial(_lower, operator, lower))
    for operator in (*lowerings, reorder.indices_in_parts, unpack.rowwise, unpack.padded):
        otherwise = decompositions.registered(operator)
        decompositions.register(operator, functools.partial(_decompose, operator, otherwise))
