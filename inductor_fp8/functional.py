"""The public tensor functions: thin wrappers of `torch.ops.inductor_fp8`. `docs/operators.md` is their manual."""

import torch
from torch import Tensor

from . import ops  # noqa: F401  (registers the operators)
from .layout import PER_ROW, Block

_operators = torch.ops.inductor_fp8


def _as_tensor(scale: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(scale, Tensor) or not isinstance(scale, int | float | torch.SymFloat):
        return scale
    # A fill, where torch.tensor would copy from the host and break CUDA graph capture.
    return torch.full((1, 1), scale, dtype=torch.float32, device=like.device)


def quantize(
    x: Tensor,
    block: Block = PER_ROW,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale: Tensor | float | None = None,
    amax_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(q, scale)` with `x ~ q * scale`, one fp32 scale per block. The cast rounds to even and saturates.

    Unless `scale` is given, it maps each block's largest magnitude, at most `amax_cap`, to the largest `dtype` value.
    """
    if scale is None and amax_cap is None and block == PER_ROW and dtype == torch.float8_e4m3fn:
        return _operators.quantize.default(x)  # each argument passed costs a microsecond
    scale = None if scale is None else _as_tensor(scale, x)
    return _operators.quantize.default(x, block, dtype, scale, amax_cap)


def dequantize(
    q: Tensor, scale: Tensor | float, block: Block = PER_ROW, *, out_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Return `q * scale`, computed in fp32 and rounded once."""
    return _operators.dequantize.default(q, _as_tensor(scale, q), block, out_dtype)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | float,
    scale_b: Tensor | float,
    bias: Tensor | None = None,
    *,
    block_a: Block = PER_ROW,
    block_b: Block = PER_ROW,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Return `(a * scale_a) @ (b * scale_b).T + bias` for FP8 `a` [..., K] and `b` [N, K].

    The sum, the scales and the bias are fp32, and the result is rounded once.
    """
    scale_a, scale_b = _as_tensor(scale_a, a), _as_tensor(scale_b, b)
    if block_a == block_b == PER_ROW and out_dtype == torch.bfloat16:
        return _operators.scaled_mm.default(a, b, scale_a, scale_b, bias)  # each argument passed costs a microsecond
    return _operators.scaled_mm.default(a, b, scale_a, scale_b, bias, block_a, block_b, out_dtype)


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    weight_block: Block = PER_ROW,
    input_block: Block | None = PER_ROW,
    input_scale: Tensor | float | None = None,
    amax_cap: float | None = None,
) -> Tensor:
    """`F.linear` with an FP8 weight: quantize `x` to e4m3, then `scaled_mm`. The result has the dtype of `x`.

    With `input_block=None`, `x` is not quantized.
    """
    input_scale = None if input_scale is None else _as_tensor(input_scale, x)
    weight_scale = _as_tensor(weight_scale, weight)
    weight_only = input_block is None
    return _operators.linear.default(
        x,
        weight,
        weight_scale,
        bias,
        weight_block,
        PER_ROW if weight_only else input_block,
        input_scale,
        amax_cap,
        weight_only,
    )


def bias_add(x: Tensor, bias: Tensor, dim: int = -1) -> Tensor:
    """Add `bias` along `dim`, in fp32. The result has the dtype and the memory order of `x`."""
    return _operators.bias_add.default(x, bias, dim)


def softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.softmax`, with a result in the memory order of `x`."""
    return _operators.softmax.default(x, dim, dtype)


def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`, with a result in the memory order of `x`."""
    return _operators.log_softmax.default(x, dim, dtype)


def pack_rowwise(x: Tensor, forward: bool = True) -> Tensor:
    """FBGEMM's rowwise FP8 bytes: each row's codes, then its multiplier. `forward` picks e4m3 over e5m2."""
    return _operators.pack_rowwise.default(x, forward)


def unpack_rowwise(packed: Tensor, forward: bool = True, *, out_dtype: torch.dtype = torch.float32) -> Tensor:
    """The inverse of `pack_rowwise`. The width comes back rounded up to a multiple of 4, with zeros."""
    return _operators.unpack_rowwise.default(packed, forward, out_dtype)


def pack_padded(x: Tensor, forward: bool = True, row_dim: int = 256) -> Tensor:
    """FBGEMM's padded rowwise FP8 bytes, with a multiplier for every `row_dim` values of a row."""
    return _operators.pack_padded.default(x, forward, row_dim)


def unpack_padded(
    packed: Tensor,
    forward: bool = True,
    row_dim: int = 256,
    *,
    output_last_dim: int | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The inverse of `pack_padded`, also of several results joined along the last dim.

    Without `output_last_dim`, the width is read from the data, which waits for the device.
    """
    return _operators.unpack_padded.default(packed, forward, row_dim, output_last_dim, out_dtype)


# These take FBGEMM's arguments, by position or by name.
reorder_batched_ad_lengths = _operators.reorder_batched_ad_lengths.default
reorder_batched_ad_indices = _operators.reorder_batched_ad_indices.default
reorder_batched_sequence_embeddings = _operators.reorder_batched_sequence_embeddings.default
cat_reorder_batched_ad_indices = _operators.cat_reorder_batched_ad_indices.default
