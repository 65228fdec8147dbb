"""Matches a checkpoint's FP8 weights with their scales and with a model's layers, and reads them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layout import block_counts
from ..modules.linear import Fp8Weight, Linear
from .files import Stored
from .recipe import FindRecipe, Recipe

_SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0", "U8")


class StoredLayer(NamedTuple):
    name: str
    """In the model, which may differ from `prefix`, the name in the files."""
    prefix: str
    recipe: Recipe
    tensors: Stored
    """By the last part of their keys."""

    def _read_scale(self, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
        key, stored = f"{self.prefix}.{name}", self.tensors[name]
        found = tuple(stored.get_shape())
        if stored.get_dtype() not in _SCALE_DTYPES:
            raise ValueError(f"`{key}` must be {' or '.join(_SCALE_DTYPES)}, but is {stored.get_dtype()}.")
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            raise ValueError(f"`{key}` has shape {found}, but the scheme in config.json needs {shape}.")
        scale = stored[...]
        scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
        is_divisor = name == self.recipe.input_scale_name
        if not (scale.isfinite() & (scale > 0 if is_divisor else scale >= 0)).all():
            raise ValueError(f"`{key}` holds values that are not finite and positive.")
        return scale.reshape(shape).to(device)

    def install(self, model: nn.Module, device: torch.device) -> None:
        layer: Any = model.get_submodule(self.name)
        scheme = self.recipe.scheme
        values = self.tensors["weight"][...].to(device)
        scale = self._read_scale(self.recipe.weight_scale_name, block_counts(values.shape, scheme.weight_block), device)
        frozen_values, frozen_scale = (nn.Parameter(x, requires_grad=False) for x in (values, scale))
        Linear.adopt(layer, Fp8Weight(frozen_values, frozen_scale, layer.weight.dtype), scheme)
        if self.recipe.input_scale_name:
            layer.input_scale = self._read_scale(self.recipe.input_scale_name, (1,), device)


def _destinations(skeleton: Any, keys: list[str]) -> Iterator[tuple[str, str]]:
    """Each key that `skeleton` has a place for, and that place. Transformers renames the keys of many models."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mapping, state = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    for key in keys:
        target, converter = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, state)
        if target in state and converter is not None:
            raise ValueError(
                f"`{key}` is FP8, but Transformers merges or splits it into `{target}`, as it does with a mixture's "
                "experts. Only whole nn.Linear weights can be FP8."
            )
        if target in state or key in state:
            yield key, target if target in state else key


def _check_weight(key: str, weight: Any, module: nn.Module, parameter: str) -> None:
    if type(module) is not nn.Linear or parameter != "weight":
        raise ValueError(
            f"`{key}` is FP8, but is the `{parameter}` of a {type(module).__name__}. Only the weight of a plain "
            "nn.Linear can be FP8."
        )
    found, expected = (weight.get_dtype(), tuple(weight.get_shape())), ("F8_E4M3", tuple(module.weight.shape))
    if found != expected:
        raise ValueError(f"`{key}` must be {expected[0]} {expected[1]}, but is {found[0]} {found[1]}.")


def _take_tensors(stored: Stored, prefix: str, recipe: Recipe) -> Stored:
    for key in (f"{prefix}.weight_zero_point", f"{prefix}.input_zero_point"):  # older writers keep them, as zeros
        if key in stored and stored.pop(key)[...].float().any():
            raise ValueError(f"`{key}` is not zero, but only symmetric quantization is supported.")
    tensors = {}
    for name in filter(None, ("weight", recipe.weight_scale_name, recipe.input_scale_name)):
        if f"{prefix}.{name}" not in stored:
            raise ValueError(f"`{prefix}.weight` is FP8, but its `{prefix}.{name}` is missing.")
        tensors[name] = stored.pop(f"{prefix}.{name}")
    return tensors


def take_layers(stored: Stored, skeleton: nn.Module, find_recipe: FindRecipe) -> list[StoredLayer]:
    """Removes from `stored` each FP8 weight that `skeleton` has a place for, with its scales."""
    keys = [key for key, x in stored.items() if x.get_dtype().startswith("F8_") and x.get_dtype() != "F8_E8M0"]
    layers = []
    for key, target in _destinations(skeleton, keys):
        prefix, (name, _, parameter) = key.rpartition(".")[0], target.rpartition(".")
        _check_weight(key, stored[key], skeleton.get_submodule(name), parameter)
        recipe = find_recipe((name, prefix))
        if recipe is None:
            raise ValueError(f"`{key}` is FP8, but config.json has it in `ignore`, or in no group's `targets`.")
        layers.append(StoredLayer(name, prefix, recipe, _take_tensors(stored, prefix, recipe)))
    if not layers:
        raise ValueError("config.json has a `quantization_config`, but no linear layer's `weight` is stored in FP8.")
    return layers
