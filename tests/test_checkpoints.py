import copy
import io
import json
import os
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.checkpoints import (
    TOKENS,
    edit_config,
    edit_tensors,
    load_with_transformers,
    logits,
    tiny,
    write_compressed_tensors,
    write_fbgemm,
    write_fine_grained,
)
from support.oracle import E4M3, E5M2, assert_same_bits, relative_error
from torch import nn

import inductor_fp8 as fp8
from inductor_fp8.checkpoints import replace_save_method
from inductor_fp8.modules.linear import Scheme

ROW, TENSOR, GROUP, BLOCK = (1, -1), (-1, -1), (1, 128), (128, 128)
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"


def schemes(model):
    return {name: module.scheme for name, module in model.named_modules() if isinstance(module, fp8.Linear)}


def convert(model, weight_block=ROW, input_block=ROW, only="", **options):
    return fp8.convert(
        model,
        convert_small=True,
        filter=lambda module, name: only in name,
        weight_block=weight_block,
        input_block=input_block,
        **options,
    )


def mixed():
    model = tiny(attention_bias=True, tie_word_embeddings=True)
    for only, blocks in {"down": (ROW, GROUP), "up": (BLOCK, None), "gate": (GROUP, TENSOR), "q_": (ROW, ROW)}.items():
        convert(model, *blocks, only)
    convert(model, TENSOR, TENSOR, "o_proj").model.layers[0].self_attn.o_proj.input_scale = torch.tensor([0.003])
    return model


def assert_same_model(model, expected):
    assert type(model) is type(expected) and schemes(model) == schemes(expected)
    state, expected_state = (x.state_dict() | dict(x.named_buffers()) for x in (model, expected))
    assert state.keys() == expected_state.keys()
    for key, x in state.items():
        assert_same_bits(x, expected_state[key])


def assert_same_results(model, theirs, tolerance=1e-5):
    """Tight for each layer on one input. Through a model, a value that rounds the other way spreads."""
    errors = []
    for name in schemes(model):
        theirs.get_submodule(name).register_forward_hook(
            lambda _, inputs, output, name=name: errors.append(
                relative_error(model.get_submodule(name)(*inputs), output)
            )
        )
    assert relative_error(logits(model), logits(theirs)) < 0.02
    assert len(errors) == len(schemes(model)) and max(errors) < tolerance


def contents(folder):
    return {file.relative_to(folder): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    fp8.save_pretrained(convert(tiny(), only="mlp"), folder := tmp_path_factory.mktemp("original"))
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


@pytest.mark.parametrize(
    ("preset", "scheme"),
    [
        ("FP8_DYNAMIC", Scheme(ROW, ROW)),
        ("FP8", Scheme(TENSOR, TENSOR)),
        ("FP8_BLOCK", Scheme(BLOCK, GROUP)),
        ("FP8_DYNAMIC_A16", Scheme(ROW, None)),
    ],
)
def test_compressed_tensors_loads_as_in_transformers(tmp_path, preset, scheme):
    write_compressed_tensors(tiny(), tmp_path, {preset: ["Linear"]}, max_shard_size="60KB")
    model = fp8.load_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2 and list(schemes(model).values()) == [scheme] * 7
    assert (model.get_submodule(UP).input_scale is not None) == (preset == "FP8")
    assert_same_results(model, load_with_transformers(tmp_path))


def test_a_name_outranks_a_pattern_and_a_pattern_a_class(saved):
    def regroup(config):
        group = config["quantization_config"]["config_groups"]["group_0"]
        by_tensor = group["input_activations"] | {"strategy": "tensor"}
        config["quantization_config"]["config_groups"] |= {
            "a": group | {"targets": ["re:.*(up|down)_proj$"], "input_activations": None},
            "b": group | {"targets": [DOWN], "input_activations": by_tensor},
        }

    edit_config(saved, regroup)
    assert [scheme.input_block for scheme in schemes(fp8.load_pretrained(saved)).values()] == [ROW, None, TENSOR]


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fine_grained_has_the_weights_that_transformers_dequantizes(tmp_path, scale_fmt):
    write_fine_grained(tiny("Qwen3"), tmp_path, scale_fmt=scale_fmt)
    model = fp8.load_pretrained(tmp_path)
    expected = load_with_transformers(tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert list(schemes(model).values()) == [Scheme(BLOCK, GROUP)] * 7
    for name in schemes(model):
        assert_same_bits(model.get_submodule(name).weight.clone(), expected.get_submodule(name).weight)
    assert 0 < relative_error(logits(model), logits(expected)) < 0.08


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8])
def test_narrow_scales_and_partial_blocks(tmp_path, stored):
    model = convert(tiny(width=160, inner=200), BLOCK, GROUP)
    state = model.state_dict()
    for name in schemes(model):
        scale = state.pop(f"{name}.weight_scale")
        narrow = scale.to(torch.float8_e8m0fnu if stored == torch.uint8 else stored)
        scale.copy_(narrow.float())
        state[f"{name}.weight_scale_inv"] = narrow.view(stored)
    type(model).save_pretrained(model, tmp_path, state_dict=state)
    edit_config(tmp_path, lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    assert_same_model(fp8.load_pretrained(tmp_path), model)


def test_fine_grained_static(tmp_path):
    model = convert(tiny(), TENSOR, TENSOR, UP)
    state = model.state_dict() | {f"{UP}.activation_scale": torch.tensor(0.5)}
    state[f"{UP}.weight_scale_inv"] = state.pop(f"{UP}.weight_scale").reshape(())
    type(model).save_pretrained(model, tmp_path, state_dict=state)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    model.get_submodule(UP).input_scale = torch.tensor([0.5])
    assert_same_model(fp8.load_pretrained(tmp_path), model)


def test_fbgemm_loads_and_keeps_its_cap_when_saved(tmp_path):
    source = tiny(dtype=torch.bfloat16)
    write_fbgemm(source, tmp_path, activation_scale_ub=2.0)
    model = fp8.load_pretrained(tmp_path)
    assert list(schemes(model).values()) == [Scheme(ROW, ROW, amax_cap=2.0)] * 7
    assert_same_bits(logits(model), logits(convert(source, amax_cap=2.0)))
    with pytest.warns(UserWarning, match="amax_cap, which only"):
        model.save_pretrained(tmp_path)
    assert_same_model(fp8.load_pretrained(tmp_path), model)
    pytest.importorskip("compressed_tensors")
    assert relative_error(logits(load_with_transformers(tmp_path)), logits(convert(source))) < 0.2


@pytest.mark.gpu
def test_fbgemm_computes_what_transformers_does(tmp_path):
    pytest.importorskip("fbgemm_gpu.experimental.gen_ai")
    tiny(dtype=torch.bfloat16).save_pretrained(tmp_path)
    settings = transformers.FbgemmFp8Config(activation_scale_ub=2.0)
    load_with_transformers(tmp_path, quantization_config=settings, device_map="cuda").save_pretrained(tmp_path)
    theirs = load_with_transformers(tmp_path, device_map="cuda")
    assert_same_results(fp8.load_pretrained(tmp_path, device="cuda"), theirs, 5e-3)  # FBGEMM accumulates fast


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


def test_dtype_casts_only_the_floats(saved):
    model, stored = fp8.load_pretrained(saved, dtype=torch.bfloat16), load_file(saved / "model.safetensors")
    for key, x in model.state_dict().items():
        assert_same_bits(x, stored[key] if "mlp" in key else stored[key].bfloat16())
    assert logits(model).dtype == model.get_submodule(UP).weight.dtype == torch.bfloat16
    assert_same_bits(model.model.rotary_emb.inv_freq, tiny().model.rotary_emb.inv_freq)


def test_no_float_weight_is_ever_allocated(tmp_path, monkeypatch):
    """T5 keeps some layers in fp32 when the rest is fp16."""
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2)
    fp8.save_pretrained(convert(transformers.T5ForConditionalGeneration(config)), tmp_path)
    adopt, replaced = fp8.Linear.adopt, []

    def record(layer, *args):
        replaced.append(layer.weight.untyped_storage().nbytes())
        adopt(layer, *args)

    monkeypatch.setattr(fp8.Linear, "adopt", record)
    model = fp8.load_pretrained(tmp_path, dtype=torch.float16)
    assert len(replaced) == 16 and set(replaced) == {2, 4}
    assert model(TOKENS, decoder_input_ids=TOKENS).logits.isfinite().all()


def test_keys_that_transformers_renames_and_a_config_under_text_config(tmp_path):
    vision = transformers.CLIPVisionConfig(hidden_size=16, intermediate_size=16, num_attention_heads=2)
    vision.num_hidden_layers = 1
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny().config)
    fp8.save_pretrained(model := convert(transformers.LlavaForConditionalGeneration(config)), tmp_path)
    assert_same_model(fp8.load_pretrained(tmp_path), model)

    def rename(state):
        for key in list(state):
            state[key.replace("model.language_model.", "language_model.model.")] = state.pop(key)

    edit_tensors(tmp_path, rename)
    edit_config(tmp_path, lambda c: c["text_config"].update(quantization_config=c.pop("quantization_config")))
    assert_same_model(fp8.load_pretrained(tmp_path), model)


def test_float_experts_load_and_fp8_experts_are_refused(tmp_path):
    model = tiny("Mixtral", num_local_experts=2)
    write_fine_grained(model, tmp_path)
    with pytest.raises(ValueError, match=r"experts\.\S+` is FP8"):
        fp8.load_pretrained(tmp_path)
    fp8.save_pretrained(convert(model), tmp_path)
    assert_same_model(fp8.load_pretrained(tmp_path), model)
    key = "model.layers.0.mlp.experts.down_proj"
    edit_tensors(tmp_path, lambda state: state.update({key: state[key].to(E4M3)}))
    with pytest.raises(ValueError, match=f"`{key}` is FP8"):
        fp8.load_pretrained(tmp_path)


def test_layers_tied_to_each_other(tmp_path):
    model = tiny()
    model.model.layers[0].mlp.gate_proj.weight = model.get_submodule(UP).weight
    fp8.save_pretrained(convert(model, convert_head=True), tmp_path)
    assert_same_model(fp8.load_pretrained(tmp_path), model)
    edit_config(tmp_path, lambda config: config.update(tie_word_embeddings=True))
    edit_tensors(tmp_path, lambda state: state.pop("model.embed_tokens.weight"))
    with pytest.raises(ValueError, match=r"tied to are FP8: `model\.embed_tokens\.weight`"):
        fp8.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        (f"{UP}.weight_scale", None, "is missing"),
        (f"{UP}.weight_scale", torch.ones(1), "has shape"),
        (f"{UP}.weight_scale", torch.full((256, 1), torch.nan), "not finite"),
        (f"{UP}.weight_scale", torch.ones(256, 1, dtype=torch.int32), "must be F32"),
        (f"{UP}.input_scale", torch.ones(1), "do not use"),
        (f"{UP}.weight_zero_point", torch.ones(256, 1).to(E4M3), "is not zero"),
        (f"{UP}.weight", torch.ones(128, 256).to(E4M3), "must be F8_E4M3"),
        (f"{UP}.weight", torch.ones(256, 128).to(E5M2), "must be F8_E4M3"),
        ("lm_head.weight_scale", torch.ones(64, 1), "do not use"),
        ("lm_head.weight", torch.ones(64, 128).to(E4M3), "in `ignore`"),
        ("model.layers.0.self_attn.k_scale", torch.ones(1), "do not use"),
        ("model.embed_tokens.weight", torch.ones(64, 128).to(E4M3), "Embedding"),
        ("model.norm.weight", None, "lacks"),
        ("model.norm.weight", torch.ones(3), "shapes differ"),
    ],
)
def test_a_bad_tensor_is_named(saved, key, value, problem):
    edit_tensors(saved, lambda state: state.pop(key) if value is None else state.update({key: value}))
    with pytest.raises(ValueError, match=problem) as error:
        fp8.load_pretrained(saved)
    assert f"`{key}`" in str(error.value)


def test_zero_points_of_zero_are_dropped(saved):
    expected = fp8.load_pretrained(saved)
    edit_tensors(saved, lambda state: state.update({f"{UP}.weight_zero_point": torch.zeros(256, 1).to(E4M3)}))
    assert_same_model(fp8.load_pretrained(saved), expected)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("quant_method", "gptq"),
        ("format", "pack-quantized"),
        ("kv_cache_scheme", {"num_bits": 8, "type": "float"}),
        ("transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        ("config_groups.group_0.weights.type", "int"),
        ("config_groups.group_0.weights.num_bits", 4),
        ("config_groups.group_0.weights.symmetric", False),
        ("config_groups.group_0.weights.strategy", "tensor_group"),
        ("config_groups.group_0.input_activations.dynamic", False),
        ("config_groups.group_0.output_activations", {"num_bits": 8}),
        ("config_groups.group_0", ["Linear"]),
    ],
)
def test_an_unsupported_setting_is_named(saved, key, value):
    def change(config):
        *parents, last = ["quantization_config", *key.split(".")]
        for parent in parents:
            config = config[parent]
        config[last] = value

    edit_config(saved, change)
    with pytest.raises(ValueError, match=f"`quantization_config.{key}`"):
        fp8.load_pretrained(saved)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_truncated_or_missing_file_is_named(saved, name):
    os.truncate(saved / name, (saved / name).stat().st_size - 9)
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        fp8.load_pretrained(saved)
    (saved / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        fp8.load_pretrained(saved)


def test_a_float_checkpoint_is_sent_to_convert(tmp_path):
    tiny().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no `quantization_config`.*fp8\.convert"):
        fp8.load_pretrained(tmp_path)


def test_a_hub_name_and_revision(saved, tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    shutil.copytree(saved, repository / "snapshots" / commit / "fp8")
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True, "subfolder": "fp8"}
    assert_same_model(fp8.load_pretrained("someone/tiny", revision="v2", **options), fp8.load_pretrained(saved))
    with pytest.raises(FileNotFoundError):
        fp8.load_pretrained("someone/tiny", **options)


def test_a_checkpoints_code_runs_only_if_trusted(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    mark = tmp_path / "ran"
    code = f"import transformers\nopen({str(mark)!r}, 'w').close()\nclass Own(transformers.LlamaForCausalLM): pass\n"
    (saved / "own.py").write_text(code)
    edit_config(saved, lambda config: config.update(architectures=["Own"], auto_map={"AutoModel": "own.Own"}))
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        fp8.load_pretrained(saved)
    assert not mark.exists()
    assert type(fp8.load_pretrained(saved, trust_remote_code=True)).__name__ == "Own" and mark.exists()


def test_without_transformers_the_extra_is_named(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for call in (lambda: fp8.load_pretrained(saved), lambda: fp8.save_pretrained(nn.Identity(), saved)):
        with pytest.raises(ImportError, match=r"inductor_fp8\[checkpoints\]"):
            call()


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


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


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


@pytest.mark.native
def test_a_static_layer_uses_and_keeps_its_input_scale(device):
    layer, x = fp8.Linear(32, 16, input_block=TENSOR), torch.randn(4, 32, device=device).half()
    assert "input_scale" not in layer.state_dict()
    layer.input_scale = scale = torch.tensor([0.00123])
    layer.weight = nn.Parameter(torch.randn(16, 32))
    assert_same_bits(layer.to(device, torch.float16).state_dict()["input_scale"], scale)
    expected = fp8.linear(x, layer.fp8_weight, layer.weight_scale, layer.bias, input_scale=scale.to(device))
    assert_same_bits(layer(x), expected)
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="eager")(x), expected)
    other = fp8.Linear(32, 16, device=device, dtype=torch.float16)
    other.load_state_dict(layer.state_dict())
    assert_same_bits(other(x), expected)
    with pytest.raises(RuntimeError, match="`input_scale` must be one value, for a layer with an `input_block`"):
        fp8.Linear(32, 16, input_block=None).load_state_dict(layer.state_dict(), strict=False)


def test_a_layer_pickled_without_an_input_scale_still_runs():
    layer, x = fp8.Linear(8, 4), torch.randn(2, 8)
    expected = layer(x)
    del layer.input_scale
    assert_same_bits(pickled(layer)(x), expected)
