"""What the GEMM kernels share.

Each kernel is a device function, so that one source serves the eager launch and the Inductor template. All take

    a, b      the FP8 operands [M, K] and [N, K]: each (pointer, row stride, K stride), or a TMA descriptor
    sizes     (M, N, K)
    scaling   (scale_a, scale_b) or (scale_a, scale_b, bias), each a (pointer, stride) vector
    output    whatever `store` and `prefetch` need
    store     store(values, rows, cols, mask, output), which gets each piece of the rounded result once
    prefetch  prefetch(rows, cols, mask, output), which may warm the L2 for loads that `store` makes
    DTYPE     what the result is rounded to

and then the fields of their config in `gemm_plan`. They are right at any size, and for a grid larger than needed.
"""

import triton
import triton.language as tl


@triton.jit
def tile_position(tile: tl.tensor, tiles_down: tl.tensor, tiles_across: tl.tensor, group: tl.tensor) -> tl.tuple:
    """Walk down `group` tiles before moving right, so that the tiles in flight share their operands in the L2."""
    first = tile // (group * tiles_across) * group
    height = tl.minimum(tiles_down - first, group)
    within = tile % (group * tiles_across)
    return first + within % height, within // height


@triton.jit
def load_vector(vector: tl.tuple, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(vector[0] + index.to(tl.int64) * vector[1], index < size).to(tl.float32)


@triton.jit
def load_scaling(scaling: tl.tuple, rows: tl.tensor, cols: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    scale_a, scale_b = load_vector(scaling[0], rows, sizes[0]), load_vector(scaling[1], cols, sizes[1])
    bias = load_vector(scaling[2], cols, sizes[1]) if len(scaling) == 3 else (cols * 0).to(tl.float32)
    return scale_a, scale_b, bias


@triton.jit
def scale_and_round(
    total: tl.tensor, scale_a: tl.tensor, scale_b: tl.tensor, bias: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    return tl.fma(total * scale_a[:, None], scale_b[None, :], bias[None, :]).to(DTYPE)


@triton.jit
def in_bounds(rows: tl.tensor, cols: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    return (rows < sizes[0]) & (cols < sizes[1])
