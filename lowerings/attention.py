"""Gives the attention in an FP8 model the arguments that it would have had in eager mode.

Transformers looks at a mask to see whether it can be dropped, but not while it is being traced. It then builds one that
is constant, and copies grouped keys and values for each head. Either keeps torch from its fastest attention kernel,
which can cost more than all of a layer's FP8 products.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from inductor_fp8 import config, notes
from inductor_fp8.device import gpu_of
from inductor_fp8.ops import linear

from . import compat
from .constants import evaluate, example, is_never_written, written_storages
from .decisions import layer_name


class _Call(NamedTuple):
    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False


def _meaning(written: set[int], mask_node: Node, queries: int, keys: int) -> str | None:
    """Whether the mask is sure to be "full" or "causal"."""
    if (mask := evaluate(mask_node, written)) is None:
        return None
    if mask.dtype != torch.bool:
        if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            return None
        mask = mask == 0
    if mask.all():
        return "full"
    is_causal = queries == keys and (mask == torch.ones(keys, keys, dtype=torch.bool, device=mask.device).tril()).all()
    return "causal" if is_causal else None


def _is_method(node: Any, *names: str) -> bool:
    """As Dynamo records it, or as an exported graph does."""
    operator = getattr(getattr(node, "target", None), "overloadpacket", None)
    is_operator = operator is not None and operator in (getattr(torch.ops.aten, name) for name in names)
    return is_operator or (isinstance(node, Node) and node.op == "call_method" and node.target in names)


def _before_repeating(node: Any, written: set[int]) -> Node | None:
    """[batch, heads, 1, keys, width], if `node` repeats each of its heads."""
    if not (_is_method(node, "reshape") and _is_method(expanded := node.args[0], "expand")):
        return None
    repeated, wide, source = (example(x) for x in (node, expanded, expanded.args[0]))
    if (repeated.dim(), wide.dim(), source.dim()) != (4, 5, 5) or not all(
        is_never_written(x, written) for x in (node, expanded)
    ):
        return None
    batch, heads, groups, keys, width = wide.shape
    expected = (batch, heads, 1, keys, width, batch, heads * groups, keys, width)
    is_repeat = all(
        statically_known_true(p == q) for p, q in zip((*source.shape, *repeated.shape), expected, strict=True)
    )
    return expanded.args[0] if is_repeat else None


def _ignores_strides(node: Node) -> bool:
    """Another kernel may lay its result out differently."""
    return all(
        _is_method(user, "contiguous", "reshape")
        or (_is_method(user, "transpose", "permute") and _ignores_strides(user))
        for user in node.users
    )


def _attend_by_groups(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """For one query a head: the heads that share keys become the queries of one head."""
    batch, heads, _, width = query.shape
    grouped = query.reshape(batch, key.shape[1], heads // key.shape[1], width)
    return F.scaled_dot_product_attention(grouped, key, value, mask, scale=scale).reshape(
        batch, heads, 1, value.shape[-1]
    )


def _simplify(graph: Graph, node: Any, meaning_of: Any, written: set[int]) -> list[str]:
    """Returns what it did."""
    call, done = _Call(*node.args, **node.kwargs), list[str]()
    query, key, value = (example(x) for x in call[:3])
    gpu = gpu_of(query.device)
    is_timed = config.takeover_everywhere or (gpu and gpu.is_hopper and query.itemsize == 2)
    is_plain = (call.dropout_p, call.is_causal, call.enable_gqa) == (0, False, False) and query.dim() == key.dim() == 4
    if not (is_timed and is_plain and call.attn_mask is not None and _ignores_strides(node)):
        return done
    mask = example(call.attn_mask)
    lengths = query.shape[2], key.shape[2]
    if meaning := all(isinstance(length, int) for length in lengths) and meaning_of(call.attn_mask, *lengths):
        call = call._replace(attn_mask=None, is_causal=meaning == "causal")
        done.append(f"{meaning} mask")
    elif mask.dim() and statically_known_true(mask.stride(-1) == 0):  # which only the unfused attention takes
        call = call._replace(attn_mask=graph.call_method("contiguous", (call.attn_mask,)))
        done.append("dense mask")
    sources, width = [_before_repeating(x, written) for x in call[1:3]], query.shape[-1]
    if all(sources) and statically_known_true(example(sources[0]).shape[1] == example(sources[1]).shape[1]):
        is_shared = statically_known_true(query.shape[1] == key.shape[1]) and query.itemsize == 2
        has_flash = isinstance(width, int) and width <= 256 and width % 8 == 0 and width == value.shape[-1]
        is_decoding = all(statically_known_true(size == 1) for size in (query.shape[2], *mask.shape[-3:-1]))
        if is_shared and (has_flash if meaning else is_decoding):
            keys, values = (graph.call_method("squeeze", (source, 2)) for source in sources)
            call = call._replace(key=keys, value=values, enable_gqa=True)
            done.append("grouped keys")
    if call.enable_gqa and not meaning:
        node.target, node.args, node.kwargs = _attend_by_groups, (*call[:4], call.scale), {}
    elif done:
        node.args, node.kwargs = call[:3], dict(zip(call._fields[3:], call[3:], strict=True))
    return done


def _rewrite(module: GraphModule) -> None:
    graph = module.graph
    # A user who chooses attention kernels may have left none that takes the new arguments.
    is_chosen = not torch.backends.cuda.flash_sdp_enabled() or any("sdpa_kernel" in x.name for x in graph.nodes)
    if not config.takeover or not graph.find_nodes(op="call_function", target=linear.operator) or is_chosen:
        return
    written = written_storages(graph)
    meaning_of = functools.cache(functools.partial(_disable_current_modes()(_meaning), written))
    attentions = (F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default)
    for node in [node for node in graph.nodes if node.target in attentions]:
        with graph.inserting_before(node):
            if example(node) is not None and (done := _simplify(graph, node, meaning_of, written)):
                notes.add(notes.Note([layer_name(node)], "attention", done))
    module.recompile()


def install() -> None:
    compat.run_before_autograd(_rewrite)
