"""Generate text with `model.generate`, a static cache and CUDA graphs, in bf16 and then in FP8."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

import inductor_fp8 as fp8


def generate(model: Any, prompt: Any, tokens: int) -> tuple[torch.Tensor, float]:
    """The new tokens, and how many were made a second. On a GPU, Transformers compiles the decoding step."""
    options = {
        "min_new_tokens": tokens,
        "max_new_tokens": tokens,
        "do_sample": False,
        "cache_implementation": "static",
        "compile_config": CompileConfig(mode="reduce-overhead", fullgraph=True),
    }
    for _ in range(3):  # the first call compiles, and the second records the graph
        start = time.perf_counter()
        text = model.generate(**prompt, **options)[0].cpu()
    return text[-tokens:], tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device).eval()
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    for name in ("bf16", "fp8"):
        if name == "fp8":
            fp8.convert(model)
        text, speed = generate(model, prompt, options.tokens)
        print(f"\n{name}, {speed:.0f} tokens a second: {tokenizer.decode(text, skip_special_tokens=True)}", flush=True)


if __name__ == "__main__":
    main()
