import copy
import io
import weakref

import pytest
import torch
import transformers
from support.oracle import E4M3, assert_same_bits, compile_and_run, convert, relative_error
from torch import nn

import inductor_fp8 as fp8

FP8_NOISE = 0.08  # relative, through a few layers. Computing on unscaled FP8 would be off by hundreds of times.


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32, bias=False))


def converted_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, fp8.Linear)]


def assert_same_state(model, state):
    assert model.state_dict().keys() == state.keys()
    for name, tensor in model.state_dict().items():
        assert_same_bits(tensor, state[name])


@pytest.mark.native
def test_a_converted_model_agrees_eager_and_compiled(device):
    model, x = mlp().to(device, torch.bfloat16), torch.randn(3, 5, 64, device=device).bfloat16()
    expected = model(x)
    assert convert(model) is model and converted_names(model) == ["0", "2"]
    with torch.no_grad():
        result, code = compile_and_run(model, x)
    assert 0 < relative_error(model(x), expected) < FP8_NOISE
    assert relative_error(result, model(x)) < 0.01
    assert code.count("few_rows_gemm(") == (2 if device == "cuda" else 0)


def test_state_dict_is_plain_and_round_trips():
    state = convert(mlp()).state_dict()
    assert {name: (type(x), x.dtype, tuple(x.shape)) for name, x in state.items() if name[0] == "0"} == {
        "0.weight": (torch.Tensor, E4M3, (128, 64)),
        "0.weight_scale": (torch.Tensor, torch.float32, (128, 1)),
        "0.bias": (torch.Tensor, torch.float32, (128,)),
    }
    torch.save(state, file := io.BytesIO())
    for where in ("cpu", "meta"):
        with torch.device(where):
            other = convert(mlp())
        file.seek(0)
        other.load_state_dict(torch.load(file), assign=where == "meta")
        assert_same_state(other, state)
    assert other.load_state_dict({}, strict=False).missing_keys.count("0.weight") == 1


@pytest.mark.parametrize("spoil", ["float weight", "no scale", "no weight", "other scheme"])
def test_a_state_dict_that_does_not_fit_is_refused_even_if_not_strict(spoil):
    layer = fp8.Linear(8, 4)
    before, state = copy.deepcopy(layer.state_dict()), fp8.Linear(8, 4).state_dict()
    state = {
        "float weight": state | {"weight": torch.randn(4, 8)},
        "no scale": {"weight": state["weight"]},
        "no weight": {"weight_scale": state["weight_scale"]},
        "other scheme": fp8.Linear(8, 4, weight_block=(-1, -1)).state_dict(),
    }[spoil]
    with pytest.raises(RuntimeError, match=r"`weight\w*` must be"):
        layer.load_state_dict(state, strict=False)
    assert_same_state(layer, before)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.native
@pytest.mark.parametrize(
    "change", [nn.Module.half, nn.Module.bfloat16, lambda m: m.type(torch.float16), copy.deepcopy, pickled]
)
def test_casts_moves_and_copies_keep_the_fp8_weights(device, change):
    layer = fp8.Linear(32, 16)
    before = copy.deepcopy(layer.state_dict())
    layer = change(layer.to(device, torch.float32))
    assert_same_state(layer, before | {"bias": layer.bias})
    assert (layer.weight.dtype, layer.weight.device.type) == (layer.bias.dtype, device)
    assert layer(torch.randn(2, 32, device=device, dtype=layer.bias.dtype)).dtype == layer.bias.dtype


def test_weight_reads_as_floats(interface):
    original = nn.Linear(64, 32)
    layer, x = convert(copy.deepcopy(original)), torch.randn(4, 64)
    result = interface(lambda x: x.to(layer.weight.dtype) @ layer.weight.T + layer.weight[:, 0])(x)
    assert relative_error(result, x @ original.weight.T + original.weight[:, 0]) < FP8_NOISE
    assert layer.weight.detach().numpy().tolist() == layer.weight.tolist()


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.copy_(torch.ones(4, 8)),
        lambda weight: weight.T[0].zero_(),
        lambda weight: weight.__setitem__(0, 1.0),
        lambda weight: setattr(weight, "data", torch.ones(4, 8)),
        lambda weight: torch.ones(4, 8, out=weight),
        nn.init.normal_,
    ],
)
def test_a_write_into_the_weight_is_refused_rather_than_lost(write):
    with pytest.raises(RuntimeError, match="would be lost"):
        write(fp8.Linear(8, 4).weight)


@pytest.mark.parametrize("write", [lambda weight: weight.mul_(2), lambda weight: weight.data.T[0].zero_()])
@torch.no_grad()
def test_so_is_a_write_in_a_compiled_graph(write):
    layer = fp8.Linear(8, 4)
    with pytest.raises(RuntimeError, match="would be lost"):
        torch.compile(lambda x: (write(layer.weight), layer(x)))(torch.ones(8))


def test_assigning_a_weight_quantizes_it():
    layer, weight = fp8.Linear(8, 4), nn.Parameter(torch.randn(4, 8))
    layer.weight = weight
    assert_same_bits(layer.state_dict()["weight"], fp8.quantize(weight)[0])


@pytest.mark.parametrize("block", [(1, -1), (-1, -1), (128, 128)])
def test_a_large_weight_is_quantized_as_a_whole_would_be(block):
    layer = nn.Linear(1000, 700)
    expected = fp8.quantize(layer.weight, block)
    state = convert(layer, weight_block=block).state_dict()
    assert_same_bits(state["weight"], expected[0])
    assert_same_bits(state["weight_scale"], expected[1])


def test_the_float_weights_are_released():
    model = mlp().bfloat16()
    weight, size = weakref.ref(model[0].weight), sum(p.nbytes for p in model.parameters())
    convert(model)
    assert weight() is None and sum(p.nbytes for p in model.parameters()) < 0.55 * size


@pytest.mark.gpu
def test_converting_needs_at_most_one_more_layer():
    model = nn.Sequential(*(nn.Linear(2048, 2048, device="cuda", dtype=torch.bfloat16) for _ in range(6)))
    torch.cuda.reset_peak_memory_stats()
    before, layer = torch.cuda.memory_allocated(), model[0].weight.nbytes
    convert(model)
    assert torch.cuda.max_memory_allocated() - before <= layer
    assert before - torch.cuda.memory_allocated() > 2.9 * layer


@pytest.mark.parametrize("fault", ["nan", "dtype", "filter", "scheme"])
def test_a_failed_convert_changes_nothing(fault):
    model = mlp()
    if fault == "nan":
        model[2].weight.data[3, 3] = torch.nan
    if fault == "dtype":
        model[2].double()
    options = {"filter": {"filter": lambda module, name: 1 / (name != "2")}, "scheme": {"input_block": (0, 0)}}
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError, ZeroDivisionError), match=r"`2\.weight`|zero|`input_block`"):
        convert(model, **options.get(fault, {}))
    assert not converted_names(model)
    assert_same_state(model, before)


def test_filter_head_hooks_and_subclasses():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("kept", "body", "lm_head")} | {"own": Doubled(8, 8)})
    model.body.register_forward_hook(lambda module, inputs, output: "hooked")
    assert converted_names(convert(model, filter=lambda module, name: name != "kept")) == ["body"]
    assert model.body(torch.ones(8)) == "hooked"
    assert converted_names(convert(model, convert_head=True)) == ["kept", "body", "lm_head"]


def test_tied_weights():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in "abcde"} | {"table": nn.Embedding(8, 8)})
    model.b.weight, model.c.weight, model.e.weight = model.a.weight, model.table.weight, model.d.weight
    convert(model, filter=lambda module, name: name != "e")
    assert converted_names(model) == ["a", "b"]
    assert model.a.fp8_weight is model.b.fp8_weight and model.c.weight is model.table.weight


def tiny(name):
    ids = {"input_ids": torch.randint(0, 99, (2, 9))}
    if name == "t5":
        config = transformers.T5Config(vocab_size=99, d_model=64, d_kv=16, d_ff=96, num_layers=1, num_heads=4)
        return transformers.T5ForConditionalGeneration(config).eval(), ids | {"decoder_input_ids": ids["input_ids"]}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    if name == "vit":
        config = transformers.ViTConfig(**sizes, image_size=32, num_labels=40)
        return transformers.ViTForImageClassification(config).eval(), {"pixel_values": torch.randn(2, 3, 32, 32)}
    if name == "qwen2":
        config = transformers.Qwen2Config(**sizes, num_key_value_heads=2, vocab_size=99, use_cache=False)
        return transformers.Qwen2ForCausalLM(config).eval(), ids
    config = transformers.GPT2Config(vocab_size=99, n_embd=64, n_layer=1, n_head=4, tie_word_embeddings=False)
    return transformers.GPT2LMHeadModel(config).eval(), ids


@pytest.mark.native
@pytest.mark.parametrize(("name", "layers"), [("t5", 16), ("gpt2", 4)])
@torch.no_grad()
def test_transformers_models(device, interface, name, layers):
    model, inputs = tiny(name)
    model, inputs = model.to(device), {key: x.to(device) for key, x in inputs.items()}
    expected = model(**inputs).logits
    assert len(converted_names(convert(model))) == layers and type(model.lm_head) is nn.Linear
    assert 0 < relative_error(interface(model)(**inputs, use_cache=False).logits, expected) < FP8_NOISE


@pytest.mark.parametrize("name", ["vit", "qwen2"])
@torch.no_grad()
def test_converting_adds_no_graph_break(name):
    model, inputs = tiny(name)
    traced = torch._dynamo.explain(convert(model))(**inputs)
    assert traced.graph_count == 1
    assert traced.graphs[0].code.count("inductor_fp8.linear") == len(converted_names(model)) > 5


def test_conv1d_shows_its_weight_as_before():
    layer = transformers.pytorch_utils.Conv1D(24, 16)
    before = layer.weight.clone()
    assert relative_error(convert(layer).weight, before) < FP8_NOISE
    assert layer.state_dict()["weight"].shape == (24, 16)
    assert isinstance(layer, fp8.Linear) and "weight_block" in repr(layer)


@pytest.mark.parametrize("converts_first", [True, False])
@pytest.mark.parametrize("width", [16, 24])
def test_dora_reads_a_conv1d_the_right_way_round(width, converts_first):
    import peft

    def adapt(model):
        config = peft.LoraConfig(target_modules=["0"], use_dora=True, fan_in_fan_out=True)
        return peft.get_peft_model(model, config)

    layer = transformers.pytorch_utils.Conv1D(width, 16)
    layer.weight.data *= torch.linspace(1, 9, width)
    model = nn.Sequential(copy.deepcopy(layer))
    model = adapt(convert(model)) if converts_first else convert(adapt(model))
    (magnitude,) = (x for name, x in model.named_parameters() if "magnitude" in name)
    assert relative_error(magnitude, layer.weight.norm(dim=0)) < FP8_NOISE
    assert relative_error(model(x := torch.randn(4, 16)), layer(x)) < FP8_NOISE


def test_lora_attaches_and_learns():
    import peft

    model = peft.get_peft_model(convert(mlp()), peft.LoraConfig(target_modules=["0", "2"]))
    model(torch.randn(4, 64)).square().sum().backward()
    grads = [parameter.grad for name, parameter in model.named_parameters() if "lora_B" in name]
    assert len(grads) == 2 and all(grad.dtype == torch.float32 and grad.any() for grad in grads)


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_plain_tensors(strict):
    model, x = convert(mlp()), torch.randn(4, 64)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict)
    assert {type(tensor) for tensor in program.state_dict.values()} <= {torch.Tensor, nn.Parameter}
    assert torch.equal(program.module()(x.repeat(3, 1)), model(x.repeat(3, 1)))


def test_adapters_stay_trainable():
    import peft

    model = convert(peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"])))
    assert [name.removeprefix("base_model.model.") for name in converted_names(model)] == ["0.base_layer", "2"]


def test_transformers_may_not_save_what_it_would_misread(tmp_path):
    with pytest.raises(ValueError, match="without their scales"):
        convert(tiny("gpt2")[0]).save_pretrained(tmp_path)


def test_the_first_parameter_is_never_fp8():
    assert next(fp8.Linear(8, 8, bias=False).parameters()).dtype == torch.float32


def test_converting_nothing_is_reported():
    with pytest.warns(UserWarning, match="no layer to convert"):
        convert(nn.Conv1d(4, 4, 1))


def decoder_like():
    sizes = {"q": (256, 256), "up": (256, 512), "down": (512, 256), "router": (256, 8), "odd": (300, 256)}
    return nn.ModuleDict({"norm": nn.RMSNorm(256)} | {name: nn.Linear(*size) for name, size in sizes.items()})


def input_blocks(model):
    return {name: layer.scheme.input_block for name, layer in model.items() if isinstance(layer, fp8.Linear)}


def test_the_default_scheme():
    assert input_blocks(fp8.convert(decoder_like())) == {"q": (1, -1), "up": (1, -1), "down": (1, 128)}


@pytest.mark.parametrize("records_blocks", [True, False])
def test_a_stored_model_keeps_its_layers_and_its_scheme(records_blocks):
    stored = convert(decoder_like(), input_block=(1, -1))
    state = stored.state_dict()
    for entry in () if records_blocks else state._metadata.values():
        entry.pop("input_block", None)
    loaded = copy.deepcopy(fp8.convert(decoder_like()))
    loaded.load_state_dict(state)
    assert input_blocks(loaded) == input_blocks(stored)
    assert all(torch.equal(loaded[name].weight, stored[name].weight) for name in stored)


@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 8), lambda: nn.TransformerEncoderLayer(16, 2, 16).eval()])
@torch.no_grad()
def test_small_layers_that_were_stored_in_fp8_load(make):
    stored = convert(make(), input_block=(1, -1))
    with pytest.warns(UserWarning, match="too small"):
        loaded = fp8.convert(make())
    loaded.load_state_dict(stored.state_dict())
    x = torch.randn(3, getattr(stored, "in_features", 16))
    assert torch.equal(loaded(x), stored(x))
