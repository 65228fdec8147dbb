"""The number formats, and the constants of the quantization recipe."""

import torch

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
SIXTEEN_BITS = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*SIXTEEN_BITS, torch.float32)
INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By their size in bytes."""

MIN_AMAX = 1e-12
"""The floor under a block's largest magnitude, which keeps the scale of an all-zero block positive."""


def largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max


def cap_for_kernel(amax_cap: float | None) -> float:
    """A constant that generated source can spell: 0 is no cap."""
    return 0.0 if amax_cap is None or amax_cap == torch.inf else amax_cap
