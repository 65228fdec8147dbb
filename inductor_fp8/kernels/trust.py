"""Whether the tuned GEMM kernels may be used with this torch and Triton.

They rest on Gluon, which is experimental. On a version that they have not been run on, they are compared with the
reference once, eager and compiled. That happens in a child process, which a hang or a faulting kernel cannot take the
user's program down with, and the verdict is kept in Triton's cache.
"""

import functools
import hashlib
import os
import subprocess
import sys
import warnings

import torch
import triton
from triton.runtime.cache import get_cache_manager

from ..device import gpu_of
from ..fingerprint import source_fingerprint

_TESTED_VERSIONS = ("2.11.", "3.6.")
_UNDER_TRIAL = "_INDUCTOR_FP8_UNDER_TRIAL"
_STARTED, _PASSED = "trial started", "trial passed"

_TRIAL = f"""
import sys, torch, inductor_fp8 as fp8
from inductor_fp8.ops.scaled_mm import operator, reference
torch.cuda.set_device(int(sys.argv[1]))
torch.set_default_device("cuda")
b, scale_b = fp8.quantize(torch.randn(2000, 1040))
weights = [fp8.quantize(torch.randn(2000, 1040), (128, 128)) for _ in range(2)]
print({_STARTED!r}, flush=True)
def gated(multiply, a, scale_a):
    gate, up = (multiply(a, q, scale_a, scale, None, (1, 128), (128, 128), torch.bfloat16) for q, scale in weights)
    return fp8.dequantize(*fp8.quantize(gate.sigmoid() * up, (1, 128)), (1, 128)).float()
for rows in (5, 4500):
    a, scale_a = fp8.quantize(x := torch.randn(rows, 1040).bfloat16())
    operands = (a, b, scale_a, scale_b, torch.randn(2000))
    fused = torch.compile(lambda *operands: fp8.scaled_mm(*operands).relu(), dynamic=False)
    for result in (fp8.scaled_mm(*operands).relu(), fused(*operands)):
        torch.testing.assert_close(result, reference(*operands).relu(), rtol=0.01, atol=0.1)
    exact = reference(x, b, torch.ones(1), scale_b)
    torch.testing.assert_close(fp8.linear(x, b, scale_b, input_block=None), exact, rtol=0.01, atol=0.1)
    groups = fp8.quantize(x, (1, 128))
    result, exact = torch.compile(gated, dynamic=False)(operator, *groups), gated(reference, *groups)
    assert (result - exact).norm() < 0.02 * exact.norm()
a, scale_a = fp8.quantize(torch.randn(100, 1024), (1, 128))  # half bands slide, and scales come in wide copies
b, scale_b = fp8.quantize(torch.randn(8192, 1024), (128, 128))
operands = (a, b, scale_a, scale_b, None, (1, 128), (128, 128), torch.bfloat16)
torch.testing.assert_close(operator(*operands), reference(*operands), rtol=0.01, atol=0.1)
(a, scale_a), (b, scale_b) = (fp8.quantize(torch.randn(rows, 30000)) for rows in (300, 400))  # K is split
torch.testing.assert_close(operator(a, b, scale_a, scale_b), reference(a, b, scale_a, scale_b), rtol=0.01, atol=0.5)
print({_PASSED!r})
"""


def _run_trial(device: torch.device) -> str:
    """What the trial printed."""
    environment = {**os.environ, _UNDER_TRIAL: "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = [sys.executable, "-c", _TRIAL, str(device.index or 0)]
    try:
        return subprocess.run(command, env=environment, capture_output=True, timeout=300).stdout.decode()
    except subprocess.TimeoutExpired as hang:
        return (hang.stdout or b"").decode()
    except OSError:
        return ""


@functools.cache
def tuned_kernels_work(device: torch.device) -> bool:
    gpu = gpu_of(device)
    if gpu is None or not gpu.is_hopper:
        return False
    versions = (torch.__version__, triton.__version__)
    if _UNDER_TRIAL in os.environ or all(map(str.startswith, versions, _TESTED_VERSIONS)):
        return True
    cache = get_cache_manager(hashlib.sha256(repr((versions, gpu, source_fingerprint())).encode()).hexdigest())
    if path := cache.get_file("verdict"):
        with open(path) as file:
            output = file.read()
    elif _STARTED in (output := _run_trial(device)):  # a trial that could not reach the GPU proves nothing
        cache.put(output, "verdict", binary=False)
    if _PASSED not in output:
        warnings.warn(
            f"inductor_fp8's tuned GEMM could not be verified on torch {versions[0]} with Triton {versions[1]}. "
            "The slower portable kernel takes its place, and nothing is taken over.",
            RuntimeWarning,
            stacklevel=2,
        )
    return _PASSED in output
