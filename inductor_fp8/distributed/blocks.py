"""How the blocks of a sharded tensor, and so its scales, fall on the ranks.

Where a shard's edge cuts a block, the ranks work with a finer block that no edge cuts, and each piece of a block gets
the scale of the whole.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement

from ..layout import WHOLE, Block, as_matrix, block_amax, block_counts, ceil_div, is_single, scale_shape
from .shards import Dims, assemble, placements_of, replicated, shard_of, sharded_dims, whole


def blockwise_dims(x: DTensor, block: Block) -> Dims:
    """The sharding of `x` that can stay. A block of several rows runs across the leading dims, so those cannot."""
    return sharded_dims(x, lambda dim: x.dim() <= 2 or block[0] in (1, WHOLE) or dim == x.dim() - 1)


@dataclass
class ShardedBlocks:
    shape: torch.Size
    block: Block
    mesh: DeviceMesh
    dims: Dims

    def _axis(self, dim: int) -> int:
        """0 for a dim that counts rows, 1 for the columns."""
        return int(dim == len(self.shape) - 1)

    @cached_property
    def local_block(self) -> list[int]:
        """The largest block that divides `block` and that no shard's edge cuts. -1 stays."""
        steps = list(self.block)
        for dim in set(self.dims):
            if dim is None or steps[axis := self._axis(dim)] in (1, WHOLE):
                continue
            counts = [count for count, own in zip(self.mesh.shape, self.dims, strict=True) if own == dim and count > 1]
            size, shards = self.shape[dim], math.prod(counts)
            if len(counts) > 1 and size % shards:  # shards of uneven shards have no common length
                steps[axis] = 1
            elif counts and ceil_div(size, shards) % steps[axis]:
                steps[axis] = math.gcd(steps[axis], int(ceil_div(size, shards)))
        return steps

    @property
    def is_cut(self) -> bool:
        return self.local_block != list(self.block)

    @cached_property
    def _spans(self) -> list[bool]:
        """For each dim of the mesh, whether a side of -1 runs across its ranks."""
        return [dim is not None and self.block[self._axis(dim)] == WHOLE for dim in self.dims]

    @property
    def is_shared(self) -> bool:
        """Whether any block lies on more than one rank."""
        return self.is_cut or any(
            spans and count > 1 for spans, count in zip(self._spans, self.mesh.shape, strict=True)
        )

    @cached_property
    def _local_scale_dims(self) -> Dims:
        keeps_dims = self.local_block[0] == 1
        return [
            None if dim is None or spans else dim if keeps_dims else self._axis(dim)
            for dim, spans in zip(self.dims, self._spans, strict=True)
        ]

    @property
    def scale_placements(self) -> list[Placement]:
        """Where the scales of `block` live: with their values, or on every rank if blocks are cut."""
        return placements_of([None] * self.mesh.ndim if self.is_cut else self._local_scale_dims)

    @property
    def _pieces(self) -> list[int]:
        """How many local blocks make a block, down and across."""
        return [step // local for step, local in zip(self.block, self.local_block, strict=True)]

    def local_scale(self, scale: DTensor) -> tuple[Tensor, Block]:
        """The scales of this rank's values, and their block."""
        if is_single(scale):
            return whole(scale), self.block
        shape = scale_shape(self.shape, self.local_block)
        if self.is_cut or scale.dim() != len(shape):
            grid = whole(scale).reshape(block_counts(self.shape, self.block))
            for axis, count in enumerate(block_counts(self.shape, self.local_block)):
                grid = grid.index_select(axis, torch.arange(count, device=grid.device) // self._pieces[axis])
            scale = replicated(grid.reshape(shape), self.mesh)
        return shard_of(scale, self._local_scale_dims), self.local_block

    def join_scales(self, local: Tensor) -> DTensor:
        """The scales of `block`, from those that each rank computed for `local_block`: the largest of each's pieces."""
        shape, placements = scale_shape(self.shape, self.local_block), placements_of(self._local_scale_dims)
        if any(self._spans):
            # As integers, which have the same order and put NaN on top. A collective's float maximum may drop it.
            partial = [Partial("max") if spans else place for spans, place in zip(self._spans, placements, strict=True)]
            bits = local.abs().view(torch.int32).long()  # a copy: Inductor cannot all-reduce into such a view
            bits = shard_of(assemble(bits, self.mesh, partial, shape), self._local_scale_dims)
            local = bits.int().view(torch.float32)
        scale = assemble(local, self.mesh, placements, shape)
        if not self.is_cut:
            return scale
        largest = block_amax(as_matrix(whole(scale)), self._pieces)
        return replicated(largest.reshape(scale_shape(self.shape, self.block)), self.mesh)
