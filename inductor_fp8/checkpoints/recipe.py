"""What a checkpoint's config says about one layer, in the same terms for every format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..modules.linear import Scheme

Settings = Mapping[str, Any]


class Recipe(NamedTuple):
    scheme: Scheme
    weight_scale_name: str = "weight_scale"
    input_scale_name: str | None = None
    """None unless the input's scale is stored."""


FindRecipe = Callable[[Sequence[str]], Recipe | None]
"""Takes a layer's names, in the model and in the files. Gives None if the config leaves the layer out."""


def setting(settings: Settings, where: str, key: str, supported: Sequence[Any], default: Any = None) -> Any:
    value = settings.get(key, default)
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ValueError(f"`{where}.{key}` is {value!r} in config.json, but only {choices} is supported.")
    return value


def block_setting(where: str, key: str, block: Any) -> tuple[int, int]:
    if not isinstance(block, list) or len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        raise ValueError(f"`{where}.{key}` in config.json must give a block of positive sizes, but gives {block!r}.")
    return block[0], block[1]


def cap_setting(settings: Settings, where: str, key: str, default: float | None = None) -> float | None:
    cap = settings.get(key, default)
    if cap is not None and not (isinstance(cap, int | float) and cap > 0):
        raise ValueError(f"`{where}.{key}` must be a positive number in config.json, but is {cap!r}.")
    return None if cap is None else float(cap)
