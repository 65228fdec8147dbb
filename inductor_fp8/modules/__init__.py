"""Layers that hold FP8 weights."""

from .linear import Linear

__all__ = ["Linear"]
