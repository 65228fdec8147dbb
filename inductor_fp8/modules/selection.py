"""Which layers of a model `convert` takes, and why it leaves the others."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .attention import MultiheadAttention
from .linear import Fp8Weight, Linear, Scheme, quantize_weight

Filter = Callable[[nn.Module, str], bool]

_HEAD_NAMES = ("lm_head", "head", "heads", "classifier", "score", "qa_outputs")
_NARROWEST, _FEWEST_WEIGHTS = 128, 1 << 16


class Layer(NamedTuple):
    name: str
    module: nn.Module
    weight_name: str
    is_transposed: bool

    @property
    def weight(self) -> Tensor:
        """[N, K]."""
        weight = getattr(self.module, self.weight_name)
        return weight.T if self.is_transposed else weight

    def quantize(self, scheme: Scheme) -> Fp8Weight:
        return quantize_weight(f"{self.name}.{self.weight_name}".lstrip("."), self.weight, scheme)

    def adopt(self, weight: Fp8Weight, scheme: Scheme) -> Any:
        """Returns the FP8 layer."""
        if isinstance(self.module, nn.MultiheadAttention):
            MultiheadAttention.adopt(self.module, weight, scheme)
            return self.module.in_proj
        if self.is_transposed:
            from .conv1d import Conv1D

            Conv1D.adopt(self.module, weight, scheme, is_transposed=True)
        else:
            Linear.adopt(self.module, weight, scheme)
        return self.module


class Selection(NamedTuple):
    groups: list[list[Layer]]
    """The layers in each share a weight."""
    skipped: dict[nn.Module, str]
    """With the reason."""


def float_layers(model: nn.Module) -> Iterator[Layer]:
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | conv1d) and not isinstance(module, Linear):
            yield Layer(name, module, "weight", not isinstance(module, nn.Linear))
        elif isinstance(module, nn.MultiheadAttention) and not isinstance(module, MultiheadAttention):
            yield Layer(name, module, "in_proj_weight", False)


def _why_unsupported(layer: Layer) -> str | None:
    """Exact types only: a subclass, a replaced `forward` or a computed weight may do what ours would drop."""
    module: Any = layer.module
    known = (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, nn.MultiheadAttention)
    if type(module) not in known and type(module).__module__ != "transformers.pytorch_utils":
        return "a subclass"
    if isinstance(module, nn.MultiheadAttention) and not MultiheadAttention.supports(module):
        return "attention with kdim, vdim, add_bias_kv or add_zero_attn"
    if "forward" in vars(module):
        return "its forward is replaced"
    return (
        None if type(module._parameters.get(layer.weight_name)) is nn.Parameter else "its weight is no plain parameter"
    )


def _why_slow(layer: Layer) -> str | None:
    n, k = layer.weight.shape
    n = k if isinstance(layer.module, nn.MultiheadAttention) else n  # so that it goes with its `out_proj`
    if min(n, k) < _NARROWEST or n * k < _FEWEST_WEIGHTS:
        return "too small to gain"
    return "its input width is no multiple of 16" if k % 16 else None


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    for name, module in model.named_modules():
        if name in _HEAD_NAMES or name.endswith(".lm_head"):
            yield from module.modules()
        if hasattr(module, "get_output_embeddings") and (head := module.get_output_embeddings()) is not None:
            yield head


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """PEFT's, which are there to be trained."""
    for module in model.modules():
        for name in getattr(module, "adapter_layer_names", ()):
            held = getattr(module, name, None)
            yield from held.modules() if isinstance(held, nn.Module) else ()


def _memory_of(x: Tensor) -> Hashable:
    return (x.device, x.data_ptr()) if type(x) in (Tensor, nn.Parameter) and x.data_ptr() else id(x)


def _group_by_weight(model: nn.Module, layers: list[Layer], skipped: dict[nn.Module, str]) -> list[list[Layer]]:
    """A weight that anything else also holds, an embedding say, stays as it is."""
    holders: defaultdict[Hashable, int] = defaultdict(int)
    for module in model.modules():
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                holders[_memory_of(tensor)] += 1
    groups = defaultdict(list)
    for layer in layers:
        groups[_memory_of(getattr(layer.module, layer.weight_name))].append(layer)
    for memory, group in groups.items():
        if len(group) != holders[memory] or len({(x.weight.shape, x.weight.stride()) for x in group}) > 1:
            skipped |= {layer.module: "its weight is tied to something else" for layer in group}
    return [group for group in groups.values() if group[0].module not in skipped]


def select(model: nn.Module, filter: Filter | None, convert_head: bool, convert_small: bool) -> Selection:
    spared = dict.fromkeys(_adapters(model), "an adapter")
    spared |= {} if convert_head else dict.fromkeys(_heads(model), "the output head")
    layers, skipped = [], {}
    for layer in float_layers(model):
        reason = _why_unsupported(layer) or spared.get(layer.module)
        if not reason and filter and not filter(layer.module, layer.name):
            reason = "left out by `filter`"
        if reason := reason or (None if convert_small else _why_slow(layer)):
            skipped[layer.module] = reason
            if isinstance(layer.module, nn.MultiheadAttention):  # which would dequantize it on every call
                spared[layer.module.out_proj] = "its attention is not converted"
        else:
            layers.append(layer)
    return Selection(_group_by_weight(model, layers, skipped), skipped)
