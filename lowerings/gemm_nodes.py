"""Reads the products in a graph as `Gemm`s."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from inductor_fp8.device import gpu_of
from inductor_fp8.kernels.gemm_config import Problem
from inductor_fp8.layout import Block, matrix_shape, scale_kind
from inductor_fp8.ops import linear, scaled_mm

from . import compat
from .gemm_launch import Gemm, Layer, Scale
from .nodes import arguments, value


def scale_of(node: Any, block: Block) -> Scale:
    return Scale("none") if node is None else Scale(str(scale_kind(value(node), block)), node, block[0])


def read(node: Node) -> Gemm | None:
    """If `node` calls one of our operators, and a template can compute it."""
    if node.target is scaled_mm.operator:
        x, weight, scale, weight_scale, bias, block, weight_block, dtype = arguments(node)
    elif node.target is linear.operator and arguments(node)[-1]:
        x, weight, weight_scale, bias, weight_block, block, scale, *_ = arguments(node)
        dtype = value(x).dtype
    else:
        return None
    gpu, operands = gpu_of(value(x).device), map(value, (x, weight, scale, weight_scale))
    if not (gpu and gpu.has_fp8 and scaled_mm.has_kernel(*operands, block, weight_block)):  # type: ignore[call-arg]
        return None
    return Gemm(x, scale_of(scale, block), [Layer(weight, scale_of(weight_scale, weight_block), bias)], dtype)


def problem_of(gemm: Gemm) -> Problem:
    """At the sizes first seen, and with operands that are aligned if their sizes allow it."""
    x, weight = value(gemm.x), value(gemm.layers[0].weight)
    (m, k), n = matrix_shape(x.shape), sum(gemm.columns(lambda weight: value(weight).shape)[-1])
    size = [*map(compat.hint_of, (m, n, k))]
    return gemm.problem(size, (x.dtype, weight.dtype), size[2] % 16 == 0, all(isinstance(x, int) for x in (m, n, k)))


def substitute(gemm: Gemm, nodes: Sequence[Any], lowered: Sequence[Any]) -> Gemm:
    table = {node: x for node, x in zip(nodes, lowered, strict=True) if isinstance(node, Node)}
    return map_arg(gemm, table.__getitem__)
