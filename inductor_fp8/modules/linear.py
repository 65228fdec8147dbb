"""`fp8.Linear`.

The FP8 values are a plain parameter, `fp8_weight`, so that export, DTensor and the optimizers' filters need to know
nothing of ours. They are not called `weight`, because model code expects floats there. `state_dict` renames them.
"""

from abc import ABC
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats import FP8_DTYPES
from ..functional import dequantize, linear, quantize
from ..layout import PER_ROW, WHOLE, Block
from ..ops.checks import check_block, check_dtype, check_floats
from .weight_view import WeightView, is_sharded

_CHUNK = 1 << 18  # elements


class Scheme(NamedTuple):
    """How a layer quantizes its weight and its input."""

    weight_block: Block = PER_ROW
    input_block: Block | None = PER_ROW
    weight_dtype: torch.dtype = torch.float8_e4m3fn
    amax_cap: float | None = None

    def check(self) -> None:
        check_block("weight_block", self.weight_block)
        check_block("input_block", self.input_block or PER_ROW)
        check_dtype("weight_dtype", self.weight_dtype, FP8_DTYPES)
        probe = torch.empty((1, 1), dtype=torch.float32, device="meta")
        linear(probe, *quantize(probe, dtype=self.weight_dtype), input_block=self.input_block, amax_cap=self.amax_cap)


class Fp8Weight(NamedTuple):
    values: nn.Parameter
    scale: nn.Parameter
    float_dtype: torch.dtype
    error: float | None = None
    """Of its first rows, relative to their norm."""


def _sampled_error(weight: Tensor, values: Tensor, scale: Tensor, block: Block) -> float:
    blocks = max(1, _CHUNK // max(1, abs(block[0]) * weight.shape[1]))
    sample = weight[: blocks * abs(block[0])].float()
    rounded = dequantize(values[: len(sample)], scale[:blocks], block, out_dtype=torch.float32)
    return ((rounded - sample).norm() / sample.norm()).nan_to_num().item()


@torch.no_grad()
def quantize_weight(name: str, weight: Tensor, scheme: Scheme) -> Fp8Weight:
    """Quantize `weight` [N, K] a few rows at a time, so that the CPU's fp32 temporaries stay small."""
    check_floats(name, weight)
    block, dtype = scheme.weight_block, scheme.weight_dtype
    rows = max(block[0], 1)
    step = max(1, _CHUNK // max(1, rows * weight.shape[1])) * rows if weight.is_cpu else max(1, len(weight))
    values = torch.empty(weight.shape, dtype=dtype, device=weight.device) if step < len(weight) else None
    if values is None:
        values, scale = quantize(weight, block, dtype=dtype)
    else:
        chunks = weight.split(step)
        shared = (
            torch.stack([quantize(c, block, dtype=dtype)[1] for c in chunks]).amax(0) if block[0] == WHOLE else None
        )
        scales = []
        for chunk, target in zip(chunks, values.split(step), strict=True):
            chunk_values, chunk_scale = quantize(chunk, block, dtype=dtype, scale=shared)
            target.copy_(chunk_values)
            scales.append(chunk_scale)
        scale = torch.cat(scales) if shared is None else shared
    if not weight.is_meta and not scale.isfinite().all():
        raise ValueError(
            f"`{name}` holds NaN or infinite values, which would spoil every value that shares their scale."
        )
    error = None if weight.is_meta else _sampled_error(weight, values, scale, block)
    return Fp8Weight(*(nn.Parameter(x, requires_grad=False) for x in (values, scale)), weight.dtype, error)  # type: ignore[call-arg, arg-type]


class Fp8Layer(nn.Module):
    """Mixed into the class of the layer that it replaces."""

    in_features: int
    out_features: int
    bias: nn.Parameter
    fp8_weight: nn.Parameter
    weight_scale: nn.Parameter
    input_scale: Tensor | None
    """A buffer of one fp32 value that every input is quantized with, or None to compute scales from each input."""
    scheme: Scheme
    float_dtype: torch.dtype
    """The dtype that `.weight` shows. It follows `.to(dtype)`."""
    is_transposed: bool
    """Whether `.weight` is [K, N], as the Transformers `Conv1D` that this layer replaced had it."""
    weight_error: float | None = None
    """What quantizing the weight lost, if that was done here."""
    has_picked_input_block = False
    """Whether `convert` chose it, in which case a state dict's own replaces it."""

    @classmethod
    def adopt(cls, layer: Any, weight: Fp8Weight, scheme: Scheme, is_transposed: bool = False) -> None:
        """Turn `layer`, a module with a `bias`, into an FP8 layer. It keeps its identity, and so its hooks."""
        layer._parameters.pop("weight", None)
        layer.__class__ = cls
        # The scale first: code that takes a model's dtype from its first parameter must not get FP8.
        layer.weight_scale, layer.fp8_weight, layer.float_dtype = weight.scale, weight.values, weight.float_dtype
        layer.out_features, layer.in_features = weight.values.shape
        layer.scheme, layer.is_transposed, layer.weight_error = scheme, is_transposed, weight.error
        layer._declare_input_scale()

    def _declare_input_scale(self) -> None:
        if not hasattr(self, "input_scale"):
            self.register_buffer("input_scale", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._declare_input_scale()  # older pickles have none

    def forward(self, input: Tensor) -> Tensor:
        return self.multiply(input, self.fp8_weight, self.weight_scale, self.bias)

    def multiply(self, x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
        weight_block, input_block, _, amax_cap = self.scheme
        return linear(
            x,
            weight,
            weight_scale,
            bias,
            weight_block=weight_block,
            input_block=input_block,
            input_scale=self.input_scale,
            amax_cap=amax_cap,
        )

    def _dequantized(self) -> Tensor:
        weight = dequantize(self.fp8_weight, self.weight_scale, self.scheme.weight_block, out_dtype=self.float_dtype)
        return weight.T if self.is_transposed else weight

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dequantized weight, read-only. A compiled graph drops it if only its dtype or shape was wanted."""
        if torch.compiler.is_compiling():
            return self._dequantized()
        like = self.fp8_weight.T if self.is_transposed else self.fp8_weight
        return WeightView(self._dequantized, like, self.float_dtype)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        raise TypeError("Assign an nn.Parameter, which is then quantized. To tie two layers, do so before fp8.convert.")

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assigning a parameter to `.weight` quantizes it."""
        if name != "weight" or param is None:
            return super().register_parameter(name, param)
        self._replace_weight(param.T if self.is_transposed else param)

    def _replace_weight(self, weight: Tensor) -> None:
        if is_sharded(weight) or is_sharded(self.fp8_weight):
            raise TypeError(
                "An FP8 layer cannot quantize a new weight that is sharded, or once it is sharded itself. Set the "
                "weight first, then shard the layer with ColwiseParallel or RowwiseParallel."
            )
        self.adopt(self, quantize_weight("weight", weight, self.scheme), self.scheme, self.is_transposed)

    def reset_parameters(self) -> None:
        fresh = nn.Linear(self.in_features, self.out_features, True, self.fp8_weight.device, self.float_dtype)
        self._replace_weight(fresh.weight)
        if self.bias is not None:
            self.bias.data.copy_(fresh.bias)

    def extra_repr(self) -> str:
        scheme = (f"{name}={value}" for name, value in self.scheme._asdict().items())
        return ", ".join(filter(None, [super().extra_repr(), *scheme]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Fp8Layer":
        """`.to()`, `.half()` and their kin move the FP8 values and their scales, but never cast them."""

        def move(x: Tensor) -> Tensor:
            if x is not self.fp8_weight and x is not self.weight_scale and x is not self.input_scale:
                return fn(x)
            probe = fn(torch.empty(0, dtype=x.dtype, device=x.device))
            return fn(x) if probe.dtype == x.dtype else x.to(probe.device)

        self.float_dtype = fn(torch.empty(0, dtype=self.float_dtype, device=self.fp8_weight.device)).dtype
        return super()._apply(move, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = destination.pop(f"{prefix}fp8_weight")
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})["input_block"] = self.scheme.input_block

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, own_key, scale_key = (prefix + name for name in ("weight", "fp8_weight", "weight_scale"))
        state = dict(state_dict)
        if key in state or scale_key in state:
            # Both or neither, strict or not: one without the other is a wrong weight.
            for name, own in ((key, self.fp8_weight), (scale_key, self.weight_scale)):
                if (
                    name not in state
                    or state[name].shape != own.shape
                    or (name == key and state[name].dtype != own.dtype)
                ):
                    found = f"{state[name].dtype} {tuple(state[name].shape)}" if name in state else "missing"
                    error_msgs.append(
                        f"`{name}` must be {own.dtype} {tuple(own.shape)}, but is {found}. Load float weights before "
                        "fp8.convert, and FP8 ones after converting with the scheme that they were saved with."
                    )
                    return
            state[own_key], state[scale_key] = state.pop(key), state[scale_key].float()
            self.weight_error = None
            if self.has_picked_input_block and "version" in local_metadata:
                block = local_metadata.get("input_block", PER_ROW)
                self.scheme = self.scheme._replace(input_block=block, amax_cap=block and self.scheme.amax_cap)
        if (input_key := f"{prefix}input_scale") in state:
            if state[input_key].numel() != 1 or self.scheme.input_block is None or self.scheme.amax_cap is not None:
                error_msgs.append(
                    f"`{input_key}` must be one value, for a layer with an `input_block` and no `amax_cap`, but has "
                    f"shape {tuple(state[input_key].shape)}, and the layer has {self.scheme}."
                )
                return
            if self.input_scale is None:
                self.input_scale = self.weight_scale.new_empty(1)
            state[input_key] = state[input_key].float().reshape(self.input_scale.shape)
        super()._load_from_state_dict(state, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        if self.bias is not None:
            self.float_dtype = self.bias.dtype if local_metadata.get("assign_to_params_buffers") else self.float_dtype
        if own_key in missing_keys:
            missing_keys[missing_keys.index(own_key)] = key


class Linear(Fp8Layer, nn.Linear, ABC):
    """`nn.Linear` with an FP8 weight. The input is quantized on every call, and the result has the input's dtype."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **scheme: Any,
    ) -> None:
        nn.Module.__init__(self)
        Scheme(**scheme).check()
        initial = nn.Linear(in_features, out_features, bias, device, dtype)
        self.register_parameter("bias", initial.bias)
        self.adopt(self, quantize_weight("weight", initial.weight, Scheme(**scheme)), Scheme(**scheme))
