"""Questions about the nodes of an ATen graph."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from inductor_fp8.ops import dequantize, quantize
from inductor_fp8.ops.library import with_all_arguments

aten, prims = torch.ops.aten, torch.ops.prims

CAST = prims.convert_element_type.default
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
_SCANS = (aten.cumsum.default, aten.cumprod.default, aten.logcumsumexp.default)
_UNTAGGED_POINTWISE = (
    aten.clone.default,
    prims.fma.default,
    aten.copy.default,
    dequantize.operator,
)


def value(node: Any) -> Any:
    return node and node.meta["val"]


def arguments(node: Any) -> tuple[Any, ...]:
    """Of a call of one of our operators."""
    return with_all_arguments(node.target, lambda *arguments: arguments)(*node.args)


def has_tag(node: Any, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_reduction(node: Node) -> bool:
    return has_tag(node, torch.Tag.reduction) or node.target in (*_SCANS, quantize.operator)


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target in (*RESHAPES, operator.getitem)


def before_views(node: Any) -> Any:
    while is_view(node):
        node = node.args[0]
    return node


def is_pointwise_or_view(node: Node) -> bool:
    return is_view(node) or node.target in _UNTAGGED_POINTWISE or has_tag(node, torch.Tag.pointwise)


def reachable(
    start: Node, neighbours: Callable[[Node], Iterable[Node]], ignored: Iterable[Node] = ()
) -> Iterator[Node]:
    """The forward graph's nodes that only pointwise work and views separate from `start`, nearest first."""
    seen, pending = {start, *ignored}, [start]
    while pending:
        for node in neighbours(pending.pop(0)):
            if node not in seen and node.meta.get("partitioner_tag") != "is_backward":
                seen.add(node)
                pending += [node] * is_pointwise_or_view(node)
                yield node
