"""Eager launches at a low host cost."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..device import gpu_of


class _Thread(threading.local):
    has_context = False
    """A new thread has no CUDA context until something sets its device, and a TMA descriptor needs one."""


_thread = _Thread()


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] = ()
) -> Callable[[], Tensor]:
    """`torch.empty`, which takes half as long again to parse its arguments."""
    strides = strides or torch.empty(shape, device="meta").stride()
    return functools.partial(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=device)


class Launch:
    """A kernel with its grid and all of its arguments but the leading tensors.

    Triton's own launch spends longer on specialising the arguments than a small kernel runs. This asks it only once,
    so every call's tensors must have the dtypes and the alignment of the first's. `copies` is the grid's second dim.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        arguments: Sequence[Any],
        device: torch.device,
        copies: int = 1,
        **options: Any,
    ):
        self._kernel, self._grid, self._arguments = kernel, (programs, copies, 1), tuple(arguments)
        self._index, self._options = device.index, options
        self._compiled: Any = None
        self._current_stream = triton.runtime.driver.active.get_current_stream

    def __call__(self, *tensors: Any) -> None:
        if self._index is not None and self._index != torch.cuda.current_device():
            with torch.cuda.device(self._index):
                return self(*tensors)
        if not _thread.has_context and self._index is not None:
            torch.cuda.set_device(self._index)
            _thread.has_context = True
        if (compiled := self._compiled) is None:
            self._compiled = self._kernel[self._grid](*tensors, *self._arguments, **self._options)
            return
        # As addresses, which the launcher does not ask the driver about.
        addresses = [x.data_ptr() if isinstance(x, Tensor) else x for x in tensors]
        where = (*self._grid, self._current_stream(self._index), compiled.function, compiled.packed_metadata)
        compiled.run(*where, None, None, None, *addresses, *self._arguments)  # no launch metadata or hooks


def launch_in_turn(
    kernel: Any, programs: int, arguments: Sequence[Any], device: torch.device, warps: int = 4
) -> Launch:
    """For a kernel whose last argument goes to `take_turn`."""
    overlaps = (gpu := gpu_of(device)) is not None and gpu.should_overlap(programs)
    return Launch(kernel, programs, (*arguments, overlaps), device, num_warps=warps, launch_pdl=overlaps)


class Estimates(NamedTuple):
    """What is known of a size that may be symbolic."""

    typical: Callable[[Any], int] = int
    most: Callable[[Any], int] = int


class Call(NamedTuple):
    """A launch whose sizes may be symbolic. `arguments` are all but the leading tensors."""

    kernel: Any
    programs: int
    arguments: Sequence[Any]
    warps: int
    overlaps: bool = False

    def on(self, device: torch.device) -> Launch:
        return Launch(
            self.kernel, self.programs, self.arguments, device, num_warps=self.warps, launch_pdl=self.overlaps
        )
