"""Which pointwise work fuses into a template, and how it is written there."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen.triton import TritonKernelOverrides, TritonScheduling
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V

from . import sizes

_CHEAP = frozenset(
    """
    abs add and_ bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil constant
    copysign eq floor fma ge gt identity index_expr isinf isnan le load logical_and logical_not logical_or logical_xor
    lt maximum minimum mul ne neg or_ relu round sign signbit square store sub to_dtype to_dtype_bitcast trunc
    value_expr where xor
    """.split()
)
_STRAIGHT = frozenset(
    """
    erf exp exp2 floordiv inline_asm_elementwise log log2 masked mod reciprocal rsqrt sigmoid tanh truediv truncdiv
    """.split()
)
_BRANCHING = frozenset(
    """
    acos acosh asin asinh atan atan2 atanh cos cosh div_rn erfc erfinv expm1 fmod hypot lgamma log10 log1p pow remainder
    sin sinh sqrt tan
    """.split()
)
"""libdevice branches in these, so that a thread's elements cannot overlap."""

KNOWN_OPERATIONS = _CHEAP | _STRAIGHT | _BRANCHING
"""What Gluon is known to compile. Anything else runs as its own kernel."""


class TemplateResult(ir.TritonTemplateBuffer):
    """The result of one of our templates."""


class OpaqueResult(TemplateResult):
    """The result of a kernel that takes no epilogue."""


class SharesResult(OpaqueResult):
    """The result of a tuned GEMM whose K is split."""


class GemmResult(TemplateResult):
    """The result of one of our GEMM kernels."""


class FewRowsResult(GemmResult):
    """The result of the few-rows kernel."""


class HopperResult(GemmResult):
    """The result of the Hopper kernel."""


class EpilogueOverrides(TritonKernelOverrides):
    @staticmethod
    def relu(x: Any) -> Any:
        """One instruction, where Inductor's takes three."""
        is_float = x.dtype in (torch.float32, torch.bfloat16, torch.float16)
        return f"tl.maximum({x}, 0.0, tl.PropagateNan.ALL)" if is_float else TritonKernelOverrides.relu(x)

    @staticmethod
    def tanh(x: Any) -> str:
        return f"tanh_without_branches({x})" if x.dtype == torch.float32 else TritonKernelOverrides.tanh(x)


def count_operations(bodies: Iterable[Any]) -> Counter[str]:
    blocks = (block for body in bodies for block in (body.root_block, *body.subblocks.values()))
    return Counter(step.target for block in blocks for step in block.graph.nodes if step.op == "call_method")


def calls_functions(bodies: Iterable[Any]) -> bool:
    """Such as an exponential or a division."""
    return not count_operations(bodies).keys() <= _CHEAP


def is_heavy(nodes: Iterable[Any]) -> bool:
    """Whether the epilogue does more than a ReLU or a cast would, so that storing a tile takes a while."""
    operations = count_operations(node._body for node in nodes)
    return operations["load"] > 1 or not operations.keys() <= _CHEAP or operations.total() > 8


def _suits_hopper(gemm: Any, nodes: list[Any]) -> bool:
    operations = count_operations(node._body for node in nodes)
    # A lookup asserts its bounds. With that call anywhere in a kernel, ptxas serialises the tensor cores and spills.
    if not operations.keys() <= KNOWN_OPERATIONS or any(node._body.indirect_vars for node in nodes):
        return False
    # With one warp for each scheduler, a branching function takes about as long as 4096 of K. Where a tile's K loop
    # cannot hide that, a kernel of its own is faster, unless the result is so small that the launch costs more.
    branching = sum(operations[name] for name in _BRANCHING)
    k, elements = sizes.hint(gemm.inputs[0].get_size()[1]), sizes.hint(gemm.get_numel())
    return k >= 4096 * branching or elements <= 1 << 20


def reads_only_gemms(names: Iterable[str]) -> bool:
    """Whether pointwise work that reads these buffers is sure to be ready when its last GEMM is."""
    computed = [V.graph.try_get_buffer(name) for name in names if name not in V.graph.graph_inputs]
    return bool(computed) and all(isinstance(buffer, GemmResult) for buffer in computed)


def _allows_vertical(first: Any, second: Any) -> bool:
    gemm = first.get_template_node()
    if isinstance(gemm, OpaqueResult):
        return False
    if isinstance(gemm, HopperResult):
        return _suits_hopper(gemm, [*first.get_nodes()[1:], *second.get_nodes()])
    # Inductor serves templates last, when a reduction would already have taken their epilogue.
    is_epilogue = (
        gemm is None and not first.is_reduction() and reads_only_gemms(d.name for d in first.unmet_dependencies)
    )
    return not (is_epilogue and second.is_reduction())


def _allows_horizontal(first: Any, second: Any) -> bool:
    """Work that does not need the product would only hold up the storer."""
    return not any(isinstance(node.get_template_node(), HopperResult | OpaqueResult) for node in (first, second))


def _restricted(can_fuse: Any, allows: Any) -> Any:
    return lambda scheduling, first, second, *args, **kwargs: (
        allows(first, second) and can_fuse(scheduling, first, second, *args, **kwargs)
    )


def _with_merged_loops(shared_data: Any) -> Any:
    """A template writes [M, N] and its consumer may read [batch, tokens, N]. Inductor sees that they are the same
    for any other producer."""

    def merged(scheduler: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> int:
        if isinstance(first.get_template_node(), TemplateResult):
            written = {access.normalize() for access in first.read_writes.writes if isinstance(access, MemoryDep)}
            for read in second.read_writes.reads:
                if isinstance(read, MemoryDep) and read.normalize() in written:
                    return scheduler.dep_size_hint(read)
        return shared_data(scheduler, first, second, *args, **kwargs)

    return merged


def install() -> None:
    scheduler: Any = Scheduler
    scheduler.shared_data_after_reordering_loop = _with_merged_loops(scheduler.shared_data_after_reordering_loop)
    scheduling: Any = TritonScheduling
    scheduling.can_fuse_vertical = _restricted(scheduling.can_fuse_vertical, _allows_vertical)
    scheduling.can_fuse_horizontal = _restricted(scheduling.can_fuse_horizontal, _allows_horizontal)
