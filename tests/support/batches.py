"""Batches of ads, with the right reordering found slot by slot."""

import torch
import torch.nn.functional as F


def offsets_of(lengths, dtype=torch.int32):
    return F.pad(torch.as_tensor(lengths, dtype=torch.int64).cumsum(0), (1, 0)).to(dtype)


def make_batch(ads, tables, choices, broadcast=False, dtype=torch.int32):
    """The three offsets, the source's row count, and the source row of every output row, found slot by slot."""
    batch = offsets_of(ads, dtype)
    lengths = torch.tensor(choices)[torch.randint(0, len(choices), (tables * (len(ads) if broadcast else sum(ads)),))]
    source = offsets_of(lengths, dtype)
    slots = [
        tables * request + table if broadcast else tables * int(batch[request]) + table * count + ad
        for table in range(tables)
        for request, count in enumerate(ads)
        for ad in range(count)
    ]
    rows = [row for slot in slots for row in range(source[slot], source[slot + 1])]
    return source, offsets_of(lengths[slots], dtype), batch, int(source[-1]), torch.tensor(rows, dtype=torch.int64)
