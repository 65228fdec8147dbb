"""What Inductor emits for an H100: which kernels, what is fused into them, and what is taken over."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import offline
from support.epilogues import COMMON
from support.oracle import E4M3, E5M2, operands

import inductor_fp8 as fp8
from inductor_fp8.kernels import trust


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def with_epilogue(function, size=(4096, 3072, 768), **options):
    examples = (*operands(*size, "meta"), meta(*size[:2]))
    return offline.generate(lambda *args: function(fp8.scaled_mm(*args[:5]), args[5]), *examples, **options)


def launches(code):
    return re.findall(r"(\w+)\.run\(", code)


@pytest.mark.parametrize("name", [name for name in COMMON if name not in ("heads", "lookup")])
def test_common_epilogues_fuse_into_the_hopper_kernel(name):
    code, _ = with_epilogue(COMMON[name])
    assert len(launches(code)) == 1 and "hopper_gemm(" in code
    assert code.count("= empty_strided_cuda(") <= (2 if name == "two outputs" else 1)
    machine_code = offline.machine_code(offline.compile_kernels(code)[0])
    assert machine_code.count("WARPGROUP.DEPBAR") <= machine_code.count("QGMMA") // 4


@pytest.mark.parametrize("k", [128, 144, 256, 384])
def test_a_short_static_k_does_not_spill(k):
    code, _ = with_epilogue(COMMON["relu"], size=(4096, 8192, k))
    assert "hopper_gemm(" in code and "STL" not in offline.machine_code(offline.compile_kernels(code)[0])


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(torch.float16, E5M2), (torch.bfloat16, E4M3)])
def test_many_16_bit_rows_keep_the_tensor_cores_busy(dtype, weight_dtype):
    def layer(x, weight, scale, residual):
        return F.gelu(fp8.linear(x, weight, scale, input_block=None)) + residual

    weight = fp8.quantize(meta(4000, 1040), dtype=weight_dtype)
    code, _ = offline.generate(layer, meta(4100, 1040, dtype=dtype), *weight, meta(4100, 4000, dtype=dtype))
    assert len(launches(code)) == 1 and "hopper_gemm(" in code
    machine_code = offline.machine_code(offline.compile_kernels(code)[0])
    assert machine_code.count("WARPGROUP.DEPBAR") <= machine_code.count("HGMMA") // 8


def test_the_shares_of_a_split_are_added_up_in_the_next_kernel():
    code, _ = with_epilogue(lambda y, r: F.rms_norm(y + r, (256,)), (200, 256, 30000))
    assert "IS_SPLIT=True" in code and len(launches(code)) == 2
    assert all(kernel.metadata.launch_pdl for kernel in offline.compile_kernels(code))


@pytest.mark.parametrize(("n", "is_split"), [(4096, False), (256, True)])
def test_weights_are_prefetched_after_a_small_kernel(n, is_split):
    inputs = meta(1, 14336), meta(n, 14336, dtype=E4M3), meta(n, 1, dtype=torch.float32)
    code, _ = offline.generate(lambda x, *weights: fp8.linear(x * 2, *weights, input_block=None), *inputs)
    assert f"IS_SPLIT={is_split}" in code and "PREFETCH=" in code and "PREFETCH=0" not in code


@pytest.mark.parametrize(("function", "most_rows"), [(torch.neg, 2048), (fp8.quantize, 1024)], ids=["map", "reduction"])
def test_only_small_kernels_overlap_the_one_before(function, most_rows):
    for rows in (most_rows, most_rows + 1):
        inputs = meta(rows, 1024), *operands(16, 256, 256, "meta")
        code, _ = offline.generate(lambda x, *others: (function(x), fp8.scaled_mm(*others)), *inputs)
        assert code.count("griddepcontrol.wait") == (rows == most_rows)


def test_a_residual_is_prefetched():
    assert "prefetch_to_l2(in_" in with_epilogue(COMMON["residual"])[0]
    assert "prefetch_to_l2(in_" not in with_epilogue(COMMON["broadcasts"])[0]


UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor lgamma log log10 log1p log2
    neg reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt square tan tanh trunc isinf isnan logical_not
"""
BINARY = """
    add sub mul div pow atan2 copysign fmod hypot remainder maximum minimum eq ne lt le gt ge logical_and logical_or
    logical_xor floor_divide
"""
INTEGER = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift floor_divide remainder fmod"
GROUPS = {
    "unary": lambda y, r: [getattr(torch, name)(y) for name in UNARY.split()],
    "binary": lambda y, r: [getattr(torch, name)(y, r) for name in BINARY.split()],
    "integer": lambda y, r: [getattr(torch, name)(~y.int(), r.int()) for name in INTEGER.split()],
    "other": lambda y, r: [
        torch.div(y.int(), r.int(), rounding_mode="trunc"),
        y.double().tanh().sigmoid(),
        torch.addcmul(y, y, r),
        y.to(E4M3),
        fp8.quantize(y, scale=0.5)[0],
        *(function(y) for function in (F.mish, F.elu, F.softplus, F.hardswish, F.leaky_relu, torch.nan_to_num)),
    ],
}


@pytest.mark.parametrize("group", GROUPS)
def test_gluon_compiles_whatever_is_let_into_an_epilogue(group):
    with torch._inductor.config.patch(max_fusion_size=200):
        code, _ = with_epilogue(GROUPS[group], size=(1024, 1024, 4096))
    assert "hopper_gemm(" in code and "_tem_" in launches(code)[-1], "nothing is left to run after the GEMM"
    assert offline.compile_kernels(code)


@pytest.mark.parametrize(
    "function",
    [
        lambda y, r: torch.bucketize(y, r[0]),
        lambda y, r: torch.special.i0(y),
        lambda y, r: y.sin(),  # slower inside than after, with so short a K
        COMMON["lookup"],
    ],
)
def test_other_work_gets_its_own_kernel(function):
    code, _ = with_epilogue(function)
    assert len(launches(code)) == 2 and "hopper_gemm(" in code
    assert len(offline.compile_kernels(code)) == 2


def gated_block(rows, input_block=(1, -1), weight_block=(1, -1)):
    def block(x, residual, *weights):
        def layer(x, at, block=input_block):
            return fp8.linear(x, *weights[2 * at : 2 * at + 2], input_block=block, weight_block=weight_block)

        normed = F.rms_norm(x := x + residual, (2048,))
        return x + layer(F.silu(layer(normed, 0)) * layer(normed, 1), 2, input_block and (1, 128))

    weights = (fp8.quantize(meta(*shape), weight_block) for shape in ((8192, 2048), (8192, 2048), (2048, 8192)))
    return offline.generate(block, meta(rows, 2048), meta(rows, 2048), *(x for pair in weights for x in pair))[0]


@pytest.mark.parametrize(
    ("rows", "blocks"), [(4096, ()), (4096, ((1, 128), (128, 128))), (16, ()), (16, (None,))], ids=str
)
def test_a_gated_block_is_a_norm_and_two_gemms(rows, blocks):
    code = gated_block(rows, *blocks)
    assert code.count("_gemm(") == 2 and launches(code)[-3].count("_tem_") == 0
    assert len(launches(code)) == 3
    assert code.count("griddepcontrol.wait") == (rows == 16)
    for kernel in offline.compile_kernels(code)[-2:]:
        assert kernel.metadata.shared <= 232448 and offline.machine_code(kernel).count("STL") < 16
    if rows > 64:  # whose operands come by TMA, so that this copy is the group scales'
        assert "LDGSTS.E.BYPASS.128" in offline.machine_code(kernel)


def test_an_mlp_block_is_two_quantizers_and_two_gemms():
    def block(x, norm, up, up_scale, down, down_scale):
        return x + fp8.linear(F.gelu(fp8.linear(F.rms_norm(x, (1024,), norm), up, up_scale)), down, down_scale)

    weights = (operands(1, *shape, "meta")[1::2] for shape in ((4096, 1024), (1024, 4096)))
    code, _ = offline.generate(block, meta(4, 1024, 1024), meta(1024), *(x for pair in weights for x in pair))
    assert ["_tem_" in name for name in launches(code)] == [False, True, False, True]
    with_gelu = ["ex2.approx" in kernel.asm["ptx"] for kernel in offline.compile_kernels(code)]
    assert with_gelu == [False, True, False, False]


@pytest.mark.parametrize(("rows", "kernel", "variants"), [(16, "few_rows", 3), (4096, "hopper", 2)])
def test_dynamic_rows_choose_tiles_inside_one_kernel(rows, kernel, variants):
    code, guards = with_epilogue(COMMON["residual"], (rows, 4096, 4096), dynamic_rows=(0, 2, 5))
    assert len(launches(code)) == 1 and code.count(f"{kernel}_gemm(") == variants
    (symbol,) = set().union(*(guard.free_symbols for guard in guards))
    served = [m for m in (2, 64, 65, 8192) if all(guard.subs(symbol, m) for guard in guards)]
    assert served == ([2, 64] if rows == 16 else [65, 8192])
    assert offline.compile_kernels(code)[0].metadata.shared <= 232448


def test_descriptors_can_be_made_on_the_device():
    with torch._inductor.config.patch(benchmark_kernel=True):
        code, _ = with_epilogue(COMMON["relu"])
    assert "describe_on_host" not in code
    assert "tensormap.replace" in offline.compile_kernels(code)[0].asm["ptx"]


def test_a_large_awkward_product_is_padded_for_the_tuned_kernel():
    assert "hopper_gemm(" in with_epilogue(COMMON["relu"], (4096, 3072, 1000))[0]


def test_a_long_row_is_read_once_to_be_quantized():
    code, _ = offline.generate(fp8.quantize, meta(8192, 4096))
    assert code.count("tl.load(in_ptr0") == 1 and "for r0_offset" not in code
    assert "for r0_offset" in offline.generate(lambda x: x / x.amax(1, True), meta(8192, 4096))[0], "others are stock's"


@pytest.mark.parametrize("options", [{}, {"triton.use_block_ptr": True}, {"triton.multi_kernel": 1}], ids=str)
def test_long_rows_are_quantized_after_any_producer(options):
    def layer(table, ids, gain, heads):
        normed = F.rms_norm(F.embedding(ids, table), (2048,))
        return fp8.quantize(normed), fp8.quantize(heads.transpose(1, 2).flatten(2) * gain)

    examples = meta(99, 2048), meta(2, 64, dtype=torch.int64), meta(2, 32, 1), meta(2, 16, 32, 128)
    with torch._inductor.config.patch(options):
        kernels = offline.compile_kernels(offline.generate(layer, *examples)[0])
    assert kernels[-1].metadata.num_warps == 2


def test_other_gpus(capability):
    capability((8, 9))
    code, _ = offline.generate(fp8.quantize, meta(64, 256))
    assert "cvt.rn.satfinite.e4m3x2.f32" in offline.compile_kernels(code)[0].asm["ptx"]
    code, _ = with_epilogue(COMMON["gelu"])
    assert "portable_gemm(" in code and len(offline.compile_kernels(code)) == 1
    capability((8, 0))
    assert "torch.ops.inductor_fp8.scaled_mm.default(" in with_epilogue(COMMON["gelu"])[0]


def test_a_gpu_without_fp8_calls_the_eager_operators(capability):
    def layer(x, weight, scale):
        return fp8.dequantize(*fp8.quantize(fp8.linear(x, weight, scale)))

    capability((8, 0))
    code, _ = offline.generate(layer, meta(64, 256), *operands(1, 128, 256, "meta")[1::2])
    assert all(f"= torch.ops.inductor_fp8.{name}.default(" in code for name in ("linear", "quantize", "dequantize"))


def stock_code(size, per_tensor=False, fast=False):
    def stock(a, b, scale_a, scale_b, bias):
        scales = (scale_a[0], scale_b[0]) if per_tensor else (scale_a, scale_b.T)
        return F.gelu(torch._scaled_mm(a, b.T, *scales, bias, out_dtype=torch.bfloat16, use_fast_accum=fast))

    return offline.generate(stock, *operands(*size, "meta"))[0]


@pytest.mark.parametrize(
    ("size", "per_tensor", "fast", "is_ours"),
    [
        ((4096, 4096, 4096), False, False, True),
        ((1300, 1024, 4096), False, False, False),
        ((2177, 256, 8192), False, False, False),
        ((4096, 4096, 4096), False, True, False),
        ((4096, 4096, 768), False, True, True),
        ((16, 4096, 4096), False, True, True),
        ((16, 4096, 4096), True, False, True),
        ((1200, 4096, 4096), True, False, False),
    ],
)
def test_takeover_follows_the_timings(size, per_tensor, fast, is_ours):
    code = stock_code(size, per_tensor, fast)
    assert ("_gemm(" in code, "extern_kernels._scaled_mm" in code) == (is_ours, not is_ours)
    assert len(launches(code)) == 1


def test_takeover_is_off_when_switched_off_or_on_other_gpus_unless_asked_for(monkeypatch, capability):
    with monkeypatch.context() as patch:
        patch.setattr(fp8.config, "takeover", False)
        assert "inductor_fp8" not in stock_code((4096, 4096, 4096))
    capability((8, 9))
    assert "inductor_fp8" not in stock_code((4096, 4096, 4096))
    monkeypatch.setattr(fp8.config, "takeover_everywhere", True)
    assert "portable_gemm(" in stock_code((4096, 4096, 4096))


def test_takeover_without_a_bias_and_of_bytes_seen_as_fp8():
    def stock(a, b, scale_a, scale_b):
        return torch._scaled_mm(a, b.view(E4M3).T, scale_a, scale_b.T, out_dtype=torch.bfloat16)

    for rows in (16, 4096):
        a, b, *scales, _ = operands(rows, 4096, 4096, "meta")
        code, _ = offline.generate(stock, a, b.view(torch.uint8), *scales)
        assert "_gemm(" in code and len(offline.compile_kernels(code)) == 1


@pytest.mark.parametrize(("shape", "width"), [((4096, 264 * 4), 1000), ((264 * 9000,), 256 * 9000 - 3)])
def test_unpacking_fuses_and_moves_whole_vectors(shape, width):
    consume = lambda packed, bias: (fp8.unpack_padded(packed, output_last_dim=width) + bias).relu().bfloat16()  # noqa: E731
    code, _ = offline.generate(consume, meta(*shape, dtype=torch.uint8), meta(width))
    *sums, kernel = offline.compile_kernels(code)
    assert len(sums) == (len(shape) == 1) and "torch.float32)" not in code.split("def call(")[1]
    assert all(instruction in offline.machine_code(kernel) for instruction in ("LDG.E.64", "STG.E.128"))


@pytest.mark.parametrize("before", [1, 4])
def test_scales_inside_a_concatenation_are_copied_as_its_offset_allows(before):
    def multiply(x, left, right, weight, weight_scale):
        q, scale = fp8.quantize(x, (1, 128))
        joined = torch.cat([left, scale, right], 1)
        return joined, fp8.scaled_mm(q, weight, scale, weight_scale, block_a=(1, 128), block_b=(128, 128))

    sides = (meta(4096, width, dtype=torch.float32) for width in (before, 8 - before))
    weight = meta(2048, 1024, dtype=E4M3), meta(16, 8, dtype=torch.float32)
    code, _ = offline.generate(multiply, meta(4096, 1024), *sides, *weight)
    assert f"(4096, 8), (16, 1), {before})  # alias" in code
    (gemm,) = (x for x in map(offline.machine_code, offline.compile_kernels(code)) if "QGMMA" in x)
    has_own_copy = "('group', 8, 1, 1, (SCALE_A,)" in code  # newer versions of Inductor store the scales twice
    assert ("LDGSTS.E.BYPASS.128" in gemm) == (before == 4 or has_own_copy)


@pytest.mark.parametrize("before", [3, 16])
def test_packed_rows_inside_a_concatenation_are_loaded_as_its_offset_allows(before):
    def unpack(codes, left, right):
        packed = codes.amax(0)
        return torch.cat([left, packed, right], 1), fp8.unpack_rowwise(packed)

    sides = (meta(4096, width, dtype=torch.uint8) for width in (before, 24 - before))
    code, _ = offline.generate(unpack, meta(16, 4096, 264, dtype=torch.uint8), *sides)
    assert f"(4096, 264), (288, 1), {before})  # alias" in code
    (kernel,) = (x for x in offline.compile_kernels(code) if "_tem_" in x.name)
    assert (set(re.findall(r"LDG\S+", offline.machine_code(kernel))) == {"LDG.E.U8"}) == (before == 3)


def test_untrusted_kernels_give_way(monkeypatch):
    monkeypatch.setattr(trust, "tuned_kernels_work", lambda device: False)
    assert "portable_gemm(" in with_epilogue(COMMON["relu"])[0]
    assert "inductor_fp8" not in stock_code((4096, 4096, 4096))
