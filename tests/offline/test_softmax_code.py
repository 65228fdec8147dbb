"""What is emitted for softmax on an H100, and where it is taken over."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import offline

import inductor_fp8 as fp8


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("shape", "phases", "is_aligned"),
    [
        ((8192, 8192), ["whole"], True),
        ((4, 8192), ["whole"], True),
        ((200000, 49), ["whole"], False),
        ((1024, 128256), ["peers"], True),
        ((1024, 50257), ["peers"], False),
        ((1, 1 << 24), ["summarise", "finish"], True),
        ((16, 21, 512, 512), ["whole"], True),
        ((4096, 2048, 3), ["whole"], False),
        ((24, 1000, 1001), ["peers"], False),
    ],
    ids=str,
)
def test_each_regime_is_taken_over_with_its_scale_and_cast(shape, phases, is_aligned):
    code, _ = offline.generate(lambda x: (x * 0.3).softmax(1).half(), meta(*shape))
    assert re.findall(r"softmax_slices\(.*, '(whole|peers|looped|summarise|finish)'", code) == phases
    assert len(re.findall(r"empty_strided_cuda\(.*float(16|32)\)", code)) == 1, "the result, and no temporary"
    for kernel in offline.compile_kernels(code)[-len(phases) :]:
        machine_code = offline.machine_code(kernel)
        assert "STL" not in machine_code and bool(re.search(r"(LDG|STG)\S*\.U16", machine_code)) != is_aligned
        assert not kernel.metadata.enable_fp_fusion


LEFT_ALONE = {
    "short rows": lambda x, labels: x.view(-1, 1024).softmax(-1),
    "small": lambda x, labels: x[:4, :700].softmax(-1),
    "cross-entropy": F.cross_entropy,
    "entropy": lambda x, labels: (x.softmax(-1) * x.log_softmax(-1)).sum(-1),
    "one class": lambda x, labels: x.softmax(-1)[:, 0] * 2,
    "after a norm": lambda x, labels: F.layer_norm(x, x.shape[-1:]).softmax(-1),
    "beside an argmax": lambda x, labels: (x.softmax(-1), x.argmax(-1)),
    "short unaligned columns": lambda x, labels: x[:, :8190].float().contiguous().view(-1, 24, 1365).softmax(1),
    "long unaligned columns": lambda x, labels: x[:, :8190].contiguous().view(-1, 65).softmax(0),
    "transposed": lambda x, labels: x.T.softmax(-1),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_inductor_does_well_is_left_exactly_as_it_is(monkeypatch, name):
    def generate():
        code, _ = offline.generate(LEFT_ALONE[name], meta(512, 8192), meta(512, dtype=torch.int64))
        return re.sub(r"(?m)^#.*", "", code)

    ours = generate()
    monkeypatch.setattr(fp8.config, "takeover", False)
    assert ours == generate()


def test_takeover_is_off_when_switched_off_or_on_other_gpus(monkeypatch, capability):
    def code(function):
        return offline.generate(lambda x: function(x, 0), meta(65536, 64))[0]

    with monkeypatch.context() as patch:
        patch.setattr(fp8.config, "takeover", False)
        assert "inductor_fp8" not in code(torch.softmax) and "softmax_slices(" in code(fp8.softmax)
    for gpu in ((8, 0), (10, 0)):
        capability(gpu)
        assert "inductor_fp8" not in code(torch.softmax) and len(offline.compile_kernels(code(fp8.softmax))) == 2


def test_dynamic_rows_add_no_guard():
    code, guards = offline.generate(lambda x: x.softmax(1), meta(64, 128256), dynamic_rows=(0,))
    assert "'peers'" in code and len(offline.compile_kernels(code)) == 2
    assert all(guard.subs(dict.fromkeys(guard.free_symbols, rows)) for guard in guards for rows in (2, 10000))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: torch.cat([x, x * 2], 1).softmax(1),
        lambda x, t: torch.cat([x * 2, t.expand(512, 1)], 1).softmax(1),
        lambda x, t: torch.zeros_like(x).softmax(1) + x,
        lambda x, t: (x / t).softmax(0) + F.pad(t.view(1, 1), (0, 1999)),
    ],
)
def test_awkward_operands_compile(function):
    code, _ = offline.generate(function, meta(512, 2000), meta())
    assert "softmax_slices(" in code and offline.compile_kernels(code)


def test_a_graph_partition_gets_the_size_that_only_the_prologue_uses():
    def masked(cache, x):
        return x.masked_fill(torch.arange(2000, device=x.device) >= cache.shape[0], -1e9).softmax(1)

    with torch._inductor.config.patch({"triton.cudagraphs": True, "graph_partition": True}):
        code, _ = offline.generate(masked, meta(700, 8), meta(512, 2000), dynamic_rows=(0,))
    (size,) = re.findall(r"\.run\(.*\b(s\d+)\b", code)
    assert re.search(rf"def partition_0\(args\):\n.*\b{size}\b.* = args", code)
