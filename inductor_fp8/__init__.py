"""Fast, accurate FP8 operators for `torch.compile`."""

import importlib
from typing import TYPE_CHECKING, Any

from . import config, inductor_hook
from .conversion import convert
from .functional import (
    bias_add,
    cat_reorder_batched_ad_indices,
    dequantize,
    linear,
    log_softmax,
    pack_padded,
    pack_rowwise,
    quantize,
    reorder_batched_ad_indices,
    reorder_batched_ad_lengths,
    reorder_batched_sequence_embeddings,
    scaled_mm,
    softmax,
    unpack_padded,
    unpack_rowwise,
)
from .modules import Linear

if TYPE_CHECKING:
    from . import torchrec as torchrec  # not in __all__, where a star import would shadow TorchRec itself
    from .checkpoints import load_pretrained, save_pretrained
    from .explanation import explain
    from .export import decompositions

_MODULE_OF = {
    "decompositions": "export",
    "explain": "explanation",
    "load_pretrained": "checkpoints",
    "save_pretrained": "checkpoints",
    "torchrec": "torchrec",
}

__all__ = [
    "Linear",
    "bias_add",
    "cat_reorder_batched_ad_indices",
    "config",
    "convert",
    "decompositions",
    "dequantize",
    "explain",
    "linear",
    "load_pretrained",
    "log_softmax",
    "pack_padded",
    "pack_rowwise",
    "quantize",
    "reorder_batched_ad_indices",
    "reorder_batched_ad_lengths",
    "reorder_batched_sequence_embeddings",
    "save_pretrained",
    "scaled_mm",
    "softmax",
    "unpack_padded",
    "unpack_rowwise",
]


def __getattr__(name: str) -> Any:
    """These load when first used, since every `import torch` imports this package."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
    return module if name == _MODULE_OF[name] else getattr(module, name)


inductor_hook.install()
