import pytest
import torch
from support.oracle import assert_product, assert_same_bits, exact_product, operands, relative_error

import inductor_fp8 as fp8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_is_quantize_then_scaled_mm(device, interface, dtype):
    _, weight, _, scale, bias = operands(1, 40, 96, device)
    x = torch.randn(2, 7, 96, device=device).to(dtype)
    x[0, 0] = 0
    result = interface(fp8.linear)(x, weight, scale, bias)
    q, x_scale = fp8.quantize(x)
    assert result.dtype == dtype
    assert_product(result, exact_product(q, weight, x_scale, scale, bias))
    assert_same_bits(result[0, 0], bias.to(dtype))


@pytest.mark.parametrize(
    ("options", "recipe"),
    [
        ({"input_block": (-1, -1)}, {"block": (-1, -1)}),
        ({"input_scale": 0.004}, {"scale": 0.004}),
        ({"amax_cap": 1.0},) * 2,
    ],
)
def test_input_recipes(device, interface, options, recipe):
    _, weight, _, scale, _ = operands(1, 40, 96, device)
    x = torch.randn(7, 96, device=device)
    q, x_scale = fp8.quantize(x, **recipe)
    assert_product(interface(fp8.linear)(x, weight, scale, **options), exact_product(q, weight, x_scale, scale))


def test_a_row_of_zeros_gives_the_bias(device, interface):
    x, layer = torch.randn(3, 128, device=device), fp8.Linear(128, 32, device=device)
    x[1] = 0
    assert torch.equal(
        interface(fp8.linear)(x, layer.fp8_weight, layer.weight_scale, layer.bias.detach())[1], layer.bias
    )


@pytest.mark.native
def test_weight_only(device, interface):
    _, weight, _, scale, bias = operands(1, 40, 96, device)
    x = torch.randn(7, 96, device=device)
    result = interface(fp8.linear)(x, weight, scale, bias, input_block=None)
    assert relative_error(result, exact_product(x, weight, 1, scale, bias)) < 1e-6


@pytest.mark.native
def test_gradients_pass_straight_through_the_quantizer(device, interface):
    _, weight, _, scale, bias = operands(1, 40, 96, device, bias_dtype=torch.float32)
    x, grad = torch.randn(2, 7, 96, device=device, requires_grad=True), torch.randn(2, 7, 40, device=device)
    interface(fp8.linear)(x, weight, scale, bias.requires_grad_()).backward(grad)
    torch.testing.assert_close(x.grad, grad @ (weight.float() * scale))
    torch.testing.assert_close(bias.grad, grad.sum((0, 1)))


def test_a_gradient_that_does_not_exist_is_an_error_only_when_asked_for(interface):
    x = torch.randn(4, 16, requires_grad=True)
    result = interface(lambda x: fp8.dequantize(*fp8.quantize(x)))(x)
    with pytest.raises(RuntimeError, match="has no gradient"):
        result.sum().backward()


def test_autocast_does_not_narrow_the_sum(interface):
    arguments = operands(5, 8, 64, "cpu")
    with torch.autocast("cpu"):
        result = interface(fp8.scaled_mm)(*arguments, out_dtype=torch.float32)
    assert relative_error(result, exact_product(*arguments)) < 1e-6
