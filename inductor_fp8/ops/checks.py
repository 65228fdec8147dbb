"""Argument checks, shared by the real and the fake implementations so that both raise the same errors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formats import FLOAT_DTYPES, FP8_DTYPES
from ..layout import WHOLE, Block, block_counts, is_single, scale_shape
from ..packed_format import MOST_IN_A_PAD_WORD


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype], fix: str = "") -> None:
    if dtype not in allowed:
        raise TypeError(f"`{name}` must be {' or '.join(map(str, allowed))}, but is {dtype}.{fix}")


def check_floats(name: str, x: Tensor) -> None:
    check_dtype(name, x.dtype, FLOAT_DTYPES, f" Cast it with `{name}.float()`.")
    check_rank(name, x)


def check_fp8(name: str, q: Tensor) -> None:
    check_dtype(name, q.dtype, FP8_DTYPES, " Make it with fp8.quantize.")
    check_rank(name, q)


def check_rank(name: str, x: Tensor) -> None:
    if x.dim() == 0:
        raise ValueError(f"`{name}` must have at least one dim. Use `{name}.reshape(1)`.")


def check_device(name: str, x: Tensor, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"`{name}` is on {x.device}, but the first argument is on {device}. Move it there.")


def check_block(name: str, block: Block) -> None:
    if not isinstance(block, Sequence) or len(block) != 2 or any(step < 1 and step != WHOLE for step in block):
        raise ValueError(f"`{name}` must be (rows, cols), each positive or -1 for all, but is {block}.")


def check_row_dim(row_dim: int | None) -> None:
    if row_dim is not None and (not 0 < row_dim <= MOST_IN_A_PAD_WORD or row_dim % 4 != 0):
        raise ValueError(f"`row_dim` must be a positive multiple of 4 under 2^31, but is {row_dim}.")


def check_scale(name: str, scale: Tensor, x: Tensor, block_name: str, block: Block) -> None:
    check_block(block_name, block)
    check_dtype(name, scale.dtype, (torch.float32,), f" Cast it with `{name}.float()`.")
    check_device(name, scale, x.device)
    if is_single(scale):
        return
    expected = scale_shape(x.shape, block)
    # The rank first: comparing tuples of different lengths would still guard on their symbolic sizes.
    if tuple(scale.shape) != (expected if scale.dim() == len(expected) else block_counts(x.shape, block)):
        raise ValueError(
            f"`{name}` has shape {tuple(scale.shape)}, but {block_name}={tuple(block)} on a tensor of shape "
            f"{tuple(x.shape)} needs {expected} or one element. Reshape it, or pass its own `{block_name}`."
        )


def check_recipe(x: Tensor, block: Block, scale: Tensor | None, amax_cap: float | None, prefix: str = "") -> None:
    """The arguments that say how `x` is quantized. `prefix` is what the operator puts before their names."""
    check_block(f"{prefix}block", block)
    if scale is not None:
        check_scale(f"{prefix}scale", scale, x, f"{prefix}block", block)
    if amax_cap is not None and scale is not None:
        raise ValueError(f"`amax_cap` bounds a computed scale, but `{prefix}scale` is given. Pass only one of them.")
    if amax_cap is not None and not amax_cap > 0:
        raise ValueError(f"`amax_cap` must be positive, but is {amax_cap}. Pass None for no cap.")


def check_product(x_name: str, x: Tensor, weight_name: str, weight: Tensor, bias: Tensor | None) -> None:
    """The operands of `x @ weight.T + bias`."""
    check_fp8(weight_name, weight)
    check_device(weight_name, weight, x.device)
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"`{weight_name}` must be [N, K] with K = {x.shape[-1]}, the last dim of `{x_name}`, but has shape "
            f"{tuple(weight.shape)}. If it is [K, N], pass `{weight_name}.T`."
        )
    if bias is not None:
        check_floats("bias", bias)
        check_device("bias", bias, x.device)
        if bias.dim() != 1 or bias.shape[0] != weight.shape[0]:
            raise ValueError(
                f"`bias` must have shape ({weight.shape[0]},), one value per row of `{weight_name}`, "
                f"but has shape {tuple(bias.shape)}."
            )
