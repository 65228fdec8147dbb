"""Training on top of FP8 layers, in every mode of autograd."""

import copy

import pytest
import torch
from support.oracle import relative_error, whole_numbers
from torch import nn

import inductor_fp8 as fp8


@pytest.mark.native
@pytest.mark.parametrize("block", [(1, -1), (4, 16), (-1, -1)], ids=str)
def test_dequantize_has_a_gradient_for_its_scale(device, interface, block):
    q, scale, _ = whole_numbers(6, 40, block, device)
    grad = torch.randn(6, 40, device=device)
    result = interface(fp8.dequantize)(q, scale.requires_grad_(), block, out_dtype=torch.float32)
    steps = [size if step == -1 else step for size, step in zip(q.shape, block, strict=True)]
    exact = q.float() * scale.repeat_interleave(steps[0], 0).repeat_interleave(steps[1], 1)[:6, :40]
    torch.testing.assert_close(*(torch.autograd.grad(y, scale, grad)[0] for y in (result, exact)))


def pairs(device):
    layer, bias = fp8.Linear(32, 8, device=device).requires_grad_(False), torch.randn(32, device=device)
    return [
        (layer, lambda x: nn.functional.linear(x, layer.weight.contiguous(), layer.bias)),
        (lambda x: fp8.softmax(x, 0), lambda x: x.softmax(0)),
        (lambda x: fp8.bias_add(x, bias), lambda x: x + bias),
    ]


@pytest.mark.native
def test_forward_mode_and_torch_func(device):
    x, tangent = torch.randn(2, 3, 32, device=device)
    for ours, stock in pairs(device):
        value, derivative = torch.func.jvp(ours, (x,), (tangent,))
        torch.testing.assert_close((value, derivative), (ours(x), torch.func.jvp(stock, (x,), (tangent,))[1]))
        torch.testing.assert_close(torch.func.jacrev(ours)(x), torch.func.jacrev(stock)(x))
        with torch.autograd.forward_ad.dual_level():
            dual = ours(torch.autograd.forward_ad.make_dual(x, tangent))
            torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, derivative)


@pytest.mark.parametrize("function", [lambda x: fp8.quantize(x)[1], lambda x: fp8.unpack_rowwise(fp8.pack_rowwise(x))])
def test_a_tangent_is_never_dropped(function):
    with pytest.raises(RuntimeError, match=r"`x` of .* has no gradient"):
        torch.func.jvp(function, (torch.ones(2, 4),), (torch.ones(2, 4),))


@pytest.mark.native
def test_autocast_and_inference_mode(device, interface):
    layer, x = fp8.Linear(32, 8, device=device), torch.randn(3, 32, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        result = interface(layer)(x)
    result.sum().backward()
    with torch.inference_mode():
        torch.testing.assert_close(result, interface(layer)(x.bfloat16()))
    assert result.dtype == torch.bfloat16 and (layer.bias.grad == 3).all()
    assert x.grad.dtype == torch.float32 and relative_error(x.grad[0], layer.weight.sum(0)) < 0.01


@pytest.mark.native
def test_lora_trains_as_it_does_on_floats(device, interface):
    peft = pytest.importorskip("peft")
    base = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).to(device, torch.bfloat16)
    x = torch.randn(32, 256, device=device).bfloat16()
    target, curves = x.roll(1, 1).float() / 4, []
    for model in (copy.deepcopy(base), fp8.convert(base)):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], r=16))  # so through the FP8 layer "2"
        optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2), []
        forward = interface(model) if curves else model
        for _ in range(25):
            losses.append((forward(x).float() - target).square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach())
    assert curves[1][-1] < 0.6 * curves[1][0]
    torch.testing.assert_close(*curves, rtol=0.03, atol=0)
