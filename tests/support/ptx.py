"""Evaluates the plugin's inline PTX with NumPy, so that the interpreter runs the very text that the GPU does."""

import re

import numpy as np
import torch


def _fma(a, b, c):
    return (a.astype(np.float64) * b + c).astype(np.float32)  # the product is exact in fp64


_FLOAT = {"mul": np.multiply, "neg": np.negative, "fma": _fma, "rcp": np.reciprocal}
_FLOAT["copysign"] = lambda sign, magnitude: np.copysign(magnitude, sign)
_INTEGER = {"and": np.bitwise_and, "sub": np.subtract, "max": np.maximum}


def evaluate(code, inputs):
    """The value of `$0`, for fp32 `inputs`. Instructions that compute nothing give zeros."""
    if "griddepcontrol" in code or "prefetch" in code:
        return np.zeros(inputs[0].shape if inputs else 1, np.int32)
    if "prmt.b32" in code:  # widens several values at once, and so is not interpreted
        return torch.from_numpy(inputs[0].copy()).view(torch.float8_e4m3fn).bfloat16().view(torch.uint16).numpy()
    registers = {f"${number}": value for number, value in enumerate(inputs, 1)}

    def read(name, dtype):
        return np.array([int(name, 16)], np.int32) if name.startswith("0x") else registers[name].view(dtype)

    for opcode, operands in re.findall(r"(?:^|[;{])\s*([a-z][\w.]*) ([^;]*)", code):
        name, (target, *sources) = opcode.split(".")[0], operands.replace(" ", "").split(",")
        with np.errstate(all="ignore"):
            if name in _FLOAT:
                registers[target] = _FLOAT[name](*(read(source, np.float32) for source in sources))
            elif name in _INTEGER:
                registers[target] = _INTEGER[name](*(read(source, np.int32) for source in sources))
            elif opcode == "setp.nan.f32":
                registers[target] = np.isnan(read(sources[0], np.float32)) | np.isnan(read(sources[1], np.float32))
            elif opcode == "cvt.rn.bf16x2.f32" and sources[1] == "0f00000000":
                registers[target] = torch.tensor(read(sources[0], np.float32)).bfloat16().float().numpy()
            elif name == "selp":
                registers[target] = np.where(registers[sources[2]], registers[sources[0]], registers[sources[1]])
            else:
                raise NotImplementedError(opcode)
    return registers["$0"]
