"""The snippets in the docs, and the examples, run."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

ROOT = Path(__file__).parent.parent
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page):
    namespace = {}
    for snippet in re.findall(r"(?s)```python\n(.*?)```", page.read_text()):
        exec(compile(snippet, str(page), "exec"), namespace)
    assert "fp8" in namespace


@pytest.fixture
def tiny_chat_model(tmp_path, monkeypatch):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, vocab_size=64, eos_token_id=None)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["generate", "--model", str(tmp_path), "--prompt", "w5 w6", "--tokens", "8"])


def test_the_decoding_example(tiny_chat_model, capsys):
    runpy.run_path(str(ROOT / "examples" / "decode.py"), run_name="__main__")
    answers = re.findall(r"(?m)^(\w+), \d+ tokens a second: (.*)", capsys.readouterr().out)
    assert [(name, len(text.split())) for name, text in answers] == [("bf16", 8), ("fp8", 8)]


def test_the_finetuning_example(tiny_chat_model, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text").write_text("w1 w2 w3 w4 " * 8)
    monkeypatch.setattr(sys, "argv", ["finetune", str(text), "--model", str(tmp_path), "--tokens", "16"])
    runpy.run_path(str(ROOT / "examples" / "finetune.py"), run_name="__main__")
    floats, ours = ([*map(float, line.split()[-4:])] for line in capsys.readouterr().out.splitlines())
    assert ours[-1] < 0.8 * ours[0] and ours == pytest.approx(floats, rel=0.05)


def test_the_generation_example(tiny_chat_model, capsys):
    runpy.run_path(str(ROOT / "examples" / "generate.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "7 layers in FP8" in printed and float(re.search(r"KL divergence (\S+)", printed)[1]) < 0.01


@pytest.mark.gpu
def test_the_packaging_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["package", str(tmp_path / "model.pt2")])
    runpy.run_path(str(ROOT / "examples" / "package.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 0.02


def test_the_ranking_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rank", "--requests", "3", "--ads", "20"])
    runpy.run_path(str(ROOT / "examples" / "rank.py"), run_name="__main__")
    assert float(re.search(r"largest difference .*: (\S+)", capsys.readouterr().out)[1]) < 0.005


def test_the_softmax_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["softmax", "--batch", "1", "--pixels", "64"])
    runpy.run_path(str(ROOT / "examples" / "softmax.py"), run_name="__main__")
    differences = re.findall(r"largest difference (\S+)", capsys.readouterr().out)
    assert len(differences) == 2 and max(map(float, differences)) < 0.005
