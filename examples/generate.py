"""Convert a pretrained language model to FP8, compile it, and compare it with the original."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import inductor_fp8 as fp8


def megabytes(model: nn.Module) -> float:
    return sum(parameter.nbytes for parameter in model.parameters()) / 1e6


def compile_forward(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """Token ids -> logits. CUDA graphs, because a model this small otherwise waits for Python on a GPU."""
    mode = "reduce-overhead" if model.device.type == "cuda" else None
    return torch.compile(lambda ids: model(ids, use_cache=False).logits, mode=mode, fullgraph=True)


def milliseconds(forward: Callable[[Tensor], Tensor], ids: Tensor) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        forward(ids)[0, 0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:]) * 1e3


def answer(model: Any, prompt: Any, tokens: int) -> Tensor:
    return model.generate(**prompt, max_new_tokens=tokens, do_sample=False)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="the most to generate")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device).eval()
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    start = prompt["input_ids"].shape[1]

    # Both models are scored on the original's answer, so that one early difference does not change all that follows.
    text = answer(model, prompt, options.tokens)
    batch = text.repeat(64 if device == "cuda" else 1, 1)
    results = {}
    for name in ("bf16", "fp8"):
        if name == "fp8":
            fp8.convert(model)
        reply = answer(model, prompt, options.tokens) if name == "fp8" else text
        print(f"\n{name}: {tokenizer.decode(reply[0, start:], skip_special_tokens=True)}", flush=True)
        forward = compile_forward(model)
        log_probabilities = forward(batch)[0, start - 1 : -1].float().log_softmax(-1)
        results[name] = log_probabilities, megabytes(model), milliseconds(forward, batch)

    (original, *original_costs), (converted, *converted_costs) = results.values()
    agreement = (original.argmax(-1) == converted.argmax(-1)).float().mean()
    divergence = (original.exp() * (original - converted)).sum(-1).mean()
    layers = sum(isinstance(module, fp8.Linear) for module in model.modules())
    print(f"\n{layers} layers in FP8, compiled for {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    print(f"agreement: same next token at {agreement:.0%} of {len(original)} positions, KL divergence {divergence:.4f}")
    print(f"memory:    {original_costs[0]:.0f} MB -> {converted_costs[0]:.0f} MB of parameters")
    print(
        f"time:      {original_costs[1]:.1f} ms -> {converted_costs[1]:.1f} ms for {batch.numel()} tokens in one pass"
    )


if __name__ == "__main__":
    main()
