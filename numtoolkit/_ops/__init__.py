"""The ops. Each is one formula or a short program, and names no fault."""

from numtoolkit._ops import attention, formulas, scaled_matmul

__all__ = ["attention", "formulas", "scaled_matmul"]
