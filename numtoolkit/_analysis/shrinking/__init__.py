"""Shrink a failing case. One object judges every candidate, and the passes only suggest them."""

from numtoolkit._analysis.shrinking.result import Shrunk, Step
from numtoolkit._analysis.shrinking.search import shrink

__all__ = ["Shrunk", "Step", "shrink"]
