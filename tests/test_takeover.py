import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_product, compile_and_run, exact_product, operands, relative_error

import inductor_fp8 as fp8
from inductor_fp8.kernels import trust


def stock(a, b, scale_a, scale_b, bias):
    return torch._scaled_mm(a, b.T, scale_a, scale_b.T, bias, out_dtype=torch.bfloat16)


def functional(a, b, scale_a, scale_b, bias):
    recipe = F.ScalingType.TensorWise if scale_a.numel() == 1 else F.ScalingType.RowWise
    return F.scaled_mm(a, b.T, scale_a, recipe, scale_b.T, recipe, bias=bias)


@pytest.mark.gpu
@pytest.mark.parametrize("call", [stock, functional])
@pytest.mark.parametrize(("rows", "per_tensor"), [(16, True), (16, False), (2000, False)])
def test_is_taken_over_and_no_less_accurate(call, rows, per_tensor):
    a, b, scale_a, scale_b, bias = operands(
        rows, 2048, 1024, "cuda", bias_dtype=None if rows == 2000 else torch.bfloat16
    )
    arguments = (a, b, scale_a[:1], scale_b[:1], bias) if per_tensor else (a, b, scale_a, scale_b, bias)
    result, code = compile_and_run(lambda *args: call(*args).relu(), *arguments)
    exact = exact_product(*arguments).relu()
    assert "_gemm(" in code and code.count(".run(") == 1
    assert_product(result, exact)
    assert relative_error(result, exact) <= 1.001 * relative_error(call(*arguments).relu(), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("call", [stock, functional])
def test_the_off_switch(call, monkeypatch):
    monkeypatch.setattr(fp8.config, "takeover", False)
    arguments = operands(16, 2048, 1024, "cuda")
    result, sources = torch._inductor.utils.run_and_get_code(torch.compile(call), *arguments)
    assert torch.equal(result, call(*arguments)) and "inductor_fp8" not in "".join(sources)


@pytest.mark.gpu
@torch.no_grad()
def test_a_torchao_model_is_taken_over():
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    model = torch.nn.Sequential(torch.nn.Linear(768, 3072), torch.nn.GELU()).to("cuda", torch.bfloat16)
    quantize_(model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False))
    x = torch.randn(8, 128, 768, device="cuda").bfloat16()
    result, code = compile_and_run(model, x)
    assert "hopper_gemm(" in code and "extern_kernels._scaled_mm" not in code
    assert relative_error(result, model(x)) < 0.03  # torchao's own quantizer rounds differently once compiled


def test_the_cpu_is_left_alone():
    a, b, scale_a, scale_b, bias = operands(16, 32, 32, "cpu")
    result, code = compile_and_run(stock, a, b, scale_a[:1], scale_b[:1], bias)
    assert torch.equal(result, stock(a, b, scale_a[:1], scale_b[:1], bias)) and "_scaled_mm" in code


@pytest.fixture
def untested_version(monkeypatch, tmp_path):
    monkeypatch.setattr(trust, "_TESTED_VERSIONS", ("another", "version"))
    monkeypatch.setattr(trust, "gpu_of", lambda device: fp8.device.Gpu((9, 0), 132))
    monkeypatch.setattr(trust, "source_fingerprint", lambda: str(tmp_path))
    return trust.tuned_kernels_work.__wrapped__


@pytest.mark.gpu
def test_the_trial_passes_on_working_kernels(untested_version):
    assert untested_version(torch.device("cuda", 0))


@pytest.mark.parametrize(("trial", "runs"), [("print('trial started', flush=True); os.abort()", 1), ("os.abort()", 2)])
def test_a_failed_trial_is_remembered_only_if_it_started(untested_version, monkeypatch, tmp_path, trial, runs):
    log = tmp_path / "runs"
    monkeypatch.setattr(trust, "_TRIAL", f"import os; open({str(log)!r}, 'a').write('x'); {trial}")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="could not be verified"):
            assert not untested_version(torch.device("cuda", 0))
    assert log.read_text() == "x" * runs
