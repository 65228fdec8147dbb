"""The lowering of `scaled_mm`, weight-only `linear` and fused chains to the GEMM templates."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V, ops
from torch.utils._pytree import tree_map_only

from inductor_fp8.device import Gpu, gpu_of
from inductor_fp8.kernels import gemm_config, gemm_plan
from inductor_fp8.kernels.gemm_plan import FEW_ROWS, MOST_TUNED_SIZE
from inductor_fp8.layout import COMPUTED_KINDS, ceil_div
from inductor_fp8.ops import linear, quantize, scaled_mm

from . import gemm_nodes, prologue, sizes
from .arithmetic import lower_round_to
from .decisions import layer_name
from .gemm_launch import Gemm, Layer, Scale, Value
from .gemm_template import PRODUCT, Job, emit_gemm
from .template import call_eager, in_memory


def _as_matrix(x: Any) -> Any:
    return in_memory(x, [sympy_product(x.get_size()[:-1]), x.get_size()[-1]])


def _as_vector(x: Any) -> Any:
    return None if x is None else in_memory(x, [x.get_numel()])


def _stored(scale: Scale) -> Scale:
    return scale._replace(values=(_as_matrix if scale.kind == "group" else _as_vector)(scale.values))


def _is_aligned(x: Any, unit: int = 16) -> bool:
    """`gemm_plan.has_aligned_rows`, for sizes that may be symbolic."""
    (_, k), (row_stride, k_stride) = x.get_size(), x.get_stride()
    return (
        x.get_name() not in V.graph.unaligned_buffers
        and k_stride == 1
        and sizes.holds(sympy.Ge(row_stride, k))
        and all(sizes.is_multiple(size, unit) for size in (k, row_stride, x.get_layout().offset))
    )


def _loaded(operand: Any) -> Any:
    operand.realize()  # the storer has no time to compute it
    return prologue.pin(operand)[0]


def _run_steps(gemm: Gemm, shape: Sequence[sympy.Expr]) -> Any:
    """Their last result, unrealised, over products that the kernel holds in registers."""

    def product(number: int) -> Any:
        return ir.Pointwise.create(
            device=gemm.x.get_device(),
            dtype=gemm.dtype,
            inner_fn=lambda index: ops.load(f"{PRODUCT}{number}", sympy.Integer(0)),
            ranges=shape,
        )

    values = {number: product(number) for number in range(len(gemm.layers))}
    for step in gemm.steps:
        args, kwargs = tree_map_only(ir.TensorBox, _loaded, (step.args, step.kwargs))
        args, kwargs = tree_map_only(Value, lambda x: values[x.number], (args, kwargs), lambda x: isinstance(x, Value))
        values[step.result] = lowering.lowerings[step.target](*args, **kwargs)
    return list(values.values())[-1]


def _plan(problem: gemm_config.Problem, a: Any, gpu: Gpu) -> gemm_config.Variants:
    m, k = map(sympy.sympify, a.get_size())
    variants = [(None, gemm_plan.plan(problem, gpu))] if m.is_number else gemm_plan.plan_dynamic(problem, gpu)
    for limit in (FEW_ROWS, MOST_TUNED_SIZE):
        sizes.holds(sympy.Le(m, limit))  # so that the other side gets its own graph

    def adjusted(config: gemm_config.Config) -> gemm_config.Config:
        if not isinstance(config, gemm_config.FewRows):
            return config
        config = config._replace(has_tail=config.has_tail or not k.is_number)
        follows_inductor = isinstance(V.graph.try_get_buffer(a.get_name()), ir.ComputedBuffer)
        return gemm_plan.with_prefetch(config, problem) if follows_inductor else config

    return [(most, adjusted(config)) for most, config in variants]


def _added_up(shares: Any, job: Job) -> Any:
    """As pointwise work, in the eager kernel's order."""
    m = job.problem.m
    total = functools.reduce(lowering.add, (lowering.slice_(shares, 0, at * m, at * m + m) for at in range(job.splits)))
    if job.gemm.dtype != torch.float32:
        total = lowering.to_dtype(lower_round_to(total, job.gemm.dtype), job.gemm.dtype)
    return total


def lower(gemm: Gemm, names: Sequence[str]) -> list[Any]:
    """Returns each layer's product, or the steps' result, or that quantized and its scale."""
    from inductor_fp8.kernels.trust import tuned_kernels_work  # imports Triton

    device, leading = gemm.x.get_device(), gemm.x.get_size()[:-1]
    gpu, columns = gpu_of(device), gemm.columns(lambda weight: weight.get_size())
    assert gpu is not None
    layers = [Layer(_as_matrix(weight), _stored(scale), _as_vector(bias)) for weight, scale, bias in gemm.layers]
    a, n = _as_matrix(gemm.x), sum(columns[-1])
    is_aligned = all(map(_is_aligned, (a, *(layer.weight for layer in layers)))) and tuned_kernels_work(device)
    if gemm.scale.kind.startswith("own ") and not is_aligned:
        kind = gemm.scale.kind.removeprefix("own ")
        block = next(block for block in COMPUTED_KINDS if COMPUTED_KINDS[block] == kind)
        q, scale = call_eager(quantize.operator, gemm.x, block, torch.float8_e4m3fn, None, gemm.scale.cap)
        return lower(gemm._replace(x=q, scale=Scale(kind, scale)), names)

    m, k = a.get_size()
    sizes.is_multiple(n, 16)  # once known, it lets the stores be wide
    dtypes = a.get_dtype(), layers[0].weight.get_dtype()
    problem = gemm.problem([*map(sizes.hint, (m, n, k))], dtypes, is_aligned, sizes.are_static(m, n, k))
    stored = gemm._replace(x=a, scale=_stored(gemm.scale), layers=layers)
    if problem.a_scale == "group":
        problem = problem._replace(has_aligned_scales=_is_aligned(stored.scale.values, 4))
    chain = _run_steps(gemm, [*leading, n]) if gemm.steps or gemm.quantizer else None
    job = Job(stored, columns, chain and lowering.view(chain, [m, n]), problem, _plan(problem, a, gpu), gpu, names)
    if chain is None:
        result = lowering.view(emit_gemm(job) if job.splits == 1 else _added_up(emit_gemm(job), job), [*leading, n])
        return (
            [lowering.slice_(result, -1, first, first + width) for first, width in columns] if layers[1:] else [result]
        )
    if not gemm.quantizer:
        return [lowering.view(emit_gemm(job), chain.get_size())]
    scale_shape = [*chain.get_size()[:-1], sizes.in_integers(ceil_div(n, 128))]
    scales = lowering.empty_strided(scale_shape, None, dtype=torch.float32, device=device)
    return [lowering.view(emit_gemm(job, in_memory(scales)), chain.get_size()), scales]


def _lower_operator(*arguments: Any) -> Any:
    node = V.graph.current_node
    if (gemm := gemm_nodes.read(node)) is None:
        return call_eager(node.target, *arguments)
    return lower(gemm_nodes.substitute(gemm, node.args, arguments), [layer_name(node)])[0]


def install() -> None:
    for operator in (scaled_mm.operator, linear.operator):
        lowering.register_lowering(operator, type_promotion_kind=None)(_lower_operator)
