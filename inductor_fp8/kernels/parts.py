"""A table with which a kernel reads many vectors as if they were joined, without joining them."""

import functools
import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launch

_AT_A_TIME = 128
_DISGUISE = tl.constexpr((1 << 62) + 1)
"""Added to twice each value. Triton compiles anew for an argument that is small or even, and so never sees one."""


@triton.jit
def _write(table: tl.tensor, disguised: tl.tuple) -> None:
    for index in tl.static_range(len(disguised)):
        tl.store(table + index, (disguised[index] - _DISGUISE) >> 1)


@functools.cache
def _writer(device: torch.device) -> Launch:
    return Launch(_write, 1, (), device, num_warps=1)


def locate_parts(parts: Sequence[Tensor], origin: Tensor) -> Tensor:
    """For each part, its first index among the joined values, and what to add to an index for the element's offset
    from `origin`. The total length follows.

    The numbers travel as kernel arguments, which a CUDA graph keeps, where a copy from the host would be read again.
    """
    starts = [0, *itertools.accumulate(part.numel() for part in parts)]
    address, itemsize = origin.data_ptr(), origin.itemsize
    shifts = [(part.data_ptr() - address) // itemsize - start for part, start in zip(parts, starts, strict=False)]
    numbers = [*itertools.chain(*zip(starts, shifts, strict=False)), starts[-1]]
    numbers += [0] * (-len(numbers) % _AT_A_TIME)
    disguise, write = _DISGUISE.value, _writer(origin.device)
    table = torch.empty(len(numbers), dtype=torch.int64, device=origin.device)
    for first in range(0, len(numbers), _AT_A_TIME):
        write(table[first:], tuple([2 * number + disguise for number in numbers[first : first + _AT_A_TIME]]))
    return table
