"""Train LoRA adapters on a text file, on top of bf16 weights and of FP8 ones, and print both losses as they fall."""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import inductor_fp8 as fp8


def train(model: torch.nn.Module, batches: torch.Tensor) -> list[float]:
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"], r=16))
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3), []
    for ids in batches:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--passages", type=int, default=10, help="from the start of the text, for four epochs")
    parser.add_argument("--tokens", type=int, default=128, help="in each passage")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = AutoTokenizer.from_pretrained(options.model)(options.text.read_text(), return_tensors="pt").input_ids
    passages = ids[0].unfold(0, options.tokens, options.tokens)[: options.passages, None].to(device)
    batches = passages.repeat(4, 1, 1)
    for name in ("bf16", "fp8"):
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
        losses = torch.tensor(train(fp8.convert(model) if name == "fp8" else model, batches))
        print(f"{name} loss, by epoch:", *(f"{epoch.mean():.3f}" for epoch in losses.chunk(4)), flush=True)


if __name__ == "__main__":
    main()
