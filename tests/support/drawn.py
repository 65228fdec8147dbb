"""Hypothesis strategies for tensors, and the settings of the property-based tests."""

import math

import hypothesis
import torch
from hypothesis import strategies as st

from inductor_fp8.formats import FLOAT_DTYPES, FP8_DTYPES, INTEGER_DTYPES

float_dtypes, fp8_dtypes = st.sampled_from(FLOAT_DTYPES), st.sampled_from(FP8_DTYPES)
_AROUND_TILES = [size + change for size in (16, 32, 64, 128, 256, 384, 1024, 2048, 4096) for change in (0, -1, 1, 16)]


def search(request, check):
    """Call `check(draw)` on drawn cases. Without a compile, ten times as many take as long."""
    is_compiled = request.node.callspec.params.get("interface") == "compiled"
    examples = request.config.getoption("examples") * (1 if is_compiled else 10)

    @hypothesis.seed(request.config.getoption("draw_seed"))
    @hypothesis.settings(
        max_examples=examples + 1,  # the first is always the simplest
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],  # shrinking would compile hundreds of kernels
        report_multiple_bugs=False,
    )
    @hypothesis.given(st.data())
    def run(data):
        torch.compiler.reset()
        torch.manual_seed(data.draw(st.integers(0, 999), "seed"))
        check(data.draw)

    run()


def sizes(most):
    """Any, but often next to the edge of a tile, and now and then 0."""
    edges = st.sampled_from([size for size in _AROUND_TILES if size <= most] or [most])
    return st.one_of(
        edges, st.integers(1, most), st.sampled_from([size for size in (3, 2, 1, 5, 8, 0) if size <= most])
    )


@st.composite
def shapes(draw, elements):
    shape = []
    for _ in range(draw(st.integers(1, 4))):
        shape.insert(0, draw(sizes(max(1, elements // math.prod(filter(None, shape))))))
    return tuple(draw(st.permutations(shape)))


@st.composite
def floats(draw, shape, dtype, specials=True):
    """Normal values of some magnitude, and special ones in a few places."""
    x, limits = (torch.randn(shape) * draw(st.sampled_from([3, 1e-3, 200]))).to(dtype), torch.finfo(dtype)
    choices = [0.0, -0.0, math.inf, -math.inf, math.nan, limits.max, limits.min, limits.tiny, limits.tiny / 4]
    for special in draw(st.lists(st.sampled_from(choices), max_size=3 * (specials and x.numel() > 0))):
        x.view(-1)[torch.randint(x.numel(), ())] = special
    return x


@st.composite
def _layouts(draw, rank):
    """The dims' order in memory, each one's step and padding, and an offset. Half are dense and aligned."""
    if draw(st.booleans()):
        return list(range(rank)), [(1, 0)] * rank, 0
    gaps = st.sampled_from([(1, 0), (1, 0), (1, 16), (1, 3), (2, 0)])
    order = draw(st.one_of(st.just(list(range(rank))), st.permutations(range(rank))))
    return order, [draw(gaps) for _ in range(rank)], draw(st.sampled_from([0, 1, 4, 16]))


def lay_out(draw, x, device):
    """The same values with drawn strides and alignment. The bytes around them read as NaN or as -1."""
    order, gaps, offset = draw(_layouts(x.dim()))
    strides, extent = [0] * x.dim(), 1
    for dim in reversed(order):
        strides[dim] = extent * gaps[dim][0]
        extent = strides[dim] * max(1, x.shape[dim] + gaps[dim][1])
    bits = INTEGER_DTYPES[x.itemsize]
    storage = torch.full(((offset + extent + 16) * x.itemsize,), 255, dtype=torch.uint8, device=device)
    storage.view(bits).as_strided(x.shape, strides, offset).copy_(x.view(bits))
    hypothesis.note(f"{x.dtype} {tuple(x.shape)}, strides {strides}, offset {offset}")
    return storage.view(x.dtype).as_strided(x.shape, strides, offset)
