"""The compressed-tensors config, read and written without that library."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..layout import PER_ROW, PER_TENSOR, WHOLE, Block
from ..modules.linear import Linear, Scheme
from .recipe import FindRecipe, Recipe, Settings, block_setting, cap_setting, setting

METHOD = "compressed-tensors"
_FORMATS = [None, "float-quantized", "naive-quantized", "mixed-precision"]
_NUMBERS = {"num_bits": 8, "type": "float", "symmetric": True}
_WEIGHT_STRATEGIES = {"channel": PER_ROW, "tensor": PER_TENSOR}
_INPUT_STRATEGIES = {"token": PER_ROW, "tensor": PER_TENSOR}


def _read_block(arguments: Settings, where: str, named: Mapping[str, Block], sized: Sequence[str]) -> Block:
    for key, value in _NUMBERS.items():
        setting(arguments, where, key, [value], None if key == "type" else value)
    strategy = setting(arguments, where, "strategy", [*named, *sized])
    if strategy == "group":
        return block_setting(where, "group_size", [1, arguments.get("group_size")])
    if strategy == "block":
        return block_setting(where, "block_structure", arguments.get("block_structure"))
    return named[strategy]


def _read_group(group: Any, where: str) -> Recipe:
    if not isinstance(group, dict) or not group.get("weights") or not group.get("targets"):
        raise ValueError(f"`{where}` needs `weights` and `targets` in config.json: only linear layers can be FP8.")
    setting(group, where, "format", _FORMATS)
    setting(group, where, "output_activations", [None])
    weights, inputs = group["weights"], group.get("input_activations")
    weight_block = _read_block(weights, f"{where}.weights", _WEIGHT_STRATEGIES, ["group", "block"])
    setting(weights, f"{where}.weights", "dynamic", [False], False)
    if inputs is None:
        return Recipe(Scheme(weight_block, None))
    where += ".input_activations"
    input_block = _read_block(inputs, where, _INPUT_STRATEGIES, ["group"])
    if not setting(inputs, where, "dynamic", [True, False] if input_block == PER_TENSOR else [True], False):
        return Recipe(Scheme(weight_block, input_block), input_scale_name="input_scale")
    amax_cap = cap_setting(inputs.get("observer_kwargs") or {}, f"{where}.observer_kwargs", "amax_cap")
    return Recipe(Scheme(weight_block, input_block, amax_cap=amax_cap))


def _matches(target: str, names: Sequence[str]) -> bool:
    if target.startswith("re:"):
        return any(re.match(target.removeprefix("re:"), name) for name in names)
    return target == "Linear" or target in names


def read_config(settings: Settings, where: str) -> FindRecipe:
    setting(settings, where, "kv_cache_scheme", [None])
    setting(settings, where, "transform_config", [None, {}])
    setting(settings.get("sparsity_config") or {}, f"{where}.sparsity_config", "format", ["dense"], "dense")
    setting(settings, where, "format", _FORMATS)
    recipes = {}
    for name, group in (settings.get("config_groups") or {}).items():
        recipe = _read_group(group, f"{where}.config_groups.{name}")
        recipes.update(dict.fromkeys(group["targets"], recipe))
    # The format's precedence: a name, then a pattern, then a class.
    targets = sorted(recipes, key=lambda target: (target == "Linear", target.startswith("re:"), target))

    def find(names: Sequence[str]) -> Recipe | None:
        if any(_matches(target, names) for target in settings.get("ignore") or ()):
            return None
        return next((recipes[target] for target in targets if _matches(target, names)), None)

    return find


def _write_block(block: Block, named: Mapping[str, Block]) -> dict[str, Any] | None:
    return next(({"strategy": strategy} for strategy, known in named.items() if tuple(block) == known), None)


def _write_weights(name: str, scheme: Scheme) -> dict[str, Any]:
    if scheme.weight_dtype != torch.float8_e4m3fn:
        raise ValueError(f"`{name}` has weight_dtype={scheme.weight_dtype}, but compressed-tensors has only e4m3.")
    strategy = _write_block(scheme.weight_block, _WEIGHT_STRATEGIES)
    if strategy is None and WHOLE in scheme.weight_block:
        raise ValueError(f"`{name}` has weight_block={scheme.weight_block}, which compressed-tensors cannot describe.")
    strategy = strategy or {"strategy": "block", "block_structure": list(scheme.weight_block)}
    return _NUMBERS | strategy | {"dynamic": False}


def _write_inputs(name: str, layer: Linear) -> dict[str, Any] | None:
    block, amax_cap = layer.scheme.input_block, layer.scheme.amax_cap
    if layer.input_scale is not None:
        if layer.input_scale.numel() != 1:
            raise ValueError(f"`{name}.input_scale` must be one value, but has shape {tuple(layer.input_scale.shape)}.")
        return _NUMBERS | {"strategy": "tensor", "dynamic": False}
    if block is None:
        return None
    strategy = _write_block(block, _INPUT_STRATEGIES)
    if strategy is None and block[0] != 1:
        raise ValueError(f"`{name}` has input_block={block}, which compressed-tensors cannot describe.")
    strategy = strategy or {"strategy": "group", "group_size": block[1]}
    # The format has no cap, and refuses unknown keys everywhere but here.
    cap = {} if amax_cap is None else {"observer_kwargs": {"amax_cap": amax_cap}}
    return _NUMBERS | strategy | {"dynamic": True} | cap


def _warn_about_other_loaders(layers: Mapping[str, Linear], inputs: Settings) -> None:
    if "observer_kwargs" in inputs:
        warnings.warn(f"`{next(iter(layers))}` has an amax_cap, which only fp8.load_pretrained applies.", stacklevel=4)
    size = inputs.get("group_size", 1)
    if partial := [name for name, layer in layers.items() if layer.in_features % size]:
        warnings.warn(
            f"The input of `{partial[0]}` is not a whole number of groups of {size}. fp8.load_pretrained runs that, "
            "but Transformers needs `CompressedTensorsConfig(dequantize=True)`.",
            stacklevel=4,
        )


def write_config(layers: Mapping[str, Linear], ignore: Sequence[str]) -> dict[str, Any]:
    """One group for each scheme among `layers`. `ignore` names the model's other linear layers."""
    groups: list[dict[str, Any]] = []
    members: list[dict[str, Linear]] = []
    group: dict[str, Any]
    for name, layer in layers.items():
        group = {"weights": _write_weights(name, layer.scheme), "input_activations": _write_inputs(name, layer)}
        if group not in groups:
            groups.append(group)
            members.append({})
        members[groups.index(group)][name] = layer
    for group, held in zip(groups, members, strict=True):
        _warn_about_other_loaders(held, group["input_activations"] or {})
        group["targets"] = list(held) if len(groups) > 1 else ["Linear"]
        group["format"] = "float-quantized" if group["input_activations"] else "naive-quantized"
    formats = {group["format"] for group in groups}
    return {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(ignore),
    }
