"""What installing does to a process. Each test starts a fresh one, away from the checkout."""

import importlib.util
import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def python(tmp_path):
    def run(code, *flags, **environment):
        command = [sys.executable, *flags, "-c", textwrap.dedent(code)]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.parametrize("first", ["torch", "inductor_fp8"])
def test_importing_registers_the_operators_and_nothing_heavy(python, first):
    done = python(f"""
        import sys, {first}, torch
        q, scale = torch.ops.inductor_fp8.quantize(torch.tensor([1.0, -2.0]))
        assert q.float().tolist() == [224, -448]
        assert not {{"triton", "torch._dynamo", "torch._inductor", "inductor_fp8.lowerings"}} & set(sys.modules)
        assert "inductor_fp8.checkpoints" not in sys.modules
        from inductor_fp8 import *
    """)
    assert "inductor_fp8" not in done.stderr


def test_a_broken_plugin_cannot_break_torch(python):
    code = "import sys; sys.modules['inductor_fp8.ops'] = None; import torch; print(torch.ones(1).item())"
    done = python(code, "-W", "error::RuntimeWarning")
    assert done.stdout == "1.0\n" and "inductor_fp8 could not be loaded" in done.stderr


@pytest.mark.parametrize("autoload", ["1", "0"])
def test_the_lowerings_load_with_inductor_in_either_order(python, autoload):
    code = """
        import torch._inductor.config as config
        before = config.get_config_copy()
        import torch._inductor.compile_fx, inductor_fp8
        assert torch.ops.inductor_fp8.scaled_mm.default in torch._inductor.lowering.lowerings
        assert config.get_config_copy() == before
    """
    assert "inductor_fp8" not in python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload).stderr


def test_an_unknown_inductor_gives_one_warning_and_working_operators(python):
    done = python("""
        import sys, torch, inductor_fp8 as fp8
        sys.modules["inductor_fp8.lowerings.gemm_template"] = None
        weight, scale = fp8.quantize(torch.randn(8, 16))
        x = torch.randn(4, 16)
        assert torch.equal(torch.compile(fp8.linear, fullgraph=True)(x, weight, scale), fp8.linear(x, weight, scale))
    """)
    assert done.stderr.count("does not recognise this version") == 1


def test_settings_and_source_are_in_the_cache_key(python, tmp_path):
    code = """
        import torch, inductor_fp8 as fp8, torch._inductor.compile_fx
        from inductor_fp8.lowerings import cache_key
        from torch._dynamo.utils import counters

        def is_hit():
            torch.compiler.reset()
            counters.clear()
            torch.compile(lambda x: x @ x)(torch.ones(2, 2))
            return counters["inductor"]["fxgraph_cache_hit"] == 1

        assert fp8.config.takeover is False
        assert [is_hit(), is_hit()] == [False, True]
        fp8.config.takeover = True
        assert [is_hit(), is_hit()] == [False, True]
        cache_key.source_fingerprint = lambda: "edited"
        assert not is_hit()
    """
    python(code, INDUCTOR_FP8_TAKEOVER="0", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))


def test_the_first_full_graph_traces_scaled_mm(python):
    code = """
        import torch, torch.nn.functional as F
        a, scale, recipe = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(()), F.ScalingType.TensorWise
        product = torch.compile(lambda a: F.scaled_mm(a, a.T, scale, recipe, scale, recipe), fullgraph=True)
        assert (product(a) == 16).all()
    """
    assert "does not recognise" not in python(code, INDUCTOR_FP8_TAKEOVER="everywhere").stderr


@pytest.mark.skipif(not importlib.util.find_spec("fbgemm_gpu"), reason="FBGEMM is not installed")
def test_the_first_full_graph_traces_fbgemm(python):
    python("""
        import torch, fbgemm_gpu
        reorder = lambda *args: torch.ops.fbgemm.reorder_batched_ad_lengths(*args, 2)
        lengths = torch.compile(reorder, fullgraph=True)(torch.arange(4), torch.arange(3, dtype=torch.int32))
        assert lengths.tolist() == [0, 2, 1, 3]
    """)
