"""Group and block scales, 16-bit inputs, and inputs that the kernel quantizes, with each launch config forced."""

import re

import pytest
import torch
from support.oracle import E4M3, E5M2, assert_product, assert_same_bits, compile_and_run, operands, whole_numbers

import inductor_fp8 as fp8
from inductor_fp8.device import Gpu
from inductor_fp8.kernels import gemm, gemm_config, gemm_plan

H100, A100 = Gpu((9, 0), 132), Gpu((8, 0), 108)
ROW, TENSOR, GROUP, BLOCK = (1, -1), (-1, -1), (1, 128), (128, 128)


def check_scaled(m, n, k, block_a, block_b, device, multiply=fp8.scaled_mm):
    (a, scale_a, left), (b, scale_b, right) = whole_numbers(m, k, block_a, device), whole_numbers(n, k, block_b, device)
    bias = torch.arange(n, device=device).float()
    for _ in range(1 if device == "cpu" else 5):
        result = multiply(a, b, scale_a, scale_b, bias, block_a=block_a, block_b=block_b)
        assert_same_bits(result + 0.0, (left @ right.T + bias).bfloat16())


def check_weight_only(m, n, k, block, device, dtype=torch.bfloat16, weight_dtype=E4M3):
    weight, scale, exact = whole_numbers(n, k, block, device, weight_dtype)
    x, bias = torch.randn(m, k, device=device).to(dtype), torch.randn(n, device=device)
    result, exact = (
        fp8.linear(x, weight, scale, bias, weight_block=block, input_block=None),
        x.double() @ exact.T + bias,
    )
    torch.testing.assert_close(result.double(), exact, rtol=0.51 * torch.finfo(dtype).eps, atol=1e-5 * k**0.5)


@pytest.mark.parametrize("tile", gemm_config.FEW_ROWS_TILES, ids=str)
def test_few_rows_with_blocks(kernel_device, force, tile):
    force(lambda problem: gemm_config.few_rows_config(*tile, problem, H100))
    check_scaled(tile[0] + 3, 133, 1168, GROUP, BLOCK, kernel_device)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", gemm_config.HOPPER_TILES, ids=str)
@pytest.mark.parametrize("blocks", [(GROUP, ROW), (GROUP, BLOCK), (ROW, BLOCK)], ids=str)
def test_hopper_with_blocks(force, tile, blocks):
    force(lambda problem: gemm_config.hopper_config(*tile, problem))
    small = [(3, 272, 640), (300, 272, 128), (300, 272, 400), (77, 272, 4608), (129, 144, 144), (200, 400, 400)]
    for size in [*small, (5500, 3008, 384), (1280, 3600, 1296), (9000, 2048, 2048)]:
        check_scaled(*size, *blocks, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("block_n", [64, 128])
@pytest.mark.parametrize("block_b", [ROW, BLOCK], ids=str)
def test_one_band_reads_its_scales_a_step_ahead(interface, force, block_n, block_b):
    asked = force(lambda problem: gemm_config.hopper_config(1, block_n, problem))
    with torch.compiler.config.patch(force_disable_caches=True):
        check_scaled(2300, 2008, 2560, GROUP, block_b, "cuda", interface(fp8.scaled_mm))
    config = gemm_config.hopper_config(1, block_n, asked[-1])
    assert config.wide_scales and config.stages >= 5


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "stride", "is_wide"), [(0, 8, True), (4, 12, True), (1, 12, False), (0, 10, False)])
def test_only_aligned_scales_are_copied_four_at_a_time(interface, force, first, stride, is_wide):
    asked = force(lambda problem: gemm_config.hopper_config(2, 128, problem))
    (a, scale_a, left), (b, scale_b, right) = (whole_numbers(300, 1024, x, "cuda") for x in (GROUP, BLOCK))
    padded = torch.full((300, stride), torch.nan, device="cuda")
    padded[:, first : first + 8] = scale_a

    def multiply(a, b, padded, scale_b):
        return fp8.scaled_mm(a, b, padded[:, first : first + 8], scale_b, block_a=GROUP, block_b=BLOCK)

    with torch.compiler.config.patch(force_disable_caches=True):
        assert_same_bits(interface(multiply)(a, b, padded, scale_b) + 0.0, (left @ right.T).bfloat16() + 0.0)
    assert asked[-1].has_aligned_scales == is_wide


@pytest.mark.parametrize("k", [640, 300])
@pytest.mark.parametrize("blocks", [(GROUP, ROW), (BLOCK, GROUP), (TENSOR, BLOCK)], ids=str)
def test_every_pair_of_blocks_has_a_kernel(kernel_device, interface, force, blocks, k):
    force(lambda problem, plan=gemm_plan.plan: plan(problem, H100))
    with torch.compiler.config.patch(force_disable_caches=True):
        check_scaled(131, 140, k, *blocks, kernel_device, interface(fp8.scaled_mm))


def test_group_scales_may_have_any_strides(kernel_device, force):
    force(lambda problem, plan=gemm_plan.plan: plan(problem, H100))
    (a, scale_a, left), (b, scale_b, right) = (whole_numbers(200, 384, x, kernel_device) for x in (GROUP, BLOCK))
    scale_a, scale_b = scale_a.T.contiguous().T.view(2, 100, 3), scale_b.T.contiguous().T
    result = fp8.scaled_mm(a.view(2, 100, -1), b, scale_a, scale_b, block_a=GROUP, block_b=BLOCK)
    assert_same_bits(result.view(200, 200) + 0.0, (left @ right.T).bfloat16() + 0.0)


@pytest.mark.parametrize("tile", gemm_config.WEIGHT_ONLY_TILES, ids=str)
def test_weight_only(kernel_device, force, tile):
    force(lambda problem: gemm_config.weight_only_config(*tile, problem, H100))
    check_weight_only(tile[0] + 3, tile[1] + 5, 1168, ROW, kernel_device)


@pytest.mark.parametrize("k", [272, 53])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "block"),
    [(torch.bfloat16, E5M2, BLOCK), (torch.float16, E4M3, GROUP), (torch.float32, E4M3, TENSOR)],
)
def test_weight_only_dtypes_and_blocks(kernel_device, force, dtype, weight_dtype, block, k):
    force(lambda problem, plan=gemm_plan.plan: plan(problem, H100))
    check_weight_only(5, 140, k, block, kernel_device, dtype, weight_dtype)


def test_weight_only_without_fp8_hardware(kernel_device, force, monkeypatch):
    monkeypatch.setattr(gemm, "gpu_of", lambda device: A100)
    force(lambda problem, plan=gemm_plan.plan: plan(problem, A100))
    check_weight_only(5, 140, 272, BLOCK, kernel_device)


def test_every_weight_is_widened_exactly(kernel_device, force):
    force(lambda problem, plan=gemm_plan.plan: plan(problem, H100))
    codes = torch.zeros(256, 16, dtype=torch.uint8, device=kernel_device)
    codes[:, 0] = torch.arange(256)
    x = torch.eye(2, 16, dtype=torch.bfloat16, device=kernel_device)
    for shift in range(2):  # each half of a pair
        result = fp8.linear(x, codes.roll(shift, 1).view(E4M3), 1.0, input_block=None)
        assert_same_bits(result[shift], codes[:, 0].view(E4M3).bfloat16() + 0.0)


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("block", [ROW, GROUP], ids=str)
def test_a_kernel_quantizes_its_input_as_quantize_does(kernel_device, force, monkeypatch, block, cap):
    x = torch.randn(7, 400, device=kernel_device).bfloat16() * 3
    x[1], x[2, 5], x[3, 200], x[4] = 0, torch.nan, torch.inf, x[4] * 1e30
    identity = torch.eye(400, device=kernel_device).to(E4M3)
    q, scale = fp8.quantize(x, block, amax_cap=cap)
    expected = fp8.scaled_mm(q, identity, scale, 1.0, block_a=block)
    monkeypatch.setattr(gemm_plan, "should_quantize_inside", lambda *args: True)
    asked = force(lambda problem, plan=gemm_plan.plan: plan(problem, H100))
    assert_same_bits(fp8.linear(x, identity, 1.0, input_block=block, amax_cap=cap), expected)
    assert asked[0].a_scale.startswith("own")


@pytest.mark.parametrize("rows", [3, pytest.param(700, marks=pytest.mark.native)])
def test_weight_only_compiles_to_one_kernel_with_its_epilogue(kernel_device, rows):
    _, weight, _, scale, bias = operands(1, 144, 272, kernel_device)
    x = torch.randn(2, rows, 272, device=kernel_device).half()
    result, code = compile_and_run(lambda x: fp8.linear(x, weight, scale, bias, input_block=None).relu(), x)
    assert_product(result, (x.double() @ (weight.double() * scale).T + bias).relu())
    assert code.count(".run(") == 1 and "few_rows_gemm(" in code


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(torch.bfloat16, E4M3), (torch.float16, E5M2)])
def test_many_16_bit_rows_in_a_graph(dynamic, dtype, weight_dtype):
    """No size fits a tile, so that the edge tiles overlap their neighbours, also where layers share a launch."""

    def block(x, residual, *weights):
        gate, up, left, right = (fp8.linear(x, *pair, input_block=None) for pair in weights)
        return residual.add_(gate.relu() * up.sign()), left.amax(0), right.amax(0)

    x = torch.randint(-1, 2, (2433, 272), device="cuda").to(dtype)
    residual = torch.randint(-9, 9, (2433, 2008), device="cuda").to(dtype)
    weights = [whole_numbers(n, 272, ROW, "cuda", weight_dtype) for n in (2008, 2008, 1032, 400)]
    gate, up, left, right = ((x.double() @ exact.T).to(dtype) for *_, exact in weights)
    expected = residual + gate.relu() * up.sign(), left.amax(0), right.amax(0)
    for rows in (x, residual) * dynamic:
        torch._dynamo.maybe_mark_dynamic(rows, 0)
    results, code = compile_and_run(block, x, residual, *(weight[:2] for weight in weights))
    # Gate and up are two launches of one kernel, and the other two layers share a launch.
    assert code.count("hopper_gemm(") == 2 and len(re.findall(r"triton_tem\w+\.run\(", code)) == 3
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result + 0.0, wanted + 0.0)
