"""The arithmetic of softmax, log-softmax and their gradients.

All four first summarise each slice as a peak and a total, and then map every element with those. `operands` are
`(x,)`, or `(grad, y)` for a gradient, whose peak is 0. MATH is (is log, is exact): a 16-bit result need not be exact.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _exp(x: tl.tensor, MATH: tl.tuple, SHIFT: tl.constexpr = 0) -> tl.tensor:
    return libdevice.exp(x) if MATH[1] else tl.exp2(tl.fma(x, _LOG2_E, SHIFT))


@triton.jit
def _term(shifted: tl.tensor, MATH: tl.tuple) -> tl.tensor:
    """The hardware's exp2 flushes what would be a bf16 subnormal, so terms are 2^24 too large, which cancels."""
    return _exp(shifted, MATH, 0.0 if MATH[0] else 24.0)


@triton.jit
def only_where(exists: tl.tensor, operands: tl.tuple) -> tl.tuple:
    """Elsewhere, values that add nothing to a summary."""
    if len(operands) == 2:
        operands = (tl.where(exists, operands[0], 0), tl.where(exists, operands[1], 0))
    else:
        operands = (tl.where(exists, operands[0], float("-inf")),)
    return operands


@triton.jit
def empty_summary(zeros: tl.tensor) -> tl.tuple:
    """With a finite peak, a piece that is all -inf has the total 0, and not NaN."""
    LOWEST: tl.constexpr = -1.7976931348623157e308 if zeros.dtype == tl.float64 else -3.4028234663852886e38
    return tl.full(zeros.shape, LOWEST, zeros.dtype), zeros


@triton.jit
def _peak(tiles: tl.tuple) -> tl.tensor:
    peak = tiles[0][0]
    for step in tl.static_range(1, len(tiles)):
        peak = tl.maximum(peak, tiles[step][0])
    return peak


@triton.jit
def _total(tiles: tl.tuple, peak: tl.tensor, MATH: tl.tuple) -> tl.tensor:
    for step in tl.static_range(len(tiles)):
        if len(tiles[step]) == 1:
            term = _term(tiles[step][0] - peak, MATH)
        else:
            term = tiles[step][0] if MATH[0] else tiles[step][0] * tiles[step][1]
        if step == 0:
            total = term
        else:
            total += term
    return total


@triton.jit
def summarise(tiles: tl.tuple, MATH: tl.tuple) -> tl.tuple:
    """Of the slices in a tuple of tiles, each of which is a tuple of operands."""
    peak = tl.max(_peak(tiles), 1, keep_dims=True)
    peak = tl.zeros_like(peak) if len(tiles[0]) == 2 else tl.maximum(peak, empty_summary(peak)[0])
    totals = _total(tiles, peak, MATH)
    if MATH[1] and totals.shape[1] > 4:  # a thread adds its values one by one, where torch's warp adds them in pairs
        totals = totals.to(tl.float64)
    return peak, tl.sum(totals, 1, keep_dims=True).to(peak.dtype)


@triton.jit
def accumulate(running: tl.tuple, tiles: tl.tuple, MATH: tl.tuple) -> tl.tuple:
    """`running` has a summary for each position of a tile, so that threads need not talk until `combine`."""
    peak, total = running
    if len(tiles[0]) == 1:
        peak = tl.maximum(peak, _peak(tiles))
        total *= _exp(running[0] - peak, MATH, 0.0)
    return peak, total + _total(tiles, peak, MATH)


@triton.jit
def combine(peaks: tl.tensor, totals: tl.tensor, MATH: tl.tuple) -> tl.tuple:
    """One summary from those along dim 1."""
    peak = tl.max(peaks, 1, keep_dims=True)
    return peak, tl.sum(totals * _exp(peaks - peak, MATH, 0.0), 1, keep_dims=True)


@triton.jit
def result_of(operands: tl.tuple, summary: tl.tuple, MATH: tl.tuple) -> tl.tensor:
    peak, total = summary
    if len(operands) == 2:
        grad, y = operands
        result = tl.fma(_exp(y, MATH, 0.0), -total, grad) if MATH[0] else y * (grad - total)
    elif MATH[0]:
        result = operands[0] - peak - tl.log(total)
    else:
        term, inverse = _term(operands[0] - peak, MATH), 1 / total
        result = term * inverse
        if MATH[1]:  # a Newton step, to the quotient that a true division would give
            result = tl.fma(tl.fma(-result, total, term), inverse, result)
    return result
