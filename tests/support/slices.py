"""What the softmax tests share: the numerical contract, and a way to force a launch config."""

import contextlib
from unittest import mock

import torch

import inductor_fp8 as fp8
from inductor_fp8.kernels import softmax_plan
from inductor_fp8.ops.library import forget_prepared_calls

PAIRS = {"softmax": (fp8.softmax, torch.softmax), "log_softmax": (fp8.log_softmax, torch.log_softmax)}

Config = softmax_plan.Config
# One for each way through the kernel, with a [outer, reduced, inner] that fits none of its tiles exactly.
FORCED = {
    "rows": ((5, 200, 1), Config("whole", 2, 64, 1, 4, 1)),
    "across rows": ((37, 21, 1), Config("whole", 8, 32, 2, 1, 1, is_across=True)),
    "columns": ((3, 21, 40), Config("whole", 2, 2, 32, 11, 1)),
    "small columns": ((3, 50, 21), Config("whole", 1, 16, 8, 4, 4)),
    "peers on a row": ((2, 700, 1), Config("peers", 1, 128, 1, 2, 2, 3)),
    "peers on columns": ((2, 75, 20), Config("peers", 1, 8, 16, 2, 2, 5)),
    "looped": ((2, 300, 3), Config("looped", 1, 32, 4, 2, 1)),
    "either, short": ((3, 50, 1), Config("either", 2, 32, 1, 4, 1)),
    "either, long": ((3, 300, 1), Config("either", 2, 32, 1, 4, 1)),
    "split row": ((2, 900, 1), Config("split", 1, 64, 1, 2, 1, 3)),
    "split unaligned columns": ((1, 70, 133), Config("split", 1, 4, 128, 8, 16, 2)),
    "split columns, some pieces empty": ((1, 40, 20), Config("split", 1, 8, 16, 2, 2, 4)),
}


@contextlib.contextmanager
def forced(config):
    """Yields the mock that stands for the plan. Compiled graphs get the template however small they are."""
    forget_prepared_calls()
    with (
        mock.patch.object(softmax_plan, "plan", return_value=config) as plan,
        mock.patch.object(fp8.config, "takeover_everywhere", True),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        yield plan
    forget_prepared_calls()


def assert_within_contract(result, exact, stock=None, cancellation=0.0):
    """One unit in the last place for 16 bits. Otherwise twice the largest error of `stock`, torch's own result.

    `cancellation` is the size of the terms whose difference the result is, which fp32 only knows to so many bits.
    """
    limits = torch.finfo(result.dtype)
    assert result.shape == exact.shape
    if result.itemsize != 4 or stock is None:
        floor = limits.tiny * limits.eps + cancellation * min(limits.eps, 2**-23) * 8
        rtol = limits.eps * (1 if result.itemsize == 2 else 64)
        torch.testing.assert_close(
            result.double(), exact.to(result.dtype).double(), rtol=rtol, atol=floor, equal_nan=True
        )
    elif result.numel():
        ours, theirs = ((x.double() - exact).abs().max() for x in (result, stock))
        assert ours <= 2 * max(theirs, limits.eps * exact.abs().max())


def check_forward(function, stock, x, dim):
    result = function(x, dim)
    assert result.dtype == x.dtype
    assert_within_contract(result, stock(x.double(), dim), stock(x, dim), cancellation=stock is torch.log_softmax)
    return result


def check_gradient(y, x, dim, is_log):
    """Against the formula in fp64, from the rounded `y` as torch's is."""
    grad = torch.randn_like(y)
    g, wide = grad.double(), y.detach().double()
    terms = (g, wide.exp() * g.sum(dim, True)) if is_log else (wide * g, wide * (g * wide).sum(dim, True))
    (result,) = torch.autograd.grad(y, x, grad)
    assert result.dtype == x.dtype
    largest = max(term.abs().max().item() for term in terms) if y.numel() else 0
    assert_within_contract(
        result.to(min(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)), terms[0] - terms[1], cancellation=largest
    )
