"""Instructions and small functions that Triton lacks. They work in Triton and in Gluon kernels."""

from typing import Any

import triton
import triton.language as tl

from .. import ptx

_EXACT_QUOTIENT, _EXACT_RECIPROCAL = tl.constexpr(ptx.EXACT_QUOTIENT), tl.constexpr(ptx.EXACT_RECIPROCAL)
_ROUND_TO_E4M3, _ROUND_TO_E5M2 = tl.constexpr(ptx.ROUND_TO_E4M3), tl.constexpr(ptx.ROUND_TO_E5M2)
_TWO_E4M3_TO_BF16, _FOUR_E4M3_TO_BF16 = tl.constexpr(ptx.TWO_E4M3_TO_BF16), tl.constexpr(ptx.FOUR_E4M3_TO_BF16)
_FAST_RECIPROCAL = tl.constexpr(ptx.FAST_RECIPROCAL)
_QUOTIENT_WITHIN_RANGE, _ROUND_TO_BF16 = tl.constexpr(ptx.QUOTIENT_WITHIN_RANGE), tl.constexpr(ptx.ROUND_TO_BF16)


@triton.jit
def wait_for_previous_kernel() -> None:
    """With programmatic dependent launch, a kernel starts before the one ahead of it ends. Until this returns it
    must not touch global memory: even its own output may be memory that the previous kernel still uses."""
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def let_next_kernel_start() -> None:
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def hide_constant(bound: tl.tensor) -> tl.tensor:
    """Adds a program id that is 0. A loop with a known bound is unrolled or flattened, and then ptxas spills."""
    return bound + tl.program_id(2)


@triton.jit
def take_turn(OVERLAPS: tl.constexpr) -> None:
    """The first line of a kernel that may be launched to overlap."""
    if OVERLAPS:
        wait_for_previous_kernel()
        let_next_kernel_start()


@triton.jit
def prefetch_to_l2(pointer: tl.tensor, mask: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0",
        "=r,l,r",
        [pointer, mask.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_run_to_l2(pointer: tl.tensor, size: tl.tensor) -> None:
    """Both must be multiples of 16 bytes. A size of 0 or less fetches nothing."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r",
        [pointer, size.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _run(CODE: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(CODE, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def divide_exactly(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`x / divisor` in fp32, correctly rounded, and cheap where many `x` share a divisor."""
    operands = (x, divisor, _run(_EXACT_RECIPROCAL, divisor))
    return tl.inline_asm_elementwise(_EXACT_QUOTIENT, "=f,f,f,f", operands, tl.float32, is_pure=True, pack=1)


@triton.jit
def divide_within_range(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """The same with no subroutine, for a divisor of 1e-18 to 1e36 or infinity that makes no finite `x` overflow."""
    finite, guess = tl.minimum(divisor, 3.4028234663852886e38), _run(_FAST_RECIPROCAL, divisor)  # 0 * inf is NaN
    operands = (x, finite, tl.fma(guess, tl.fma(-finite, guess, 1.0), guess))  # as `rcp.rn` computes it in this range
    return tl.inline_asm_elementwise(_QUOTIENT_WITHIN_RANGE, "=f,f,f,f", operands, tl.float32, is_pure=True, pack=1)


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The fp32 values that `x` would have as DTYPE. A lone value would be converted on the slow unit."""
    return _run(_ROUND_TO_BF16, x) if DTYPE.is_bf16() else x.to(DTYPE).to(tl.float32)


@triton.jit
def widen_fp8(x: tl.tensor, DTYPE: tl.constexpr, TOGETHER: tl.constexpr = 4) -> tl.tensor:
    """TOGETHER is how many values a load leaves in one register. Regrouping them costs more than widening."""
    if x.dtype.is_fp8e4nv() and DTYPE.is_bf16():
        if TOGETHER == 2:
            x = tl.inline_asm_elementwise(_TWO_E4M3_TO_BF16, "=r,h", [x], tl.bfloat16, is_pure=True, pack=2)
        else:
            x = tl.inline_asm_elementwise(_FOUR_E4M3_TO_BF16, "=r,=r,r", [x], tl.bfloat16, is_pure=True, pack=4)
    return x.to(DTYPE)


def _is_for_sm89(_semantic: Any = None) -> tl.constexpr:
    """Triton's own `target_info` asks the driver, which fails in Inductor's forked compile workers."""
    return tl.constexpr(_semantic is not None and _semantic.builder.options.arch == "sm89")


vars(_is_for_sm89)["__triton_builtin__"] = True  # which gets it `_semantic`, except in the interpreter


@triton.jit
def cast_to_fp8(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From fp32, with one rounding, saturating."""
    if _is_for_sm89():
        x = _run(_ROUND_TO_E5M2 if DTYPE.is_fp8e5() else _ROUND_TO_E4M3, x)
    return x.to(DTYPE)


@triton.jit
def tanh_without_branches(x: tl.tensor) -> tl.tensor:
    """Within 3e-7, relatively. libdevice branches between two such forms, which keeps elements from overlapping."""
    square = x * x
    series = ((0.01564024016 * square - 0.05223096535) * square + 0.1331351846) * square - 0.3333262205
    far = 1 - 2 * _run(_FAST_RECIPROCAL, 1 + tl.exp2(tl.abs(x) * 2.885390082))
    return tl.where(square < 0.36, x * tl.fma(series, square, 1.0), tl.where(x < 0, -far, far))
