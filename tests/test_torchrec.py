"""The codecs alone, and then inside TorchRec, in processes of their own."""

import os
import subprocess
import sys

import pytest
import torch
from support import recorded
from support.collective_cases import DIRECT, OURS, SHARDED
from support.oracle import assert_same_bits, relative_error

from inductor_fp8.torchrec import CastCodec, Codec, registry

# Bounds on the relative error of a trip in each dtype. The lower one shows that the trip was made in that dtype.
ERRORS = {
    torch.float8_e5m2: (0.035, 0.065),
    torch.float8_e4m3fn: (0.015, 0.033),
    torch.bfloat16: (1e-3, 3e-3),
    torch.float16: (1e-4, 5e-4),
}


def round_trip(codec, x, ctx=None):
    ctx = ctx or codec.create_context()
    return codec.decode(codec.encode(x, ctx), ctx)


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["rowwise_fwd_24x64", "rowwise_bwd_24x64"])
def test_the_wire_holds_fbgemms_bytes(device, name, out_dtype):
    case, codec = recorded.load(name, device), Codec(64, forward="fwd" in name, out_dtype=out_dtype)
    packed = codec.encode(case["x"].flatten(), codec.create_context())
    assert torch.equal(packed, case["packed"].flatten())
    assert (packed.dtype, len(packed)) == (codec.quantized_dtype, codec.calc_quantized_size(case["x"].numel()))
    assert_same_bits(codec.decode(packed, codec.create_context()), case["y"].flatten().to(out_dtype))


@pytest.mark.parametrize("shape", [(0,), (0, 64), (5, 0)])
def test_empty_buffers(device, shape):
    assert round_trip(Codec(), torch.empty(shape, device=device)).shape == (0,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_strided_input(dtype):
    x = torch.randn(64, 6, dtype=dtype).T
    assert torch.equal(round_trip(Codec(), x), round_trip(Codec(), x.float().contiguous()))


@pytest.mark.parametrize("padded_by_caller", [0, 24])
def test_padding_is_added_once(padded_by_caller):
    codec, x = Codec(pad=True), torch.randn(3, 40)
    ctx = codec.create_context()
    assert codec.padded_size(x, [32, 40, 0], 1, ctx) == (64, 24) and ctx.padded_dim_sum_per_rank == [32, 64, 0]
    result = round_trip(codec, torch.nn.functional.pad(x, (0, padded_by_caller)), ctx)
    assert torch.equal(result, round_trip(Codec(), torch.nn.functional.pad(x, (0, 24))))


@pytest.mark.parametrize(
    "variable, pad, expected", [("0", None, (40, 0)), ("1", None, (64, 24)), ("1", False, (40, 0))]
)
def test_padding_follows_fbgemms_variable(monkeypatch, variable, pad, expected):
    monkeypatch.setenv("TORCHREC_ENABLE_FP8_ROWWISE_PADDING", variable)
    codec = Codec(pad=pad)
    assert codec.padded_size(torch.empty(3, 40), [40], 0, codec.create_context()) == expected
    assert codec.padded_size(torch.empty(40), [40], 0, codec.create_context()) == (40, 0)


def test_nothing_is_clipped():
    x = torch.randn(3, 32) * torch.tensor([[1e30], [1e-12], [1]])
    x[2, 5] = torch.nan
    large, small, diverged = round_trip(Codec(), x).view(3, 32)
    assert max(relative_error(large, x[0]), relative_error(small, x[1])) < 0.04 and diverged.isnan().all()
    assert round_trip(CastCodec(torch.float16), torch.tensor([-1e5, 3.0])).tolist() == [-torch.inf, 3]


def test_a_codec_traces_as_one_graph():
    codec = Codec()
    compiled = torch.compile(lambda x: round_trip(codec, x), fullgraph=True, dynamic=True, backend="eager")
    for x in (torch.randn(64), torch.randn(160)):
        assert torch.equal(compiled(x), round_trip(codec, x))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: Codec(30), ValueError, "multiple of 4"),
        (lambda: Codec(None), TypeError, "`row_dim` must be an int"),
        (lambda: Codec(out_dtype=torch.int8), TypeError, "`out_dtype`"),
        (lambda: CastCodec(torch.float8_e5m2), TypeError, "use fp8.torchrec.Codec"),
        (lambda: registry(gradient_dtype=torch.float16), TypeError, "`gradient_dtype`"),
        (lambda: registry(gradient_dtype=torch.bfloat16, gradient_row_dim=8), ValueError, "`gradient_row_dim`"),
        (lambda: Codec().encode(torch.ones(32)), ValueError, "reduce-scatter"),
        (lambda: Codec().decode(torch.ones(40, dtype=torch.uint8)), ValueError, "reduce-scatter"),
        (lambda: Codec().calc_quantized_size(48), ValueError, "`row_dim` = 32 must divide"),
        (lambda: round_trip(Codec(), torch.ones(3, 40)), ValueError, "`row_dim` = 32 must divide"),
        (lambda: round_trip(Codec(), torch.ones(32, requires_grad=True)), RuntimeError, "requires a gradient"),
        (lambda: Codec().decode(torch.ones(72, dtype=torch.uint8), Codec().create_context()), ValueError, "same `row"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def run_ranks(device, folder):
    pytest.importorskip("torchrec")
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCHREC_ENABLE_FP8_ROWWISE_PADDING": "0",
    } | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    command = [sys.executable, "-m", "support.collectives", device, folder]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-6000:]
    return [torch.load(path) for path in sorted(folder.glob("rank*.pt"))]


def assert_trained(results, name, case):
    """Close to the exact step, and the same bits whichever codec is at either end."""
    gradient_dtype = torch.bfloat16 if case.is_summed else case.options.get("gradient_dtype", torch.float8_e5m2)
    wire = {"output": torch.float16 if case.is_summed else torch.float8_e4m3fn, "gradient": gradient_dtype}
    ours = results[name, OURS]
    assert ours["output"].dtype == case.options.get("out_dtype", torch.float32), name
    for part, dtype in wire.items():
        result, exact, (least, most) = ours[part], ours[f"exact_{part}"], ERRORS[dtype]
        assert result.shape == exact.shape, (name, part)
        assert exact.numel() == 0 or least < relative_error(result, exact) < most, (name, part)
        for libraries in case.pairings:
            assert torch.equal(results[name, libraries][part], result), (name, part, libraries)
    formats = [dtype == torch.float8_e4m3fn for dtype in wire.values() if dtype.itemsize == 1]
    assert ours["calls"] == [(step, forward) for forward in formats for step in ("pack_rowwise", "unpack_rowwise")], (
        name
    )


def assert_direct_cases(results):
    for name, case in DIRECT.items():
        assert_trained(results, name, case)
        for libraries in case.pairings:
            steps = dict(zip(("pack_rowwise", "unpack_rowwise"), libraries, strict=True))
            expected = [call for call in results[name, OURS]["calls"] if steps[call[0]] == "ours"]
            assert results[name, libraries]["calls"] == expected, (name, libraries)


def test_two_ranks_train_like_one_process(tmp_path):
    """One test for all cases, or every xdist worker would start the ranks again."""
    ranks = run_ranks("cpu", tmp_path)
    assert len(ranks) == 2
    for rank, results in enumerate(ranks):
        assert_direct_cases(results)
        for name, case in SHARDED.items():
            assert_trained(results, name, case)
            for libraries in case.pairings:
                expected = results[name, OURS]["calls"] if libraries[rank] == "ours" else []
                assert results[name, libraries]["calls"] == expected, (name, libraries)


@pytest.mark.gpu
def test_one_nccl_rank_matches_fbgemms_kernels(tmp_path):
    (results,) = run_ranks("cuda", tmp_path)
    assert_direct_cases(results)
