"""What the compiler did with each layer, for `explain`."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple


class Note(NamedTuple):
    layers: Sequence[str]
    """Dynamo's expressions for the modules that it is about."""
    kernel: str = ""
    fused: Sequence[str] = ()
    declined: str = ""


_collected: ContextVar[list[Note]] = ContextVar("notes")


def add(note: Note) -> None:
    _collected.get([]).append(note)


@contextlib.contextmanager
def collect() -> Iterator[list[Note]]:
    token = _collected.set([])
    try:
        yield _collected.get()
    finally:
        _collected.reset(token)
