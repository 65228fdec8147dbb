"""Computes, while compiling, a node of Dynamo's graph that depends on no input."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode


class _NotConstantError(Exception):
    pass


class _OnlyPureOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in operator.tags or "empty" in operator.name()
        if operator.namespace != "aten" or is_random:
            raise _NotConstantError
        return operator(*args, **(kwargs or {}))


def example(node: Any) -> Any:
    return node.meta.get("example_value")


def _is_never_written(node: Node) -> bool:
    """Dynamo's graph is not functional, but its examples have been through every write, by way of any view."""
    x = example(node)
    return isinstance(x, Tensor) and not x.is_inference() and x._version == 0 and not x.requires_grad


def evaluate(node: Node) -> Tensor | None:
    """To be called outside of fake mode."""
    needed, pending = {node}, [node]
    while pending:
        step = pending.pop()
        if step.op not in ("call_function", "call_method") or not _is_never_written(step):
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
    except _NotConstantError:
        return None
    return values[node]
