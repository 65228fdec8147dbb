"""A hash of the plugin's source, for the caches whose entries it would outdate."""

import functools
import hashlib
import importlib.util
from pathlib import Path


@functools.cache
def source_fingerprint() -> str:
    # In an editable install the lowerings are not inside the package's folder.
    specs = (importlib.util.find_spec(name) for name in ("inductor_fp8", "inductor_fp8.lowerings"))
    folders = (Path(spec.origin).parent for spec in specs if spec and spec.origin)
    files = sorted({file for folder in folders for file in folder.rglob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
