"""What Transformers' `Conv1D` is converted to. Importing this needs Transformers."""

from transformers import pytorch_utils

from .linear import Fp8Layer, Linear


@Linear.register
class Conv1D(Fp8Layer, pytorch_utils.Conv1D):
    """No `nn.Linear`, since PEFT and its kin tell from a layer's class which way round its `.weight` is."""

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, {self.extra_repr()})"
