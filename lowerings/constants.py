"""Computes, while compiling, a node of a traced graph that depends on no input."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode


class _OnlyPureOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in operator.tags or "empty" in operator.name()
        if operator.namespace != "aten" or is_random:
            raise NotImplementedError(operator)
        return operator(*args, **(kwargs or {}))


def example(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def written_storages(graph: Graph, if_unknown: bool = True) -> set[int]:
    """Neither Dynamo's graph nor an exported one is functional. Dynamo's examples have been through every write, which
    those made in inference mode do not count."""
    writers = (node for node in graph.nodes if getattr(getattr(node.target, "_schema", None), "is_mutable", False))
    operands = {operand for writer in writers for operand in writer.all_input_nodes if if_unknown}
    tensors = ((node, example(node)) for node in graph.nodes if has_storage(example(node)))
    written = (x for node, x in tensors if node in operands or (if_unknown if x.is_inference() else x._version))
    return {x.untyped_storage()._cdata for x in written}


def has_storage(x: Any) -> bool:
    return (
        isinstance(x, Tensor) and x.layout == torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(x)
    )


def is_never_written(node: Node, written: set[int]) -> bool:
    return has_storage(example(node)) and example(node).untyped_storage()._cdata not in written


def evaluate(node: Node, written: set[int]) -> Tensor | None:
    """To be called outside of fake mode."""
    needed, pending = {node}, [node]
    while pending:
        step = pending.pop()
        if step.op not in ("call_function", "call_method") or not is_never_written(step, written):
            return None
        pending += [x for x in step.all_input_nodes if x not in needed]
        needed.update(step.all_input_nodes)
    values: dict[Node, Any] = {}
    try:
        with _OnlyPureOperators():
            for step in sorted(needed):
                args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
                is_method = isinstance(step.target, str)
                function: Any = getattr(Tensor, str(step.target)) if is_method else step.target
                values[step] = function(*args, **kwargs)
    except Exception:  # a step may need context that the graph sets up elsewhere
        return None
    return values[node]
