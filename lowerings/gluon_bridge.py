"""Lets Inductor compile a Gluon kernel. The generated module imports this, so it takes effect in compile workers too.

Both patches only give meaning to calls that would fail without them.
"""

from typing import Any

import triton.language as tl
from torch._inductor.runtime import triton_heuristics
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language._semantic import GluonSemantic
from triton.experimental.gluon.language.nvidia.hopper import tma

from inductor_fp8.kernels.descriptors import OPERAND_LAYOUTS

__all__ = ["describe_on_device", "gluon"]

_FOR_FP8, _FOR_16_BITS = map(gl.constexpr, OPERAND_LAYOUTS.values())
_NO_LAYOUT = object()
_triton_source = triton_heuristics.ASTSource
_gluon_full, _gluon_broadcast = GluonSemantic.full, GluonSemantic.broadcast_impl_shape


@gluon.jit
def describe_on_device(
    pointer: gl.tensor, rows: gl.tensor, k: gl.tensor, row_stride: gl.tensor, BOX_ROWS: gl.constexpr
) -> gl.base_value:
    LAYOUT: gl.constexpr = _FOR_FP8 if pointer.dtype.element_ty.is_fp8() else _FOR_16_BITS
    return tma.make_tensor_descriptor(pointer, [rows, k], [row_stride, 1], [BOX_ROWS, 128], LAYOUT)


def _with_layout(kind: str) -> str:
    if not (kind.startswith("tensordesc") and kind.endswith("]>")):
        return kind
    return f"{kind[:-1]},{OPERAND_LAYOUTS[1 if 'fp8' in kind else 2]!r}>"


def _source(function: Any, signature: dict[str, str], *args: Any, **kwargs: Any) -> Any:
    if not (hasattr(function, "is_gluon") and function.is_gluon()):
        return _triton_source(function, signature, *args, **kwargs)
    with_layouts = {name: _with_layout(kind) for name, kind in signature.items()}
    return GluonASTSource(function, with_layouts, *args, **kwargs)


# Inductor writes an epilogue in Triton, where constants and scalars are spread over a shape with no layout named.
# Gluon needs one for that, but not for a scalar, and every operation broadcasts scalars by itself.


def _full(semantic: Any, shape: Any, value: Any, dtype: Any, layout: Any = _NO_LAYOUT) -> tl.tensor:
    if layout is _NO_LAYOUT:
        return semantic.make_scalar(value, dtype)
    return _gluon_full(semantic, shape, value, dtype, layout)


def _broadcast(semantic: Any, value: tl.tensor, shape: Any) -> tl.tensor:
    return _gluon_broadcast(semantic, value, shape) if value.type.is_block() else value


triton_heuristics.ASTSource = _source
GluonSemantic.full, GluonSemantic.broadcast_impl_shape = _full, _broadcast
