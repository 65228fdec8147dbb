"""How a `block` tiles a tensor.

A tensor is seen as [M, K], its leading dims flattened into M. `block=(rows, cols)` cuts it into tiles that share one
scale; -1 is the whole extent, and edge tiles may be partial. Sizes may be symbolic.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .device import gpu_of
from .formats import INTEGER_DTYPES

Block = Sequence[int]
WHOLE = -1
PER_ROW = (1, WHOLE)
PER_TENSOR = (WHOLE, WHOLE)
GROUP = (1, 128)
COMPUTED_KINDS: dict[tuple[int, ...], str] = {PER_ROW: "row", GROUP: "group"}
"""The blocks whose scales a GEMM kernel can compute, with their `scale_kind`."""


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def power_of_two(size: int) -> int:
    """The least that is no smaller than `size`."""
    return 1 << (size - 1).bit_length()


def common_unit(*sizes: int) -> int:
    """The widest vector, up to 8, that divides all of `sizes`. Triton by itself only notices multiples of 16, so a
    kernel takes such sizes in units, and multiplies by the unit as a constant. A symbolic size has the unit 1."""
    return math.gcd(8, *(size if type(size) is int else 1 for size in sizes))


def flat_tile(elements: int) -> int:
    """For a kernel that walks memory. Its last program loads value by value, which a small tensor waits for."""
    return 2048 if elements >= 1 << 18 else 512


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(matrix_shape(x.shape))


def fold(sizes: Sequence[int], *strides: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Drop the dims of size 1, and merge neighbours that every one of `strides` walks as a single dim.

    Returns the new sizes and each new strides, with at least one dim. The row-major order of elements is kept. Sizes
    may be sympy expressions, which merge only where they are equal as written.
    """
    dims: list[list[int]] = []
    for size, *steps in zip(sizes, *strides, strict=True):
        if size == 1:
            continue
        if dims and all(outer == size * inner for outer, inner in zip(dims[-1][1:], steps, strict=True)):
            size *= dims.pop()[0]
        dims.append([size, *steps])
    return tuple(zip(*(dims or [[1] + [0] * len(strides)]), strict=True))


def memory_order(strides: Sequence[int]) -> list[int]:
    """The dims from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def row_layout(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """What `kernels.indexing.offset_of` needs to find the rows of `x` as [M, K]."""
    sizes, strides = fold(x.shape[:-1], x.stride()[:-1])
    return sizes[1:], strides


def aligned_copy(x: Tensor) -> Tensor:
    """`x` in fresh, contiguous memory, its rows padded with zeros to a multiple of 16."""
    return F.pad(x.view(INTEGER_DTYPES[x.itemsize]), (0, -x.shape[-1] % 16)).contiguous().view(x.dtype)


def block_counts(shape: Sequence[int], block: Block) -> tuple[int, int]:
    """How many blocks there are down and across."""
    down, across = (
        1 if step == WHOLE else ceil_div(size, step) for size, step in zip(matrix_shape(shape), block, strict=True)
    )
    return down, across


def has_partial_blocks(shape: Sequence[int], block: Block) -> bool:
    """After whole ones. A symbolic size may have them."""
    return any(
        step > 1 and (not isinstance(size, int) or (size > step and size % step != 0))
        for size, step in zip(matrix_shape(shape), block, strict=True)
    )


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    down, across = block_counts(shape, block)
    return (*shape[:-1], across) if block[0] == 1 else (down, across)


def is_single(scale: Tensor) -> bool:
    """Whether one value applies to everything. A symbolic size counts as many, which adds no guard."""
    return all(isinstance(size, int) and size == 1 for size in scale.shape)


def is_empty(x: Tensor) -> bool:
    """A symbolic size counts as positive, which adds no guard."""
    return any(isinstance(size, int) and size == 0 for size in x.shape)


def is_row_scaled(scale: Tensor, block: Block) -> bool:
    """Whether there is one scale per row or one in all, so that it can be applied after a product's sum."""
    return is_single(scale) or tuple(block) in (PER_ROW, PER_TENSOR)


def scale_kind(scale: Tensor, block: Block) -> str | None:
    """Where the GEMM kernels apply `scale`: "row" after the sum, "group" after each 128 of it. None if they cannot."""
    return "row" if is_row_scaled(scale, block) else "group" if block[1] == GROUP[1] and block[0] > 0 else None


def _within(matrix: Tensor, block: Block) -> Block:
    """`block`, with -1 for a side that is longer than the matrix's, which would only be padded out to it."""
    return [
        WHOLE if isinstance(size, int) and step > size > 0 else step
        for size, step in zip(matrix.shape, block, strict=True)
    ]


def _padding(matrix: Tensor, block: Block) -> list[int]:
    """What `F.pad` must add for the blocks to be whole: nothing, if that is certain without a guard."""
    down, across = (0 if step in (1, WHOLE) else -size % step for size, step in zip(matrix.shape, block, strict=True))
    return [0, across, 0, down] if any(not isinstance(size, int) or size for size in (down, across)) else []


def _as_blocks(matrix: Tensor, block: Block) -> Tensor:
    down, across = block_counts(matrix.shape, block)
    rows, cols = (size if step == WHOLE else step for size, step in zip(matrix.shape, block, strict=True))
    padding = _padding(matrix, block)
    return (F.pad(matrix, padding) if padding else matrix).reshape(down, rows, across, cols)


def block_amax(matrix: Tensor, block: Block) -> Tensor:
    """The largest magnitude in each block, as [blocks down, blocks across]. NaN wins; an empty block gives 0."""
    if is_empty(matrix):
        return matrix.new_zeros(block_counts(matrix.shape, block))
    return torch.linalg.vector_norm(_as_blocks(matrix, _within(matrix, block)), math.inf, dim=(1, 3))


def block_sum(matrix: Tensor, block: Block) -> Tensor:
    return _as_blocks(matrix, _within(matrix, block)).sum((1, 3))


def map_blocks(function: Callable[[Tensor, Tensor], Tensor], matrix: Tensor, scale: Tensor, block: Block) -> Tensor:
    """The pointwise `function` of each element of `matrix` and its block's scale."""
    if is_single(scale):
        return function(matrix, scale.reshape(1, 1))
    block = _within(matrix, block)
    down, across = block_counts(matrix.shape, block)
    if not _padding(matrix, block):
        # In the shape that `block_amax` reduces, so that Inductor makes one kernel of the two.
        return function(_as_blocks(matrix, block), scale.reshape(down, 1, across, 1)).reshape(matrix.shape)
    scale = scale.reshape(down, across)
    for dim, (size, step) in enumerate(zip(matrix.shape, block, strict=True)):
        if step not in (1, WHOLE):
            # Inductor's CPU backend splits a loop at a floor division in an index, and then drops the partial block.
            mode = "floor" if gpu_of(scale.device) else "trunc"
            scale = scale.index_select(dim, torch.arange(size, device=scale.device).div(step, rounding_mode=mode))
    return function(matrix, scale)
