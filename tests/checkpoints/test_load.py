import os
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.checkpoints import (
    BLOCK,
    DOWN,
    GROUP,
    ROW,
    TENSOR,
    TOKENS,
    UP,
    assert_same_model,
    assert_same_results,
    convert,
    edit_config,
    edit_tensors,
    load_with_transformers,
    logits,
    schemes,
    tiny,
    write_compressed_tensors,
    write_fbgemm,
    write_fine_grained,
)
from support.oracle import E4M3, E5M2, assert_same_bits, relative_error
from torch import nn

import inductor_fp8 as fp8
from inductor_fp8.modules.linear import Scheme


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
