"""Tensor files: one module a format, and the cases that other projects' tests describe."""
