"""What the plans need to know about a GPU."""

import functools
import importlib.util
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9

    @property
    def can_overlap_launches(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= (9, 0)

    def should_overlap(self, programs: int, moved_bytes: int = 0) -> bool:
        """An overlapped launch starts a program every 1.2 ns at best, in which DRAM moves about 4 KB."""
        return self.can_overlap_launches and programs <= 2048 + moved_bytes // 4096

    @property
    def has_fp8(self) -> bool:
        """Whether the hardware, and so Triton, has the FP8 types."""
        return self.capability >= (8, 9)


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU behind `device` if our kernels run on it, and None where the references run instead."""
    return _query(device)


@functools.cache
def _query(device: torch.device) -> Gpu | None:
    if device.type != "cuda" or torch.version.hip or importlib.util.find_spec("triton") is None:
        return None
    if not torch.cuda.is_available():  # fake tensors on a machine with no GPU
        return None
    properties = torch.cuda.get_device_properties(device)
    gpu = Gpu((properties.major, properties.minor), properties.multi_processor_count)
    return gpu if gpu.capability >= (8, 0) else None
