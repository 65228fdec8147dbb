import functools

import pytest
import torch
from support import recorded
from support.oracle import assert_same_bits, compile_and_run

import inductor_fp8 as fp8
from inductor_fp8.ops import pack, unpack
from inductor_fp8.packed_format import buckets_for_unpacking, hfp8


@pytest.mark.parametrize("name", recorded.names("hfp8"))
def test_recorded_codes(name):
    case, format = recorded.load(name), hfp8("fwd" in name)
    if "decode" in name:
        assert_same_bits(unpack.decode(case["codes"], format), case["out"])
    else:
        numbers = ~case["x"].isnan()
        assert torch.equal(pack.encode(case["x"], format)[numbers], case["out"][numbers])


@pytest.mark.parametrize("name", recorded.names("rowwise"))
def test_recorded_rowwise(device, interface, name):
    case, forward = recorded.load(name, device), "fwd" in name
    assert torch.equal(interface(fp8.pack_rowwise)(case["x"], forward), case["packed"])
    assert_same_bits(interface(fp8.unpack_rowwise)(case["packed"], forward), case["y"])


@pytest.mark.parametrize("name", recorded.names("padded", "concat"))
def test_recorded_padded(device, interface, name):
    case, options = recorded.load(name, device), ("fwd" in name, int(name.split("_rd")[1]))
    pieces = case["x"].split(case["lengths"].tolist(), -1) if "lengths" in case else [case["x"]]
    packed = interface(lambda *pieces: torch.cat([fp8.pack_padded(x, *options) for x in pieces], -1))(*pieces)
    assert torch.equal(packed, case["packed"])
    for width in (None, case["x"].shape[-1]):
        assert_same_bits(interface(fp8.unpack_padded)(packed, *options, output_last_dim=width), case["y"])


def pack_with(row_dim, x, forward=True):
    return fp8.pack_rowwise(x, forward) if row_dim is None else fp8.pack_padded(x, forward, row_dim)


def unpack_with(row_dim, packed, width, forward=True, dtype=torch.float32):
    if row_dim is None:
        return fp8.unpack_rowwise(packed, forward, out_dtype=dtype)
    return fp8.unpack_padded(packed, forward, row_dim, output_last_dim=width, out_dtype=dtype)


def by_reference(row_dim, packed, width, forward=True, dtype=torch.float32):
    return unpack.reference(packed.cpu(), hfp8(forward), buckets_for_unpacking(packed.shape[-1], row_dim, width), dtype)


def spread_values(*shape):
    """Each row has its own size, from where FBGEMM's floor under amax shows to where multipliers underflow."""
    return torch.randn(shape) * 10 ** torch.empty(*shape[:-1], 1).uniform_(-24, 37)


SIZES = [
    ((25, 38), None, torch.float32),
    ((3, 7, 256), None, torch.bfloat16),
    ((2, 16385), None, torch.bfloat16),  # shared by several programs
    ((40, 100), 4, torch.float32),
    ((1, 1, 2001), 4, torch.bfloat16),  # more buckets than one scan covers
    ((5, 1000), 100, torch.float16),
    ((3, 512), 256, torch.float16),
    ((2, 20003), 20000, torch.float32),
]


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize(("shape", "row_dim", "dtype"), SIZES, ids=str)
def test_kernels_match_the_reference(kernel_device, interface, shape, row_dim, dtype, forward):
    x = (torch.randn(shape) if dtype == torch.float16 else spread_values(*shape)).to(dtype)
    packed = pack_with(row_dim, x.to(kernel_device), forward)
    assert torch.equal(packed.cpu(), pack.reference(x, forward, row_dim))
    result = interface(unpack_with)(row_dim, packed, shape[-1], forward, dtype)
    assert_same_bits(result, by_reference(row_dim, packed, shape[-1], forward, dtype))


def test_a_bucket_with_too_many_pieces_takes_two_launches(kernel_device, monkeypatch):
    from inductor_fp8.kernels import packed_plan

    monkeypatch.setattr(packed_plan, "MOST_PIECES", 2)
    x = torch.randn(2, 40003)
    assert torch.equal(fp8.pack_rowwise(x.to(kernel_device)).cpu(), pack.reference(x, True, None))


@pytest.mark.parametrize("forward", [True, False])
def test_every_code_decodes(device, forward):
    multipliers = torch.cat([torch.rand(20) * 10, torch.tensor([1e-38, 9e19, 0, torch.nan])])[:, None]
    codes = torch.arange(256).byte().expand(24, -1)
    packed = torch.cat([codes, multipliers.view(torch.uint8), torch.zeros(24, 4, dtype=torch.uint8)], 1)
    values = recorded.load(f"hfp8_decode_{'fwd' if forward else 'bwd'}")["out"].view(1, 256)
    assert_same_bits(fp8.unpack_rowwise(packed.to(device), forward), values / multipliers)


@pytest.mark.parametrize("row_dim", [None, 8])
def test_nan_spoils_its_bucket_and_zeros_survive(device, row_dim):
    x = torch.randn(3, 6)
    x[0, 1], x[1] = torch.nan, 0
    packed = pack_with(row_dim, x.to(device))
    result = unpack_with(row_dim, packed, 6)[:, :6]
    assert result[0].isnan().all() and not result[1].any() and result[2].isfinite().all()
    assert not packed[:, 6:8].any(), "filler bytes are zeros"


@pytest.mark.parametrize("row_dim", [None, 32])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: x.transpose(0, 1),
        lambda x: torch.cat([x, x], -1).roll(1, -1)[..., 1 : x.shape[-1] + 1],
    ],
)
def test_any_strides_and_alignment(device, interface, row_dim, view):
    x = torch.randn(3, 5, 72, device=device)
    packed = view(pack_with(row_dim, x))
    assert torch.equal(interface(pack_with)(row_dim, view(x)), packed)
    assert_same_bits(interface(unpack_with)(row_dim, packed, 72), by_reference(row_dim, packed.contiguous(), 72))


@pytest.mark.parametrize(
    ("shape", "row_dim", "packed_width"), [((0, 5), None, 16), ((3, 0), None, 8), ((0, 5), 4, 24), ((3, 0), 4, 0)]
)
def test_empty(device, interface, shape, row_dim, packed_width):
    packed = interface(pack_with)(row_dim, torch.empty(shape, device=device))
    assert packed.shape == (shape[0], packed_width) and not packed.any()
    assert interface(unpack_with)(row_dim, packed, shape[1]).numel() == unpack_with(row_dim, packed, None).numel() == 0


@pytest.mark.parametrize("rows", [1, 3])
def test_many_joined_buffers(device, interface, rows):
    pieces = [torch.randn(rows, length, device=device) for length in torch.randint(1, 60, (150,)).tolist()]
    parts = [fp8.pack_padded(x, True, 8) for x in pieces]
    expected = torch.cat([by_reference(8, part, x.shape[1]) for part, x in zip(parts, pieces, strict=True)], 1)
    assert_same_bits(interface(unpack_with)(8, torch.cat(parts, 1), expected.shape[1]), expected)


@pytest.mark.parametrize("width", [0, 1, 700, 1999, 2400])
def test_corrupt_pad_words_and_wrong_widths_give_a_defined_result(device, width):
    packed = fp8.pack_padded(torch.randn(4, 2400, device=device), True, 8)
    choices = torch.tensor([-(2**31), 2**31 - 1, 9, 8, 3, 0, 0, 0, -1], dtype=torch.int32, device=device)
    packed.view(torch.int32)[:, 3::4] = choices[torch.randint(0, 9, (4, 300))]
    result = unpack_with(8, packed, width)
    assert result.shape == (4, width) and result.abs().le(10).all()
    assert_same_bits(result, by_reference(8, packed, width))


@pytest.mark.parametrize(("row_dim", "width"), [(None, 64), (16, 100)])
def test_unpacking_fuses_into_its_consumer(kernel_device, row_dim, width):
    packed, bias = (
        pack_with(row_dim, torch.randn(3, 9, width, device=kernel_device)),
        torch.randn(width, device=kernel_device),
    )
    consume = lambda packed, bias: fp8.bias_add(unpack_with(row_dim, packed, width), bias).relu().half()  # noqa: E731
    result, code = compile_and_run(consume, packed, bias)
    assert_same_bits(result, consume(packed, bias))
    assert code.count(".run(") == code.count("= empty_strided") == 1


LOOKUPS = [
    lambda x, rows: x[rows],
    lambda x, rows: x.index_select(0, rows[0]),
    lambda x, rows: torch.nn.functional.embedding(rows, x),
]


@pytest.mark.parametrize("row_dim", [None, 16])
@pytest.mark.parametrize("look_up", LOOKUPS)
def test_a_lookup_unpacks_only_its_rows(device, row_dim, look_up):
    packed, rows = (
        pack_with(row_dim, torch.randn(5003, 40, device=device)),
        torch.randint(0, 5003, (2, 3), device=device),
    )
    function = lambda packed, rows: look_up(unpack_with(row_dim, packed, 40), rows) * 2  # noqa: E731
    result, code = compile_and_run(function, packed, rows)
    assert_same_bits(result, function(packed, rows))
    assert "(5003, 40)" not in code.split("def call(")[1].split("def get_args")[0]


def test_dynamic_sizes(device):
    round_trip = lambda x: fp8.unpack_padded(fp8.pack_padded(x, True, 8), True, 8, output_last_dim=x.shape[1]) + 1  # noqa: E731
    compiled = torch.compile(round_trip, dynamic=True, fullgraph=True)
    for call, shape in enumerate([(3, 21), (5, 99), (2, 3001)]):
        x = torch.randn(shape, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if call == 1 else "default"):
            assert_same_bits(compiled(x), round_trip(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "row_dim"), [((2**23 + 3, 256), None), ((2**31 + 300,), 256), ((2**31 + 300,), None)], ids=str
)
def test_past_two_to_the_31_elements(shape, row_dim):
    x = torch.zeros(shape, device="cuda", dtype=torch.bfloat16)
    tail = x.view(-1)[-300:].copy_(torch.randint(-1, 2, (300,)))  # these come back exactly
    result = unpack_with(row_dim, pack_with(row_dim, x), shape[-1], dtype=torch.bfloat16).view(-1)
    assert torch.equal(result[-300:], tail) and not result[:-300].any()


@pytest.mark.gpu
def test_long_rows_on_several_streams_and_in_a_graph():
    x = torch.randn(8, 1 << 20, device="cuda")
    expected, results = pack.reference(x, True, None), []
    run = functools.partial(fp8.pack_rowwise, x)
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(8)]:
        with torch.cuda.stream(stream):
            results += [run() for _ in range(3)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results.append(run())
    graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)
