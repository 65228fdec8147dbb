"""The attention of a compiled FP8 model: simpler arguments, and the same result."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import compile_fx

import inductor_fp8 as fp8
from inductor_fp8 import notes


def positions(x, keys):
    return torch.arange(x.shape[2], device=x.device)[:, None], torch.arange(keys, device=x.device)


def written_later(x, keys, given):
    mask = torch.ones(x.shape[2], keys, dtype=torch.bool, device=x.device)
    mask[:, 1:3].fill_(False)
    return mask


def written_through_data(x, keys, given):
    mask = torch.zeros(2, 1, 8, keys, dtype=x.dtype, device=x.device)
    mask.data.masked_fill_(~given, -torch.inf)
    return mask


def mapped(x, keys, given):
    index = torch.arange(keys, device=x.device)
    return torch.vmap(torch.vmap(torch.ge, (None, 0)), (0, None))(index, index)


def additive(x, keys, given):
    return torch.full((x.shape[2], keys), torch.finfo(x.dtype).min, dtype=x.dtype, device=x.device).triu(1)


MASKS = {
    "causal": (8, lambda x, keys, given: torch.ge(*positions(x, keys)), ["causal mask", "grouped keys"]),
    "additive": (8, additive, ["causal mask", "grouped keys"]),
    "full": (8, lambda x, keys, given: (positions(x, keys)[0] >= 0).expand(-1, keys), ["full mask", "grouped keys"]),
    "causal, but not square": (4, lambda x, keys, given: torch.ge(*positions(x, keys)), []),
    "a window": (8, lambda x, keys, given: torch.sub(*positions(x, keys)).abs() < 3, []),
    "written later": (8, written_later, []),
    "written through data": (8, written_through_data, []),
    "mapped": (8, mapped, []),
    "random": (8, lambda x, keys, given: torch.rand(8, keys, device=x.device) < 2, []),
    "given": (8, lambda x, keys, given: given, []),
    "given, for one query": (1, lambda x, keys, given: given, ["grouped keys"]),
    "given by query": (8, lambda x, keys, given: (given | True).mT.expand(-1, -1, -1, keys), ["dense mask"]),
}


@pytest.mark.parametrize("name", MASKS)
@torch.no_grad()
def test_masks(device, monkeypatch, name):
    queries, make_mask, expected = MASKS[name]
    monkeypatch.setattr(fp8.config, "takeover_everywhere", device == "cpu")
    layer = fp8.Linear(16, 16, device=device).bfloat16()

    def attend(q, k, v, given):
        k, v = (x[:, :, None].expand(2, 2, 3, 8, 16).reshape(2, 6, 8, 16) for x in (k, v))
        heads = F.scaled_dot_product_attention(q, k, v, attn_mask=make_mask(q, 8, given), scale=0.3)
        return heads.transpose(1, 2).contiguous(), layer(q)

    def only_the_rewrite(module, examples):
        return compile_fx.pre_grad_passes(module, examples)

    shapes = (2, 6, queries, 16), (2, 2, 8, 16), (2, 2, 8, 16)
    given = torch.arange(16, device=device).view(2, 1, 1, 8) % 3 > 0
    inputs = *(torch.randn(shape, device=device).bfloat16() for shape in shapes), given
    with notes.collect() as collected, torch.compiler.config.patch(force_disable_caches=True):
        result = torch.compile(attend, backend=only_the_rewrite if device == "cpu" else "inductor")(*inputs)
    assert [word for note in collected if note.kernel == "attention" for word in note.fused] == expected
    torch.testing.assert_close(result[0], attend(*inputs)[0], rtol=0.02, atol=0.02)
