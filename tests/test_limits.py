"""The largest sizes and ranks. `test_past_two_to_the_31_elements` in each operator's file has more."""

import pytest
import torch
from support.batches import offsets_of
from support.oracle import E4M3, assert_same_bits, operands

import inductor_fp8 as fp8


def test_the_highest_rank(device, interface):
    """No two of its dims can be merged."""
    x = torch.randn(*[2] * 12, *[1] * 13, device=device).permute(*range(25)[::-1])

    def every_operator(x):
        return *fp8.quantize(x), fp8.bias_add(x, x.flatten()[:2], 20), fp8.unpack_rowwise(fp8.pack_rowwise(x))

    for result, expected in zip(interface(every_operator)(x), every_operator(x.contiguous()), strict=True):
        assert_same_bits(result, expected)
    torch.testing.assert_close(interface(fp8.softmax)(x, 17), x.softmax(17))


@pytest.mark.parametrize(
    ("width", "row_dim", "message"), [(8, 2**31, "`row_dim` must be"), (2**33 + 4, 4, "Pass a larger `row_dim`")]
)
def test_what_a_pad_word_cannot_hold_is_refused(width, row_dim, message):
    with pytest.raises(ValueError, match=message):
        fp8.pack_padded(torch.zeros(1).expand(width), True, row_dim)


def ending_in(tail, rows):
    x = torch.zeros((rows, *tail.shape[1:]), dtype=tail.dtype, device="cuda")
    x[-len(tail) :] = tail
    return x


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(-1, -1), (1, -1)], ids=str)
def test_one_scale_or_an_odd_width_past_two_to_the_31_elements(interface, block):
    tail = torch.randn(3, 1025, device="cuda").bfloat16()
    q, scale = interface(fp8.quantize)(ending_in(tail, 2**21), block)
    expected = fp8.dequantize(*fp8.quantize(tail, block), block)
    assert_same_bits(interface(fp8.dequantize)(q, scale, block)[-3:], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("input_block", [(1, 128), None], ids=str)
def test_linear_past_two_to_the_31_elements(interface, input_block):
    tail, (_, weight, _, scale, bias) = torch.randn(3, 4096, device="cuda").bfloat16(), operands(1, 16, 4096, "cuda")
    result = interface(fp8.linear)(ending_in(tail, 2**19 + 5), weight, scale, bias, input_block=input_block)
    torch.testing.assert_close(result[-3:], fp8.linear(tail, weight, scale, bias, input_block=input_block))
    assert (result[:-3] == bias).all()


@pytest.mark.gpu
def test_log_softmax_and_its_gradient_past_two_to_the_31_elements(interface):
    tail = torch.randn(3, 3000, device="cuda").bfloat16()
    x = ending_in(tail, 2**31 // 3000 + 5).requires_grad_()
    y = interface(fp8.log_softmax)(x, 1)
    last, (gradient,) = y[-3:].detach().float(), torch.autograd.grad(y, x, y)
    torch.testing.assert_close(last.bfloat16(), tail.log_softmax(1))
    torch.testing.assert_close(gradient[-3:].float(), last - last.exp() * last.sum(1, True), rtol=0.01, atol=0.01)


@pytest.mark.gpu
def test_the_other_reorders_past_two_to_the_31_elements():
    tail, batch = torch.arange(1, 16, device="cuda").to(E4M3).view(torch.uint8), offsets_of([1, 1]).cuda()
    order = [3, 4, 5, 6, 7, 0, 1, 2, *range(8, 15)]
    source, target = (offsets_of([2**21, *rest], torch.int64).cuda() for rest in ([3, 5, 7], [5, 3, 7]))
    rows = ending_in(tail[:, None].expand(-1, 1025), 2**21 + 15)
    assert torch.equal(fp8.reorder_batched_sequence_embeddings(source, rows, target, batch, 2)[-15:, -1], tail[order])
    del rows
    source, target = (offsets_of([2**31, *rest], torch.int64).cuda() for rest in ([3, 5, 7], [5, 3, 7]))
    parts = [ending_in(tail[:3], 2**31 + 3), tail[3:]]
    result = fp8.cat_reorder_batched_ad_indices(source, parts, target, batch, 2, False, 2**31 + 15)
    assert torch.equal(result[-15:], tail[order])
    del parts, result
    lengths = fp8.reorder_batched_ad_lengths(tail[:4], offsets_of([2**30, 3], torch.int64).cuda(), 2**30 + 3, True)
    assert torch.equal(lengths[[0, 2**30, 2**31, -1]], tail[[0, 2, 1, 3]])
