"""Pointwise work that may follow a GEMM, as functions of its result `y` and a tensor `r` like it."""

import math

import torch
import torch.nn.functional as F


def _gelu_new(y, r):
    return 0.5 * y * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (y + 0.044715 * torch.pow(y, 3.0))))


COMMON = {
    "relu": lambda y, r: y.relu(),
    "gelu": lambda y, r: F.gelu(y),
    "gelu tanh": lambda y, r: F.gelu(y, approximate="tanh"),
    "gelu new": _gelu_new,
    "residual": lambda y, r: y + r,
    "gate": lambda y, r: F.silu(r) * y,
    "tanh and cast": lambda y, r: y.tanh().float(),
    "two outputs": lambda y, r: (y, (y > 0) & (r > 0)),
    "broadcasts": lambda y, r: y * r[0] + r[:, :1] - r[1, 2],
    "more dims": lambda y, r: y.unflatten(0, (2, -1)).clamp(-1, 1) + r.unflatten(0, (2, -1))[0],
    "heads": lambda y, r: (y * 2).unflatten(1, (2, -1)).transpose(0, 1).contiguous(),
    "positions": lambda y, r: y.tril() + F.pad(r[:, 1:], (0, 1)),
    "lookup": lambda y, r: y + r[0][(y > 0).long()],
}
