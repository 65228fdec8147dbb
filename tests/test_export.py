"""Exported programs and AOTInductor packages, also in a process that has no plugin."""

import functools
import os
import subprocess
import sys
import zipfile

import pytest
import torch
from inductor_fp8.lowerings import packaged
from support.every_operator import Floats, Ranking
from support.oracle import compile_and_run, relative_error

import inductor_fp8 as fp8

SIZES = (2, 3, 9)
RUN = """
import sys, torch
for path in sys.argv[1:]:
    model = torch._inductor.aoti_load_package(path) if "package" in path else torch.export.load(path).module()
    torch.save([model(*inputs) for inputs in torch.load(path + ".in")], path + ".out")
print("inductor_fp8" in sys.modules)
"""


def assert_same(results, expected, tolerance=0.0):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        assert relative_error(result, wanted) <= tolerance


def check_in_a_fresh_process(saved, has_plugin, tolerance=0.0):
    """`saved` maps a file to the module that it was made from, and to the inputs to try."""
    for path, (_, inputs) in saved.items():
        torch.save(inputs, f"{path}.in")
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(has_plugin))}
    done = subprocess.run([sys.executable, "-c", RUN, *saved], env=environment, capture_output=True, text=True)
    assert done.stdout == f"{has_plugin}\n", done.stderr
    for path, (module, inputs) in saved.items():
        for results, arguments in zip(torch.load(f"{path}.out"), inputs, strict=True):
            assert_same(results, module(*arguments), tolerance * (not isinstance(module, Ranking)))


@pytest.mark.native
@pytest.mark.parametrize("strict", [True, False])
@torch.no_grad()
def test_programs_load_with_and_without_the_plugin(device, strict, tmp_path):
    saved = {}
    for kind in (Floats, Ranking):
        module, inputs = kind().to(device), [kind.inputs(size, device) for size in SIZES]
        program = torch.export.export(module, kind.inputs(4, device), dynamic_shapes=kind.shapes, strict=strict)
        assert "inductor_fp8" in program.graph_module.code
        if not strict:
            program = program.run_decompositions(fp8.decompositions())
            assert "inductor_fp8" not in program.graph_module.code
        torch.export.save(program, path := str(tmp_path / f"{kind.__name__}.pt2"))
        saved[path] = module, inputs
    # On a GPU the references sum in another order, which flips some of the next layer's roundings.
    check_in_a_fresh_process(saved, has_plugin=strict, tolerance=5e-3 * (device == "cuda" and not strict))


def test_every_operator_has_a_decomposition():
    names = {name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names() if "inductor_fp8::" in name}
    assert names - {operator.name().partition("::")[2] for operator in fp8.decompositions()} == {"_no_gradient"}


@pytest.mark.parametrize("width", [20, 20000])
def test_the_packaged_kernels_are_right_at_any_size(kernel_device, monkeypatch, width):
    monkeypatch.setattr(packaged, "_is_packaging", lambda: True)
    ranking = functools.partial(Ranking(), knows_width=True)
    module = ranking if width == 20 else lambda x: [fp8.pack_rowwise(x), fp8.pack_padded(x, True, 17000)]
    make = Ranking.inputs if width == 20 else lambda size, device: (torch.randn(size, width // size, device=device),)
    with torch.compiler.config.patch(force_disable_caches=True):
        results, code = compile_and_run(module, *(inputs := make(3, kernel_device)), dynamic=True)
    assert_same(results, module(*inputs))
    assert "torch.ops.inductor_fp8" not in code.split("def call(")[1].replace("torch.ops.inductor_fp8_", "")


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "example"), [(Floats, 4), (Floats, 60), (Ranking, 4)])
@torch.no_grad()
def test_a_package_runs_without_the_plugin(kind, example, tmp_path):
    module, path = kind().cuda(), str(tmp_path / "package.pt2")
    program = torch.export.export(module, kind.inputs(example, "cuda"), dynamic_shapes=kind.shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    with zipfile.ZipFile(path) as package:
        source = b"".join(package.read(name) for name in package.namelist() if name.endswith(".cpp")).decode()
    assert kind is Ranking or ("quantize_groups(" in source and "_gemm(" in source)
    inputs = [kind.inputs(size, "cuda") for size in (*SIZES, 70)]
    check_in_a_fresh_process({path: (module, inputs)}, has_plugin=False, tolerance=5e-3)
