"""The plugin beside Inductor's options, a user's own passes, and warm caches."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_product, compile_and_run, exact_product, operands, relative_error
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

import inductor_fp8 as fp8


class Model(torch.nn.Module):
    """Has a norm, a gated chain, a call to take over, a softmax to take over, and a product that is not ours."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = (fp8.Linear(256, 384, input_block=(1, 128)) for _ in range(2))
        self.down, self.head = fp8.Linear(384, 256, input_block=(1, 128)), torch.nn.Linear(256, 1500)
        _, weight, _, scale, _ = operands(1, 256, 256, "cpu")
        self.weight, self.scale = torch.nn.Buffer(weight.view(torch.uint8)), torch.nn.Buffer(scale.view(torch.int32))

    def forward(self, x):
        normed = F.rms_norm(x, (256,))
        q, scale = fp8.quantize(x + self.down(F.silu(self.gate(normed)) * self.up(normed)))
        weight, weight_scale = self.weight.view(q.dtype).T, self.scale.view(scale.dtype).T
        return self.head(torch._scaled_mm(q, weight, scale, weight_scale, out_dtype=x.dtype).relu()).softmax(-1)


OPTIONS = [
    {"max_autotune": True, "coordinate_descent_tuning": True, "test_configs.max_mm_configs": 2},
    {"max_autotune": True, "triton.cudagraphs": True, "benchmark_fusion": True, "test_configs.max_mm_configs": 2},
    {"combo_kernels": True, "emulate_precision_casts": True},
    {"freezing": True, "memory_planning": True},
    {"epilogue_fusion": False, "triton.multi_kernel": 1, "triton.cooperative_reductions": True},
    {"triton.use_block_ptr": True, "triton.prefer_nd_tiling": True, "triton.enable_pdl": True},
    {"cpp_wrapper": True},
]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [48, 2500])
@pytest.mark.parametrize("options", OPTIONS, ids=" ".join)
@torch.no_grad()
def test_options(options, rows):
    model, x = Model().cuda().bfloat16().eval(), torch.randn(rows, 256, device="cuda").bfloat16()
    with torch._inductor.config.patch(options):
        compiled = torch.compile(model, fullgraph=True)
        _, sources = torch._inductor.utils.run_and_get_code(compiled, x)
        for _ in range(3):
            assert relative_error(compiled(x), model(x)) < 0.02
    assert "".join(sources).count("_gemm(") >= 3 and "softmax_slices(" in "".join(sources)


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["cpp_wrapper", "benchmark_fusion"])
def test_16_bit_descriptors_and_a_split_of_k(option):
    def layers(x, wide, long):
        return fp8.linear(x[8:], *wide, input_block=None), fp8.scaled_mm(*long)

    (_, weight, _, scale, _), long = operands(1, 2008, 272, "cuda"), operands(301, 408, 20016, "cuda")
    x = torch.randn(2441, 272, device="cuda").bfloat16()
    results, code = compile_and_run(layers, x, (weight, scale), long, options={option: True})
    assert code.count("hopper_gemm(") >= 2 and "IS_SPLIT=True" in code
    assert_product(results[0], x[8:].double() @ (weight.double() * scale).T)
    assert_product(results[1], exact_product(*long))


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["cpp_wrapper", "benchmark_fusion"])
def test_groups_after_a_long_norm_and_partial_groups(option):
    def quantizers(x):
        normed = F.rms_norm(x, (4096,))
        return [(given, *fp8.quantize(given, (1, 128))) for given in (normed, x[:, :576] + 1)]

    for given, *results in torch.compile(quantizers, options={option: True})(torch.randn(64, 4096, device="cuda")):
        assert all(map(torch.equal, (x.float() for x in results), (x.float() for x in fp8.quantize(given, (1, 128)))))


IN_WORKERS = """
import torch, test_inductor_options as tests
from torch._inductor.async_compile import AsyncCompile
AsyncCompile.wait_pool_ready()
assert AsyncCompile.use_process_pool()
for rows in (48, 2500):
    torch.compiler.reset()
    tests.test_options({}, rows)
"""


@pytest.mark.gpu
def test_kernels_compile_in_worker_processes(tmp_path):
    """Inductor only hands kernels to its workers once they have started, which a short test would not wait for."""
    caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), str(tmp_path))
    environment = os.environ | caches | {"TORCHINDUCTOR_COMPILE_THREADS": "4"}
    environment.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    done = subprocess.run(
        [sys.executable, "-c", IN_WORKERS], cwd=Path(__file__).parent, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


class Recorder(CustomGraphPass):
    """A user's pass that turns each ReLU into an absolute value."""

    def __init__(self):
        self.changed = 0

    def __call__(self, graph):
        for node in graph.nodes:
            if node.target in (torch.ops.aten.relu.default, torch.relu):
                node.target = torch.abs if node.target is torch.relu else torch.ops.aten.abs.default
                self.changed += 1

    def uuid(self):
        return None


@pytest.mark.parametrize(
    "slot",
    ["pre_grad_custom_pass", "joint_custom_post_pass", "post_grad_custom_pre_pass", "post_grad_custom_post_pass"],
)
def test_a_users_pass_takes_effect(kernel_device, slot):
    arguments, own = operands(5, 256, 128, kernel_device), Recorder()
    with torch._inductor.config.patch({slot: own}):
        result, code = compile_and_run(lambda *args: torch.relu(fp8.scaled_mm(*args)), *arguments)
    assert own.changed == 1 and "_gemm(" in code and code.count(".run(") == 1
    assert torch.equal(result, fp8.scaled_mm(*arguments).abs())


@pytest.mark.gpu
def test_warm_caches_follow_the_settings(monkeypatch):
    x = torch.randn(64, 3000, device="cuda")
    with torch._inductor.utils.fresh_cache():
        for takeover, is_hit in ((True, False), (False, False), (True, True), (False, True)):
            monkeypatch.setattr(fp8.config, "takeover", takeover)
            counters.clear()
            result, code = compile_and_run(lambda x: x.softmax(1), x)
            assert (counters["inductor"]["fxgraph_cache_hit"] == 1, "softmax_slices" in code) == (is_hit, takeover)
            torch.testing.assert_close(result, x.softmax(1))
