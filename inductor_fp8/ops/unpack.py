"""`unpack_rowwise` and `unpack_padded`: FBGEMM's packed FP8 formats, back to floats."""

from typing import Any

import torch
from torch import Tensor

from ..device import gpu_of
from ..formats import FLOAT_DTYPES
from ..layout import as_matrix, matrix_shape
from ..packed_format import TRAILER, Buckets, Hfp8, buckets_for_unpacking, hfp8
from .checks import check_dtype, check_rank, check_row_dim
from .gradients import differentiate
from .library import Function, define


def decode(codes: Tensor, format: Hfp8) -> Tensor:
    """Exponent and mantissa, read as the low end of an fp32's, and then scaled by the difference of the biases."""
    bits = (codes.view(torch.int8).int() << (23 - format.mantissa_bits)) & (
        -(1 << 31) | 0x7F << (23 - format.mantissa_bits)
    )
    return bits.view(torch.float32) * 2.0 ** (127 - format.exponent_bias)


def _word(buckets: Tensor, start: int) -> Tensor:
    """Byte by byte, since a buffer need not be aligned."""
    first, second, third, fourth = (buckets[..., start + byte].int() << 8 * byte for byte in range(4))
    return first | second | third | fourth


def _split(packed: Tensor, buckets: Buckets) -> Tensor:
    return as_matrix(packed).unflatten(1, (buckets.per_row, buckets.size + TRAILER))


def _pads(split: Tensor, size: int) -> Tensor:
    return _word(split, size + 4).clamp(0, size).long()


def stored_width(packed: Tensor, row_dim: int) -> int:
    """As the first row's pad words give it. This waits for the device."""
    if matrix_shape(packed.shape)[0] == 0:
        return 0
    buckets, first_row = buckets_for_unpacking(packed.shape[-1], row_dim), packed[(0,) * (packed.dim() - 1)]
    width: Any = (row_dim - _pads(_split(first_row, buckets), row_dim)).sum().item()
    torch._check(width >= 0)
    return width


def _close_gaps(values: Tensor, pads: Tensor, buckets: Buckets) -> Tensor:
    """Each bucket's values straight after the previous one's, cropped or filled with zeros to the row's width."""
    # Where the last bucket accounts for all of the padding, as in anything packed whole, no other pad word is read.
    pads = torch.cat([pads[:, :-1] * (pads[:, -1:] != buckets.padding), pads[:, -1:]], 1)
    if type(values) is Tensor and values.is_cpu and not pads[:, :-1].any() and (pads[:, -1] == buckets.padding).all():
        return values.flatten(1)[:, : buckets.values]
    lengths, within = buckets.size - pads[..., None], torch.arange(buckets.size, device=values.device)
    columns = (
        (lengths.cumsum(1) - lengths + within).clamp(max=buckets.values).masked_fill(within >= lengths, buckets.values)
    )
    return values.new_zeros(values.shape[0], buckets.values + 1).scatter(1, columns.flatten(1), values.flatten(1))[
        :, :-1
    ]


def reference(packed: Tensor, format: Hfp8, buckets: Buckets, out_dtype: torch.dtype) -> Tensor:
    shape = (*packed.shape[:-1], buckets.values)
    if buckets.per_row == 0:
        return packed.new_zeros(shape, dtype=out_dtype)
    split = _split(packed, buckets)
    multiplier = _word(split, buckets.size).view(torch.float32)
    values = (decode(split[..., : buckets.size], format) / multiplier[..., None]).to(out_dtype)
    if buckets.is_padded:
        values = _close_gaps(values, _pads(split, buckets.size), buckets)
    return values.reshape(shape).contiguous()


def _check(packed: Tensor, row_dim: int | None, out_dtype: torch.dtype) -> None:
    check_dtype("packed", packed.dtype, (torch.uint8,), " Make it with fp8.pack_rowwise or fp8.pack_padded.")
    check_rank("packed", packed)
    check_row_dim(row_dim)
    check_dtype("out_dtype", out_dtype, FLOAT_DTYPES)
    width = packed.shape[-1]
    if row_dim is None and (width % 4 != 0 or width < TRAILER):
        raise ValueError(f"The rows of `packed` must be a multiple of 4 bytes and at least 8, but are {width}.")
    if row_dim is not None and width % (row_dim + TRAILER) != 0:
        raise ValueError(
            f"The rows of `packed` must be a multiple of row_dim + 8 = {row_dim + TRAILER} bytes, but are {width}. "
            "Pass the `row_dim` that it was packed with."
        )


def _check_padded(
    packed: Tensor, forward: bool, row_dim: int, output_last_dim: int | None, out_dtype: torch.dtype
) -> None:
    _check(packed, row_dim, out_dtype)
    most = buckets_for_unpacking(packed.shape[-1], row_dim).per_row * row_dim
    if isinstance(output_last_dim, int) and isinstance(most, int) and not 0 <= output_last_dim <= most:
        raise ValueError(
            f"`output_last_dim` is {output_last_dim}, but the rows of `packed` hold between 0 and {most} values. "
            "Pass the width that was packed, or None."
        )


def _prepare(packed: Tensor, forward: bool, buckets: Buckets, out_dtype: torch.dtype) -> Function:
    if gpu_of(packed.device) is None or packed.numel() == 0 or buckets.values == 0:
        return lambda packed, *_: reference(packed, hfp8(forward), buckets, out_dtype)
    from ..kernels.unpack import prepare_unpack

    return prepare_unpack(packed, hfp8(forward), buckets, out_dtype)


def _prepare_padded(
    packed: Tensor, forward: bool, row_dim: int, output_last_dim: int | None, out_dtype: torch.dtype
) -> Function:
    if output_last_dim is None:
        return lambda packed, *_: padded(packed, forward, row_dim, stored_width(packed, row_dim), out_dtype)
    return _prepare(packed, forward, buckets_for_unpacking(packed.shape[-1], row_dim, output_last_dim), out_dtype)


def _fake_padded(
    packed: Tensor, forward: bool, row_dim: int, output_last_dim: int | None, out_dtype: torch.dtype
) -> Tensor:
    width = torch.library.get_ctx().new_dynamic_size() if output_last_dim is None else output_last_dim
    return packed.new_empty((*packed.shape[:-1], width), dtype=out_dtype)


rowwise = define(
    "unpack_rowwise(Tensor packed, bool forward=True, ScalarType out_dtype=float32) -> Tensor",
    check=lambda packed, forward, out_dtype: _check(packed, None, out_dtype),
    prepare=lambda packed, forward, dtype: _prepare(
        packed, forward, buckets_for_unpacking(packed.shape[-1], None), dtype
    ),
    fake=lambda packed, forward, dtype: packed.new_empty((*packed.shape[:-1], packed.shape[-1] - TRAILER), dtype=dtype),
)
padded = define(
    "unpack_padded(Tensor packed, bool forward=True, int row_dim=256, SymInt? output_last_dim=None,"
    " ScalarType out_dtype=float32) -> Tensor",
    check=_check_padded,
    prepare=_prepare_padded,
    fake=_fake_padded,
)
differentiate(rowwise)
differentiate(padded)
