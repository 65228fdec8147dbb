"""Fast, accurate FP8 operators for `torch.compile`."""

from . import config, inductor_hook
from .functional import dequantize, linear, quantize, scaled_mm

__all__ = ["config", "dequantize", "linear", "quantize", "scaled_mm"]

inductor_hook.install()
