"""Softmax in two models that never mention the plugin: class scores over channels, and sampling from a vocabulary."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.benchmark import Timer

import inductor_fp8 as fp8


def compare(name: str, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Compile `function` without and with takeover, and return the second's result."""
    results, times = [], []
    for fp8.config.takeover in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(function, fullgraph=True)
        results.append(compiled(x))
        times.append(Timer("compiled(x)", globals={"compiled": compiled, "x": x}).timeit(20).mean * 1e6)
    difference = (results[0].float() - results[1].float()).abs().max()
    print(f"{name}: {times[0]:.0f} us stock, {times[1]:.0f} us with the plugin, largest difference {difference:.1e}")
    return results[1]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16, help="images; there are 32 times as many sequences")
    parser.add_argument("--pixels", type=int, default=512, help="on each side of an image")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    class_logits = torch.randn(options.batch, 21, options.pixels, options.pixels, device=device, dtype=torch.bfloat16)
    scores = compare("segmentation", nn.Softmax(dim=1), class_logits)
    print(f"  the likeliest of 21 classes gets {scores.amax(1).float().mean():.0%} on average")

    logits = 3 * torch.randn(32 * options.batch, 128256, device=device, dtype=torch.bfloat16)
    probabilities = compare("sampling", lambda logits: (logits / 0.7).softmax(-1, dtype=torch.float32), logits)
    print(f"  the first tokens drawn: {torch.multinomial(probabilities, 1)[:4, 0].tolist()}")


if __name__ == "__main__":
    main()
