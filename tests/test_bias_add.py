import pytest
import sympy
import torch
from support.oracle import assert_same_bits

import inductor_fp8 as fp8
from inductor_fp8.layout import fold

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced and permuted": lambda x: x[1:, :, ::2, 3:].permute(2, 0, 3, 1),
    "broadcast": lambda x: x[:, :1].expand_as(x),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_dim_and_layout(device, interface, layout, dim):
    x = layout(torch.randn(3, 16, 7, 19, device=device).half())
    bias = torch.randn(2 * x.shape[dim], device=device)[::2]
    result = interface(fp8.bias_add)(x, bias, dim)
    # An fp32 bias that was first rounded to fp16 would give other bits.
    assert_same_bits(result, (x.float().movedim(dim, -1) + bias).movedim(-1, dim).half())
    assert result.stride() == torch.empty_like(x).stride() or not x.numel()


def test_gradients(interface):
    x, bias = torch.randn(2, 3, 4, requires_grad=True), torch.randn(3, requires_grad=True)
    interface(fp8.bias_add)(x, bias, 1).backward(grad := torch.randn(2, 3, 4))
    torch.testing.assert_close((x.grad, bias.grad), (grad, grad.sum((0, 2))))


def test_folding():
    assert fold((2, 1, 3, 4), (12, 99, 4, 1)) == ((24,), (1,))
    assert fold((2, 3, 4), (12, 4, 1), (0, 0, 1)) == ((6, 4), (4, 1), (0, 1))
    assert fold((), ()) == ((1,), (0,))
    rows, width = sympy.symbols("rows width", positive=True, integer=True)
    assert fold((5, rows, width), (rows * width + 8, width, 1)) == ((5, rows * width), (rows * width + 8, 1))


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    x, bias = torch.ones(2**21 + 3, 1025, dtype=torch.float16, device="cuda"), torch.arange(1025.0, device="cuda")
    assert torch.equal(fp8.bias_add(x, bias)[-3:], (bias + 1).half().expand(3, -1))
