"""Products fused with what is around them. The operands are whole numbers, so that eager mode's bits are the oracle."""

import pytest
import torch
import torch.nn.functional as F
from support.oracle import E5M2, assert_same_bits, compile_and_run, relative_error, whole_numbers

import inductor_fp8 as fp8
from inductor_fp8 import notes
from inductor_fp8.kernels import gemm_plan

ROW, GROUP, BLOCK = (1, -1), (1, 128), (128, 128)
SIZES = [
    pytest.param("few_rows", (6, 200, 272), id="few_rows"),
    pytest.param("portable", (6, 200, 140), id="portable"),
    pytest.param("hopper", (2300, 3600, 656), marks=pytest.mark.native, id="hopper"),
]
kernels = pytest.mark.parametrize(("kernel", "size"), SIZES)


class Layers:
    """Products of one quantized input with weights of the given widths."""

    def __init__(self, m, widths, k, device, blocks=(ROW, ROW)):
        self.blocks = blocks
        self.x, self.scale, _ = whole_numbers(m, k, blocks[0], device)
        self.weights = [whole_numbers(n, k, blocks[1], device)[:2] for n in widths]
        self.biases = [torch.randint(-9, 9, (n,), device=device).bfloat16() for n in widths]

    def __call__(self, number):
        (weight, scale), (block_a, block_b) = self.weights[number], self.blocks
        return fp8.scaled_mm(self.x, weight, self.scale, scale, self.biases[number], block_a=block_a, block_b=block_b)


def check(function, *args, launches, kernel="few_rows", **options):
    results, code = compile_and_run(function, *args, **options)
    for result, expected in zip(results, function(*args), strict=True):
        assert_same_bits(result.float() + 0.0, expected.float() + 0.0)
        assert result.dtype == expected.dtype and result.stride() == expected.stride()
    assert launches in (None, code.count(".run(")) and f"{kernel}_gemm(" in code
    return code


@kernels
@pytest.mark.parametrize("blocks", [(ROW, ROW), (GROUP, BLOCK)], ids=["rows", "blocks"])
def test_a_gate_and_its_quantizer_are_one_kernel(kernel_device, kernel, size, blocks):
    layers = Layers(size[0], [size[1]] * 2, size[2], kernel_device, blocks)
    check(lambda: fp8.quantize(layers(0).relu() * layers(1), GROUP), launches=1, kernel=kernel)


@kernels
def test_a_gate_takes_a_later_epilogue(kernel_device, kernel, size):
    layers = Layers(size[0], [size[1]] * 2, size[2], kernel_device)
    check(lambda: [(layers(1).relu() * layers(0)).relu()], launches=1, kernel=kernel)


@kernels
@pytest.mark.parametrize("recipe", [{}, {"dtype": E5M2, "amax_cap": 9.0}], ids=["default", "capped"])
def test_an_activation_and_its_quantizer_are_one_kernel(kernel_device, kernel, size, recipe):
    layers, other = Layers(size[0], size[1:2], size[2], kernel_device), torch.randn(2, 1, size[1]).to(kernel_device)
    other[0, 0, 3], other[1, 0, 150] = torch.nan, torch.inf

    def chain(other):
        return fp8.quantize(layers(0).view(2, -1, size[1]).relu() + other, GROUP, **recipe)

    check(chain, other.bfloat16(), launches=1, kernel=kernel)


@kernels
@pytest.mark.parametrize("blocks", [(ROW, ROW), (GROUP, BLOCK)], ids=["rows", "blocks"])
def test_layers_that_share_an_input_share_a_launch(kernel_device, monkeypatch, kernel, size, blocks):
    monkeypatch.setattr(gemm_plan, "cost", lambda *args: 1)
    layers = Layers(size[0], (size[1], 136, 264), size[2], kernel_device, blocks)
    code = check(lambda: [layers(number).flip(0) for number in (2, 0, 1)], launches=None, kernel=kernel)
    assert code.count("_gemm(") == 1


def test_annotations_do_not_cut_a_chain(kernel_device):
    layers = Layers(6, (128,), 272, kernel_device)

    def annotated():
        product = layers(0)
        with torch.fx.traceback.annotate({"as exporting adds": True}):
            return fp8.quantize(product.relu(), GROUP)

    check(annotated, launches=1)


def test_a_subgraph_gets_dense_results(kernel_device):
    layers, flag = Layers(6, (128, 128), 272, kernel_device), torch.tensor(True, device=kernel_device)
    check(
        lambda flag: [torch.cond(flag, lambda q, k: q + k, lambda q, k: q - k, (layers(0), layers(1)))],
        flag,
        launches=None,
    )


def test_a_slice_whose_size_depends_on_data(kernel_device):
    layer, x = fp8.Linear(128, 32, device=kernel_device), torch.randn(4, 3, 128, device=kernel_device)
    chosen = torch.tensor([True, False, True, True], device=kernel_device)
    with torch.no_grad():
        result = torch.compile(lambda x: layer(x[chosen].transpose(0, 1)), fullgraph=True)(x)
    torch.testing.assert_close(result, layer(x[chosen].transpose(0, 1)))


def test_a_value_that_is_needed_elsewhere_is_kept(kernel_device):
    layers = Layers(6, (200, 200), 272, kernel_device)

    def both():
        gate, up = layers(0), layers(1)
        return gate, *fp8.quantize(gate.relu() * up, GROUP)

    assert check(both, launches=2).count("few_rows_gemm(") == 2


def test_groups_that_span_rows_of_the_product_are_not_fused(kernel_device):
    layers = Layers(8, (192,), 272, kernel_device)
    check(lambda: fp8.quantize(layers(0).relu().view(4, 384), GROUP), launches=2)


def test_a_weight_that_is_written_between_two_uses_is_read_twice(kernel_device):
    layers = Layers(6, (128, 128), 272, kernel_device)

    def twice(bias):
        (weight, scale), _ = layers.weights
        before = fp8.scaled_mm(layers.x, weight, layers.scale, scale, bias)
        bias += 1
        return before * fp8.scaled_mm(layers.x, weight, layers.scale, scale, bias)

    assert_same_bits(torch.compile(twice)(layers.biases[0].clone()), twice(layers.biases[0].clone()))


def test_dynamic_rows(kernel_device):
    weights = [x for _ in range(2) for x in whole_numbers(256, 272, ROW, kernel_device)[:2]]

    def gated(q, scale):
        gate, up = (fp8.scaled_mm(q, weights[at], scale, weights[at + 1]) for at in (0, 2))
        return fp8.quantize(gate.relu() * up, GROUP)

    compiled = torch.compile(gated, fullgraph=True, options={"fx_graph_cache": False})
    for rows in (3, 20, 40) + (300, 2100) * (kernel_device == "cuda"):
        q, scale, _ = whole_numbers(rows, 272, ROW, kernel_device)
        with notes.collect() as collected:
            results = compiled(q, scale)
        assert rows > 20 or [(len(note.layers), note.fused[-1]) for note in collected] == [(2, "quantize")]
        for result, expected in zip(results, gated(q, scale), strict=True):
            assert_same_bits(result.float() + 0.0, expected.float() + 0.0)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(256)
        self.gate, self.up, self.down = (torch.nn.Linear(*size) for size in ((256, 384), (256, 384), (384, 256)))

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


@torch.no_grad()
def test_a_converted_block_is_three_kernels_that_compute_what_eager_does(kernel_device):
    block, x = fp8.convert(Block().to(kernel_device)).half(), torch.randn(2, 3, 256, device=kernel_device).half()
    result, code = compile_and_run(block, x)
    assert code.count(".run(") == 3 and "quantize_groups(" in code
    assert relative_error(result - x, block(x) - x) < 0.02  # eager's extra roundings flip some of FP8's


@torch.no_grad()
def test_few_rows_need_no_launch_to_quantize(kernel_device):
    layer, x = fp8.Linear(256, 512, device=kernel_device).bfloat16(), torch.randn(2, 256, device=kernel_device)
    assert "'own row'" in check(lambda x: [layer(x)], x.bfloat16(), launches=1)


def test_gradients_pass_through_a_fused_block(kernel_device):
    block, x = fp8.convert(Block().to(kernel_device)), torch.randn(4, 256, device=kernel_device, requires_grad=True)
    result, code = compile_and_run(block, x)
    ours, expected = (torch.autograd.grad(y.square().sum(), x)[0] for y in (result, block(x)))
    assert "_gemm(" in code and relative_error(ours, expected) < 2e-3


DEQUANTIZED = {
    "as users write it": lambda x, w, scale, bias: x @ (w.to(x.dtype) * scale.to(x.dtype)).T,
    "as torchao does": lambda x, w, scale, bias: F.linear(x, (w.float() * scale).to(x.dtype), bias),
    "transposed first": lambda x, w, scale, bias: x @ (scale.T * w.T.float()).to(x.dtype),
    "scaled afterwards": lambda x, w, scale, bias: F.linear(x, w.to(x.dtype)) * scale.flatten(),
    "by our operator": lambda x, w, scale, bias: F.linear(x, fp8.dequantize(w, scale, out_dtype=x.dtype), bias),
}


@pytest.mark.parametrize("form", DEQUANTIZED)
def test_dequantize_and_matmul_is_taken_over(kernel_device, form):
    weight, scale, _ = whole_numbers(144, 272, ROW, kernel_device)
    x, bias = (torch.randint(-4, 5, shape, device=kernel_device).half() for shape in ((2, 3, 272), (144,)))
    scale = scale.half() if form == "as users write it" else scale
    check(
        lambda *args: [DEQUANTIZED[form](*args)], x, weight, scale, bias, launches=1, options={"force_shape_pad": True}
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "is_ours"), [(500, True), (600, False)])
def test_dequantize_and_matmul_with_many_rows_is_left_to_torch(rows, is_ours):
    weight, scale, exact = whole_numbers(2000, 272, ROW, "cuda")
    x = torch.randint(-4, 5, (rows, 272), device="cuda").half()
    result, code = compile_and_run(lambda x: x @ (weight.float() * scale).half().T, x)
    assert torch.equal(result, (x.to(exact.dtype) @ exact.T).half()) and ("_gemm(" in code) == is_ours


def test_scales_along_k_are_not_taken_over(kernel_device):
    weight, x = whole_numbers(64, 64, ROW, kernel_device)[0], torch.ones(3, 64, device=kernel_device).half()
    scale = torch.arange(64, device=kernel_device).half()
    result, code = compile_and_run(lambda x: x @ (weight.half() * scale).T, x)
    assert "_gemm(" not in code and torch.equal(result, x @ (weight.half() * scale).T)


@torch.no_grad()
def test_torchaos_weight_only_layer_is_taken_over(kernel_device):
    torchao = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(272, 144)).to(kernel_device, torch.float16)
    torchao.quantize_(model, torchao.Float8WeightOnlyConfig(set_inductor_config=False))
    result, code = compile_and_run(model, x := torch.randn(3, 272, device=kernel_device).half())
    assert relative_error(result, model(x)) < 1e-3 and "few_rows_gemm(" in code
