"""The softmax template and the takeover, run for real."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.oracle import compile_and_run
from support.slices import FORCED, PAIRS, assert_within_contract, check_gradient, forced
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import inductor_fp8 as fp8
from inductor_fp8.kernels import softmax_plan


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(fp8.config, "takeover_everywhere", True)


def random(*shape, device):
    return (3 * torch.randn(shape, device=device)).bfloat16()


def calls(code):
    return code.count("softmax_slices((")


@pytest.mark.parametrize("path", FORCED)
def test_work_on_both_sides_fuses_on_every_path(kernel_device, path):
    def scores(x, mask, weight):
        return torch.softmax(x * 0.5 + mask, 1) * weight

    shape, config = FORCED[path]
    inputs = [random(*size, device=kernel_device) for size in (shape, (shape[1], 1), (shape[0], 1, shape[2]))]
    with forced(config):
        result, code = compile_and_run(scores, *inputs)
    assert_within_contract(result, scores(*(x.double() for x in inputs)))
    assert calls(code) == 1 + (config.phase == "split")
    assert code.count(".run(") == 1 + (config.pieces > 1)  # the summaries, or emptying their mailboxes


def causal(x):
    positions = torch.arange(x.shape[-1], device=x.device)
    return x.masked_fill(positions > positions[: x.shape[-2], None], -torch.inf)


PROLOGUES = {
    "causal mask": lambda x: causal(x).softmax(-1),
    "boolean mask": lambda x: x.where(x.flip(0) > -2, -1e4).log_softmax(1),
    "0-d temperature": lambda x: (x / x[0, 0, 0].abs()).softmax(0),
    "soft cap": lambda x: (4 * (x / 4).tanh()).softmax(-1),
    "padding": lambda x: F.pad(x, (1, 2)).softmax(-1),
    "view": lambda x: x[1:, :, 4:].flatten(1).softmax(1),
    "no tensor": lambda x: torch.arange(40, device=x.device).to(x.dtype).div(8).softmax(0),
    "cat": lambda x: torch.cat([x, 2 * x[:, :3]], 1).softmax(1),
    "a sink": lambda x: torch.cat([2 * x, x[0, 0, 0].expand(3, 10, 1)], -1).softmax(-1),
    "padded scalar": lambda x: (x + F.pad(x[0, :1, :1], (0, 23))).softmax(-1) + F.pad(x[1, :1, :1].abs(), (23, 0)),
    "constant": lambda x: torch.zeros_like(x).softmax(1) * x,
    "module": torch.nn.LogSoftmax(1),
    "in place": lambda x: x.copy_(x.softmax(1)),
    "used again": lambda x: (z := x.sigmoid()).softmax(1) + z,
}


@pytest.mark.parametrize("name", PROLOGUES)
def test_prologues(kernel_device, name):
    x = random(3, 10, 24, device=kernel_device)
    expected = PROLOGUES[name](x.double())
    with torch._inductor.config.patch(force_pointwise_cat=True):  # as on a GPU
        result, code = compile_and_run(PROLOGUES[name], x)
    assert_within_contract(result, expected, cancellation=1 if name in ("boolean mask", "module") else 0)
    assert calls(code) == 1 and (code.count(".run(") == 1 or name in ("in place", "used again"))


def test_a_scalar_that_only_the_prologue_uses(kernel_device):
    def masked(x, counts):
        return x.masked_fill(torch.arange(40, device=x.device) >= counts.max().item(), -torch.inf).softmax(-1)

    x, counts = random(3, 40, device=kernel_device), torch.tensor([4, 29], device=kernel_device)
    result, code = compile_and_run(masked, x, counts)
    assert_within_contract(result, masked(x.double(), counts))
    assert calls(code) == 1


@pytest.mark.parametrize("dim", [0, 1])
def test_a_size_that_depends_on_data(kernel_device, dim):
    x = random(20, 40, device=kernel_device)
    result, code = compile_and_run(lambda x: fp8.softmax(x[x[:, 0] > 0], dim), x)
    assert_within_contract(result, x[x[:, 0] > 0].double().softmax(dim))
    assert calls(code) >= 1


@pytest.mark.gpu
def test_a_size_that_an_interpolation_scaled():
    def scores(x):
        return F.interpolate(x, scale_factor=1.5).softmax(1)

    compiled = torch.compile(scores, dynamic=True, fullgraph=True)
    for shape in ((2, 5, 7, 9), (3, 5, 11, 21)):
        x = random(*shape, device="cuda")
        assert_within_contract(compiled(x), scores(x.double()))


def test_a_lookalike_is_not_taken_over(device):
    def lookalike(x):
        shifted = x - x.amax(-1, keepdim=True)
        return torch.sub(shifted, shifted.exp().sum(-1, keepdim=True).log(), alpha=2)

    x = torch.randn(3, 40, device=device)
    torch.testing.assert_close(torch.compile(lookalike)(x), lookalike(x))


def test_a_lookup_is_computed_beforehand(kernel_device):
    table, rows = random(7, 40, device=kernel_device), torch.tensor([6, 0, -1], device=kernel_device)
    result, code = compile_and_run(lambda table, rows: fp8.softmax(table[rows], 1), table, rows)
    assert_within_contract(result, table[rows].double().softmax(1))
    assert calls(code) == 1 and code.count(".run(") == 2


def test_dequantize_fuses(kernel_device):
    q, scale = fp8.quantize(random(6, 200, device=kernel_device), (1, 128))
    function = lambda q, scale: fp8.softmax(fp8.dequantize(q, scale, (1, 128), out_dtype=torch.float32), -1)  # noqa: E731
    result, code = compile_and_run(function, q, scale)
    torch.testing.assert_close(result, function(q, scale), rtol=1e-5, atol=0)
    assert calls(code) == code.count(".run(") == 1


def test_a_scale_on_huge_values_keeps_the_peak_finite(kernel_device):
    x = torch.randn(4, 64, device=kernel_device) * 1e30
    result, code = compile_and_run(lambda x: (x * 0.3).softmax(-1), x)
    assert calls(code) == 1 and torch.equal(result, F.one_hot(x.argmax(-1), 64).float())


@pytest.mark.parametrize("dim", [1, 3])
def test_channels_last(kernel_device, dim):
    x = random(2, 21, 4, 6, device=kernel_device).contiguous(memory_format=torch.channels_last)
    for function in PAIRS["softmax"]:
        result, code = compile_and_run(lambda x, function=function: function(x, dim), x)
        assert_within_contract(result, x.double().softmax(dim))
        assert calls(code) == 1 and result.stride() == function(x, dim).stride()


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize("name", PAIRS)
def test_training(kernel_device, name, is_explicit):
    function, x = PAIRS[name][not is_explicit], random(3, 40, 8, device=kernel_device).requires_grad_()
    compiled = torch.compile(lambda x: function(x, 1), fullgraph=True)
    _, sources = run_and_get_code(lambda: check_gradient(compiled(x), x, 1, name == "log_softmax"))
    assert [(calls(code), code.count(".run(")) for code in sources] == [(1, 1), (1, 1)]


def test_training_through_a_checkpoint_and_a_product(kernel_device):
    def attend(x, values):
        return (x * 0.5).softmax(-1) @ values

    x, values = (torch.randn(size, device=kernel_device, requires_grad=True) for size in ((6, 40), (40, 8)))
    compiled = torch.compile(lambda *inputs: torch.utils.checkpoint.checkpoint(attend, *inputs, use_reentrant=False))
    ours, sources = run_and_get_code(lambda: torch.autograd.grad(compiled(x, values).square().sum(), (x, values)))
    torch.testing.assert_close(ours, torch.autograd.grad(attend(x, values).square().sum(), (x, values)))
    assert [calls(code) for code in sources] == [1, 2], "the backward graph computes the softmax again"


@pytest.mark.parametrize("dim", [0, 1])
def test_dynamic_sizes_take_few_graphs(kernel_device, dim):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda x, scale: (x * scale).softmax(dim), backend=counter, dynamic=True, fullgraph=True)
    lengths = (7, 2, 64, 100, 1000, 65, 1500, 9001, 16384, *((20001, 300000) if kernel_device == "cuda" else ()))
    for index, length in enumerate(lengths):
        x = random(*(length, 3 + index % 3)[:: 1 - 2 * dim], device=kernel_device)
        assert_within_contract(compiled(x, 0.5 ** (index % 2 + 1)), (x.double() * 0.5 ** (index % 2 + 1)).softmax(dim))
    assert counter.frame_count <= 3 + (kernel_device == "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 128256), (2, 1 << 22)])
def test_cuda_graphs(shape):
    compiled = torch.compile(lambda x: x.softmax(1), mode="reduce-overhead")
    for _ in range(4):
        x = random(*shape, device="cuda")
        assert_within_contract(compiled(x), x.double().softmax(1))


@pytest.mark.gpu
def test_aot_inductor_with_dynamic_sizes(tmp_path):
    sizes = [{0: torch.export.Dim("rows"), 1: torch.export.Dim("length")}]
    program = torch.export.export(torch.nn.Softmax(1), (random(8, 4096, device="cuda"),), dynamic_shapes=sizes)
    with mock.patch.object(softmax_plan, "plan_dynamic", wraps=softmax_plan.plan_dynamic) as plan:
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    model = torch._inductor.aoti_load_package(path)
    for shape in ((3, 5), (300, 4096), (2, 70001)):
        x = random(*shape, device="cuda")
        assert_within_contract(model(x), x.double().softmax(1))
    assert plan.called, "the template was used"


def attention(q, k, v):
    return (q @ k.transpose(-2, -1)).div(8.0).softmax(-1) @ v


@pytest.mark.native
@pytest.mark.parametrize("is_training", [False, True])
def test_attention_still_becomes_sdpa(device, is_training):
    inputs = [torch.randn(2, 4, 128, 64, device=device).bfloat16().requires_grad_(is_training) for _ in range(3)]
    result, code = compile_and_run(attention, *inputs)
    torch.testing.assert_close(result, attention(*inputs), rtol=0.02, atol=0.02)
    assert "_scaled_dot_product_" in code and calls(code) == 0


@pytest.mark.native
def test_cross_entropy_is_left_as_it_is_in_training(device):
    x, labels = random(8, 3000, device=device).requires_grad_(), torch.randint(3000, (8,), device=device)
    compiled = torch.compile(F.cross_entropy, fullgraph=True)
    _, sources = run_and_get_code(lambda: compiled(x, labels).backward())
    assert len(sources) == 2 and "inductor_fp8" not in "".join(sources)
