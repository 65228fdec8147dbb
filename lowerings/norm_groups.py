"""Quantization in groups of 128 inside the kernel of the norm before it.

Inductor only joins reductions over the same extent. So the groups' scales pose as a scan along the whole row, which
it does join with the norm, and the two steps that are no scan's are written here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.codegen.common import DeferredLine
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V, ops
from torch.fx import Node
from torch.utils._sympy.functions import FloorDiv

from inductor_fp8.device import gpu_of
from inductor_fp8.formats import cap_for_kernel
from inductor_fp8.layout import GROUP, as_matrix, is_empty, scale_shape
from inductor_fp8.ops import quantize

from .arithmetic import cast_on_gpu, define_internal, divide_exactly, round_to
from .nodes import arguments, is_reduction, reachable, value

LONGEST_ROW = 8192
"""That a program keeps in registers."""


@dataclass(frozen=True)
class _Recipe:
    """In the place of a scan's function."""

    cap: float
    dtype: torch.dtype


class GroupScales(ir.Scan):
    """Loops over [M, K], and writes [M, K / 128]."""

    def store_reduction(self, name: Any, indexer: Any, rows: Sequence[Any], cols: Sequence[Any]) -> Any:
        (scale,) = ops.scan(self.dtypes, self.combine_fn, (self.inner_fn([*rows, *cols]),))
        return ops.store(name or "unnamed", indexer([*rows, FloorDiv(cols[0], GROUP[1])]), scale)


def _lower(matrix: Any, dtype: torch.dtype, cap: float | None) -> Any:
    (m, k), device, load = matrix.get_size(), matrix.get_device(), matrix.make_loader()
    scan: dict[str, Any] = {
        "ranges": [m],
        "scan_ranges": [k],
        "size": [m, k // GROUP[1]],
        "dtypes": (torch.float32,),
        "inner_fns": (load,),
        "combine_fn": _Recipe(cap_for_kernel(cap), dtype),
        "reindex": lambda rows, cols: [*rows, *cols],
        "reduction_hint": ReductionHint.INNER,
        "output_index": 0,
    }
    result = ir.TensorBox.create(GroupScales(device=device, dtype=torch.float32, inner_fn=load, **scan))
    result.realize()
    ir.as_storage_and_layout(result, freeze=True, want_contiguous=True)
    return result


_group_scales = define_internal(
    "group_scales(Tensor matrix, ScalarType dtype, float? cap) -> Tensor",
    lambda matrix, dtype, cap: quantize.reference(matrix, GROUP, dtype, None, cap)[1],
    _lower,
)


def follows_norm(node: Node) -> bool:
    """Whether `node` quantizes, in whole groups, rows that have just been reduced."""
    source, block, _, given_scale, _ = arguments(node)
    x, gpu = value(source), gpu_of(value(source).device)
    k, has_own_tiles = x.shape[-1], inductor_config.combo_kernels or inductor_config.triton.tile_reductions
    if not (gpu and gpu.has_fp8 and tuple(block) == GROUP and given_scale is None) or has_own_tiles:
        return False
    if not isinstance(k, int) or k % GROUP[1] != 0 or not GROUP[1] < k <= LONGEST_ROW or is_empty(x):
        return False
    before = reachable(node, lambda step: step.all_input_nodes)
    lengths = (length for step in before if is_reduction(step) for length in value(step.args[0]).shape[-1:])
    return any(isinstance(length, int) and length == k for length in lengths)


def quantize_in_norm(x: Tensor, block: Any, dtype: torch.dtype, given_scale: None, cap: float | None) -> Any:
    matrix = as_matrix(round_to(x, x.dtype))
    scale = _group_scales(matrix, dtype, cap)
    q = cast_on_gpu(divide_exactly(matrix, scale[..., None].expand(-1, -1, GROUP[1]).reshape(matrix.shape)), dtype)
    return q.reshape(x.shape).contiguous(), scale.reshape(scale_shape(x.shape, GROUP))


def computes_group_scales(features: Any) -> bool:
    return any(isinstance(getattr(node.node, "data", None), GroupScales) for node in features.scheduler_nodes())


def _import(kernel: Any, function: str) -> str:
    return kernel.helper_functions.add(f"from inductor_fp8.kernels.quantize_math import {function} as {{name}}\n")


def _with_recipes(scan: Callable[..., Any]) -> Callable[..., Any]:
    def scan_or_scale(kernel: Any, dtypes: Any, recipe: Any, values: Any) -> Any:
        if not isinstance(recipe, _Recipe):
            return scan(kernel, dtypes, recipe, values)
        assert kernel.persistent_reduction
        tile = f"tl.broadcast_to({values[0]}, {kernel.dense_size_str()})"
        call = f"{_import(kernel, 'spread_group_scales')}({tile}, {recipe.cap}, {triton_type(recipe.dtype)})"
        return (kernel.cse.generate(kernel.compute, call, dtype=torch.float32, shape=tuple(kernel.dense_size_list())),)

    return scan_or_scale


def _once_for_each_group(store: Callable[..., None]) -> Callable[..., None]:
    def store_any(kernel: Any, name: str, index: sympy.Expr, spread: Any, *rest: Any, **options: Any) -> None:
        if not isinstance(data := getattr(V.graph.name_to_buffer.get(name), "data", None), GroupScales):
            return store(kernel, name, index, spread, *rest, **options)
        row = kernel.indexing(index.subs(dict.fromkeys(kernel.range_trees[-1].var_list, 0)))
        mask = " & ".join(sorted(mask for mask in map(str, row.mask_vars) if mask[0] != "r")) or True
        call = f"({kernel.args.output(name)} + ({row.index_str}), {spread}, {mask}, {data.size[1]})"
        kernel.stores.writeline(DeferredLine(name, _import(kernel, "store_group_scales") + call))

    return store_any


def install() -> None:
    kernel: Any = TritonKernel
    # `reductions` sees to the kernels that run. This is for those that Inductor builds only to time a fusion.
    is_persistent = kernel.should_use_persistent_reduction
    kernel.should_use_persistent_reduction = lambda self: computes_group_scales(self.features) or is_persistent(self)
    kernel.scan, kernel.store = _with_recipes(kernel.scan), _once_for_each_group(kernel.store)
