"""Replaces `torch._scaled_mm` and `F.scaled_mm` in compiled graphs, where ours was timed faster."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from inductor_fp8 import config
from inductor_fp8.device import Gpu, gpu_of
from inductor_fp8.formats import FLOAT_DTYPES, FP8_DTYPES
from inductor_fp8.kernels.gemm_cost import is_one_crowded_wave
from inductor_fp8.kernels.gemm_plan import FEW_ROWS
from inductor_fp8.layout import ceil_div, is_single
from inductor_fp8.ops import scaled_mm

from . import compat
from .decisions import accepts

aten = torch.ops.aten


class _Call(NamedTuple):
    """The arguments that matter, as nodes."""

    a: Node
    b_transposed: Node
    scale_a: Node
    scale_b: Node
    bias: Node | None
    fast_accumulation: bool


def is_faster(m: int, n: int, k: int, per_tensor: bool, fast_accumulation: bool, gpu: Gpu) -> bool:
    """Whether we beat torch at this size on an H100. `docs/performance.md` has the timings."""
    has_whole_lines = k % 128 == 0  # otherwise loads straddle cache lines, which torch's multicast suffers less from
    if not per_tensor and not fast_accumulation:
        is_crowded = k > 2048 and is_one_crowded_wave(m, n, gpu)  # which multicast relieves too
        is_one_wave = gpu.multiprocessors // 4 < ceil_div(m, 128) * ceil_div(n, 128) <= gpu.multiprocessors
        is_ragged = k > 1024 and is_one_wave and (m % 128 != 0 or n % 128 != 0)  # its programs drift apart
        return m <= FEW_ROWS or ((has_whole_lines or m >= 2048) and not is_crowded and not is_ragged)
    # Per-tensor scales go to cuBLASLt, which has more tile shapes than we do.
    if m <= (32 if per_tensor else FEW_ROWS):
        return has_whole_lines or k <= 4096
    return not per_tensor and has_whole_lines and k <= 1024


def _read_v1(
    self: Node,
    mat2: Node,
    scale_a: Node,
    scale_b: Node,
    bias: Node | None = None,
    scale_result: Node | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> _Call | None:
    return None if scale_result else _Call(self, mat2, scale_a, scale_b, bias, use_fast_accum)


def _read_call(node: Any) -> _Call | None:
    if node.target is aten._scaled_mm.default:
        return _read_v1(*node.args, **node.kwargs)
    arguments = compat.as_v1_arguments(*node.args, **node.kwargs)
    return _read_v1(*arguments) if arguments else None


def _has_shape(x: Tensor, *shape: int) -> bool:
    return x.dim() == len(shape) and all(statically_known_true(p == q) for p, q in zip(x.shape, shape, strict=True))


def _rows_to_expect(m: Any) -> int:
    """A dynamic size is judged by the most rows that the graph will serve."""
    if isinstance(m, int):
        return m
    return FEW_ROWS if not free_unbacked_symbols(m) and compat.hint_of(m) <= FEW_ROWS else 1 << 30


def _why_not(node: Node) -> str | None:
    if (call := _read_call(node)) is None:
        return "its scales are not per row or per tensor"
    if inductor_config._micro_pipeline_tp:  # which looks for torch's own operator later
        return "asynchronous tensor parallelism is on"
    a, b, scale_a, scale_b = (node.meta["val"] for node in call[:4])
    bias = None if call.bias is None else call.bias.meta["val"]
    (m, k), n, gpu = a.shape, b.shape[1], gpu_of(a.device)
    per_tensor = is_single(scale_a) and is_single(scale_b)
    if gpu is None or not gpu.has_fp8:
        return "this device has no kernel"
    if not (
        {a.dtype, b.dtype} <= set(FP8_DTYPES)
        and scale_a.dtype == scale_b.dtype == torch.float32
        and node.meta["val"].dtype in FLOAT_DTYPES
        and (per_tensor or (_has_shape(scale_a, m, 1) and _has_shape(scale_b, 1, n)))
        and (bias is None or (bias.dtype in FLOAT_DTYPES and _has_shape(bias, n)))
        and all(x is None or x.device == a.device for x in (b, scale_a, scale_b, bias))
    ):
        return "its dtypes or scales are not supported"
    if config.takeover_everywhere:
        return None
    from inductor_fp8.kernels.trust import tuned_kernels_work  # imports Triton

    if not gpu.is_hopper or free_unbacked_symbols((a, b)):
        return "it has not been timed on this GPU, or for sizes that depend on data"
    if not is_faster(_rows_to_expect(m), compat.hint_of(n), compat.hint_of(k), per_tensor, call.fast_accumulation, gpu):
        return "torch is faster at this size"
    return None if tuned_kernels_work(a.device) else "the tuned kernel could not be verified"


def _should_take_over(match: Match) -> bool:
    return accepts("_scaled_mm", match.output_node(), _why_not)


def _take_over(match: Match, *args: Any, **kwargs: Any) -> None:
    call = _read_call(match.output_node())
    assert call is not None
    out_dtype = match.output_node().meta["val"].dtype

    def ours(a: Tensor, b_transposed: Tensor, scale_a: Tensor, scale_b: Tensor, *bias: Tensor) -> Tensor:
        scales = scale_a.reshape(-1, 1), scale_b.reshape(-1, 1)
        return scaled_mm.operator(a, b_transposed.T, *scales, *bias, out_dtype=out_dtype)

    match.replace_by_example(ours, [node for node in call[:5] if node is not None])


def install() -> None:
    for operator in (aten._scaled_mm.default, aten._scaled_mm_v2.default):
        register_graph_pattern(CallFunctionVarArgs(operator), _should_take_over, pass_dict=pass_patterns[0])(_take_over)
