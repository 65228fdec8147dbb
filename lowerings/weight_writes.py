"""Refuses a graph that writes into an FP8 layer's `.weight`, as eager mode does. That is a temporary there."""

from torch.fx import GraphModule

from inductor_fp8.modules.weight_view import READ_ONLY
from inductor_fp8.ops import dequantize

from . import compat
from .constants import example, has_storage, written_storages


def _check(module: GraphModule) -> None:
    calls = module.graph.find_nodes(op="call_function", target=dequantize.operator)
    weights = [example(node) for node in calls if "in _dequantized" in (node.stack_trace or "")]
    storages = {weight.untyped_storage()._cdata for weight in weights if has_storage(weight)}
    if storages and storages & written_storages(module.graph, if_unknown=False):
        raise RuntimeError(READ_ONLY)


def install() -> None:
    compat.run_before_autograd(_check)
