"""Make cases that are likely to expose a fault, and that every correct kernel passes."""

from numtoolkit._analysis.hunting.cases import hunting_cases

__all__ = ["hunting_cases"]
