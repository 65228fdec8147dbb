import pytest
import torch
from support.oracle import assert_same_bits, operands
from torch._subclasses import schema_check_mode

import inductor_fp8 as fp8

OPERATORS = torch.ops.inductor_fp8


@pytest.mark.native
@pytest.mark.parametrize("name", ["quantize", "quantize with a scale", "dequantize", "scaled_mm", "linear"])
def test_opcheck(device, name, monkeypatch):
    # opcheck looks for mutations with torch.allclose, which has no FP8 kernel.
    allclose = torch.allclose
    monkeypatch.setattr(schema_check_mode.torch, "allclose", lambda x, y, **k: allclose(x.double(), y.double(), **k))
    a, b, scale_a, scale_b, bias = operands(6, 24, 48, device)
    x = torch.randn(3, 2, 48, device=device).transpose(0, 1)
    arguments = {
        "quantize": (x, [4, 32]),
        "quantize with a scale": (x, [1, -1], torch.float8_e5m2, scale_a),
        "dequantize": (a, scale_a),
        "scaled_mm": (a, b, scale_a, scale_b, bias.clone().requires_grad_()),
        "linear": (x.clone().requires_grad_(), b, scale_b, bias.clone().requires_grad_()),
    }[name]
    outcome = torch.library.opcheck(getattr(OPERATORS, name.split()[0]).default, arguments)
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.native
def test_opcheck_of_the_ranking_operators(device):
    x, offsets = torch.randn(3, 2, 10, device=device).transpose(0, 1), torch.arange(5, device=device)
    values, batch = torch.randn(4, 3, device=device), offsets[:3]
    for operator, *arguments in (
        (OPERATORS.pack_rowwise, x),
        (OPERATORS.pack_padded, x, False, 4),
        (OPERATORS.unpack_rowwise, fp8.pack_rowwise(x)),
        (OPERATORS.unpack_padded, fp8.pack_padded(x), True, 256, 10),
        (OPERATORS.unpack_padded, fp8.pack_padded(x)),
        (OPERATORS.bias_add, x.clone().requires_grad_(), values[0].clone().requires_grad_(), 1),
        (OPERATORS.reorder_batched_ad_lengths, offsets[1:], batch, 2, False, 3),
        (OPERATORS.reorder_batched_ad_indices, offsets, values[:, 0], offsets, batch, 2),
        (OPERATORS.reorder_batched_sequence_embeddings, offsets, values, offsets, batch, 2),
        (OPERATORS.cat_reorder_batched_ad_indices, offsets, list(values[:, 0].chunk(2)), offsets, batch, 2, False, 4),
    ):
        assert set(torch.library.opcheck(operator.default, tuple(arguments)).values()) == {"SUCCESS"}


A, B, SCALE_A, SCALE_B, BIAS = operands(6, 24, 48, "cpu")
X = torch.randn(6, 48)
PACKED, OFFSETS = fp8.pack_padded(X, True, 16), torch.arange(7)

BAD_CALLS = {
    "`x` must be torch.bfloat16": lambda: fp8.quantize(X.double()),
    "`x` must have at least one dim": lambda: fp8.quantize(X[0, 0]),
    "`dtype` must be torch.float8_e4m3fn": lambda: fp8.quantize(X, dtype=torch.int8),
    "`block` must be": lambda: fp8.quantize(X, (0, 4)),
    "`amax_cap` must be positive": lambda: fp8.quantize(X, amax_cap=0.0),
    "Pass only one": lambda: fp8.quantize(X, scale=1.0, amax_cap=2.0),
    "`q` must be torch.float8": lambda: fp8.dequantize(X, SCALE_A),
    r"`scale` has shape \(6, 1\), but block=\(1, 16\)": lambda: fp8.dequantize(A, SCALE_A, (1, 16)),
    "`scale_a` must be torch.float32": lambda: fp8.scaled_mm(A, B, SCALE_A.half(), SCALE_B),
    r"`scale_b` has shape \(1, 24\)": lambda: fp8.scaled_mm(A, B, SCALE_A, SCALE_B.T),
    r"pass `b\.T`": lambda: fp8.scaled_mm(A, B.T, SCALE_A, SCALE_B),
    r"`bias` must have shape \(24,\)": lambda: fp8.scaled_mm(A, B, SCALE_A, SCALE_B, BIAS[:5]),
    "`out_dtype` must be": lambda: fp8.scaled_mm(A, B, SCALE_A, SCALE_B, out_dtype=torch.int32),
    "`weight` is on meta": lambda: fp8.linear(X, B.to("meta"), SCALE_B),
    "`input_scale` has shape": lambda: fp8.linear(X, B, SCALE_B, input_scale=SCALE_B),
    "`input_block=None` turns off": lambda: fp8.linear(X, B, SCALE_B, input_block=None, amax_cap=1.0),
    "`row_dim` must be a positive multiple of 4": lambda: fp8.pack_padded(X, True, 6),
    "`packed` must be torch.uint8": lambda: fp8.unpack_rowwise(X),
    "`packed` must be a multiple of 4 bytes": lambda: fp8.unpack_rowwise(PACKED[:, :10]),
    "Pass the `row_dim` that it was packed with": lambda: fp8.unpack_padded(PACKED, True, 32),
    "`output_last_dim` is 49": lambda: fp8.unpack_padded(PACKED, True, 16, output_last_dim=49),
    "`dim` must be between -2 and 1": lambda: fp8.bias_add(X, X[0], 2),
    r"`bias` must have shape \(6,\)": lambda: fp8.bias_add(X, X[0], 0),
    "`batch_offsets` must be torch.int32": lambda: fp8.reorder_batched_ad_lengths(OFFSETS, X[0], 7),
    "`cat_ad_lengths` describes 7 lists": lambda: fp8.reorder_batched_ad_lengths(OFFSETS, OFFSETS[:3], 2),
    "`max_batch_size` is 1": lambda: fp8.reorder_batched_ad_lengths(OFFSETS[:6], OFFSETS[:3], 2, False, 1),
    "`cat_ad_offsets` describes 4": lambda: fp8.reorder_batched_ad_indices(OFFSETS[:5], X[0], OFFSETS, OFFSETS[:3], 2),
    "`num_indices_after_broadcast`": lambda: fp8.reorder_batched_ad_indices(
        OFFSETS, X[0], OFFSETS, OFFSETS[:3], 2, True
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_argument_is_named(interface, message):
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=message):
        interface(BAD_CALLS[message])()


def test_dynamo_stays_out_of_an_operator_called_from_a_skipped_frame():
    graphs = []
    skipped = torch.compiler.disable(lambda x: OPERATORS.quantize(x), recursive=False)
    result = torch.compile(lambda x: skipped(x), backend=lambda graph, inputs: graphs.append(graph) or graph)(X)
    assert_same_bits(result[0], fp8.quantize(X)[0])
    assert not any("clamp" in graph.code for graph in graphs)
