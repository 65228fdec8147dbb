"""The operators on DTensors: each rule runs its operator on this rank's shards, below autograd.

`register_sharding` could only choose placements. These rules also exchange scales, and change a block that is cut.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from ..layout import GROUP, Block
from ..ops import bias_add, dequantize, gradients, linear, quantize, scaled_mm, softmax
from ..ops.library import Function, with_all_arguments
from .blocks import ShardedBlocks, blockwise_dims
from .shards import Dims, assemble, placements_of, replicated, shard_of, sharded_dims, whole


def _like(x: DTensor, dims: Dims, shard: Tensor) -> DTensor:
    return assemble(shard, x.device_mesh, placements_of(dims), x.shape)


def _split(x: DTensor, block: Block, dims: Dims) -> tuple[Tensor, ShardedBlocks]:
    return shard_of(x, dims), ShardedBlocks(x.shape, block, x.device_mesh, dims)


def _shared_scale(shard: Tensor, blocks: ShardedBlocks, dtype: torch.dtype, amax_cap: float | None) -> DTensor:
    return blocks.join_scales(quantize.operator(shard, blocks.local_block, dtype, None, amax_cap)[1])


def _quantize(
    x: DTensor, block: Block, dtype: torch.dtype, scale: DTensor | None, amax_cap: float | None
) -> tuple[DTensor, DTensor]:
    shard, blocks = _split(x, block, blockwise_dims(x, block))
    if scale is None and not blocks.is_shared:
        q, local_scale = quantize.operator(shard, block, dtype, None, amax_cap)
        return _like(x, blocks.dims, q), blocks.join_scales(local_scale)
    if scale is None:
        scale = _shared_scale(shard, blocks, dtype, amax_cap)
    else:
        scale_dims = sharded_dims(scale)
        scale = _like(scale, scale_dims, shard_of(scale, scale_dims).clone(memory_format=torch.contiguous_format))
    local_scale, local_block = blocks.local_scale(scale)
    return _like(x, blocks.dims, quantize.operator(shard, local_block, dtype, local_scale)[0]), scale


def _dequantize(q: DTensor, scale: DTensor, block: Block, out_dtype: torch.dtype) -> DTensor:
    shard, blocks = _split(q, block, blockwise_dims(q, block))
    return _like(q, blocks.dims, dequantize.operator(shard, *blocks.local_scale(scale), out_dtype))


class _Product:
    """The shards of `x @ weight.T + bias`. The weight stays where it is, and the others come to it."""

    def __init__(self, x: DTensor, weight: DTensor, bias: DTensor | None, x_block: Block, weight_block: Block) -> None:
        last, weight_dims = x.dim() - 1, sharded_dims(weight)
        x_dims = [
            last if weight_dim == 1 else own if weight_dim is None and own != last else None
            for weight_dim, own in zip(weight_dims, blockwise_dims(x, x_block), strict=True)
        ]
        self.x, self.x_blocks = _split(x, x_block, x_dims)
        self.weight, self.weight_blocks = _split(weight, weight_block, weight_dims)
        self._mesh, self._shape = x.device_mesh, (*x.shape[:-1], weight.shape[0])
        self._placements = [
            Partial() if weight_dim == 1 else placements_of([last if weight_dim == 0 else x_dim])[0]
            for weight_dim, x_dim in zip(weight_dims, x_dims, strict=True)
        ]
        self.bias = None if bias is None else shard_of(bias, [0 if dim == 0 else None for dim in weight_dims])
        terms = math.prod(count for count, dim in zip(self._mesh.shape, weight_dims, strict=True) if dim == 1)
        if self.bias is not None and terms > 1:
            self.bias = self.bias.float() / terms

    def result(self, shard: Tensor) -> DTensor:
        return assemble(shard, self._mesh, self._placements, self._shape)


def _gemm_scale(blocks: ShardedBlocks, scale: DTensor) -> tuple[Tensor, Block]:
    local_scale, block = blocks.local_scale(scale)
    if blocks.block[1] == GROUP[1] != block[1]:
        warnings.warn(
            f"The shards of K = {blocks.shape[-1]} cut its groups of {GROUP[1]}. The result is right, but no FP8 GEMM "
            "kernel computes it. Use blocks of (1, -1), or a number of shards that keeps the groups whole.",
            stacklevel=1,
        )
    return local_scale, block


def _scaled_mm(
    a: DTensor,
    b: DTensor,
    scale_a: DTensor,
    scale_b: DTensor,
    bias: DTensor | None,
    block_a: Block,
    block_b: Block,
    out_dtype: torch.dtype,
) -> DTensor:
    product = _Product(a, b, bias, block_a, block_b)
    local_a, block_a = _gemm_scale(product.x_blocks, scale_a)
    local_b, block_b = _gemm_scale(product.weight_blocks, scale_b)
    return product.result(
        scaled_mm.operator(product.x, product.weight, local_a, local_b, product.bias, block_a, block_b, out_dtype)
    )


def _linear(
    x: DTensor,
    weight: DTensor,
    weight_scale: DTensor,
    bias: DTensor | None,
    weight_block: Block,
    input_block: Block,
    input_scale: DTensor | None,
    amax_cap: float | None,
    weight_only: bool,
) -> DTensor:
    product = _Product(x, weight, bias, input_block, weight_block)
    if input_scale is None and not weight_only and product.x_blocks.is_shared:
        input_scale, amax_cap = _shared_scale(product.x, product.x_blocks, torch.float8_e4m3fn, amax_cap), None
    x_scale, input_block = (None, input_block) if input_scale is None else _gemm_scale(product.x_blocks, input_scale)
    scale, block = _gemm_scale(product.weight_blocks, weight_scale)
    return product.result(
        linear.operator(
            product.x, product.weight, scale, product.bias, block, input_block, x_scale, amax_cap, weight_only
        )
    )


def _other_dims(x: DTensor, dim: int) -> Dims:
    return sharded_dims(x, lambda own: own != dim % x.dim())


def _softmax_rule(operator: Function) -> Function:
    def rule(x: DTensor, dim: int, dtype: torch.dtype | None) -> DTensor:
        dims = _other_dims(x, dim)
        return _like(x, dims, operator(shard_of(x, dims), dim, dtype))

    return rule


def _softmax_gradient(grad: DTensor, y: DTensor, dim: int, is_log: bool, dtype: torch.dtype) -> DTensor:
    dims = _other_dims(y, dim)
    return _like(y, dims, softmax.gradient(shard_of(grad, dims), shard_of(y, dims), dim, is_log, dtype))


def _bias_add(x: DTensor, bias: DTensor, dim: int) -> DTensor:
    dims = sharded_dims(x)
    local_bias = shard_of(bias, [0 if own == dim % x.dim() else None for own in dims])
    return _like(x, dims, bias_add.operator(shard_of(x, dims), local_bias, dim))


def _no_gradient(grad: DTensor, *settings: Any) -> DTensor:
    return replicated(gradients._no_gradient(whole(grad), *settings), grad.device_mesh)


def _on_one_mesh(operator: Any, args: tuple[Any, ...]) -> list[Any]:
    """A plain tensor of one element, such as a scale that was given as a number, counts as replicated."""
    mesh = next(x.device_mesh for x in args if isinstance(x, DTensor))
    args_on_mesh = []
    for argument, x in zip(operator._schema.arguments, args, strict=True):
        if isinstance(x, Tensor) and not isinstance(x, DTensor):
            if x.numel() != 1:
                raise TypeError(
                    f"`{argument.name}` is a plain tensor, but other arguments of {operator.name()} are DTensors. "
                    "Place it with `distribute_tensor` or `DTensor.from_local`."
                )
            x = replicated(x, mesh)
        elif isinstance(x, DTensor) and x.device_mesh != mesh:
            raise ValueError(f"`{argument.name}` is on {x.device_mesh}, but must be on {mesh} like the others.")
        args_on_mesh.append(x)
    return args_on_mesh


def _register(operator: Any, check: Function, rule: Function) -> None:
    def run(*args: Any) -> Any:
        with torch.no_grad():
            args_on_mesh = _on_one_mesh(operator, args)
            check(*args_on_mesh)  # of the whole tensors, so that every rank raises the same error
            return rule(*args_on_mesh)

    complete = with_all_arguments(operator, run)
    torch.library.register_torch_dispatch(operator, DTensor, lambda cls, func, types, args, kwargs: complete(*args))


def _cache_graphs_by_rank() -> None:
    """A traced rule holds the offset of this rank's shard. Where torch has this hash, it tells ranks apart only by
    their device, so that those on the CPU or on one GPU would load each other's graphs."""
    tensor_class: Any = DTensor
    if stable_hash := getattr(tensor_class, "_stable_hash_for_caching", None):
        tensor_class._stable_hash_for_caching = lambda x: f"{stable_hash(x)} {x.device_mesh.get_coordinate()}"


def install() -> None:
    _cache_graphs_by_rank()
    _register(quantize.operator, quantize._check, _quantize)
    _register(dequantize.operator, dequantize._check, _dequantize)
    _register(scaled_mm.operator, scaled_mm._check, _scaled_mm)
    _register(linear.operator, linear._check, _linear)
    _register(bias_add.operator, bias_add._check, _bias_add)
    for operator in softmax.operators:
        _register(operator, softmax._check, _softmax_rule(operator))
    _register(softmax.gradient, softmax._check_gradient, _softmax_gradient)
    _register(gradients._no_gradient, lambda *args: None, _no_gradient)
