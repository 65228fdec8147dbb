"""The operators of `torch.ops.inductor_fp8`: one module each, with its checks, reference and registration."""

from . import dequantize, linear, quantize, scaled_mm

__all__ = ["dequantize", "linear", "quantize", "scaled_mm"]
