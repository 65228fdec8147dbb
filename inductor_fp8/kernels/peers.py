"""An exchange between the programs that share one long row.

Each keeps its piece in registers, posts a summary of it, and waits for the others', so the row is read only once.
Programs start in order, and a row's fit on the GPU together, so the wait is short. Neither is promised, though:
a program that has waited for long enough gives up, and summarises the whole row by itself.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_EMPTY = -1
"""No summary has all bits set."""

_NOT_POSTED = tl.constexpr(_EMPTY)
_PATIENCE = tl.constexpr(2000)  # polls of the L2: about a millisecond


def make_mailboxes(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((count,), _EMPTY, dtype=dtype, device=device)


@triton.jit
def post(boxes: tl.tensor, summaries: tl.tensor) -> None:
    tl.atomic_xchg(boxes, summaries.to(boxes.dtype.element_ty, bitcast=True), sem="relaxed")


@triton.jit
def wait_for(boxes: tl.tensor) -> tl.tuple:
    """What is in `boxes`, and whether all of it has arrived.

    There must be a box for every thread. Warps that had copies of one could see it at different times, and disagree.
    """
    summaries, polls = tl.full(boxes.shape, _NOT_POSTED, boxes.dtype.element_ty), 0
    missing = tl.full((), 1, tl.int32)
    while (missing != 0) & (polls < _PATIENCE):
        summaries = tl.load(boxes, volatile=True)
        missing = tl.max((summaries == _NOT_POSTED).to(tl.int32))
        polls += 1
    return summaries, missing == 0
