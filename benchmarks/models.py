"""Whole models under `torch.compile`, with random weights of real shapes."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import inductor_fp8 as fp8

from .case import Case, Function, compiled, has_peer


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


def _build(architecture: Callable[[], nn.Module], change: Function = lambda model: None) -> Function:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = architecture().bfloat16().eval()
    change(model)
    return model if isinstance(model, nn.Sequential) else lambda ids: model(ids).last_hidden_state


def _torchao(model: nn.Module) -> None:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    quantize_(model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False))


def _candidates(architecture: Callable[[], nn.Module]) -> dict[str, Function]:
    candidates = {"ours compiled": compiled(_build(architecture, fp8.convert)), "bf16": compiled(_build(architecture))}
    if has_peer("torchao"):
        quantized = _build(architecture, _torchao)
        candidates |= {"torchao": compiled(quantized, takeover=False), "ours under torchao": compiled(quantized)}
    return candidates


def _tokens(*shape: int) -> tuple[Tensor]:
    return (torch.randint(0, 999, shape, device="cuda"),)


def cases() -> Iterator[Case]:
    features = lambda: (torch.randn(16384, 1024, device="cuda", dtype=torch.bfloat16),)  # noqa: E731
    for name, architecture, make_inputs in (
        ("4 Llama-3-8B layers, 2x2048 tokens", _llama, functools.partial(_tokens, 2, 2048)),
        ("4 Llama-3-8B layers, 16x1 tokens", _llama, functools.partial(_tokens, 16, 1)),
        ("4 BERT-base layers, 128x128 tokens", _bert, functools.partial(_tokens, 128, 128)),
        ("MLP 1024-2048-1024-512-256, 16384 rows", _mlp, features),
    ):
        expected = lambda x, architecture=architecture: _build(architecture)(x)  # noqa: E731
        # Random weights amplify FP8's noise far more than trained ones. The weights alone overflow the L2.
        yield Case(
            name, make_inputs, functools.partial(_candidates, architecture), expected, 0.35, 1 << 30, has_limit=False
        )
