"""Tells `torch.distributed.checkpoint.state_dict` that a state dict calls the parameter `fp8_weight` `weight`."""

import functools
import sys
from typing import Any

from torch import nn

from ..modules import Linear


def _stored_name(model: nn.Module, name: str) -> str:
    path, dot, last = name.rpartition(".")
    is_ours = last == "fp8_weight" and isinstance(model.get_submodule(path), Linear)
    return f"{path}{dot}weight" if is_ours else name


def install() -> None:
    module: Any = sys.modules["torch.distributed.checkpoint.state_dict"]
    full_names = module._get_fqns

    @functools.wraps(full_names)
    def stored_full_names(model: nn.Module, name: str, *args: Any, **kwargs: Any) -> Any:
        return full_names(model, _stored_name(model, name), *args, **kwargs)

    module._get_fqns = stored_full_names
