"""`nn.MultiheadAttention` with its projections in FP8. torch's own uses the weights without calling a layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .linear import Fp8Weight, Linear, Scheme


def _as_additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
        if mask.dtype == torch.bool
        else mask.to(dtype)
    )


class MultiheadAttention(nn.MultiheadAttention):
    """Made by `fp8.convert`. The packed query, key and value weights become the FP8 layer `in_proj`."""

    in_proj: Linear

    @staticmethod
    def supports(attention: nn.MultiheadAttention) -> bool:
        return attention._qkv_same_embed_dim and attention.bias_k is None and not attention.add_zero_attn

    @classmethod
    def adopt(cls, attention: Any, weight: Fp8Weight, scheme: Scheme) -> None:
        in_proj = nn.Module().train(attention.training)
        in_proj.register_parameter("bias", attention._parameters.pop("in_proj_bias"))
        Linear.adopt(in_proj, weight, scheme)
        del attention._parameters["in_proj_weight"]
        attention.__class__ = cls
        attention.in_proj = in_proj

    @property
    def in_proj_weight(self) -> Tensor:  # type: ignore[override]
        return self.in_proj.weight

    @property
    def in_proj_bias(self) -> Tensor | None:  # type: ignore[override]
        return self.in_proj.bias

    def _project(self, inputs: tuple[Tensor, Tensor, Tensor]) -> list[Tensor]:
        layer = self.in_proj
        if inputs[0] is inputs[1] is inputs[2]:
            return list(layer(inputs[0]).chunk(3, -1))
        if layer.scheme.weight_block[0] != 1:  # a scale may span two of the three weights
            return [layer(x).chunk(3, -1)[part] for part, x in enumerate(inputs)]
        biases = (None,) * 3 if layer.bias is None else layer.bias.chunk(3)
        return list(map(layer.multiply, inputs, layer.fp8_weight.chunk(3), layer.weight_scale.chunk(3), biases))

    def _merge(self, attn_mask: Tensor | None, key_padding_mask: Tensor | None, q: Tensor) -> Tensor | None:
        """One additive mask that broadcasts to [batch, heads, queries, keys]."""
        mask = None if attn_mask is None else _as_additive(attn_mask, q.dtype)
        if mask is not None and mask.dim() == 3:
            mask = mask.unflatten(0, q.shape[:2])
        if key_padding_mask is not None:
            padding = _as_additive(key_padding_mask, q.dtype).reshape(q.shape[0], 1, 1, key_padding_mask.shape[-1])
            mask = padding if mask is None else mask + padding
        return mask

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("`is_causal` only describes `attn_mask`. Pass the mask as well.")
        is_batched = query.dim() == 3
        batch_dim = 0 if self.batch_first else 1
        q, k, v = (
            (x.movedim(batch_dim, 0) if is_batched else x[None]).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for x in self._project((query, key, value))
        )
        dropout = self.dropout if self.training else 0.0
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if is_causal else self._merge(attn_mask, key_padding_mask, q)
        weights = None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            heads = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
        merged = heads.transpose(1, 2).flatten(2)
        if is_batched:
            return self.out_proj(merged.movedim(0, batch_dim)), weights
        return self.out_proj(merged[0]), None if weights is None else weights[0]
