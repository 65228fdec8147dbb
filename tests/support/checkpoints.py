"""Tiny real models, and FP8 checkpoints of them from the formats' own libraries."""

import io
import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import inductor_fp8 as fp8

from .oracle import assert_same_bits, relative_error

ROW, TENSOR, GROUP, BLOCK = (1, -1), (-1, -1), (1, 128), (128, 128)
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
TOKENS = torch.arange(18).reshape(2, 9) * 5 % 61


def tiny(family="Llama", width=128, inner=256, **options):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, num_hidden_layers=1, vocab_size=64, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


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


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    state = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    change(state)
    save_file(state, folder / "model.safetensors", {"format": "pt"})


def load_with_transformers(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def write_compressed_tensors(model, folder, groups, ignore=("lm_head",), **options):
    """`groups` maps a preset's name to its targets. The library leaves observing the ranges to its caller."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    schemes = {name: quantization.preset_name_to_scheme(name.removesuffix("_A16"), on) for name, on in groups.items()}
    for name, scheme in schemes.items():
        scheme.input_activations = None if name.endswith("_A16") else scheme.input_activations
    ranges = {}
    hooks = [
        module.register_forward_pre_hook(lambda module, inputs: ranges.update({module: inputs[0].abs().max()}))
        for module in model.modules()
        if isinstance(module, torch.nn.Linear)
    ]
    logits(model)
    for hook in hooks:
        hook.remove()
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, cols = module.weight.shape
            block = scheme.weights.block_structure or (1 if scheme.weights.strategy == "channel" else rows, cols)
            amax = torch.nn.functional.max_pool2d(module.weight.abs()[None], block, ceil_mode=True)[0]
            module.weight_scale.copy_(calculate_qparams(-amax, amax, scheme.weights)[0].view_as(module.weight_scale))
            if hasattr(module, "input_scale"):
                module.input_scale.copy_(
                    calculate_qparams(-ranges[module], ranges[module], scheme.input_activations)[0]
                )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **options)
    compressor.update_config(folder)


def write_fine_grained(model, folder, **settings):
    """Transformers' quantizer is plain torch, and runs here once its demand for a GPU is lifted."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    model.save_pretrained(folder)
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        quantized = load_with_transformers(folder, quantization_config=transformers.FineGrainedFP8Config(**settings))
    quantized.save_pretrained(folder)


def quantize_rows(x):
    amax = x.float().abs().amax(-1)
    return (x / (amax / 448)[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), amax / 448


def write_fbgemm(model, folder, **settings):
    """Transformers' quantizer, with `quantize_rows` in the place of FBGEMM's CUDA kernel."""
    from transformers.quantizers.quantizer_fbgemm_fp8 import FbgemmFp8HfQuantizer

    with mock.patch("transformers.utils.is_fbgemm_gpu_available", return_value=False):  # its CPU build has no FP8
        from transformers.integrations import fbgemm_fp8
    model.save_pretrained(folder)
    with (
        mock.patch.object(FbgemmFp8HfQuantizer, "validate_environment"),
        mock.patch.object(fbgemm_fp8, "get_quantize_fp8_per_row", return_value=quantize_rows),
        mock.patch.object(fbgemm_fp8, "quantize_fp8_per_row", quantize_rows, create=True),
    ):
        quantized = load_with_transformers(folder, quantization_config=transformers.FbgemmFp8Config(**settings))
    quantized.save_pretrained(folder)
