"""The optional dependency."""

from types import ModuleType


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("Checkpoints need Transformers. Run `pip install 'inductor_fp8[checkpoints]'`.") from error
    return transformers
