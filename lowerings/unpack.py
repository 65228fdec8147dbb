"""The lowering of the unpack operators to a template, into which their pointwise consumers fuse."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import sympy_product, triton_type
from torch._inductor.virtualized import V

from inductor_fp8.device import gpu_of
from inductor_fp8.kernels import packed_plan
from inductor_fp8.layout import ceil_div, fold
from inductor_fp8.ops import unpack
from inductor_fp8.ops.library import with_all_arguments
from inductor_fp8.packed_format import Buckets, buckets_for_unpacking, hfp8

from . import sizes
from .template import CallbackKernel, call_eager, emit, in_memory


def _unit(*values: Any) -> int:
    """`layout.common_unit`, for sizes that may be symbolic."""
    return next(unit for unit in (8, 4, 1) if all(sizes.is_multiple(value, unit) for value in values))


class _UnpackKernel(CallbackKernel):
    """`call` is the call of a device function, with fields for the arguments that only the kernel can name."""

    imports = """
from inductor_fp8.kernels.intrinsics import take_turn
from inductor_fp8.kernels.unpack import sum_pads, unpack"""

    def __init__(
        self,
        result: ir.Buffer,
        inputs: Mapping[str, Any],
        programs: Any,
        warps: int,
        call: str,
        buckets: Buckets,
        alignment: int,
    ) -> None:
        gpu = gpu_of(result.get_device_or_error())
        overlaps = gpu is not None and gpu.should_overlap(sizes.hint(sizes.in_integers(programs)))
        super().__init__(result, inputs, programs, warps, overlaps)
        self._call, self._buckets, self._alignment = f"take_turn({overlaps})\n{call}", buckets, alignment

    def body_source(self) -> str:
        packed, buckets, unit = self.inputs["PACKED"], self._buckets, self._alignment
        row_sizes, row_strides = fold(packed.get_size()[:-1], packed.get_stride()[:-1])
        inner_sizes = "".join(f"{self.print(size)}, " for size in row_sizes[1:])
        row_layout = f"({inner_sizes}), ({self.print(*(stride // unit for stride in row_strides))},)"
        size, counts = self.print(buckets.size // unit), self.print(self.output_node.get_size()[0], buckets.per_row)
        return self._call.format(
            source=f"(PACKED, {row_layout}, {self.print(packed.get_stride()[-1])})",
            sizes=f"({counts}, ({size}) * {unit}, {self.print(buckets.values)})",
            output=self.output_arguments(),
            index=self.index_dtype,
        )


def _lower(packed: Any, forward: bool, buckets: Buckets, out_dtype: torch.dtype) -> Any:
    *leading, _ = packed.get_size()
    rows, inputs = sympy_product(leading), {"PACKED": (packed := in_memory(packed))}
    row_strides = fold(leading, packed.get_stride()[:-1])[1]
    is_aligned = packed.get_stride()[-1] == 1 and packed.get_name() not in V.graph.unaligned_buffers
    alignment = _unit(buckets.size, packed.get_layout().offset, *row_strides) if is_aligned else 1

    def launch(call: str, programs: Any, size: tuple[Any, Any], dtype: torch.dtype, warps: int = 4) -> Any:
        given = dict(inputs)
        return emit(
            lambda result: _UnpackKernel(result, given, programs, warps, call, buckets, alignment), given, size, dtype
        )

    if not sizes.holds(sympy.Le(buckets.per_row, packed_plan.SCAN_CHUNK)):
        chunks = ceil_div(buckets.per_row, packed_plan.SCAN_CHUNK)
        call = f"sum_pads({{source}}, {{sizes}}, {{output}}, {{index}}, {alignment})"
        inputs["SUMS"] = in_memory(
            launch(call, ceil_div(rows * chunks, packed_plan.SCAN_CHUNKS), (rows, chunks), torch.int64)
        )
    tile = packed_plan.plan_unpack(sizes.hint(buckets.size), rows == 1 or _unit(buckets.values) >= 4)
    constants = ", ".join(map(str, (*hfp8(forward)[:2], buckets.is_padded, alignment, rows == 1, *tile[:2])))
    sums = "SUMS" if "SUMS" in inputs else "None"
    call = f"unpack({{source}}, {sums}, {{sizes}}, {{output}}, {triton_type(out_dtype)}, {{index}}, {constants})"
    result = launch(
        call, tile.programs(rows * buckets.per_row, buckets.size), (rows, buckets.values), out_dtype, tile.warps
    )
    return lowering.view(result, [*leading, buckets.values])


def _has_template(packed: Any, width: Any) -> bool:
    elements = sympy_product(packed.get_size()[:-1]) * width
    return gpu_of(packed.get_device()) is not None and elements not in (0, 1)


def _lower_rowwise(packed: Any, forward: bool, out_dtype: torch.dtype) -> Any:
    buckets = buckets_for_unpacking(packed.get_size()[-1], None)
    if not _has_template(packed, buckets.values):
        return call_eager(unpack.rowwise, packed, forward, out_dtype)
    return _lower(packed, forward, buckets, out_dtype)


def _lower_padded(packed: Any, forward: bool, row_dim: int, width: Any, out_dtype: torch.dtype) -> Any:
    if width is None or packed.get_size()[-1] == 0 or not _has_template(packed, width):
        return call_eager(unpack.padded, packed, forward, row_dim, width, out_dtype)
    return _lower(packed, forward, buckets_for_unpacking(packed.get_size()[-1], row_dim, width), out_dtype)


def install() -> None:
    for operator, lower in ((unpack.rowwise, _lower_rowwise), (unpack.padded, _lower_padded)):
        lowering.register_lowering(operator, type_promotion_kind=None)(with_all_arguments(operator, lower))
