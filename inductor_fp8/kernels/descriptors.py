"""TMA descriptors for the Hopper GEMM's operands, built on the host."""

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

OPERAND_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8)


def describe_on_host(operand: Tensor, box: list[int]) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(operand, box, OPERAND_LAYOUT)
