"""A checkpoint's files: finding them, opening them, and replacing them all or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_WEIGHT_PATTERNS = (_WEIGHTS, _INDEX, "model*-of-*.safetensors")

Stored = dict[str, Any]
"""Safetensors slices by key. They know their dtype and shape, and `[...]` reads them."""


def find_folder(path: str | os.PathLike[str], subfolder: str, with_code: bool, **hub_options: Any) -> Path:
    from huggingface_hub import snapshot_download

    if not isinstance(path, str) or os.path.exists(path) or os.path.isabs(path) or path.startswith("."):
        return Path(path, subfolder)
    names = [CONFIG, GENERATION_CONFIG, *_WEIGHT_PATTERNS, *(["*.py"] if with_code else [])]
    patterns = [Path(subfolder, name).as_posix() for name in names]
    return Path(snapshot_download(path, allow_patterns=patterns, **hub_options), subfolder)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except json.JSONDecodeError as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from error


@contextmanager
def open_tensors(folder: Path) -> Iterator[Stored]:
    from safetensors import SafetensorError, safe_open

    is_sharded = (folder / _INDEX).exists() and not (folder / _WEIGHTS).exists()
    names = sorted(set(read_json(folder / _INDEX)["weight_map"].values())) if is_sharded else [_WEIGHTS]
    with ExitStack() as stack:
        stored: Stored = {}
        for name in names:
            try:
                # Not mapped: a mapped file stays resident beside its copy, and the model would change with the file.
                file = stack.enter_context(safe_open(folder / name, "pt", backend="pread"))
            except SafetensorError as error:
                raise ValueError(f"{folder / name} is truncated or damaged: {error}") from error
            stored.update({key: file.get_slice(key) for key in file.keys()})  # noqa: SIM118
        yield stored


def _swap(folder: Path, new: Path, old: Path) -> None:
    """The config leaves first and arrives last, so that even a killed process leaves no mixture that loads."""
    arriving = sorted((file.name for file in new.iterdir()), key=lambda name: name == CONFIG)
    stale = [file.name for pattern in _WEIGHT_PATTERNS for file in folder.glob(pattern)]
    leaving = [name for name in dict.fromkeys([*reversed(arriving), *stale]) if os.path.lexists(folder / name)]
    moves = [(folder / name, old / name) for name in leaving] + [(new / name, folder / name) for name in arriving]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if os.path.lexists(target):
                os.replace(target, source)
        raise


@contextmanager
def replacing_checkpoint(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files then replace the checkpoint in `folder`. Other files there stay."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        _swap(folder, new, old)
    except BaseException:
        if not any(old.glob("*")):  # otherwise putting them back failed too, and these are the only copies
            shutil.rmtree(folder if is_new else work)
        raise
    shutil.rmtree(work)
