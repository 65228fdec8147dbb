"""The pass that joins products with their neighbours: quantizers before and after, gates, and layers beside them.

It runs after Inductor's patterns. Until then `quantize` and `dequantize` stay whole, so that they can be seen.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import (
    PatternMatcherPass,
    compute_mutation_region_ids,
    stable_topological_sort,
)
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.fx.node import map_arg

from inductor_fp8.device import Gpu, gpu_of
from inductor_fp8.kernels import gemm_plan
from inductor_fp8.layout import COMPUTED_KINDS, GROUP
from inductor_fp8.ops import dequantize, quantize

from . import chains, decompositions, gemm_nodes, norm_groups, weight_only
from .chains import Products
from .decisions import layer_name
from .gemm import lower
from .gemm_launch import Gemm, Quantizer, Scale
from .gemm_nodes import problem_of
from .nodes import RESHAPES, arguments, before_views, has_tag, is_view, value
from .quantize import quantizer_for

_MOST_SIDE_BY_SIDE = 4  # their results are all alive at once


def _calls(graph: Graph, target: Any) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=target))


def _gpu(gemm: Gemm) -> Gpu:
    gpu = gpu_of(value(gemm.x).device)
    assert gpu is not None
    return gpu


def _share_quantizers(graph: Graph) -> None:
    first: dict[Any, Node] = {}
    for node in _calls(graph, quantize.operator):
        x, block, *recipe = arguments(node)
        if any(user.op == "output" for part in node.users for user in _consumers(part)):
            continue  # two results of the graph must not be one tensor
        if (kept := first.setdefault((x, tuple(block), *recipe, chains.region_of(node)), node)) is not node:
            for part in list(node.users):
                part.replace_input_with(node, kept)
                if (same := next(user for user in kept.users if user.args == part.args)) is not part:
                    part.replace_all_uses_with(same)
                    graph.erase_node(part)
            graph.erase_node(node)


def _consumers(node: Node) -> Iterator[Node]:
    """Those that use `node` or a view of it, views included."""
    for user in node.users:
        yield user
        if is_view(user):
            yield from _consumers(user)


def _takes_any_strides(node: Any) -> bool:
    """The graph's caller, a subgraph and a custom operator may count on the dense ones that eager mode gives."""
    is_ours = hasattr(node.target, "_inductor_lowering_function") or node.target is operator.getitem
    is_known = getattr(node.target, "namespace", "").startswith(("aten", "prims", "inductor_fp8"))
    return is_ours or (is_known and "as_strided" not in str(node.target))


def _products(graph: Graph) -> Products:
    read = ((node, gemm_nodes.read(node) or weight_only.read(node)) for node in graph.nodes)
    return {node: gemm for node, gemm in read if gemm}


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.products = graph, _products(graph)
        self._stored_anyway = set(filter(self._is_stored_anyway, _calls(graph, quantize.operator)))

    def _is_stored_anyway(self, quantizer: Node) -> bool:
        """If not, the kernel that computes the quantizer's input can quantize it as well."""
        x, block, *_ = arguments(quantizer)
        if free_symbols(value(x)) or norm_groups.follows_norm(quantizer):
            return False
        source = before_views(x)
        is_computed = has_tag(source, torch.Tag.pointwise) or chains.is_pointwise(source)
        return value(x).is_contiguous() and (
            not is_computed or tuple(block) == GROUP or chains.ending_at(x, self.products) is not None
        )

    def _with_own_quantizer(self, gemm: Gemm, products: Sequence[Node]) -> Gemm:
        source = gemm.x.args[0] if gemm.x.target is operator.getitem else None
        if source not in self._stored_anyway or set(source.users) != {gemm.x, gemm.scale.values}:
            return gemm
        x, block, dtype, given_scale, cap = arguments(source)
        kind = COMPUTED_KINDS.get(tuple(block))
        own = gemm._replace(x=x, scale=Scale(f"own {kind}", cap=cap))
        is_possible = (
            (kind, 1) == (gemm.scale.kind, gemm.scale.rows)
            and (dtype, given_scale) == (torch.float8_e4m3fn, None)
            and all(set(part.users) <= set(products) for part in source.users)
            and chains.region_of(source) == chains.region_of(products[0])
        )
        return own if is_possible and gemm_plan.should_quantize_inside(problem_of(own), _gpu(gemm)) else gemm

    def replace(self, gemm: Gemm, products: Sequence[Node], results: Sequence[Node]) -> None:
        """Have one launch compute `results`."""
        gemm, names = self._with_own_quantizer(gemm, products), [*map(layer_name, products)]
        operands: list[Node] = []
        map_arg(gemm, operands.append)

        def fused_gemm(*lowered: Any) -> Any:
            return lower(gemm_nodes.substitute(gemm, operands, lowered), names)

        examples = [*map(value, results)]
        vars(fused_gemm).update(
            _inductor_lowering_function=True, _inductor_lowering_output_metadata_fn=lambda *_: examples
        )
        with self.graph.inserting_before(min(results)):
            launch = self.graph.call_function(fused_gemm, tuple(operands))
            launch.meta = products[0].meta | {"val": examples}
            for number, result in enumerate(results):
                result.replace_all_uses_with(
                    self.graph.call_function(operator.getitem, (launch, number)), propagate_meta=True
                )
        for node in products:
            del self.products[node]
        for node in (user for part in launch.users for user in part.users if user in self.products):
            self.products[node] = gemm_nodes.read(node) or weight_only.read(node) or self.products[node]

    def fuse_quantizer(self, node: Node) -> None:
        """Into the GEMM before it."""
        x, block, dtype, given_scale, cap = arguments(node)
        if tuple(block) != GROUP or given_scale is not None or len(node.users) != 2 or len(x.users) != 1:
            return
        chain = chains.ending_at(x, self.products)
        if chain is None or not isinstance(value(x).shape[-1], int):
            return
        gemm = chain.gemm._replace(quantizer=Quantizer(dtype, cap))
        is_whole_rows = value(x).shape[-1] == problem_of(gemm).n and not free_symbols(
            value(chain.products[0]).shape[-1]
        )
        if is_whole_rows and gemm_plan.should_quantize_result(problem_of(gemm), _gpu(gemm)):
            self.replace(gemm, chain.products, [part for at in range(2) for part in node.users if part.args[1] == at])

    def fuse_gate(self, node: Node) -> None:
        chain = chains.ending_at(node, self.products)
        if chain and len(chain.products) == 2 and gemm_plan.should_pair(problem_of(chain.gemm)):
            self.replace(chain.gemm, chain.products, [node])

    def _gains_from_its_own_buffer(self, node: Node) -> bool:
        """An epilogue can only be fused into a whole buffer."""
        while len(node.users) == 1 and next(iter(node.users)).target in RESHAPES:
            node = next(iter(node.users))
        has_epilogue = any(has_tag(user, torch.Tag.pointwise) for user in node.users)
        return has_epilogue or not all(map(_takes_any_strides, _consumers(node)))

    def join_layers(self) -> None:
        groups = defaultdict(list)
        for node, gemm in self.products.items():
            if not self._gains_from_its_own_buffer(node) and not free_unbacked_symbols(value(node)):
                groups[chains.sharing_key(node, gemm)].append(node)
        for group in groups.values():
            for start in range(0, len(group) - 1, _MOST_SIDE_BY_SIDE):
                nodes = group[start : start + _MOST_SIDE_BY_SIDE]
                gemms = [self.products[node] for node in nodes]
                joined, gpu = gemms[0]._replace(layers=[gemm.layers[0] for gemm in gemms]), _gpu(gemms[0])
                if gemm_plan.cost(problem_of(joined), gpu) < sum(gemm_plan.cost(problem_of(x), gpu) for x in gemms):
                    self.replace(joined, nodes, nodes)

    def run(self) -> None:
        for node in _calls(self.graph, quantize.operator):
            self.fuse_quantizer(node)
        for node in list(self.graph.nodes):
            if chains.is_pointwise(node) and len(node.all_input_nodes) > 1 and value(node).is_floating_point():
                self.fuse_gate(node)
        self.join_layers()
        for node, gemm in list(self.products.items()):
            if gemm_nodes.read(node) is None or self._with_own_quantizer(gemm, [node]) is not gemm:
                self.replace(gemm, [node], [node])


class _Fusion(PatternMatcherPass):
    def apply(self, module: Any) -> int:
        graph = getattr(module, "graph", module)
        if _calls(graph, quantize.operator) or _products(graph):
            compute_mutation_region_ids(graph)
            _share_quantizers(graph)
            _Rewriter(graph).run()
            stable_topological_sort(graph)
            graph.eliminate_dead_code()
        return super().apply(module)


def install() -> None:
    fusion = _Fusion()
    decompositions.register_late(quantize.operator, quantizer_for, fusion)
    decompositions.register_late(dequantize.operator, lambda node: dequantize.reference, fusion)
    pass_patterns.append(fusion)
