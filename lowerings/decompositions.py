"""The operators that Inductor compiles from their references, and so fuses with their neighbours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import decomposition, lowering
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, PatternMatcherPass, register_graph_pattern
from torch._library.utils import get_layout_constraint_tag
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_fp8.device import Gpu, gpu_of
from inductor_fp8.kernels import gemm_plan
from inductor_fp8.layout import Block, aligned_copy, matrix_shape
from inductor_fp8.ops import bias_add, linear, quantize, scaled_mm, unpack
from inductor_fp8.ops.library import with_all_arguments
from inductor_fp8.packed_format import buckets_for_unpacking, hfp8

from .arithmetic import cast_on_gpu, divide_exactly, round_to


def _inductor_has_fp8(device: torch.device) -> bool:
    """Elsewhere it cannot convert FP8, or we know no exact division, and the eager operator is called."""
    gpu = gpu_of(device)
    return device.type == "cpu" if gpu is None else gpu.has_fp8


def quantize_in_steps(x: Tensor, *recipe: Any) -> Any:
    on_gpu: dict[str, Any] = {"cast": cast_on_gpu} if x.is_cuda else {}
    return quantize.reference(round_to(x, x.dtype), *recipe, divide=divide_exactly, **on_gpu)


def _needs_copy(x: Tensor) -> bool:
    """Judged by K alone: a copy that only moved the data would be optimised away."""
    k, k_stride = x.shape[-1], x.stride(-1)
    return (isinstance(k, int) and k % 16 != 0) or not (isinstance(k_stride, int) and k_stride == 1)


def _is_worth_aligning(m: Any, n: Any, k: Any, gpu: Gpu) -> bool:
    """Dynamic rows count as many, and a dynamic weight is left as it is. Neither adds a guard."""
    rows = m if isinstance(m, int) else 1024
    return isinstance(n, int) and isinstance(k, int) and gemm_plan.is_worth_aligning(rows, n, k, gpu)


def _has_template(a: Tensor, b: Tensor, *scaling: Any) -> bool:
    # Inductor drops the mask of a store to a constant address, so a template cannot have a one-element result.
    return scaled_mm.has_kernel(a, b, *scaling) and not statically_known_true(
        matrix_shape(a.shape)[0] * b.shape[0] == 1
    )


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    block_a: Block,
    block_b: Block,
    out_dtype: torch.dtype,
) -> Any:
    scaling = (scale_a, scale_b, bias, block_a, block_b)
    gpu, m, (n, k) = gpu_of(a.device), matrix_shape(a.shape)[0], b.shape
    if not _has_template(a, b, scale_a, scale_b, block_a, block_b):
        if not _inductor_has_fp8(a.device):
            return NotImplemented
        return round_to(scaled_mm.reference(a, b, *scaling, torch.float32), out_dtype).to(out_dtype)
    if gpu and (_needs_copy(a) or _needs_copy(b)) and _is_worth_aligning(m, n, k, gpu):
        a, b = (aligned_copy(x) if _needs_copy(x) else x for x in (a, b))
        return scaled_mm.operator(a, b, *scaling, out_dtype)
    return NotImplemented  # `gemm` lowers it


def _linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, block: Block, *recipe: Any) -> Any:
    is_weight_only = recipe[-1]
    if not _inductor_has_fp8(x.device) or (is_weight_only and _has_template(x, weight, None, scale, block, block)):
        return NotImplemented
    return linear.reference(
        x, weight, scale, bias, block, *recipe, quantize=quantize.operator, multiply=scaled_mm.operator
    )


def _unpack_rowwise(packed: Tensor, forward: bool, out_dtype: torch.dtype) -> Any:
    """On the CPU only. On a GPU, the template reads each row's multiplier once, and not once for each value."""
    if gpu_of(packed.device) is not None or not packed.is_cpu:
        return NotImplemented
    return unpack.reference(packed, hfp8(forward), buckets_for_unpacking(packed.shape[-1], None), out_dtype)


def _call_unless_lowered(operator: Any) -> None:
    if operator not in lowering.lowerings:
        layout = lowering.tag_to_layout_constraint(get_layout_constraint_tag(operator, with_default=True))
        lowering.make_fallback(operator, layout_constraint=layout, warn=False)


def register_late(operator: Any, choose: Callable[[Node], Any], patterns: PatternMatcherPass) -> None:
    """Leave an operator on FP8 values whole until `patterns` run. `choose` gives each call's decomposition, or None."""
    _call_unless_lowered(operator)

    def can_decompose(match: Match) -> bool:
        return _inductor_has_fp8(match.args[0].meta["val"].device) and choose(match.output_node()) is not None

    @register_graph_pattern(CallFunctionVarArgs(operator), can_decompose, pass_dict=patterns)
    def replace(match: Match, *arguments: Any) -> None:
        nodes = [x for x in arguments if isinstance(x, Node)]
        decompose = with_all_arguments(operator, choose(match.output_node()))

        def on_tensors(*tensors: Tensor) -> Any:
            given = iter(tensors)
            return decompose(*(next(given) if isinstance(x, Node) else x for x in arguments))

        match.replace_by_example(on_tensors, nodes, run_functional_passes=False)


def registered(operator: Any) -> Callable[..., Any]:
    return decomposition.decompositions.get(operator, lambda *arguments: NotImplemented)


def register(operator: Any, decompose: Callable[..., Any]) -> None:
    """Where `decompose` returns NotImplemented, the operator is lowered or, if it has no lowering, called."""
    _call_unless_lowered(operator)  # Inductor refuses to do this itself once there is a decomposition
    decomposition.decompositions[operator] = decompose
    decomposition.fast_random_decomps.cache_clear()


def install() -> None:
    for operator, decompose in (
        (scaled_mm.operator, _scaled_mm),
        (linear.operator, _linear),
        (bias_add.operator, bias_add.reference),
        (unpack.rowwise, _unpack_rowwise),
    ):
        register(operator, with_all_arguments(operator, decompose))
