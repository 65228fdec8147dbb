"""Moves a lookup of rows ahead of the unpacking that feeds it, so that only those rows are read."""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern
from torch.fx import Node

from inductor_fp8.ops import unpack

aten = torch.ops.aten


def _indices(lookup: Any) -> list[Node | None]:
    return [lookup.args[1]] if lookup.target is aten.embedding.default else list(lookup.args[1])


def _takes_whole_unpacked_rows(match: Match) -> bool:
    lookup: Any = match.output_node()
    table = lookup.args[0]
    has_width = table.target is unpack.rowwise or (
        table.target is unpack.padded and len(table.args) > 3 and table.args[3] is not None
    )
    return has_width and len(table.users) == 1 and len(_indices(lookup)) < table.meta["val"].dim()


def _look_up_first(match: Match, table: Any, *args: Any, **kwargs: Any) -> None:
    operands = [table.args[0], *_indices(match.output_node()), *table.args[1:]]
    count = len(_indices(match.output_node()))

    def unpack_rows(*tensors: Any) -> Tensor:
        given = iter(tensors)
        packed, *rest = (next(given) if isinstance(operand, Node) else operand for operand in operands)
        return table.target(aten.index.Tensor(packed, rest[:count]), *rest[count:])

    match.replace_by_example(unpack_rows, [operand for operand in operands if isinstance(operand, Node)])
    match.graph.erase_node(table)


def install() -> None:
    for lookup in (aten.index.Tensor, aten.embedding.default):
        pattern = CallFunctionVarArgs(lookup)
        register_graph_pattern(pattern, _takes_whole_unpacked_rows, pass_dict=pass_patterns[0])(_look_up_first)
