"""A failing case as source code that the kernel's owner can run without this package."""

from numtoolkit._analysis.reproducer.scripts import cpp_reproducer, python_reproducer

__all__ = ["cpp_reproducer", "python_reproducer"]
