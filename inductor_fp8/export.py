"""Every operator in plain ATen, for exported programs that must load where the plugin is not installed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .ops import bias_add, dequantize, linear, pack, quantize, reorder, scaled_mm, softmax, unpack
from .ops.library import with_all_arguments
from .packed_format import buckets_for_unpacking, hfp8


def _unpack(packed: Tensor, forward: bool, row_dim: int | None, width: int | None, dtype: torch.dtype) -> Tensor:
    width = unpack.stored_width(packed, row_dim) if row_dim is not None and width is None else width
    return unpack.reference(packed, hfp8(forward), buckets_for_unpacking(packed.shape[-1], row_dim, width), dtype)  # type: ignore[arg-type]


def _reorder(parse: Callable[..., reorder.Parsed], *arguments: Any) -> Tensor:
    return reorder.reference(*parse(*arguments))


def _reorder_parts(source: Tensor, parts: list[Tensor], *rest: Any) -> Tensor:
    return _reorder(reorder.parse_indices, source, torch.cat(parts), *rest)


REFERENCES: dict[Any, Callable[..., Any]] = {
    **{module.operator: module.reference for module in (bias_add, dequantize, linear, quantize, scaled_mm)},
    **{
        operator: functools.partial(softmax.reference, is_log=bool(at)) for at, operator in enumerate(softmax.operators)
    },
    softmax.gradient: softmax.gradient_reference,
    pack.rowwise: lambda x, forward: pack.reference(x, forward, None),
    pack.padded: pack.reference,
    unpack.rowwise: lambda packed, forward, dtype: _unpack(packed, forward, None, None, dtype),
    unpack.padded: _unpack,
    **{operator: functools.partial(_reorder, parse) for operator, (parse, _) in reorder.PARSERS.items()},
    reorder.indices_in_parts: _reorder_parts,
    reorder.cat_indices: lambda *arguments: _reorder_parts(*arguments[:7], arguments[8]),  # less `pinned_memory`
}
"""Each takes all of its operator's arguments."""


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table for `ExportedProgram.run_decompositions` that replaces all of our operators."""
    return {operator: with_all_arguments(operator, reference) for operator, reference in REFERENCES.items()}
