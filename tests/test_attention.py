import copy

import pytest
import torch
from support.oracle import convert, relative_error
from torch import nn

import inductor_fp8 as fp8


def with_dequantized_weights(attention, **scheme):
    """A converted attention that does not quantize its inputs, and torch's own with the same weights."""
    ours = convert(copy.deepcopy(attention), input_block=None, **scheme)
    attention.in_proj_weight.data = ours.in_proj_weight.clone()
    attention.out_proj.weight.data = ours.out_proj.weight.clone()
    return ours, attention


@pytest.mark.parametrize("layout", ["batch first", "batch second", "unbatched"])
@pytest.mark.parametrize("is_cross", [False, True])
@pytest.mark.parametrize("block", [(1, -1), (-1, -1)])
def test_attention_matches_torch(layout, is_cross, block):
    attention = nn.MultiheadAttention(32, 4, batch_first=layout == "batch first")
    nn.init.normal_(attention.in_proj_bias)
    ours, theirs = with_dequantized_weights(attention, weight_block=block)
    batch, keys = () if layout == "unbatched" else (3,), 7 if is_cross else 5
    query, key, value = (torch.randn(*batch, size, 32) for size in (5, keys, keys))
    inputs = [x.transpose(0, 1) if layout == "batch second" else x for x in (query, key, value)]
    inputs = inputs if is_cross else inputs[:1] * 3
    padding, causal = (torch.arange(keys) > 3).expand(*batch, keys), torch.ones(5, keys, dtype=torch.bool).triu(1)
    for options in (
        {},
        {"key_padding_mask": padding, "attn_mask": causal, "average_attn_weights": False},
        {"attn_mask": torch.randn(12 if batch else 4, 5, keys), "need_weights": False},
        {"attn_mask": causal, "is_causal": True, "need_weights": False},
        {"attn_mask": causal, "is_causal": True, "key_padding_mask": padding, "need_weights": False},
    ):
        torch.testing.assert_close(ours(*inputs, **options), theirs(*inputs, **options))


def test_an_unusual_attention_is_left_whole():
    attention = convert(nn.MultiheadAttention(32, 4, kdim=16))
    assert not any(isinstance(module, fp8.Linear) for module in attention.modules())


@pytest.mark.native
@torch.no_grad()
def test_every_layer_of_a_transformer_runs_in_fp8(device, interface):
    model = nn.Transformer(64, 4, 1, 1, 96, batch_first=True, device=device).eval()
    source, target = torch.randn(2, 2, 6, 64, device=device)
    padding = (torch.arange(6, device=device) > 3).expand(2, 6)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    expected = model(source, target, **masks)
    convert(model)
    assert 0 < relative_error(interface(model)(source, target, **masks), expected) < 0.08
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(source, target, **masks)
    assert sum(event.name == "inductor_fp8::linear" for event in profile.events()) == 12
