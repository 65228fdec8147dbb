"""What FBGEMM 1.6.0's operators returned on seeded random data, on a CPU and on an H100."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch


def _read():
    cases = defaultdict(dict)
    for path in sorted((Path(__file__).parent.parent / "vectors").glob("*.npz")):
        for key, array in np.load(path).items():
            case, name = key.split("/")
            tensor = torch.from_numpy(array)
            is_bf16 = array.dtype == np.uint16
            cases[case][name] = array.item() if array.ndim == 0 else tensor.view(torch.bfloat16) if is_bf16 else tensor
    return cases


_CASES = _read()


def names(*prefixes):
    return [name for name in _CASES if name.startswith(prefixes)]


def load(name, device="cpu"):
    return {key: x.to(device) if isinstance(x, torch.Tensor) else x for key, x in _CASES[name].items()}
