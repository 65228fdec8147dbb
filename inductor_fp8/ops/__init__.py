"""The operators of `torch.ops.inductor_fp8`, each with its checks, reference and registration."""

from . import bias_add, dequantize, linear, pack, quantize, reorder, scaled_mm, softmax, unpack

__all__ = ["bias_add", "dequantize", "linear", "pack", "quantize", "reorder", "scaled_mm", "softmax", "unpack"]
