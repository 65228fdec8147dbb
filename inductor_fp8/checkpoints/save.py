"""`fp8.save_pretrained`, and the method of that name on a model with FP8 layers."""

import copy
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..layout import PER_TENSOR
from ..modules.attention import MultiheadAttention
from ..modules.linear import Linear
from . import compressed_tensors, files
from .dependency import import_transformers

_REFUSED_OPTIONS = ("push_to_hub", "variant", "distributed_checkpoint", "save_original_format")


def _check_module(name: str, module: nn.Module) -> None:
    if isinstance(module, MultiheadAttention) or (isinstance(module, Linear) and module.is_transposed):
        original = "Conv1D" if isinstance(module, Linear) else "MultiheadAttention"
        raise ValueError(
            f"`{name}` was a {original}, and compressed-tensors describes only nn.Linear, so Transformers would load "
            "these FP8 weights without their scales. Leave it out with convert's `filter`, or save "
            "`model.state_dict()` and load that into a converted model."
        )
    if hasattr(module, "adapter_layer_names"):
        raise ValueError(f"`{name}` has a PEFT adapter. Save the model without its adapters, and the adapters apart.")


def _fp8_layers(model: nn.Module) -> dict[str, Linear]:
    return {name: x for name, x in model.named_modules(remove_duplicate=False) if isinstance(x, Linear)}


def _stored_state(state: Mapping[str, Tensor], layers: Mapping[str, Linear]) -> dict[str, Tensor]:
    stored, seen = dict(state), set()
    for name, layer in layers.items():
        single = ["weight_scale"] if tuple(layer.scheme.weight_block) == PER_TENSOR else []
        static = [] if layer.input_scale is None else ["input_scale"]
        for part in ("weight", "weight_scale", *static):
            if (key := f"{name}.{part}") not in state:
                raise ValueError(f"`state_dict` lacks `{key}`.")
            x = state[key].reshape(1) if part in single + static else state[key]
            memory = x.device, x.untyped_storage().data_ptr()
            stored[key] = x.clone() if memory in seen else x  # tied layers are each stored whole
            seen.add(memory)
    return stored


def _float_dtype(model: nn.Module, layers: Mapping[str, Linear]) -> torch.dtype:
    """`model.dtype` is that of the first parameter, which may be a scale."""
    first = next(x for x in model.parameters() if x.is_floating_point())
    return next((layer.float_dtype for layer in layers.values() if layer.weight_scale is first), first.dtype)


def save_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "5GB",
    state_dict: Mapping[str, Tensor] | None = None,
) -> None:
    """Write a Transformers model with FP8 layers to the folder `path`, in the compressed-tensors format.

    A checkpoint that is already there is replaced, and other files stay. After an error the folder is as it was.
    """
    source: Any = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    if not isinstance(source, import_transformers().PreTrainedModel):
        raise TypeError(f"`model` must be a Transformers model, but is a {type(source).__name__}. Save its state_dict.")
    modules, layers = dict(source.named_modules(remove_duplicate=False)), _fp8_layers(source)
    if not layers:
        raise ValueError("`model` has no FP8 layer. Pass it to fp8.convert first.")
    for name, module in modules.items():
        _check_module(name, module)
    if getattr(source.config, "quantization_config", None):
        raise ValueError("`model.config` has another `quantization_config`, and a checkpoint can have only one.")
    ignore = [name for name, module in modules.items() if isinstance(module, nn.Linear) and name not in layers]
    quantization = compressed_tensors.write_config(layers, ignore)
    state = source.state_dict() if state_dict is None else state_dict
    if absent := [key for key, x in state.items() if isinstance(x, Tensor) and x.is_meta]:
        raise ValueError(f"`{absent[0]}` is on the meta device, and so has no values to save.")
    with files.replacing_checkpoint(Path(path)) as folder:
        # Under the modules' own names, which are the ones that the config's lists are matched with.
        type(source).save_pretrained(
            source,
            folder,
            state_dict=_stored_state(state, layers),
            max_shard_size=max_shard_size,
            save_original_format=False,
        )
        config = copy.deepcopy(source.config)
        config.quantization_config, config.dtype = quantization, _float_dtype(source, layers)
        config.save_pretrained(folder)


def _save_method(
    model: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, **options: Any
) -> None:
    # With PEFT, Transformers saves the adapters alone.
    if getattr(model, "_hf_peft_config_loaded", False) or not _fp8_layers(model):
        return type(model).save_pretrained(model, save_directory, is_main_process, **options)
    if refused := [name for name in _REFUSED_OPTIONS if options.get(name)]:
        raise ValueError(f"`{refused[0]}` is not supported for a model with FP8 layers.")
    if is_main_process:
        used = {name: options[name] for name in ("max_shard_size", "state_dict") if options.get(name) is not None}
        save_pretrained(model, save_directory, **used)


def replace_save_method(model: nn.Module) -> None:
    """Transformers' own method would write FP8 weights and no config for them, in `model` or any model inside it."""
    for module in model.modules():
        if any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__):
            # Unlike a bound method, a partial is pickled as its function and not by its name.
            module.save_pretrained = functools.partial(_save_method, module)  # type: ignore[assignment]
