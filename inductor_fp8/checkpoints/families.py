"""Finds the quantization config, and reads the two families that give every layer the same recipe.

Their `modules_to_not_convert` is not needed: a layer is FP8 if its stored weight is.
"""

from ..layout import PER_ROW, PER_TENSOR
from ..modules.linear import Scheme
from . import compressed_tensors
from .recipe import FindRecipe, Recipe, Settings, block_setting, cap_setting, setting


def _fbgemm(settings: Settings, where: str) -> FindRecipe:
    recipe = Recipe(Scheme(PER_ROW, PER_ROW, amax_cap=cap_setting(settings, where, "activation_scale_ub", 1200.0)))
    return lambda names: recipe


def _fine_grained(settings: Settings, where: str) -> FindRecipe:
    setting(settings, where, "fmt", ["e4m3"], "e4m3")
    is_static = setting(settings, where, "activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    size = settings.get("weight_block_size", [128, 128])
    weight_block = PER_TENSOR if size is None else block_setting(where, "weight_block_size", size)
    scheme = Scheme(weight_block, PER_TENSOR if is_static else (1, weight_block[1]))
    recipe = Recipe(scheme, "weight_scale_inv", "activation_scale" if is_static else None)
    return lambda names: recipe


_READERS = {compressed_tensors.METHOD: compressed_tensors.read_config, "fbgemm_fp8": _fbgemm, "fp8": _fine_grained}


def read_recipes(config: Settings) -> FindRecipe:
    """`config` is the whole of config.json."""
    where = "quantization_config"
    settings = config.get(where) or (config.get("text_config") or {}).get(where)
    if not settings:
        raise ValueError(
            f"config.json has no `{where}`. Load a float model with Transformers, and pass it to fp8.convert."
        )
    return _READERS[setting(settings, where, "quant_method", list(_READERS))](settings, where)
