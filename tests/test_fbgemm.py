"""Against the real FBGEMM, which is built for one torch version at a time."""

import pytest
import torch
from support import recorded
from support.oracle import assert_product, assert_same_bits, compile_and_run, exact_product, operands

import inductor_fp8 as fp8

pytest.importorskip("fbgemm_gpu")
FBGEMM = torch.ops.fbgemm

pytestmark = pytest.mark.native

REORDERS = {
    "lengths_2_bcast": "reorder_batched_ad_lengths",
    "indices_1_bf16": "reorder_batched_ad_indices",
    "indices_3_i32_bcast": "reorder_batched_ad_indices",
    "seqemb_4_f32": "reorder_batched_sequence_embeddings",
    "catindices_1_bf16": "cat_reorder_batched_ad_indices",
}


@pytest.mark.parametrize("name", REORDERS)
def test_reordering_is_taken_over_on_hopper_or_if_asked_for(device, monkeypatch, name):
    arguments = recorded.load(name, device)
    expected = arguments.pop("out")
    if "split_sizes" in arguments:
        arguments["cat_ad_indices"] = list(arguments["cat_ad_indices"].split(arguments.pop("split_sizes").tolist()))
    operator = getattr(FBGEMM, REORDERS[name])
    for everywhere in (False, True):
        torch.compiler.reset()
        monkeypatch.setattr(fp8.config, "takeover_everywhere", everywhere)
        result, code = compile_and_run(lambda arguments: operator(**arguments), arguments)
        assert torch.equal(result, expected)
        assert ("= torch.ops.fbgemm" not in code) == (everywhere or device == "cuda")


def test_the_off_switch(device, monkeypatch):
    monkeypatch.setattr(fp8.config, "takeover", False)
    arguments = recorded.load("lengths_2_bcast", device)
    expected = arguments.pop("out")
    result, code = compile_and_run(lambda arguments: FBGEMM.reorder_batched_ad_lengths(**arguments), arguments)
    assert torch.equal(result, expected) and "= torch.ops.fbgemm" in code


@pytest.mark.parametrize("width", [-1, 101])
def test_the_packed_formats_are_taken_over(device, width):
    def round_trips(x, y):
        padded = FBGEMM.FloatToPaddedFP8RowwiseQuantized(x, False, 32)
        rowwise = FBGEMM.FloatToFP8RowwiseQuantized(y, True)
        unpacked = FBGEMM.PaddedFP8RowwiseQuantizedToFloat(padded, False, 32, width)
        return padded, unpacked + 0.5, rowwise, FBGEMM.FP8RowwiseQuantizedToFloat(rowwise, True, 5)

    first, second = recorded.load("padded_bwd_4x101_rd32", device), recorded.load("rowwise_fwd_24x64", device)
    results, code = compile_and_run(round_trips, first["x"], second["x"])
    for result, expected in zip(
        results, (first["packed"], first["y"] + 0.5, second["packed"], second["y"].bfloat16()), strict=True
    ):
        assert_same_bits(result, expected)
    assert "= torch.ops.fbgemm" not in code


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [5, 2000])
def test_the_rowwise_gemm_is_taken_over(rows):
    import fbgemm_gpu.experimental.gen_ai  # noqa: F401

    a, b, scale_a, scale_b, bias = arguments = operands(rows, 2048, 512, "cuda")
    result, code = compile_and_run(
        lambda *args: FBGEMM.f8f8bf16_rowwise(*args).relu(), a, b, scale_a[:, 0], scale_b[:, 0], bias
    )
    assert_product(result, exact_product(*arguments).relu())
    assert "_gemm(" in code and code.count(".run(") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize(("dtype", "code"), [(torch.float32, 0), (torch.float16, 1), (torch.bfloat16, 5)])
def test_random_inputs_match_in_both_directions(forward, dtype, code):
    for shape, row_dim in [
        ((1_000_003,), 256),
        ((20, 4000), 256),
        ((21, 1024), 32),
        ((3, 700, 100), 12),
        ((2, 70000), 20000),
    ]:
        x = torch.randn(shape, device="cuda") * 10 ** torch.empty(*shape[:-1], 1, device="cuda").uniform_(-4, 3)
        x, width = x.to(dtype), shape[-1]
        if x.dim() == 2:
            x[1] = 0
        packed = FBGEMM.FloatToPaddedFP8RowwiseQuantized(x, forward, row_dim)
        assert torch.equal(fp8.pack_padded(x, forward, row_dim), packed)
        expected = FBGEMM.PaddedFP8RowwiseQuantizedToFloat(packed, forward, row_dim, -1, code)
        assert_same_bits(fp8.unpack_padded(packed, forward, row_dim, out_dtype=dtype), expected)

        packed = FBGEMM.FloatToFP8RowwiseQuantized(x, forward)
        packed[..., width:-8] = 0  # FBGEMM leaves the filler uninitialised
        assert torch.equal(fp8.pack_rowwise(x, forward), packed)
        expected = FBGEMM.FP8RowwiseQuantizedToFloat(packed, forward, code)
        assert_same_bits(fp8.unpack_rowwise(packed, forward, out_dtype=dtype), expected)
