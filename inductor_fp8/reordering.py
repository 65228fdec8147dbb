"""What the four reorder operators have in common.

They turn [request][table][ad] order into [table][request][ad]. The ads of one request in one table are neighbours on
both sides, so all four copy tables x requests *segments*. With broadcast, a segment is one list repeated for each ad.
"""

from typing import NamedTuple

from torch import Tensor


class Reordering(NamedTuple):
    """All that is known without reading a tensor."""

    tables: int
    requests: int
    table_stride: int
    """Slots between one table and the next in the output."""
    is_broadcast: bool
    rows: int
    """Of the output. A row is one value, or one embedding."""


class Offsets(NamedTuple):
    batch: Tensor
    """Where each request's ads start."""
    source: Tensor | None
    """The row at which each source slot starts. None where every slot is one row, as for lengths."""
    target: Tensor | None
