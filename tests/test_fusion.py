"""The GEMM as an Inductor template, run for real."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.epilogues import COMMON
from support.oracle import E4M3, assert_product, assert_same_bits, compile_and_run, exact_product, operands
from torch._dynamo.testing import CompileCounterWithBackend

import inductor_fp8 as fp8

HOPPER = pytest.param("hopper", (1100, 3600, 272), marks=pytest.mark.native)
KERNELS = [("few_rows", (10, 48, 272)), ("portable", (10, 48, 53)), HOPPER]


@pytest.mark.parametrize(("kernel", "size"), KERNELS, ids=["few_rows", "portable", "hopper"])
@pytest.mark.parametrize("name", COMMON)
def test_an_epilogue_fuses(kernel_device, name, kernel, size):
    arguments, other = operands(*size, kernel_device), torch.randn(size[:2], device=kernel_device).bfloat16()
    result, code = compile_and_run(lambda r, *args: COMMON[name](fp8.scaled_mm(*args), r), other, *arguments)
    expected = COMMON[name](fp8.scaled_mm(*arguments).float(), other.float())
    torch.testing.assert_close(result, expected, rtol=2**-7, atol=1e-5, check_dtype=False)
    assert f"{kernel}_gemm(" in code
    # Inductor may keep a change of layout for a kernel of its own, and the Hopper kernel takes no lookup.
    assert code.count(".run(") == 1 or name == "heads" or (name, kernel) == ("lookup", "hopper")


def test_an_epilogue_sees_the_rounded_result(device):
    a, b = torch.zeros(2, 2, 16, device=device)
    a[:, 0], a[:, 1], b[:, :2] = 256, 1, 1
    result, _ = compile_and_run(lambda a, b: fp8.scaled_mm(a, b, 1.0, 1.0).float() - 256, a.to(E4M3), b.to(E4M3))
    assert (result == 0).all()  # 257 is not a bf16 value


def identity_gemm(values):
    """Computes `values`, as the bias of a product that is zero."""
    zeros = torch.zeros(len(values), 16, device=values.device).to(E4M3)
    return lambda bias: fp8.scaled_mm(zeros[:1], zeros, 1.0, 1.0, bias, out_dtype=values.dtype).view(-1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("approximate", ["none", "tanh", "silu"])
def test_gelu_and_silu_are_within_one_unit_in_the_last_place(kernel_device, dtype, approximate):
    x = torch.arange(-(2**15), 2**15, 1 if kernel_device == "cuda" else 5).short().view(dtype).to(kernel_device)
    gemm = identity_gemm(x)
    activation = F.silu if approximate == "silu" else functools.partial(F.gelu, approximate=approximate)
    result, code = compile_and_run(lambda x: activation(gemm(x)), x)
    assert "libdevice.exp2" in code and "libdevice.erf" not in code and "tanh_without_branches(" not in code
    x = x.double()
    # Forms that do not cancel in the negative tail.
    curve = (
        torch.special.erfc(-x / 2**0.5) / 2
        if approximate == "none"
        else (x if approximate == "silu" else 1.5957691216 * (x + 0.044715 * x**3)).sigmoid()
    )
    limits = torch.finfo(dtype)
    smallest = max(limits.tiny * limits.eps, 2e-36)
    torch.testing.assert_close(result, (x * curve).to(dtype), rtol=limits.eps, atol=smallest, equal_nan=True)


def test_tanh_keeps_fp32_accuracy(kernel_device):
    magnitudes = torch.cat(
        [torch.logspace(-30, 3, 1000), torch.linspace(0.3, 1, 1000), torch.tensor([torch.inf, torch.nan])]
    )
    x = torch.cat([magnitudes, -magnitudes]).to(kernel_device)
    gemm = identity_gemm(x)
    result, code = compile_and_run(lambda x: gemm(x).tanh(), x)
    assert "tanh_without_branches(" in code
    torch.testing.assert_close(result.double(), x.double().tanh(), rtol=4e-7, atol=0, equal_nan=True)


def test_few_dynamic_rows_share_one_graph(kernel_device):
    counter = CompileCounterWithBackend("inductor")
    multiply = torch.compile(lambda *args: fp8.scaled_mm(*args).relu(), backend=counter, dynamic=True, fullgraph=True)
    for rows in (3, 2, 16, 17, 33, 64):
        arguments = operands(rows, 2064, 144, kernel_device)
        assert_product(multiply(*arguments), exact_product(*arguments).relu())
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("first", [1, 300])
def test_four_graphs_cover_all_row_counts(first):
    model = fp8.convert(
        torch.nn.Sequential(torch.nn.Linear(256, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 512)).cuda()
    )
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model.requires_grad_(False), backend=counter, fullgraph=True)
    for rows in (first, 1, 2, 7, 16, 17, 64, 65, 128, 129, 512, 513, 1000, 2049, 4096, 8192):
        x = torch.randn(rows, 256, device="cuda")
        # The hidden layer is quantized again, where a last-place difference can flip an FP8 rounding.
        assert (compiled(x) - model(x)).norm() < 3e-3 * model(x).norm()
    assert counter.frame_count <= 4


@pytest.mark.gpu
def test_rows_that_depend_on_data():
    a, b, scale_a, scale_b, bias = operands(700, 2048, 256, "cuda")

    @torch.compile(fullgraph=True)
    def routed(chosen):
        rows = chosen.nonzero()[:, 0]
        return fp8.scaled_mm(a.view(torch.uint8)[rows].view(E4M3), b, scale_a[rows], scale_b, bias).relu()

    for count in (700, 3, 0):
        expected = exact_product(a, b, scale_a, scale_b, bias)[:count].relu()
        assert_product(routed(torch.arange(700, device="cuda") < count), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
@pytest.mark.parametrize("rows", [8, 2000])
@torch.no_grad()
def test_cuda_graphs(mode, rows):
    layer = fp8.Linear(512, 2048, device="cuda", dtype=torch.bfloat16)
    compiled, skips = torch.compile(lambda x: layer(x).relu(), mode=mode), torch._dynamo.utils.counters["inductor"]
    skipped = skips["cudagraph_skips"]
    for _ in range(4):
        x = torch.randn(rows, 512, device="cuda").bfloat16()
        assert_same_bits(compiled(x), layer(x).relu())
    assert skips["cudagraph_skips"] == skipped


@pytest.mark.gpu
def test_gemm_bias_and_gelu_are_one_kernel_with_no_temporary():
    arguments = operands(4096, 3072, 768, "cuda")
    fused = torch.compile(lambda *args: F.gelu(fp8.scaled_mm(*args)))
    fused(*arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = fused(*arguments)
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - before == result.nbytes
    assert len([event for event in profile.events() if event.device_type.name == "CUDA"]) == 1


@pytest.mark.gpu
def test_what_cannot_fuse_runs_by_itself():
    arguments, edges = operands(1100, 3600, 272, "cuda"), torch.linspace(-2, 2, 9, device="cuda")
    result, code = compile_and_run(lambda *args: torch.bucketize(fp8.scaled_mm(*args).float(), edges), *arguments)
    assert torch.equal(result, torch.bucketize(fp8.scaled_mm(*arguments).float(), edges))
    assert "hopper_gemm(" in code and code.count(".run(") == 2
