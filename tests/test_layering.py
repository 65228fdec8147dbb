"""Imports go one way."""

import ast
import importlib.util
from pathlib import Path

ROOT = Path(__file__).parent.parent
LEVELS = {"kernels": 1, "ops": 2, "functional": 3, "export": 3, "torchrec": 4, "modules": 4}
LEVELS |= {"checkpoints": 5, "distributed": 5, "conversion": 6, "explanation": 7, "__init__": 8, "lowerings": 9}
"""Everything else is at 0."""


def imports():
    """(the part that imports, the name that it imports)."""
    for file in (*ROOT.glob("inductor_fp8/**/*.py"), *ROOT.glob("lowerings/*.py")):
        parts = [part for part in file.relative_to(ROOT).with_suffix("").parts if part != "inductor_fp8"]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((parts[0], alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = ".".join(["inductor_fp8", *parts[:-1]])
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((parts[0], f"{module}.{alias.name}") for alias in node.names)


def test_no_part_imports_one_above_it():
    ours = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("inductor_fp8.")}
    assert ("ops", "kernels") in ours
    assert not {(part, other) for part, other in ours if LEVELS.get(other, 0) > LEVELS.get(part, 0)}


def test_only_the_lowerings_import_inductor_and_only_they_and_the_kernels_triton():
    assert {part for part, name in imports() if name.startswith("torch._inductor")} == {"lowerings"}
    assert {part for part, name in imports() if name.startswith("triton")} == {"lowerings", "kernels"}
