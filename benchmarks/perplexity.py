"""Perplexity of pretrained language models on a text, in bf16 and in FP8. It needs no GPU."""

import argparse
import functools
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import inductor_fp8 as fp8
from inductor_fp8.modules.selection import select

from .case import has_peer
from .models import apply_torchao


def _with_torchao(model: Any) -> Any:
    """On the layers that `convert` takes. torchao only knows `nn.Linear`, and demands a GPU that it does not need."""
    names = [layer.name for group in select(model, None, False, False).groups for layer in group]
    for name in names:
        if not isinstance(layer := model.get_submodule(name), torch.nn.Linear):
            model.set_submodule(name, linear := torch.nn.Linear(*layer.weight.shape, device="meta"))
            linear.weight, linear.bias = torch.nn.Parameter(layer.weight.T.contiguous()), layer.bias
    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):
        apply_torchao(model, filter_fn=lambda module, name: name in names)
    return model


RECIPES = {
    "bf16": lambda model: model,
    "default": fp8.convert,
    "block scales": functools.partial(fp8.convert, input_block=(1, 128), weight_block=(128, 128)),
    "weight-only": functools.partial(fp8.convert, input_block=None),
} | ({"torchao": _with_torchao} if has_peer("torchao") else {})


@torch.no_grad()
def _perplexity(model: Any, windows: torch.Tensor) -> float:
    return torch.stack([model(window[None], labels=window[None]).loss for window in windows]).mean().exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
    parser.add_argument("--windows", type=int, default=48, help="of 512 tokens, spread evenly over the text")
    parser.add_argument("--recipes", nargs="+", default=list(RECIPES), choices=RECIPES)
    options = parser.parse_args()

    device, results = "cuda" if torch.cuda.is_available() else "cpu", {}
    for name in options.models:
        ids = torch.tensor(AutoTokenizer.from_pretrained(name)(" ".join(options.text.read_text().split())).input_ids)
        windows = ids.unfold(0, 512, len(ids) // options.windows)[: options.windows].to(device)
        load = functools.partial(AutoModelForCausalLM.from_pretrained, name, dtype=torch.bfloat16)
        results[name] = {key: _perplexity(RECIPES[key](load().to(device)), windows) for key in options.recipes}
    print(pd.DataFrame(results).T.to_markdown(floatfmt=".2f"))


if __name__ == "__main__":
    main()
