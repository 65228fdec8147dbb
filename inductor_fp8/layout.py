"""How a `block` tiles a tensor.

A tensor is seen as [M, K], its leading dims flattened into M. `block=(rows, cols)` cuts it into tiles that share one
scale; -1 is the whole extent, and edge tiles may be partial. Sizes may be symbolic.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Block = Sequence[int]
WHOLE = -1
PER_ROW = (1, WHOLE)
PER_TENSOR = (WHOLE, WHOLE)


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(matrix_shape(x.shape))


def block_counts(shape: Sequence[int], block: Block) -> tuple[int, int]:
    """How many blocks there are down and across."""
    down, across = (1 if step == WHOLE else ceil_div(size, step) for size, step in zip(matrix_shape(shape), block, strict=True))
    return down, across


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    down, across = block_counts(shape, block)
    return (*shape[:-1], across) if block[0] == 1 else (down, across)


def is_single(scale: Tensor) -> bool:
    """Whether one value applies to everything. A symbolic size counts as many, which adds no guard."""
    return all(isinstance(size, int) and size == 1 for size in scale.shape)


def is_row_scaled(scale: Tensor, block: Block) -> bool:
    """Whether there is one scale per row or one in all, so that it can be applied after a product's sum."""
    return is_single(scale) or tuple(block) in (PER_ROW, PER_TENSOR)


def block_amax(matrix: Tensor, block: Block) -> Tensor:
    """The largest magnitude in each block, as [blocks down, blocks across]. NaN wins; an empty block gives 0."""
    down, across = block_counts(matrix.shape, block)
    if any(isinstance(size, int) and size == 0 for size in matrix.shape):
        return matrix.new_zeros(down, across)
    rows, cols = (size if step == WHOLE else step for size, step in zip(matrix.shape, block, strict=True))
    padding = (0, across * cols - matrix.shape[1], 0, down * rows - matrix.shape[0])
    if any(not isinstance(amount, int) or amount for amount in padding):
        matrix = F.pad(matrix, padding)
    return torch.linalg.vector_norm(matrix.reshape(down, rows, across, cols), math.inf, dim=(1, 3))


def spread_scale(scale: Tensor, shape: Sequence[int], block: Block) -> Tensor:
    """The scale of every element of a tensor of `shape`, broadcastable to its [M, K] form."""
    if is_single(scale):
        return scale.reshape(1, 1)
    scale = scale.reshape(block_counts(shape, block))
    for dim, (size, step) in enumerate(zip(matrix_shape(shape), block, strict=True)):
        if step not in (1, WHOLE):
            # Not repeat_interleave and a slice: Inductor's CPU backend miscompiles that for partial blocks.
            scale = scale.index_select(dim, torch.arange(size, device=scale.device) // step)
    return scale
