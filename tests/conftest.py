"""The suite runs in three modes, each in its own process, because two of them replace parts of Triton and torch.

native       the CPU, and the GPU if there is one
interpreter  the tests that take `device`, with the Triton kernels interpreted on the CPU
offline      `tests/offline`: CUDA code is generated and compiled for a pretend GPU
"""

import itertools
import os
import random

import pytest


def pytest_addoption(parser):
    parser.addoption("--mode", choices=("native", "interpreter", "offline"), default="native")
    parser.addoption("--most-cases", type=int, help="run a fixed sample of this many CPU cases of each test function")
    parser.addoption("--slow", action="store_true", help="also run compute-sanitizer and other projects' tests")
    parser.addoption("--examples", type=int, default=2, help="how many cases each property-based test compiles")
    parser.addoption("--draw-seed", type=int, default=0, help="another seed draws other cases")


def pytest_configure(config):
    mode = config.getoption("mode")
    if mode == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"
        from support import interpreter

        interpreter.install()
    elif mode == "offline":
        from support import offline

        offline.install()


def pytest_generate_tests(metafunc):
    """`device` is every device; `kernel_device` is only one on which the Triton kernels run."""
    cuda = pytest.param("cuda", marks=pytest.mark.gpu)
    is_interpreted = metafunc.config.getoption("mode") == "interpreter"
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", ["cpu"] if is_interpreted else ["cpu", cuda])
    if "kernel_device" in metafunc.fixturenames:
        metafunc.parametrize("kernel_device", ["cpu"] if is_interpreted else [cuda])


def _belongs_to(item, mode):
    if "offline" in item.path.parts[-2:]:
        return mode == "offline"
    if mode == "interpreter":
        return bool({"device", "kernel_device"} & set(item.fixturenames)) and not item.get_closest_marker("native")
    return mode == "native"


def pytest_collection_modifyitems(config, items):
    import torch

    items[:] = [item for item in items if _belongs_to(item, config.getoption("mode"))]
    items[:] = [item for item in items if config.getoption("slow") or not item.get_closest_marker("slow")]
    if most := config.getoption("most_cases"):
        on_cpu = (item for item in items if not item.get_closest_marker("gpu"))
        functions = [list(x) for _, x in itertools.groupby(on_cpu, lambda item: (item.path, item.originalname))]
        items[:] = [item for cases in functions for item in random.Random(0).sample(cases, min(most, len(cases)))]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA GPU"))


@pytest.fixture(autouse=True)
def _fresh_start():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    torch.cuda.empty_cache()  # other workers share the GPU


@pytest.fixture(params=["eager", "compiled"])
def interface(request):
    """Wraps a function for one of the ways in which users call it."""
    import torch

    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(
        lambda *args, **kwargs: function(*args, **kwargs), fullgraph=True, dynamic=False
    )


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that eager operators have launched."""
    from inductor_fp8.kernels.launch import Launch

    names, launch = [], Launch.__call__
    monkeypatch.setattr(
        Launch, "__call__", lambda self, *tensors: names.append(self._kernel.fn.__name__) or launch(self, *tensors)
    )
    return names


@pytest.fixture
def force(monkeypatch):
    """Makes the GEMM launch `make_config(problem)`, and checks that it did. Returns the problems that were planned."""
    from inductor_fp8.kernels import gemm_plan
    from inductor_fp8.ops.library import forget_prepared_calls

    asked = []

    def install(make_config):
        monkeypatch.setattr(gemm_plan, "plan", lambda problem, gpu: asked.append(problem) or make_config(problem))
        forget_prepared_calls()
        return asked

    yield install
    forget_prepared_calls()
    assert asked
