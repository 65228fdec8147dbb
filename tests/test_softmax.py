"""The softmax operators' results, in eager and compiled."""

import itertools
import math

import pytest
import torch
from support.oracle import assert_same_bits
from support.slices import FORCED, PAIRS, assert_within_contract, check_forward, check_gradient, forced

import inductor_fp8 as fp8
from inductor_fp8.device import Gpu
from inductor_fp8.kernels import softmax_plan

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
INF, NAN = math.inf, math.nan


def logits(*shape, dtype=BF16, device="cpu"):
    """Spread widely enough that a slice's results differ by orders of magnitude."""
    return (3 * torch.randn(shape, device=device)).to(dtype)


@pytest.mark.parametrize("dtype", [BF16, FP32, FP64], ids=str)
@pytest.mark.parametrize("path", FORCED)
def test_every_path(kernel_device, path, dtype):
    shape, config = FORCED[path]
    for is_log, (ours, stock) in enumerate(PAIRS.values()):
        with forced(config) as plan:
            x = logits(*shape, dtype=dtype, device=kernel_device).requires_grad_()
            check_gradient(check_forward(ours, stock, x, 1), x, 1, is_log)
        assert plan.call_count == 2


def special_slices(length, dtype):
    large = torch.finfo(dtype).max
    rows = torch.randn(10, length).to(dtype)
    rows[0], rows[1], rows[2], rows[3] = -INF, -INF, -large, large
    rows[1, -2:], rows[4, 0], rows[5, -1], rows[6, length // 2] = 0, INF, NAN, large
    rows[6, 0], rows[7], rows[7, 1], rows[8, 3:] = -large, -INF, NAN, -INF
    rows[9], rows[9, 0] = -90, 0  # subnormal in bf16
    return rows


@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP32, marks=pytest.mark.native)], ids=str)
@pytest.mark.parametrize("path", FORCED)
def test_special_values_on_every_path(kernel_device, path, dtype):
    (_, length, inners), config = FORCED[path]
    x = special_slices(length, dtype)[..., None].repeat(1, 1, inners)
    for ours, stock in PAIRS.values():
        with forced(config):
            result = ours(x.to(kernel_device), 1).cpu()
        assert_within_contract(result, stock(x.double(), 1), cancellation=stock is torch.log_softmax)


@pytest.mark.native
@pytest.mark.parametrize("name", PAIRS)
def test_special_values_in_a_long_slice(device, interface, name):
    (ours, stock), x = PAIRS[name], special_slices(131072, BF16)
    result = interface(ours)(x.to(device), 1).cpu()
    assert_within_contract(result, stock(x.double(), 1), cancellation=name == "log_softmax")
    assert name == "log_softmax" or (result[1, -2:].tolist() == [0.5, 0.5] and not result[1, :-2].any())


LAST_DIMS = (6, 11, 18, 33, 66, 72, 124, 132, 264, 1154, 1409, 1924, 3848, 12500)
MIDDLE_DIMS = [
    ((2, 100, 100), -1),
    ((2, 24, 2, 64), -1),
    ((2, 6, 1, 1), 1),
    ((2, 1, 3), 1),
    ((1, 64, 32, 64), 1),
    *(((2, 6, length, 3, 3), 2) for length in (8, 32, 64)),
    ((64, 3, 3), 0),
    ((4, 260, 4), -1),
    ((4, 260, 4), -2),
    ((0, 3, 3), 0),
    ((2, 0, 3), 1),
    ((), 0),
    ((), -1),
    ((1,), 0),
]


@pytest.mark.parametrize(("shape", "dim"), [*(((13, n), -1) for n in LAST_DIMS), *MIDDLE_DIMS], ids=str)
def test_shapes(request, device, shape, dim):
    is_interpreted = request.config.getoption("mode") == "interpreter"
    if is_interpreted and math.prod(shape) > 30000:
        pytest.skip("slow in the interpreter")
    for dtype in (FP16,) if is_interpreted else (FP16, BF16, FP32):
        x = logits(*shape, dtype=dtype, device=device).requires_grad_(dtype == FP16)
        y = check_forward(*PAIRS["softmax"], x, dim)
        if y.requires_grad:
            check_gradient(y, x, dim, False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "phase"),
    [
        ((300, 32768), "whole"),
        ((300, 50257), "peers"),
        ((3, 3_000_001), "split"),
        ((4, 1000, 1001), None),
        ((1, 8192, 4096), None),
        ((1, 65536, 64), "split"),
        ((1, 9001, 1201), "split"),
        ((200, 20000, 3), "peers"),
    ],
    ids=str,
)
def test_large_shapes(interface, shape, phase):
    problem = softmax_plan.Problem(*(*shape, 1)[:3], 2, 1, math.gcd(8, shape[-1]))
    assert phase in (None, softmax_plan.plan(problem, Gpu((9, 0), 132)).phase)
    x = logits(*shape, device="cuda").requires_grad_()
    y = check_forward(interface(fp8.softmax), torch.softmax, x, 1)
    check_gradient(y, x, 1, False)
    if phase == "peers":
        assert all(torch.equal(fp8.softmax(x, 1), y) for _ in range(20))


def test_small_static_columns_give_each_thread_few_values():
    def values_each(**changes):
        problem = softmax_plan.Problem(3, 50, 101, 2, 1, 1)._replace(**changes)
        return softmax_plan.plan(problem, Gpu((9, 0), 132)).steps

    assert values_each() <= 4 < min(values_each(outers=3000), values_each(is_static=False))


@pytest.mark.parametrize(("sizes", "fewest"), [((1000, 3, 3, 4, 1, 1), 100), ((1, 2700, 230, 2, 2, 2), 132)], ids=str)
def test_a_small_problem_is_spread_over_the_gpu(sizes, fewest):
    problem = softmax_plan.Problem(*sizes)
    assert softmax_plan.plan(problem, Gpu((9, 0), 132)).programs(problem.outers, problem.inners) >= fewest


@pytest.mark.parametrize("sizes", [(2500, 64, 1, 8), (4000, 512, 1, 8), (9000, 21, 1, 1), (8, 12, 20000, 8)], ids=str)
def test_a_problem_of_one_wave_gives_each_thread_fewer_values(sizes):
    def values_each(outers, length, inners, unit):
        config = softmax_plan.plan(softmax_plan.Problem(outers, length, inners, 2, 1, unit), Gpu((9, 0), 132))
        return config.outer * config.reduced * config.inner * config.steps // (32 * config.warps)

    assert 2 * values_each(*sizes) <= values_each(100 * sizes[0], *sizes[1:])


LAYOUTS = {
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "reversed": lambda x: x.permute(3, 2, 1, 0),
    "sliced": lambda x: x[1:, ::2, 1:-1, 3:],
    "expanded": lambda x: x[:, :1].expand(-1, 4, -1, -1),
}


@pytest.mark.parametrize("dim", range(-4, 0))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout, dim):
    x = LAYOUTS[layout](logits(3, 5, 6, 8, device=device)).requires_grad_()
    y = check_forward(*PAIRS["log_softmax"], x, dim)
    assert y.stride() == torch.empty_like(x).stride()
    check_gradient(y, x, dim, True)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [(BF16, FP32), (FP32, BF16), (FP16, BF16), (FP32, FP64), (FP64, FP16), (torch.int64, FP32)],
    ids=str,
)
def test_the_input_is_first_cast_to_dtype(device, interface, monkeypatch, source, dtype):
    monkeypatch.setattr(fp8.config, "takeover_everywhere", True)
    x = logits(4, 40, 3, dtype=source, device=device).requires_grad_(source.is_floating_point)
    y = interface(fp8.softmax)(x, 1, dtype)
    assert y.dtype == dtype
    assert_within_contract(y, x.to(dtype).double().softmax(1))
    if x.requires_grad:
        grad = torch.randn_like(y)
        ours, stock = (torch.autograd.grad(result, x, grad)[0] for result in (y, x.softmax(1, dtype=dtype)))
        torch.testing.assert_close(ours, stock, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("name", PAIRS)
def test_errors_are_torchs(interface, name):
    for arguments, error in (
        ((torch.ones(2, 3), 2), IndexError),
        ((torch.ones(()), -2), IndexError),
        ((torch.ones(2, 3, dtype=torch.int64), 1), NotImplementedError),
    ):
        with pytest.raises(error):
            PAIRS[name][1](*arguments)
        with pytest.raises(error):
            PAIRS[name][0](*arguments)
        with pytest.raises(
            (error, RuntimeError), match=r"Dimension out of range .* `dim`|not implemented for torch\.int64"
        ):
            interface(PAIRS[name][0])(*arguments)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, FP64], ids=str)
def test_opinfo_samples(device, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if info.name in PAIRS]
    assert len(infos) == 4
    for info in infos:
        for sample in info.sample_inputs(device, dtype):
            result, expected = (f(sample.input, *sample.args, **sample.kwargs) for f in PAIRS[info.name])
            exact = PAIRS[info.name][1](sample.input.to(expected.dtype).double(), *sample.args)
            assert result.dtype == expected.dtype
            assert_within_contract(result, exact, expected, cancellation=info.name == "log_softmax")


@pytest.mark.native
@pytest.mark.parametrize("name", PAIRS)
def test_opcheck_and_second_derivatives(device, name):
    operator = getattr(torch.ops.inductor_fp8, name).default
    x = logits(3, 5, 4, dtype=FP64, device=device).transpose(0, 2).requires_grad_()
    for arguments in ((x, 1), (x.detach().half().requires_grad_(), -1, FP32)):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(operator, (x, 1)) and torch.autograd.gradgradcheck(operator, (x, 1))


def test_export_with_dynamic_sizes(device):
    class Scores(torch.nn.Module):
        def forward(self, x):
            return fp8.log_softmax(x, 1)

    sizes = {dim: torch.export.Dim(name) for dim, name in enumerate("bcp")}
    program = torch.export.export(Scores(), (logits(2, 7, 5, device=device),), dynamic_shapes=[sizes])
    x = logits(3, 300, 9, device=device)
    assert_same_bits(program.module()(x), fp8.log_softmax(x, 1))


@pytest.mark.gpu
def test_autocast_gives_fp32_as_torch_does(interface):
    x = logits(4, 40, device="cuda")
    with torch.autocast("cuda"):
        result, expected = interface(fp8.softmax)(x, 1), x.softmax(1)
    torch.testing.assert_close(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dim"), [((2**21 + 1, 1024), 1), ((2**31 + 8,), 0), ((4, 2**29 + 8), 0)], ids=str)
def test_past_two_to_the_31_elements(interface, monkeypatch, shape, dim):
    monkeypatch.setattr(fp8.config, "takeover_everywhere", True)
    x = torch.full(shape, -INF, dtype=BF16, device="cuda")
    last = x.movedim(dim, -1)[(-1,) * (len(shape) - 1)]
    last[0], last[-1] = 1, 1
    result = interface(fp8.softmax)(x, dim).movedim(dim, -1)[(-1,) * (len(shape) - 1)]
    assert result[0] == result[-1] == 0.5 and not result[1:-1].any()


def test_every_plan_is_legal():
    gpu, phases = Gpu((9, 0), 132), set()
    sizes = (1, 2, 3, 8, 21, 25, 64, 100, 129, 1000, 1025, 8192, 20001, 32768, 128256, 1 << 24)
    for outers, length, inners, itemsize, operands in itertools.product(
        (1, 5, 1 << 14), sizes, sizes, (2, 4, 8), (1, 2)
    ):
        unit = math.gcd(8, length if inners == 1 else inners)
        problem = softmax_plan.Problem(outers, length, inners, itemsize, operands, unit)
        assert softmax_plan.plan_dynamic(problem, gpu).phase in ("either", "looped", "split")
        for config in (softmax_plan.plan(problem, gpu), softmax_plan.plan_dynamic(problem, gpu)):
            phases.add(config.phase)
            span, tile = config.reduced * config.steps, config.outer * config.reduced * config.inner
            assert tile.bit_count() == 1 and config.warps in (1, 2, 4, 8, 16, 32), (problem, config)
            assert tile * config.steps * problem.weight <= min(32768, 64 * 32 * config.warps), (problem, config)
            if config.phase == "whole":
                assert span - config.reduced < length <= span
            if config.phase == "peers":
                assert span * (config.pieces - 1) < length <= span * config.pieces and tile >= 32 * config.warps
            most = config.reduced if config.phase == "peers" else 128 * 32 * config.warps // config.inner
            assert config.pieces == 1 or (config.outer == 1 and config.pieces <= most), (problem, config)
    assert phases == {"whole", "peers", "looped", "either", "split"}
