"""Eager launches at a low host cost."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Launch:
    """A kernel with its grid and all of its arguments but the leading tensors.

    Triton's own launch spends longer on specialising the arguments than a small kernel runs. This asks it once for
    each alignment of the tensors, so keep one `Launch` for each combination of sizes, dtypes and device.
    """

    def __init__(self, kernel: Any, programs: int, arguments: Sequence[Any], device: torch.device, **options: Any):
        self._kernel, self._grid, self._arguments = kernel, (programs, 1, 1), tuple(arguments)
        self._device, self._options = device, options
        self._compiled: dict[tuple[bool, ...], Any] = {}

    def __call__(self, *tensors: Any) -> None:
        if self._device.type == "cuda" and self._device.index != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                return self(*tensors)
        alignment = tuple([x.data_ptr() % 16 == 0 for x in tensors if isinstance(x, Tensor)])
        if run := self._compiled.get(alignment):
            run(*tensors, *self._arguments)
        elif compiled := self._kernel[self._grid](*tensors, *self._arguments, **self._options):
            self._compiled[alignment] = compiled[self._grid]
