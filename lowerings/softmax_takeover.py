"""Replaces torch's softmax, log-softmax and their gradients in compiled graphs, where ours was timed faster.

They arrive decomposed. The patterns run on the joint graph: after attention has become SDPA, and before the
partitioner, which may split a softmax between forward and backward.
"""

from typing import Any

import torch
from torch._inductor.fx_passes.joint_graph import pass_patterns
from torch._inductor.pattern_matcher import CallFunction, KeywordArg, Match, register_graph_pattern
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq

from inductor_fp8 import config, notes
from inductor_fp8.device import gpu_of
from inductor_fp8.formats import FLOAT_DTYPES
from inductor_fp8.layout import memory_order
from inductor_fp8.ops import softmax

from . import compat
from .decisions import accepts, layer_name
from .nodes import CAST, is_reduction, reachable, value
from .softmax import MOST_READ_ACROSS, fused_softmax, is_left_to_inductor

aten, prims = torch.ops.aten, torch.ops.prims
_SELECTIONS = (aten.gather.default, aten.index.Tensor, aten.slice.Tensor, aten.select.int, aten.embedding.default)


def _along(reduction: Any, x: Any) -> CallFunction:
    return CallFunction(reduction, x, KeywordArg("dims"), True)


def _forward_pattern(is_log: bool) -> CallFunction:
    x = KeywordArg("x")
    shifted = CallFunction(aten.sub.Tensor, x, _along(aten.amax.default, x), _users=1 + is_log)
    terms = CallFunction(aten.exp.default, shifted, _users=2 - is_log)
    total = _along(aten.sum.dim_IntList, terms)
    if is_log:
        return CallFunction(aten.sub.Tensor, shifted, CallFunction(aten.log.default, total))
    return CallFunction(aten.div.Tensor, terms, total)


def _gradient_pattern(is_log: bool) -> CallFunction:
    grad, y = KeywordArg("grad"), KeywordArg("y")
    if is_log:
        share = CallFunction(aten.mul.Tensor, CallFunction(aten.exp.default, y), _along(aten.sum.dim_IntList, grad))
        return CallFunction(aten.sub.Tensor, grad, share)
    product = CallFunction(aten.mul.Tensor, grad, y, _users=2)
    return CallFunction(
        prims.fma.default, CallFunction(aten.neg.default, y), _along(aten.sum.dim_IntList, product), product
    )


def _before(targets: tuple[Any, ...], node: Any) -> Any:
    while node.target in targets:
        node = node.args[0]
    return node


def _stock_fuses_more(match: Match) -> bool:
    """Inductor may never store a softmax that is reduced or picked from, as in cross-entropy. It also joins it with
    other reductions of the same slices."""
    x, shape = match.kwargs["x"], value(match.kwargs["x"]).shape
    if any(
        is_reduction(node) or node.target in _SELECTIONS
        for node in reachable(match.output_node(), lambda node: node.users, match.nodes)
    ):
        return True
    nearby = (
        *reachable(x, lambda node: node.all_input_nodes, match.nodes),
        *reachable(_before((CAST,), x), lambda node: node.users, match.nodes),
    )
    return any(is_reduction(node) and _has_shape(node.args[0], shape) for node in nearby)


def _has_shape(node: Any, shape: Any) -> bool:
    return value(node).dim() == len(shape) and statically_known_true(sym_eq(value(node).shape, shape))


def _order(x: Any) -> list[int]:
    order = memory_order([*map(compat.hint_of, x.stride())])
    return [dim for dim in order if compat.hint_of(x.shape[dim]) > 1]


def _has_options(match: Match) -> bool:
    """Such as `alpha`, which a pattern overlooks."""
    return any(node.kwargs for node in match.nodes)


def _has_awkward_columns(x: Any, dim: int) -> bool:
    """Unaligned rows are loaded value by value. Inductor is as fast on very long slices, and short fp32 ones."""
    length, inners = compat.hint_of(x.shape[dim]), compat.hint_of(x.stride(dim))
    return inners > 8 and inners * x.itemsize % 16 != 0 and (length > 4096 or (length <= 64 and x.itemsize > 2))


def _why_not(match: Match) -> str | None:
    x, dims = value(match.kwargs["x"]), match.kwargs["dims"]
    gpu, dim = gpu_of(x.device), dims[0]
    if gpu is None:
        return "this device has no kernel"
    if _has_options(match) or len(dims) != 1 or x.dtype not in (torch.float32, torch.float64):
        return "it is not torch's own"
    if free_unbacked_symbols(x) or is_left_to_inductor(x, dim):
        return "Inductor is as fast at this size"
    if _stock_fuses_more(match):
        return "Inductor fuses it with more"
    if _order(x) != _order(value(match.output_node())):
        return "it transposes"
    if config.takeover_everywhere:
        return None
    length, source = compat.hint_of(x.shape[dim]), value(_before((CAST, aten.clone.default), match.kwargs["x"]))
    is_row = compat.hint_of(x.stride(dim)) == 1
    # A short row that is dynamic often grows, as in attention with a cache, and our guards would recompile the model.
    if not isinstance(x.shape[dim], int) and length <= 1024 and is_row:
        return "its length may grow"
    if _order(source) != _order(x) and (length > MOST_READ_ACROSS or compat.hint_of(source.stride(dim)) != 1):
        return "it transposes"
    if _has_awkward_columns(source, dim):
        return "Inductor is as fast on these unaligned columns"
    return None if gpu.is_hopper else "it has not been timed on this GPU"


def _should_take_over(match: Match) -> bool:
    return accepts("softmax", match.output_node(), lambda _: _why_not(match))


def _should_take_over_gradient(match: Match, forward: CallFunction) -> bool:
    grad, y = match.kwargs["grad"], match.kwargs["y"]
    if _has_options(match) or not (isinstance(grad, Node) and isinstance(y, Node) and _has_shape(grad, value(y).shape)):
        return False
    producer = forward.match(_before((CAST, aten.alias.default), y))
    return (
        isinstance(producer, Match)
        and producer.kwargs["dims"] == match.kwargs["dims"]
        and value(grad).dtype == value(y).dtype
        and _order(value(y)) == _order(value(match.output_node()))
        and _should_take_over(producer)
    )


def _replace(match: Match, target: Any, *arguments: Any) -> None:
    """With `target(*arguments, dtype)`. Only a result that is wanted in 16 bits may use the fast exponential."""
    result: Any = match.output_node()
    if (
        len(result.users) == 1
        and (cast := next(iter(result.users))).target is CAST
        and value(result).dtype == torch.float32
    ):
        result = cast if value(cast).dtype in FLOAT_DTYPES else result
    with match.graph.inserting_before(result):
        ours = match.graph.call_function(target, (*arguments, value(result).dtype))
    result.replace_all_uses_with(ours, propagate_meta=True)
    if result is not match.output_node():
        match.graph.erase_node(result)
    match.erase_nodes()


def _register(is_log: bool) -> None:
    forward, patterns = _forward_pattern(is_log), pass_patterns[1]

    @register_graph_pattern(forward, _should_take_over, pass_dict=patterns)
    def take_over(match: Match, x: Node, dims: list[int]) -> None:
        notes.add(notes.Note([layer_name(match.output_node())], "softmax"))
        _replace(match, fused_softmax, x, dims[0], is_log)

    @register_graph_pattern(
        _gradient_pattern(is_log), lambda match: _should_take_over_gradient(match, forward), pass_dict=patterns
    )
    def take_over_gradient(match: Match, grad: Node, y: Node, dims: list[int]) -> None:
        _replace(match, softmax.gradient, grad, y, dims[0], is_log)


def install() -> None:
    for is_log in (False, True):
        _register(is_log)
