import copy
import json
import os

import pytest
import torch
from support.checkpoints import (
    DOWN,
    GROUP,
    ROW,
    assert_same_model,
    assert_same_results,
    convert,
    load_with_transformers,
    logits,
    mixed,
    pickled,
    tiny,
)
from support.oracle import E5M2, assert_same_bits

import inductor_fp8 as fp8
from inductor_fp8.checkpoints import replace_save_method


def contents(folder):
    return {file.relative_to(folder): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.native
def test_mixed_schemes_round_trip(tmp_path, device):
    model = mixed().to(device)
    model.generation_config.max_new_tokens = 3
    fp8.save_pretrained(model, tmp_path, max_shard_size="60KB")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert [name.split(".")[-1] for name in settings["ignore"]] == ["k_proj", "v_proj", "lm_head"]
    assert len(settings["config_groups"]) == 5 and not hasattr(model.config, "quantization_config")
    loaded = fp8.load_pretrained(tmp_path, device=device)
    assert_same_model(loaded, model)
    assert {x.device.type for x in (*loaded.parameters(), *loaded.buffers())} == {device}
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert not any(module.training for module in loaded.modules())
    assert loaded.generation_config.max_new_tokens == 3
    assert_same_bits(logits(loaded), logits(model))


def test_transformers_loads_mixed_schemes(tmp_path):
    pytest.importorskip("compressed_tensors")
    fp8.save_pretrained(model := mixed(), tmp_path)
    theirs, report = load_with_transformers(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_results(model, theirs)


def test_partial_input_groups_are_saved_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=f"`{DOWN}` is not a whole number of groups"):
        fp8.save_pretrained(model := convert(tiny(inner=200), ROW, GROUP), tmp_path)
    assert_same_model(fp8.load_pretrained(tmp_path), model)


def with_adapter():
    import peft

    return peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj"]), convert(tiny()))


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: convert(tiny("GPT2")), "c_attn` was a Conv1D"),
        (lambda: convert(tiny(), weight_dtype=E5M2), "q_proj` has weight_dtype"),
        (lambda: convert(tiny(), (4, -1)), "q_proj` has weight_block"),
        (lambda: convert(tiny(), ROW, (4, 32)), "q_proj` has input_block"),
        (lambda: convert(tiny()).to("meta"), "meta device"),
        (with_adapter, "up_proj` has a PEFT adapter"),
        (tiny, "no FP8 layer"),
        (lambda: fp8.Linear(4, 4), "must be a Transformers model"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, make, problem):
    with pytest.raises((ValueError, TypeError), match=problem):
        fp8.save_pretrained(make(), tmp_path / "new")
    assert not contents(tmp_path)


def test_saving_replaces_the_checkpoint_and_nothing_else(saved):
    (saved / "tokenizer.json").write_text("{}")
    before, model = contents(saved), fp8.load_pretrained(saved)
    model.save_pretrained(saved, max_shard_size="200KB")
    assert not (saved / "model.safetensors").exists()
    fp8.save_pretrained(torch.compile(fp8.load_pretrained(saved), backend="eager"), saved)
    assert contents(saved) == before


@pytest.mark.parametrize("is_new", [False, True])
def test_a_failure_at_any_step_leaves_the_folder_as_it_was(saved, tmp_path, monkeypatch, is_new):
    model, before, folder = mixed(), contents(tmp_path), tmp_path / "new" if is_new else saved
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("transformers.modeling_utils.safe_save_file", lambda *args, **kwargs: 1 / 0)
        fp8.save_pretrained(model, folder)
    assert contents(tmp_path) == before
    replace = os.replace
    for failing in range(3 if is_new else 6):
        steps = iter(range(99))

        def interrupted(source, target, steps=steps, failing=failing):
            replace(source, target)
            if next(steps) == failing:
                raise KeyboardInterrupt

        monkeypatch.setattr(os, "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fp8.save_pretrained(model, folder)
        assert contents(tmp_path) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copys_method_saves_the_copy(saved, duplicate):
    model = duplicate(fp8.load_pretrained(saved))
    model.model.norm.weight.data.fill_(3)
    model.save_pretrained(saved)
    assert_same_model(fp8.load_pretrained(saved), model)


def test_the_method_of_an_inner_model_and_its_options(tmp_path):
    replace_save_method(model := mixed())
    model.save_pretrained(tmp_path, is_main_process=False)
    with pytest.raises(ValueError, match="`variant` is not supported"):
        model.save_pretrained(tmp_path, variant="fp8")
    assert not contents(tmp_path)
    model.model.save_pretrained(tmp_path, state_dict=model.model.state_dict(), safe_serialization=True)
    assert_same_model(fp8.load_pretrained(tmp_path), model.model)
