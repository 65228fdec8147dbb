"""Every kernel compiles, for each GPU that it is meant for, to the instructions that make it fast."""

import re

import pytest
import torch
from support import offline
from support.oracle import E4M3, E5M2, operands

import inductor_fp8 as fp8
from inductor_fp8 import device
from inductor_fp8.kernels import gemm, gemm_config, gemm_plan, launch
from inductor_fp8.ops.library import forget_prepared_calls

H100 = device.Gpu((9, 0), 132)


@pytest.fixture
def compiled(monkeypatch):
    """Eager calls on CPU tensors compile their kernels for the pretend GPU, into this list, and launch nothing."""
    kernels, query = [], device._query

    def compile_only(self, *tensors):
        kernels.append(self._kernel.warmup(*tensors, *self._arguments, grid=self._grid, **self._options))

    monkeypatch.setattr(launch.Launch, "__call__", compile_only)
    monkeypatch.setattr(device, "_query", lambda where: query(torch.device("cuda")))
    forget_prepared_calls()
    yield kernels
    forget_prepared_calls()
    gemm.tuned_kernels_work.cache_clear()


def assert_fits(kernel):
    assert kernel.metadata.shared <= 232448
    assert "STL" not in offline.machine_code(kernel), "registers spill"


@pytest.mark.parametrize("tile", gemm_config.HOPPER_TILES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "is_heavy"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, False)]
)
def test_hopper(compiled, monkeypatch, tile, dtype, is_heavy):
    monkeypatch.setattr(gemm_plan, "plan", lambda problem, gpu: gemm_config.hopper_config(*tile, problem, is_heavy))
    fp8.scaled_mm(*operands(32, 32, 32, "cpu"), out_dtype=dtype)
    code = offline.machine_code(compiled[0])
    assert compiled[0].metadata.shared <= 232448
    assert all(instruction in code for instruction in ("QGMMA", "UTMALDG", "USETMAXREG", "STG.E.128"))
    # When ptxas runs out of registers it waits for each tensor-core instruction, and not for each four.
    assert code.count("WARPGROUP.DEPBAR") <= code.count("QGMMA") // 4


@pytest.mark.parametrize("tile", gemm_config.HOPPER_TILES, ids=str)
def test_only_one_band_gets_its_block_scales_through_shared_memory(compiled, monkeypatch, tile):
    configs = []
    monkeypatch.setattr(
        gemm_plan, "plan", lambda problem, gpu: configs.append(gemm_config.hopper_config(*tile, problem)) or configs[-1]
    )
    (a, scale_a), (b, scale_b) = ((torch.empty(256, 1024, dtype=E4M3), torch.empty(rows, 8)) for rows in (256, 2))
    fp8.scaled_mm(a, b, scale_a, scale_b, block_a=(1, 128), block_b=(128, 128))
    code = compiled[0].asm["ttgir"]
    assert ("memdesc<4x4xf32" in code) == (tile[0] == 1)
    assert code.count("ttng.init_barrier") == 2 * configs[0].stages + 4 * configs[0].slots + 8, "none is made twice"


@pytest.mark.parametrize("tile", gemm_config.FEW_ROWS_TILES, ids=str)
def test_few_rows(compiled, monkeypatch, tile):
    monkeypatch.setattr(gemm_plan, "plan", lambda problem, gpu: gemm_config.few_rows_config(*tile, problem, gpu))
    fp8.scaled_mm(*operands(8, 16, 8192, "cpu"))
    assert_fits(compiled[0])
    assert all(instruction in offline.machine_code(compiled[0]) for instruction in ("QGMMA", "LDGSTS.E.BYPASS.128"))


@pytest.mark.parametrize("gpu", [(8, 0), (8, 9), (9, 0), (10, 0)], ids=str)
@pytest.mark.parametrize("tile", gemm_config.PORTABLE_TILES, ids=str)
def test_portable(compiled, capability, monkeypatch, gpu, tile):
    capability(gpu)
    monkeypatch.setattr(gemm_plan, "plan", lambda problem, gpu: gemm_config.portable_config(tile, problem, gpu))
    fp8.scaled_mm(*operands(32, 32, 256, "cpu", E4M3, E5M2))
    assert_fits(compiled[0])
    assert compiled[0].metadata.shared <= 101376, "the most that an sm_89 GPU has"
    assert "MMA" in offline.machine_code(compiled[0])
    assert "arith.addf" in compiled[0].asm["ttgir"], "partial products are added outside the tensor cores"


@pytest.mark.parametrize("gpu", [(8, 9), (9, 0), (10, 0)], ids=str)
@pytest.mark.parametrize(
    ("width", "block"), [(768, (1, -1)), (32768, (1, -1)), (512, (1, 128)), (512, (128, 128)), (512, (-1, -1))]
)
def test_quantize_and_dequantize(compiled, capability, gpu, width, block):
    capability(gpu)
    fp8.dequantize(*fp8.quantize(torch.empty(2048, width, dtype=torch.bfloat16), block), block)
    for kernel in compiled:
        assert_fits(kernel)
    assert "LDG.E.128" in offline.machine_code(compiled[-2])
    assert "cvt.rn.satfinite.e4m3x2.f32" in compiled[-2].asm["ptx"], "one rounding, straight from fp32"


@pytest.mark.parametrize("gpu", [(8, 9), (9, 0)], ids=str)
@pytest.mark.parametrize(
    ("shape", "row_dim"), [((9, 1000), 256), ((99999,), 256), ((2, 1 << 20), 1 << 20), ((1 << 22,), 1 << 22)]
)
def test_pack_and_unpack(compiled, capability, gpu, shape, row_dim):
    capability(gpu)
    packed = fp8.pack_padded(torch.empty(shape, dtype=torch.bfloat16), True, row_dim)
    assert all("LDG.E.128" in offline.machine_code(kernel) for kernel in compiled)
    fp8.unpack_padded(packed, True, row_dim, output_last_dim=shape[-1], out_dtype=torch.bfloat16)
    assert all(instruction in offline.machine_code(compiled[-1]) for instruction in ("LDG.E.64", "STG.E.128"))
    for kernel in compiled:
        assert_fits(kernel)


@pytest.mark.parametrize("gpu", [(8, 0), (9, 0)], ids=str)
def test_reorder_and_bias_add(compiled, capability, gpu):
    capability(gpu)
    offsets = torch.arange(7, dtype=torch.int32)
    fp8.reorder_batched_ad_lengths(offsets[:6], offsets[:3], 2, True)
    fp8.reorder_batched_ad_indices(offsets, torch.empty(1 << 20, dtype=E4M3), offsets, offsets[:3], 2)
    fp8.bias_add(torch.empty(640, 1001, dtype=torch.float16), torch.empty(1001))
    for kernel in compiled:
        assert_fits(kernel)
    assert "LDG.E.128" in offline.machine_code(compiled[-1])


@pytest.mark.parametrize("gpu", [(8, 0), (9, 0)], ids=str)
@pytest.mark.parametrize("shape", [(9, 1000), (40, 128256), (1, 1 << 22), (80, 21, 1000), (1, 8192, 1000)], ids=str)
def test_softmax_moves_whole_vectors(compiled, capability, gpu, shape):
    capability(gpu)
    fp8.softmax(torch.empty(shape, dtype=torch.bfloat16), 1)
    for kernel in compiled:
        assert_fits(kernel)
        assert not re.search(r"(LDG|STG)\S*\.U16", offline.machine_code(kernel))
