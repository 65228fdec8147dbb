"""Fast, accurate FP8 operators for `torch.compile`."""

from . import config, inductor_hook
from . import torchrec as torchrec  # not in __all__, where a star import would shadow TorchRec itself
from .checkpoints import load_pretrained, save_pretrained
from .explanation import explain
from .export import decompositions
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
from .modules import Linear, convert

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

inductor_hook.install()
