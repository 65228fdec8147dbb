"""Models that nobody converted, compiled with takeover on and off: results, graphs, speed and time to compile."""

import functools
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import pandas as pd
import timm
import torch
import transformers
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

import inductor_fp8 as fp8
from inductor_fp8 import notes

from . import timing
from .case import Case

_TWO_LAYERS = {"num_hidden_layers": 2, "use_cache": False}
_SMALL = _TWO_LAYERS | {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}


def _text(family: str, *shape: int, **config: Any) -> tuple[Any, tuple[int, ...]]:
    auto = transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel
    attention = config.pop("attention", None)
    return lambda: auto.from_config(
        transformers.AutoConfig.for_model(family, **config), attn_implementation=attention
    ), shape


def _vision(name: str, **config: Any) -> tuple[Any, tuple[int, ...]]:
    return functools.partial(timm.create_model, name, **config), (32, 3, 224, 224)


MODELS = {
    "BERT": _text("bert", 16, 384, **_TWO_LAYERS),
    "DeBERTa-v2": _text("deberta-v2", 8, 384, **_TWO_LAYERS),
    "T5 encoder": _text("t5", 16, 384, num_layers=2),
    "Llama": _text("llama", 4, 1024, **_SMALL),
    "Gemma 2, eager attention": _text("gemma2", 2, 1536, **_SMALL, vocab_size=1000, attention="eager"),
    "BLOOM": _text("bloom", 4, 768, hidden_size=1024, n_head=16, vocab_size=1000, use_cache=False),
    "CaiT": _vision("cait_xxs24_224", depth=2),
    "XCiT": _vision("xcit_small_12_p16_224", depth=2),
    "ResNeSt": _vision("resnest14d"),
    "Swin": _vision("swin_tiny_patch4_window7_224", depths=(2, 1, 1, 1)),
}
"""How to build each with few layers and random weights, and the shape of its input."""


def _processor_seconds() -> float:
    """Of this process and its children. The wall clock would count the other models' compiles."""
    return sum(os.times()[:4])


@torch.no_grad()
def _measure(name: str, takeover: bool, all_compiled: Any, gpu: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        try:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
            (build, shape), fp8.config.takeover = MODELS[name], takeover
            torch.manual_seed(0)
            model = build().to("cuda", torch.bfloat16).eval()
            x = (torch.randn(shape).bfloat16() if len(shape) == 4 else torch.randint(999, shape)).cuda()
            case, compiled = Case(name, lambda: (x,), dict, model, 0, 1 << 30), torch.compile(model)
            with notes.collect() as collected:
                start = _processor_seconds()
                timing.compile_all(case, {name: compiled})
                seconds = _processor_seconds() - start
        finally:
            all_compiled.wait()
        with gpu:
            result, microseconds = tree_leaves(compiled(x))[0], timing.measure(case, {name: compiled})[name]
            exact = tree_leaves(model.float()(x.float() if x.is_floating_point() else x))[0]
            error = ((result - exact).norm() / exact.norm()).item()
    row = {
        "error %": 100 * error,
        "graphs": counters["stats"]["unique_graphs"],
        "us": microseconds,
        "compile s": seconds,
    }
    return row | {"taken over": sum(bool(note.kernel) for note in collected)}


def main() -> None:
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    context, runs = multiprocessing.get_context("forkserver"), [(name, on) for name in MODELS for on in (True, False)]
    context.set_forkserver_preload(["torch._inductor.compile_fx"])
    with context.Manager() as manager, ProcessPoolExecutor(len(runs), context) as pool:
        shared = manager.Barrier(len(runs)), manager.Lock()
        jobs = {(name, "on" if on else "off"): pool.submit(_measure, name, on, *shared) for name, on in runs}
        rows = {run: job.result() for run, job in jobs.items() if not job.exception()}
    table = pd.DataFrame(rows).T.unstack(sort=False)
    table = table.drop(columns=[("taken over", "off")])
    print(table.set_axis([", ".join(column) for column in table.columns], axis="columns").round(2).to_markdown())
    if failures := [f"{run}: {job.exception()}" for run, job in jobs.items() if job.exception()]:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
