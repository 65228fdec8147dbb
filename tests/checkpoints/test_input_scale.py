"""The fixed input scale that a static checkpoint gives a layer."""

import pytest
import torch
from support.checkpoints import (
    TENSOR,
    pickled,
)
from support.oracle import assert_same_bits
from torch import nn

import inductor_fp8 as fp8


@pytest.mark.native
def test_a_static_layer_uses_and_keeps_its_input_scale(device):
    layer, x = fp8.Linear(32, 16, input_block=TENSOR), torch.randn(4, 32, device=device).half()
    assert "input_scale" not in layer.state_dict()
    layer.input_scale = scale = torch.tensor([0.00123])
    layer.weight = nn.Parameter(torch.randn(16, 32))
    assert_same_bits(layer.to(device, torch.float16).state_dict()["input_scale"], scale)
    expected = fp8.linear(x, layer.fp8_weight, layer.weight_scale, layer.bias, input_scale=scale.to(device))
    assert_same_bits(layer(x), expected)
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="eager")(x), expected)
    other = fp8.Linear(32, 16, device=device, dtype=torch.float16)
    other.load_state_dict(layer.state_dict())
    assert_same_bits(other(x), expected)
    with pytest.raises(RuntimeError, match="`input_scale` must be one value, for a layer with an `input_block`"):
        fp8.Linear(32, 16, input_block=None).load_state_dict(layer.state_dict(), strict=False)


def test_a_layer_pickled_without_an_input_scale_still_runs():
    layer, x = fp8.Linear(8, 4), torch.randn(2, 8)
    expected = layer(x)
    del layer.input_scale
    assert_same_bits(pickled(layer)(x), expected)
