"""Fast, accurate FP8 operators for `torch.compile`."""

from . import config, inductor_hook
from .functional import dequantize, linear, quantize, scaled_mm
from .modules import Linear, convert

__all__ = ["Linear", "config", "convert", "dequantize", "linear", "quantize", "scaled_mm"]

inductor_hook.install()
