"""What one launch of a GEMM kernel computes. Its tensors are graph nodes until it is lowered, and Inductor's after."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from inductor_fp8.kernels.gemm_config import Problem
from inductor_fp8.layout import ceil_div


class Scale(NamedTuple):
    kind: str
    """One of those in `kernels.gemm_common`."""
    values: Any = None
    rows: int = 1
    """How many rows share a group's scale."""
    cap: float | None = None


class Layer(NamedTuple):
    weight: Any
    scale: Scale
    bias: Any


class Step(NamedTuple):
    """A call of a pointwise operator or a reshape."""

    result: int
    target: Any
    args: Any
    kwargs: Any


class Value(NamedTuple):
    """Among a step's arguments: the product of the layer with this number, or else the result of a step."""

    number: int


class Quantizer(NamedTuple):
    """In groups of 1 x 128."""

    dtype: torch.dtype
    cap: float | None


class Gemm(NamedTuple):
    x: Any
    scale: Scale
    layers: Sequence[Layer]
    dtype: torch.dtype
    steps: Sequence[Step] = ()
    """Turn the layers' products into one result. Without them, there is a result for each layer."""
    quantizer: Quantizer | None = None

    @property
    def parts(self) -> int:
        return len(self.layers) if self.steps else 1

    def columns(self, size_of: Callable[[Any], Sequence[Any]]) -> list[tuple[Any, Any]]:
        """Each result's first column and width in the one buffer that is written. No tile spans two."""
        widths = [size_of(layer.weight)[0] for layer in self.layers[:: self.parts]]
        firsts = itertools.accumulate((128 * ceil_div(width, 128) for width in widths[:-1]), initial=0)
        return list(zip(firsts, widths, strict=True))

    def problem(self, size: Sequence[int], dtypes: Sequence[torch.dtype], is_aligned: bool, is_static: bool) -> Problem:
        """`size` is (M, N, K), and `dtypes` are those of the input and the weights."""
        (m, n, k), (a_dtype, b_dtype), scale = size, dtypes, self.layers[0].scale
        scaling = self.scale.kind, scale.rows * (scale.kind == "group")
        fused = self.parts, bool(self.quantizer)
        return Problem(m, n, k, a_dtype, b_dtype, self.dtype, is_aligned, *scaling, *fused, is_static)
