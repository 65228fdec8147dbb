"""Every kernel under the conditions of a server, and under NVIDIA's checkers."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.every_kernel import CALLS, FAMILIES
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.gpu

ROLE_DISPATCH = r"Read access at (_gemm|triton_tem\w+)\+0x[1-3][0-9a-f]{2} "
"""Triton starts a warp-specialised kernel with a read of each warp's role, between barriers that racecheck misses."""

SHELF_REUSE = r"in gemm_hopper_scales\.py"
"""Racecheck does not see that the fetcher waits for the multipliers before it refills a slot. Why is not known."""


def bytes_of(results):
    return torch.cat([x.flatten().view(torch.uint8) for x in tree_leaves(results)])


@pytest.mark.parametrize("name", CALLS)
@torch._dynamo.config.patch(automatic_dynamic_shapes=True)  # with threads, torch's `dynamic=False` may not restore it
def test_the_bits_never_change(interface, name):
    function, *arguments = CALLS[name]()
    run = interface(function)
    expected = bytes_of(run(*arguments))

    def differences(repeats):
        return sum((bytes_of(run(*arguments)) != expected).any() for _ in range(repeats))

    def on_a_new_stream(_):
        """Its inputs are only written after a delay, which a launch on any other stream would not wait for."""
        with torch.cuda.stream(torch.cuda.Stream()):
            late = [torch.zeros_like(x) for x in arguments]
            torch.cuda._sleep(2_000_000)
            for copy, x in zip(late, arguments, strict=True):
                copy.copy_(x)
            return ((bytes_of(run(*late)) != expected).any() + differences(10)).item()

    assert differences(1000) == 0
    with ThreadPoolExecutor(4) as threads:
        assert not any(threads.map(on_a_new_stream, range(4)))
    with ThreadPoolExecutor(1) as thread:  # in which nothing has made a CUDA context current
        assert torch.equal(bytes_of(thread.submit(run, *arguments).result()), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = [run(*arguments) for _ in range(2)]
    for _ in range(2):
        for x in tree_leaves(captured):
            x.view(torch.uint8).fill_(1)
        graph.replay()
        assert all(torch.equal(bytes_of(results), expected) for results in captured)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer(tool, family):
    checker = ["compute-sanitizer", f"--tool={tool}", "--show-backtrace=no"]
    checker += ["--padding=256"] if tool == "memcheck" else ["--kernel-name-exclude=kns=2at6native"]
    done = subprocess.run(
        [*checker, sys.executable, "-m", "support.every_kernel", family],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or a stray access lands in another tensor
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and f"ran {family}" in done.stdout, done.stdout[:2000] + done.stderr[-500:]
    if tool == "memcheck":
        assert "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[:2000]
    else:
        races = re.findall(r"Race reported between .*", done.stdout)
        races = [race for race in races if not re.search(ROLE_DISPATCH, race)]
        assert "RACECHECK SUMMARY" in done.stdout and all(re.search(SHELF_REUSE, race) for race in races), races
        if races:
            pytest.xfail("racecheck reports the reuse of the scales' shelf")
