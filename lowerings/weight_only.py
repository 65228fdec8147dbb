"""Recognises a product with a weight that is dequantized first: `x @ (w.to(dtype) * scale).T` and its variants."""

from typing import Any

import torch
from torch._inductor.fx_passes import pad_mm
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from inductor_fp8 import config
from inductor_fp8.device import gpu_of
from inductor_fp8.formats import FLOAT_DTYPES, FP8_DTYPES, SIXTEEN_BITS
from inductor_fp8.kernels.gemm_plan import FEW_ROWS, has_aligned_rows
from inductor_fp8.layout import scale_kind
from inductor_fp8.ops import dequantize

from . import compat
from .decisions import accepts
from .gemm_launch import Gemm, Layer, Scale
from .gemm_nodes import scale_of
from .nodes import CAST, arguments, value

aten = torch.ops.aten
_MOST_ROWS = 512  # with more, storing the weight once costs torch little


def _is_transpose(node: Any) -> bool:
    return node.target is aten.permute.default and [dim % 2 for dim in node.args[1]] == [1, 0]


def _source(node: Any, is_transposed: bool, dtype: torch.dtype) -> tuple[Any, bool]:
    """What `node` is a cast or a transpose of. Only a rounding to `dtype` or finer may be left out."""
    while isinstance(node, Node) and getattr(value(node), "dtype", None) in (dtype, torch.float32):
        if node.target is not CAST and not _is_transpose(node):
            break
        node, is_transposed = node.args[0], is_transposed ^ _is_transpose(node)
    return node, is_transposed


def _as_weight(node: Any, is_transposed: bool) -> Any:
    """The FP8 node [N, K] that `node` is or, if it is [K, N], transposes."""
    if not isinstance(node, Node) or getattr(value(node), "dtype", None) not in FP8_DTYPES or value(node).dim() != 2:
        return None
    return node if is_transposed else node.args[0] if _is_transpose(node) else None


def _as_scale(node: Any, rows: int, is_transposed: bool, device: torch.device) -> Scale | None:
    if not isinstance(node, Node) or not isinstance(scale := value(node), torch.Tensor) or free_symbols(scale):
        return None
    by_row = [(rows, 1)] if is_transposed else [(rows,), (1, rows)]
    fits = scale.dtype in FLOAT_DTYPES and scale.device == device and (scale.numel() == 1 or scale.shape in by_row)
    return Scale("row", node) if fits else None


def _layer(right: Node, bias: Any, dtype: torch.dtype) -> Layer | None:
    source, is_transposed = _source(right, False, dtype)
    if weight := _as_weight(source, is_transposed):
        return Layer(weight, Scale("none"), bias)
    if source.target is dequantize.operator and is_transposed and value(source).dtype in (dtype, torch.float32):
        weight, scales, block, _ = arguments(source)
        return Layer(weight, scale_of(scales, block), bias) if scale_kind(value(scales), block) else None
    if source.target is aten.mul.Tensor and value(source).dtype in (dtype, torch.float32):
        for values, factor in (source.args, source.args[::-1]):
            if (weight := _as_weight(*_source(values, is_transposed, dtype))) and not free_symbols(value(weight)):
                is_whole = value(weight).numel() == value(source).numel()
                scale = _as_scale(factor, len(value(weight)), is_transposed, value(weight).device)
                return Layer(weight, scale, bias) if scale and is_whole else None
    return None


def _why_not(x: Any, layer: Layer) -> str | None:
    from inductor_fp8.kernels.trust import tuned_kernels_work  # imports Triton

    gpu, weight, bias = gpu_of(x.device), value(layer.weight), value(layer.bias)
    if gpu is None or not gpu.has_fp8:
        return "this device has no kernel"
    if free_symbols(weight) or free_unbacked_symbols(x) or min(weight.shape) < 2 or compat.hint_of(x.shape[0]) == 0:
        return "its sizes are not supported"
    if bias is not None and (bias.dim() != 1 or free_symbols(bias) or len(bias) != len(weight)):
        return "its bias is no vector"
    if config.takeover_everywhere:
        return None
    if not gpu.is_hopper or not tuned_kernels_work(x.device):
        return "only the tuned kernel is faster"
    if x.stride(1) != 1 or not has_aligned_rows(
        weight.shape[1], weight.stride(0), weight.stride(1), weight.storage_offset()
    ):
        return "its rows are not aligned"
    most = _MOST_ROWS if isinstance(x.shape[0], int) and layer.scale.kind != "group" else FEW_ROWS
    return None if compat.hint_of(x.shape[0]) <= most else f"torch can be faster past {most} rows"


def read(node: Node) -> Gemm | None:
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    bias, x, right = (None, *node.args)[-3:]
    dtype = value(node).dtype
    if dtype not in SIXTEEN_BITS or not (layer := _layer(right, bias, dtype)):  # type: ignore[arg-type]
        return None
    is_ours = accepts("dequantize and matmul", node, lambda _: _why_not(value(x), layer))
    return Gemm(x, Scale("none"), [layer], dtype) if is_ours else None


def install() -> None:
    """Inductor would first pad some of these products, with copies that our kernel does not need."""
    stock = pad_mm.should_pad

    def should_pad(match: Any, *args: Any, **kwargs: Any) -> bool:
        return read(match.output_node()) is None and stock(match, *args, **kwargs)

    pad_mm.should_pad = should_pad  # type: ignore[assignment]
