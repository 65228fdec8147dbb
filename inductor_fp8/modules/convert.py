"""Turns the layers that were selected into FP8 layers, in place."""

import functools
from typing import Any

from torch import nn

from ..layout import GROUP, PER_ROW, Block
from .linear import Linear, Scheme
from .selection import Layer, select


def _norm_widths(model: nn.Module) -> set[int]:
    norms = (module for module in model.modules() if "Norm" in type(module).__name__)
    shapes = (
        getattr(norm, "normalized_shape", None) or getattr(getattr(norm, "weight", 0), "shape", ()) for norm in norms
    )
    return {shape[-1] for shape in shapes if isinstance(shape, tuple | list) and shape}


def _input_block_for(width: int, norm_widths: set[int], earlier_widths: set[int]) -> Block:
    """Whichever the kernel before the layer can compute: a norm holds whole rows, and a GEMM only a tile of each."""
    return GROUP if width in earlier_widths - norm_widths and width % GROUP[1] == 0 else PER_ROW


def _leave_fused_paths(model: nn.Module) -> None:
    """torch's encoder has an inference path that takes the weights and never calls the layers."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder)
        if is_encoder and any(isinstance(inner, Linear) for inner in module.modules()):
            switch = "use_nested_tensor" if isinstance(module, nn.TransformerEncoder) else "activation_relu_or_gelu"
            setattr(module, switch, False)


def convert_groups(model: nn.Module, groups: list[list[Layer]], scheme: Scheme, picks_input_block: bool) -> None:
    # A rehearsal. Keeping the originals for a rollback would need more memory than the whole model had, so whatever
    # can fail (a NaN, a dtype, a lack of memory) must fail before the first layer changes.
    for group in groups:
        group[0].quantize(scheme)
    norm_widths, earlier_widths = _norm_widths(model), set[int]()
    for group in groups:
        weight = group[0].quantize(scheme)
        n, k = weight.values.shape
        block = _input_block_for(k, norm_widths, earlier_widths) if picks_input_block else scheme.input_block
        earlier_widths.add(n)
        for layer in group:
            layer.adopt(weight, scheme._replace(input_block=block)).has_picked_input_block = picks_input_block
    _leave_fused_paths(model)


def _convert_what_is_stored(
    scheme: Scheme, picks_input_block: bool, model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """A stored model keeps its FP8 layers, also those that `convert` would now find too small."""

    def is_stored_in_fp8(module: nn.Module, name: str) -> bool:
        layer = [name] * bool(name) + ["in_proj"] * isinstance(module, nn.MultiheadAttention)
        return getattr(module, "fp8_skip_reason", None) and prefix + ".".join([*layer, "weight_scale"]) in state  # type: ignore[return-value]

    was_float = not isinstance(model, Linear)
    if groups := select(model, is_stored_in_fp8, convert_head=True, convert_small=True).groups:
        convert_groups(model, groups, scheme, picks_input_block)
    if was_float and isinstance(model, Linear):  # too late for its own way of loading
        state[f"{prefix}fp8_weight"] = state.pop(f"{prefix}weight")


def convert_on_loading(model: nn.Module, scheme: Scheme, picks_input_block: bool) -> None:
    """Pickled models name the hook, so it must keep its name and its module."""
    model.register_load_state_dict_pre_hook(functools.partial(_convert_what_is_stored, scheme, picks_input_block))
