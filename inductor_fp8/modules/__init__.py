"""Layers that hold FP8 weights, and `convert`."""

from .convert import convert
from .linear import Linear

__all__ = ["Linear", "convert"]
