"""Each operator, eager and compiled, against its reference on drawn shapes, layouts, dtypes and values.

`--examples` and `--draw-seed` make the search longer or different.
"""

import functools
import math

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support import drawn
from support.batches import make_batch
from support.drawn import float_dtypes, floats, fp8_dtypes, lay_out, shapes, sizes
from support.oracle import assert_same_bits, whole_numbers
from support.slices import PAIRS, assert_within_contract

import inductor_fp8 as fp8
from inductor_fp8.layout import scale_shape
from inductor_fp8.ops.library import forget_prepared_calls

ROW, TENSOR, GROUP, BLOCK = (1, -1), (-1, -1), (1, 128), (128, 128)
OPERATORS = torch.ops.inductor_fp8
blocks = st.sampled_from([ROW, GROUP, TENSOR, BLOCK, (-1, 1), (3, 5), (1, 32)])
row_dims = st.sampled_from([None, 4, 12, 32, 256, 1024])


class Trial:
    """One drawn case."""

    def __init__(self, draw, device, is_compiled):
        self.draw, self.device, self._is_compiled = draw, device, is_compiled
        self.scale = 30 if device == "cuda" else 1
        """How much larger than the interpreter's the tensors may be."""

    def run(self, function, *arguments):
        """On the device, with the tensors laid out anew."""
        if self._is_compiled:
            function = torch.compile(
                lambda *args, function=function: function(*args), fullgraph=True, dynamic=self.draw(st.booleans())
            )
        return function(*(lay_out(self.draw, x, self.device) if torch.is_tensor(x) else x for x in arguments))

    def agrees(self, operator, *arguments):
        """Checks that the operator gives its reference's bits, and returns those."""
        expected = fp8.decompositions()[operator.default](*arguments)
        tensors = [x for x in arguments if torch.is_tensor(x)]

        def call(*given):
            given = iter(given)
            return operator.default(*(next(given) if torch.is_tensor(x) else x for x in arguments))

        for result, wanted in zip(
            *map(torch.utils._pytree.tree_leaves, (self.run(call, *tensors), expected)), strict=True
        ):
            assert_same_bits(result, wanted)
        return expected


def drawn_test(check):
    def test(request, device, interface):
        is_compiled = request.node.callspec.params["interface"] == "compiled"
        drawn.search(request, lambda draw: check(Trial(draw, device, is_compiled), draw))

    return test


@drawn_test
def test_quantize_and_dequantize(trial, draw):
    x, block = draw(floats(draw(shapes(20000 * trial.scale)), draw(float_dtypes))), draw(blocks)
    given = torch.rand(scale_shape(x.shape, block)) + 0.01
    recipe = draw(st.sampled_from([(None, None), (None, 2.5), (given, None)]))
    q, scale = trial.agrees(OPERATORS.quantize, x, block, draw(fp8_dtypes), *recipe)
    trial.agrees(OPERATORS.dequantize, q, scale, block, draw(float_dtypes))


@drawn_test
def test_bias_add(trial, draw):
    x = draw(floats(draw(shapes(20000 * trial.scale)), draw(float_dtypes)))
    dim = draw(st.integers(-x.dim(), x.dim() - 1))
    trial.agrees(OPERATORS.bias_add, x, draw(floats((x.shape[dim],), draw(float_dtypes))), dim)


@drawn_test
def test_softmax(trial, draw):
    x = draw(
        floats(
            draw(shapes(70000 * trial.scale if trial.device == "cuda" else 5000)),
            draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float64])),
        )
    )
    (ours, stock), dim = PAIRS[draw(st.sampled_from(list(PAIRS)))], draw(st.integers(-x.dim(), x.dim() - 1))
    result = trial.run(lambda x: ours(x, dim), x).cpu()
    wide = stock(x.double(), dim)
    if x.itemsize == 2:  # x - peak may overflow fp32, in torch too
        wide = wide.where(stock(x.float(), dim).isfinite(), stock(x.float(), dim))
        assert_within_contract(result, wide, cancellation=stock is torch.log_softmax)
    else:
        torch.testing.assert_close(
            result, wide, rtol=1e-12, atol=1e-12 * (stock is torch.log_softmax) + 1e-300, equal_nan=True
        )


@drawn_test
def test_pack_and_unpack(trial, draw):
    forward, row_dim, elements = draw(st.booleans()), draw(row_dims), 40000 * trial.scale
    width = draw(sizes(elements))
    shape = (*draw(shapes(min(300 * trial.scale, elements // max(width, row_dim or 4)))), width)
    x = draw(floats(shape, draw(float_dtypes))).nan_to_num()  # a NaN multiplier's bytes differ between devices
    if row_dim is None:
        trial.agrees(OPERATORS.unpack_rowwise, trial.agrees(OPERATORS.pack_rowwise, x, forward), forward, x.dtype)
    else:
        packed = trial.agrees(OPERATORS.pack_padded, x, forward, row_dim)
        trial.agrees(OPERATORS.unpack_padded, packed, forward, row_dim, x.shape[-1], x.dtype)


@drawn_test
def test_unpacking_corrupt_bytes(trial, draw):
    row_dim, rows, per_row = draw(row_dims.filter(bool)), draw(sizes(5)), draw(sizes(600))
    buckets = torch.randint(
        0, 256, (rows, min(per_row, trial.scale * 2500 // (row_dim + 8)), row_dim + 8), dtype=torch.uint8
    )
    words = torch.tensor(draw(st.lists(st.integers(-3, row_dim + 3) | st.integers(-(2**31), 2**31 - 1), min_size=1)))
    multipliers = torch.tensor([0.3, -7.0, 1e-9, 0.0, math.inf, math.nan])
    for at, choices in ((-2, multipliers.view(torch.int32)), (-1, words.int())):
        buckets.view(torch.int32)[..., at] = choices[torch.randint(len(choices), buckets.shape[:2])]
    width = draw(st.integers(0, buckets.shape[1] * row_dim))
    trial.agrees(OPERATORS.unpack_padded, buckets.flatten(1), draw(st.booleans()), row_dim, width, draw(float_dtypes))


def _draw_batch(trial, draw):
    """The arguments of `reorder_batched_ad_indices`, and the source of each value of its result."""
    ads, lengths = (st.lists(sizes(most), min_size=1, max_size=6) for most in (8, 100 * trial.scale))
    is_broadcast, dtype = draw(st.booleans()), draw(st.sampled_from([torch.int32, torch.int64]))
    source, target, batch, count, rows = make_batch(
        draw(ads), draw(st.integers(1, 5)), draw(lengths), is_broadcast, dtype
    )
    values = torch.randint(1, 100, (count,)).to(
        draw(st.sampled_from([torch.int64, torch.int32, torch.bfloat16, torch.uint8]))
    )
    return [source, values, target, batch], (int(batch[-1]), is_broadcast, len(rows)), rows


@drawn_test
def test_reorder(trial, draw):
    tensors, rest, rows = _draw_batch(trial, draw)
    assert_same_bits(trial.run(fp8.reorder_batched_ad_indices, *tensors, *rest), tensors[1][rows])


def test_reordering_with_corrupt_offsets(request, device, monkeypatch):
    """The values are unspecified. They and the source lie between guards, to be neither overwritten nor copied."""
    results = []

    def guarded(shape, strides, **options):
        results.append(torch.full((shape[0] + 8192,), 7, **options))
        return results[-1][4096:-4096]

    def check(draw):
        tensors, rest, _ = _draw_batch(trial := Trial(draw, device, False), draw)
        for offsets in (tensors[at] for at in draw(st.lists(st.sampled_from([0, 2, 3]), min_size=1, max_size=6))):
            wild = st.integers(-9, 999) | st.integers(torch.iinfo(offsets.dtype).min, torch.iinfo(offsets.dtype).max)
            offsets[draw(st.integers(0, len(offsets) - 1))] = draw(wild)
        result = trial.run(fp8.reorder_batched_ad_indices, *tensors, *rest)
        assert ((result >= 0) & (result < 100)).all()

    monkeypatch.setattr(torch, "empty_strided", guarded)
    forget_prepared_calls()
    drawn.search(request, check)
    forget_prepared_calls()
    assert results or device == "cpu"
    assert all((result[:4096] == 7).all() and (result[-4096:] == 7).all() for result in results)


def _draw_product(trial, draw):
    most = (5000, 3000, 2500) if trial.device == "cuda" else (150, 300, 400)
    m, n, k = (draw(sizes(size)) for size in most)
    return m, n, k + -k % 16 * draw(st.sampled_from([1, 1, 0]))


def _exact_operand(draw, rows, k, block):
    q, scale, exact = whole_numbers(max(rows, 1), max(k, 1), block, "cpu", draw(fp8_dtypes))
    down, across = scale_shape((rows, k), block)
    return q[:rows, :k], scale[:down, :across], exact[:rows, :k]


STEPS = {
    "relu": lambda y, r: y.relu(),
    "residual": lambda y, r: y + r,
    "halve": lambda y, r: y * 0.5,
    "row": lambda y, r: y - r[:1],
    "column": lambda y, r: y * r[:, :1],
    "clamp": lambda y, r: y.clamp(-30, 70),
    "where": lambda y, r: torch.where(r > 0, y, -y),
    "maximum": torch.maximum,
    "gelu": lambda y, r: F.gelu(y),
    "silu": lambda y, r: F.silu(y),
    "tanh": lambda y, r: (y / 64).tanh(),
    "root": lambda y, r: y.abs().sqrt(),
    "transposed": lambda y, r: (y.T + 1).T,
    "lower": lambda y, r: y.tril(),
}


@drawn_test
def test_scaled_mm_and_epilogues(trial, draw):
    (m, n, k), dtype = _draw_product(trial, draw), draw(float_dtypes)
    block_a, block_b = (draw(st.sampled_from([ROW, ROW, GROUP, TENSOR, BLOCK, (1, 32)])) for _ in "ab")
    (a, scale_a, left), (b, scale_b, right) = _exact_operand(draw, m, k, block_a), _exact_operand(draw, n, k, block_b)
    bias = torch.randint(-9, 9, (n,)).to(draw(float_dtypes)) if draw(st.booleans()) else None
    other, names = torch.randint(-2, 3, (m, n)).to(dtype), draw(st.lists(st.sampled_from(list(STEPS)), max_size=4))
    keeps_product = draw(st.booleans())

    def finish(y, other):
        return functools.reduce(lambda y, name: STEPS[name](y, other), names, y.float())

    def layer(other, *operands):
        y = fp8.scaled_mm(*operands, block_a=block_a, block_b=block_b, out_dtype=dtype)
        return finish(y, other).to(dtype), *[y] * keeps_product

    product = (left @ right.T + (0 if bias is None else bias)).to(dtype)
    result, *kept = trial.run(layer, other, a, b, scale_a, scale_b, bias)
    expected = finish(product, other)
    slack = 1e-3 if "root" in names else 1e-5 + 1e-6 * product.abs().sum().item() / max(1, m * n)
    torch.testing.assert_close(result.cpu().float(), expected, rtol=max(1e-5, torch.finfo(dtype).eps), atol=slack)
    for y in kept:
        assert_same_bits(y + 0.0, product + 0.0)


@drawn_test
def test_linear(trial, draw):
    (m, n, k), dtype = _draw_product(trial, draw), draw(float_dtypes)
    block, input_block = draw(st.sampled_from([ROW, BLOCK, TENSOR])), draw(st.sampled_from([ROW, GROUP, None, TENSOR]))
    weight, scale, right = _exact_operand(draw, n, k, block)
    x, bias = torch.randn(*draw(st.sampled_from([(m,), (1, m), (2, m // 2), ()])), k).to(dtype), torch.randn(n)
    result = trial.run(
        functools.partial(fp8.linear, weight_block=block, input_block=input_block), x, weight, scale, bias
    )
    if input_block:
        q, input_scale = fp8.decompositions()[OPERATORS.quantize.default](x, input_block)
        x = fp8.decompositions()[OPERATORS.dequantize.default](q, input_scale, input_block, torch.float32)
    exact = x.double() @ right.T + bias
    assert result.dtype == dtype
    torch.testing.assert_close(result.cpu().double(), exact, rtol=0.51 * torch.finfo(dtype).eps, atol=4e-3 * k**0.5)
