"""`pack_rowwise` and `pack_padded`: floats to FBGEMM's packed FP8 formats."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device import gpu_of
from ..layout import as_matrix, is_empty
from ..packed_format import (
    AMAX_OFFSET,
    MOST_IN_A_PAD_WORD,
    Hfp8,
    buckets_for_packing,
    extra_skip,
    hfp8,
    raises_tiny_amax,
)
from .checks import check_floats, check_row_dim
from .gradients import differentiate
from .library import Function, define


def encode(values: Tensor, format: Hfp8) -> Tensor:
    """To nearest even, saturating. A NaN gets the largest code: its bucket's multiplier is what records it."""
    limit = format.largest * format.factor
    return (values * format.factor).nan_to_num(limit).clamp(-limit, limit).to(format.twin).view(torch.uint8)


def reference(x: Tensor, forward: bool, row_dim: int | None) -> Tensor:
    matrix, format, buckets = as_matrix(x), hfp8(forward), buckets_for_packing(x.shape[-1], row_dim)
    rows, shape = matrix.shape[0], (*x.shape[:-1], buckets.row_bytes)
    if is_empty(x):
        return x.new_zeros(shape, dtype=torch.uint8)
    values = F.pad(matrix, (0, buckets.padding)).reshape(rows, buckets.per_row, buckets.size)
    amax = values.abs().amax(-1, keepdim=True).float()
    amax = amax.maximum(amax.new_full((), raises_tiny_amax(buckets, rows)) * AMAX_OFFSET)
    multiplier = torch.full_like(amax, format.largest) / (AMAX_OFFSET + amax)
    codes = encode(values * multiplier, format)
    columns = torch.arange(buckets.per_row * buckets.size, device=x.device).view(buckets.per_row, buckets.size)
    codes = codes.masked_fill(columns >= buckets.values, 0)  # even under a NaN multiplier
    later = torch.arange(1 - buckets.per_row, 1, dtype=torch.int32, device=x.device)
    words = (later - extra_skip(buckets, rows)).masked_fill(later == 0, buckets.padding if buckets.is_padded else 0)
    trailer = torch.stack([multiplier[..., 0].view(torch.int32), words.expand(rows, -1)], -1)
    return torch.cat([codes, trailer.view(torch.uint8)], -1).reshape(shape)


def _check(x: Tensor, forward: bool, row_dim: int | None = None) -> None:
    check_floats("x", x)
    check_row_dim(row_dim)
    if isinstance(count := buckets_for_packing(x.shape[-1], row_dim).per_row, int) and count > MOST_IN_A_PAD_WORD:
        raise ValueError(
            f"A row of `x` would have {count} buckets, and the format counts to 2^31. Pass a larger `row_dim`."
        )


def _prepare(x: Tensor, forward: bool, row_dim: int | None = None) -> Function:
    gpu = gpu_of(x.device)
    if gpu is None or not gpu.has_fp8 or x.numel() == 0:
        return lambda x, *_: reference(x, forward, row_dim)
    from ..kernels.pack import prepare_pack

    return prepare_pack(x, hfp8(forward), buckets_for_packing(x.shape[-1], row_dim), gpu)


def _fake(x: Tensor, forward: bool, row_dim: int | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], buckets_for_packing(x.shape[-1], row_dim).row_bytes), dtype=torch.uint8)


rowwise = define("pack_rowwise(Tensor x, bool forward=True) -> Tensor", check=_check, prepare=_prepare, fake=_fake)
padded = define(
    "pack_padded(Tensor x, bool forward=True, int row_dim=256) -> Tensor", check=_check, prepare=_prepare, fake=_fake
)
differentiate(rowwise)
differentiate(padded)
