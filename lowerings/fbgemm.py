"""Replaces FBGEMM's operators in compiled graphs. We never import it: this waits until the user has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.simple_registry import singleton

import inductor_fp8 as fp8
from inductor_fp8 import config
from inductor_fp8.device import gpu_of
from inductor_fp8.inductor_hook import after_import
from inductor_fp8.kernels.gemm_plan import FEW_ROWS

from . import compat

_DTYPES = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}


def _dtype(output_dtype: int) -> torch.dtype:
    if output_dtype not in _DTYPES:
        raise ValueError(f"`output_dtype` must be 0 (fp32), 1 (fp16) or 5 (bf16), but is {output_dtype}.")
    return _DTYPES[output_dtype]


def _unpack_rowwise(packed: Tensor, forward: bool, output_dtype: int = 0) -> Tensor:
    return fp8.unpack_rowwise(packed, forward, out_dtype=_dtype(output_dtype))


def _unpack_padded(packed: Tensor, forward: bool, row_dim: int, width: int = -1, output_dtype: int = 0) -> Tensor:
    given = None if width < 0 else width
    return fp8.unpack_padded(packed, forward, row_dim, output_last_dim=given, out_dtype=_dtype(output_dtype))


def _gemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None, fast: bool = True) -> Any:
    rows, k = a.shape[:-1].numel(), b.shape[1]
    is_slower = fast and compat.hint_of(k) % 128 != 0 and not (isinstance(rows, int) and rows <= FEW_ROWS)
    if (is_slower and not config.takeover_everywhere) or scale_a.numel() != rows or scale_b.numel() != b.shape[0]:
        return NotImplemented
    bias = None if bias is None else bias.flatten()
    return fp8.scaled_mm(a, b, scale_a.reshape(*a.shape[:-1], 1), scale_b.reshape(-1, 1), bias)


_PACKED: dict[str, Callable[..., Tensor]] = {
    "FloatToFP8RowwiseQuantized": fp8.pack_rowwise,
    "FP8RowwiseQuantizedToFloat": _unpack_rowwise,
    "FloatToPaddedFP8RowwiseQuantized": fp8.pack_padded,
    "PaddedFP8RowwiseQuantizedToFloat": _unpack_padded,
}
_REORDER: dict[str, Callable[..., Tensor]] = {
    "reorder_batched_ad_lengths": fp8.reorder_batched_ad_lengths,
    "reorder_batched_ad_indices": fp8.reorder_batched_ad_indices,
    "reorder_batched_sequence_embeddings": fp8.reorder_batched_sequence_embeddings,
    "cat_reorder_batched_ad_indices": fp8.cat_reorder_batched_ad_indices,
}


def _is_wanted(name: str, device: torch.device) -> bool:
    gpu = gpu_of(device)
    if not config.takeover or config.takeover_everywhere:
        return config.takeover
    if name == "f8f8bf16_rowwise":
        from inductor_fp8.kernels.trust import tuned_kernels_work  # imports Triton

        return tuned_kernels_work(device)
    # FBGEMM cannot run the packed formats on a CPU at all.
    return name in _PACKED if device.type == "cpu" else gpu is not None and gpu.is_hopper


def _decompose(name: str, ours: Callable[..., Any], first: Tensor, *args: Any) -> Any:
    return ours(first, *args) if _is_wanted(name, first.device) else NotImplemented


def _add_decomposition(name: str, operator: Any, ours: Callable[..., Any]) -> None:
    from . import decompositions  # imports Inductor

    decompositions.register(operator, functools.partial(_decompose, name, ours))


_library = torch.library.Library("fbgemm", "IMPL")


def _add_fake(name: str, operator: Any, ours: Callable[..., Any]) -> None:
    fakes = singleton.find(operator.name()).fake_impl
    if config.takeover and not (fakes.kernel or operator.has_kernel_for_dispatch_key(torch.DispatchKey.Meta)):
        # Not through torch.library, which only lets FBGEMM's own module register these.
        fakes.register(ours, __file__, _library)


def _for_each_operator(add: Callable[..., None]) -> None:
    def add_all(replacements: dict[str, Callable[..., Any]]) -> None:
        for name, ours in replacements.items():
            if hasattr(torch.ops.fbgemm, name):
                add(name, getattr(torch.ops.fbgemm, name).default, ours)

    for module, replacements in (
        ("fbgemm_gpu", _PACKED | _REORDER),
        ("fbgemm_gpu.experimental.gen_ai", {"f8f8bf16_rowwise": _gemm}),
    ):
        after_import(module, functools.partial(add_all, replacements), "Its operators are not taken over.")


def make_traceable() -> None:
    _for_each_operator(_add_fake)


def install() -> None:
    _for_each_operator(_add_decomposition)
