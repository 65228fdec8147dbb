import itertools

import pytest
import torch
from support.oracle import E4M3, E5M2

from inductor_fp8.device import Gpu
from inductor_fp8.kernels.gemm_config import FewRows, Hopper, Portable, Problem, input_box_rows
from inductor_fp8.kernels.gemm_plan import plan, plan_dynamic

H100 = Gpu((9, 0), 132)


def problem(m, n, k, is_aligned=True):
    return Problem(m, n, k, E4M3, E5M2, torch.bfloat16, is_aligned)


def test_each_kernel_gets_its_kind_of_problem():
    assert isinstance(plan(problem(16, 4096, 4096), H100), FewRows)
    assert plan(problem(8192, 8192, 8192), H100)[:2] == (2, 128)
    assert plan(problem(8192, 8192, 8192)._replace(a_scale="group", b_group_rows=128), H100)[:2] == (2, 128)
    assert isinstance(plan(problem(8192, 8192, 8192, is_aligned=False), H100), Portable)
    assert isinstance(plan(problem(2**31, 16, 16), H100), Portable)
    assert plan(problem(512, 512, 512), Gpu((8, 9), 128))[-2:] == (0, 0)
    assert plan(problem(512, 512, 512), Gpu((8, 0), 108))[-2:] == (4, 5)


@pytest.mark.parametrize("n", [1024, 2048, 4096, 28672])
def test_few_rows_fill_the_gpu(n):
    assert plan(problem(16, n, 8192), H100).programs(16, n) >= 128


@pytest.mark.parametrize("multiprocessors", [16, 132])
def test_a_long_k_is_split_only_where_that_is_possible(multiprocessors):
    gpu = Gpu((9, 0), multiprocessors)
    for m, n in [(2, 16), (128, 128), (300, 128)]:
        narrow = problem(m, n, 30000)
        assert 1 < plan(narrow, gpu).splits <= multiprocessors
        for change in ({"k": 256}, {"is_static": False}, {"parts": 2}, {"quantizes": True}):
            assert plan(narrow._replace(**change), gpu).splits == 1
    assert plan(problem(8192, 8192, 30000), gpu).splits == 1


def test_the_input_comes_in_half_bands_where_a_whole_one_might_not_fit():
    large = problem(128, 4096, 4096)
    assert input_box_rows(large) == 128
    assert input_box_rows(large._replace(m=127)) == input_box_rows(large._replace(is_static=False)) == 64


def test_a_partial_band_does_not_fill_the_gpu_with_narrow_tiles():
    assert plan(problem(90, 8000, 4688), H100).block_n == 128


def test_a_dynamic_plan_can_share_one_launch():
    for m, n, k in itertools.product((2, 64, 65, 8192), (8, 768, 4096, 50000), (16, 4096)):
        limits, configs = zip(*plan_dynamic(problem(m, n, k), H100), strict=True)
        assert {type(config) for config in configs} == {FewRows if m <= 64 else Hopper}
        assert len({config.warps for config in configs}) == 1
        assert limits[-1] is None and list(limits[:-1]) == sorted(limits[:-1])
