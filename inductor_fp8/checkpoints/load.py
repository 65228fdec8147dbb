"""`fp8.load_pretrained`.

Transformers loads everything but the FP8 layers, since it knows each model's renamed keys, ties and computed buffers.
For an FP8 weight it is given a stand-in that takes no memory, which the real weight then replaces.
"""

import copy
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..formats import FLOAT_DTYPES
from ..ops.checks import check_dtype
from . import files
from .dependency import import_transformers
from .families import read_recipes
from .layers import StoredLayer, take_layers
from .save import replace_save_method


def _float_config(folder: Path, trust_remote_code: bool, attn_implementation: str | None) -> Any:
    config = import_transformers().AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    config._attn_implementation = attn_implementation  # even if None: config.json could name a kernel on the hub
    return config


def _model_class(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    transformers, name = import_transformers(), (config.architectures or [""])[0]
    for reference in getattr(config, "auto_map", {}).values() if trust_remote_code else ():
        if str(reference).endswith(f".{name}"):
            return get_class_from_dynamic_module(reference, folder)
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(
            f"`architectures` is {config.architectures} in config.json, which is no model of Transformers. If the "
            "checkpoint brings its own code and you trust it, pass `trust_remote_code=True`."
        )
    return found


def _stand_in(layer: StoredLayer, skeleton: Any, dtype: torch.dtype) -> Tensor:
    """In the dtype that Transformers wants for this layer, because a cast would give it memory."""
    plan = skeleton._get_dtype_plan(dtype)
    dtype = next((kept for pattern, kept in plan.items() if re.search(pattern, f"{layer.name}.weight")), dtype)
    return torch.zeros((), dtype=dtype).expand(layer.tensors["weight"].get_shape())


def _refuse_keys(keys: Any, problem: str) -> None:
    if keys := sorted(keys):
        more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
        raise ValueError(f"{problem}: {', '.join(f'`{key}`' for key in keys[:5])}{more}.")


def _load_floats(
    skeleton: Any, stored: files.Stored, layers: list[StoredLayer], dtype: torch.dtype, **options: Any
) -> Any:
    stand_ins = {f"{layer.prefix}.weight": _stand_in(layer, skeleton, dtype) for layer in layers}
    # No `device_map`: with one, Transformers reserves device memory for the whole model in floating point.
    model, report = type(skeleton).from_pretrained(
        None,
        state_dict=stored | stand_ins,
        dtype=dtype,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **options,
    )
    empty, filled = {x.data_ptr() for x in stand_ins.values()}, {f"{layer.name}.weight" for layer in layers}
    tied = {key for key, x in model.named_parameters(remove_duplicate=False) if x.data_ptr() in empty} - filled
    _refuse_keys(report["unexpected_keys"], "The checkpoint has tensors that the model and its scheme do not use")
    _refuse_keys(report["missing_keys"], "The checkpoint lacks tensors that the model needs")
    _refuse_keys((key for key, *_ in report["mismatched_keys"]), "Stored shapes differ from the model's")
    _refuse_keys(tied, "The checkpoint lacks tensors, and the weights that they are tied to are FP8")
    return model


def load_pretrained(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
    trust_remote_code: bool = False,
    subfolder: str = "",
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
) -> Any:
    """Load an FP8 checkpoint, from a folder or the hub, as a Transformers model with `fp8.Linear` layers.

    `dtype` is that of everything that is not FP8, and by default the checkpoint's own.
    """
    transformers, device = import_transformers(), torch.device(device)
    folder = files.find_folder(
        path,
        subfolder,
        trust_remote_code,
        revision=revision,
        token=token,
        cache_dir=cache_dir,
        local_files_only=local_files_only,
        force_download=force_download,
    )
    find_recipe = read_recipes(files.read_json(folder / files.CONFIG))
    config = _float_config(folder, bool(trust_remote_code), attn_implementation)
    dtype = dtype or config.dtype or torch.bfloat16
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    model_class, generation = _model_class(folder, config, trust_remote_code), None
    if (folder / files.GENERATION_CONFIG).exists():
        generation = transformers.GenerationConfig.from_pretrained(folder)
    with torch.device("meta"):
        skeleton = model_class(copy.deepcopy(config))
    with files.open_tensors(folder) as stored, torch.device("cpu"):
        layers = take_layers(stored, skeleton, find_recipe)
        model = _load_floats(skeleton, stored, layers, dtype, config=config, generation_config=generation)
        for layer in transformers.logging.tqdm(layers, desc="Loading FP8 layers"):
            layer.install(model, device)
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    replace_save_method(model)
    return model.to(device)
