"""Addresses in a strided tensor, from the dims that `layout.fold` leaves."""

import triton
import triton.language as tl


@triton.jit
def offset_of(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The offset of the `index`-th element, counting row-major. `sizes` lacks the outermost, which is not needed.

    The divisions are done in the type of `index`, and there are none for a tensor that folds to one dim.
    """
    offset = (index * 0).to(tl.int64)
    for dim in tl.static_range(len(sizes) - 1, -1, -1):
        size = tl.cast(sizes[dim], index.dtype)
        offset += (index % size).to(tl.int64) * strides[dim + 1]
        index //= size
    return offset + index.to(tl.int64) * strides[0]


def index_dtype(largest: int) -> tl.dtype:
    """For indices up to `largest`, with room for a last tile that overhangs. 64-bit division is slow."""
    return tl.int32 if largest < 2**31 - 2**20 else tl.int64
