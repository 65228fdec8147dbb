"""An exchange between the programs that share one long row.

Each keeps its piece in registers, posts a summary of it, and waits for the others', so the row is read only once.
Programs start in order, and a row's fit on the GPU together, so the wait is short. Neither is promised, though:
a program that has waited for long enough gives up, and summarises the whole row by itself.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

EMPTY = -1
"""No summary has all bits set."""

_NOT_POSTED = tl.constexpr(EMPTY)
_PATIENCE = tl.constexpr(2000)  # polls of the L2: about a millisecond


def make_mailboxes(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((count,), EMPTY, dtype=dtype, device=device)


@triton.jit
def post(boxes: tl.tuple, summary: tl.tuple) -> None:
    for part in tl.static_range(len(boxes)):
        tl.atomic_xchg(boxes[part], summary[part].to(boxes[part].dtype.element_ty, bitcast=True), sem="relaxed")


@triton.jit
def wait_for(boxes: tl.tuple, exists: tl.tensor) -> tl.tuple:
    """What is in each tensor of `boxes`, or 0 where there is no box, and whether all of it has arrived.

    Each needs an element for every thread. Warps that had copies of one could see it at different times, and disagree.
    """
    words, polls = [tl.zeros(part.shape, part.dtype.element_ty) for part in boxes], 0
    missing = tl.full((), 1, tl.int32)
    while (missing != 0) & (polls < _PATIENCE):
        words = [tl.load(part, exists, 0, volatile=True) for part in boxes]
        missing = tl.max(((words[0] == _NOT_POSTED) | (words[len(boxes) - 1] == _NOT_POSTED)).to(tl.int32))
        polls += 1
    return words, missing == 0
