"""Whole models under `torch.compile`, with random weights of real shapes."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator

import torch
from torch import nn

import inductor_fp8 as fp8

from .case import Case, Function, compiled, has_peer, packaged


def _llama() -> nn.Module:
    import transformers

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    return transformers.LlamaModel(
        transformers.LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=1000, use_cache=False)
    )


def _bert() -> nn.Module:
    import transformers

    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=4), add_pooling_layer=False)


def _mlp() -> nn.Module:
    widths = itertools.pairwise((1024, 2048, 1024, 512, 256))
    return nn.Sequential(*(layer for pair in widths for layer in (nn.Linear(*pair), nn.ReLU())))


def _vit() -> nn.Module:
    import transformers

    return transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=4), add_pooling_layer=False)


def _gpt2() -> nn.Module:
    import transformers

    return transformers.GPT2Model(transformers.GPT2Config(n_layer=4, use_cache=False))


def _qwen() -> nn.Module:
    import transformers

    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    return transformers.Qwen2Model(
        transformers.Qwen2Config(**sizes, num_hidden_layers=4, vocab_size=1000, use_cache=False)
    )


class _LastHiddenState(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).last_hidden_state


def build(architecture: Callable[[], nn.Module], change: Function = lambda model: None) -> Function:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = architecture().bfloat16().eval()
    change(model)
    return model if isinstance(model, nn.Sequential) else _LastHiddenState(model)


def apply_torchao(model: nn.Module, **options: Function) -> None:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    quantize_(model, config, **options)


def _candidates(architecture: Callable[[], nn.Module], with_torchao: bool) -> dict[str, Function]:
    converted = build(architecture, fp8.convert)
    candidates = {
        "ours compiled": compiled(converted),
        "ours, takeover off": compiled(converted, takeover=False),
        "bf16": compiled(build(architecture), takeover=False),
    }
    if with_torchao and has_peer("torchao"):
        candidates["torchao"] = compiled(build(architecture, apply_torchao), takeover=False)
    return candidates


def _packaged_candidates(architecture: Callable[[], nn.Module]) -> dict[str, Function]:
    converted = build(architecture, fp8.convert)
    return {"ours packaged": packaged(converted), "ours compiled": compiled(converted)}


def _tokens(*shape: int) -> Function:
    return lambda: (torch.randint(0, 999, shape, device="cuda"),)


def _floats(*shape: int) -> Function:
    return lambda: (torch.randn(shape, device="cuda", dtype=torch.bfloat16),)


TUNED = {
    "4 Llama-3-8B layers, 2x2048 tokens": (_llama, _tokens(2, 2048)),
    "4 Llama-3-8B layers, 16x1 tokens": (_llama, _tokens(16, 1)),
    "4 BERT-base layers, 128x128 tokens": (_bert, _tokens(128, 128)),
    "MLP 1024-2048-1024-512-256, 16384 rows": (_mlp, _floats(16384, 1024)),
}
UNTUNED = {
    f"4 {name} layers, {batch}x{what}": (architecture, make_inputs(batch, *shape))
    for name, architecture, what, make_inputs, shape in (
        ("ViT-base", _vit, "197 patches", _floats, (3, 224, 224)),
        ("GPT-2", _gpt2, "32 tokens", _tokens, (32,)),
        ("Qwen2-1.5B", _qwen, "1 tokens", _tokens, (1,)),
    )
    for batch in (1, 8, 256)
}


PACKAGED = {name: model for name, model in (TUNED | UNTUNED).items() if re.search("BERT|MLP|Qwen.* 8x|GPT.* 8x", name)}


def cases(models: dict[str, tuple[Function, Function]]) -> Iterator[Case]:
    for name, (architecture, make_inputs) in models.items():
        expected = lambda x, architecture=architecture: build(architecture)(x)  # noqa: E731
        make_candidates = functools.partial(_candidates, architecture, with_torchao=models is TUNED)
        if models is PACKAGED:
            make_candidates = functools.partial(_packaged_candidates, architecture)
        # Random weights amplify FP8's noise far more than trained ones.
        yield Case(name, make_inputs, make_candidates, expected, 0.35, 1 << 30, has_limit=False)
