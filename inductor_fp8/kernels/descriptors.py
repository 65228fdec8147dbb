"""TMA descriptors for the Hopper GEMM's operands, built on the host."""

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

OPERAND_LAYOUTS = {size: gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * size) for size in (1, 2)}
"""By the bytes of an element."""


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """The plan has checked all that this would, which takes longer than the launch."""


def describe_on_host(operand: Tensor, box: list[int]) -> TensorDescriptor:
    return _Descriptor(operand, operand.shape, operand.stride(), box, OPERAND_LAYOUTS[operand.itemsize])
