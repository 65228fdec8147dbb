"""What `.weight` of an FP8 layer returns in eager mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

READ_ONLY = (
    "The `.weight` of an FP8 layer is computed from its FP8 values, so writing into it would be lost. "
    "Change the weight before fp8.convert, or assign a whole new one: `layer.weight = nn.Parameter(...)`."
)
_NEED_MEMORY = (
    Tensor.contiguous,
    Tensor.numpy,
    Tensor.tolist,
    Tensor.__array__,
    Tensor.__reduce_ex__,
    Tensor.__deepcopy__,
)


def is_sharded(x: object) -> bool:
    """Whether `x` is a DTensor, without importing that class."""
    return hasattr(x, "device_mesh")


class WeightView(Tensor):
    """A read-only float tensor whose values are computed when an operation needs them.

    Model code that only asks for the dtype, shape or device, as T5 does in every forward, costs nothing.
    """

    _values: Callable[[], Tensor]

    @staticmethod
    def __new__(cls: Any, values: Callable[[], Tensor], like: Tensor, dtype: torch.dtype) -> "WeightView":
        view = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=dtype, device=like.device)
        view._values = values
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._values())

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            raise RuntimeError(READ_ONLY)
        follows_dtensor = bool(args) and is_sharded(args[0])  # which would dispatch first, and refuse this class
        if follows_dtensor or function in _NEED_MEMORY or function == Tensor.data.__set__:  # type: ignore[attr-defined]
            args = tree_map_only(cls, lambda view: view._values(), args)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for position, argument in enumerate(operator._schema.arguments):
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            if argument.is_write and any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                raise RuntimeError(READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda view: view._values(), (args, kwargs))
        result = operator(*args, **kwargs)
        if operator.is_view:  # or a write through the view would go unnoticed
            return tree_map_only(Tensor, lambda part: cls(lambda: part, part, part.dtype), result)
        return result
