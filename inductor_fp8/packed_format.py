"""FBGEMM's packed FP8 formats.

A row is cut into buckets. Each bucket is stored as its codes, an fp32 multiplier, and an int32 pad word. The plain
rowwise format is the case of one bucket a row, whose pad word is always 0. `docs/fbgemm.md` has the details.
"""

from typing import NamedTuple

import torch

from .layout import ceil_div

TRAILER = 8
"""The bytes after a bucket's codes."""

AMAX_OFFSET = 1e-20

MOST_IN_A_PAD_WORD = 2**31 - 1


class Hfp8(NamedTuple):
    """An 8-bit float with no infinity or NaN. Its codes are those of `twin`, for values `factor` times as large."""

    mantissa_bits: int
    exponent_bias: int
    largest: float
    factor: float
    twin: torch.dtype


def hfp8(forward: bool) -> Hfp8:
    return (
        Hfp8(3, 15, 0.9375, 2.0**8, torch.float8_e4m3fn) if forward else Hfp8(2, 31, 0.875, 2.0**16, torch.float8_e5m2)
    )


class Buckets(NamedTuple):
    """The layout of one row. Sizes may be symbolic."""

    values: int
    size: int
    """Codes in each bucket: a multiple of 4."""
    per_row: int
    is_padded: bool

    @property
    def row_bytes(self) -> int:
        return self.per_row * (self.size + TRAILER)

    @property
    def padding(self) -> int:
        return self.per_row * self.size - self.values


def buckets_for_packing(values: int, row_dim: int | None) -> Buckets:
    """`row_dim` is None for the plain rowwise format."""
    if row_dim is None:
        return Buckets(values, 4 * ceil_div(values, 4), 1, False)
    return Buckets(values, row_dim, ceil_div(values, row_dim), True)


def buckets_for_unpacking(row_bytes: int, row_dim: int | None, values: int = 0) -> Buckets:
    if row_dim is None:
        return Buckets(row_bytes - TRAILER, row_bytes - TRAILER, 1, False)
    return Buckets(values, row_dim, row_bytes // (row_dim + TRAILER), True)


def _exceeds(size: int, limit: int) -> int:
    """1 or 0, with no guard on a symbolic size."""
    return torch.sym_min(1, torch.sym_max(0, size - limit))


def raises_tiny_amax(buckets: Buckets, rows: int) -> int:
    """To AMAX_OFFSET. FBGEMM has a second rowwise kernel for more than 20 rows, and only that one does."""
    return 0 if buckets.is_padded else _exceeds(rows, 20)


def extra_skip(buckets: Buckets, rows: int) -> int:
    """A pad word before the last is minus the number of buckets after it, and FBGEMM sometimes counts one more."""
    return _exceeds(rows, 1) * (1 - _exceeds(buckets.padding, 0))
