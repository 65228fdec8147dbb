"""What the GEMM kernels share.

Each kernel is a device function, so that one source serves the eager launch and the Inductor template. One launch can
multiply the input by several layers' weights, which must have the same strides. All kernels take

    a         the input [M, K]: (pointer, row stride, K stride), or a TMA descriptor. FP8, unless its scale says not
    b         the FP8 weights [N, K]: (pointers, row stride, K stride), or (descriptors,), with one for each layer
    sizes     (M, N, K, columns). `columns` has each layer's (first column, width) in the result, the first a multiple
              of 128. Two layers with one entry are *paired*: `store` gets both products for the same columns
    scaling   (scale_a, scale_b, bias), each one of
                  ("none",)                                               as scale_a: `a` holds floats, used as they are
                  ("row", stride, pointers)                               applied after the sum
                  ("group", row stride, group stride, ROWS, pointers)     one for each ROWS rows and 128 of K
                  ("own row", cap), ("own group", cap)                    `a` holds floats to quantize. 0 is no cap
    output    whatever `store` and `prefetch` need
    store     store(values, rows, cols, mask, output), which gets each piece of the rounded result once, in a tuple
    prefetch  prefetch(rows, cols, mask, output), which may warm the L2 for loads that `store` makes
    DTYPE     what the result is rounded to

and then their config's `gemm_config.kernel_constants`. They are right at any size, and for a grid larger than needed.

The tuned kernels can split K over the grid's second dim. They then store [splits * M, N]: each split's share of the
result, with the bias in the first. The caller asks for fp32, and adds the shares up.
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
def own_span(K: tl.tensor, STEP: tl.constexpr, IS_SPLIT: tl.constexpr) -> tl.tuple:
    """Where this program's split of K starts and ends. The plan leaves each at least one step."""
    if IS_SPLIT:
        steps, split, splits = tl.cdiv(K, STEP), tl.program_id(1), tl.num_programs(1)
        span = split * steps // splits * STEP, tl.minimum((split + 1) * steps // splits * STEP, K)
    else:
        span = 0, K
    return span


@triton.jit
def rows_of_share(rows: tl.tensor, M: tl.tensor, IS_SPLIT: tl.constexpr) -> tl.tensor:
    return rows + tl.program_id(1) * M if IS_SPLIT else rows


@triton.jit
def find_layer(sizes: tl.tuple, col: tl.tensor) -> tl.tuple:
    """The layer that a column of the result belongs to, its place there, and that layer's width."""
    layer, within, width = col * 0, col, sizes[3][0][1]
    for later in tl.static_range(1, len(sizes[3])):
        first, its_width = sizes[3][later]
        layer += (col >= first).to(layer.dtype)
        within, width = tl.where(col >= first, col - first, within), tl.where(col >= first, its_width, width)
    return layer, within, width


@triton.jit
def pick(options: tl.tuple, layer: tl.tensor) -> tl.tensor:
    chosen = options[0]
    for later in tl.static_range(1, len(options)):
        if layer == later:
            chosen = options[later]
    return chosen


@triton.jit
def load_by_row(
    vector: tl.tuple, layer: tl.tensor, rows: tl.tensor, size: tl.tensor, ABSENT: tl.constexpr
) -> tl.tensor:
    if vector[0] == "row":
        values = tl.load(pick(vector[2], layer) + rows.to(tl.int64) * vector[1], rows < size, 0.0).to(tl.float32)
    else:
        values = (rows * 0 + ABSENT).to(tl.float32)
    return values


@triton.jit
def load_by_column(scaling: tl.tuple, layer: tl.tensor, cols: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The weight's scale and the bias."""
    biased = tl.where(tl.program_id(1) == 0, width, 0)
    return load_by_row(scaling[1], layer, cols, width, 1), load_by_row(scaling[2], layer, cols, biased, 0)


@triton.jit
def group_scales(scale: tl.tuple, layer: tl.tensor, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Pointers."""
    return pick(scale[4], layer) + ((rows // scale[3]).to(tl.int64) * scale[1] + tl.cast(k >> 7, tl.int64) * scale[2])


@triton.jit
def scale_and_round(total: tl.tensor, scale_a: tl.tensor, by_column: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    scale_b, bias = by_column
    return tl.fma(total * scale_a[:, None], scale_b[None, :], bias[None, :]).to(DTYPE)


@triton.jit
def in_bounds(rows: tl.tensor, cols: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    return (rows < sizes[0]) & (cols < sizes[1])
