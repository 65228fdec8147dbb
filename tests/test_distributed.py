"""Real processes against one. Starting them costs more than the checks, so all of `support.ranks` share one start."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest


def assert_ranks_pass(device, backend, ranks, folder):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONFAULTHANDLER": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    environment |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-m", "support.ranks", device, backend, str(ranks), folder]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(420)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    printed = (folder / "log").read_text()
    assert process.wait() == 0, printed
    checks = int(re.search(r"(?m)^(\d+) checks$", printed)[1])
    assert len(re.findall(r"(?m)rank \d+: \w+ passed$", printed)) == checks * ranks > 0, printed


def test_two_processes_agree_with_one(tmp_path):
    assert_ranks_pass("cpu", "gloo", 2, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("cpu:gloo,cuda:gloo", 2)], ids=["nccl", "gloo"])
def test_ranks_on_one_gpu_agree_with_one_process(backend, ranks, tmp_path):
    assert_ranks_pass("cuda", backend, ranks, tmp_path)
