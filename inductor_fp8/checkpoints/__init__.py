"""FP8 checkpoints of Transformers models. Transformers is optional and slow to import, so only functions import it."""

from .load import load_pretrained
from .save import replace_save_method, save_pretrained

__all__ = ["load_pretrained", "replace_save_method", "save_pretrained"]
