"""The tests that torch and torchao ship in their packages have the same outcome with the plugin as without."""

import importlib.util
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.oracle import E4M3, compile_and_run

import inductor_fp8 as fp8

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def outcome(info, sample):
    """Whether the compiled operator gives what eager mode does, or what it raises. And whether it was ours."""
    function = lambda: info.op(sample.input, *sample.args, **sample.kwargs)  # noqa: E731
    try:
        result, code = compile_and_run(function, fullgraph=False)
        torch.testing.assert_close(result, function(), equal_nan=True)
    except Exception as error:
        return type(error).__name__, False
    return "passed", "softmax_slices(" in code or "_gemm(" in code


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, dtype) for name in ("softmax", "log_softmax") for dtype in (torch.bfloat16, torch.float32)),
        ("nn.functional.softmin", torch.float16),
        ("torch._scaled_mm", E4M3),
        ("torch._scaled_mm_v2", E4M3),
    ],
    ids=str,
)
def test_torchs_operator_samples(monkeypatch, name, dtype):
    from torch.testing._internal.common_methods_invocations import SampleInput, op_db

    cases = [(info, sample) for info in op_db if info.name == name for sample in info.sample_inputs("cuda", dtype)]
    if name == "torch._scaled_mm":  # as they are, their results are FP8, which is never taken over
        cases += [(info, SampleInput(x.input, *x.args, out_dtype=torch.bfloat16)) for info, x in cases]
    monkeypatch.setattr(fp8.config, "takeover_everywhere", True)
    outcomes = {}
    for takeover in (False, True):
        monkeypatch.setattr(fp8.config, "takeover", takeover)
        outcomes[takeover] = [outcome(*case) for case in cases]
    (stock, stock_was_ours), (ours, was_ours) = (zip(*outcomes[takeover], strict=True) for takeover in (False, True))
    assert ours == stock and (any(was_ours) or name.endswith("v2")) and not any(stock_was_ours)


TORCHAO_COMPILE_TESTS = """
import torch, torchao.quantization as q, torchao.testing.utils as shipped

class TestFloat8(shipped.TorchAOCompileTestCase):
    TENSOR_SUBCLASS, FACTORY_FN, LINEAR_MIN_SQNR = q.Float8Tensor, staticmethod(q.Float8Tensor.from_hp), 20
    kwargs = {"granularity": q.PerRow()}
"""


@pytest.mark.parametrize("selection", ["compile", "prototype"])
def test_torchaos_float8_tests(tmp_path, selection):
    if (torchao := importlib.util.find_spec("torchao")) is None:
        pytest.skip("torchao is not installed")
    file = Path(torchao.origin).parents[1] / "test" / "prototype" / "test_prototype_float8_tensor.py"
    if selection == "compile":
        (file := tmp_path / "test_float8_compile.py").write_text(TORCHAO_COMPILE_TESTS)
    selection = "cuda" if selection == "compile" else "test"

    def outcomes(has_plugin):
        command = [sys.executable, "-m", "pytest", "-rA", "--tb=no", "--noconftest", "--import-mode=importlib"]
        settings = {"TORCH_DEVICE_BACKEND_AUTOLOAD": has_plugin, "INDUCTOR_FP8_TAKEOVER": "everywhere"}
        done = subprocess.run(
            [*command, "-k", selection, file], cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
        )
        return sorted(re.findall(r"(?m)^(PASSED|FAILED|ERROR) (\S+)", done.stdout))

    stock, ours = ThreadPoolExecutor().map(outcomes, "01")
    print(f"{len(stock)} tests, of which {sum(result == 'PASSED' for result, _ in stock)} pass")
    assert ours == stock and any(result == "PASSED" for result, _ in stock)
