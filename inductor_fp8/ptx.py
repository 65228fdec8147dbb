"""Inline PTX that the eager kernels and the Inductor lowerings share."""

# Triton's `/` is approximate, and `div.rn` is a subroutine with a slow path for every zero. With a correctly rounded
# reciprocal, one multiplication and two FMAs give the correctly rounded quotient (Markstein). Both sides are first
# scaled by the signed power of two that brings the divisor near 1, so that no reciprocal overflows.
_NORMALISE = (
    ".reg .b32 power; .reg .f32 factor, divisor; and.b32 power, {0}, 0x7F800000; sub.s32 power, 0x7F000000, power;"
    " max.s32 power, power, 0x00800000; copysign.f32 factor, {0}, power; mul.rn.f32 divisor, {0}, factor;"
)

EXACT_RECIPROCAL = "{ " + _NORMALISE.format("$1") + " rcp.rn.f32 $0, divisor; }"
"""divisor -> the third operand of `EXACT_QUOTIENT`."""

EXACT_QUOTIENT = (
    "{ " + _NORMALISE.format("$2") + " .reg .f32 x, guess, excess, refined; .reg .pred special;"
    " mul.rn.f32 x, $1, factor; mul.rn.f32 guess, x, $3; neg.f32 x, x; fma.rn.f32 excess, guess, divisor, x;"
    " neg.f32 excess, excess; fma.rn.f32 refined, excess, $3, guess;"
    # Refining turns an infinity into NaN, and there the guess is already right.
    " setp.nan.f32 special, refined, refined; selp.f32 $0, guess, refined, special; }"
)
"""(x, divisor, reciprocal) -> x / divisor, correctly rounded unless the quotient is below 1e-30."""

QUOTIENT_WITHIN_RANGE = (
    "{ .reg .f32 x, guess, excess; mul.rn.f32 guess, $1, $3; neg.f32 x, $1; fma.rn.f32 excess, guess, $2, x;"
    " neg.f32 excess, excess; fma.rn.f32 $0, excess, $3, guess; }"
)
"""(x, divisor, 1 / divisor) -> the same in half the instructions, if nothing overflows."""

_ROUND_TO_FP8 = (
    "{{ .reg .b16 codes, low, high; .reg .b32 halves; cvt.rn.satfinite.{0}x2.f32 codes, $1, $1;"
    " cvt.rn.f16x2.{0}x2 halves, codes; mov.b32 {{low, high}}, halves; cvt.f32.f16 $0, low; }}"
)
ROUND_TO_E4M3, ROUND_TO_E5M2 = _ROUND_TO_FP8.format("e4m3"), _ROUND_TO_FP8.format("e5m2")
"""fp32 -> the nearest FP8 value, as fp32. On sm_89 Triton converts by way of fp16, which would round twice."""

ROUND_TO_BF16 = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"

_WIDEN_PAIR = (
    " cvt.rn.f16x2.e4m3x2 halves, {0}; mov.b32 {{low, high}}, halves; cvt.f32.f16 first, low;"
    " cvt.f32.f16 second, high; prmt.b32 {1}, first, second, 0x7632;"
)
_REGISTERS = "{ .reg .b16 front, back, low, high; .reg .b32 halves, first, second;"
TWO_E4M3_TO_BF16 = _REGISTERS + _WIDEN_PAIR.format("$1", "$0") + " }"
FOUR_E4M3_TO_BF16 = (
    f"{_REGISTERS} mov.b32 {{front, back}}, $2;{_WIDEN_PAIR.format('front', '$0')}{_WIDEN_PAIR.format('back', '$1')} }}"
)
"""Triton's own converts each fp16 to bf16 on the slow unit that also computes exponentials."""

FAST_RECIPROCAL = "rcp.approx.ftz.f32 $0, $1;"
