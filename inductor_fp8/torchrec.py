"""Codecs for TorchRec's collectives that send the same bytes as FBGEMM's. `docs/torchrec.md` is their manual.

TorchRec's codecs are duck-typed, so these inherit nothing from it, and importing this module imports neither library.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import FLOAT_DTYPES
from .functional import pack_rowwise, unpack_rowwise
from .layout import ceil_div
from .ops.checks import check_dtype, check_row_dim
from .packed_format import TRAILER

_PADDING_VARIABLE = "TORCHREC_ENABLE_FP8_ROWWISE_PADDING"


class Context:
    """The state of one collective. TorchRec reads both attributes."""

    def __init__(self, row_dim: int) -> None:
        self.row_dim = row_dim
        self.padded_dim_sum_per_rank: list[int] | None = None


class Codec:
    """FP8 for an all-to-all, with a multiplier for every `row_dim` values. `forward` picks e4m3 over e5m2.

    `pad` rounds each rank's pooled width up to whole rows. By default it follows the variable that FBGEMM reads,
    TORCHREC_ENABLE_FP8_ROWWISE_PADDING.
    """

    quantized_dtype = torch.uint8

    def __init__(
        self,
        row_dim: int = 32,
        *,
        forward: bool = True,
        out_dtype: torch.dtype = torch.float32,
        pad: bool | None = None,
    ) -> None:
        if not isinstance(row_dim, int):
            raise TypeError(f"`row_dim` must be an int, but is {row_dim!r}. There is no unscaled FP8 mode.")
        check_row_dim(row_dim)
        check_dtype("out_dtype", out_dtype, FLOAT_DTYPES)
        self.row_dim, self.forward, self.out_dtype = row_dim, forward, out_dtype
        self.pad = bool(int(os.environ.get(_PADDING_VARIABLE, "0"))) if pad is None else pad

    @property
    def _comm_precision(self) -> Any:
        """TorchRec reads this private attribute of FBGEMM's codec before it pads variable batches."""
        from fbgemm_gpu.split_embedding_configs import SparseType

        return SparseType.FP8

    def create_context(self) -> Context:
        return Context(self.row_dim)

    def padded_size(
        self, input_tensor: Tensor, dim_per_rank: list[int], my_rank: int, qcomm_ctx: Context
    ) -> tuple[int, int]:
        """The width that this rank sends, and how many of those columns are padding."""
        width = input_tensor.shape[-1]
        if not self.pad or input_tensor.dim() == 1:
            return width, 0
        padded = [ceil_div(dim, self.row_dim) * self.row_dim for dim in dim_per_rank]
        # Given padded widths, TorchRec cannot receive an empty batch. So it gets them only if they are needed.
        if padded != list(dim_per_rank):
            qcomm_ctx.padded_dim_sum_per_rank = padded
        return padded[my_rank], padded[my_rank] - width

    def calc_quantized_size(self, input_len: int, ctx: Context | None = None) -> int:
        return self._count_rows(input_len) * (self.row_dim + TRAILER)

    def encode(self, input_tensor: Tensor, ctx: Context | None = None) -> Tensor:
        ctx = _require_context(ctx)
        if input_tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "`input_tensor` requires a gradient, and none can flow through its bytes. Train with TorchRec's "
                "asynchronous collectives, which are its default, or run under torch.no_grad()."
            )
        is_padded = ctx.padded_dim_sum_per_rank is not None and input_tensor.dim() == 2
        if is_padded and (missing := -input_tensor.shape[1] % self.row_dim):  # TorchRec 1.6 leaves this to the codec
            input_tensor = F.pad(input_tensor, (0, missing))
        rows = input_tensor.reshape(self._count_rows(input_tensor.numel()), self.row_dim)
        return pack_rowwise(rows, self.forward).flatten()

    def decode(self, input_tensor: Tensor, ctx: Context | None = None) -> Tensor:
        _require_context(ctx)
        row_bytes = self.calc_quantized_size(self.row_dim)
        if input_tensor.numel() % row_bytes != 0:
            raise ValueError(
                f"`input_tensor` has {input_tensor.numel()} bytes, which is no multiple of row_dim + 8 = {row_bytes}. "
                "Give every rank the same `row_dim`."
            )
        return unpack_rowwise(input_tensor.reshape(-1, row_bytes), self.forward, out_dtype=self.out_dtype).flatten()

    def _count_rows(self, values: int) -> int:
        if torch.compiler.is_compiling():  # where the size of a split may depend on the data
            torch._check(values % self.row_dim == 0)
        elif values % self.row_dim != 0:
            raise ValueError(
                f"`row_dim` = {self.row_dim} must divide the number of values sent to each rank, here {values}. "
                "Choose one that divides the width of every shard. For pooled embeddings with one batch size a rank, "
                "fp8.torchrec.registry(pad=True, gradient_dtype=torch.bfloat16) takes any width."
            )
        return values // self.row_dim


def _require_context(ctx: Context | None) -> Context:
    if ctx is None:
        raise ValueError(
            "The FP8 codec needs the `ctx` from `create_context()`. TorchRec passes none in a reduce-scatter or an "
            "all-gather, which cannot carry scaled rows: use fp8.torchrec.CastCodec there, as fp8.torchrec.registry "
            "does."
        )
    return ctx


class CastCodec:
    """A plain cast, which a reduce-scatter can sum on the wire. What overflows becomes Inf, where FBGEMM clamps it."""

    def __init__(self, dtype: torch.dtype, *, out_dtype: torch.dtype = torch.float32) -> None:
        check_dtype("dtype", dtype, FLOAT_DTYPES, " For FP8, use fp8.torchrec.Codec.")
        check_dtype("out_dtype", out_dtype, FLOAT_DTYPES)
        self.quantized_dtype, self.out_dtype = dtype, out_dtype

    def create_context(self) -> None:
        return None

    def padded_size(
        self, input_tensor: Tensor, dim_per_rank: list[int], my_rank: int, qcomm_ctx: None
    ) -> tuple[int, int]:
        return input_tensor.shape[-1], 0

    def calc_quantized_size(self, input_len: int, ctx: None = None) -> int:
        return input_len

    def encode(self, input_tensor: Tensor, ctx: None = None) -> Tensor:
        return input_tensor.to(self.quantized_dtype)

    def decode(self, input_tensor: Tensor, ctx: None = None) -> Tensor:
        return input_tensor.to(self.out_dtype)


def registry(
    row_dim: int = 32,
    *,
    gradient_dtype: torch.dtype = torch.float8_e5m2,
    gradient_row_dim: int | None = None,
    out_dtype: torch.dtype = torch.float32,
    pad: bool | None = None,
) -> dict[str, Any]:
    """A sharder's `qcomm_codecs_registry`, with the wire formats that TorchRec picks for FP8.

    The all-to-alls send e4m3 forward and `gradient_dtype` backward. The reduce-scatter sends fp16 and bf16.
    """
    check_dtype("gradient_dtype", gradient_dtype, (torch.float8_e5m2, torch.float8_e4m3fn, torch.bfloat16))
    if gradient_dtype == torch.bfloat16 and gradient_row_dim is not None:
        raise ValueError("`gradient_row_dim` is for FP8 gradients, but `gradient_dtype` is bfloat16. Leave it out.")
    embeddings, bf16 = Codec(row_dim, out_dtype=out_dtype, pad=pad), CastCodec(torch.bfloat16)
    gradients = (
        bf16
        if gradient_dtype == torch.bfloat16
        else Codec(
            row_dim if gradient_row_dim is None else gradient_row_dim, forward=gradient_dtype == torch.float8_e4m3fn
        )
    )
    from torchrec.distributed.types import CommOp, QuantizedCommCodecs

    return {
        CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL.name: QuantizedCommCodecs(embeddings, gradients),
        CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL.name: QuantizedCommCodecs(embeddings, gradients),
        CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER.name: QuantizedCommCodecs(
            CastCodec(torch.float16, out_dtype=out_dtype), bf16
        ),
    }
