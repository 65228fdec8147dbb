"""A call for each kernel and each way through it, at sizes that fit no tile. Run as a script, it makes those of one
family, eager and compiled."""

import functools
import sys

import torch
import torch.nn.functional as F

import inductor_fp8 as fp8

from .batches import make_batch

ROW, GROUP, BLOCK = (1, -1), (1, 128), (128, 128)


def _floats(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _product(m, n, k, block_a=ROW, block_b=ROW):
    (a, scale_a), (b, scale_b) = fp8.quantize(_floats(m, k), block_a), fp8.quantize(_floats(n, k), block_b)

    def layer(residual, *operands):
        return fp8.scaled_mm(*operands, block_a=block_a, block_b=block_b).relu() + residual

    return layer, _floats(m, n), a, b, scale_a, scale_b, _floats(n)


def _linear(m, n, k, input_block):
    return functools.partial(fp8.linear, input_block=input_block), _floats(m, k), *fp8.quantize(_floats(n, k))


def _gated(m, n, k):
    def block(x, *weights):
        normed = F.rms_norm(x, (k,))
        gate, up = (fp8.linear(normed, *weights[at : at + 2], input_block=GROUP) for at in (0, 2))
        return fp8.quantize(F.silu(gate) * up, GROUP)

    return block, _floats(m, k), *fp8.quantize(_floats(n, k)), *fp8.quantize(_floats(n, k))


def _side_by_side(m, widths, k):
    """Only a compiled graph joins them, and leaves whole tiles in the gap between them."""

    def layers(a, scale, *weights):
        return [fp8.scaled_mm(a, weights[at], scale, weights[at + 1]).amax(0) for at in (0, 2)]

    return layers, *(x for rows in (m, *widths) for x in fp8.quantize(_floats(rows, k)))


def _quantize(m, k, block):
    def there_and_back(x):
        q, scale = fp8.quantize(x, block)
        return q, scale, fp8.dequantize(q, scale, block)

    return there_and_back, _floats(m, k)


def _packed(m, k, row_dim):
    def there_and_back(x):
        if row_dim is None:
            return (packed := fp8.pack_rowwise(x)), fp8.unpack_rowwise(packed)
        joined = torch.cat([fp8.pack_padded(x, True, row_dim)] * 2, -1)
        return joined, fp8.unpack_padded(joined, True, row_dim, output_last_dim=2 * k)

    return there_and_back, _floats(m, k)


def _reorder(is_broadcast, is_in_parts=False, lengths=(0, 1, 1029, 2057), tables=5):
    source, target, batch, count, rows = make_batch([3, 0, 9], tables, lengths, is_broadcast)
    split = int(source[3 * tables])

    def reorder(source, values, target, batch):
        if not is_in_parts:
            return fp8.reorder_batched_ad_indices(source, values, target, batch, 12, is_broadcast, len(rows))
        parts = [values[:split], values[:0], values[split:]]
        return fp8.cat_reorder_batched_ad_indices(source, parts, target, batch, 12, False, len(rows))

    return reorder, source.cuda(), _floats(count), target.cuda(), batch.cuda()


def _softmax(*shape):
    def both_ways(x, grad):
        y = fp8.softmax(x, 1)
        return y, torch.ops.inductor_fp8._softmax_gradient(grad, y, 1, False, y.dtype)

    return both_ways, _floats(*shape), _floats(*shape)


CALLS = {
    "hopper, rows": lambda: _product(2433, 2008, 272),
    "hopper, narrow": lambda: _product(1001, 1000, 2064),
    "grouped, blocks": lambda: _product(2433, 2008, 656, GROUP, BLOCK),
    "grouped, aligned scales": lambda: _product(2433, 2008, 1024, GROUP, BLOCK),
    "grouped, one band": lambda: _product(1001, 1000, 2560, GROUP, BLOCK),
    "grouped, gated": lambda: _gated(1153, 1936, 640),
    "few rows, rows": lambda: _product(13, 1000, 2064),
    "few rows, blocks": lambda: _product(13, 1000, 656, GROUP, BLOCK),
    "few rows, side by side": lambda: _side_by_side(8, (16, 64), 256),
    "few rows, gated": lambda: _gated(5, 1936, 640),
    "floats, portable": lambda: _product(129, 53, 53),
    "floats, quantized inside": lambda: _linear(3, 1000, 272, ROW),
    "floats, weight-only": lambda: _linear(3, 1000, 1168, None),
    "floats, weight-only with many rows": lambda: _linear(129, 1000, 272, None),
    "floats, weight-only on the Hopper kernel": lambda: _linear(2433, 2008, 272, None),
    "split, hopper": lambda: _product(301, 408, 20016),
    "split, blocks": lambda: _product(301, 408, 20016, GROUP, BLOCK),
    "split, few rows": lambda: _linear(3, 40, 20016, None),
    "pointwise, rows": lambda: _quantize(129, 3001, ROW),
    "pointwise, blocks": lambda: _quantize(129, 300, BLOCK),
    "pointwise, tensor": lambda: _quantize(129, 3001, (-1, -1)),
    "pointwise, long rows": lambda: _quantize(3, 40001, ROW),
    "pointwise, columns": lambda: _quantize(129, 304, (-1, 1)),
    "pointwise, bias": lambda: (fp8.bias_add, _floats(129, 301), _floats(301)),
    "packed, short rows": lambda: _packed(129, 101, None),
    "packed, peers": lambda: _packed(3, 40001, None),
    "packed, two launches": lambda: _packed(1, 2200001, None),
    "packed, joined": lambda: _packed(3, 9001, 32),
    "reorder, plain": lambda: _reorder(False),
    "reorder, broadcast": lambda: _reorder(True),
    "reorder, short segments": lambda: _reorder(False, lengths=[0, 1, 2, 3] * 20 + [400], tables=150),
    "reorder, short broadcast": lambda: _reorder(True, lengths=[0, 1, 2, 3] * 20 + [400], tables=150),
    "reorder, parts": lambda: _reorder(False, True),
    "softmax, rows": lambda: _softmax(129, 1500),
    "softmax, short rows": lambda: _softmax(4001, 21),
    "softmax, columns": lambda: _softmax(59, 21, 1001),
    "softmax, small columns": lambda: _softmax(3, 50, 101),
    "long softmax, peers": lambda: _softmax(3, 100001),
    "long softmax, looped": lambda: _softmax(25, 2001, 136),
    "long softmax, split": lambda: _softmax(1, 2200001),
}
"""Each gives a function and its arguments."""

FAMILIES = list(dict.fromkeys(name.partition(",")[0] for name in CALLS))

if __name__ == "__main__":
    for name, make_call in CALLS.items():
        if name.partition(",")[0] == sys.argv[1]:
            function, *arguments = make_call()
            function(*arguments)
            torch.compile(function, fullgraph=True, dynamic=False)(*arguments)
            torch.cuda.synchronize()
            print("ran", name)
