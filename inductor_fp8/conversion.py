"""`fp8.convert`: gives a model's linear layers FP8 weights, in place."""

import warnings
from typing import Literal

import torch
from torch import nn

from .layout import PER_ROW, Block
from .modules.convert import convert_groups, convert_on_loading
from .modules.linear import Linear, Scheme
from .modules.selection import Filter, select


def convert[Model: nn.Module](
    model: Model,
    *,
    filter: Filter | None = None,
    convert_head: bool = False,
    convert_small: bool = False,
    weight_block: Block = PER_ROW,
    input_block: Block | Literal["auto"] | None = "auto",
    weight_dtype: torch.dtype = torch.float8_e4m3fn,
    amax_cap: float | None = None,
) -> Model:
    """Give `model`'s linear layers FP8 weights, in place, and return it.

    `filter(module, name)` can leave layers out. So are the output head, layers that are too small to gain, and any
    whose weight is tied to something that stays in floating point. `explain` lists them.
    """
    from .checkpoints import replace_save_method  # not for every `import torch`

    picks_input_block = input_block == "auto"
    scheme = Scheme(weight_block, PER_ROW if picks_input_block else input_block, weight_dtype, amax_cap)  # type: ignore[arg-type]
    scheme.check()
    groups, skipped = select(model, filter, convert_head, convert_small)
    convert_groups(model, groups, scheme, picks_input_block)
    replace_save_method(model)
    for module, reason in skipped.items():
        module.fp8_skip_reason = reason  # type: ignore[assignment]
    if skipped:
        convert_on_loading(model, scheme, picks_input_block)
    if not any(isinstance(module, Linear) for module in model.modules()):
        reasons = "".join(f" Skipped: {reason}." for reason in dict.fromkeys(skipped.values()))
        warnings.warn(f"fp8.convert found no layer to convert.{reasons}", stacklevel=2)
    return model
