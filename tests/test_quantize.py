import itertools

import pytest
import torch
import torch.nn.functional as F
from support.oracle import E4M3, E5M2, assert_same_bits, compile_and_run, random_fp8

import inductor_fp8 as fp8


def blocks_of(shape, block):
    """(position in the scale, slices of the matrix) for each block."""
    m, k = shape[:-1].numel(), shape[-1]
    rows, cols = (size if step == -1 else step for size, step in zip((m, k), block, strict=True))
    for (i, row), (j, col) in itertools.product(enumerate(range(0, m, rows)), enumerate(range(0, k, cols))):
        yield (i, j), (slice(row, row + rows), slice(col, col + cols))


def by_the_contract(x, block=(1, -1), dtype=E4M3, cap=torch.inf):
    matrix, largest = x.cpu().float().reshape(-1, x.shape[-1]), torch.finfo(dtype).max
    q, scales = torch.empty_like(matrix), {}
    for position, part in blocks_of(x.shape, block):
        scales[position] = matrix[part].abs().max().clamp(1e-12, cap) / torch.tensor(largest)
        q[part] = matrix[part] / scales[position]
    down, across = (last + 1 for last in max(scales))
    scale = torch.stack(list(scales.values())).reshape((*x.shape[:-1], across) if block[0] == 1 else (down, across))
    return q.clamp(-largest, largest).to(dtype).reshape(x.shape), scale


def assert_quantized(result, expected):
    for actual, wanted in zip(result, expected, strict=True):
        assert_same_bits(actual, wanted)


CASES = [
    ((37, 53), (1, -1), torch.bfloat16, E4M3),
    ((3, 5, 768), (1, -1), torch.float16, E5M2),
    ((2, 40000), (1, -1), torch.bfloat16, E4M3),  # too long to stay on chip
    ((129, 300), (-1, -1), torch.float32, E4M3),
    ((2, 3, 640), (1, 128), torch.bfloat16, E4M3),
    ((7, 576), (1, 128), torch.bfloat16, E4M3),
    ((1, 144), (1, 128), torch.float32, E4M3),
    ((2, 100, 300), (128, 128), torch.bfloat16, E5M2),
    ((40, 24), (-1, 1), torch.float32, E4M3),
    ((300, 139), (128, 128), torch.float16, E4M3),
    ((10, 21), (3, 5), torch.float16, E4M3),
    ((3, 9), (2**40, 2**40), torch.float32, E4M3),
    ((3, 9), (2, 2**40), torch.float32, E4M3),
    ((9,), (1, -1), torch.float32, E4M3),
]


@pytest.mark.parametrize(("shape", "block", "float_dtype", "dtype"), CASES, ids=str)
def test_round_trip_follows_the_contract(device, interface, shape, block, float_dtype, dtype):
    x = (torch.randn(shape) * torch.rand(*shape[:-1], 1) * 50).to(device, float_dtype)
    q, scale = interface(fp8.quantize)(x, block, dtype=dtype)
    assert_quantized((q, scale), by_the_contract(x, block, dtype))

    expected, scales = q.cpu().float().reshape(-1, shape[-1]), scale.cpu().reshape(-1, scale.shape[-1])
    for position, part in blocks_of(x.shape, block):
        expected[part] *= scales[position]
    result = interface(fp8.dequantize)(q, scale, block, out_dtype=float_dtype)
    assert_same_bits(result, expected.to(float_dtype).reshape(shape))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_division_is_exact_for_every_bf16_value(device, interface, dtype):
    """Ties are common among 16-bit inputs, and an approximate quotient rounds them the wrong way."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    usual = [*(torch.rand(8).bfloat16().float() * 9 / 448).tolist(), 3.0, 7 / 448, -0.3]
    scale = torch.tensor([*usual, 1e-41, 1e-38, 3e38, 0.0, torch.inf, torch.nan])[:, None]
    x, largest = every.repeat(len(scale), 1), torch.finfo(dtype).max
    q, _ = interface(fp8.quantize)(x.to(device), dtype=dtype, scale=scale.to(device))
    assert_same_bits(q, (x.float() / scale).clamp(-largest, largest).to(dtype))


def test_zeros_nan_and_infinity_stay_in_their_rows(device, interface):
    x = torch.randn(4, 40, device=device)
    x[0], x[1, 3], x[2, 5] = 0, torch.nan, torch.inf
    q, scale = interface(fp8.quantize)(x)
    assert_quantized((q, scale), by_the_contract(x))
    assert not q[0].float().any() and scale[0] > 0
    assert q[1, 3].float().isnan() and q[3].float().isfinite().all()


def test_a_fixed_scale_saturates(device, interface):
    x = torch.tensor([1000, -1000, torch.inf, 465, torch.nan, 1], device=device)
    q, scale = interface(fp8.quantize)(x, scale=1.0)
    assert_same_bits(q.float(), torch.tensor([448, -448, 448, 448, torch.nan, 1]))
    assert scale.item() == 1


@pytest.mark.parametrize("width", [64, 33000])
def test_a_cap_clips_only_the_rows_above_it(device, interface, width):
    x = torch.randn(2, width, device=device) * torch.tensor([[1], [100]], device=device)
    q, scale = interface(fp8.quantize)(x, amax_cap=10.0)
    assert_quantized((q, scale), by_the_contract(x, cap=10.0))
    assert_same_bits(q[0], fp8.quantize(x[0])[0])
    assert (q[1].float().abs() == 448).float().mean() > 0.8


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[1:, 3:],
        lambda x: x[::2, ::3],
        lambda x: x[:1].expand(5, -1),
        lambda x: x.view(2, 4, 6, 80).permute(2, 0, 1, 3)[1:],
    ],
)
def test_any_strides(device, interface, view):
    x = view(torch.randn(48, 80, device=device).bfloat16())
    assert_quantized(interface(fp8.quantize)(x), by_the_contract(x))
    q = view(random_fp8(48, 80, device=device))
    scale = torch.rand(3, *reversed(q.shape[:-1]), device=device).permute(*reversed(range(q.dim())))[..., 1:2]
    assert_same_bits(interface(fp8.dequantize)(q, scale), (q.float() * scale).bfloat16())


@pytest.mark.parametrize(
    ("shape", "block", "scale_shape"), [((0, 8), (1, -1), (0, 1)), ((3, 0), (1, -1), (3, 1)), ((0, 8), (-1, 4), (1, 2))]
)
def test_empty(device, interface, shape, block, scale_shape):
    q, scale = interface(fp8.quantize)(torch.empty(shape, device=device), block)
    assert (q.shape, scale.shape) == (shape, scale_shape) and (scale > 0).all()
    assert interface(fp8.dequantize)(q, scale, block).shape == shape


IN_PIECES = ["_amax_of_pieces", "_scales_from_amaxes"]


@pytest.mark.parametrize(
    ("shape", "block", "kernels"),
    [
        ((9, 64), (1, -1), ["_quantize_blocks", "_apply_scales"]),
        ((9, 53), (1, -1), ["_quantize_blocks", "_apply_scales_flat"]),
        ((2, 40000), (1, -1), [*IN_PIECES, "_apply_scales", "_apply_scales"]),
        ((129, 300), (-1, -1), [*IN_PIECES, "_apply_scales_flat", "_apply_scales_flat"]),
    ],
    ids=str,
)
def test_each_shape_takes_its_kernels(kernel_device, launched, shape, block, kernels):
    x = torch.randn(shape, device=kernel_device)
    q, scale = fp8.quantize(x, block)
    assert_quantized((q, scale), by_the_contract(x, block))
    assert_same_bits(fp8.dequantize(q, scale, block), (q.float() * scale).bfloat16())
    assert launched == kernels


@pytest.mark.parametrize(
    ("shape", "block", "is_called"),
    [((5, 576), (1, 128), True), ((512, 520), (-1, -1), True), ((30, 9000), (1, -1), True), ((9, 64), (-1, -1), False)],
    ids=str,
)
def test_a_graph_calls_the_operator_where_inductor_is_slower(kernel_device, launched, shape, block, is_called):
    x = torch.randn(shape, device=kernel_device)
    result, code = compile_and_run(lambda x: fp8.quantize(x, block), x)
    assert_quantized(result, by_the_contract(x, block))
    assert ("= torch.ops.inductor_fp8.quantize.default(" in code) == bool(launched) == is_called


def kernel_count(code):
    return code.count(".run(") + code.count("async_compile.cpp")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_fused_producer_is_rounded_first(device, dtype):
    x, y = torch.randn(2, 64, 256, device=device).to(dtype)
    result, code = compile_and_run(lambda x, y: fp8.quantize(x * y), x, y)
    assert_quantized(result, by_the_contract(x * y))
    assert kernel_count(code) == 1 and "torch.ops.inductor_fp8.quantize.default(" not in code


def test_dequantize_fuses_into_its_consumer(device):
    q, scale = random_fp8(64, 256, device=device), torch.rand(64, 2, device=device)
    consume = lambda q, scale: F.relu(fp8.dequantize(q, scale, (1, 128), out_dtype=torch.float32)) + 1  # noqa: E731
    result, code = compile_and_run(consume, q, scale)
    torch.testing.assert_close(result, consume(q, scale))
    assert kernel_count(code) == 1


def test_dynamic_sizes_compile_once(device):
    quantize = torch.compile(lambda x: fp8.quantize(x, (1, 32)), dynamic=True, fullgraph=True)
    for call, shape in enumerate([(5, 70), (9, 96), (3, 130)]):
        x = torch.randn(shape, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_quantized(quantize(x), by_the_contract(x, (1, 32)))


@pytest.mark.gpu
def test_past_two_to_the_31_elements(interface):
    x = torch.zeros(2**19 + 8, 4096, device="cuda", dtype=torch.bfloat16)
    x[-4:].normal_()
    q, scale = interface(fp8.quantize)(x)
    assert_quantized((q[-4:], scale[-4:]), by_the_contract(x[-4:]))
    far_apart = x[7 :: 2**19, :64]
    assert_quantized(interface(fp8.quantize)(far_apart), by_the_contract(far_apart))
    del x, far_apart
    assert_same_bits(interface(fp8.dequantize)(q, scale)[-4:], (q[-4:].float() * scale[-4:]).bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1536, 4096, 8192])
def test_a_long_row_with_a_fused_producer_gives_eager_s_bytes(width):
    def layer(heads, gain):
        return fp8.quantize(heads.transpose(1, 2).flatten(2) * gain)

    heads, gain = (torch.randn(size, device="cuda").bfloat16() for size in ((3, width // 128, 111, 128), (3, 111, 1)))
    for result, expected in zip(torch.compile(layer)(heads, gain), layer(heads, gain), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize(
    ("shape", "norm", "recipe"),
    [
        ((2, 3, 384), "layer_norm", {}),
        ((1, 2176), "rms_norm", {"dtype": E5M2, "amax_cap": 2.0}),
        ((37, 4096), "rms_norm", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dynamic", [True, False])
def test_a_norm_and_its_groups_are_one_kernel(kernel_device, shape, norm, recipe, dynamic):
    def block(x, residual, gain):
        normed = getattr(F, norm)(x + residual, shape[-1:]) * gain
        return normed, *fp8.quantize(normed, (1, 128), **recipe)

    x, residual, gain = (torch.randn(size, device=kernel_device).half() for size in (shape, shape, shape[-1:]))
    gain[5], gain[128:256], gain[-1] = torch.nan, 0, torch.inf
    torch._dynamo.mark_static(x, x.dim() - 1)
    (normed, *result), code = compile_and_run(block, x, residual, gain, dynamic=dynamic)
    assert code.count(".run(") == 1 and "spread_group_scales" in code
    assert_quantized(result, fp8.quantize(normed, (1, 128), **recipe))


def test_a_small_compiled_kernel_overlaps_the_one_before_it(kernel_device):
    x = torch.randn(16, 256, device=kernel_device)
    for function in (fp8.quantize, lambda x: fp8.bias_add(x, x[0]), lambda x: fp8.dequantize(x.to(E4M3), 2.0)):
        assert "griddepcontrol.wait" in compile_and_run(function, x)[1]
    assert "griddepcontrol" not in compile_and_run(torch.sin, x)[1]
