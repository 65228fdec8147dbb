"""A cheaper GELU and SiLU for the epilogue of a GEMM with a 16-bit result.

Each instruction of an epilogue delays the multipliers, and libdevice's functions take many. These forms need one
exponential, and never subtract nearly equal numbers, so they stay within one unit in the last place even in the
negative tail, where torch's GELU does not.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import lowering
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunction, Ignored, KeywordArg, Match, register_graph_pattern
from torch._inductor.virtualized import ops
from torch.fx import Node

from inductor_fp8 import ptx
from inductor_fp8.device import gpu_of
from inductor_fp8.formats import SIXTEEN_BITS
from inductor_fp8.ops import linear, scaled_mm

from .arithmetic import define_pointwise, run_ptx
from .nodes import CAST

aten = torch.ops.aten
_PASSING_ON = (CAST, aten.view.default, aten.reshape.default)
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715

# log2 of the normal distribution's tail beyond t, highest power first. A minimax fit: the tail's relative error is
# 3e-4 up to t = 5.8, where fp16 ends, and 2.4e-3 up to 13.5, where bf16 does. Past that it only falls further.
_LOG2_TAIL = (-4.4784207e-7, 2.355785e-5, -5.1760592e-4, 6.2864986e-3, -4.7890119e-2, -0.46611485, -1.1480256, -1.0)


def _constant(value: float) -> Any:
    return ops.constant(value, torch.float32)


def _erf_form(x: Any) -> Any:
    distance, zero, one = ops.abs(x), _constant(0.0), _constant(1.0)
    tail = ops.exp2(functools.reduce(lambda total, term: total * distance + term, map(_constant, _LOG2_TAIL)))
    return x * ops.where(ops.lt(x, zero), tail, one - tail)


def _times_sigmoid(x: Any, exponent: Any) -> Any:
    return x * run_ptx(ptx.FAST_RECIPROCAL, _constant(1.0) + ops.exp2(exponent))


def _tanh_form(x: Any) -> Any:
    """(1 + tanh(u)) / 2 is the sigmoid of 2u."""
    linear = -2 * math.log2(math.e) * _TANH_SCALE
    return _times_sigmoid(x, x * (x * x * _constant(linear * _TANH_CUBIC) + _constant(linear)))


def _define(name: str, meaning: Callable[[Tensor], Tensor], form: Callable[[Any], Any]) -> Any:
    """One operator that ends in 16 bits: Inductor would cut so long an expression in two, at an fp32 temporary."""

    def lower(x: Any, dtype: torch.dtype) -> Any:
        activate = lambda value: ops.to_dtype(form(ops.to_dtype(value, torch.float32)), dtype)  # noqa: E731
        return lowering.make_pointwise(activate, override_return_dtype=dtype)(x)

    schema = f"{name}(Tensor x, ScalarType dtype) -> Tensor"
    return define_pointwise(schema, lambda x, dtype: meaning(x.float()).to(dtype), lower)


operators = _GELU, _GELU_TANH, _SILU = (
    _define("gelu", F.gelu, _erf_form),
    _define("gelu_tanh", functools.partial(F.gelu, approximate="tanh"), _tanh_form),
    _define("silu", F.silu, lambda x: _times_sigmoid(x, x * _constant(-math.log2(math.e)))),
)


def _patterns() -> list[tuple[Any, Any]]:
    mul, add = (functools.partial(CallFunction, target) for target in (aten.mul.Tensor, aten.add.Tensor))
    x = KeywordArg("x")
    # torch's decomposition multiplies, and Transformers' "gelu_new" calls pow.
    cubes = (mul(mul(x, x), x), CallFunction(aten.pow.Tensor_Scalar, x, 3.0))
    curves = [(CallFunction(aten.erf.default, mul(x, 0.7071067811865476)), _GELU)]
    curves += [
        (CallFunction(aten.tanh.default, mul(add(x, mul(c, _TANH_CUBIC)), _TANH_SCALE)), _GELU_TANH) for c in cubes
    ]
    forms = [(mul(mul(x, 0.5), add(curve, 1)), operator) for curve, operator in curves]
    denominator = add(CallFunction(aten.exp.default, CallFunction(aten.neg.default, x)), 1)
    forms += [
        (CallFunction(aten.div.Tensor, x, denominator), _SILU),
        (mul(x, CallFunction(aten.sigmoid.default, x)), _SILU),
    ]
    return [*forms, *((CallFunction(CAST, form, Ignored()), operator) for form, operator in forms)]


def _is_sixteen_bit_epilogue(match: Match) -> bool:
    source = match.kwargs["x"]
    while getattr(source, "target", None) in _PASSING_ON:
        source = source.args[0]
    return (
        getattr(source, "target", None) in (scaled_mm.operator, linear.operator)
        and gpu_of(source.meta["val"].device) is not None
        and match.output_node().meta["val"].dtype in SIXTEEN_BITS
    )


def _replace(operator: Any, match: Match, x: Node) -> None:
    dtype = match.output_node().meta["val"].dtype
    match.replace_by_example(lambda x: operator(x, dtype), [x])


def install() -> None:
    for pattern, operator in _patterns():
        # After the takeovers, so that their GEMMs count too.
        register = register_graph_pattern(pattern, _is_sixteen_bit_epilogue, pass_dict=pass_patterns[1])
        register(functools.partial(_replace, operator))
