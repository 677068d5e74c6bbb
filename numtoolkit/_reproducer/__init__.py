"""A failing case as source code that the kernel's owner can run without this package."""
