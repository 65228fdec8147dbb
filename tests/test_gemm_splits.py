"""Products whose K is split over programs, forced and as planned."""

import pytest
import torch
from support.oracle import assert_same_bits, compile_and_run, whole_numbers

import inductor_fp8 as fp8
from inductor_fp8.device import Gpu
from inductor_fp8.kernels import gemm_config

H100 = Gpu((9, 0), 132)
ROW, GROUP, BLOCK = (1, -1), (1, 128), (128, 128)
SCHEMES = {"rows": (ROW, ROW), "blocks": (GROUP, BLOCK), "weight-only": (None, ROW)}


def exact_case(size, scheme, device, dtype=torch.bfloat16):
    """A function, its arguments and its result. Every sum is exact in fp32, in whatever order."""
    (m, n, k), (block_a, block_b) = size, SCHEMES[scheme]
    a, scale_a, left = whole_numbers(m, k, block_a or ROW, device)
    b, scale_b, right = whole_numbers(n, k, block_b, device)
    bias = torch.arange(n, device=device).float()
    expected = (left @ right.T + bias).to(dtype)
    if block_a is None:
        return lambda *operands: fp8.linear(*operands, input_block=None), (left.to(dtype), b, scale_b, bias), expected
    blocks = {"block_a": block_a, "block_b": block_b, "out_dtype": dtype}
    return lambda *operands: fp8.scaled_mm(*operands, **blocks), (a, b, scale_a, scale_b, bias), expected


@pytest.mark.parametrize("splits", [2, 5])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_few_rows(kernel_device, force, scheme, splits):
    make_config = gemm_config.weight_only_config if scheme == "weight-only" else gemm_config.few_rows_config
    force(lambda problem: make_config(8, 16, problem, H100, splits))
    multiply, operands, expected = exact_case((11, 37, 2192), scheme, kernel_device)
    assert_same_bits(multiply(*operands) + 0.0, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scheme", "tile"),
    [(s, tile) for s in SCHEMES for tile in gemm_config.HOPPER_TILES if s != "weight-only" or tile[1] == 128],
    ids=str,
)
@pytest.mark.parametrize("splits", [1, 3, 11])
def test_hopper(force, scheme, tile, splits):
    force(lambda problem: gemm_config.hopper_config(*tile, problem, splits=splits))
    for size in [(70, 48, 1296), (129, 136, 1408), (300, 1001, 4240), (2900, 2000, 1296)]:
        multiply, operands, expected = exact_case(size, scheme, "cuda")
        for _ in range(5):
            assert_same_bits(multiply(*operands) + 0.0, expected)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("rows", [3, pytest.param(300, marks=pytest.mark.native)])
def test_the_shares_are_added_and_rounded_before_an_epilogue(kernel_device, force, scheme, rows):
    if rows > 64:
        force(lambda problem: gemm_config.hopper_config(1, 128, problem, splits=3))
    else:
        make_config = gemm_config.weight_only_config if scheme == "weight-only" else gemm_config.few_rows_config
        force(lambda problem: make_config(8, 16, problem, H100, 3))
    multiply, operands, expected = exact_case((rows, 144, 2192), scheme, kernel_device)
    with torch.compiler.config.patch(force_disable_caches=True):
        result, code = compile_and_run(lambda *operands: multiply(*operands).float() + 0.25, *operands)
    assert_same_bits(result, expected.float() + 0.25)
    assert "IS_SPLIT=True" in code and code.count(".run(") == 2


def test_each_split_prefetches_only_its_own_span(kernel_device, force):
    force(lambda problem: gemm_config.weight_only_config(8, 16, problem, H100, 4))
    multiply, (x, *weights), expected = exact_case((3, 40, 8208), "weight-only", kernel_device)
    with torch.compiler.config.patch(force_disable_caches=True):
        result, code = compile_and_run(lambda x, *weights: multiply(-x, *weights), -x, *weights)
    assert_same_bits(result + 0.0, expected)
    assert "PREFETCH=2560" in code
