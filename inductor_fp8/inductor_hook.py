"""Extends Dynamo, Inductor and `torch.distributed` as each is loaded, so that `import torch` never pays for it."""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class _ImportWatcher:
    """An import finder that finds nothing itself: it appends a callback to the loading of one module."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback, self._searching = name, callback, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_call(module: ModuleType) -> None:
            load(module)
            self._callback()

        spec.loader.exec_module = load_and_call  # type: ignore[method-assign]
        return spec


def after_import(name: str, callback: Callable[[], None], consequence: str) -> None:
    """Run `callback` once the module `name` is imported. If it fails, only warn of `consequence`."""

    def call() -> None:
        try:
            callback()
        except Exception as error:
            message = f"inductor_fp8 does not recognise this version of {name} ({error!r}). {consequence}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    if name in sys.modules:
        call()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, call))


def install() -> None:
    after_import(
        "torch._dynamo",
        lambda: importlib.import_module("inductor_fp8.lowerings").make_traceable(),
        "Calls of FBGEMM and `F.scaled_mm` may break the graph.",
    )
    after_import(
        "torch._inductor.compile_fx",
        lambda: importlib.import_module("inductor_fp8.lowerings").install(),
        "Its operators still run, unfused, and it takes nothing over.",
    )
    after_import(
        "torch.distributed.tensor",
        lambda: importlib.import_module("inductor_fp8.distributed.rules").install(),
        "Its operators do not take DTensors.",
    )
    after_import(
        "torch.distributed.tensor.parallel.style",
        lambda: importlib.import_module("inductor_fp8.distributed.styles").install(),
        "`parallelize_module` cannot shard FP8 layers.",
    )
    after_import(
        "torch.distributed.checkpoint.state_dict",
        lambda: importlib.import_module("inductor_fp8.distributed.names").install(),
        "`set_model_state_dict` may not find FP8 weights.",
    )
