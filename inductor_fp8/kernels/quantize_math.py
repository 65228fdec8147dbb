"""The quantization recipe on a tile, for every kernel that computes scales."""

import triton
import triton.language as tl

from ..formats import MIN_AMAX
from .intrinsics import cast_to_fp8, divide_exactly, divide_within_range

_MIN_AMAX = tl.constexpr(MIN_AMAX)


@triton.jit
def largest_magnitude(values: tl.tensor, AXIS: tl.constexpr, KEEP_DIMS: tl.constexpr = True) -> tl.tensor:
    """As the bits of an fp32. Compared as integers, NaN is the largest magnitude and so survives the maximum."""
    return tl.max(values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS, keep_dims=KEEP_DIMS)


@triton.jit
def scale_for(amax: tl.tensor, CAP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """From `largest_magnitude`. A CAP of 0 is none."""
    amax = amax.to(tl.float32, bitcast=True)
    if CAP > 0:
        amax = tl.minimum(amax, CAP, tl.PropagateNan.ALL)
    largest = tl.full((), 57344.0 if DTYPE.is_fp8e5() else 448.0, tl.float32)
    return tl.where(amax < float("inf"), divide_within_range(tl.maximum(amax, _MIN_AMAX), largest), amax)


@triton.jit
def encode(values: tl.tensor, scale: tl.tensor, CAP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """With the scale that `scale_for` gave these values and this cap."""
    values = values.to(tl.float32)
    return cast_to_fp8(divide_exactly(values, scale) if CAP > 0 else divide_within_range(values, scale), DTYPE)


@triton.jit
def quantize_groups(
    values: tl.tensor, cols: tl.tensor, mask: tl.tensor, scales: tl.tensor, CAP: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """A tile whose rows are each one group, with zeros past its end. `scales` points to each row's first scale."""
    scale = scale_for(largest_magnitude(values, 1), CAP, DTYPE)
    tl.store(scales + (cols >> 7), scale, mask & (cols & 127 == 0))
    return encode(values, scale, CAP, DTYPE)


@triton.jit
def spread_group_scales(values: tl.tensor, CAP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Each element's scale, in a tile whose rows are whole groups."""
    groups = values.reshape(values.numel // 128, 128)
    return scale_for(largest_magnitude(groups, 1), CAP, DTYPE).broadcast_to(groups.shape).reshape(values.shape)


@triton.jit
def store_group_scales(rows: tl.tensor, spread: tl.tensor, mask: tl.tensor, GROUPS: tl.constexpr) -> None:
    """`rows` points to each row's first scale."""
    ROOM: tl.constexpr = spread.shape[-1] // 128
    scales = tl.max(spread.reshape(spread.shape[:-1] + (ROOM, 128)), -1)
    groups = tl.arange(0, ROOM) + tl.zeros(scales.shape, tl.int32)
    tl.store(rows + groups, scales, mask & (groups < GROUPS))
