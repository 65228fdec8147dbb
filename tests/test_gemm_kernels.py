"""Every launch config, forced: a tile that the plan rarely picks must be as right as the others."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from support.oracle import E4M3, E5M2, assert_product, assert_same_bits, exact_product, operands

import inductor_fp8 as fp8
from inductor_fp8.device import Gpu
from inductor_fp8.kernels import gemm, gemm_config
from inductor_fp8.kernels.gemm_hopper_schedule import for_each_tile

H100, A100 = Gpu((9, 0), 132), Gpu((8, 0), 108)


@pytest.mark.parametrize("tile", gemm_config.FEW_ROWS_TILES, ids=str)
def test_few_rows(kernel_device, force, tile):
    force(lambda problem: gemm_config.few_rows_config(*tile, problem, H100))
    for k in (144, 4240):
        arguments = operands(tile[0] + 3, tile[1] + 5, k, kernel_device)
        assert_product(result := fp8.scaled_mm(*arguments), exact_product(*arguments))
    assert kernel_device == "cpu" or all(torch.equal(fp8.scaled_mm(*arguments), result) for _ in range(100))


@pytest.mark.parametrize("tile", gemm_config.PORTABLE_TILES, ids=str)
@pytest.mark.parametrize("gpu", [H100, A100], ids=["native", "decoded"])
def test_portable(kernel_device, force, monkeypatch, tile, gpu):
    monkeypatch.setattr(gemm, "gpu_of", lambda device: gpu)
    force(lambda problem: gemm_config.portable_config(tile, problem, gpu))
    arguments = operands(tile[0] + 3, tile[1] + 5, 301, kernel_device, E4M3, E5M2)
    assert_product(fp8.scaled_mm(*arguments), exact_product(*arguments))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_decoding_by_bits_is_exact_for_every_code(kernel_device, force, monkeypatch, dtype):
    monkeypatch.setattr(gemm, "gpu_of", lambda device: A100)
    force(lambda problem: gemm_config.portable_config(gemm_config.PORTABLE_TILES[1], problem, A100))
    codes = torch.arange(256, dtype=torch.uint8, device=kernel_device).view(dtype)[:, None]
    one = torch.ones(1, 1, device=kernel_device).to(E4M3)
    assert_same_bits(fp8.scaled_mm(codes, one, 1.0, 1.0, out_dtype=torch.float32), codes.float() + 0.0)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", gemm_config.HOPPER_TILES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "is_heavy"), [(torch.bfloat16, False), (torch.float16, True), (torch.float32, False)]
)
def test_hopper(force, tile, dtype, is_heavy):
    force(lambda problem: gemm_config.hopper_config(*tile, problem, is_heavy))
    # One tile; overlapping halves; an odd band; a split last wave; an odd band beside a whole last wave; several waves.
    for size in [
        (1, 16, 16),
        (77, 400, 272),
        (129, 144, 128),
        (300, 2000, 144),
        (1280, 3600, 1296),
        (640, 4096, 272),
        (5500, 3001, 400),
    ]:
        arguments = operands(*size, "cuda")
        result = fp8.scaled_mm(*arguments, out_dtype=dtype)
        assert_product(result, exact_product(*arguments))
        assert all(torch.equal(fp8.scaled_mm(*arguments, out_dtype=dtype), result) for _ in range(20))


@triton.jit
def _count_visit(visits, lasts, sizes, row, col, turn, bands_done, is_last, BANDS: tl.constexpr):
    for band in tl.static_range(BANDS):
        tl.atomic_add(visits + (row // 128 + band) * tl.cdiv(sizes[1], 128) + col // 128, 1)
    tl.store(lasts + tl.program_id(0), is_last.to(tl.int32) + 2 * tl.load(lasts + tl.program_id(0)))
    return turn


@triton.jit(do_not_specialize=["m", "n"])
def _walk(visits, lasts, work, m, n, BANDS: tl.constexpr):
    _, _, bands_done = for_each_tile(_count_visit, (visits, lasts), (m, n, m * 0 + 128), BANDS, 128)
    tl.store(work + tl.program_id(0), bands_done)


@pytest.mark.parametrize("bands", [1, 2])
def test_the_hopper_schedule_covers_each_band_once_and_evenly(kernel_device, bands):
    for down, across in [*itertools.product((1, 2, 3, 5, 8, 19), (1, 2, 3, 7, 13)), (37, 29)]:
        visits, lasts, work = (
            torch.zeros(size, dtype=torch.int32, device=kernel_device) for size in (down * across, 6, 6)
        )
        _walk[(6,)](visits, lasts, work, 128 * down - 1, 128 * across, bands)
        assert (visits == 1).all()
        assert torch.equal(lasts, (work > 0).int()), "only each program's last tile is flagged so"
        assert work.max() == -(-down * across // 6)
