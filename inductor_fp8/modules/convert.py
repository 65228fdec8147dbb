"""`fp8.convert`: finds a model's linear layers and gives them FP8 weights, in place."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..layout import PER_ROW, Block
from .attention import MultiheadAttention
from .linear import Fp8Weight, Linear, Scheme, quantize_weight

Model = TypeVar("Model", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]

_HEAD_NAMES = ("lm_head", "head", "heads", "classifier", "score", "qa_outputs")


class _Layer(NamedTuple):
    name: str
    module: nn.Module
    weight_name: str
    is_transposed: bool

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.weight_name)

    def quantize(self, scheme: Scheme) -> Fp8Weight:
        name = f"{self.name}.{self.weight_name}".lstrip(".")
        return quantize_weight(name, self.weight.T if self.is_transposed else self.weight, scheme)

    def adopt(self, weight: Fp8Weight, scheme: Scheme) -> None:
        if isinstance(self.module, nn.MultiheadAttention):
            MultiheadAttention.adopt(self.module, weight, scheme)
        else:
            Linear.adopt(self.module, weight, scheme, self.is_transposed)


def _as_layer(name: str, module: Any) -> _Layer | None:
    """Exact types only: a subclass, a replaced `forward` or a computed weight may do what ours would drop."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    if type(module) in (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, conv1d):
        layer = _Layer(name, module, "weight", type(module) is conv1d)
    elif type(module) is nn.MultiheadAttention and MultiheadAttention.supports(module):
        layer = _Layer(name, module, "in_proj_weight", False)
    else:
        return None
    is_plain = "forward" not in vars(module) and type(module._parameters.get(layer.weight_name)) is nn.Parameter
    return layer if is_plain else None


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    for name, module in model.named_modules():
        if name in _HEAD_NAMES or name.endswith(".lm_head"):
            yield from module.modules()
        if hasattr(module, "get_output_embeddings") and (head := module.get_output_embeddings()) is not None:
            yield head


def _selected_layers(model: nn.Module, filter: Filter | None, convert_head: bool) -> list[_Layer]:
    spared = set() if convert_head else set(_heads(model))
    layers = []
    for name, module in model.named_modules():
        for adapters in getattr(module, "adapter_layer_names", ()):  # PEFT's, which are there to be trained
            held = getattr(module, adapters, None)
            spared.update(held.modules() if isinstance(held, nn.Module) else ())
        layer = _as_layer(name, module)
        if layer and module not in spared and (filter is None or filter(module, name)):
            layers.append(layer)
        elif isinstance(module, nn.MultiheadAttention) and not isinstance(module, MultiheadAttention):
            spared.add(module.out_proj)  # this attention would dequantize it on every call
    return layers


def _memory_of(x: Tensor) -> Hashable:
    return (x.device, x.data_ptr()) if type(x) in (Tensor, nn.Parameter) and x.data_ptr() else id(x)


def _tied_groups(model: nn.Module, layers: list[_Layer]) -> list[list[_Layer]]:
    """The layers, grouped by their weight. One that anything else also holds, an embedding say, stays as it is."""
    holders: defaultdict[Hashable, int] = defaultdict(int)
    for module in model.modules():
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                holders[_memory_of(tensor)] += 1
    groups = defaultdict(list)
    for layer in layers:
        groups[_memory_of(layer.weight)].append(layer)
    return [
        group
        for memory, group in groups.items()
        if len(group) == holders[memory]
        and len({(x.weight.shape, x.weight.stride(), x.is_transposed) for x in group}) == 1
    ]


def _leave_fused_paths(model: nn.Module) -> None:
    """torch's encoder has an inference path that takes the weights and never calls the layers."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder)
        if is_encoder and any(isinstance(inner, Linear) for inner in module.modules()):
            switch = "use_nested_tensor" if isinstance(module, nn.TransformerEncoder) else "activation_relu_or_gelu"
            setattr(module, switch, False)


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "Transformers would load these FP8 weights without their scales. Save `model.state_dict()` instead, and "
        "load it into a model that has been through fp8.convert."
    )


def convert(
    model: Model,
    *,
    filter: Filter | None = None,
    convert_head: bool = False,
    weight_block: Block = PER_ROW,
    input_block: Block | None = PER_ROW,
    weight_dtype: torch.dtype = torch.float8_e4m3fn,
    amax_cap: float | None = None,
) -> Model:
    """Give `model`'s linear layers FP8 weights, in place, and return it.

    `filter(module, name)` can leave layers out. The output head is left out unless `convert_head` is set, and so is
    any layer whose weight is tied to something that stays in floating point.
    """
    scheme = Scheme(weight_block, input_block, weight_dtype, amax_cap)
    scheme.check()
    groups = _tied_groups(model, _selected_layers(model, filter, convert_head))
    # A rehearsal. Keeping the originals for a rollback would need more memory than the whole model had, so whatever
    # can fail (a NaN, a dtype, a lack of memory) must fail before the first layer changes.
    for group in groups:
        group[0].quantize(scheme)
    for group in groups:
        weight = group[0].quantize(scheme)
        for layer in group:
            layer.adopt(weight, scheme)
    _leave_fused_paths(model)
    if not any(isinstance(module, Linear) for module in model.modules()):
        warnings.warn("fp8.convert found no layer to convert. docs/convert.md lists those it leaves.", stacklevel=2)
    elif any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__):
        model.save_pretrained = _refuse_to_save  # type: ignore[assignment]
    return model
