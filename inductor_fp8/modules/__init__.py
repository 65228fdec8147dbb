"""Layers that hold FP8 weights, and `convert`."""
