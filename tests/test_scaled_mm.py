import pytest
import torch
from support.oracle import E4M3, E5M2, assert_product, assert_same_bits, exact_product, operands, relative_error

import inductor_fp8 as fp8

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("size", [(1, 2, 16), (3, 40, 53), (17, 72, 640), (129, 130, 144)], ids=str)
def test_awkward_sizes(device, interface, size):
    arguments = operands(*size, device)
    assert_product(interface(fp8.scaled_mm)(*arguments), exact_product(*arguments))


@pytest.mark.parametrize("size", [(0, 8, 16), (4, 0, 16), (4, 8, 0)], ids=str)
def test_empty(device, interface, size):
    arguments = operands(*size, device)
    assert_same_bits(interface(fp8.scaled_mm)(*arguments), arguments[-1].expand(size[:2]))


DTYPES = [(E4M3, E5M2, FP32, FP32), (E5M2, E4M3, FP16, FP16), (E5M2, E5M2, None, BF16), (E4M3, E4M3, FP32, FP16)]


@pytest.mark.parametrize("rows", [5, pytest.param(1500, marks=pytest.mark.native)])
@pytest.mark.parametrize("dtypes", DTYPES, ids=str)
def test_dtypes(device, interface, dtypes, rows):
    arguments = operands(rows, 48 if rows == 5 else 3000, 272, device, *dtypes[:3])
    result = interface(fp8.scaled_mm)(*arguments, out_dtype=dtypes[3])
    assert result.dtype == dtypes[3]
    assert_product(result, exact_product(*arguments))


@pytest.mark.parametrize(
    "size", [(1, 1, 16), (2, 2, 19), pytest.param((2048, 2048, 128), marks=pytest.mark.native)], ids=str
)
def test_bias_is_added_before_rounding(device, interface, size):
    m, n, k = size
    a, b = torch.zeros(m, k, device=device), torch.zeros(n, k, device=device)
    a[:, 0], a[:, 1], b[:, :2] = 256, 1, 1
    multiply = interface(fp8.scaled_mm)
    assert (multiply(a.to(E4M3), b.to(E4M3), 1.0, 1.0, torch.full((n,), -256, dtype=BF16, device=device)) == 1).all()
    fine = torch.full((n,), 1 / 1024, device=device)
    assert (multiply(a.to(E4M3), b.to(E4M3), 1.0, 1.0, fine, out_dtype=FP32) == 257 + 1 / 1024).all()


@pytest.mark.native
@pytest.mark.parametrize("size", [(8, 64, 16384), (8, 64, 16383), (1024, 256, 16384)], ids=str)
def test_the_narrow_accumulator_is_emptied(device, interface, size):
    a, b, *scales, _ = operands(*size, device)
    a, b = (x.float().abs().to(E4M3) for x in (a, b))
    exact = exact_product(a, b, *scales)
    assert ((interface(fp8.scaled_mm)(a, b, *scales, out_dtype=FP32) / exact - 1).abs() < 2**-9).all()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(16, 4096, 4096), (2048, 4096, 4096)], ids=str)
@pytest.mark.parametrize("is_positive", [False, True])
def test_no_more_error_than_torch_s_accurate_mode(size, is_positive):
    a, b, scale_a, scale_b, bias = operands(*size, "cuda")
    if is_positive:
        a, b = (x.float().abs().to(E4M3) for x in (a, b))
    exact = exact_product(a, b, scale_a, scale_b, bias)
    theirs = torch._scaled_mm(a, b.T, scale_a, scale_b.T, bias, out_dtype=BF16)
    assert relative_error(fp8.scaled_mm(a, b, scale_a, scale_b, bias), exact) <= 1.001 * relative_error(theirs, exact)


def padded(x, columns=16, offset=0):
    storage = torch.full((len(x), x.shape[1] + columns), torch.nan, device=x.device).to(x.dtype)
    return storage[:, offset : offset + x.shape[1]].copy_(x)


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "padded": padded,
    "padded oddly": lambda x: padded(x, 3),
    "offset": lambda x: padded(x, 16, 1),
    "broadcast": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("size", [(20, 24, 64), pytest.param((700, 1000, 256), marks=pytest.mark.native)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(device, interface, layout, size):
    *matrices, bias = operands(*size, device)
    arguments = (*map(layout, matrices), layout(bias[:, None])[:, 0])
    assert_product(interface(fp8.scaled_mm)(*arguments), exact_product(*arguments))


@pytest.mark.native
def test_leading_dims_and_per_tensor_scales(device, interface):
    a, b, scale_a, scale_b, bias = operands(12, 40, 64, device)
    multiply = interface(fp8.scaled_mm)
    a, scale_a = a.view(3, 4, 64).transpose(0, 1), scale_a.view(3, 4, 1).transpose(0, 1)
    assert_product(multiply(a, b, scale_a, scale_b[0, 0], bias), exact_product(a, b, scale_a, scale_b[0, 0], bias))
    result = multiply(a[0, 0], b, scale_a[0, :1], scale_b, block_a=(-1, -1))
    assert_product(result, exact_product(a[0, 0], b, scale_a[0, 0], scale_b))


def test_an_operand_may_be_used_twice(device, interface):
    a, _, scale, _, _ = operands(24, 1, 64, device)
    assert_product(interface(lambda a, s: fp8.scaled_mm(a, a, s, s))(a, scale), exact_product(a, a, scale, scale))


@pytest.mark.native
def test_block_scales(device, interface):
    a, b, *_ = operands(3, 130, 576, device)
    scale_a, scale_b = torch.rand(3, 5, device=device), torch.rand(2, 5, device=device)
    result = interface(fp8.scaled_mm)(a, b, scale_a, scale_b, block_a=(1, 128), block_b=(128, 128))
    spread_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :576]
    assert_product(result, exact_product(a, b, scale_a.repeat_interleave(128, 1)[:, :576], spread_b))


@pytest.mark.parametrize("k", [32, 33])
def test_nan_stays_in_its_row_and_column(device, k):
    a, b, *rest = operands(9, 10, k, device)
    a.view(torch.uint8)[2, 5] = b.view(torch.uint8)[7, 31] = 0x7F
    assert torch.equal(fp8.scaled_mm(a, b, *rest).isnan(), exact_product(a, b, *rest).isnan())


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(2**19 + 5, 16, 4096), (2**19 + 5, 4096, 16), (3, 2**19 + 16, 4096)], ids=str)
def test_past_two_to_the_31_elements(interface, size):
    m, n, k = size
    small = operands(min(m, 8), min(n, 4096), k, "cuda")

    def ending_in(x, rows):
        large = torch.zeros((rows, *x.shape[1:]), dtype=x.dtype, device="cuda")
        large[-len(x) :] = x
        return large

    result = interface(fp8.scaled_mm)(*map(ending_in, small, (m, n, m, n, n)))
    assert_product(result[-8:, -4096:], exact_product(*small))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "offset"), [(9, 0), (9, 1), (1025, 0)])
def test_a_small_view_of_a_huge_storage(interface, rows, offset):
    a, b, *scaling = operands(rows, 4096 if rows > 9 else 64, 64, "cuda")
    storage = torch.zeros(rows, 2**31 // (rows - 1), dtype=E4M3, device="cuda")
    far_apart = storage[:, offset : offset + 64].copy_(a)
    assert_product(interface(fp8.scaled_mm)(far_apart, b, *scaling), exact_product(a, b, *scaling))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 2000])
def test_cuda_graph_capture_with_python_scales(rows):
    x, (_, weight, *_) = torch.randn(rows, 256, device="cuda"), operands(1, 2048, 256, "cuda")
    run = lambda: fp8.linear(x, weight, 0.01, input_scale=0.02)  # noqa: E731
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()
    x.normal_()
    graph.replay()
    assert_same_bits(result, run())


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 1024])
def test_chained_kernels_wait_for_each_other(rows):
    """The GEMMs start before their predecessors end, and the allocator hands them memory that those still use."""
    a, b, scale_a, scale_b, _ = operands(rows, 2048, 2048, "cuda")
    bias = torch.zeros(2048, device="cuda")

    def chain(between):
        # Each result is the next bias, so no other kernel runs in between.
        result = bias[None]
        for _ in range(30):
            result = fp8.scaled_mm(a, b, scale_a, scale_b, result[-1], out_dtype=FP32)
            between()
        return result

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)


@pytest.mark.parametrize(
    "size", [(5, 24, 64), (5, 24, 53), pytest.param((1100, 3600, 272), marks=pytest.mark.native)], ids=str
)
def test_arguments_that_are_views_as_another_dtype(device, interface, size):
    arguments = operands(*size, device)
    stored = [
        x.view(dtype) for x, dtype in zip(arguments, (E5M2, torch.uint8, torch.int32, FP32, torch.int16), strict=True)
    ]
    multiply = interface(
        lambda a, b, s, t, bias: fp8.scaled_mm(a.view(E4M3), b.view(E4M3), s.view(FP32), t, bias.view(BF16))
    )
    assert_product(multiply(*stored), exact_product(*arguments))
