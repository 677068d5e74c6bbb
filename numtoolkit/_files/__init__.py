"""Tensor files: one module a format, and the cases that other projects' tests describe."""

from numtoolkit._files.loading import load, load_all

__all__ = ["load", "load_all"]
