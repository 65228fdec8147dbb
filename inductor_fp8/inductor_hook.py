"""Loads the lowerings when Inductor is loaded, so that `import torch` never pays for them."""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_INDUCTOR = "torch._inductor.compile_fx"


def _load_lowerings() -> None:
    try:
        importlib.import_module("inductor_fp8.lowerings").install()
    except Exception as error:
        warnings.warn(
            f"inductor_fp8 does not recognise this version of Inductor ({error!r}). "
            "Its operators still run, unfused, and it takes nothing over.",
            RuntimeWarning,
            stacklevel=2,
        )


class _InductorWatcher:
    """An import finder that finds nothing itself: it appends our loading to Inductor's."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _INDUCTOR or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        load_inductor = spec.loader.exec_module

        def load_both(module: ModuleType) -> None:
            load_inductor(module)
            _load_lowerings()

        spec.loader.exec_module = load_both  # type: ignore[method-assign]
        return spec


def install() -> None:
    if _INDUCTOR in sys.modules:
        _load_lowerings()
    else:
        sys.meta_path.insert(0, _InductorWatcher())
