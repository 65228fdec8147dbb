import pytest
import torch
import torch.nn.functional as F
from support import recorded
from support.batches import make_batch, offsets_of

import inductor_fp8 as fp8
from inductor_fp8.device import gpu_of
from inductor_fp8.formats import INTEGER_DTYPES
from inductor_fp8.kernels import reorder_plan
from inductor_fp8.kernels.reorder_plan import Short
from inductor_fp8.ops.library import forget_prepared_calls

OPERATORS = {
    "lengths": fp8.reorder_batched_ad_lengths,
    "indices": fp8.reorder_batched_ad_indices,
    "seqemb": fp8.reorder_batched_sequence_embeddings,
    "catindices": fp8.cat_reorder_batched_ad_indices,
}


def assert_same_bytes(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    bits = INTEGER_DTYPES[result.itemsize]
    assert torch.equal(result.view(bits).cpu(), expected.view(bits).cpu())


@pytest.mark.parametrize("name", recorded.names(*OPERATORS))
def test_recorded(device, interface, name):
    arguments = recorded.load(name, device)
    expected = arguments.pop("out")
    if "split_sizes" in arguments:
        arguments["cat_ad_indices"] = list(arguments["cat_ad_indices"].split(arguments.pop("split_sizes").tolist()))
    assert_same_bytes(interface(OPERATORS[name.split("_")[0]])(**arguments), expected)


def random_bytes(dtype, *shape):
    bits = torch.randint(
        0, 2 if dtype == torch.bool else 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8
    )
    return bits.view(dtype) if bits.numel() else torch.empty(shape, dtype=dtype)


BATCHES = {
    "awkward lengths": ([2, 3, 1], 3, [1, 129, 3, 257]),
    "requests with no ads": ([0, 4, 0, 0, 2, 0], 2, [0, 5]),
    "fewer ads than requests": ([1, 0, 0, 1, 0], 4, [0, 1, 2]),
    "one long list": ([3] * 40, 5, [0, 1, 2] * 40 + [9000]),
    "many segments": ([1, 2] * 30, 50, [0, 1, 3]),
    "middling segments": ([9, 2, 14, 7], 5, [0, 30, 171]),
    "long segments": ([40, 9], 2, [300, 400]),
    "nothing": ([2, 1], 2, [0]),
}


@pytest.fixture(params=[None, Short(lanes=4, longest=256)], ids=["searched", "short"])
def each_path(request, monkeypatch, launched):
    """Makes the kernel search for every segment, or only for long ones, and checks that it did."""
    asked = []
    monkeypatch.setattr(reorder_plan, "plan_short", lambda *sizes: asked.append(sizes) or request.param)
    forget_prepared_calls()
    yield
    forget_prepared_calls()
    if "kernel_device" in request.fixturenames or gpu_of(torch.device(request.node.callspec.params["device"])):
        assert asked and "reorder_segments" in launched


def test_only_short_segments_skip_the_search():
    assert reorder_plan.plan_short(20_000, 1000).longest >= 80
    assert reorder_plan.plan_short(20_000, 2) is None
    assert reorder_plan.plan_short(20_000_000, 100_000) is None
    assert reorder_plan.plan_short(400_000, 80_000) is None
    assert reorder_plan.plan_short(18_000_000, 100_000, True).lanes == 16
    assert reorder_plan.plan_short(400_000, 30_000, True) == reorder_plan.plan_short(400_000, 30_000)


@pytest.mark.gpu
def test_a_large_skewed_broadcast_searches_only_for_its_long_segments(monkeypatch):
    plans, plan_short = [], reorder_plan.plan_short
    monkeypatch.setattr(reorder_plan, "plan_short", lambda *sizes: plans.append(plan_short(*sizes)) or plans[-1])
    source, target, batch, count, rows = make_batch([31, 0, 50, 7] * 40, 50, [0, 3, 17] * 60 + [901], True)
    values = random_bytes(torch.int64, count)
    on_device = [x.cuda() for x in (source, values, target, batch)]
    assert_same_bytes(fp8.reorder_batched_ad_indices(*on_device, int(batch[-1]), True, len(rows)), values[rows])
    assert len(rows) > 3 << 19 and plans[0].run > 0


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("name", BATCHES)
def test_segments(device, monkeypatch, each_path, name, broadcast):
    if name in ("many segments", "one long list"):  # as in a large batch
        monkeypatch.setattr(reorder_plan, "plan_numbers", lambda *sizes: 31)
    source, target, batch, count, rows = make_batch(*BATCHES[name], broadcast, torch.int64)
    values, ads = random_bytes(torch.bfloat16, count), int(batch[-1])
    on_device = [x.to(device) for x in (source, values, target, batch)]
    assert_same_bytes(fp8.reorder_batched_ad_indices(*on_device, ads, broadcast, len(rows)), values[rows])
    assert_same_bytes(fp8.reorder_batched_ad_lengths(on_device[0].diff(), on_device[3], ads, broadcast), target.diff())


@pytest.mark.parametrize("lanes", [2, 16])
def test_searching_programs_may_be_dealt_among_the_others(kernel_device, monkeypatch, launched, lanes):
    monkeypatch.setattr(reorder_plan, "plan_short", lambda *sizes: Short(lanes, 128, 512))
    monkeypatch.setattr(reorder_plan, "_MANY_PROGRAMS", 0)
    calls, plan_call = [], reorder_plan.plan_call
    monkeypatch.setattr(reorder_plan, "plan_call", lambda *args: calls.append(plan_call(*args)) or calls[-1])
    forget_prepared_calls()
    source, target, batch, count, rows = make_batch([7, 0, 11] * 20, 5, [0, 1, 3, 5, 11] * 12 + [400], True)
    values = random_bytes(torch.int64, count)
    on_device = [x.to(kernel_device) for x in (source, values, target, batch)]
    assert_same_bytes(fp8.reorder_batched_ad_indices(*on_device, int(batch[-1]), True, len(rows)), values[rows])
    assert launched == ["reorder_segments"]
    assert calls[0].arguments[-1] is True, "MINGLES"


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.float8_e4m3fn, torch.float16, torch.float32, torch.int64, torch.complex64]
)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, :5], lambda x: x[:, 1::2], lambda x: x[:, 3]])
def test_any_dtype_and_strides(device, each_path, dtype, view):
    source, target, batch, count, rows = make_batch([2, 3], 3, [0, 2, 7])
    values = random_bytes(dtype, count, 8)
    spaced = [x.to(device).repeat_interleave(2)[::2] for x in (source, target, batch)]
    operator = OPERATORS["seqemb" if view(values).dim() == 2 else "indices"]
    expected = view(values.view(torch.uint8)[rows].view(dtype))
    assert_same_bytes(operator(spaced[0], view(values.to(device)), *spaced[1:], 5), expected)


def batch_in_parts(ads, broadcast, dtype, device):
    """The arguments of cat_reorder, with parts that lie apart and in no order, and its result."""
    source, target, batch, count, rows = make_batch(ads, 3, [0, 1, 9, 40], broadcast)
    values = random_bytes(dtype, count)
    parts = values.split(source[3 * (torch.arange(len(batch)) if broadcast else batch)].diff().tolist())
    parts = [part.to(device, copy=True) for part in parts[::-1]][::-1]
    return (source.to(device), parts, target.to(device), batch.to(device), sum(ads), broadcast, len(rows)), values[rows]


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int64])
@pytest.mark.parametrize("ads", [[0, 2, 0, 3], [1, 2] * 40], ids=["few", "many"])
def test_parts_are_read_in_place(kernel_device, monkeypatch, each_path, ads, broadcast, dtype):
    arguments, expected = batch_in_parts(ads, broadcast, dtype, kernel_device)
    monkeypatch.delattr(torch, "cat")
    assert_same_bytes(fp8.cat_reorder_batched_ad_indices(*arguments), expected)


def test_strided_parts(device):
    (source, parts, *rest), expected = batch_in_parts([2, 3], False, torch.int32, device)
    spaced = [part.repeat_interleave(2)[::2] for part in parts]
    assert_same_bytes(fp8.cat_reorder_batched_ad_indices(source, spaced, *rest), expected)


@pytest.mark.gpu
def test_parts_in_a_cuda_graph():
    arguments, expected = batch_in_parts([2, 3], False, torch.int32, "cuda")
    fp8.cat_reorder_batched_ad_indices(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fp8.cat_reorder_batched_ad_indices(*arguments)
    fp8.cat_reorder_batched_ad_indices(*batch_in_parts([4, 1], False, torch.int32, "cuda")[0])
    for part in arguments[1]:
        part.bitwise_not_()
    graph.replay()
    assert_same_bytes(result, ~expected)


def test_no_ads(device, interface):
    zero, nothing = torch.zeros(1, dtype=torch.int32, device=device), torch.zeros(0, device=device)
    assert interface(fp8.reorder_batched_ad_lengths)(nothing, zero.repeat(3), 0).shape == (0,)
    assert interface(fp8.reorder_batched_ad_indices)(zero, nothing, zero, zero.repeat(3), 0).shape == (0,)


def test_rows_past_the_last_offset_are_zeros(device, each_path):
    source, target, batch, count, rows = make_batch([2, 3], 3, [1, 2], broadcast=True)
    values = torch.arange(1, count + 1)
    result = fp8.reorder_batched_ad_indices(
        *(x.to(device) for x in (source, values, target, batch)), 5, True, len(rows) + 700
    )
    assert torch.equal(result.cpu(), F.pad(values[rows], (0, 700)))


def test_dynamic_sizes_share_a_graph(device):
    @torch.compile(dynamic=True, fullgraph=True)
    def rebatch(source, values, batch, ads):
        target = F.pad(fp8.reorder_batched_ad_lengths(source.diff(), batch, ads).cumsum(0), (1, 0))
        return fp8.reorder_batched_ad_indices(source, values, target, batch, ads)

    for call, ads in enumerate([[2, 3], [4, 1, 6, 2]]):
        source, _, batch, count, rows = make_batch(ads, 4 + call, [2, 5], dtype=torch.int64)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            result = rebatch(source.to(device), torch.arange(count, device=device), batch.to(device), sum(ads))
        assert torch.equal(result.cpu(), rows)


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    source, batch = offsets_of([2**31, 3, 5, 7], torch.int64).cuda(), offsets_of([1, 1]).cuda()
    values = torch.zeros(2**31 + 15, dtype=torch.uint8, device="cuda")
    values[-15:] = torch.arange(1, 16)
    result = fp8.reorder_batched_ad_indices(source, values, offsets_of([2**31, 5, 3, 7], torch.int64).cuda(), batch, 2)
    assert result[-15:].tolist() == [4, 5, 6, 7, 8, 1, 2, 3, *range(9, 16)] and not result[:-15].any()
