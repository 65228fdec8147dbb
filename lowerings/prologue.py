"""Pointwise work that a template does on its operands as it loads them.

Inductor's own prologues are refused where they need fp32 for a 16-bit result. This inlines an operand's unrealised
computation into a `load` callback instead, as Inductor does in its pointwise kernels.
"""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch._inductor import dependencies, ir
from torch._inductor.loop_body import LoopBody, MemoryUsageType
from torch._inductor.utils import sympy_index_symbol, triton_type
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.functions import Identity

from . import sizes
from .epilogue import KNOWN_OPERATIONS, count_operations
from .template import CallbackKernel

_MOST_OPERATIONS = 32  # they are repeated for every tile, and a long slice is read twice


class Read(NamedTuple):
    """One load that computing an operand makes."""

    buffer: Any
    strides: list[int]
    """For each of the operand's dims, as first seen. 0 where the load is broadcast, or the dim has size 1."""


def trace(x: Any) -> LoopBody:
    """As Inductor traces its own loops, which turns computed indices into plain ones and rejoins split dims."""
    positions, ranges = dependencies.index_vars_no_squeeze(x.get_size(), prefix="q")
    with mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
        return LoopBody(x.make_loader(), positions, ranges, positions[0], [])


def _can_inline(body: LoopBody) -> bool:
    operations = count_operations([body])
    is_known = operations.keys() <= KNOWN_OPERATIONS | {"check_bounds"}
    return is_known and operations.total() <= _MOST_OPERATIONS and not body.indirect_vars


def _loads(body: LoopBody) -> list[tuple[str, sympy.Expr]]:
    """Buffer names and indices, without the wrappers with which a `cat` keeps its indices from being simplified."""
    return [
        (str(entry.buffer_name), body.indexing_exprs[entry.index_name].replace(Identity, lambda x: x))
        for entry in body.memory_usage[MemoryUsageType.LOAD]
    ]


def pin(x: Any) -> tuple[Any, list[Read]]:
    """`x` as it is computed now, even if a later user has it stored, and what that reads, with settled strides."""
    if not _can_inline(trace(x)):
        x.realize()
    x = ir.Pointwise.create(device=x.get_device(), dtype=x.get_dtype(), inner_fn=x.make_loader(), ranges=x.get_size())
    buffers = buffers_read(x)
    for buffer in buffers.values():
        if isinstance(buffer, ir.ComputedBuffer):
            buffer.decide_layout()
        elif isinstance(buffer.get_layout(), ir.FlexibleLayout):
            buffer.freeze_layout()
    body = trace(x)
    return x, [
        Read(buffers[name], [abs(sizes.hint(step)) for step in V.graph.sizevars.stride_vars(index, body.iter_vars)])
        for name, index in _loads(body)
    ]


def buffers_read(x: Any) -> dict[str, Any]:
    names = (name for name, _ in _loads(trace(x)) if V.graph.try_get_buffer(name) is not None)
    return {name: ir.InputsKernel.unwrap_storage_for_input(V.graph.get_buffer(name)) for name in names}


def inline(kernel: CallbackKernel, operands: Sequence[Any]) -> tuple[str, list[Any]]:
    """The lines of a callback that compute `operands` at its indices, and the variables that then hold them."""
    entries = kernel.range_trees[0].construct_entries(list(kernel.index_sizes()))
    for name, entry in zip(kernel.indices, entries, strict=True):
        entry.set_name(name)
    with kernel.create_subgraph_body("<INLINED>", clear_cse=True):
        kernel.template_mask = "mask"
        kernel.template_out_shape = kernel.shape_of("xindex")
        values = [trace(operand)([*map(sympy_index_symbol, kernel.indices)]) for operand in operands]
        kernel.codegen_body()
        kernel.cse.invalidate(OrderedSet())
        return f"{kernel.flat_index_source()}\n{kernel.body.getvalue()}", values


class PrologueKernel(CallbackKernel):
    """Adds the callback `load(*indices, mask, output, POLICY)`, which returns a tuple of `operands`."""

    operands: Sequence[Any]
    compute_dtype: torch.dtype

    def load_source(self) -> str:
        lines, values = inline(self, self.operands)
        wide = triton_type(self.compute_dtype)
        # By way of `where`, since a constant has another rank and `broadcast_to` would refuse it.
        tiles = "".join(f"tl.where(tl.full(xindex.shape, True, tl.int1), {x}, 0).to({wide}), " for x in values)
        body = textwrap.indent(f"{lines}return {tiles}".replace("'evict_last'", "POLICY"), "    ").strip()
        return self.callback_source("load", body, after="POLICY: tl.constexpr")
