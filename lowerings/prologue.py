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
from torch._inductor.ops_handler import OpCounterCSE
from torch._inductor.utils import sympy_index_symbol, triton_type
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from . import sizes
from .epilogue import KNOWN_OPERATIONS
from .template import CallbackKernel

_MOST_OPERATIONS = 32  # they are repeated for every tile, and a long slice is read twice


class Read(NamedTuple):
    """One load that computing an operand makes."""

    buffer: Any
    strides: list[int]
    """For each of the operand's dims, as first seen. 0 where the load is broadcast, or the dim has size 1."""


def _accesses(x: Any) -> Any:
    with mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
        return dependencies.extract_read_writes(x.make_loader(), x.get_size())


def _can_inline(x: Any) -> bool:
    counter = OpCounterCSE(V.MockHandler())
    with V.set_ops_handler(counter), mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
        x.make_loader()([sympy_index_symbol(f"i{dim}") for dim in range(len(x.get_size()))])
    work = counter.getvalue()
    return work.num_ops <= _MOST_OPERATIONS and set(work.used_ops) <= KNOWN_OPERATIONS


def pin(x: Any) -> tuple[Any, list[Read]]:
    """`x` as it is computed now, even if a later user has it stored, and what that reads, with settled strides."""
    if not _can_inline(x):
        x.realize()
    x = ir.Pointwise.create(device=x.get_device(), dtype=x.get_dtype(), inner_fn=x.make_loader(), ranges=x.get_size())
    buffers = {
        read.name: ir.InputsKernel.unwrap_storage_for_input(V.graph.get_buffer(read.name))
        for read in _accesses(x).reads
    }
    for buffer in buffers.values():
        if isinstance(buffer, ir.ComputedBuffer):
            buffer.decide_layout()
        elif isinstance(buffer.get_layout(), ir.FlexibleLayout):
            buffer.freeze_layout()
    accesses, reads = _accesses(x), []
    for read in accesses.reads:
        strides = iter(V.graph.sizevars.stride_vars(read.index, accesses.range_vars))
        reads.append(
            Read(buffers[read.name], [0 if size == 1 else abs(sizes.hint(next(strides))) for size in x.get_size()])
        )
    return x, reads


class PrologueKernel(CallbackKernel):
    """Adds the callback `load(*indices, mask, output, POLICY)`, which returns a tuple of `operands`."""

    operands: Sequence[Any]
    compute_dtype: torch.dtype

    def load_source(self) -> str:
        entries = self.range_trees[0].construct_entries(list(self.index_sizes()))
        for name, entry in zip(self.indices, entries, strict=True):
            entry.set_name(name)
        with self.create_subgraph_body("<LOAD>", clear_cse=True):
            self.template_mask = "mask"
            self.template_out_shape = tuple(f"xindex.shape[{dim}]" for dim in range(len(self.indices)))
            values = [operand.make_loader()(list(self._ranges())) for operand in self.operands]
            self.codegen_body()
            self.cse.invalidate(OrderedSet())
            lines = self.body.getvalue().replace("'evict_last'", "POLICY")
        wide = "".join(
            f"tl.broadcast_to({value}, xindex.shape).to({triton_type(self.compute_dtype)}), " for value in values
        )
        body = textwrap.indent(f"{self.flat_index_source()}\n{lines}return {wide}", "    ").strip()
        return self.callback_source("load", body, after="POLICY: tl.constexpr")

    def _ranges(self) -> dict[sympy.Symbol, sympy.Expr]:
        return dict(zip(map(sympy_index_symbol, self.indices), self.index_sizes(), strict=True))

    def prepare_indexing(self, index: sympy.Expr) -> sympy.Expr:
        """Rejoin the dims that one index was split into."""
        return super().prepare_indexing(V.graph.sizevars.simplify_with_ranges(index, self._ranges()))
