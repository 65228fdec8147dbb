import pytest
import torch
from support.oracle import relative_error
from torch import nn

import inductor_fp8 as fp8


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(256, 256), nn.Linear(256, 256), nn.Linear(256, 16)])
        self.scores = nn.Softmax(-1)

    def forward(self, x):
        return self.scores(self.layers[2](self.layers[1](self.layers[0](x).relu())))


@torch.no_grad()
def test_a_float_model_is_left_as_it_is(kernel_device):
    model, x = Model().to(kernel_device), torch.randn(4, 256, device=kernel_device)
    report = fp8.explain(model, x)
    assert not any(isinstance(module, fp8.Linear) for module in model.modules())
    first, second, last = (report[f"layers.{number}"] for number in range(3))
    assert (first.kernels, first.fused, second.scheme) == (["few rows"], ["relu", "quantize"], "1x128, row")
    assert last.skipped == "too small to gain" and "softmax: Inductor is as fast" in report["scores"].declined[0]
    original = model.layers[0](x)
    assert first.error == pytest.approx(relative_error(fp8.convert(model).layers[0](x), original), rel=1e-3)
    assert "layers.2  16x256   skipped: too small to gain" in str(report)

    again = fp8.explain(torch.compile(model), x=x)  # from Inductor's caches, it would have nothing to say
    assert again.is_estimated and again["layers.0"].error == pytest.approx(first.error, rel=0.15)
    assert again["layers.0"].fused == first.fused
