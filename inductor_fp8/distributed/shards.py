"""Between DTensors and the plain tensors that one rank holds. Nothing here records gradients."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from ..formats import FP8_DTYPES
from ..layout import memory_order

Dims = Sequence[int | None]
"""For each dim of a mesh, the dim of a tensor that is sharded over it, or None."""


def placements_of(dims: Dims) -> list[Placement]:
    return [Replicate() if dim is None else Shard(dim) for dim in dims]


def sharded_dims(x: DTensor, keep: Callable[[int], bool] = lambda dim: True) -> Dims:
    """Partial sums and strided shards count as None, so `shard_of` resolves them."""
    dims = (place.dim % x.dim() if type(place) is Shard else None for place in x.placements)
    return [dim if dim is not None and keep(dim) else None for dim in dims]


def assemble(shard: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """The DTensor of `shape` that `shard` is this rank's part of, in the same memory order."""
    order = range(shard.dim()) if shard.is_contiguous() else memory_order(shard.stride())
    strides, step = [1] * shard.dim(), 1
    for dim in reversed(order):
        strides[dim], step = step, step * torch.sym_max(shape[dim], 1)
    return DTensor.from_local(shard, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def replicated(x: Tensor, mesh: DeviceMesh) -> DTensor:
    return assemble(x, mesh, [Replicate()] * mesh.ndim, x.shape)


def reinterpret(x: DTensor, dtype: torch.dtype) -> DTensor:
    return assemble(x.to_local().view(dtype), x.device_mesh, x.placements, x.shape)


def shard_of(x: DTensor, dims: Dims) -> Tensor:
    """This rank's part of `x`, were it sharded along `dims`."""
    placements = placements_of(dims)
    if list(x.placements) == placements:
        return x.to_local()
    if x.dtype in FP8_DTYPES:  # gloo moves no FP8
        return shard_of(reinterpret(x, torch.uint8), dims).view(x.dtype)
    return cast(DTensor, x.detach()).redistribute(placements=placements).to_local()


def whole(x: DTensor) -> Tensor:
    return shard_of(x, [None] * x.device_mesh.ndim)
