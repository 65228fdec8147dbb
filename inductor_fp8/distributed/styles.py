"""Lets `ColwiseParallel` and `RowwiseParallel` shard an FP8 layer's own bytes and scales.

By themselves, the first would cut the scales without regard to their blocks, and the second would shard `.weight`,
which is a dequantized copy.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel.style import ColwiseParallel, RowwiseParallel

from ..formats import FP8_DTYPES
from ..layout import is_single
from ..modules import Linear
from .blocks import ShardedBlocks
from .shards import reinterpret


@torch.no_grad()
def _shard_layer(layer: Linear, mesh: DeviceMesh, dim: int, source_rank: int | None) -> None:
    def place(name: str, placements: Sequence[Placement]) -> None:
        parameter = getattr(layer, name)
        values = parameter.view(torch.uint8) if parameter.dtype in FP8_DTYPES else parameter  # gloo moves no FP8
        sharded = reinterpret(distribute_tensor(values, mesh, placements, src_data_rank=source_rank), parameter.dtype)
        layer.register_parameter(name, nn.Parameter(sharded, parameter.requires_grad))

    blocks = ShardedBlocks(layer.fp8_weight.shape, layer.scheme.weight_block, mesh, [dim])
    place("fp8_weight", [Shard(dim)])
    place("weight_scale", [Replicate()] if is_single(layer.weight_scale) else blocks.scale_placements)
    if layer.bias is not None:
        place("bias", [Shard(0) if dim == 0 else Replicate()])


def _extend(style_class: Any, dim: int) -> None:
    shard_float_layer, apply = style_class._partition_linear_fn, style_class._apply

    @functools.wraps(shard_float_layer)
    def shard(style: Any, name: str, module: nn.Module, device_mesh: DeviceMesh) -> None:
        if isinstance(module, Linear):
            _shard_layer(module, device_mesh, dim, style.src_data_rank)
        else:
            shard_float_layer(style, name, module, device_mesh)

    @functools.wraps(apply)
    def apply_as_to_a_linear(style: Any, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, nn.Linear) or not isinstance(module, Linear):
            return apply(style, module, device_mesh)
        own_class, module.__class__ = module.__class__, Linear  # a Conv1D, whose class the styles refuse
        try:
            return apply(style, module, device_mesh)
        finally:
            module.__class__ = own_class

    style_class._partition_linear_fn, style_class._apply = shard, apply_as_to_a_linear


def install() -> None:
    _extend(ColwiseParallel, 0)
    _extend(RowwiseParallel, 1)
