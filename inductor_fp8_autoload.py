"""The `torch.backends` entry point.

It lives outside the package because `import inductor_fp8` imports torch, which then loads this entry point while
the package is still half initialised.
"""

import warnings


def load() -> None:
    """Register the operators. An exception here would break `import torch`, so none leaves."""
    try:
        import inductor_fp8  # noqa: F401
    except Exception as error:
        # showwarning, since `-W error` would turn warnings.warn into the exception that we must not raise.
        warnings.showwarning(f"inductor_fp8 could not be loaded: {error!r}", RuntimeWarning, __file__, 0)
