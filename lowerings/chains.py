"""Finds the pointwise work that stands between one or two products and a later node."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.fx.node import map_aggregate

from inductor_fp8.formats import FLOAT_DTYPES
from inductor_fp8.layout import is_single

from . import activations
from .gemm_launch import Gemm, Step, Value
from .nodes import CAST, RESHAPES, before_views, value

aten = torch.ops.aten

_NAMES = """
    abs add clamp_max clamp_min div eq erf exp exp2 ge gt le lt maximum minimum mul ne neg reciprocal relu rsqrt sigmoid
    sub tanh where
"""
_POINTWISE = {getattr(aten, name) for name in _NAMES.split()}
"""What Gluon compiles to code without branches."""
_MOST_NODES = 40

Products = dict[Node, Gemm]


class Chain(NamedTuple):
    gemm: Gemm
    products: list[Node]


def is_pointwise(node: Node) -> bool:
    if node.target is aten.pow.Tensor_Scalar:
        return node.args[1] in (2, 3)
    is_known = getattr(node.target, "overloadpacket", None) in _POINTWISE and "rounding_mode" not in node.kwargs
    return is_known or node.target in (CAST, *activations.operators)


def _can_be_step(node: Node, like: Tensor) -> bool:
    """With as many elements as the product, a step cannot have broadcast it."""
    if node.target not in RESHAPES and not is_pointwise(node):
        return False
    operands = node.all_input_nodes[:1] if node.target in RESHAPES else node.all_input_nodes
    return (
        all(isinstance(x, Tensor) and x.device == like.device for x in map(value, operands))
        and value(node).dtype in (*FLOAT_DTYPES, torch.bool)
        and statically_known_true(value(node).numel() == like.numel())
    )


def _is_stored(node: Any) -> bool:
    """Whether it is there before the graph runs."""
    return before_views(node).op in ("placeholder", "get_attr")


def region_of(node: Node) -> Hashable:
    """Work must not move past a mutation, or to another stream or memory pool."""
    custom = node.meta.get("custom", {})
    return node.meta.get("mutation_region_id"), custom.get("stream"), custom.get("mempool")


def sharing_key(node: Node, gemm: Gemm) -> Hashable:
    """Equal for products that one launch can compute."""
    ((weight, scale, bias),) = gemm.layers
    tensors = [x for x in (weight, scale.values, bias) if x is not None]
    if not all(_is_stored(x) and all(isinstance(size, int) for size in value(x).shape) for x in tensors):
        return node
    layouts = tuple((x.dtype, is_single(x), () if is_single(x) else x.stride()) for x in map(value, tensors))
    return gemm.x, gemm.scale, gemm.dtype, scale.kind, scale.rows, layouts, region_of(node)


def _behind(last: Node, products: Products) -> list[Node]:
    """`last`, and the nodes that reach it through steps alone, in the graph's order."""
    found, pending = {last}, [last]
    while pending and len(found) < _MOST_NODES:
        node = pending.pop()
        if node not in products and _can_be_step(node, value(last)):
            pending += [x for x in node.all_input_nodes if x not in found]
            found.update(node.all_input_nodes)
    return sorted(found)


def _choices(found: list[Node], products: Products) -> Iterator[list[Node]]:
    for first, second in itertools.combinations(found, 2):
        keys = (sharing_key(node, products[node]) for node in (first, second))
        if len(set(keys)) == 1 and value(first).shape[-1] == value(second).shape[-1]:
            yield [first, second]
    yield from ([node] for node in reversed(found))


def ending_at(last: Node, products: Products) -> Chain | None:
    """The chain that computes `last` from a product or a pair, if nothing else needs any value on the way."""
    if not isinstance(last.meta.get("val"), Tensor) or free_unbacked_symbols(value(last)):
        return None
    behind = _behind(last, products)
    for chosen in _choices([node for node in behind if node in products], products):
        nodes = list(chosen)
        for node in behind:
            if node not in products and not set(node.all_input_nodes).isdisjoint(nodes):
                nodes.append(node)
        steps = nodes[len(chosen) :]
        if (
            nodes[-1] is last
            and all(set(node.users) <= set(steps) for node in nodes[:-1])
            and all(_can_be_step(node, value(chosen[0])) for node in steps)
            and len(set(map(region_of, nodes))) == 1
        ):
            return Chain(_with_steps([products[node] for node in chosen], nodes), chosen)
    return None


def _with_steps(gemms: list[Gemm], nodes: list[Node]) -> Gemm:
    def numbered(arguments: Any) -> Any:
        return map_aggregate(arguments, lambda x: Value(nodes.index(x)) if isinstance(x, Node) and x in nodes else x)

    steps = [Step(nodes.index(x), x.target, numbered(x.args), numbered(x.kwargs)) for x in nodes[len(gemms) :]]
    return gemms[0]._replace(layers=[gemm.layers[0] for gemm in gemms], steps=steps)
