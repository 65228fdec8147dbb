"""Triton kernels, their plans and their eager launches. Imported on first use, since Triton is slow to import."""
